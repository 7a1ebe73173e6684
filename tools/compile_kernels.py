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
]
SCALARS = {"tile_stride": "i32", "width": "i32", "first_id": "i32", "inner": "fp32", "outer": "fp32"}


def variants(kernel: Any, launch: dict[str, int]) -> Iterator[ASTSource]:
    """The kernel in each dtype, with its flags all off and all on, and aligned as the launchers align it."""
    for dtype, flag in itertools.product(("bf16", "fp16", "fp32"), (False, True)):
        constants = {p.name: launch.get(p.name, flag) for p in kernel.params if p.is_constexpr}
        types = SCALARS | dict.fromkeys(constants, "constexpr") | {"tile_ptr": f"*{dtype}", "targets_ptr": "*i64"}
        aligned = {(kernel.arg_names.index(name),): [["tt.divisibility", 16]] for name in ("tile_ptr", "tile_stride")}
        yield ASTSource(kernel, {name: types.get(name, "*fp32") for name in kernel.arg_names}, constants, aligned)


def main() -> None:
    for (name, target), (kernel, launch) in itertools.product(TARGETS.items(), KERNELS):
        options = {"num_warps": launch["num_warps"]}
        sizes = [len(triton.compile(source, target, options).kernel) for source in variants(kernel, launch)]
        print(f"{name} {kernel.__name__}: {len(sizes)} variants, {min(sizes)} to {max(sizes)} bytes")


if __name__ == "__main__":
    main()
