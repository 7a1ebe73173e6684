"""The engine, for losses over whole distributions. It yields hidden states to the trainer's own divergence.

Where TRL builds both models' logits, the two forward passes are put off until its divergence is called. That is then
given a chunk of tokens at a time.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model.describe import describe_backbone, without_adapter
from patchkit.engine.model.zero import has_shards
from patchkit.engine.provenance.description import description_of
from patchkit.engine.provenance.scope import blame
from patchkit.engine.provenance.wrappers import inside_wrapper
from patchkit.engine.request import IGNORED, Request, next_tokens
from patchkit.engine.run.steps import Step
from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.losses.paired import summed_divergence
from patchkit.kernels.losses.projection import Projection
from patchkit.patcher.report import JOURNAL
from patchkit.replacements.overrides import is_trls_own
from patchkit.replacements.reasons import Reason, TrainerWhy, Why
from patchkit.replacements.rules import DISTILLATION, GKD
from patchkit.replacements.scoring.calls import accepts, declined, score, teachers_of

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
        declined(trainer, model, TrainerWhy.LOGITS_WANTED())
    elif isinstance(teacher, nn.Module) and not set(_modules(teacher)).isdisjoint(_modules(model)):
        declined(trainer, model, TrainerWhy.SHARED_TEACHER())
    elif reason := _sees_the_order(model, teacher):
        declined(trainer, model, reason)
    else:
        return Deferred(model, inputs, torch.is_grad_enabled())
    return model(**inputs)


def _modules(model: nn.Module) -> list[nn.Module]:
    return description_of(model).modules


def _sees_the_order(student: nn.Module, teacher: object) -> Reason | None:
    """Stock runs the student first, and patchkit the teacher. Foreign code in both could tell."""
    bodies = [describe_backbone(model) for model in (student, teacher) if isinstance(model, nn.Module)]
    found = [body.scope.inside for body in bodies if not isinstance(body, Reason) and body.scope.inside]
    return blame(Why.FOREIGN_HEAD, *found[0], *found[1]) if len(found) == 2 else None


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
        declined(trainer, student.model, TrainerWhy.OVERRIDDEN(method="_get_teacher_logits"))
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
    request = Request(student.inputs, targets)
    if not accepts(trainer, student.model, request):
        return None

    def on_chunk(student_logits: Tensor, teacher_logits: Tensor, _rows: slice) -> Tensor:
        return trainer.generalized_jsd_loss(student_logits[None], teacher_logits[None], reduction="sum", **options)

    def summed(states: Projection, taught: Projection) -> Tensor:
        JOURNAL.tokens.update(projected=2 * len(states.hidden))
        return summed_divergence(on_chunk, states, taught)

    if not has_shards(inside_wrapper(teacher.model)):
        taught = _taught(trainer, teacher, request, copies=False)
        scored = taught and score(trainer, student.model, request, lambda states, _: summed(states, taught))
        return scored.tokens if scored else None
    # The teacher's forward is a collective, so it keeps its place in stock's order: another rank may run as stock.
    if (states := _learnt(trainer, student, request)) is None:
        return None
    if (taught := _taught(trainer, teacher, request, copies=True)) is not None:
        return summed(states, taught)
    logits = states._replace(bias=None).logits(nn.functional.linear(*states[:3]))  # or the student would run twice
    return on_chunk(logits, teacher.run()[labels != IGNORED].float(), slice(None))


@torch.no_grad()
def _taught(trainer: Any, teacher: Deferred, request: Request, copies: bool) -> Projection | None:
    def keep(states: Projection, _step: Step) -> Callable[[], Projection]:
        """Behind a function, because accelerate would copy every tensor among a model's outputs to float32."""
        kept = _operands(states, copies)
        return lambda: kept

    scored = score(trainer, teacher.model, replace(request, inputs=teacher.inputs), keep)
    return scored and scored.tokens()


def _learnt(trainer: Any, student: Deferred, request: Request) -> Projection | None:
    dtypes = []

    def keep(states: Projection, _step: Step) -> tuple[Any, ...]:
        """The model's wrappers must see these tensors, to act when their gradients arrive. They may also cast them."""
        kept = _operands(states, copies=True)
        dtypes.append(kept.hidden.dtype)
        return kept[:-1]

    if (scored := score(trainer, student.model, request, keep)) is None:
        return None
    return _operands(Projection(*scored.tokens), copies=False, dtype=dtypes[0])


def _operands(states: Projection, copies: bool, dtype: torch.dtype | None = None) -> Projection:
    """For use outside the model's forward: that has its own autocast, and a sharded weight is whole only within it."""
    dtype = dtype or autocast_dtype(states.hidden.device.type) or states.hidden.dtype
    bias = None if states.bias is None else states.bias.to(dtype, copy=copies)
    return states._replace(hidden=states.hidden.to(dtype), weight=states.weight.to(dtype, copy=copies), bias=bias)


def _obstacle(trainer: Any, labels_fit: bool, counted: bool, options: dict[str, Any]) -> Reason | None:
    if not is_trls_own(trainer, "generalized_jsd_loss", *GKD, *DISTILLATION):
        return TrainerWhy.OVERRIDDEN(method="generalized_jsd_loss")
    if not labels_fit:
        return TrainerWhy.LABEL_SHAPES()
    are_numbers = all(isinstance(value, int | float | None) for value in options.values())
    if not (are_numbers and _adds_up(trainer.generalized_jsd_loss, counted, **options)):
        return TrainerWhy.DIVERGENCE()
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

    # The trainer has taken PEFT's wrapper off, and that is the module that FSDP shards.
    whole = next((each for each in (trainer.model, *teachers_of(trainer)) if without_adapter(each) is model), model)
    scored = score(trainer, whole, Request(inputs, next_tokens(labels), backbone=backbone))
    return backbone(**inputs).last_hidden_state if scored is None else scored.tokens
