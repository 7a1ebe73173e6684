"""The seam, for losses over whole distributions. It yields hidden states to the trainer's own divergence.

Where TRL builds both models' logits, the two forward passes are put off until its divergence is called. That is then
given a chunk of tokens at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.description import all_modules
from patchkit.engine.scope import costs_everything
from patchkit.kernels.losses.paired import summed_divergence
from patchkit.kernels.losses.projection import Projection
from patchkit.replacements.models.eligibility import find_body
from patchkit.replacements.outcomes import LOGITS_WANTED, Decline
from patchkit.replacements.planning.passes import IGNORED, Pass, next_tokens
from patchkit.replacements.provenance import is_trls_own
from patchkit.replacements.rules import DISTILLATION, GKD
from patchkit.replacements.scoring.recording import count_tokens
from patchkit.replacements.scoring.seam import Request, accepts, declined, run_with_head

_ITEMS = "num_items_in_batch"


@dataclass
class Deferred:
    """A forward pass that has not run. It stands for its outputs, for their logits, and for some columns of those."""

    model: nn.Module
    inputs: dict[str, Any]
    with_gradient: bool
    columns: slice | None = None
    ran: bool = False  # as stock

    @property
    def logits(self) -> "Deferred":
        return self

    def __getitem__(self, index: tuple[slice, slice, slice]) -> "Deferred":
        self.columns = index[1]  # the rules allow it only one use
        return self

    def run(self) -> Tensor:
        self.ran = True
        with torch.set_grad_enabled(self.with_gradient):
            return self.model(**self.inputs).logits[:, self.columns]


def defer_forward(trainer: Any, model: nn.Module, keep_logits: bool, /, **inputs: Any) -> Any:
    """The student's."""
    teacher = trainer.teacher_model
    if keep_logits:
        declined(trainer, model, LOGITS_WANTED)
    elif isinstance(teacher, nn.Module) and not set(all_modules(teacher)).isdisjoint(all_modules(model)):
        declined(trainer, model, Decline("the student shares modules with the teacher, whose turn changes their mode"))
    elif decline := _sees_the_order(model, teacher):
        declined(trainer, model, decline)
    else:
        return Deferred(model, inputs, torch.is_grad_enabled())
    return model(**inputs)


def _sees_the_order(student: nn.Module, teacher: object) -> Decline | None:
    """Stock runs the student first, and patchkit the teacher. Foreign code in both could tell."""
    bodies = [find_body(model) for model in (student, teacher) if isinstance(model, nn.Module)]
    found = [body.scope.inside for body in bodies if not isinstance(body, Decline) and body.scope.inside]
    return Decline(costs_everything([*found[0], *found[1]])) if len(found) == 2 else None


def defer_beside(student: Any, teacher: nn.Module, /, **inputs: Any) -> Any:
    """The teacher's forward, put off if the student's is."""
    return Deferred(teacher, inputs, with_gradient=False) if isinstance(student, Deferred) else teacher(**inputs)


def built_logits(outputs: Any) -> bool:
    """GKD empties the allocator's cache after them, and every micro-batch then pays to fill it again."""
    return not isinstance(outputs, Deferred) or outputs.ran


def defer_teacher(trainer: Any, student: Any, batch: dict[str, Any]) -> Tensor | Deferred:
    """The trainer's `_get_teacher_logits`."""
    if not isinstance(student, Deferred) or trainer.teacher_model is None:
        return trainer._get_teacher_logits(batch)
    if not is_trls_own(trainer, "_get_teacher_logits", *DISTILLATION):
        declined(trainer, student.model, Decline("_get_teacher_logits is overridden"))
        return trainer._get_teacher_logits(batch)
    return Deferred(trainer.teacher_model.eval(), student.inputs, with_gradient=False)


def chunked_divergence(
    trainer: Any,
    student: Tensor | Deferred,
    teacher: Tensor | Deferred,
    labels: Tensor,
    **options: Any,
) -> Tensor:
    """The trainer's `generalized_jsd_loss`."""
    if isinstance(student, Deferred) and isinstance(teacher, Deferred):
        total = _summed(trainer, student, teacher, labels, options)
        if total is not None:
            return total / _denominator(labels, options.get(_ITEMS)).to(total.device)
    student, teacher = (x.run() if isinstance(x, Deferred) else x for x in (student, teacher))
    return trainer.generalized_jsd_loss(student_logits=student, teacher_logits=teacher, labels=labels, **options)


def _denominator(labels: Tensor, items: Tensor | int | None) -> Tensor:
    return (labels != IGNORED).sum().clamp(min=1) if items is None else torch.as_tensor(items)


def _summed(trainer: Any, student: Deferred, teacher: Deferred, labels: Tensor, given: dict[str, Any]) -> Tensor | None:
    options = {name: value for name, value in given.items() if name != _ITEMS}
    targets = torch.full_like(student.inputs["input_ids"], IGNORED)
    if obstacle := _obstacle(trainer, targets[:, student.columns].shape == labels.shape, _ITEMS in given, options):
        declined(trainer, student.model, obstacle)
        return None
    targets[:, student.columns] = labels.masked_fill(labels != IGNORED, 0)  # they only say which positions count
    request = Request(student.inputs, targets, outlives_forward=True)
    if not accepts(trainer, student.model, request):
        return None
    with torch.no_grad():
        taught = run_with_head(trainer, teacher.model, replace(request, inputs=teacher.inputs), _kept)
    if taught is None:
        return None

    def on_chunk(student_logits: Tensor, teacher_logits: Tensor, _rows: slice) -> Tensor:
        return trainer.generalized_jsd_loss(student_logits[None], teacher_logits[None], reduction="sum", **options)

    def head(states: Projection, _step: Pass) -> Tensor:
        count_tokens(projected=2 * len(states.hidden))
        return summed_divergence(on_chunk, states, taught["logits"]())

    return run_with_head(trainer, student.model, request, head)["logits"]


def _kept(states: Projection, _step: Pass) -> Callable[[], Projection]:
    """Behind a function, because accelerate would copy every tensor among a model's outputs to float32."""
    return lambda: states


def _obstacle(trainer: Any, labels_fit: bool, counted: bool, options: dict[str, Any]) -> Decline | None:
    if not is_trls_own(trainer, "generalized_jsd_loss", *GKD, *DISTILLATION):
        return Decline("generalized_jsd_loss is overridden, and may not be a sum over tokens")
    if not labels_fit:
        return Decline("the batch does not have one label for each position that is compared", expected=True)
    if others := [name for name, value in options.items() if not isinstance(value, int | float | None)]:
        return Decline(f"generalized_jsd_loss is given {others[0]}, which is not a number")
    if not _adds_up(trainer.generalized_jsd_loss, counted, **options):
        return Decline("generalized_jsd_loss is not a sum over the labelled tokens, divided by their number")
    return None


@functools.lru_cache(maxsize=8)
def _adds_up(divergence: Callable[..., Tensor], counted: bool, /, **options: float) -> bool:
    """Whether, on a small batch, the function is what `chunked_divergence` makes of it. It may take a count."""
    student, teacher = 3 * torch.randn(2, 2, 3, 7, generator=torch.Generator().manual_seed(0), device="cpu")
    labels = student.new_tensor([[IGNORED, 4, 1], [2, IGNORED, IGNORED]], dtype=torch.long)
    tokens = zip(student[labels != IGNORED], teacher[labels != IGNORED], strict=True)
    total = sum(divergence(s[None, None], t[None, None], reduction="sum", **options) for s, t in tokens)
    wholes: dict[int | None, Tensor] = {None: divergence(student, teacher, labels, **options)}
    if counted:
        wholes[5] = divergence(student, teacher, labels, **options | {_ITEMS: 5})
    return all(torch.allclose(whole, total / _denominator(labels, items)) for items, whole in wholes.items())


def completion_states(
    trainer: Any, model: nn.Module, backbone: nn.Module, inputs: dict[str, Any], length: int
) -> Tensor:
    """The backbone's last hidden states where they predict one of a row's last `length` tokens, and else zeros."""
    ids = inputs["input_ids"]
    is_own = all(is_trls_own(trainer, name, *DISTILLATION) for name in ("compute_loss", "_compute_loss"))
    masks_padding = is_own and not hasattr(trainer, "liger_loss")
    labels = torch.zeros_like(ids).masked_fill((inputs["attention_mask"] == 0) & masks_padding, IGNORED)
    labels[:, :-length] = IGNORED

    request = Request(inputs, next_tokens(labels), stock_reads_backbone=True, outlives_forward=True)
    outputs = run_with_head(
        trainer, model, request, lambda x, step: functools.partial(step.padded, x.hidden, ids.shape)
    )
    return backbone(**inputs).last_hidden_state if outputs is None else outputs["logits"]()
