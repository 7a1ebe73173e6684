"""The same TRL training, faster: call `patch_all()` and change nothing else."""

import importlib
from types import ModuleType

from patchkit._api import generate, patch_all, report
from patchkit.engine.provenance.vouch import tokenwise
from patchkit.patcher.errors import PatchkitError, PatchkitWarning
from patchkit.patcher.registry import Rule
from patchkit.replacements import RL_REPLACEMENTS

__version__ = "0.1.0"
__all__ = [
    "RL_REPLACEMENTS",
    "PatchkitError",
    "PatchkitWarning",
    "Rule",
    "generate",
    "patch_all",
    "report",
    "tokenwise",
]


def __getattr__(name: str) -> ModuleType:
    if name == "kernels":  # imports torch, so only on request
        return importlib.import_module("patchkit.kernels")
    raise AttributeError(f"module 'patchkit' has no attribute {name!r}")
