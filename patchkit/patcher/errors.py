"""What the patcher raises and warns with."""

import warnings

STRICT = "patchkit (strict=True): "  # opens the message of a decline that is raised


class PatchkitError(RuntimeError):
    """Under `strict=True`, something that would otherwise have run as stock."""


class PatchkitWarning(UserWarning):
    """Something runs as stock, or without the cache."""


def warn(message: str, category: type[Warning] = PatchkitWarning) -> None:
    """From no line of source, which Python spells `<sys>:0`. The caller sees to it that it is not repeated."""
    warnings.warn_explicit(message, category, "<sys>", 0, module="patchkit")
