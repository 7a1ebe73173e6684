"""How many tokens a pass holds. A config has only limits, so lengths are taken to vary below those."""

import math
from dataclasses import dataclass
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

from patchkit.cli.explanation.job import Job

# The longest of typical chat data. A `max_length` above `_ROOMY` is taken to be there for longer rows.
_PROMPT, _COMPLETION, _ROOMY = 384, 1024, 4096
# Lengths are log-normal: the median as a share of the longest, and the logarithm's standard deviation.
_PROMPTS, _COMPLETIONS = (0.5, 0.35), (0.4, 0.6)
_DEVIATIONS = 2  # above the mean, for the largest of some fifty batches
_QUANTILES = [NormalDist().inv_cdf((index + 0.5) / 200) for index in range(200)]

_PAIRED = "DPO", "ORPO", "CPO", "Reward", "OnlineDPO"
_ONLINE = "GRPO", "RLOO", "OnlineDPO", "Distillation"


class Lengths(NamedTuple):
    longest: int
    mean: float
    variance: float = 0

    @classmethod
    def below(cls, longest: int, limit: float, spread: tuple[float, float] | None) -> "Lengths":
        """Cut at the `limit`. With no `spread`, all are the longest."""
        (share, sigma), most = spread or (1, 0), int(min(longest, limit))
        lengths = [min(longest * share * math.exp(sigma * each), most) for each in _QUANTILES]
        return cls(most, fmean(lengths), pvariance(lengths))


@dataclass(frozen=True)
class Rows:
    prompts: Lengths
    completions: Lengths
    count: int  # in a micro-batch
    group: int  # that have one prompt
    sampled: int  # in one call, on one rank
    steps: int  # of that call, at most
    is_full: bool  # TRL packs them up to the limit

    @property
    def width(self) -> int:
        return self.prompts.longest + self.completions.longest

    def tokens(self, prompts: float, completions: int) -> int:
        """Of that many of each, in a large batch. One of them may be the longest."""
        pairs = (prompts, self.prompts), (completions, self.completions)
        spread = math.sqrt(sum(count * each.variance for count, each in pairs))
        outlier = max(each.longest - each.mean for count, each in pairs if count)
        usual = sum(count * each.mean for count, each in pairs) + max(_DEVIATIONS * spread, outlier)
        return round(min(usual, sum(count * each.longest for count, each in pairs)))

    def distinct(self, is_regrouped: bool) -> float:
        """The prompts in a micro-batch. GRPO and RLOO shuffle the rows of all that they have sampled."""
        if is_regrouped or self.sampled <= self.count:
            return math.ceil(self.count / self.group)
        absent = math.prod(
            max(1 - self.count / (self.sampled - row), 0) for row in range(min(self.group, self.sampled))
        )
        return self.sampled / self.group * (1 - absent)


def rows_of(job: Job, at_limit: bool) -> Rows:
    args, batch = job.args, job.args.per_device_train_batch_size
    own = {name: getattr(args, f"max_{name}", None) for name in ("length", "prompt_length", "completion_length")}
    sampled, group = _sampled(job), 2 if job.trainer in _PAIRED else getattr(args, "num_generations", None) or 1
    new = own["completion_length"] or getattr(args, "max_new_tokens", None) if job.trainer in _ONLINE else None
    limit, is_full = own["length"] or math.inf, bool(getattr(args, "packing", False) and own["length"])
    scale = max((own["length"] or 0) / _ROOMY, 1)

    prompt = job.prompt_length or (at_limit and own["prompt_length"]) or round(_PROMPT * scale)
    completion = job.completion_length or new or round(_COMPLETION * scale)
    if is_full or (at_limit and own["length"] and not (job.completion_length or new)):
        completion = own["length"]
    room = limit - min(completion, limit // 2)  # a row that is cut keeps some of each
    varies = not (at_limit or is_full)
    prompts = Lengths.below(prompt, min(own["prompt_length"] or room, room), _PROMPTS if varies else None)
    room = min(new or own["completion_length"] or limit, limit - prompts.longest)
    completions = Lengths.below(completion, room, _COMPLETIONS if varies else None)
    steps = min(completions.longest, getattr(args, "max_new_tokens", None) or completions.longest)
    return Rows(prompts, completions, batch * (2 if job.trainer in _PAIRED else 1), group, sampled, steps, is_full)


def _sampled(job: Job) -> int:
    args, batch = job.args, job.args.per_device_train_batch_size
    match job.trainer:
        case "GRPO" | "RLOO":
            return batch * args.steps_per_generation
        case "Distillation":
            return batch * args.gradient_accumulation_steps
        case "OnlineDPO":
            return 2 * batch
        case "GKD" if args.lmbda or args.seq_kd:
            return batch
    return 0
