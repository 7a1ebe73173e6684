"""Give rows with an advantage of 0 no backward pass, and their parameters the zero gradient that stock would."""

import contextlib
import weakref
from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.kernels import TokenScores
from patchkit.kernels.accumulation import running_totals
from patchkit.patcher.errors import PatchkitError
from patchkit.replacements.models.eligibility import Parts
from patchkit.replacements.models.probing import states_of
from patchkit.replacements.models.sharding import is_sharded
from patchkit.replacements.models.walking import trained_parameters
from patchkit.replacements.outcomes import Decline
from patchkit.replacements.planning.lockstep import in_step
from patchkit.replacements.planning.losses import reaches_zero_rows

# While GRPO or RLOO scores a micro-batch for its loss: which rows have no gradient, or why none can be said to.
IDLE_ROWS: ContextVar[Tensor | Decline | None] = ContextVar("idle_rows", default=None)

_REACHED: weakref.WeakKeyDictionary[nn.Module, dict[object, set[int]]] = weakref.WeakKeyDictionary()


def score_policy(trainer: Any, batch: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
    """The trainer's `_get_per_token_logps_and_entropies`, with the seam told of the batch's advantages."""
    idle = reaches_zero_rows(trainer, batch) or batch["advantages"] == 0
    with contextlib.ExitStack() as stack:
        if isinstance(idle, Tensor) and is_sharded(trainer.model) and torch.is_grad_enabled():
            idle = stack.enter_context(in_step(trainer, batch, idle))
        stack.callback(IDLE_ROWS.reset, IDLE_ROWS.set(idle))
        return trainer._get_per_token_logps_and_entropies(*args, **kwargs)


def reached_parameters(parts: Parts, inputs: dict[str, Any]) -> list[nn.Parameter]:
    """The trained parameters that inputs of this kind reach. Stock leaves the rest None, which spares them decay."""
    trained = trained_parameters(parts.root)
    kind = *map(id, trained), *(name for name, value in inputs.items() if value is not None)
    known = _REACHED.setdefault(parts.root, {})
    if kind not in known:
        with torch.autograd.graph.saved_tensors_hooks(lambda _: None, lambda _: torch.empty(0)):  # only the graph
            known[kind] = _leaves(states_of(parts, inputs)) | set(map(id, parts.head.parameters()))
    reached = known[kind]
    return [parameter for parameter in trained if id(parameter) in reached]


def _leaves(output: Tensor) -> set[int]:
    nodes: set[Any] = set()
    frontier: set[Any] = {output.grad_fn}
    while frontier := frontier - nodes - {None}:
        nodes |= frontier
        frontier = {parent for node in frontier for parent, _ in node.next_functions}
    return {id(node.variable) for node in nodes if hasattr(node, "variable")}


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logprobs: Tensor, entropy: Tensor | None, *parameters: Tensor) -> tuple[Tensor | None, ...]:
        ctx.parameters = parameters
        ctx.set_materialize_grads(False)
        return logprobs.clone(), None if entropy is None else entropy.clone()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> tuple[Tensor | None, ...]:
        # An overflowing loss scale makes NaN of a zero. That is no term of the loss.
        if any(grad is not None and grad.nan_to_num().any() for grad in upstream):
            raise PatchkitError(
                "the loss gives a gradient to a row whose advantage is 0, and patchkit kept no graph for that row. "
                "Call patch_all(skip='skip-zero')."
            )
        if running_totals(ctx.parameters) is not None:
            return (None,) * (2 + len(ctx.parameters))  # there is nothing to add, and nobody to tell
        zeros = {kind: torch.zeros((), dtype=kind[0], device=kind[1]) for kind in set(map(_kind, ctx.parameters))}
        return None, None, *(zeros[_kind(parameter)].expand(parameter.shape) for parameter in ctx.parameters)


def _kind(parameter: Tensor) -> tuple[torch.dtype, torch.device]:
    return parameter.dtype, parameter.device


def without_gradient(scores: TokenScores, parameters: Sequence[Tensor]) -> TokenScores:
    """Scores from a pass that kept no graph. Backward checks that they need none, and gives `parameters` zeros.

    Those zeros fire the same hooks as any gradient, so under DDP no rank waits for this one.
    """
    logprobs, entropy = _NoGradient.apply(scores.logprobs.requires_grad_(), scores.entropy, *parameters)
    return scores._replace(logprobs=logprobs, entropy=entropy)
