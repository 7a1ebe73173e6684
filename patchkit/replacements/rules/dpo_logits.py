"""DPO where its loss builds full logits, from TRL 0.29 to 1.14. They become lazy logits, so each use is matched."""

from functools import partial

from patchkit.patcher.registry import VariantRule
from patchkit.replacements.rules import DPO, FUSED_CALL
from patchkit.replacements.rules.dpo_concatenated import INLINE
from patchkit.replacements.rules.reductions import READERS, masked_logprobs

_GIVEN = 'inputs["input_ids"], inputs["completion_mask"]'
_COLUMNS = """= $ids = inputs["input_ids"]
    = $completion = inputs["completion_mask"]"""
_TRUNCATED = "= $ids, $_, $completion = self._truncate_inputs($ids, $_, $completion)"
_SHIFTED = """= $labels = $ids[..., 1:].?contiguous()
    = $mask = $completion[..., 1:].?contiguous()"""
_LOGITS = "= $logits = $outputs.logits[..., :-1, :].?contiguous()"
_UNCHANGED = """! inputs = $_
    ! $ids = $_
    ! $completion = $_
    ! $labels = $_
    ! $mask = $_"""


def _policy(columns: str) -> str:
    return f"""- $outputs = model(**$kwargs)
    + $outputs = score_pairs(self, model, $kwargs, {columns}, return_outputs, statistics=True)"""


def _reference(marker: str, outputs: str, model: str, rest: str) -> str:
    return f"""{marker} {outputs} = {model}(**$ref_kwargs)
    + {outputs} = score_pairs(self, {model}, $ref_kwargs, {rest})"""


_LOSS = f"""
    (
    {_policy(_GIVEN)}
    {_COLUMNS}
    {_LOGITS}
    {_SHIFTED}
    |
    {_COLUMNS}
    (
    {_TRUNCATED}
    |
    )
    {_policy("$ids, $completion")}
    {_LOGITS}
    {_SHIFTED}
    |
    {_COLUMNS}
    {_SHIFTED}

    {_policy("$ids, $completion")}
    {_LOGITS}
    )
    {masked_logprobs("$logprobs", "$logits", "$mask", "$labels")}

    {_reference("-", "$ref", "self.model", "$ids, $completion, return_outputs")}

    {_reference("-", "$ref", "self.ref_model", "$ids, $completion, return_outputs")}

    = $ref_logits = $ref.logits[..., :-1, :].?contiguous()
    {masked_logprobs("$ref_logprobs", "$ref_logits", "$mask", "$labels")}

    (
    = $sft_mask, $_ = $mask.chunk(2, dim=0)

    = $sft_logits, $_ = $logits.chunk(2, dim=0)
    = $sft_labels, $_ = $labels.chunk(2, dim=0)
    |
    = $sft_logits, $_ = $logits.chunk(2, dim=0)
    = $sft_labels, $_ = $labels.chunk(2, dim=0)
    = $sft_mask, $_ = $mask.chunk(2, dim=0)
    )
    - F.cross_entropy($sft_logits[$sft_mask.bool()], $sft_labels[$sft_mask.bool()])
    + read_nll($sft_logits[$sft_mask.bool()], $sft_labels[$sft_mask.bool()])

    - $lse = torch.logsumexp($logits, dim=-1)
    - $lse_of_squares = torch.logsumexp(2.0 * $logits, dim=-1)
    - $squares = $lse_of_squares - 2.0 * $lse
    + $squares = read_log_sum_sq($logits)
    = ($_ - $squares) * $mask

    (
    - $entropy = entropy_from_logits($logits.detach())
    + $entropy = read_entropy($logits.detach())
    (
    = $alias = $mask
    |
    )
    |
    )

    = $chosen, $rejected = $logits.detach().chunk(2, dim=0)
    = $chosen_mask, $rejected_mask = $mask.chunk(2, dim=0)
    = $chosen[$chosen_mask.bool()].mean(-1)
    = $rejected[$rejected_mask.bool()].mean(-1)
    = $predictions = $chosen.argmax(dim=-1)
    = $chosen_labels = $labels[: len($labels) // 2]
    = ($predictions == $chosen_labels) & $_

    ? return ($_, $outputs) if return_outputs else $_
    ? $outputs.aux_loss
    ? $_, $_, $outputs = self._get_per_token_logps_and_entropies($$_)
    ? $_, $_, $ref = $_
    ? $sft_logits.size(0)
    ? $entropy[$mask.bool()]
    ? $entropy * $mask
    ? $entropy * $alias
    ! $alias = $_
    ! $outputs
    ! $ref
    ! $logits
    ! $ref_logits
    ! $sft_logits
    ! $squares
    ! $entropy
    ! $chosen
    ! $rejected
    ! $predictions
    {_UNCHANGED}
"""

_REFERENCE = f"""
    (
    ~ $_(**$_)
    = $ids = inputs["input_ids"]
    ~ $_(**$_)
    = $completion = inputs["completion_mask"]
    ~ $_(**$_)
    {_TRUNCATED}
    {_SHIFTED}
    {_LOGITS}
    {masked_logprobs("$logprobs", "$logits", "$mask", "$labels")}
    {_reference("?", "$outputs", "$model", "$ids, $completion")}
    |
    (
    {_COLUMNS}
    {_SHIFTED}
    {_LOGITS}
    {masked_logprobs("$logprobs", "$logits", "$mask", "$labels")}
    |
    {_LOGITS}
    {masked_logprobs("$logprobs", "$logits", 'inputs["completion_mask"][..., 1:]', 'inputs["input_ids"][..., 1:]')}
    )
    {_reference("?", "$outputs", "$model", _GIVEN)}
    )

    ! $outputs
    ! $logits
    {_UNCHANGED}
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
    squares = b - 2.0 * a
    self.log((lp - squares) * m)
    spread = entropy_from_logits(x.detach())
    self.log(spread * m)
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

_rule = partial(VariantRule, feature="head", module=DPO, signs=(INLINE,), unless=FUSED_CALL)
RULES = (
    _rule(
        name="dpo-logits",
        function="DPOTrainer._compute_loss",
        uses=("score_pairs", "read_entropy", "read_nll", "read_log_sum_sq", *READERS),
        patch=_LOSS,
        matches=(_LOSS_CASE, _LOSS_CASE.replace("    return", "    loss += out.aux_loss + lp.sum()\n    return")),
        near_misses=(
            _LOSS_CASE.replace("    return", "    loss += x.logsumexp(-1).square().mean()\n    return"),
            _LOSS_CASE.replace("    return", "    self.log(good.std())\n    return"),
            _LOSS_CASE.replace("    return", "    self.log(a)\n    return"),
            _LOSS_CASE.replace("cy[cm.bool()])", "cy[cm.bool()], label_smoothing=0.1)"),
            _LOSS_CASE.replace("    lp[m == 0] = 0.0\n", ""),
            _LOSS_CASE.replace("    lp[m == 0]", "    prompts = lp.sum()\n    lp[m == 0]"),
            _LOSS_CASE.replace("    lp = ", "    m = m.roll(1)\n    lp = "),
            _LOSS_CASE.replace("spread * m", "spread * real"),
            _LOSS_CASE.replace("completion_mask", "attention_mask"),
        ),
    ),
    _rule(
        name="dpo-reference-logits",
        function="DPOTrainer.compute_ref_log_probs",
        renamed="DPOTrainer._compute_ref_log_probs",
        uses=("score_pairs", *READERS),
        patch=_REFERENCE,
        matches=(_REFERENCE_CASE,),
        near_misses=(
            _REFERENCE_CASE + "    return lp, out.logits",
            _REFERENCE_CASE + "    return lp, x.mean()",
            _REFERENCE_CASE.replace("    lp[m == 0] = 0.0\n", ""),
            _REFERENCE_CASE.replace("(x, y)", "(x / 2, y)"),
        ),
    ),
)
