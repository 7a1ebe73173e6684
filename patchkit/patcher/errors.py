"""What the patcher raises and warns with."""


class PatchkitError(RuntimeError):
    """Under `strict=True`, something that would otherwise have run as stock."""


class PatchkitWarning(UserWarning):
    """Something runs as stock, or without the cache."""


class Mismatch(Exception):
    """The source, or the live module, is not what a rule expects. Becomes the reason for a decline."""
