"""Tensors in, tensors out: Triton kernels, each with a plain torch path beside it."""

from patchkit.kernels.head.api import TokenScores, linear_logprobs

__all__ = ["TokenScores", "linear_logprobs"]
