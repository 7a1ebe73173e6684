"""DPO up to TRL 0.28, where one method scores policy and reference. Its logits become lazy logits."""

from patchkit.patcher.registry import VariantRule
from patchkit.replacements.rules import DPO, variants

CONCATENATED, INLINE = variants(
    "self.concatenated_forward($$_)",
    has="this DPO scores in `concatenated_forward`",
    lacks="this DPO has no `concatenated_forward`",
)

_PATCH = """
    = $mask = torch.cat((torch.zeros_like($_), $_), dim=1)
    - $outputs = model($ids, **$kwargs)
    + $outputs = score_rolled(self, model, $ids, $kwargs, $mask)
    ~ $ids
    ~ $mask
    = $labels = torch.roll($ids, shifts=-1, dims=1)
    ~ $mask
    = $mask = torch.roll($mask, shifts=-1, dims=1).bool()

    ? $labels = $labels[:, -$kept:]
    ? $mask = $mask[:, -$kept:]
    ~ $labels = $_
    ~ $mask = $_
    = $logits = $logits[:, -$_:]

    ~ $labels = $_
    ~ $mask = $_
    = $labels[~$mask] = 0
    ~ $labels = $_
    - $logprobs = selective_log_softmax($logits, $labels)
    + $logprobs = read_logprobs($logits, $labels)
    ~ $logprobs
    ~ $mask = $_
    = $logprobs[~$mask] = 0

    - $all_logprobs = F.log_softmax($logits, dim=-1)
    - $squares = torch.logsumexp(2 * $all_logprobs, dim=-1)
    + $squares = read_log_sum_sq($logits)
    = $adjusted = $_ - $squares
    = $adjusted * $mask

    = $chosen = $logits[:$count, :-1] if not self.is_encoder_decoder else $logits[:$count]
    = $chosen_labels = $labels[:$count, :-1] if not self.is_encoder_decoder else $labels[:$count]
    - F.cross_entropy(torch.flatten($chosen, end_dim=1), torch.flatten($chosen_labels, end_dim=1), ignore_index=0)
    + read_nll($chosen.flatten(0, 1), $chosen_labels.flatten(0, 1), ignore_index=0)

    ? $logits[:$count][$mask[:$count]].mean()
    ? $logits[$count:][$mask[$count:]].mean()
    ? $logits[0, :$split][$mask[0, :$split]].mean()
    ? $logits[0, $split:][$mask[0, $split:]].mean()
    ? $logits.shape
    ? $logits = $outputs.logits
    ? $outputs = model(labels=$labels, $$_)
    ? $outputs.logits.device
    ? $outputs.logits.dtype
    ? $outputs.aux_loss
    ! $outputs
    ! $logits
    ! $squares
    ! $adjusted
    ! $chosen
"""

_CASE = """
def f(self, model, ids, kw, n):
    keep = torch.cat((torch.zeros_like(prompts), completions), dim=1)
    out = model(ids, **kw)
    x = out.logits
    y = torch.roll(ids, shifts=-1, dims=1)
    keep = torch.roll(keep, shifts=-1, dims=1).bool()
    x = x[:, -width:]
    y[~keep] = 0
    lp = selective_log_softmax(x, y)
    lp[~keep] = 0
    everything = F.log_softmax(x, dim=-1)
    squares = torch.logsumexp(2 * everything, dim=-1)
    gap = lp - squares
    weights = gap * keep
    good = x[:n, :-1] if not self.is_encoder_decoder else x[:n]
    truth = y[:n, :-1] if not self.is_encoder_decoder else y[:n]
    nll = F.cross_entropy(torch.flatten(good, end_dim=1), torch.flatten(truth, end_dim=1), ignore_index=0)
    self.log(x[:n][keep[:n]].mean())
"""

RULES = (
    VariantRule(
        name="dpo-concatenated",
        feature="head",
        module=DPO,
        function="DPOTrainer.concatenated_forward",
        signs=(CONCATENATED,),
        uses=("score_rolled", "read_logprobs", "read_log_sum_sq", "read_nll"),
        patch=_PATCH,
        matches=(_CASE,),
        near_misses=(
            _CASE + "    return out.hidden_states",
            _CASE + "    return x.mean()",
            _CASE + "    return everything",
            _CASE.replace("ids, shifts=-1", "ids, shifts=-2"),
            _CASE.replace("    x = x[", "    keep = keep.flip(1)\n    x = x["),
            _CASE.replace("    y[~keep]", "    keep |= prompts\n    y[~keep]"),
            _CASE.replace("    lp[~keep] = 0\n", ""),
            _CASE.replace("ignore_index=0", "ignore_index=0, label_smoothing=0.1"),
        ),
    ),
)
