"""The delta rule's launches, for compile_kernels.py."""

import numpy as np
import torch

from patchkit.kernels.recurrent.delta import DeltaRule, Heads
from patchkit.kernels.recurrent.tree import Tree
from patchkit.kernels.tape import Tape


def launch_heads(heads: Heads, dtype: torch.dtype) -> None:
    """Forward and backward. Nothing runs, so the values mean nothing."""
    rule = DeltaRule(Tree(np.array([-1, 0, 1, 1, 3]), np.array([1]), torch.device("cpu")), heads, dtype)
    qkv = torch.zeros(5, 2 * heads.keys * heads.key_size + heads.values * heads.value_size, dtype=dtype)
    a, b = torch.zeros(5, 2 * heads.values, dtype=dtype).chunk(2, 1)
    tape: Tape = []
    out, _ = rule.forward(qkv, a, b, torch.zeros(heads.values), torch.zeros(heads.values, dtype=dtype), None, tape)
    rule.backward(out, tape, a, b, trains=True)


def launch_delta(dtype: torch.dtype, plain: bool) -> None:
    """Real heads in bfloat16, and small odd ones in the other dtypes. These kernels are slow to compile."""
    if plain == (dtype == torch.bfloat16):
        launch_heads(Heads(16, 16, 128, 128) if plain else Heads(2, 6, 24, 40), dtype)
