"""Compile every Triton kernel for NVIDIA and AMD targets, with the arguments that it really gets. Needs no GPU."""

import argparse
import itertools
from collections import defaultdict
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch
import triton
from torch import Tensor
from triton.backends.compiler import GPUTarget

from patchkit import kernels
from patchkit.kernels.attention import Layout
from patchkit.kernels.attention.sums import sum_repeats
from patchkit.kernels.attention.tiled import Tiling
from patchkit.kernels.backend import FLOAT_DTYPES
from patchkit.kernels.copies import copy_all
from patchkit.kernels.decode.attention import attend
from patchkit.kernels.decode.cache import Cache, Rows
from patchkit.kernels.decode.choice import Settings, choose
from patchkit.kernels.decode.products import Adapter, Linear, Product
from patchkit.kernels.decode.store import Heads
from patchkit.kernels.decode.stream import Stream, settle
from patchkit.kernels.four_bit import FourBit, dequantise
from patchkit.kernels.layers import dora
from patchkit.kernels.layers.norm import Norm

TARGETS = {
    **{f"sm_{number}": GPUTarget("cuda", number, 32) for number in (70, 75, 80, 86, 90, 100, 120)},
    "gfx942": GPUTarget("hip", "gfx942", 64),
}


@dataclass
class Driver:
    """As much of Triton's as it takes to compile."""

    name: str

    def get_current_device(self) -> str:
        return self.name

    def get_current_stream(self, _device: str) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return TARGETS[self.name]


def launch_everything(dtype: torch.dtype, plain: bool) -> None:
    """Forward and backward, with no options or with all of them. Nothing runs, so the values mean nothing."""

    def new(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype, requires_grad=True)

    x, weight, ids = new(5, 1152), new(1152), torch.arange(5)
    bias, angles = None if plain else new(1152), new(1, 5, 128 if plain else 32).detach()
    options: dict[str, Any] = {"softcap": 9.0, "entropy": True, "lookahead": False, "bias": new(50257)}
    scores = kernels.linear_logprobs(new(5, 8), new(50257, 8), ids, **{} if plain else options)
    logits, tokens = new(1, 5, 32000 if plain else 50257), torch.zeros(1, 5)
    smooth: dict[str, Any] = {"label_smoothing": 0.1, "z_loss": 1e-4, "class_weight": torch.ones(50257)}
    policy: dict[str, Any] = dict.fromkeys(("old_logprobs", "ref_logprobs", "vllm_ratio"), tokens)
    policy["loss_type"] = "vespo"
    teacher: dict[str, Any] = {"teacher_hidden": new(5, 8), "teacher_weight": new(50304, 8)}
    if not plain:
        teacher |= {"bias": new(50257), "teacher_bias": new(50304), "softcap": 9.0, "teacher_softcap": 9.0}
        teacher |= {"beta": 1.0, "hard_weight": 0.5}
    outputs = [
        kernels.cross_entropy(logits, ids[None], **{} if plain else smooth),
        kernels.grpo_loss(logits, ids[None], advantages=tokens, **{} if plain else policy).loss,
        kernels.linear_distillation_loss(new(5, 8), new(50257, 8), ids, **teacher).loss,
        *(score for score in scores if score is not None),
        *(kernels.add_rms_norm(x, x, weight) if plain else [kernels.layer_norm(x, weight, bias)]),
        kernels.rms_norm(new(5, 4, 128), new(128).requires_grad_(plain)),
        *kernels.rope(new(1, 4, 5, 128), new(1, 2, 5, 128), angles, angles),
        *(kernels.glu(x, x, activation) for activation in (["silu"] if plain else ["gelu", "gelu_tanh"])),
        kernels.dynamic_tanh(x, new(1), weight, bias),
    ]
    torch.stack([output.sum() for output in outputs]).sum().backward()
    sum_repeats(x, ids, ids, new(4, 1152))
    if dtype == torch.bfloat16 and plain:  # these are slow to compile
        tiling, q = Tiling(Layout([5], [np.arange(5)], np.arange(5), x.device), 4, 2, 0.1, 3), new(5, 4, 64)
        tiling.backward(q, q, q[:, :2], q[:, 2:], *tiling.forward(q, q[:, :2], q[:, 2:]))
    copy_all([x, x.float()], [x, x], matrices=not plain)
    gain = dora.Gain(weight, dora.row_squares(new(1152, 64), new(8, 64), new(1152, 8), 2.0), bias, None if plain else x)
    dora.forward(x, gain, x)
    dora.backward(x, x, gain, x)
    launch_decoding(dtype, plain)


@mock.patch("patchkit.kernels.decode.products.multiprocessors", lambda _: 132)
def launch_decoding(dtype: torch.dtype, plain: bool) -> None:
    def new(*shape: int) -> Tensor:
        return torch.zeros(shape, dtype=dtype)

    x, numbers, size = new(2, 2048 if plain else 200), np.arange(2), 128 if plain else 80
    adapter = Adapter(new(16, x.shape[1]), new(4 * size, 16), 1.0, 0.0 if plain else 0.1)
    bias, gain = (None, None) if plain else (new(4 * size), new(4 * size).float())
    linears = [Linear(new(4 * size, x.shape[1]), bias, adapter, gain)] * 3
    joined, norm = Product(linears, dtype)(x), Norm(new(size), None, 1e-6)
    Product(linears[:2], dtype, "silu")(x)
    words, floats = torch.zeros(4 * size, x.shape[1] // 8, dtype=torch.int32), torch.zeros(256)
    packed = FourBit(words, floats, 64, *((floats.byte(), (floats,) * 3) if plain else (floats,)))
    Product([linears[0]._replace(weight=packed)] * 2, dtype, "silu" if plain else None)(x)
    dequantise(packed, dtype)
    settle(Stream(new(2, 12 * size), joined, None if plain else norm), norm, dtype)

    cache = Cache([(new(3, 2, size), new(3, 2, size))], [np.arange(3)], numbers * 0, torch.zeros(2).long(), 100)
    rows, (layer,) = Rows(cache, numbers, cache.ends, numbers), cache.layers
    layer.window, angles = None if plain else 9, [new(1, 2, size if plain else 32)] * 2
    attend(joined, Heads((8, 2), (norm, norm), angles), layer, rows, 0.1, None if plain else 30.0)

    logits, flags = torch.zeros(2, 151936), torch.zeros(2, 151936, dtype=torch.uint8)
    settings = Settings(flags) if plain else Settings(flags, flags, 1.1, flags.int(), 0.7, 20, 0.9, 0.1)
    choose(logits, logits, rows.rows, rows.latest, cache.ends[:, None], cache.ends, 0, 0, settings)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=["sm_80", "sm_90", "gfx942"])
    names = parser.parse_args().targets
    run, binaries = triton.JITFunction.run, defaultdict(set)

    def only_compile(kernel: Any, *args: Any, **options: Any) -> None:
        compiled = run(kernel, *args, **options | {"warmup": True})
        for name, value in zip(kernel.arg_names, args, strict=False):  # a launch would fail, and the interpreter not
            if value is None and compiled.src.signature[name] != "constexpr":
                raise TypeError(f"{kernel.__name__} gets None for {name}, whose annotation makes it a number")
        binaries[triton.runtime.driver.active.name, kernel.__name__].add(compiled.kernel)

    with (
        mock.patch.object(triton.JITFunction, "run", only_compile),
        mock.patch("patchkit.kernels.head.products.backend_for", return_value="triton"),
        mock.patch("patchkit.kernels.layers.api.backend_for", return_value="triton"),
    ):
        for name in names:
            triton.runtime.driver.set_active(Driver(name))
            for dtype, plain in itertools.product(FLOAT_DTYPES if name == "sm_90" else [torch.bfloat16], (True, False)):
                launch_everything(dtype, plain)
    for (name, kernel), variants in binaries.items():
        sizes = sorted(map(len, variants))
        print(f"{name} {kernel}: {len(sizes)} variants, {sizes[0]} to {sizes[-1]} bytes")


if __name__ == "__main__":
    main()
