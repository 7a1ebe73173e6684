"""GRPO's and RLOO's logged means over tokens, which regrouping would move. Without these rules, no row is regrouped.

They change the means that they know. A trial of the loss on a small batch notices any other.
"""

from functools import partial

from patchkit.patcher.registry import VariantRule
from patchkit.replacements.rules import GRPO, RLOO, RLOO_SCORES
from patchkit.replacements.rules.planner import COUNTS_ONCE

_EACH_RANK = """
def f(self, inputs, entropy, mask):
    count = mask.sum().clamp(min=1.0)
    def mean(x):
        return x.mean() if x.shape[1] == 1 else (x * mask).sum() / count
    return mean(entropy)
"""

_ALL_RANKS = """
def f(self, inputs, x, real):
    mask = real if "tool_mask" not in inputs else real * inputs["tool_mask"]
    if x.shape[1] == 1:
        total, count = x.sum(), len(x)
    else:
        total, count = (x * mask).sum(), mask.sum().float()
    both = self.accelerator.reduce(torch.stack([total, count]), reduction="sum")
    return both[0] / both[1].clamp(min=1.0)
"""

_SAMPLER = """
def f(self, inputs, old, mask, ratio, raw, bad):
    drawn = inputs["sampling_per_token_logps"]
    whole = self.vllm_importance_sampling_mode in MODES
    gap = torch.abs(old - drawn)
    gap = gap[mask.bool() & ~torch.isnan(gap)]
    log("sampling/sampling_logp_difference/mean", torch.mean(gap))
    a = ratio[mask.bool()]
    b = raw[mask.bool()]
    c = bad[mask.bool()]
    log(torch.mean(a))
    log(torch.mean(b))
    some = self.accelerator.gather(c.sum()).sum().item()
    every = self.accelerator.gather(torch.tensor(a.numel(), device=a.device)).sum().item()
    log(some / every if every > 0 else 0.0)
"""

_RLOO_EACH_RANK = """
def f(self, inputs, x, mask):
    return (x * mask).sum() / mask.sum().clamp(min=1.0)
"""

_RLOO_ALL_RANKS = """
def f(self, inputs, x, mask):
    both = self.accelerator.reduce(torch.stack([(x * mask).sum(), mask.sum().float()]), reduction="sum")
    return both[0] / both[1].clamp(min=1.0)
"""

_LENGTHS = """
def f(self, prompt_lengths, completion_lengths):
    asked = self.accelerator.gather(prompt_lengths)
    answered = self.accelerator.gather(completion_lengths)
    return asked.sum() + answered.sum()
"""

_rule = partial(VariantRule, feature="shared-prompt")
_grpo = partial(_rule, module=GRPO, function="GRPOTrainer._compute_loss", signs=COUNTS_ONCE)
_rloo = partial(_rule, module=RLOO, function="RLOOTrainer._compute_loss", signs=(RLOO_SCORES, *COUNTS_ONCE))
_lengths = partial(
    _rule,
    when="self.accelerator.gather(prompt_lengths)",
    uses=("gather_lengths",),
    patch="""
        (
        - $prompts = self.accelerator.gather(prompt_lengths)
        ~ $prompts
        ~ prompt_lengths
        - $completions = self.accelerator.gather(completion_lengths)
        + $prompts, $completions = gather_lengths(self, prompt_lengths, completion_lengths)
        |
        - $prompts = self.accelerator.gather(prompt_lengths)
        + $prompts, patchkit_lengths = gather_lengths(self, prompt_lengths, completion_lengths)
        ~ completion_lengths = $_
        @ 2
        - self.accelerator.gather(completion_lengths)
        + patchkit_lengths.clone()
        ~ completion_lengths = $_
        )
    """,
    matches=(_LENGTHS, _LENGTHS.replace("answered.sum()", "self.accelerator.gather(completion_lengths).sum()")),
    near_misses=(_LENGTHS.replace("    answered =", "    log(asked)\n    answered ="),),
)
RULES = (
    _lengths(name="grpo-lengths", module=GRPO, function="GRPOTrainer._generate", signs=COUNTS_ONCE),
    _lengths(name="rloo-lengths", module=RLOO, function="RLOOTrainer._generate", signs=(RLOO_SCORES, *COUNTS_ONCE)),
    _grpo(
        name="grpo-means",
        uses=("token_mean", "token_or_row_sums"),
        patch="""
            (
            = $mask = $real if "tool_mask" not in inputs else $real * inputs["tool_mask"]

            = $x.shape[1] == 1

            - $sum, $count = ($x * $mask).sum(), $mask.sum().float()
            + $sum, $count = token_or_row_sums(self, inputs, $x, $mask)

            = $both = self.accelerator.reduce(torch.stack([$sum, $count]), reduction="sum")
            = $both[0] / $both[1].clamp(min=1.0)
            |
            = $count = $mask.sum().clamp(min=1.0)

            - ($x * $mask).sum() / $count
            + token_mean(self, inputs, ($x * $mask).sum() / $count, $x)
            )
        """,
        matches=(_EACH_RANK, _ALL_RANKS),
        near_misses=(
            _EACH_RANK.replace("min=1.0", "min=8.0"),
            _ALL_RANKS.replace('"sum"', '"mean"'),
            _ALL_RANKS.replace('real * inputs["tool_mask"]', 'inputs["tool_mask"]'),
        ),
    ),
    _grpo(
        name="grpo-sampler-means",
        when='"sampling/sampling_logp_difference/mean"',
        uses=("token_mean", "sampled_mean", "token_sums"),
        patch="""
            = $by_row = self.vllm_importance_sampling_mode in $_

            = $gap = torch.abs($old - $drawn)
            = $gap = $gap[$mask.bool() & ~torch.isnan($gap)]
            - torch.mean($gap)
            + sampled_mean(self, inputs, torch.mean($gap), torch.abs($old - $drawn))

            = $flat = $ratio[$mask.bool()]
            = $flat_raw = $raw[$mask.bool()]
            = $flat_invalid = $invalid[$mask.bool()]

            - torch.mean($flat)
            + (torch.mean($flat) if $by_row else token_mean(self, inputs, torch.mean($flat), $ratio))
            - torch.mean($flat_raw)
            + (torch.mean($flat_raw) if $by_row else token_mean(self, inputs, torch.mean($flat_raw), $raw))
            - $some = self.accelerator.gather($flat_invalid.sum()).sum().item()
            + $some = $flat_invalid.sum() if $by_row else token_sums(self, inputs, $invalid, $mask)[0]
            + $some = self.accelerator.gather($some.float()).sum().item()
            - $all = self.accelerator.gather(torch.tensor($flat.numel(), device=$device)).sum().item()
            + if $by_row:
            +     $all = torch.tensor($flat.numel(), device=$device)
            + else:
            +     $all = token_sums(self, inputs, $invalid, $mask)[1]
            + $all = self.accelerator.gather($all).sum().item()
            - $some / $all if $all > 0 else 0.0
            + $some / max($all, 1)
        """,
        matches=(_SAMPLER,),
        near_misses=(_SAMPLER.replace("mean(b)", "median(b)"), _SAMPLER.replace("isnan", "isinf")),
    ),
    _rloo(
        name="rloo-means",
        uses=("token_mean", "token_sums"),
        patch="""
            (
            - $both = self.accelerator.reduce(torch.stack([($x * $mask).sum(), $mask.sum().float()]), reduction="sum")
            + $both = self.accelerator.reduce(torch.stack(token_sums(self, inputs, $x, $mask)), reduction="sum")
            = $both[0] / $both[1].clamp(min=1.0)
            |
            - ($x * $mask).sum() / $mask.sum().clamp(min=1.0)
            + token_mean(self, inputs, ($x * $mask).sum() / $mask.sum().clamp(min=1.0), $x)
            )
        """,
        matches=(_RLOO_EACH_RANK, _RLOO_ALL_RANKS),
        near_misses=(_RLOO_EACH_RANK.replace("min=1.0", "min=8.0"), _RLOO_ALL_RANKS.replace('"sum"', '"mean"')),
    ),
)
