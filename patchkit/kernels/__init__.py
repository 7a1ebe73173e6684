"""Tensors in, tensors out: Triton kernels, each with a plain torch path beside it."""

from patchkit.kernels.head.api import TokenScores, linear_logprobs
from patchkit.kernels.layers.api import DynamicTanh, add_rms_norm, dynamic_tanh, glu, layer_norm, rms_norm, rope
from patchkit.kernels.losses.grpo import LinearGRPOLoss
from patchkit.kernels.losses.grpo_formula import grpo_compute_loss

__all__ = [
    "DynamicTanh",
    "LinearGRPOLoss",
    "TokenScores",
    "add_rms_norm",
    "dynamic_tanh",
    "glu",
    "grpo_compute_loss",
    "layer_norm",
    "linear_logprobs",
    "rms_norm",
    "rope",
]
