"""TRL's `selective_log_softmax` on our kernel, for the trainers and the declined calls that still build logits."""

from torch import Tensor

from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.checks import ID_DTYPES
from patchkit.kernels.losses import logits as kernel
from patchkit.patcher.report import JOURNAL
from patchkit.replacements import RL_REPLACEMENTS
from patchkit.replacements.operations import suits_triton


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """Float32 log-probs of one id a row. It never waits for the device, so an id out of range gives NaN."""
    scores = kernel.selective_log_softmax(logits, index, mask=row_mask, temperature=temperature, check_targets=False)
    return scores.logprobs


def fused_log_softmax(logits: Tensor, index: Tensor, *options: object, rounded: bool = False) -> Tensor | None:
    """None if the stock code must run. If `rounded`, the result has the dtype that torch's log-softmax would give."""
    one_id_a_row = index.shape == logits.shape[:-1] and index.dtype in ID_DTYPES
    if not (one_id_a_row and index.device == logits.device and suits_triton(logits)):
        return None
    JOURNAL.record("head", "any", "selective_log_softmax", "triton")
    logprobs = RL_REPLACEMENTS["selective_log_softmax"](logits, index, *options)
    promoted = logits.is_cuda and autocast_dtype("cuda") is not None
    return logprobs.to(logits.dtype) if rounded and not promoted else logprobs
