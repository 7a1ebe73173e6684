"""Compile every Triton kernel for NVIDIA and AMD targets. Needs no GPU."""

import itertools
from collections.abc import Iterator
from typing import Any

import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from patchkit.kernels.head import triton_tiles

TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
KERNELS = [
    (triton_tiles.summarise_kernel, triton_tiles.SUMMARISE_LAUNCH | {"WIDTH": 50257}),
    (triton_tiles.differentiate_kernel, triton_tiles.DIFFERENTIATE_LAUNCH),
    (triton_tiles.rescale_kernel, triton_tiles.RESCALE_LAUNCH),
]
TYPES = dict.fromkeys(("tile_stride", "factor_stride", "rows", "width", "first_id"), "i32")
TYPES |= {"inner": "fp32", "scale": "fp32", "targets_ptr": "*i64"}
ALIGNED = ("tile_ptr", "tile_stride", "total_ptr", "out_ptr")


def variants(kernel: Any, launch: dict[str, int]) -> Iterator[ASTSource]:
    """The kernel in each dtype, with its flags all off and all on, and aligned as the launchers align it."""
    for dtype, flag in itertools.product(("bf16", "fp16", "fp32"), (False, True)):
        constants = {p.name: launch.get(p.name, flag) for p in kernel.params if p.is_constexpr}
        types = TYPES | dict.fromkeys(constants, "constexpr") | dict.fromkeys(("tile_ptr", "out_ptr"), f"*{dtype}")
        aligned = {(i,): [["tt.divisibility", 16]] for i, name in enumerate(kernel.arg_names) if name in ALIGNED}
        yield ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants, aligned)


def main() -> None:
    for (name, target), (kernel, launch) in itertools.product(TARGETS.items(), KERNELS):
        options = {"num_warps": launch["num_warps"]}
        sizes = [len(triton.compile(source, target, options).kernel) for source in variants(kernel, launch)]
        print(f"{name} {kernel.__name__}: {len(sizes)} variants, {min(sizes)} to {max(sizes)} bytes")


if __name__ == "__main__":
    main()
