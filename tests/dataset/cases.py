"""Small tokenizers, and the datasets and options that both stacks prepare."""

import functools
import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field

import datasets
import tokenizers
import transformers
from datasets import Dataset, Features, Image, LargeList, List, Value

WORDS = "the a cat dog sat ran on under mat table quickly and then naïve 猫 42 , . ?".split()  # noqa: SIM905
TEMPLATE = (
    "{% if tools is not none %}tools: {{ tools | tojson }}{% endif %}{{ motto }}"
    "{% for m in messages %}"
    "{% if m.role == 'ghost' %}{{ raise_exception('no ghosts: ' + m.content) }}{% endif %}"
    "{% if m.name is defined %}({{ m.name }}){% endif %}"
    "<s>{{ m.role }}:{% if m.role == 'assistant' %}{% generation %}{{ m.content }}</s>{% endgeneration %}"
    "{% else %}{{ m.content }}</s>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<s>assistant:{{ opening }}{% endif %}"
)
TOOL = {"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}


def text(rng, most=9):
    return " ".join(rng.choices(WORDS, k=rng.randint(1, most)))


@functools.cache
def _core():
    """Byte-level BPE that adds a BOS. Each word has its merges, so that tokens merge across a cut in one."""
    level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    words = [piece for piece, _ in level.pre_tokenize_str(" ".join([*WORDS, "user", "assistant"]) + "\n".join(WORDS))]
    merges = list(dict.fromkeys((word[:end], word[end]) for word in words for end in range(1, len(word))))
    tokens = ["<pad>", "<s>", "</s>", *sorted(level.alphabet()), *map("".join, merges)]
    core = tokenizers.Tokenizer(tokenizers.models.BPE({token: i for i, token in enumerate(tokens)}, merges))
    core.pre_tokenizer, core.decoder = level, tokenizers.decoders.ByteLevel()
    core.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return core.to_str()


def fast(kind=transformers.PreTrainedTokenizerFast, **options):
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return kind(tokenizer_object=tokenizers.Tokenizer.from_str(_core()), **special | options)


def slow():
    return transformers.ByT5Tokenizer(chat_template=TEMPLATE)


class Shouting(transformers.PreTrainedTokenizerFast):
    def __call__(self, text, **options):
        return super().__call__(text.upper(), **options)


class Processor(transformers.ProcessorMixin):
    def __init__(self, tokenizer, chat_template=TEMPLATE):
        super().__init__(tokenizer, chat_template=chat_template)

    def __call__(self, text, **_):
        return self.tokenizer([text] if isinstance(text, str) else text)


def replaced():
    tokenizer = fast()
    tokenizer.apply_chat_template = functools.partial(tokenizer.apply_chat_template, motto="mine")
    return tokenizer


def replaced_within():
    """In transformers 4, `_encode_plus` is not yet the last method on the way."""
    tokenizer = fast()
    name = "_batch_encode_plus" if hasattr(tokenizer, "_batch_encode_plus") else "_encode_plus"
    setattr(tokenizer, name, getattr(tokenizer, name))
    return tokenizer


def used_before():
    tokenizer = fast()
    tokenizer.backend_tokenizer.enable_truncation(3)
    tokenizer.backend_tokenizer.enable_padding(length=50)
    return tokenizer


def without_unknown():
    core = tokenizers.Tokenizer(tokenizers.models.WordLevel({"<pad>": 0, "</s>": 1, "a": 2}, unk_token="absent"))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="</s>")


def conversation(rng):
    roles = ["user", "assistant"] * rng.randint(1, 3)
    return [{"role": role, "content": text(rng)} for role in roles]


def rows(kind, count=12):
    def row(rng):
        chat, ids = conversation(rng), rng.choices(range(3, 200), k=rng.randint(1, 30))
        masks = {name: [rng.randint(0, 1) for _ in ids] for name in ("completion_mask", "assistant_masks")}
        return {
            "text": {"text": text(rng, 30) + rng.choice(["", "</s>"])},
            "chat": {"messages": chat},
            "sharegpt": {"conversations": [{"from": turn["role"], "value": turn["content"]} for turn in chat]},
            "pairs": {"prompt": text(rng, 20), "completion": " " + text(rng)},
            "chat-pairs": {"prompt": chat[:-1], "completion": chat[-1:]},
            "ids": {"input_ids": ids},
            "masked-ids": {"input_ids": ids, **masks},
            "labelled": {"input_ids": ids, "labels": [token if token % 3 == 0 else -100 for token in ids]},
        }[kind]

    return [row(random.Random(index)) for index in range(count)]


def data(kind, count=12, change=lambda index, row: {}, features=None, **options):
    changed = [row | change(index, row) for index, row in enumerate(rows(kind, count))]
    return Dataset.from_list(changed, features=features and Features(features), **options)


def at(changes, others=None):
    return lambda index, row: changes.get(index, others or {})


def stream(kind, **options):
    return data(kind, **options).to_iterable_dataset(num_shards=2)


TOKENIZED, ARRAYS, BATCHES = "batched tokenizer", "arrays", "TRL's code, in batches"
CHAT = (TOKENIZED, ARRAYS, ARRAYS, ARRAYS)
PLAIN = (BATCHES, *CHAT)
GHOST = {"messages": [{"role": "ghost", "content": "boo"}]}
UNANSWERED = {"messages": [{"role": "user", "content": "the cat"}]}
NAMED = {"messages": [{"role": "user", "content": "a", "name": "Ann"}, {"role": "assistant", "content": "cat"}]}
MASKS = {"assistant_only_loss": True}


@dataclass
class Case:
    """`passes` has, for each pass in turn, how it ran or the code of the reason why it ran as stock."""

    dataset: Callable
    passes: tuple
    config: dict = field(default_factory=dict)
    tokenizer: Callable = fast
    formatting: Callable | None = None
    error: str | None = None
    warning: str | None = None


def case(kind, passes, config=None, *, count=12, change=lambda index, row: {}, features=None, **fields):
    return Case(lambda: data(kind, count, change, features), passes, config or {}, **fields)


def template_options(**options):
    return lambda index, row: {"chat_template_kwargs": options}


def _extras(index, row):
    return {"kind": index % 2, "grid": [[index, 1.5]], "note": None, "attention_mask": [1], "big": str(index)}


_MESSAGES = List({"role": Value("string"), "content": Value("large_string")})
_EXTRAS = {
    "messages": _MESSAGES,
    "kind": datasets.ClassLabel(names=["even", "odd"]),
    "grid": datasets.Array2D((1, 2), "float32"),
    "note": Value("null"),
    "attention_mask": List(Value("int64")),
    "big": Value("large_string"),
}
_NARROW = {
    "input_ids": LargeList(Value("uint8")),
    "completion_mask": List(Value("bool")),
    "assistant_masks": LargeList(Value("int8")),
}
COMPLETIONS = {"completion_only_loss": True}

CASES = {
    "text": case("text", PLAIN),
    "text-field": Case(lambda: data("text").rename_column("text", "body"), PLAIN, {"dataset_text_field": "body"}),
    "text-and-messages": case("text", PLAIN, change=lambda *_: {"messages": "dropped"}),
    "empty-text": case("text", PLAIN, change=at({0: {"text": ""}, 3: {"text": ""}})),
    "chat": case("chat", CHAT),
    "one-row": case("chat", CHAT, count=1),
    "two-batches": case("chat-pairs", CHAT, MASKS, count=1030),
    "sharegpt": case("sharegpt", PLAIN),
    "pairs": case("pairs", PLAIN),
    "pairs-whole-loss": case("pairs", PLAIN, {"completion_only_loss": False}),
    "pairs-that-merge": case(
        "pairs",
        PLAIN,
        change=at({4: {"prompt": "the tab", "completion": "le"}, 7: {"prompt": "a qui", "completion": "ckly"}}),
        warning="tokenized prompt",
    ),
    "chat-pairs": case("chat-pairs", CHAT),
    "chat-pairs-that-differ": case(
        "chat-pairs", CHAT, change=template_options(opening="?"), warning="tokenized prompt"
    ),
    "masks": case("chat", CHAT, MASKS),
    "tools": case("chat", CHAT, change=lambda index, row: {"tools": [TOOL] * (index % 3) if index % 4 else None}),
    "tools-as-text": case("chat", CHAT, change=lambda index, row: {"tools": json.dumps([TOOL] * (index % 2))}),
    "null-fields": case("chat", CHAT, change=at({2: NAMED})),
    "null-fields-beside-text": case("text", PLAIN, change=at({2: NAMED | {"more": {"a": 1}}}, {"more": {"b": 2}})),
    "images": case("chat", CHAT, change=at({}, {"scan": None}), features={"messages": _MESSAGES, "scan": Image()}),
    "json-messages": case(
        "chat",
        CHAT,
        change=at({2: {"messages": [{"role": "user", "content": "a", "weight": 0.1234567890123}]}}),
        features={"messages": List(datasets.Json())},
    ),
    "template-options": case("chat", CHAT, change=lambda index, row: {"chat_template_kwargs": {"motto": str(index)}}),
    "tokenizer-truncates": case("chat", CHAT, change=template_options(truncation=True, max_length=9)),
    "tokenizer-truncates-some": case(
        "chat", CHAT, change=lambda index, row: {"chat_template_kwargs": {"truncation": index == 5, "max_length": 9}}
    ),
    "truncates-without-a-limit": case(
        "chat-pairs",
        CHAT,
        change=lambda index, row: {"chat_template_kwargs": {"truncation": index == 8, "opening": "," * (index == 3)}},
        warning="tokenized prompt",
    ),
    "tokenizer-pads": case("chat", ("tokenizer-unbatched", *CHAT[1:]), change=template_options(padding=True)),
    "leftover-settings": case("text", PLAIN, tokenizer=used_before),
    "too-long": case("chat-pairs", CHAT, tokenizer=lambda: fast(model_max_length=45), warning="longer than"),
    "split-special-tokens": case("chat", CHAT, tokenizer=lambda: fast(split_special_tokens=True)),
    "other-columns": case("chat", CHAT, change=_extras, features=_EXTRAS),
    "selected-rows": Case(lambda: data("chat").shuffle(seed=1).select(range(9)), CHAT),
    "selected-columns": Case(lambda: data("chat", change=_extras).with_format(None, columns=["messages"]), CHAT),
    "formatting": case("pairs", ("dataset-function", *PLAIN), {"completion_only_loss": False}, formatting=str),
    "formatting-ignored": case("ids", CHAT[1:], formatting=str, warning="will be ignored"),
    "ids": case("ids", CHAT[1:]),
    "masked-ids": case("masked-ids", CHAT[1:], COMPLETIONS),
    "labelled": case("labelled", CHAT[2:], {"max_length": 2}),
    "narrow-ids": case("masked-ids", CHAT[1:], COMPLETIONS, features=_NARROW),
    "short-mask": case("masked-ids", CHAT[1:], change=at({3: {"assistant_masks": [1]}})),
    "missing-bit": case("masked-ids", CHAT[1:], change=at({3: {"input_ids": [5, 6], "assistant_masks": [1, None]}})),
    "empty-ids": case("ids", CHAT[1:], change=at({0: {"input_ids": []}, 11: {"input_ids": []}})),
    "only-empty-ids": case(
        "ids", CHAT[1:], change=at({}, {"input_ids": []}), features={"input_ids": List(Value("int8"))}
    ),
    "fixed-length-ids": case(
        "ids", CHAT[1:], change=at({}, {"input_ids": [7] * 30}), features={"input_ids": List(Value("int32"), 30)}
    ),
    "keep-end": case("chat-pairs", CHAT, {"truncation_mode": "keep_end"}),
    "keep-nothing": case("ids", CHAT[1:], {"truncation_mode": "keep_end", "max_length": 0}),
    "no-limit": case("chat", CHAT[:2], {"max_length": None}),
    "shuffled": case("chat-pairs", CHAT, {"shuffle_dataset": True}),
    **{
        f"packed-{strategy}": case(
            "chat", CHAT[:2], MASKS | {"packing": True, "packing_strategy": strategy, "shuffle_dataset": shuffle}
        )
        for strategy, shuffle in (("bfd", False), ("bfd_split", True), ("wrapped", True))
    },
    "workers": case("chat-pairs", CHAT, MASKS | {"dataset_num_proc": 2}),
    "spawned": case("chat", CHAT[:1], {"dataset_num_proc": 1, "max_length": None}, change=at({}, {"labels": [1]})),
    "torch-format": Case(lambda: data("text").with_format("torch"), ("dataset-format",) * 5),
    "transform": Case(lambda: data("text").with_transform(dict), (), error="with_transform"),
    "stream": Case(lambda: stream("chat-pairs"), ("dataset-stream",) * 4, MASKS),
    "stream-packed": Case(lambda: stream("text"), ("dataset-stream",) * 3, {"packing": True}),
    "stream-error": Case(lambda: stream("chat", change=at({6: GHOST})), ("dataset-stream",) * 4, error="no ghosts"),
    "language-switching": case(
        "text", (BATCHES, "tokenizer-unbatched", *CHAT[1:]), tokenizer=transformers.MBartTokenizer
    ),
    "sanitised": case(
        "chat",
        (
            "tokenizer-unbatched" if hasattr(transformers.PreTrainedTokenizerBase, "_mark_chat_inputs") else TOKENIZED,
            *CHAT[1:],
        ),
        change=at({3: {"messages": [{"role": "user", "content": "a </s> cat"}]}}),
        tokenizer=lambda: fast(sanitize_control_tokens=True),
    ),
    "slow-tokenizer": case("chat", ("tokenizer-slow", *CHAT[1:]), tokenizer=slow),
    "custom-tokenizer": case("chat", ("tokenizer-class", *CHAT[1:]), tokenizer=lambda: fast(Shouting)),
    "replaced-method": case("chat", ("tokenizer-replaced", *CHAT[1:]), tokenizer=replaced),
    "replaced-inner-method": case("chat", ("tokenizer-replaced", *CHAT[1:]), tokenizer=replaced_within),
    "processor": case("pairs", (BATCHES, "tokenizer-processor", *CHAT[1:]), tokenizer=lambda: Processor(fast())),
    "template-error": case("chat", (), change=at({6: GHOST}), error="no ghosts"),
    "no-assistant": case("chat", (), MASKS, change=at({6: UNANSWERED}), error="no assistant tokens"),
    "first-error-wins": case("chat", (), MASKS, change=at({4: UNANSWERED, 6: GHOST}), error="no assistant tokens"),
    "warning-before-error": case(
        "chat", (), change=at({9: GHOST}), tokenizer=lambda: fast(model_max_length=45), error="ghosts", warning="longer"
    ),
    "encoding-error": case(
        "text", (BATCHES,), change=at({7: {"text": "b"}}, {"text": "a"}), tokenizer=without_unknown, error="WordLevel"
    ),
    "null-text": case("text", (BATCHES,), change=at({5: {"text": None}}), error="endswith"),
    "null-ids": case("ids", (ARRAYS,), change=at({5: {"input_ids": None}}), error="not iterable"),
    "null-template-options": case("chat", (), change=at({0: {"chat_template_kwargs": {"a": 1}}}), error="mapping"),
    "no-text": Case(lambda: data("text").rename_column("text", "body"), (BATCHES,), error="'text'"),
    "no-template": case("chat", (), tokenizer=lambda: fast(chat_template=None), error="chat_template"),
    "unknown-truncation": case("chat", CHAT[:2], {"truncation_mode": "middle"}, error="Unsupported truncation"),
}
