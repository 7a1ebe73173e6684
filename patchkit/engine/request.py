"""What `score` is asked for, and by whom."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from patchkit.engine.ballot import Ballot
from patchkit.engine.provenance.origins import Foreign
from patchkit.engine.reasons import Reason
from patchkit.kernels import TokenScores, linear_logprobs
from patchkit.patcher.report import JOURNAL

IGNORED = -100


def next_tokens(labels: Tensor) -> Tensor:
    """The target of each position: the label one to its right, and nothing for the last."""
    return nn.functional.pad(labels[:, 1:], (0, 1), value=IGNORED)


@dataclass(frozen=True)
class Request:
    inputs: dict[str, Any]  # what stock would pass to the model's forward
    targets: Tensor  # [rows, positions]: the token that each position predicts, or IGNORED
    statistics: tuple[str, ...] = ()  # fields of TokenScores
    candidates: Tensor | None = None  # [rows, positions or fewer, ids]: log-probs are among these, less any -1
    temperature: float = 1.0
    float32_head: bool = False  # project outside autocast
    mean_loss: bool = False  # every log-prob will probably get the same gradient
    entropy_in_loss: bool = False
    # The logit scale and cap that stock applies to the backbone's output, where it bypasses the model's forward.
    stock_transform: tuple[float, float | None] | None = None
    backbone: nn.Module | None = None  # which stock calls in place of the forward: only its states are wanted
    passed_on: dict[str, Any] = field(default_factory=dict)  # what stock's forward also hands to the backbone, unread

    def forward_inputs(self, watched: object = False) -> dict[str, Any]:
        """Foreign code in a `watched` backbone may read any of its arguments, and so gets stock's."""
        as_stock = watched and not self.stock_transform  # a head that bypasses the forward switches the cache off too
        inputs = self.inputs | (self.passed_on if as_stock else {"use_cache": False})
        return {key: value for key, value in inputs.items() if key not in ("labels", "logits_to_keep")}


@dataclass(frozen=True, kw_only=True)
class Caller:
    """All that the engine knows of a trainer: its name for the report, and the savings that its loss allows."""

    name: str
    stage: str
    features: Collection[str]  # those that are on
    shares: bool | Reason = True  # whether rows that begin alike may share those tokens
    idle: Tensor | Reason | None = None  # for each row: the loss gives it no gradient
    # [rows, last tokens]: a multiple of the gradient that those tokens' log-probs will probably get
    weights: Callable[[], Tensor | None] | None = None
    balancing: Reason | None = None  # but for a balancing loss: why their layers need one if that trains anything
    reader: Callable[[], Foreign | None] = lambda: None  # finds code of its own that may read what a hook has kept
    other_models: Sequence[nn.Module] = ()  # if the engine cannot take one of them, it takes none
    ballot: Ballot = field(default_factory=Ballot)
    compares: bool = False  # its loss takes a ratio to one of them, so all must round alike
    added_padding: int = 0  # positions in the batch that stock's would not have
    gathers: bool = True  # sharded weights may be made whole to sample
    logprobs: Callable[..., TokenScores] = linear_logprobs

    def record(self, feature: str, outcome: Reason | str) -> None:
        JOURNAL.record(feature, self.name, self.stage, outcome)
