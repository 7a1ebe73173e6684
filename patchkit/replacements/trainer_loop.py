"""The host's work between micro-batches, done without leaving the GPU idle."""

import functools
import re
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import torch
from torch import Tensor


def finite_or(loss: Tensor, other: Tensor) -> Tensor:
    """Chosen on the device, so that the host goes on to the next micro-batch while this one's backward pass runs."""
    return torch.where(loss.isfinite(), loss, other)


def substitute(pattern: Any, replacement: str, text: str) -> Any:
    """`pattern.sub(replacement, text)` for TRL's search for secrets, which tries everything at each character."""
    if type(pattern) is re.Pattern and type(text) is str and not _any_opening(pattern).search(text):
        return text
    return pattern.sub(replacement, text)


@functools.lru_cache(maxsize=4)
def _any_opening(pattern: re.Pattern[str]) -> re.Pattern[str]:
    """Matches wherever `pattern` does. Its alternatives start with plain characters, to which `re` can skip."""
    return re.compile("|".join(_openings(_parser.parse(pattern.pattern, pattern.flags))), pattern.flags)


def _openings(items: Any) -> list[str]:
    """Each alternative, up to its first part that is not one of a few characters, and without its anchors."""
    opening = ""
    for kind, value in items:
        members = value if kind is _parser.IN else [(kind, value)]
        if all(member is _parser.LITERAL for member, _ in members):
            opening += f"[{''.join(re.escape(chr(character)) for _, character in members)}]"
        elif kind is _parser.BRANCH:
            return [opening + rest for branch in value[1] for rest in _openings(branch)]
        elif kind is not _parser.AT:
            break
    return [opening]
