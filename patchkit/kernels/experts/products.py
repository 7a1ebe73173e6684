"""The launches of the grouped product. Its rows are an order's, and all operands but the weight have one dtype."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from patchkit.kernels.experts.activations import KINDS
from patchkit.kernels.experts.configurations import Configuration, Tile, configuration, covering, options
from patchkit.kernels.experts.order import Order, most_tiles
from patchkit.kernels.experts.product_kernel import experts_product_kernel
from patchkit.kernels.experts.stacks import Activation
from patchkit.kernels.launcher import ceil_div, launcher

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


class Product(NamedTuple):
    """x @ weight.T + low @ b.T + bias, with each row's expert's matrices. Those are contiguous, or transposes of that."""

    order: Order
    x: Tensor
    gathers: bool  # whether x has a row for each token, and not for each of the order's
    weight: Tensor  # [experts, outputs, inputs]
    address: Tensor | None = None  # where the weight really is
    bias: Tensor | None = None
    low: Tensor | None = None  # [rows, rank]
    b: Tensor | None = None  # [experts, outputs, rank]

    @property
    def tiles(self) -> Configuration:
        return configuration(self.x.device, self.x.dtype, self.weight.dtype)

    def new(self, width: int, dtype: torch.dtype | None = None) -> Tensor:
        return self.x.new_empty(self.order.rows, width, dtype=dtype)


def _launch(
    product: Product,
    tile: Tile,
    out: Tensor | None,
    gains: Tensor | None = None,
    scale: float | None = None,
    scatters: bool = False,
    activation: Activation | None = None,
    firsts: tuple[Tensor | None, Tensor | None, Tensor | None] = (None, None, None),
) -> None:
    order, x, gathers, weight, address, bias, low, b = product
    _, outputs, inputs = weight.shape
    columns, rank = covering(outputs, tile.columns), 0 if b is None else b.shape[2]
    tensors = order.table, x, weight if address is None else address, low, b, bias, out, gains, scale, *firsts
    routing = order.experts, covering(order.experts, 2**30), order.slots
    matrix = inputs, outputs, None if address is None else _DTYPES[weight.dtype], not weight.is_contiguous()
    adapter = rank, covering(rank, min(tile.depth, 32)), b is not None and not b.is_contiguous()
    kind, interleaved, alpha, limit = activation or Activation("")
    ending = gathers, scatters, KINDS[kind] if activation else None, interleaved, float(alpha), float(limit)
    sides = tile.rows, columns, covering(inputs, tile.depth), tile.heights
    launch = launcher(experts_product_kernel, most_tiles(order, tile.rows) * ceil_div(outputs, columns))
    launch(*tensors, *routing, *matrix, *adapter, *ending, *sides, **options(tile))


def low_rank(product: Product, scale: float) -> Tensor:
    """A product with few outputs, times `scale`."""
    out = product.new(product.weight.shape[1])
    _launch(product, product.tiles.low_rank, out, scale=float(scale))
    return out


def by_pair(product: Product, tile: Tile, gains: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
    """[tokens, slots, outputs]. Only the bias is multiplied by the gains."""
    out = product.new(outputs := product.weight.shape[1], dtype)
    _launch(product, tile, out, None if product.bias is None else gains, scatters=True)
    return out.view(-1, product.order.slots, outputs)


def activate(
    product: Product, activation: Activation, gains: Tensor, first: Tensor | None, hidden: Tensor | None
) -> None:
    """Fills those that are given: `first` with the product, and `hidden` with its activation times the gains."""
    _launch(product, product.tiles.first, hidden, gains, activation=activation, firsts=(first, None, None))


def pass_back(
    product: Product, activation: Activation, gains: Tensor, first: Tensor, first_grad: Tensor, hidden: Tensor | None
) -> Tensor:
    """The gains' gradient in float32, where the product is that of `hidden`. Fills that, if given, and `first_grad`."""
    tile, inner = product.tiles.first_gradient, product.weight.shape[1]
    shares = product.new(ceil_div(inner, covering(inner, tile.columns)), torch.float32)
    _launch(product, tile, hidden, gains, activation=activation, firsts=(first, first_grad, shares))
    return shares.sum(1).view(gains.shape)
