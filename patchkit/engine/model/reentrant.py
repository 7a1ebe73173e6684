"""Which of torch's two ways of checkpointing a module has been given."""

from torch import nn

from patchkit.engine.attention import CHECKPOINTERS
from patchkit.engine.context import unwrapped


def is_reentrant(module: nn.Module, name: str = CHECKPOINTERS[0]) -> bool:
    """It is, unless the function under `name` says that it is not. Whether that is in use is another question."""
    function = unwrapped(module, name) if hasattr(module, name) else None
    return getattr(function, "keywords", {}).get("use_reentrant") is not False
