"""Fill GRPO's and RLOO's table of completions only when it is read, which by default it never is.

Searching a step's text for secrets takes about as long as a micro-batch's backward pass.
"""

import os
from collections import UserDict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Prepare = Callable[[list[Any]], list[Any]]


@dataclass
class _Waiting:
    rows: deque[Any]
    prepare: Prepare
    variables: set[tuple[str, str]] = field(default_factory=set)  # the environment's, when the rows came

    def prepared(self) -> list[Any]:
        """TRL finds secrets in the environment, so one that has since been rotated is put back under a new name."""
        gone = self.variables - set(os.environ.items())
        former = {f"FORMER_{number}_{name}": value for number, (name, value) in enumerate(gone)}
        os.environ.update(former)
        try:
            return self.prepare(list(self.rows))
        finally:
            for name in former:
                del os.environ[name]


def _copied(row: Any) -> Any:
    """A conversation may be edited later. Its images are shared, as in stock."""
    if isinstance(row, dict):
        return {key: _copied(value) for key, value in row.items()}
    return list(map(_copied, row)) if isinstance(row, list) else row


class _Table(UserDict[str, Any]):
    """Stands in for the trainer's `_logs`."""

    def __init__(self, columns: dict[str, Any]) -> None:
        super().__init__(columns)
        self._waiting: dict[str, _Waiting] = {}

    def postpone(self, name: str, rows: list[Any], prepare: Prepare) -> None:
        """Rows that later ones push out of the column are never prepared."""
        most = getattr(self.data[name], "maxlen", None)
        waiting = self._waiting.setdefault(name, _Waiting(deque(maxlen=most), prepare))
        waiting.rows.extend(map(_copied, rows))
        waiting.variables.update(os.environ.items())

    def __getitem__(self, name: str) -> Any:
        if name in self._waiting:
            self.data[name].extend(self._waiting.pop(name).prepared())
        return self.data[name]

    def __setitem__(self, name: str, column: Any) -> None:
        if name in self.data:
            self._waiting.pop(name, None)
        self.data[name] = column

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def extend_table(trainer: Any, name: str, rows: list[Any], prepare: Prepare) -> None:
    """`trainer._logs[name].extend(prepare(rows))`, where `prepare` takes each row by itself, and gathers the ranks'."""
    is_wanted = getattr(trainer, "log_completions", True) or trainer.accelerator.num_processes > 1
    if is_wanted or type(trainer._logs) not in (dict, _Table):
        trainer._logs[name].extend(prepare(rows))
        return
    if not isinstance(trainer._logs, _Table):
        trainer._logs = _Table(trainer._logs)
    trainer._logs.postpone(name, rows, prepare)
