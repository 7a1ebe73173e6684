"""The experts' forward and backward passes, as grouped products over rows that are sorted by expert.

A gain's gradient is <grad, hidden @ W.T>, which is <grad @ W, hidden>. The backward pass has both of those, so it needs
no expert's output. The tape has x, x in its adapter's rank, the gains, the order and the first product.
"""

import torch
from torch import Tensor

from patchkit.kernels.experts import adapters, products
from patchkit.kernels.experts.configurations import configuration
from patchkit.kernels.experts.order import Order, sort
from patchkit.kernels.experts.products import Product
from patchkit.kernels.experts.stacks import Activation, Gradients, Stack, Trained
from patchkit.kernels.experts.sums import combine, outer
from patchkit.kernels.tape import Tape, pop


def _product(order: Order, x: Tensor, gathers: bool, stack: Stack, backwards: bool = False) -> Product:
    """Of x with the stack, or `backwards` with its transpose. The adapter's first half is run here."""
    weight, address, bias, a, b, scale = adapters.for_products(stack, x.dtype)
    if backwards:
        weight, bias = weight.mT, None
    product = Product(order, x, gathers, weight, address, None if bias is None else bias.contiguous())
    if a is None or b is None:
        return product
    a, b = (b.mT, a.mT) if backwards else (a, b)
    return product._replace(low=products.low_rank(Product(order, x, gathers, a), scale), b=b)


def _first(
    x: Tensor, chosen: Tensor, gains: Tensor, up: Stack, activation: Activation, tape: Tape, hidden: Tensor | None
) -> Order:
    order = sort(chosen, len(up.weight))
    product = _product(order, x, True, up)
    first = None if getattr(tape, "maxlen", None) == 0 else product.new(up.weight.shape[1])
    products.activate(product, activation, first, hidden)
    tape += x, product.low, gains, order.table, first
    return order


def record(
    x: Tensor, chosen: Tensor, gains: Tensor, up: Stack, down: Stack, activation: Activation, tape: Tape
) -> None:
    """`forward` for the tape alone, which needs no second product."""
    _first(x, chosen, gains, up, activation, tape, None)


def forward(
    x: Tensor, chosen: Tensor, gains: Tensor, up: Stack, down: Stack, activation: Activation, tape: Tape
) -> Tensor:
    """[tokens, width], in the dtype of x, which is that of the products. All three are contiguous.

    `chosen` is int64 and `gains` any float, both [tokens, experts a token]. With `tape.maxlen == 0` nothing is kept.
    """
    hidden = x.new_empty(chosen.numel(), down.weight.shape[2])
    product = _product(_first(x, chosen, gains, up, activation, tape, hidden), hidden, False, down)
    outputs = products.by_pair(product)
    del hidden, product
    return combine(outputs, gains)


def _gradients(
    back: Product, x: Tensor | None, low: Tensor | None, factors: Tensor | None, stack: Stack, trained: Trained
) -> Gradients:
    """`back` takes the output's gradient through the stack. Either it gathers, or x has a row for each token.

    `low` is x in the adapter's rank, and `factors` multiplied each row's bias. Each is given only if it is needed.
    """
    order, grad, tiles = back.order, back.x, configuration(back.x.device, back.x.dtype, back.x.dtype)
    of_grad, of_x = (0, None) if back.gathers else (None, 0)
    weight = bias = a = b = None
    if trained.adapter:
        assert x is not None and low is not None and back.low is not None
        assert stack.a is not None and stack.b is not None
        a = outer(order, x, back.low, of_x, torch.empty_like(stack.a).mT, tiles.adapter_gradient).mT
        b = outer(order, grad, low, of_grad, stack.b.new_empty(stack.b.shape), tiles.adapter_gradient)
        b = adapters.as_peft_has_it(b)
    if trained.bias:
        assert stack.bias is not None and factors is not None
        bias = torch.empty_like(stack.bias)
        bias.copy_(outer(order, grad, factors, of_grad, bias.new_empty(*bias.shape, 1), tiles.adapter_gradient)[..., 0])
    if trained.weight:
        assert x is not None
        weight = torch.empty_like(stack.weight, device=x.device)
        if weight.is_contiguous():
            outer(order, grad, x, int(not back.gathers), weight, tiles.weight_gradient)
        else:
            outer(order, x, grad, int(back.gathers), weight.mT, tiles.weight_gradient)
    return Gradients(weight, bias, a, b)


def _through_down(
    order: Order,
    grad: Tensor,
    gains: Tensor,
    first: Tensor,
    first_grad: Tensor,
    down: Stack,
    activation: Activation,
    trained: Trained,
) -> tuple[Tensor, Gradients]:
    """Fills `first_grad`, and returns the gains' gradient and the stack's, for which its inputs carry the gains."""
    back = _product(order, grad, True, down, backwards=True)
    hidden = back.new(down.weight.shape[2]) if trained.weight or trained.adapter else None
    gains_grad = products.pass_back(back, activation, gains, first, first_grad, hidden)
    if down.bias is not None:
        gains_grad += products.with_vectors(order, grad, down.bias)
    low = None
    if trained.adapter and hidden is not None and back.b is not None:
        low = products.low_rank(Product(order, hidden, False, back.b.mT), down.scale)
    factors = gains.flatten().index_select(0, order.pairs).to(grad.dtype) if trained.bias else None
    return gains_grad, _gradients(back, hidden, low, factors, down, trained)


def backward(
    grad: Tensor,
    up: Stack,
    down: Stack,
    activation: Activation,
    tape: Tape,
    trained: tuple[Trained, Trained],
    overwrites: bool,
) -> tuple[Tensor, Tensor, Gradients, Gradients]:
    """The gradients of x, of the gains in float32, and of each stack. If it `overwrites`, it may spoil the tape."""
    first, table, gains, low, x = pop(tape), pop(tape), pop(tape), tape.pop(), pop(tape)
    order, grad = Order(table, len(up.weight), gains.shape[1]), grad.to(x.dtype).contiguous()
    first_grad = first if overwrites else torch.empty_like(first)
    gains_grad, down_grads = _through_down(order, grad, gains, first, first_grad, down, activation, trained[1])
    del first
    back = _product(order, first_grad, False, up, backwards=True)
    x_grad = combine(products.by_pair(back))
    factors = x.new_ones(order.rows) if trained[0].bias else None
    return x_grad, gains_grad, _gradients(back, x, low, factors, up, trained[0]), down_grads
