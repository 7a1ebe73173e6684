"""Each pair's loss, from its sequences' log-probs. The names and the values are TRL's."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid, softplus


class Pairs(NamedTuple):
    """Each tensor is [2, P]: the chosen sequences, then the rejected."""

    logprobs: Tensor
    reference: Tensor
    ratios: Tensor  # logprobs - reference
    scores: Tensor  # the ratios, through the f-divergence's derivative
    lengths: Tensor  # at least 1
    beta: float
    smoothing: float
    tau: float

    @property
    def margin(self) -> Tensor:
        return self.beta * gap(self.scores)


def gap(x: Tensor) -> Tensor:
    chosen, rejected = x
    return chosen - rejected


def logistic(margin: Tensor, smoothing: float = 0.0) -> Tensor:
    """The cross-entropy of sigmoid(margin) against 1 - smoothing."""
    return -logsigmoid(margin) + smoothing * margin if smoothing else -logsigmoid(margin)


def _exo(x: Pairs) -> Tensor:
    """KL from the policy's choice between the two to the smoothed label."""
    log_choice = logsigmoid(torch.stack([x.margin, -x.margin]))
    label = torch.stack([log_choice[0] - math.log1p(-x.smoothing), log_choice[1] - math.log(x.smoothing)])
    return (log_choice.exp() * label).sum(dim=0)


def _discopop(x: Pairs) -> Tensor:
    margin = x.margin
    return logistic(margin).lerp((-margin).exp(), (margin / x.tau).sigmoid())


def _udpo(x: Pairs) -> Tensor:
    if not x.smoothing:
        return logistic(x.margin)
    odds, margin = x.smoothing / (1 - x.smoothing), x.margin
    return (softplus(-margin) - softplus(math.log(odds) - margin)) * (1 + odds**0.5) / (1 - odds**0.5)


def _aot(x: Pairs) -> Tensor:
    return logistic(x.beta * (gap(x.logprobs).sort().values - gap(x.reference).sort().values), x.smoothing)


DPO_LOSSES: dict[str, Callable[[Pairs], Tensor]] = {
    "sigmoid": lambda x: logistic(x.margin),
    "sigmoid_norm": lambda x: logistic(x.beta * gap(x.scores / x.lengths)),
    "hinge": lambda x: (1 - x.margin).relu(),
    "ipo": lambda x: (gap(x.scores / x.lengths) - 0.5 / x.beta).square(),
    "robust": lambda x: logistic(x.margin, -x.smoothing / (1 - 2 * x.smoothing)),
    "exo_pair": _exo,
    "discopop": _discopop,
    "udpo": _udpo,
    "nca_pair": lambda x: logistic(x.beta * x.ratios[0]) + logistic(-x.beta * x.ratios).mean(dim=0),
    "bco_pair": lambda x: logistic(x.beta * x.ratios[0]) + logistic(-x.beta * x.ratios[1]),
    "sppo_hard": lambda x: (x.ratios[0] - 0.5 / x.beta).square() + (x.ratios[1] + 0.5 / x.beta).square(),
    "apo_zero": lambda x: (-x.beta * x.ratios[0]).sigmoid() + (x.beta * x.ratios[1]).sigmoid(),
    "apo_down": lambda x: (x.beta * x.ratios[0]).sigmoid() + (-x.beta * gap(x.ratios)).sigmoid(),
    "aot": _aot,
    "aot_unpaired": lambda x: logistic(x.beta * gap(x.ratios.sort().values), x.smoothing),
}
SMOOTHED = ("robust", "exo_pair", "udpo", "aot", "aot_unpaired")
SORTED = ("aot", "aot_unpaired")
TAKE_ANY_DIVERGENCE = ("sigmoid", "sigmoid_norm", "hinge", "ipo", "robust", "exo_pair", "discopop", "udpo", "sft")


def box_cox(log_x: Tensor, power: float) -> Tensor:
    """(x ** power - 1) / power, which tends to log x, and is capped short of float32's overflow."""
    return log_x if abs(power) < 1e-6 else (power * log_x).clamp(max=80).expm1() / power


# f'(ratio), from the log of the ratio and the alpha-divergence's coefficient.
F_DIVERGENCES: dict[str, Callable[[Tensor, float], Tensor]] = {
    "reverse_kl": lambda ratios, _: ratios,
    "forward_kl": lambda ratios, _: -(-ratios).expm1(),
    "js_divergence": lambda ratios, _: logsigmoid(ratios) + math.log(2),
    "alpha_divergence": lambda ratios, alpha: box_cox(ratios, alpha - 1),
}


def log_odds(logprobs: Tensor) -> Tensor:
    """log(p / (1 - p)), kept finite at p = 1."""
    return logprobs - (-logprobs.clamp(max=-1e-20).expm1()).log()
