"""ORPO and CPO. The logits of their concatenated batch become lazy logits, so each use of them is matched."""

from patchkit.patcher.registry import Sign, VariantRule
from patchkit.replacements.rules import CPO, ORPO, head_rules

_FORWARD = """
    = $count = batch["chosen_labels"].shape[0]
    - $outputs = model(
    -     $batch["concatenated_input_ids"], attention_mask=$batch["concatenated_attention_mask"], use_cache=False,
    -     **$kwargs,
    - )
    + $outputs = score_concatenated(self, model, $batch, $kwargs{argument})
    = $all = $outputs.logits

    = $logits = $logits[..., :-1, :].contiguous()
    = $targets = $targets[..., 1:].contiguous()

    = $criterion = nn.CrossEntropyLoss()
    = $logits = $logits.view(-1, $logits.shape[-1])
    = $targets = $targets.view(-1)
    = $targets = $targets.to($logits.device)
    - $criterion($logits, $targets)
    + read_cross_entropy($criterion, $logits, $targets)
    {labels}
    = cross_entropy_loss($all[:$count], $labels[:$count])

    = self.get_batch_logps($all, $batch["concatenated_labels"], $$_)

    = $chosen = $all[:$count]
    = $rejected = $all[$count:]

    ? $chosen = $all[:$count, :-1, :]
    ? $rejected = $all[$count:, :-1, :]
    ? return ($_, $_, $chosen, $rejected, $_)
    ? return ($_, $_, $chosen, $rejected, $_, $outputs.aux_loss)
    ! $outputs
    ! $all
    ! $logits
    ! $chosen
    ! $rejected
    ! $labels
"""

_COMPLETIONS = """
    = $labels = $batch["concatenated_labels"].clone()
"""
_WHOLE_ROWS = f"""{_COMPLETIONS}
    = $labels = $batch["concatenated_input_ids"].clone()
    = $mask = $batch["concatenated_attention_mask"]
    (
    = $labels = torch.where($mask == 1, $labels, -100)
    |
    = $labels = torch.where($mask == 1, $labels, self.label_pad_token_id)
    )
"""

_FORWARD_CASE = """
def f(self, model, batch, both, kw):
    n = batch["chosen_labels"].shape[0]
    out = model(
        both["concatenated_input_ids"], attention_mask=both["concatenated_attention_mask"], use_cache=False, **kw
    )
    z = out.logits
    def cross_entropy_loss(x, y):
        x = x[..., :-1, :].contiguous()
        y = y[..., 1:].contiguous()
        nll = nn.CrossEntropyLoss()
        x = x.view(-1, x.shape[-1])
        y = y.view(-1)
        y = y.to(x.device)
        return nll(x, y)
    truth = both["concatenated_labels"].clone(){labels}
    loss = cross_entropy_loss(z[:n], truth[:n])
    lp = self.get_batch_logps(z, both["concatenated_labels"], average_log_prob=True)
    good = z[:n]
    bad = z[n:]
    return (lp[:n], lp[n:], good, bad, loss)
"""
_WHOLE_ROWS_CASE = """
    truth = both["concatenated_input_ids"].clone()
    real = both["concatenated_attention_mask"]
    truth = torch.where(real == 1, truth, -100)"""

_LOGPROBS = """
    = labels = labels[:, 1:].clone()
    = logits = logits[:, :-1, :]

    (
    = $mask = labels != -100
    |
    = $mask = labels != label_pad_token_id
    )
    - $logprobs = selective_log_softmax(logits, labels)
    + $logprobs = read_logprobs(logits, labels)

    ? $logprobs * $mask
    ? logits.shape[:-1] != labels.shape
    ? labels = labels.clone()
    ? labels = torch.where(labels == -100, 0, labels)
    ? labels = torch.where(labels == label_pad_token_id, 0, labels)
    ? labels[labels == -100] = 0
    ? labels[labels == label_pad_token_id] = 0
    ! $logprobs
    ! logits
    ! labels
    ! $mask = $_
"""

_LOGPROBS_CASE = """
def f(logits, labels):
    labels = labels[:, 1:].clone()
    logits = logits[:, :-1, :]
    keep = labels != -100
    lp = selective_log_softmax(logits, labels)
    return (lp * keep).sum(-1)
"""

_METRICS = """
    - $output = self.concatenated_forward(model, batch)
    + $output = forward_for_loss(self, "concatenated_forward", model, batch)
    = $_, $_, $chosen, $rejected, $_ = $output[:5]

    ? $output[5]
    ? $chosen.detach().mean()
    ? $rejected.detach().mean()
    ! $output
    ! $chosen
    ! $rejected
"""

_METRICS_CASE = """
def f(self, model, batch):
    results = self.concatenated_forward(model, batch)
    a, b, good, bad, nll = results[:5]
    self.log(good.detach().mean(), bad.detach().mean())
"""


def logprobs_rule(name: str, homes: tuple[str, ...], trainer: str, *signs: Sign) -> VariantRule:
    return head_rules(homes, *signs)(
        name=f"{name}-logprobs",
        function=f"{trainer}.get_batch_logps",
        uses=("read_logprobs",),
        patch=_LOGPROBS,
        matches=(_LOGPROBS_CASE,),
        near_misses=(
            _LOGPROBS_CASE.replace("lp * keep", "lp"),
            _LOGPROBS_CASE.replace("(logits, labels)\n    r", "(logits / 2, labels)\n    r"),
        ),
    )


def _rules(name: str, homes: tuple[str, ...], trainer: str, nll_covers_prompt: bool) -> tuple[VariantRule, ...]:
    case = _FORWARD_CASE.format(labels=_WHOLE_ROWS_CASE * nll_covers_prompt)
    forward = head_rules(homes)(
        name=f"{name}-logits",
        function=f"{trainer}.concatenated_forward",
        uses=("score_concatenated", "read_cross_entropy"),
        patch=_FORWARD.format(
            argument=", whole_rows=$count" * nll_covers_prompt,
            labels=_WHOLE_ROWS if nll_covers_prompt else _COMPLETIONS,
        ),
        matches=(case,),
        near_misses=(
            _FORWARD_CASE.format(labels=_WHOLE_ROWS_CASE * (not nll_covers_prompt)),
            case.replace("CrossEntropyLoss()", "CrossEntropyLoss(label_smoothing=0.1)"),
            case.replace("    good =", "    loss += z.logsumexp(-1).square().mean()\n    good ="),
            case.replace("z[:n], truth[:n]", "z[n:], truth[n:]"),
        ),
    )
    metrics = head_rules(homes)(
        name=f"{name}-metrics",
        function=f"{trainer}.get_batch_loss_metrics",
        uses=("forward_for_loss",),
        patch=_METRICS,
        matches=(_METRICS_CASE,),
        near_misses=(
            _METRICS_CASE.replace("good.detach().mean", "good.detach().max"),
            _METRICS_CASE + "    return results",
        ),
    )
    return forward, logprobs_rule(name, homes, trainer), metrics


RULES = (*_rules("orpo", ORPO, "ORPOTrainer", True), *_rules("cpo", CPO, "CPOTrainer", False))
