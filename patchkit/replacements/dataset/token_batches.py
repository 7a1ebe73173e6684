"""Batch the tokenizer underneath TRL's function of one row.

Each row has a dry run: TRL's function runs until it reaches the Rust tokenizer with a new text, and stops there. Those
texts are encoded together, on the tokenizer's threads. Then the function runs for real, row after row, and finds the
texts rendered and encoded already. So TRL and transformers make every decision, and warn and fail in their own order.
"""

import contextlib
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any, NamedTuple, NoReturn

from datasets.formatting.formatting import LazyBatch
from transformers import PreTrainedTokenizerBase, PreTrainedTokenizerFast, ProcessorMixin

from patchkit.replacements.dataset.functions import VOICES, foreign_name, is_constant, with_globals
from patchkit.replacements.dataset.rows import Columns, gather, rows_of, unread
from patchkit.replacements.dataset.threads import may_hang
from patchkit.replacements.dataset.transforms import Transform
from patchkit.replacements.reasons import DatasetWhy, Reason

_CHUNK = 200  # texts that are encoded while the next are rendered
_RENDER = "render_jinja_template"
# The way from TRL to the Rust tokenizer. Only transformers 4 has the last three.
_ROUTE = ("apply_chat_template", "__call__", "_encode_plus", "_call_one", "encode_plus", "_batch_encode_plus")
_SETTINGS = ("truncation", "padding", "encode_special_tokens")
_WITHOUT_OFFSETS = {"ids", "attention_mask", "type_ids", "n_sequences"}


def tokenizer_argument(arguments: Mapping[str, Any]) -> str | None:
    kinds = (PreTrainedTokenizerBase, ProcessorMixin)
    return next((name for name, value in arguments.items() if isinstance(value, kinds)), None)


def unknown_tokenizer(tokenizer: Any) -> Reason | None:
    """Unless it is transformers' own way to the Rust tokenizer, and always gives a text the same tokens."""
    kind = type(tokenizer)
    if not isinstance(tokenizer, PreTrainedTokenizerFast):
        return DatasetWhy.TOKENIZER_SLOW(name=kind.__name__)
    if getattr(tokenizer._tokenizer.model, "dropout", None):
        return DatasetWhy.TOKENIZER_DROPOUT()
    if not all(base.__module__.startswith("transformers.") for base in kind.__mro__[:-1]):
        return DatasetWhy.TOKENIZER_CLASS(name=kind.__name__)
    for method in filter(partial(hasattr, kind), _ROUTE):
        scope = getattr(vars(tokenizer).get(method, getattr(kind, method)), "__globals__", {})
        if method in vars(tokenizer) or not scope.get("__name__", "").startswith("transformers."):
            return DatasetWhy.TOKENIZER_REPLACED(method=method)
    return None


def obstacle(function: object, arguments: Mapping[str, Any], name: str) -> Reason | None:
    """Why `function`, which takes a tokenizer as `arguments[name]`, cannot have a dry run."""
    tokenizer = arguments[name]
    kind = type(tokenizer)
    if isinstance(tokenizer, ProcessorMixin):
        return DatasetWhy.TOKENIZER_PROCESSOR()
    if reason := unknown_tokenizer(tokenizer):
        return reason
    if may_hang():
        return DatasetWhy.TOKENIZER_FORKED()
    if _RENDER not in kind.apply_chat_template.__code__.co_names:
        return DatasetWhy.TOKENIZER_RENDERER(name=kind.__name__)
    stateful = (key for key, value in arguments.items() if key != name and not is_constant(value))
    if foreign := next(stateful, None) or foreign_name(function, but=VOICES):
        return DatasetWhy.TOKENIZER_EFFECTS(name=foreign)
    return None


@dataclass
class Tokenize:
    """The batched form of `function`. It counts the texts of this process, each batch's first row aside."""

    function: FunctionType
    name: str
    transform: Transform | None
    together: int = 0
    alone: int = 0

    def __call__(self, batch: LazyBatch, /, **arguments: Any) -> Columns | None:
        tokenizer, rows = arguments[self.name], rows_of(batch, self.transform)
        with contextlib.closing(_Memory(tokenizer._tokenizer, len(rows))) as memory:
            real = arguments | {self.name: _proxy(tokenizer, memory)}
            quiet = _proxy(tokenizer, memory, deprecation_warnings=_AllSaid())
            silent = with_globals(self.function, **dict.fromkeys(VOICES, _Silence()))
            run_quietly = partial(silent, **arguments | {self.name: quiet})

            def perform(index: int) -> Any:
                memory.begin(index, is_dry=False)
                return self.function(rows[index], **real)

            # The first row shows how many texts a row has, and leaves the Rust tokenizer set up as it will be used.
            outputs = [perform(0)]
            texts, memory.alone = memory.alone, 0
            try:
                for _ in range(texts):  # the function may change its row, so each dry run decodes its own
                    memory.dry_run(run_quietly, rows_of(unread(batch), self.transform))
            finally:  # the real run meets a dry run's error too, after the warnings and errors that come first
                outputs += map(perform, range(1, len(rows)))
        self.together += memory.together
        self.alone += memory.alone
        return gather(batch, rows, outputs)


class _Pause(BaseException):
    """Ends a row's dry run. It is no Exception, so that no handler on the way takes it."""


class _Silence:
    """Takes the place of a logger, or of `warnings`. A dry run stops at anything but a message."""

    debug = info = warn = warning = warning_once = error = staticmethod(lambda *_, **__: None)

    def __getattr__(self, name: str) -> NoReturn:
        raise _Pause


class _AllSaid(dict[str, bool]):
    """Takes the place of a tokenizer's record of the warnings that it gives only once."""

    def get(self, *_: Any) -> Any:
        return True


class _Options(NamedTuple):
    special: bool  # `add_special_tokens`
    offsets: bool


class _Encoded(NamedTuple):
    job: Future[list[Any]]
    place: int
    has_offsets: bool


class _Memory:
    """What the rows of one batch have rendered and encoded."""

    def __init__(self, backend: Any, rows: int) -> None:
        self.backend = backend
        self.row = self.together = self.alone = 0
        self.is_dry = False
        self._chats: list[list[Any]] = [[] for _ in range(rows)]  # by row, in the order of its calls
        self._chat = self._text = 0  # how many the current row has asked for
        self._offsets_read: set[int] = set()  # of which of a row's texts
        self._wanted: dict[_Options, list[str]] = {}
        self._encoded: dict[tuple[str, bool], _Encoded] = {}  # by text and `add_special_tokens`
        self._encoded_under: list[Any] | None = None
        self._pool = ThreadPoolExecutor(1)  # it waits for the tokenizer's threads, while this one runs Python
        self._last: Future[Any] | None = None

    def begin(self, row: int, is_dry: bool) -> None:
        self.row, self.is_dry, self._chat, self._text = row, is_dry, 0, 0

    def close(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        # A proxy refers to itself, so these would otherwise wait for the garbage collector.
        self._chats, self._encoded, self._last = [], {}, None

    def exclusive(self) -> Any:
        """The Rust tokenizer, once it is safe to change. A dry run may not, and stops here."""
        if self.is_dry:
            raise _Pause
        if self._last:
            wait([self._last])
        return self.backend

    def _settings(self) -> list[Any]:
        return [getattr(self.backend, name) for name in _SETTINGS]

    def dry_run(self, run: Callable[[Any], object], rows: list[Any]) -> None:
        """Take each row but the first as far as its next new text, and start to encode those."""
        if self.backend.padding is not None:  # it would depend on the other texts
            return
        self._encoded_under = self._settings()
        for start in range(1, len(rows), _CHUNK):
            for index, row in enumerate(rows[start : start + _CHUNK], start):
                self.begin(index, is_dry=True)
                with contextlib.suppress(_Pause):
                    run(row)
            while self._wanted:
                options, texts = self._wanted.popitem()
                self._last = job = self._pool.submit(self._encode, texts, options)
                for index, text in enumerate(texts):
                    self._encoded[text, options.special] = _Encoded(job, index, options.offsets)

    def _encode(self, texts: list[str], options: _Options) -> list[Any]:
        encode = self.backend.encode_batch if options.offsets else self.backend.encode_batch_fast
        return encode(texts, add_special_tokens=options.special)

    def render(self, stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        chats = self._chats[self.row]
        if self._chat == len(chats):
            chats.append(stock(*args, **kwargs))
        self._chat += 1
        return chats[self._chat - 1]

    def encode(self, texts: Any, add_special_tokens: bool = True, is_pretokenized: bool = False) -> list[Any]:
        alone = partial(
            self.backend.encode_batch, texts, add_special_tokens=add_special_tokens, is_pretokenized=is_pretokenized
        )

        def in_full() -> Any:
            self._offsets_read.add(place)
            return alone()[0]

        place, self._text = self._text, self._text + 1
        is_plain = len(texts) == 1 and type(texts[0]) is str and not is_pretokenized
        known = self._encoded.get((texts[0], add_special_tokens)) if is_plain else None
        # A chunk fails as a whole. Alone, each of its texts gets its own result or error.
        if known and self._settings() == self._encoded_under and known.job.exception() is None:
            self.together += not self.is_dry
            encoding = known.job.result()[known.place]
            return [encoding if known.has_offsets else _Encoding(encoding, in_full)]
        if self.is_dry:
            if is_plain and not known:
                options = _Options(add_special_tokens, place in self._offsets_read)
                self._wanted.setdefault(options, []).append(texts[0])
            raise _Pause
        self.alone += 1
        return [_Encoding(alone()[0], in_full)] if is_plain else alone()


class _Encoding:
    """One that may lack offsets, which are much of the cost. If they are read after all, it encodes again."""

    def __init__(self, encoding: Any, in_full: Callable[[], Any]) -> None:
        self._encoding = encoding
        self._in_full: Callable[[], Any] | None = in_full

    def __getattr__(self, name: str) -> Any:
        if self._in_full and name not in _WITHOUT_OFFSETS:
            self._encoding, self._in_full = self._in_full(), None
        return getattr(self._encoding, name)


class _Backend:
    """A proxy for the Rust tokenizer."""

    _memory: _Memory

    def __init__(self, memory: _Memory) -> None:
        vars(self).update(_memory=memory, encode_batch=memory.encode)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._memory.backend if name in _SETTINGS else self._memory.exclusive(), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._memory.exclusive(), name, value)


def _proxy(tokenizer: Any, memory: _Memory, **attributes: object) -> Any:
    """A shallow copy of the tokenizer, which renders and encodes through `memory`."""
    copy, apply = object.__new__(type(tokenizer)), type(tokenizer).apply_chat_template
    remembering = with_globals(apply, **{_RENDER: partial(memory.render, apply.__globals__[_RENDER])})
    vars(copy).update(vars(tokenizer), **attributes)
    vars(copy).update(_tokenizer=_Backend(memory), apply_chat_template=MethodType(remembering, copy))
    return copy
