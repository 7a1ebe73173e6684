"""Fill GRPO's and RLOO's table of completions only when it is read, which by default it never is.

Searching a step's text for secrets takes about as long as a micro-batch's backward pass.
"""

from collections import UserDict, deque
from collections.abc import Callable
from typing import Any

Prepare = Callable[[list[Any]], list[Any]]


class _Table(UserDict[str, Any]):
    """Stands in for the trainer's `_logs`."""

    def __init__(self, columns: dict[str, Any]) -> None:
        super().__init__(columns)
        self._waiting: dict[str, tuple[deque[Any], Prepare]] = {}

    def postpone(self, name: str, rows: list[Any], prepare: Prepare) -> None:
        """Rows that later ones push out of the column are never prepared."""
        waiting, _ = self._waiting.setdefault(name, (deque(maxlen=getattr(self.data[name], "maxlen", None)), prepare))
        waiting.extend(rows)

    def __getitem__(self, name: str) -> Any:
        if name in self._waiting:
            rows, prepare = self._waiting.pop(name)
            self.data[name].extend(prepare(list(rows)))
        return self.data[name]

    def __setitem__(self, name: str, column: Any) -> None:
        if name in self.data:
            self._waiting.pop(name, None)
        self.data[name] = column


def extend_table(trainer: Any, name: str, rows: list[Any], prepare: Prepare) -> None:
    """`trainer._logs[name].extend(prepare(rows))`, where `prepare` takes each row by itself, and gathers the ranks'."""
    if trainer.accelerator.num_processes > 1 or type(trainer._logs) not in (dict, _Table):
        trainer._logs[name].extend(prepare(rows))
        return
    if not isinstance(trainer._logs, _Table):
        trainer._logs = _Table(trainer._logs)
    trainer._logs.postpone(name, rows, prepare)
