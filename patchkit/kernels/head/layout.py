"""The values that pass between the chunking loop and the two tile implementations."""

from typing import NamedTuple

from patchkit.kernels.checks import check_number, check_scaling

# A tile holds W h for some tokens. The bias is added to it in float32, as it is read: cuBLAS's kernels differ in how
# they round one, and backward must see the logits that forward saw.

# Columns of the float32 summary, which has one row a token. The first five are the head's outputs, in their order.
LOGPROB, ENTROPY, MEAN_LOGIT, IS_TOP1, LOG_SUM_SQ = range(5)
# ENTROPY does not depend on the target, to the last bit: GRPO compares entropies, and a shared prefix must tie.
# The gradient needs three more. log p = (z - max z) - LOG_TOTAL, kept apart so that large logits lose nothing; PEAK is
# that maximum, in units of the tile implementation's choosing. MISS = 1 - p(target), summed over the other tokens so
# that it stays precise when p(target) rounds to 1.
PEAK, LOG_TOTAL, MISS = range(5, 8)
# For an `Objective`. It reads LOG_NORM = logsumexp(z) and, if it smooths, SPREAD = mean(class_weight * (z - z_target)).
# It leaves the coefficients of its gradient: OWN * (onehot - p) + SHIFT * p + EVEN * class_weight.
LOG_NORM, SPREAD, OWN, SHIFT, EVEN = range(8, 13)
# Logits that already exist may have rows to skip. Those have a summary of zeros, and the others have SCORED = 1.
SCORED = 13
COLUMNS = 14

# A tile's rows are padded to a multiple of this many elements, so that any vocabulary gets aligned, wide loads.
ROW_ALIGNMENT = 64

# Stands in for a logit of -inf, where 0 * -inf would poison the entropy.
FLOOR = -1e30


class Transform(NamedTuple):
    """z = outer * tanh(inner * x) when `capped`, and z = inner * x otherwise."""

    inner: float
    outer: float
    capped: bool

    @classmethod
    def of(cls, logit_scale: float, softcap: float | None, temperature: float) -> "Transform":
        if softcap is None:
            return cls(logit_scale / temperature, 1.0, False)
        return cls(logit_scale / softcap, softcap / temperature, True)

    @property
    def slope(self) -> float:
        """dz/dx at 0. Tiles leave this factor out of their gradient; it is applied afterwards in float32."""
        return self.inner * self.outer


class Wanted(NamedTuple):
    """Which statistics to compute besides the log-prob."""

    entropy: bool = False
    mean_logits: bool = False
    is_top1: bool = False
    log_sum_sq_probs: bool = False


def checked_transform(logit_scale: float, softcap: float | None, temperature: float) -> Transform:
    check_number("temperature", temperature, positive=True)
    check_scaling("", logit_scale, softcap)
    return Transform.of(float(logit_scale), softcap and float(softcap), float(temperature))
