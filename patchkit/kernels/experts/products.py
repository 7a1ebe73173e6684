"""The launches of the grouped product. Its rows are an order's, and all operands but the weight have one dtype."""

from typing import NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from patchkit.kernels.experts.activations import KINDS
from patchkit.kernels.experts.configurations import MOST_SHALLOW, Configuration, Tile, configuration, covering, options
from patchkit.kernels.experts.order import Order, bins_for, most_tiles
from patchkit.kernels.experts.product_kernel import experts_product_kernel
from patchkit.kernels.experts.stacks import Activation
from patchkit.kernels.launcher import ceil_div, launcher

_DTYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32, torch.float64: tl.float64}


class Product(NamedTuple):
    """x @ weight.T + low @ b.T + bias, with the matrices of each row's expert: contiguous, or transposes of that."""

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
    scale: float | None = None,
    scatters: bool = False,
    activation: Activation | None = None,
    first: Tensor | None = None,
    backwards: tuple[Tensor | None, ...] = (None, None, None),
) -> None:
    order, x, gathers, weight, address, bias, low, b = product
    _, outputs, inputs = weight.shape
    columns, rank = covering(outputs, tile.columns), 0 if b is None else b.shape[2]
    tensors = order.table, x, weight if address is None else address, low, b, bias, out, scale, first, *backwards
    routing = order.experts, bins_for(order.experts), order.slots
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


def by_pair(product: Product) -> Tensor:
    """[tokens, slots, outputs]."""
    _, outputs, inputs = product.weight.shape
    out, tiles = product.new(outputs), product.tiles
    _launch(product, tiles.shallow if inputs <= MOST_SHALLOW else tiles.deep, out, scatters=True)
    return out.view(-1, product.order.slots, outputs)


def with_vectors(order: Order, x: Tensor, vectors: Tensor) -> Tensor:
    """[tokens, slots] in float32: each token's row of x times each of its experts' vectors."""
    product = Product(order, x, True, vectors.to(x.dtype).contiguous()[:, None])
    _launch(product, product.tiles.low_rank, out := product.new(1, torch.float32), scatters=True)
    return out.view(-1, order.slots)


def activate(product: Product, activation: Activation, first: Tensor | None, hidden: Tensor | None) -> None:
    """Fills those that are given: `first` with the product, and `hidden` with its activation."""
    _launch(product, product.tiles.first, hidden, activation=activation, first=first)


def pass_back(
    product: Product, activation: Activation, gains: Tensor, first: Tensor, first_grad: Tensor, hidden: Tensor | None
) -> Tensor:
    """The gains' gradient in float32, where the product times the gains is the activation's gradient.

    Fills `first_grad`, which may be `first`, and if it is given, `hidden` with the activation times the gains.
    """
    tile, inner = product.tiles.first_gradient, product.weight.shape[1]
    shares = product.new(ceil_div(inner, covering(inner, tile.columns)), torch.float32)
    _launch(product, tile, hidden, activation=activation, first=first, backwards=(first_grad, gains, shares))
    return shares.sum(1).view(gains.shape)
