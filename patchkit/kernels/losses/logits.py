"""Per-token log-probs, from logits that already exist."""

from torch import Tensor

from patchkit.kernels.checks import ID_DTYPES, check_ids, check_tensor
from patchkit.kernels.head.api import TokenScores
from patchkit.kernels.head.layout import Wanted, checked_transform
from patchkit.kernels.losses.options import public_loss
from patchkit.kernels.losses.rows import ScoredLogits, Scoring, check_logits


@public_loss()
def selective_log_softmax(
    logits: Tensor,
    index: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
    inplace: bool = False,
    check_targets: bool = True,
) -> TokenScores:
    """Log-probs of `index` under softmax(logits / temperature). The arithmetic and the results are float32.

    Args:
        logits: [..., V], float32, bfloat16 or float16. A slice such as `logits[:, :-1]` is not copied.
        index: [...], int64 or int32. `logits[i]` predicts `index[i]`: nothing is shifted.
        mask: [...]. Where it is zero the logits are not read, and the results and gradients are zero.
        temperature: Divides the logits.
        entropy: Also return each distribution's entropy, which is differentiable.
        inplace: Let the backward pass overwrite the logits with their gradient.
        check_targets: False saves a wait for the device. An id outside [0, V) then gives NaN instead of an error.
    """
    check_logits(logits)
    check_tensor("index", index, ID_DTYPES, ("logits", logits), logits.shape[:-1])
    if mask is not None:
        check_tensor("mask", mask, None, ("logits", logits), index.shape)
    scoring = Scoring(checked_transform(1.0, None, temperature), Wanted(entropy=bool(entropy)), inplace=inplace)
    if check_targets:
        check_ids("index", index, mask, logits.shape[-1], "be masked")
    return TokenScores(*ScoredLogits.apply(logits, index, mask, scoring))
