"""Altered copies of TRL's method: rewritten, each gives what it gives as it is, by the fastest way that is exact."""

import ast
import functools
import random
import re
import textwrap
import warnings
from types import SimpleNamespace

import accelerate
import datasets
import pytest
from trl.trainer import sft_trainer
from trl.trainer.utils import remove_none_values

from patchkit import RL_REPLACEMENTS
from patchkit.patcher.matcher import find_function
from patchkit.patcher.registry import resolve
from patchkit.patcher.report import Journal
from patchkit.patcher.rewrite import rewrite
from patchkit.patcher.sources import SourceFile, SourceTree
from patchkit.replacements import reasons
from patchkit.replacements.dataset import token_batches
from patchkit.replacements.rules import SFT, sft_dataset
from tests.dataset.cases import ARRAYS, BATCHES, CHAT, TOKENIZED, data, fast
from tests.dataset.worker import observe
from tests.support import RELEASES, trl_release


@functools.cache
def methods(release, *names):
    text = SourceTree(trl_release(release)).read(SFT).content.decode()
    tree, lines, result = ast.parse(text), text.splitlines(keepends=True), "class SFTTrainer:\n"
    for method in (find_function(tree, f"SFTTrainer.{name}") for name in names):
        result += "".join(lines[method.lineno - 1 - len(method.decorator_list) : method.end_lineno])
    return result


@pytest.fixture(scope="module")
def source():
    return methods(RELEASES[0], "_prepare_dataset")


@pytest.fixture(scope="module")
def unchanged():
    """What the method gives as released. The first test that needs it fills this."""
    return {}


def same(value):
    return value


def code_and_name(path):
    """With the name that its message blames, if there is one."""
    return " ".join([path.code, *re.findall(r"`(.+?)`", path.reason)])


@pytest.fixture
def compare(tmp_path, monkeypatch):
    """Runs a text both ways, and returns what it gave, and how each pass ran."""
    monkeypatch.setattr(accelerate.PartialState, "_shared_state", {})
    accelerate.PartialState(cpu=True)
    monkeypatch.setattr(reasons, "JOURNAL", journal := Journal())
    monkeypatch.setattr(journal, "complain", lambda message, cause="": None)

    def execute(text, kind, masks, scope, subclass, change):
        (path := tmp_path / f"{hash(text)}.py").write_text(text)
        scope = (
            vars(sft_trainer)
            | {"random": random, "warnings": warnings, "PartialState": accelerate.PartialState}
            | scope
        )
        exec(compile(text, str(path), "exec"), scope)
        trainer, tokenizer = subclass(scope["SFTTrainer"])(), fast()
        vars(trainer).update(chat_template=None, completion_only_loss=True, _tokenizer=tokenizer, _is_vlm=False)
        options = {
            "max_length": 24,
            "truncation_mode": "keep_start",
            "shuffle_dataset": False,
            "use_liger_kernel": False,
        }
        args = SimpleNamespace(dataset_num_proc=None, dataset_text_field="text", assistant_only_loss=masks, **options)
        random.seed(0)
        prepare = scope["SFTTrainer"]._prepare_dataset
        return observe(lambda: prepare(trainer, change(data(kind, 20)), tokenizer, args, False, None, "train"))

    def both(text, kind="chat-pairs", masks=False, subclass=same, change=same, **scope):
        rules = [resolve(RL_REPLACEMENTS, rule) for rule in sft_dataset.RULES]
        result = rewrite(rules, {SFT: SourceFile("sft_trainer.py", text.encode())})[SFT]
        filters = "applied" if ".filter(" in text else "not-needed"
        assert [verdict.status for verdict in result.verdicts] == ["applied", filters]
        journal._calls.clear()
        stock = execute(text, kind, masks, scope, subclass, change)
        assert stock["error"] is None
        assert execute(result.built.content.decode(), kind, masks, scope, subclass, change) == stock
        return stock, tuple(path.backend or code_and_name(path) for path in journal.paths()[-4:])

    return both


def test_comments_formatting_and_renamed_locals_do_not_matter(source, compare):
    names = "dataset|example|masks|bits|token_id|label|labels|sl|mask_columns|tokenize_fn|build_labels|truncate"
    renamed = re.sub(rf"(?<![.\w\"])({names})\b(?!\")", r"\1_2", source)
    renamed = re.sub(r'"(sl|mask_columns)":', r'"\1_2":', renamed)
    annotated = renamed.replace("sl_2):", 'sl_2: slice) -> dict:\n                    "Cuts."')
    assert compare(ast.unparse(ast.parse(annotated)))[1] == CHAT


START = 'tools = example.get("tools")'
END = 'if "assistant_masks" in output and'


def effects(name):
    return f"tokenizer-effects {name}"


def before(anchor, code):
    return anchor, textwrap.indent(code, " " * 20).lstrip() + "\n" + " " * 20 + anchor


@pytest.mark.parametrize(
    ("old", "new", "place", "outcome"),
    [
        ("if all(bits) else -100", "if all(bits) else -1", 1, BATCHES),
        ("if all(bits)", "if not all(bits)", 1, BATCHES),
        ("token_id if all", "bits[0] if all", 1, BATCHES),
        ('return {"labels": labels}', 'labels[-1] = -100; return {"labels": labels}', 1, BATCHES),
        ('mask_columns.append("completion_mask")', "pass", 1, ARRAYS),
        ('example["labels"][sl]', 'example["labels"][1:][sl]', 2, BATCHES),
        ("slice(None, args.max_length)", "slice(2, args.max_length)", 2, ARRAYS),
        ("slice(None, args.max_length)", "slice(None, args.max_length, 2)", 2, ARRAYS),
        ('{"sl": sl}', '{"sl": sl}, features=dataset.features, writer_batch_size=2', 2, "dataset-argument"),
        ("any(label != -100", "any(label == -100", 3, "dataset-filter"),
        ("add_generation_prompt=True", "add_generation_prompt=False", 0, TOKENIZED),
        ("[0] * prompt_len + [1]", "[1] * prompt_len + [1]", 0, TOKENIZED),
        (*before(START, 'example["prompt"].insert(0, {"role": "system", "content": "a"})'), 0, TOKENIZED),
        (*before(END, 'example["size"] = len(example.pop("completion")[0]["content"])'), 0, TOKENIZED),
        (*before(START, 'logger.warning(str(example["prompt"]))\nwarnings.warn("too")'), 0, TOKENIZED),
        (
            *before(END, 'output["cuts"] = processing_class(str(example), return_offsets_mapping=True).offset_mapping'),
            0,
            TOKENIZED,
        ),
        (
            *before(END, 'if len(example["prompt"]) == 1: output["input_ids"][:2] = processing_class.encode(" a")'),
            0,
            TOKENIZED,
        ),
        (*before(START, 'example["prompt"][0]["content"] += str(random.random())'), 0, effects("random")),
        (
            *before(START, 'import random as r\nexample["prompt"][0]["content"] += str(r.random())'),
            0,
            effects("random"),
        ),
        (*before(START, 'example["prompt"][0]["content"] += dataset_name'), 0, effects("dataset_name")),
        (
            *before(END, 'processing_class.chat_template = "a" + processing_class.chat_template'),
            0,
            effects("chat_template"),
        ),
        (*before(START, 'with warnings.catch_warnings(): example["prompt"] *= 2'), 0, "tokenizer-unbatched"),
    ],
)
def test_a_change_of_meaning_is_carried_through(source, compare, unchanged, old, new, place, outcome):
    assert source.count(old) == 1
    if not unchanged:
        unchanged |= compare(source)[0]
    changed, passes = compare(source.replace(old, new))
    assert changed != unchanged or outcome == "dataset-argument"
    assert passes[place] == outcome
    assert passes[:place] + passes[place + 1 :] == CHAT[:place] + CHAT[place + 1 :]


def test_an_overridden_helper_is_called_as_under_stock(source, compare):
    calls = []

    def helper(*args, **kwargs):
        calls.append(args[1])
        return sft_trainer._tokenize(*args, **kwargs)

    _, passes = compare(source, _tokenize=helper)
    assert passes[0] == effects("_tokenize")
    assert calls[:40] == calls[40:]


def test_a_shadowed_builtin_is_not_taken_for_the_real_one(source, compare):
    assert compare(source, all=lambda bits: not any(bits))[1][1] == "dataset-function all"


@pytest.mark.parametrize(("kind", "masks", "texts"), [("chat", False, 1), ("chat", True, 1), ("chat-pairs", True, 2)])
def test_each_text_is_rendered_once_and_encoded_with_others(source, compare, monkeypatch, kind, masks, texts):
    scope, renders, batches = type(fast()).apply_chat_template.__globals__, [], []
    render, encode = scope["render_jinja_template"], token_batches._Memory._encode
    monkeypatch.setitem(scope, "render_jinja_template", lambda **options: renders.append(1) or render(**options))

    def encode_together(self, texts, options):
        batches.append((len(texts), options.offsets))
        return encode(self, texts, options)

    monkeypatch.setattr(token_batches._Memory, "_encode", encode_together)
    compare(source, kind, masks)
    assert len(renders) == 2 * 20 * texts
    assert batches == [(19, False), (19, masks)][-texts:]


# Their tokenizing functions close over the trainer, and over its static method.
BOUND, STATIC = "1.5.1", "1.7.1"


def with_helper(release):
    return methods(release, "_prepare_dataset", "_tokenize")


@pytest.mark.parametrize(("release", "expected"), [(BOUND, CHAT[:1]), (STATIC, CHAT[:2])])
def test_a_helper_on_the_trainer_is_followed_and_the_trainer_is_not_hashed(compare, release, expected):
    hashed = []

    def watched(base):
        return type("Watched", (base,), {"__getstate__": lambda self: hashed.append(self) or {}})

    assert compare(with_helper(release), subclass=watched)[1] == expected
    assert len(set(hashed)) == (release == BOUND)  # stock's


@pytest.mark.parametrize("release", [BOUND, STATIC])
def test_a_subclass_with_its_own_helper_is_called_as_under_stock(compare, release):
    calls = []

    def overriding(base):
        class Counting(base):
            def _tokenize(self, *args, **kwargs):
                calls.append(args[1])
                return super()._tokenize(*args, **kwargs)

        return Counting

    assert re.fullmatch(effects(".*tokenize"), compare(with_helper(release), subclass=overriding)[1][0])
    assert len(calls) == 80
    assert calls[:40] == calls[40:]


@pytest.mark.parametrize(
    ("anchor", "code", "outcome"),
    [
        (START, 'example["prompt"][0]["content"] += self.word', TOKENIZED),
        (START, 'example["prompt"][0]["content"] += self.queue.pop()', effects("self.queue")),
        (START, 'example["prompt"][0]["content"] += self.drawn', effects("self.drawn")),
        (START, 'example["prompt"][0]["content"] += getattr(self, "drawn")', effects("self")),
        (START, 'self.word += "a"; example["prompt"][0]["content"] += self.word', effects("word")),
        ("if isinstance(input, list):", 'input = [*input, {"role": "user", "content": self.word}]', TOKENIZED),
        (
            "if isinstance(input, list):",
            'input = [*input, {"role": "user", "content": self.drawn}]',
            effects("self.drawn"),
        ),
        ("if isinstance(input, list):", 'input[0]["content"] += vars(self)["queue"].pop()', effects("self._tokenize")),
    ],
)
def test_only_a_trainers_constants_are_read_ahead(compare, anchor, code, outcome):
    def stateful(base):
        class Stateful(base):
            word, drawn = "cat", property(lambda self: self.queue.pop())

            def __init__(self):
                self.queue = list(map(str, range(99)))

        return Stateful

    text, count = re.subn(rf"( +)(?={re.escape(anchor)})", rf"\1{code}\n\1", with_helper(BOUND))
    assert count == 1
    assert compare(text, subclass=stateful)[1][0] == outcome


def test_a_helper_that_a_call_rebinds_has_no_dry_run(compare):
    text = with_helper(STATIC).replace(START, f"nonlocal tokenize; tokenize = tokenize; {START}")
    assert compare(text)[1][0] == effects("tokenize")


def test_what_is_read_of_the_trainer_is_in_the_fingerprint(compare, tmp_path):
    data("chat-pairs", 20).save_to_disk(tmp_path / "data")
    text = with_helper(BOUND).replace("self.chat_template", "self.motto + processing_class.chat_template")

    def rows(motto):
        stored = datasets.load_from_disk(str(tmp_path / "data"))
        seen, passes = compare(
            text, subclass=lambda base: type("Own", (base,), {"motto": motto}), change=lambda _: stored
        )
        assert passes == CHAT[:1]
        return seen["rows"]

    assert rows("a") != rows("cat")


def echo(batch):
    return batch | {"completion": batch["prompt"]}


@pytest.mark.parametrize(
    ("transform", "options", "outcome"),
    [
        (remove_none_values, {}, TOKENIZED),
        (remove_none_values, {"columns": ["prompt", "completion"]}, "dataset-columns"),
        (echo, {}, "dataset-transform echo"),
    ],
)
def test_only_trls_transform_is_applied_in_batches(compare, transform, options, outcome):
    _, passes = compare(with_helper(BOUND), change=lambda dataset: dataset.with_transform(transform, **options))
    assert passes[0] == outcome
