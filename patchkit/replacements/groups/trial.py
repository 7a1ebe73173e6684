"""Try GRPO's or RLOO's own loss on four made-up rows, to see that it has the property on which a saving rests.

The allow-lists in `losses` notice a new option. This notices a new term that has no option.
"""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes

from patchkit.engine import context
from patchkit.engine.model.probe import attempt
from patchkit.kernels.second_order import own_graph
from patchkit.replacements.groups.census import remember, take_census

_LENGTHS, _ADVANTAGES = (4, 1, 3, 2), (0.7, 0.0, -1.2, 0.4)


class _Alone:
    """The trainer's accelerator, as one process on a CPU that never ends an optimizer step."""

    device, sync_gradients = torch.device("cpu"), False
    gather = gather_for_metrics = reduce = pad_across_processes = staticmethod(lambda tensor, *_, **__: tensor)

    def __init__(self, accelerator: Any) -> None:
        self._accelerator = accelerator

    def __getattr__(self, name: str) -> Any:
        if callable(value := getattr(self._accelerator, name)):  # it might wait for the other ranks
            raise AttributeError(name)
        return value


def _made_up() -> tuple[Tensor, Tensor]:
    """The log-probs, entropies, old log-probs and reference log-probs of the four rows, and their mask."""
    generator = torch.Generator().manual_seed(0)
    mask = (torch.arange(max(_LENGTHS), device="cpu") < torch.tensor(_LENGTHS, device="cpu")[:, None]).long()
    noise = torch.rand(4, *mask.shape, generator=generator, device="cpu", dtype=torch.float32)
    logprobs = -1 - noise[0]
    return torch.stack([logprobs, 1 + noise[1], logprobs + 0.02 * noise[2], logprobs + noise[3]]), mask


def _batch(values: Tensor, mask: Tensor, rows: list[int]) -> dict[str, Tensor]:
    (old, reference), mask = values[2:, rows].detach(), mask[rows]
    batch = dict.fromkeys(("prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "tool_mask"), mask)
    batch |= {"old_per_token_logps": old, "sampling_per_token_logps": old, "old_logps": (old * mask).sum(1)}
    batch |= {"ref_per_token_logps": reference, "importance_sampling_ratio": torch.ones_like(old)}
    batch |= {"advantages": old.new_tensor(_ADVANTAGES)[rows], "num_items_in_batch": mask.new_tensor(sum(_LENGTHS))}
    return batch


def _double(trainer: Any) -> Any:
    """A copy whose logs and ranks are its own."""
    double = object.__new__(type(trainer))
    vars(double).update({"current_gradient_accumulation_steps": 1} | vars(trainer))
    double._metrics = collections.defaultdict(lambda: collections.defaultdict(list))
    double.accelerator = _Alone(trainer.accelerator)
    return double


def _loss(double: Any, batch: dict[str, Tensor], values: Tensor, on_scores: Callable[[], None] = lambda: None) -> Any:
    def scores(*_: object, **options: object) -> tuple[Tensor, ...]:
        on_scores()
        return values[0], values[1], *([values.new_zeros(())] if "compute_aux_loss" in options else [])

    double._get_per_token_logps_and_entropies = scores
    return double._compute_loss(double.model, batch)


def _gradient(trainer: Any, rows: list[int], *, trimmed: bool = False, padding: bool = True) -> Tensor:
    """Of one micro-batch's loss, by the log-probs and the entropies of all four rows.

    Without `padding`, it is as if the padding were never scored: zeros, with no gradient.
    """
    values, mask = _made_up()
    values = (values if padding else values * mask).requires_grad_()
    width = max(_LENGTHS[row] for row in rows) if trimmed else None
    loss = _loss(_double(trainer), _batch(values[..., :width], mask[:, :width], rows), values[:, rows, :width])
    gradient = torch.autograd.grad(loss, values)[0][:2]
    return gradient if padding else gradient * (values[0] != 0)


def _means(trainer: Any, order: list[int]) -> Tensor:
    """Over two micro-batches of the rows in that order, the sum of each logged value but a minimum or a maximum."""
    double, (values, mask) = _double(trainer), _made_up()
    sampled, halves = values[2].clone(), (order[:2], order[2:])
    values[2] = 2 * values[3] - values[0] - 1  # far enough from the policy, either way, for some tokens to be clipped
    remember(double, take_census(double, _batch(values, mask, sorted(order)), 2, trimmed=False).after(order))
    double._buffered_inputs = [
        _batch(values, mask, rows) | {"sampling_per_token_logps": sampled[rows]} for rows in halves
    ]
    for batch, rows in zip(double._buffered_inputs, halves, strict=True):
        _loss(double, batch, values[:, rows])
    logs = (item for mode in double._metrics.values() for item in mode.items())
    return values.new_tensor([sum(logged) for name, logged in logs if not name.endswith(("min", "max"))])


def _once(test: Callable[..., bool]) -> Callable[..., bool]:
    """For each trainer and kind of loss. A loss that cannot be tried fails."""

    @functools.wraps(test)
    def holds(trainer: Any, *options: bool) -> bool:
        known = vars(trainer).setdefault("_patchkit_trials", {})
        key = test.__name__, trainer.model.training, getattr(trainer, "loss_type", None), *options
        if key not in known:
            plain, now = torch._C.DisableTorchFunction(), context.using(ahead=None)
            with plain, now, _disable_current_modes(), torch.inference_mode(False), own_graph():
                known[key] = attempt(lambda: test(trainer, *options)) is True
        return known[key]

    return holds


def _same(first: Tensor, second: Tensor) -> bool:
    return bool((first - second).norm() <= 1e-6 * second.norm())


@_once
def ignores_padding(trainer: Any) -> bool:
    rows = list(range(len(_LENGTHS)))
    return _same(_gradient(trainer, rows, padding=False), _gradient(trainer, rows))


@_once
def spares_zero_rows(trainer: Any) -> bool:
    return not _gradient(trainer, list(range(len(_LENGTHS))))[:, _ADVANTAGES.index(0)].any()


@_once
def ignores_grouping(trainer: Any, trimmed: bool) -> bool:
    """If `trimmed`, each micro-batch is cut down to its longest completion."""
    one, other = (
        _gradient(trainer, first, trimmed=trimmed) + _gradient(trainer, second, trimmed=trimmed)
        for first, second in (([0, 1], [2, 3]), ([0, 2], [1, 3]))
    )
    return _same(one, other)


def token_weights(batch: dict[str, Any], by_length: bool) -> Tensor:
    mask = batch["completion_mask"] * batch.get("tool_mask", 1)
    return batch["advantages"][:, None] * (mask / mask.sum(1, keepdim=True).clamp(min=1) if by_length else mask)


@_once
def follows_advantages(trainer: Any, by_length: bool) -> bool:
    """Whether, with no old policy, the log-probs' gradient is a multiple of `token_weights`."""
    values, mask = _made_up()
    batch = _batch(values.requires_grad_(), mask, list(range(len(_LENGTHS))))
    del batch["old_per_token_logps"]
    gradient = torch.autograd.grad(_loss(_double(trainer), batch, values), values)[0][0]
    weights = token_weights(batch, by_length)
    return _same(weights * (gradient[0, 0] / weights[0, 0]), gradient)


@_once
def calls_score_policy(trainer: Any) -> bool:
    """It does not if `skip-zero` is off, or if that feature's rule has not matched."""
    double, (values, mask), marks = _double(trainer), _made_up(), []
    _loss(double, _batch(values, mask, [0]), values[:, :1], lambda: marks.append(context.current().idle_rows))
    return bool(marks) and all(each is not None for each in marks)


@_once
def keeps_means(trainer: Any) -> bool:
    return torch.allclose(_means(trainer, [0, 2, 1, 3]), _means(trainer, [0, 1, 2, 3]), rtol=1e-5, atol=1e-6)
