"""What users have attached to a decoder's modules, which will see packed tokens, and will see the probe."""

from torch import nn

from patchkit.replacements.models.walking import ATTACHMENTS, all_modules, having
from patchkit.replacements.provenance import is_foreign


def attachments(decoder: nn.Module) -> tuple[list[nn.Module], list[int], list[int]]:
    """The modules that have any, and then a mark for each foreign hook and for each forward that has been replaced."""
    modules, hooked = list(dict.fromkeys(having(all_modules(decoder), *ATTACHMENTS))), []
    for kind in "_forward_hooks", "_forward_pre_hooks":
        hooked += [id(m) for m in having(modules, kind) for hook in vars(m)[kind].values() if is_foreign(hook)]
    return modules, hooked, list(map(id, having(modules, "forward")))
