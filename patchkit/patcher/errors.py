"""What the patcher raises and warns with."""

STRICT = "patchkit (strict=True): "  # opens the message of a decline that is raised


class PatchkitError(RuntimeError):
    """Under `strict=True`, something that would otherwise have run as stock."""


class PatchkitWarning(UserWarning):
    """Something runs as stock, or without the cache."""
