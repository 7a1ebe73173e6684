"""Each warning from one rank: the first that meets it. No rank waits for another. Imports no torch."""

import contextlib
import multiprocessing
import os
import sys

from patchkit.patcher.errors import warn

_EARLY: dict[str, bool] = {}  # those from before the ranks had met, and whether this one has shown them


def warn_on_one_rank(message: str) -> None:
    """Until the ranks have met, a machine's first speaks for its others, which run the same files."""
    if (is_first := _claim(message)) is None:
        is_first = _EARLY[message] = os.environ.get("LOCAL_RANK", "0") in ("0", "-1")
    if is_first:
        _show(message)


def share_early_warnings() -> None:
    """Tell the other ranks which this one has shown."""
    for message in filter(_EARLY.get, _EARLY):
        _claim(message)


def show_held_warnings() -> None:
    """Those that no rank has shown. Call it once all ranks have shared theirs."""
    while _EARLY:
        message, is_shown = _EARLY.popitem()
        if not is_shown and _claim(message) is not False:
            _show(message)


def _show(message: str) -> None:
    """On a line of its own, and not at the end of the progress bar's."""
    from tqdm import tqdm

    with tqdm.external_write_mode(sys.stderr, nolock=True):
        warn(message)


def _claim(message: str) -> bool | None:
    """Whether this rank is the first to claim it, or None outside a process group."""
    distributed = sys.modules.get("torch.distributed")
    is_worker = multiprocessing.current_process().daemon  # a loader's, which must keep off its parent's connection
    if distributed is None or is_worker or not (distributed.is_available() and distributed.is_initialized()):
        return None
    with contextlib.suppress(distributed.DistError):  # the rank that holds the store has ended
        return distributed.distributed_c10d._get_default_store().add(f"patchkit/{message}", 1) == 1
    return True
