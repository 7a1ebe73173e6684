"""A short causal convolution of each channel, along a tree of tokens: silu(conv(x)), or gated, c * conv(b * x).

A token looks its earlier inputs up in a table. They are nearly always its neighbours, which the cache then has.
Backward first finds the gradient of each convolved value. Then each input gathers it from the tokens that read it, so
every sum has a fixed order, and the result can take the input's place.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from patchkit.kernels.launcher import ceil_div, launcher
from patchkit.kernels.layers.glu import activate
from patchkit.kernels.layers.tiles import finish_sums, row_tile
from patchkit.kernels.recurrent.reach import Reach
from patchkit.kernels.recurrent.tree import GIVEN

MOST_TAPS = 8
TILE = {"elements": 2048, "per_thread": 16, "widest": 128}
SUMMING_TILE = {"elements": 1024, "per_thread": 8, "widest": 128}  # which also holds a sum for each tap
SUMMED_TILES = 16  # by one program
FORK_TILE = {"elements": 2048, "per_thread": 16, "widest": 64}

_GIVEN = tl.constexpr(GIVEN)


class Filter(NamedTuple):
    weight: Tensor  # [channels, 1, taps], as in an `nn.Conv1d`. The last tap is for the token's own input.
    bias: Tensor | None
    is_gated: bool  # it takes b, c and x side by side

    def by_tap(self) -> Tensor:
        """[taps, channels], of which a thread reads several channels at once."""
        return self.weight[:, 0].T.contiguous()


@triton.jit
def _spread(pointer: tl.tensor, column: tl.tensor, tile: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """A parameter, in the tile's shape. As one line it would get its own layout, and draw the tile into that."""
    return tl.load(tl.broadcast_to(pointer + column, tile.shape), column < WIDTH, 0.0).to(tl.float32)


@triton.jit
def _input(
    x_ptr: tl.tensor,
    stride: tl.tensor,
    given_ptr: tl.tensor,
    source: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
) -> tl.tensor:
    """Rounded as a state is, so that it makes no difference which pass a token was in."""
    own, is_token = x_ptr + source.to(tl.int64) * stride + column, inside & (source >= 0)
    x = tl.load(own, is_token, 0.0).to(tl.float32)
    if GATED:
        x = (x * tl.load(own + 2 * WIDTH, is_token, 0.0).to(tl.float32)).to(x_ptr.dtype.element_ty).to(tl.float32)
    if given_ptr is not None:
        line = (-source + _GIVEN).to(tl.int64)
        x += tl.load(given_ptr + line * WIDTH + column, inside & (line >= 0), 0.0).to(tl.float32)
    return x


@triton.jit
def _convolved(
    x_ptr: tl.tensor,
    stride: tl.tensor,
    given_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    column: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The value, and each tap's input."""
    inside = (row < rows) & (column < WIDTH)
    own = _input(x_ptr, stride, None, row, column, inside, WIDTH, GATED)
    inputs: tl.tuple = ()
    for tap in tl.static_range(TAPS - 1):
        source = tl.load(sources_ptr + row * (TAPS - 1) + tap, row < rows, 0)
        inputs += (_input(x_ptr, stride, given_ptr, source, column, inside, WIDTH, GATED),)
    inputs += (own,)
    total = tl.zeros(own.shape, tl.float32)
    if bias_ptr is not None:
        total += _spread(bias_ptr, column, total, WIDTH)
    for tap in tl.static_range(TAPS):
        total += inputs[tap] * _spread(weight_ptr + tap * WIDTH, column, total, WIDTH)
    return total, inputs


@triton.jit
def _tile(WIDTH: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's number down the rows, and its columns."""
    across: tl.constexpr = (WIDTH + BLOCK - 1) // BLOCK
    return tl.program_id(0) // across, tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)[None, :]


@triton.jit(do_not_specialize=["rows"])
def convolution_kernel(
    x_ptr: tl.tensor,
    stride: tl.tensor,
    given_ptr: tl.tensor,
    sources_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    down, column = _tile(WIDTH, BLOCK)
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (column < WIDTH)
    if GATED:
        gate = tl.load(x_ptr + row.to(tl.int64) * stride + WIDTH + column, inside, 0.0).to(tl.float32)
    total, _ = _convolved(
        x_ptr, stride, given_ptr, sources_ptr, weight_ptr, bias_ptr, row, rows, column, WIDTH, TAPS, GATED
    )
    out = total * gate if GATED else activate(total, 0)[0]
    tl.store(out_ptr + row.to(tl.int64) * WIDTH + column, out.to(out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["ends_ptr"])
def last_inputs_kernel(
    x_ptr: tl.tensor,
    stride: tl.tensor,
    given_ptr: tl.tensor,
    ends_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    down, column = _tile(WIDTH, BLOCK)
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    inside = (row < rows) & (column < WIDTH)
    x = _input(x_ptr, stride, given_ptr, tl.load(ends_ptr + row, row < rows, 0), column, inside, WIDTH, GATED)
    tl.store(out_ptr + row.to(tl.int64) * WIDTH + column, x.to(out_ptr.dtype.element_ty), inside)


@triton.jit(do_not_specialize=["rows"])
def convolved_gradient_kernel(
    grad_ptr: tl.tensor,
    x_ptr: tl.tensor,
    stride: tl.tensor,
    sources_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    inner_ptr: tl.tensor,
    out_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    TILES: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """That goes to `inner_ptr`, and any gate's to `out_ptr`. The sums are for each tap, and then for a bias."""
    down, column = _tile(WIDTH, BLOCK)
    sums: tl.tuple = ()
    for _ in tl.static_range(TAPS + 1):
        sums += (tl.zeros((ROWS, BLOCK), tl.float32),)
    for tile in range(TILES):
        row = (down * TILES + tile) * ROWS + tl.arange(0, ROWS)[:, None]
        inside, dense = (row < rows) & (column < WIDTH), row.to(tl.int64) * WIDTH + column
        grad, of_gate = tl.load(grad_ptr + dense, inside, 0.0), row.to(tl.int64) * stride + WIDTH + column
        if GATED:
            slope = tl.load(x_ptr + of_gate, inside, 0.0).to(tl.float32)
        total, inputs = _convolved(
            x_ptr, stride, None, sources_ptr, weight_ptr, bias_ptr, row, rows, column, WIDTH, TAPS, GATED
        )
        tl.debug_barrier()  # either result may take the place of what was read
        if GATED:
            tl.store(out_ptr + of_gate, (grad.to(tl.float32) * total).to(out_ptr.dtype.element_ty), inside)
        else:
            slope = activate(total, 0)[1]
        inner = grad.to(tl.float32) * slope
        tl.store(inner_ptr + dense, inner.to(inner_ptr.dtype.element_ty), inside)
        if sums_ptr is not None:
            added: tl.tuple = ()
            for tap in tl.static_range(TAPS):
                added += (sums[tap] + inner * inputs[tap],)
            sums = added + (sums[TAPS] + inner,)  # noqa: RUF005 - Triton 3.6 has no star expressions
    if sums_ptr is not None:
        for tap in tl.static_range(TAPS + (bias_ptr is not None)):
            own = sums_ptr + (down.to(tl.int64) * (TAPS + (bias_ptr is not None)) + tap) * WIDTH + column
            tl.store(own, tl.sum(sums[tap], 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize_on_alignment=["bounds_ptr", "readers_ptr"])
def far_gradient_kernel(
    inner_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bounds_ptr: tl.tensor,
    readers_ptr: tl.tensor,
    far_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """What a fork gets from all its far readers."""
    fork, column = _tile(WIDTH, BLOCK)
    first, stop = tl.load(bounds_ptr + fork), tl.load(bounds_ptr + fork + 1)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    while first < stop:
        place = first + tl.arange(0, ROWS)[:, None]
        reader, inside = tl.load(readers_ptr + place, place < stop, 0), (place < stop) & (column < WIDTH)
        inner = tl.load(inner_ptr + (reader // (TAPS - 1)).to(tl.int64) * WIDTH + column, inside, 0.0)
        weight = tl.load(weight_ptr + reader % (TAPS - 1) * WIDTH + column, inside, 0.0)
        total += inner.to(tl.float32) * weight.to(tl.float32)
        first += ROWS
    tl.store(far_ptr + fork.to(tl.int64) * WIDTH + column, tl.sum(total, 0, keep_dims=True), column < WIDTH)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["forks_ptr"])
def input_gradient_kernel(
    inner_ptr: tl.tensor,
    far_ptr: tl.tensor,
    x_ptr: tl.tensor,
    stride: tl.tensor,
    sources_ptr: tl.tensor,
    forks_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    out_ptr: tl.tensor,
    rows: tl.tensor,
    WIDTH: tl.constexpr,
    TAPS: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    down, column = _tile(WIDTH, BLOCK)
    row = down * ROWS + tl.arange(0, ROWS)[:, None]
    dtype = out_ptr.dtype.element_ty
    is_column, own = column < WIDTH, row.to(tl.int64) * stride + column
    inside = (row < rows) & is_column
    if GATED:
        b, x = tl.load(x_ptr + own, inside, 0.0), tl.load(x_ptr + own + 2 * WIDTH, inside, 0.0)
    total = tl.zeros((ROWS, BLOCK), tl.float32)
    for ahead in tl.static_range(TAPS):
        reader, tap = row + ahead, TAPS - 1 - ahead
        reads = reader < rows
        if ahead:
            reads = tl.load(sources_ptr + reader * (TAPS - 1) + tap, reads, -1) == row
        inner = tl.load(inner_ptr + reader.to(tl.int64) * WIDTH + column, reads & is_column, 0.0)
        total += inner.to(tl.float32) * _spread(weight_ptr + tap * WIDTH, column, total, WIDTH)
    fork = tl.load(forks_ptr + row, row < rows, -1)
    total += tl.load(far_ptr + fork.to(tl.int64) * WIDTH + column, (fork >= 0) & is_column, 0.0)
    if GATED:
        tl.debug_barrier()  # each gradient may take the place of a factor that the other needs
        tl.store(out_ptr + own + 2 * WIDTH, (total * b.to(tl.float32)).to(dtype), inside)
        total *= x.to(tl.float32)
    tl.store(out_ptr + own, total.to(dtype), inside)


def _programs(rows: int, width: int, tile: dict[str, int]) -> int:
    return ceil_div(rows, tile["ROWS"]) * ceil_div(width, tile["BLOCK"])


def summers(rows: int, width: int) -> int:
    """How many partial sums backward makes of each parameter's gradient."""
    return ceil_div(rows, row_tile(width, **SUMMING_TILE)["ROWS"] * SUMMED_TILES)


def forward(x: Tensor, conv: Filter, reach: Reach, given: Tensor | None) -> Tensor:
    """`x` is [tokens, its channels and any others], and `given` is what `last_inputs` gave in the pass before."""
    (width, _, taps), rows = conv.weight.shape, x.shape[0]
    out, tile = x.new_empty(rows, width), row_tile(width, **TILE)
    launcher(convolution_kernel, _programs(rows, width, tile))(
        x, x.stride(0), given, reach.sources, conv.by_tap(), conv.bias, out, rows, width, taps, conv.is_gated, **tile
    )
    return out


def last_inputs(x: Tensor, conv: Filter, reach: Reach, given: Tensor | None) -> Tensor:
    """The state after each wanted token: [wanted, taps - 1, channels], oldest first."""
    width, rows = len(conv.weight), reach.ends.numel()
    out, tile = x.new_empty(*reach.ends.shape, width), row_tile(width, **TILE)
    launcher(last_inputs_kernel, _programs(rows, width, tile))(
        x, x.stride(0), given, reach.ends, out, rows, width, conv.is_gated, **tile
    )
    return out


def backward(grad: Tensor, x: Tensor, conv: Filter, reach: Reach, out: Tensor, trained: bool) -> list[Tensor]:
    """Writes the input's gradient to `out`, which is laid out as `x` or is `x`. Unless gated, it spoils `grad`.

    If `trained`, it returns the gradients of the weight and of any bias.
    """
    weight, (_, bias, is_gated), (width, _, taps), rows = conv.by_tap(), conv, conv.weight.shape, x.shape[0]
    inner = torch.empty_like(grad) if is_gated else grad
    tile, tiles = (row_tile(width, **SUMMING_TILE), SUMMED_TILES) if trained else (row_tile(width, **TILE), 1)
    down = ceil_div(rows, tile["ROWS"] * tiles)
    sums = x.new_empty(down, taps + (bias is not None), width, dtype=torch.float32) if trained else None
    launcher(convolved_gradient_kernel, down * ceil_div(width, tile["BLOCK"]))(
        grad, x, x.stride(0), reach.sources, weight, bias, inner, out, sums, rows, width, taps, is_gated, tiles, **tile
    )
    forks, tile = len(reach.bounds) - 1, row_tile(width, **FORK_TILE)
    far = x.new_empty(max(forks, 1), width, dtype=torch.float32)
    if forks:
        launcher(far_gradient_kernel, forks * ceil_div(width, tile["BLOCK"]))(
            inner, weight, reach.bounds, reach.readers, far, width, taps, **tile
        )
    tile = row_tile(width, **TILE)
    launcher(input_gradient_kernel, _programs(rows, width, tile))(
        inner, far, x, x.stride(0), reach.sources, reach.forks, weight, out, rows, width, taps, is_gated, **tile
    )
    if sums is None:
        return []
    by_tap, of_bias = torch.empty_like(weight), [] if bias is None else [torch.empty_like(bias)]
    finish_sums(sums, [*by_tap, *of_bias])
    return [by_tap.T.contiguous()[:, None], *of_bias]
