"""Causal attention over packed sequences, which may share their first tokens.

`flash` is torch's variable-length kernel. `dense` takes whatever that cannot: a CPU, float32, a softcap, odd masks.
`by_hand` serves the fused layer, and on Hopper runs `tiled`, in Triton. `sums` adds up the gradients of shared keys.
"""

from patchkit.kernels.attention.api import packed_attention
from patchkit.kernels.attention.layout import Layout

__all__ = ["Layout", "packed_attention"]
