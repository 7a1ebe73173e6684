"""Walk a model several times faster than torch does. With LoRA it has thousands of modules, and a batch is brief."""

from torch import nn


def all_modules(root: nn.Module) -> list[nn.Module]:
    """Breadth first. One that has two parents comes twice."""
    found = [root]
    for module in found:
        if children := module._modules:
            found += [child for child in children.values() if child is not None]
    return found


def trained_parameters(root: nn.Module) -> list[nn.Parameter]:
    held = [parameter for module in all_modules(root) for parameter in module._parameters.values()]
    return list({id(p): p for p in held if p is not None and p.requires_grad}.values())
