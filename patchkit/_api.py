"""`patch_all`, `generate` and `report`."""

import os
import warnings
from collections.abc import Iterable
from typing import Any

from patchkit.patcher.cache import Cache, chosen_folder
from patchkit.patcher.errors import PatchkitWarning
from patchkit.patcher.report import JOURNAL, Report
from patchkit.patcher.session import Session
from patchkit.replacements import ACTIVE, FEATURES, NEEDS, RL_REPLACEMENTS, named_features
from patchkit.replacements.ranks import warn_on_one_rank
from patchkit.replacements.rules import START_LINE

_SESSION = Session(RL_REPLACEMENTS, JOURNAL)
JOURNAL.show = warn_on_one_rank


def _is_disabled() -> bool:
    return os.environ.get("PATCHKIT_DISABLE", "").lower() in ("1", "true", "yes")


def patch_all(
    *,
    only: str | Iterable[str] | None = None,
    skip: str | Iterable[str] | None = None,
    strict: bool = False,
    cache_dir: str | os.PathLike[str] | None = None,
) -> None:
    """Rewrite the supported modules: those already imported, and those imported from now on.

    Calling it again with the same arguments changes nothing; with others, the last call wins. A spawned worker is
    patched only if the call is at the top level of the script. It does nothing when PATCHKIT_DISABLE=1.

    Args:
        only: The features to switch on, with those that they need. By default, all.
        skip: The features to leave off, with those that need them.
        strict: Raise PatchkitError, now or during training, wherever patchkit would warn and run the stock code.
        cache_dir: Where rewritten source is kept. By default PATCHKIT_CACHE_DIR, or else the user's cache folder.
    """
    chosen = None if only is None else named_features("only", only)
    skipped = named_features("skip", skip or ())
    if _is_disabled():
        return
    if idle := (chosen or set()) - {*NEEDS, *(rule.feature for rule in RL_REPLACEMENTS.rules)}:
        warnings.warn(f"patchkit has no rules for {', '.join(sorted(idle))}", PatchkitWarning, stacklevel=2)
    for name in sorted((chosen or set()) - skipped):
        if missing := skipped.intersection(NEEDS.get(name, ())):
            warnings.warn(f"{name} stays off: it needs {', '.join(sorted(missing))}", PatchkitWarning, stacklevel=2)

    def is_on(name: str) -> bool:
        wanted = chosen is None or any(name in (other, *NEEDS.get(other, ())) for other in chosen - skipped)
        if name == START_LINE:  # it comes with any of the savings
            wanted = any(map(is_on, FEATURES))
        return wanted and skipped.isdisjoint((name, *NEEDS.get(name, ())))

    _SESSION.activate(is_on, Cache(chosen_folder(cache_dir)), strict)
    ACTIVE.clear()
    ACTIVE.update(filter(is_on, FEATURES))


def generate(
    model: Any, input_ids: Any, attention_mask: Any = None, generation_config: Any = None, **options: Any
) -> Any:
    """As `model.generate`, through the sampler. What that does not cover goes to `model.generate`, with a reason.

    A result that is a dict has no cache. Layers are fused only after `patch_all`.
    """
    given = {"input_ids": input_ids, "attention_mask": attention_mask, "generation_config": generation_config}
    options |= {name: value for name, value in given.items() if value is not None}
    if _is_disabled():
        return model.generate(**options)
    return RL_REPLACEMENTS["generate_for"]("patchkit.generate", model, **options)


def report() -> Report:
    """Which rules applied, which fast paths ran, and why the others did not. Print it, or read its fields."""
    return _SESSION.report()
