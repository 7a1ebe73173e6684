"""DPO where it builds full logits, as in TRL 1.9. Each use of the logits is matched by itself; any other declines."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import DPO, FUSED_CALL

_LOSS = """
    - $outputs = model(**$kwargs)
    + $outputs = score_pairs(self, model, $kwargs, inputs, statistics=True, keep_logits=return_outputs)
    = $ids = inputs["input_ids"]
    = $completion = inputs["completion_mask"]
    - $logits = $outputs.logits[..., :-1, :]
    - $labels = $ids[..., 1:]
    = $mask = $completion[..., 1:]
    - selective_log_softmax($logits, $labels)
    + $outputs.logprobs
    = $_[$mask == 0] = 0.0

    - $ref = self.model(**$ref_kwargs)
    + $ref = score_pairs(self, self.model, $ref_kwargs, inputs, keep_logits=return_outputs)

    - $ref = self.ref_model(**$ref_kwargs)
    + $ref = score_pairs(self, self.ref_model, $ref_kwargs, inputs, keep_logits=return_outputs)

    - $ref_logits = $ref.logits[..., :-1, :]
    - selective_log_softmax($ref_logits, $labels)
    + $ref.logprobs
    = $_[$mask == 0] = 0.0

    - $sft_logits, $_ = $logits.chunk(2, dim=0)
    - $sft_labels, $_ = $labels.chunk(2, dim=0)
    = $sft_mask, $_ = $mask.chunk(2, dim=0)
    - F.cross_entropy($sft_logits[$sft_mask.bool()], $sft_labels[$sft_mask.bool()])
    + -$outputs.logprobs.chunk(2, dim=0)[0][$sft_mask.bool()].mean()
    - $sft_logits.size(0)
    + $sft_mask.size(0)

    - $lse = torch.logsumexp($logits, dim=-1)
    - $lse_of_squares = torch.logsumexp(2.0 * $logits, dim=-1)
    - $lse_of_squares - 2.0 * $lse
    + $outputs.log_sum_sq_probs

    - entropy_from_logits($logits.detach())
    + $outputs.detach().entropy
    - $chosen, $rejected = $logits.detach().chunk(2, dim=0)
    + $chosen, $rejected = $outputs.mean_logits.chunk(2, dim=0)
    = $chosen_mask, $rejected_mask = $mask.chunk(2, dim=0)
    - $chosen[$chosen_mask.bool()].mean(-1)
    + $chosen[$chosen_mask.bool()]
    - $rejected[$rejected_mask.bool()].mean(-1)
    + $rejected[$rejected_mask.bool()]
    - $predictions = $chosen.argmax(dim=-1)
    - $chosen_labels = $labels[: len($labels) // 2]
    - $predictions == $chosen_labels
    + $outputs.is_top1.chunk(2, dim=0)[0]
    - return ($loss, $outputs) if return_outputs else $loss
    + return ($loss, $outputs.model_outputs) if return_outputs else $loss

    ? $outputs.aux_loss
    ! $outputs
    ! $ref
    ! $logits
    ! $ref_logits
    ! $labels
    ! $chosen
    ! $rejected
    ! $mask = $_
"""

_LOSS_CASE = """
def f(self, model, inputs, kw, return_outputs):
    out = model(**kw)
    ids = inputs["input_ids"]
    keep = inputs["completion_mask"]
    x = out.logits[..., :-1, :]
    y = ids[..., 1:]
    m = keep[..., 1:]
    lp = selective_log_softmax(x, y)
    lp[m == 0] = 0.0
    if self.ref_model is None:
        ref = self.model(**kw)
    else:
        ref = self.ref_model(**kw)
    rx = ref.logits[..., :-1, :]
    rlp = selective_log_softmax(rx, y)
    rlp[m == 0] = 0.0
    cx, _ = x.chunk(2, dim=0)
    cy, _ = y.chunk(2, dim=0)
    cm, _ = m.chunk(2, dim=0)
    loss = F.cross_entropy(cx[cm.bool()], cy[cm.bool()]).expand(cx.size(0))
    a = torch.logsumexp(x, dim=-1)
    b = torch.logsumexp(2.0 * x, dim=-1)
    self.log(b - 2.0 * a, entropy_from_logits(x.detach()))
    good, bad = x.detach().chunk(2, dim=0)
    gm, bm = m.chunk(2, dim=0)
    self.log(good[gm.bool()].mean(-1), bad[bm.bool()].mean(-1))
    guess = good.argmax(dim=-1)
    truth = y[: len(y) // 2]
    self.log((guess == truth) & gm)
    return (loss, out) if return_outputs else loss
"""

_REFERENCE_CASE = """
def f(self, model, inputs, kw):
    if self.ref_model is None:
        out = model(**kw)
    else:
        out = model(**kw)
    ids = inputs["input_ids"]
    keep = inputs["completion_mask"]
    y = ids[..., 1:]
    m = keep[..., 1:]
    x = out.logits[..., :-1, :]
    lp = selective_log_softmax(x, y)
    lp[m == 0] = 0.0
"""

RULES = (
    Rule(
        name="dpo-logits",
        feature="head",
        module=DPO,
        function="DPOTrainer._compute_loss",
        unless=FUSED_CALL,
        uses=("score_pairs",),
        patch=_LOSS,
        matches=(_LOSS_CASE, _LOSS_CASE.replace("    return", "    loss += out.aux_loss + lp.sum()\n    return")),
        near_misses=(
            _LOSS_CASE.replace("    return", "    loss += x.logsumexp(-1).square().mean()\n    return"),
            _LOSS_CASE.replace("    return", "    self.log(good.std())\n    return"),
            _LOSS_CASE.replace("    return", "    self.log(a)\n    return"),
            _LOSS_CASE.replace("cy[cm.bool()])", "cy[cm.bool()], label_smoothing=0.1)"),
            _LOSS_CASE.replace("    lp[m == 0] = 0.0\n", ""),
            _LOSS_CASE.replace("    lp = ", "    m = m.roll(1)\n    lp = "),
            _LOSS_CASE.replace("completion_mask", "attention_mask"),
        ),
    ),
    Rule(
        name="dpo-reference-logits",
        feature="head",
        module=DPO,
        function="DPOTrainer.compute_ref_log_probs",
        unless=FUSED_CALL,
        uses=("score_pairs",),
        patch="""
            @ 2
            - model(**$kwargs)
            + score_pairs(self, model, $kwargs, inputs)

            = $ids = inputs["input_ids"]
            = $completion = inputs["completion_mask"]
            - $labels = $ids[..., 1:]
            = $mask = $completion[..., 1:]
            - $logits = $outputs.logits[..., :-1, :]
            - selective_log_softmax($logits, $labels)
            + $outputs.logprobs
            = $_[$mask == 0] = 0.0

            ! $outputs.logits
            ! $logits
            ! $labels
            ! $mask = $_
        """,
        matches=(_REFERENCE_CASE,),
        near_misses=(
            _REFERENCE_CASE + "    return lp, out.logits",
            _REFERENCE_CASE + "    return lp, x.mean()",
            _REFERENCE_CASE.replace("    lp[m == 0] = 0.0\n", ""),
            _REFERENCE_CASE.replace("(x, y)", "(x / 2, y)"),
        ),
    ),
)
