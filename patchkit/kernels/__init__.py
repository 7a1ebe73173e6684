"""Tensors in, tensors out: Triton kernels, each with a plain torch path beside it."""

from patchkit.kernels.head.api import TokenScores, linear_logprobs
from patchkit.kernels.layers.api import DynamicTanh, add_rms_norm, dynamic_tanh, glu, layer_norm, rms_norm, rope
from patchkit.kernels.losses.cross_entropy import cross_entropy, linear_cross_entropy
from patchkit.kernels.losses.distillation import DistillationOutput, linear_distillation_loss
from patchkit.kernels.losses.grpo import GRPOOutput, grpo_loss, linear_grpo_loss
from patchkit.kernels.losses.grpo_formula import grpo_compute_loss
from patchkit.kernels.losses.logits import selective_log_softmax
from patchkit.kernels.losses.modules import (
    CrossEntropyLoss,
    GRPOLoss,
    LinearCPOLoss,
    LinearCrossEntropyLoss,
    LinearDistillationLoss,
    LinearDPOLoss,
    LinearGRPOLoss,
    LinearKTOLoss,
    LinearORPOLoss,
    LinearSimPOLoss,
    SelectiveLogSoftmax,
)
from patchkit.kernels.losses.preference import (
    KTOOutput,
    PreferenceOutput,
    linear_cpo_loss,
    linear_dpo_loss,
    linear_kto_loss,
    linear_orpo_loss,
    linear_simpo_loss,
)

__all__ = [
    "CrossEntropyLoss",
    "DistillationOutput",
    "DynamicTanh",
    "GRPOLoss",
    "GRPOOutput",
    "KTOOutput",
    "LinearCPOLoss",
    "LinearCrossEntropyLoss",
    "LinearDPOLoss",
    "LinearDistillationLoss",
    "LinearGRPOLoss",
    "LinearKTOLoss",
    "LinearORPOLoss",
    "LinearSimPOLoss",
    "PreferenceOutput",
    "SelectiveLogSoftmax",
    "TokenScores",
    "add_rms_norm",
    "cross_entropy",
    "dynamic_tanh",
    "glu",
    "grpo_compute_loss",
    "grpo_loss",
    "layer_norm",
    "linear_cpo_loss",
    "linear_cross_entropy",
    "linear_distillation_loss",
    "linear_dpo_loss",
    "linear_grpo_loss",
    "linear_kto_loss",
    "linear_logprobs",
    "linear_orpo_loss",
    "linear_simpo_loss",
    "rms_norm",
    "rope",
    "selective_log_softmax",
]
