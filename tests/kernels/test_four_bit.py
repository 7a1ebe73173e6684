"""The 4-bit kernels against the layout written out in torch. tests/trainers compares with bitsandbytes itself."""

import pytest
import torch

pytest.importorskip("triton")

from patchkit.kernels.decode.products import Product
from patchkit.kernels.four_bit import FourBit, dequantise
from patchkit.kernels.layers import formulas

from .test_decode import (  # noqa: F401 - a fixture
    DEVICE,
    DTYPES,
    ON_GPU,
    assert_near,
    exact_product,
    linears,
    new,
    several_multiprocessors,
)

VALUES = torch.linspace(-0.9, 1, 16, device=DEVICE) ** 3


def quantised(outputs, inputs, block=64, nested=True):
    """And its elements, in float32."""
    data = torch.randint(256, (outputs * inputs // 2,), dtype=torch.uint8, device=DEVICE)
    blocks = -(-outputs * inputs // block)
    stored = scales = new(blocks).abs() / inputs**0.5
    if nested := nested and (new(256), 2.0 ** -torch.randint(4, 7, (-(-blocks // 256),), device=DEVICE), new() / 50):
        stored = torch.randint(256, (blocks,), dtype=torch.uint8, device=DEVICE)
        scales = nested[0][stored.long()] * nested[1].repeat_interleave(256)[:blocks] + nested[2]
    codes = torch.stack([data >> 4, data & 15], 1).flatten().long()
    elements = VALUES[codes] * scales.repeat_interleave(block)[: len(codes)]
    matrix = FourBit(data.view(torch.int32).view(outputs, -1), VALUES, block, stored, nested or ())
    return matrix, elements.view(outputs, inputs)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU])
@pytest.mark.parametrize("shape", [(3, 24, 64, False), (70, 264, 32, True), (5, 1024, 4096, True)], ids=str)
def test_each_element_is_rounded_once(shape, dtype):
    matrix, elements = quantised(*shape)
    assert torch.equal(dequantise(matrix, dtype), elements.to(dtype))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("rows", "inputs", "block", "sizes", "ranks", "activation"),
    [
        (3, 256, 64, [32, 16, 16], [4, None, 8], None),
        (67, 200, 64, [70, 9], [None] * 2, None),
        (3, 256, 128, [40, 40], [4, 8], "silu"),
        (3, 96, 32, [80], [None], "gelu"),
        pytest.param(64, 4096, 64, [14336] * 2, [16] * 2, "silu", marks=pytest.mark.gpu),
        pytest.param(9, 14336, 64, [4096], [16], None, marks=pytest.mark.gpu),
    ],
    ids=str,
)
def test_a_decode_product(rows, inputs, block, sizes, ranks, activation, dtype):
    x, maps = new(rows, inputs, dtype=dtype), linears(sizes, ranks, inputs, dtype, bias=True)
    pairs = [quantised(size, inputs, block, nested=block == 64) for size in sizes]
    packed, plain = ([x._replace(weight=pair[i]) for x, pair in zip(maps, pairs, strict=True)] for i in (0, 1))
    found, exact = Product(packed, dtype, activation)(x), exact_product(x, plain)
    if activation:
        gate, up = exact.chunk(2, 1)
        assert_near(found, formulas.ACTIVATIONS[activation](gate) * up, dtype)
    else:
        assert_near(found.sum(0), exact, dtype)
