"""The matcher on seeded random source, and on source that it must leave to stock."""

import ast
import inspect
import random
import sys
import warnings

import libcst
import pytest

from patchkit.patcher import editor, limits
from tests.patcher.programs import program
from tests.patcher.test_patch_language import decide, function, rule

SEEDS = range(120)
EVERY = "@ *\n- slow($x)\n+ fast($x)"


def outcome(patch, source, name="f", **fields):
    """The status, the reason's code, and the source that would run."""
    verdicts, built = decide([rule(patch, function=name, **fields)], replacements={"mine": print}, a=source)
    _, status, code, reason, _ = verdicts["r"]
    assert bool(built) == (status == "applied") != bool(reason) == bool(code)
    return status, code, built.get("a", source)


def compiles(source):
    with warnings.catch_warnings(action="ignore"):
        compile(source, "a.py", "exec")


def test_only_the_matched_bytes_change():
    for seed in SEEDS:
        made = program(seed)
        assert outcome(EVERY, made.before, made.function) == ("applied", "", made.after), seed


def test_with_no_match_or_the_same_code_the_bytes_come_back():
    for seed in SEEDS[::2]:
        made = program(seed)
        for patch, fields, status in (
            ("- slow($_, $_, $_)\n+ fast()", {}, "declined"),
            (EVERY, {"when": "absent"}, "not-needed"),
            ("@ *\n- slow($x)\n+ slow($x)", {}, "applied"),
        ):
            assert outcome(patch, made.before, made.function, **fields)[::2] == (status, made.before), seed


@pytest.mark.parametrize("new", ["$x if a else -$x", "lambda: $x", "$x, 1", "not $x", "(yield)", "mine(\n+   $x)"])
def test_new_code_keeps_its_meaning_wherever_it_lands(new):
    """Against the same text in brackets, put there by plain substitution."""

    class Expected(ast.NodeTransformer):
        def visit_Call(self, node):
            if getattr(node.func, "id", "") != "fast":
                return self.generic_visit(node)
            text = new.replace("\n+", "").replace("mine", "REGISTRY['mine']")
            return ast.parse(f"({text.replace('$x', f'({ast.unparse(node.args[0])})')})", mode="eval").body

    applied = 0
    for seed in SEEDS[:25]:
        made = program(seed)
        status, code, result = outcome(f"@ *\n- slow($x)\n+ {new}", made.before, made.function, uses=("mine",))
        if status == "applied":
            applied += 1
            compiles(result)
            tree = ast.parse(result)
            tree.body = [node for node in tree.body if not isinstance(node, ast.ImportFrom)]
            assert ast.dump(tree) == ast.dump(Expected().visit(ast.parse(made.after))), seed
        else:
            assert new == "(yield)" and code == "rule-invalid", seed
    assert applied


@pytest.mark.parametrize("new", ["", "+ b = $x\n+ return b", "+ if b:\n+     return $x"])
def test_a_replaced_statement_compiles_and_leaves_the_other_lines_alone(new):
    applied = 0
    for seed in SEEDS[:40]:
        made = program(seed)
        status, code, result = outcome(f"@ *\n- return slow($x)\n{new}", made.before, made.function)
        if status == "applied":
            applied += 1
            compiles(result)
            remaining = iter(result.splitlines())
            kept = [line for line in made.after.splitlines() if b"fast(" not in line]
            if not new:  # the comments and blank lines above a deleted statement go with it
                kept = [line for line in kept if line.strip()[:1] not in b"#"]
            assert all(line in remaining for line in kept), seed
        else:
            assert code == "rule-bad-place", seed
    assert applied > 30


def test_damaged_source_is_declined_or_compiles():
    statuses = set()
    for seed in range(300):
        rng, made = random.Random(seed), program(seed)
        at = rng.randrange(len(made.before))
        noise = rng.choice([b"", b"\0", b"\xff", b"\r", b"\n", b"\\\n", b"\f", b"\t", b"(", b"'", b";", b"#", b" "])
        status, _, result = outcome(EVERY, made.before[:at] + noise + made.before[at + 1 :], made.function)
        statuses.add(status)
        if status == "applied":
            compiles(result)
    assert statuses == {"applied", "declined"}


DEEP = limits.DEEPEST + 1
PAST_A_LIMIT = {
    "size": ("#" * limits.MOST_BYTES, "source-too-large"),
    "brackets": ("[" * DEEP + "]" * DEEP, "source-too-deep"),
    "operators": ("a" + " + a" * DEEP, "source-too-deep"),
    "or": ("a" + " or a" * 5000, "source-too-deep"),
    "for": ("[a" + " for a in b" * 5000 + "]", "source-too-deep"),
    "elif": ("if a: 1\n" + "elif a: 1\n" * DEEP, "source-too-deep"),
    "dots": ("import a" + ".a" * 5000, "source-too-deep"),
    "strings": ("'a' " * 5000, "source-too-deep"),
    "f-strings": ("f'{a}' " * DEEP, "source-too-deep"),
    "too deep for Python": ("-" * 50_000 + "a", "source-unparsable"),
}


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_source_past_a_limit_never_reaches_libcst(name, monkeypatch):
    text, code = PAST_A_LIMIT[name]
    monkeypatch.delattr(libcst, "parse_module")
    assert outcome(EVERY, function(f"slow(a)\n{text}"))[1] == code


def test_source_just_inside_the_depth_limit_is_rewritten():
    depth = limits.DEEPEST - 5
    source = "fast = print\n" + function(f"return {'g(1, k=' * (depth // 2)}slow(a){')' * (depth // 2)}")
    assert outcome(EVERY, source)[2].decode() == source.replace("slow", "fast")


def test_a_match_that_would_take_too_long_is_given_up(monkeypatch):
    monkeypatch.setattr(limits, "MOST_COMPARISONS", 5000)
    source = function("\n".join(f"g({n})" for n in range(60)))
    assert outcome("= g($a)\n= g($b)\n= g($c)\n= g($d)\n- h()", source)[1] == "rule-too-costly"


def test_running_out_of_stack_is_a_decline():
    source = "fast = print\n" + function(f"return {'[' * 50}slow(a){']' * 50}")
    limit = sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 100)
    try:
        code = outcome(EVERY, source)[1]
    finally:
        sys.setrecursionlimit(limit)
    assert code == "rule-recursion"


@pytest.mark.parametrize(
    ("source", "code"),
    [
        (function("slow(a)\n(b): int = 1").encode(), "source-libcst"),
        (b"# coding: hex\n" + function("slow(a)").encode(), "source-unparsable"),
        (b"# coding: utf-7\n# +AGE-\n" + function("slow(a)").encode(), "source-encoding"),
        (function("slow(a)").encode() + b"if g:\n    def f(): pass\n", "rule-no-function"),
    ],
)
def test_source_that_cannot_be_rewritten_faithfully_is_declined(source, code):
    assert outcome(EVERY, source)[1] == code


def test_an_edit_that_strays_beyond_its_match_is_declined(monkeypatch):
    edit = editor.edit_function
    monkeypatch.setattr(editor, "edit_function", lambda *arguments: edit(*arguments).replace("+", "-"))
    assert outcome("- g()\n+ h()", function("return g() + 1"))[1] == "source-libcst"


@pytest.mark.filterwarnings("error")
def test_a_compiler_warning_in_upstream_source_is_not_ours_to_raise():
    assert outcome("- g()\n+ h()", function("g()\nreturn '\\d', a is 1"))[0] == "applied"
