"""Tensors in, tensors out: Triton kernels, each with a plain torch path beside it."""

from patchkit.kernels.head.api import TokenScores, linear_logprobs
from patchkit.kernels.layers.api import DynamicTanh, add_rms_norm, dynamic_tanh, glu, layer_norm, rms_norm, rope

__all__ = [
    "DynamicTanh",
    "TokenScores",
    "add_rms_norm",
    "dynamic_tanh",
    "glu",
    "layer_norm",
    "linear_logprobs",
    "rms_norm",
    "rope",
]
