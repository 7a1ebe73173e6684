"""Per-token scores that pass for logits, where a trainer slices its logits about before it reduces them.

The rules check that nothing else is done to them, and put the `read_` functions in the place of each reduction. Those
take real logits too, which is what they get when the seam declines.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.replacements.scoring.seam import Request, score


@dataclass(frozen=True)
class StandIn:
    """Stands for [..., vocabulary]. Each field is [...], and zero where it was not computed."""

    vocabulary: int
    fields: dict[str, Tensor]  # those of TokenScores, and perhaps `counted`: the positions that `mean()` covers

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.fields["logprobs"].shape, self.vocabulary))

    @property
    def device(self) -> torch.device:
        return self.fields["logprobs"].device

    def _each(self, change: Callable[[Tensor], Tensor]) -> "StandIn":
        return StandIn(self.vocabulary, {name: change(field) for name, field in self.fields.items()})

    def __getitem__(self, index: Any) -> "StandIn":
        return self._each(lambda field: field[..., None][index].squeeze(-1))

    def index_select(self, dim: int, index: Tensor) -> "StandIn":
        return self._each(lambda field: field.index_select(dim, index))

    def view(self, *shape: int) -> "StandIn":
        return self._each(lambda field: field.reshape(shape[:-1]))

    def contiguous(self) -> "StandIn":
        return self

    def detach(self) -> "StandIn":
        return self._each(Tensor.detach)

    def mean(self, dim: int | None = None) -> Tensor:
        """Over the vocabulary, or over everything."""
        means = self.fields["mean_logits"]
        return means.sum() / self.fields["counted"].sum() if dim is None else means


def with_scored_logits(trainer: Any, model: nn.Module, request: Request) -> Any:
    """`model(**request.inputs)`, with a stand-in for its logits unless the seam declines."""
    if (scored := score(trainer, model, request)) is None:
        return model(**request.inputs)
    fields = {name: field for name, field in scored.tokens._asdict().items() if field is not None}
    scored.outputs["logits"] = StandIn(scored.vocabulary, fields)
    return scored.outputs


def read_logprobs(logits: Tensor | StandIn, targets: Tensor) -> Tensor:
    from trl.trainer.utils import selective_log_softmax

    if isinstance(logits, StandIn):
        return logits.fields["logprobs"].clone()  # trainers mask them in place
    return selective_log_softmax(logits, targets)


def read_entropy(logits: Tensor | StandIn) -> Tensor:
    from trl.trainer.utils import entropy_from_logits

    return logits.fields["entropy"] if isinstance(logits, StandIn) else entropy_from_logits(logits)


def read_cross_entropy(criterion: nn.CrossEntropyLoss, logits: Tensor | StandIn, labels: Tensor) -> Tensor:
    """For a criterion with the default settings."""
    if isinstance(logits, StandIn):
        return nn.functional.nll_loss(logits.fields["logprobs"][:, None], labels.clamp(max=0))
    return criterion(logits, labels)
