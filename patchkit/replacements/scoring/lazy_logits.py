"""Per-token scores that pass for logits, where a trainer slices its logits about before it reduces them.

The rules check that nothing else is done to them, and put a function from `reductions` in the place of each reduction.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.head import logprobs
from patchkit.engine.request import IGNORED, Caller, Request
from patchkit.engine.run.steps import Step
from patchkit.kernels import TokenScores
from patchkit.kernels.losses.projection import Projection
from patchkit.replacements.scoring.calls import caller_of, score


@dataclass(frozen=True)
class LazyLogits:
    """Stands for [..., vocabulary], already at the trainer's temperature. A field is [...], and 0 if not computed."""

    vocabulary: int
    fields: dict[str, Tensor]  # those of TokenScores, the `targets`, and `counted`: the positions that `mean()` covers

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.fields["logprobs"].shape, self.vocabulary))

    @property
    def device(self) -> torch.device:
        return self.fields["logprobs"].device

    @property
    def dtype(self) -> torch.dtype:
        return self.fields["logprobs"].dtype

    def size(self, dim: int) -> int:
        return self.shape[dim]

    def _each(self, change: Callable[[Tensor], Tensor]) -> "LazyLogits":
        return LazyLogits(self.vocabulary, {name: change(field) for name, field in self.fields.items()})

    def __getitem__(self, index: Any) -> "LazyLogits":
        return self._each(lambda field: field[..., None][index].squeeze(-1))

    def index_select(self, dim: int, index: Tensor) -> "LazyLogits":
        return self._each(lambda field: field.index_select(dim, index))

    def chunk(self, chunks: int, dim: int) -> list["LazyLogits"]:
        pieces = zip(*(field.chunk(chunks, dim) for field in self.fields.values()), strict=True)
        return [LazyLogits(self.vocabulary, dict(zip(self.fields, piece, strict=True))) for piece in pieces]

    def view(self, *shape: int) -> "LazyLogits":
        return self._each(lambda field: field.reshape(shape[:-1]))

    def flatten(self, start: int, end: int) -> "LazyLogits":
        return self._each(lambda field: field.flatten(start, end))

    def detach(self) -> "LazyLogits":
        return self._each(Tensor.detach)

    def contiguous(self) -> "LazyLogits":
        return self

    def div_(self, _temperature: float) -> "LazyLogits":
        return self

    __truediv__ = div_

    def mean(self, dim: int | None = None) -> Tensor:
        """Over the vocabulary, or over everything."""
        means = self.fields["mean_logits"]
        return means.sum() / self.fields["counted"].sum() if dim is None else means

    def nansum(self) -> Tensor:
        return self.fields["mean_logits"].nansum() * self.vocabulary

    def argmax(self, dim: int) -> Tensor:
        """Good only for a comparison with the targets: it is -1 wherever it would be another token."""
        return torch.where(self.fields["is_top1"], self.fields["targets"], -1)


def with_scored_logits(trainer: Any, model: nn.Module, request: Request, everywhere: str | None = None) -> Any:
    """`model(**request.inputs)`, with lazy logits unless the engine declines."""
    outputs = scored_outputs(trainer, model, request, everywhere)
    return model(**request.inputs) if outputs is None else outputs


def scored_outputs(trainer: Any, model: nn.Module, request: Request, everywhere: str | None = None) -> Any:
    """None if the engine declines. `everywhere` names a statistic that also covers the real tokens with no target."""
    if everywhere is not None:
        return _scored_everywhere(trainer, model, request, everywhere)
    if (scored := score(trainer, model, request)) is None:
        return None
    targets = request.targets.to(scored.tokens.logprobs.device)
    fields = _present(scored.tokens) | {"targets": targets, "counted": targets != IGNORED}
    scored.outputs["logits"] = LazyLogits(scored.vocabulary, fields)
    return scored.outputs


def _present(scores: TokenScores) -> dict[str, Tensor]:
    return {name: field for name, field in scores._asdict().items() if field is not None}


def _scored_everywhere(trainer: Any, model: nn.Module, request: Request, statistic: str) -> Any:
    targets, mask = request.targets, request.inputs.get("attention_mask")
    scored = targets != IGNORED
    counted = torch.ones_like(scored) if mask is None else (mask != 0) | scored
    chosen, rest = ((scored[counted] == wanted).nonzero().squeeze(1) for wanted in (True, False))
    widened = replace(request, targets=torch.where(counted & ~scored, 0, targets))  # so that each token gets a state
    project = functools.partial(_project_both, request, caller_of(trainer, model), statistic, chosen, rest)
    if (found := score(trainer, model, widened, project)) is None:
        return None
    (tokens, others), outputs = found.tokens, found.outputs
    fields = {name: x.new_zeros(scored.shape).masked_scatter(scored, x) for name, x in _present(tokens).items()}
    fields[statistic] = fields[statistic].masked_scatter(counted & ~scored, others)
    outputs["logits"] = LazyLogits(found.vocabulary, fields | {"targets": targets, "counted": counted})
    return outputs


def _project_both(
    request: Request, caller: Caller, statistic: str, chosen: Tensor, rest: Tensor, states: Projection, step: Step
) -> tuple[TokenScores, Tensor]:
    """The scores of the `chosen` states, and the statistic of the `rest`."""

    def scores(rows: Tensor, statistics: set[str]) -> TokenScores:
        some = states._replace(hidden=states.hidden.index_select(0, rows))
        return logprobs(replace(request, statistics=tuple(statistics)), caller, some, step.targets[rows])

    if statistic == "mean_logits" and states.softcap is None:  # the mean of a linear map's outputs is linear too
        with torch.no_grad():
            means = (states.hidden * states.weight.mean(0, dtype=torch.float32)).sum(1)
            means = (means if states.bias is None else means + states.bias.float().mean()) * states.logit_scale
        tokens = scores(chosen, set(request.statistics) - {statistic})
        return tokens._replace(mean_logits=means[chosen]), means[rest]
    with torch.no_grad():
        others = getattr(scores(rest, {statistic}), statistic)
    return scores(chosen, {*request.statistics, statistic}), others
