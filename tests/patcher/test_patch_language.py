"""The patch language, on source in memory."""

import textwrap

import pytest

from patchkit.patcher.registry import Registry, Rule, resolve
from patchkit.patcher.rewrite import linked_rules, rewrite
from patchkit.patcher.rule_reasons import RuleWhy
from patchkit.patcher.sources import SourceFile


def rule(patch, name="r", **fields):
    return Rule(**{"feature": "head", "module": "pkg.a", "function": "f"} | fields, name=name, patch=patch)


def decide(rules, blocked=None, replacements=None, **sources):
    registry = Registry("somewhere", "REGISTRY")
    registry.update(replacements or {})
    files = {
        f"pkg.{name}": SourceFile(f"pkg/{name}.py", text if isinstance(text, bytes) else textwrap.dedent(text).encode())
        for name, text in sources.items()
    }
    results = rewrite([resolve(registry, each) for each in rules], files, blocked)
    verdicts = {verdict.rule: verdict for result in results.values() for verdict in result.verdicts}
    return verdicts, {module[4:]: result.built.content for module, result in results.items() if result.built}


def function(body):
    return "def f(a, b, g, h):\n" + textwrap.indent(body, "    ") + "\n"


@pytest.mark.parametrize(
    ("patch", "before", "after"),
    [
        ("- g($x)\n+ h($x, 1)", "return g(a.b[0])  # kept", "return h(a.b[0], 1)  # kept"),
        ("- g('x', k=1)\n+ h()", 'c = g(\n    ("x"),  # why\n    k=0x1,\n)', "c = h()"),
        ("- g(k=1, j=$x)\n+ h($x)", "g(j=a, k=1)", "h(a)"),
        ("- g($x)\n+ $x * 2", "return g(a + b)", "return (a + b) * 2"),
        ("- g($x)\n+ $x + 1", "return 3 * g(a)", "return 3 * (a + 1)"),
        ("- g($x)\n+ $x.real", "return g(1)", "return (1).real"),
        ("- $x, $y\n+ h($y, $x)", "return g((a, b))", "return g((h(b, a)))"),
        ("- g($x, $$rest)\n+ h($$rest, z=$x)", "g(a, *b, k='é', **b)", "h(*b, k='é', **b, z=a)"),
        ("- g($x, $$rest)\n+ h($$rest, z=$x)", "g(a)", "h(z=a)"),
        ("- g('$x')\n+ h('$y')", "g('$x'), g(a)", "h('$y'), g(a)"),
        ("- g($x)\n+ h($x)", "c = 'ééé', g(a)", "c = 'ééé', h(a)"),
        ("@ 2\n- g($x)\n+ h($x)", "return g(a) + g(b)", "return h(a) + h(b)"),
        ("- g($x)", "if a:\n    g(b)", "if a:\n    pass"),
        ("- g($x)\n+ h($x)\n+ h(1)", "if a: b; g(b)", "if a: b; h(b); h(1)"),
        (
            "- return g($x)\n+ if b:\n+     return h($x)\n+ return 0",
            "# c\nreturn g(a)",
            "# c\nif b:\n    return h(a)\nreturn 0",
        ),
        ("- $t = g($x)\n- h($t)\n+ h($x)", "u = g(a)\nb()\nreturn h(u)", "b()\nreturn h(a)"),
        ("= $t = g($_)\n- $t.x\n+ $t.y", "u = g(a)\nv = g(b)\nreturn v.x", "u = g(a)\nv = g(b)\nreturn v.y"),
        ("- $t = g()\n+ $t = h()\n? $t.ok\n! $t", "u = g()\nreturn u.ok, u.ok", "u = h()\nreturn u.ok, u.ok"),
        ("(\n- g($x)\n+ a($x)\n|\n- h($x)\n+ b($x)\n)", "h(1)", "b(1)"),
        ("(\n- g($x)\n+ a($x)\n|\n- h($x)\n+ b($x)\n)", "g(1)\nh(1)", "a(1)\nh(1)"),
        ("(\n- g()\n+ a()\n|\n- g()\n+ b()\n- h()\n)\n! h", "g()\nh()", "b()"),
        ("(\n= $t = g()\n|\n)\n- h()\n! $t", "a()\nh()", "a()"),
        ("= a\n\n(\n= g()\n|\n)\n- h()\n+ b()", "a\nif b:\n    h()", "a\nif b:\n    b()"),
        ("@ 2\n- g($x.?copy())\n+ h($x)", "g(a.copy()), g(b)", "h(a), h(b)"),
        ("= $t = g()\n? h($t)\n+ b($t)\n! $t", "u = g()\nh(u), h(a), h(u)", "u = g()\nb(u), h(a), b(u)"),
        ("- $t = g()\n+ $t = h()\n~ $t\n= $t.fix()", "u = g()\nu.fix()\nu", "u = h()\nu.fix()\nu"),
        (
            "= if a:\n=     $...\n=     $t = g()\n- h($t)",
            "if a:\n    b()\n    u = g()\nh(u)",
            "if a:\n    b()\n    u = g()",
        ),
    ],
)
def test_rewrites(patch, before, after):
    verdicts, built = decide([rule(patch)], a=function(before))
    assert verdicts["r"].status == "applied", verdicts["r"].reason
    assert built["a"].decode() == function(after)


@pytest.mark.parametrize(
    ("patch", "body", "code", "named"),
    [
        ("- g($x, 1)\n+ h($x)", "g(a, 2)", "rule-mismatch", "line 2: `g(a, 2)`"),
        ("- g(1)\n+ h()", "g(True), g(1.0)", "rule-mismatch", "`g(1)`"),
        ("- g($x, $x)\n+ h($x)", "g(a, b)", "rule-mismatch", "`g($x, $x)`"),
        ("- g($x)\n+ h($x)", "g(a, k=1), g(*a)", "rule-mismatch", "`g($x)`"),
        ("- a[$x]\n+ h($x)", "a[1:2], a[:, 0]", "rule-mismatch", "`a[$x]`"),
        ("- g($x)\n+ h($x)", "g(a)\ng(a)", "rule-mismatch", "line 2, 3"),
        ("- g($x)\n+ h($x)", "g(a)\ng(b)", "rule-ambiguous", "lines 2, 3"),
        ("@ 3\n- g($x)\n+ h($x)", "g(a)\ng(b)", "rule-mismatch", "line 2, 3"),
        ("- g()\n- h()", "h()\ng()", "rule-mismatch", "line 2"),
        ("- g()\n- h()", "g()\nif a:\n    h()", "rule-mismatch", "line 4"),
        ("- $t = g()\n+ $t = h()\n! $t", "u = g()\nreturn f'{u}'", "rule-mismatch", "line 3"),
        ("- $t = g()", "u = g()\nreturn lambda: u", "rule-undefined", "`u`"),
        ("- $t = g()", "max = g()\nreturn max", "rule-undefined", "`max`"),
        ("- g()\n+ missing()", "g()", "rule-undefined", "`missing`"),
        ("- g()\n+ break", "g()", "rule-invalid", "break"),
        ("@ 2\n- g($x)\n+ h($x)", "g(g(a) + 1)", "rule-overlap", "line 2"),
        ("- g($x)\n+ h($x)", "return f'{g(a)}'", "rule-bad-place", "line 2"),
        ("- g()\n+ if a:\n+     h()", "b; g()", "rule-bad-place", "line 2"),
        ("- (1, 2)\n+ 3", "return a[1, 2]", "rule-bad-place", "line 2"),
        ("- g()", "g(", "source-unparsable", "line 2"),
        ("= $t = g()\n~ $t = $_\n- h($t)", "u = g()\nu |= a\nh(u)", "rule-mismatch", "line 3"),
        ("- g()\n~ h()", "h()\ng()\nh()", "rule-mismatch", "line 4"),
        ("(\n- g()\n|\n= h()\n- h(1)\n)", "h()\nh(2)", "rule-mismatch", "`h(1)`"),
        ("(\n= $t = g()\n|\n! g\n)\n- h()\n! $t", "u = g()\nh()\nu", "rule-mismatch", "line 4"),
        ("= a\n(\n- g()\n|\n- h()\n)", "a\nif b:\n    g()", "rule-mismatch", "line 4"),
        ("- g(a.?copy())\n+ h()", "g(a.copy(1)), g(a.sort())", "rule-mismatch", "`g(a.?copy())`"),
        ("- $t = g()\n+ $t = h()\n~ $t\n= $t.fix()", "u = g()\nb(u)\nu.fix()", "rule-mismatch", "`b(u)`"),
        ("= if a:\n=     $...\n=     g()\n- h()", "if a:\n    g()\n    b()\nh()", "rule-mismatch", "`if a:"),
        *(
            ("= $t = g()\n- h($t)\n! $t = $_", f"u = g()\n{write}\nh(u)", "rule-mismatch", "line 3")
            for write in ("u = 1", "u += 1", "u, b = a", "u[0][1] = 2", "for u in a: pass")
        ),
    ],
)
def test_declines(patch, body, code, named):
    verdicts, built = decide([rule(patch)], a=function(body))
    assert (verdicts["r"].status, verdicts["r"].code, built) == ("declined", code, {})
    assert verdicts["r"].reason.startswith("pkg/a.py: ")
    assert named in verdicts["r"].reason


@pytest.mark.parametrize(
    ("patch", "message"),
    [
        ("g()", "must start with one of"),
        ("+ g()", "must follow a `-` line"),
        ("- g(", "not valid Python"),
        ("- g($x)\n+ h($y)", r"uses \$y, which no line above it binds"),
        ("@ many\n- g()", "positive count"),
        ("- if a:\n-     g()", "opens a block"),
        ("- g($x)\n+ $x.$x", "something other than an expression"),
        ("- g($$x)\n+ h($x)", r"uses \$x"),
        ("- g($x, $$x)", "need different names"),
        ("! g()", "at least one line"),
        ("(\n- g()", r"`\(` has no"),
        ("- g()\n|\n- h()", r"`\|` has no"),
        ("(\n= g($x)\n|\n)\n- h()\n+ g($x)", r"uses \$x"),
    ],
)
def test_a_malformed_patch_is_refused_when_the_rule_is_made(patch, message):
    with pytest.raises(ValueError, match=f"rule 'r': .*{message}"):
        rule(patch)


def test_only_the_named_function_changes_and_the_files_own_style_stays():
    source = "\ufeff'''é'''\r\nimport os\r\n\x0c\r\nclass C:\r\n\t@d\r\n\tdef f(self, g):\r\n"
    source += "\t\tg( 1 )\r\n\tdef other(g): g( 1 )"
    change = rule("- g(1)\n+ if os:\n+     fast(fast = self.fast)", function="C.f", uses=("fast",))
    _, built = decide([change], replacements={"fast": print}, a=source.encode())
    expected = source.replace("import os\r\n", "import os\r\nfrom somewhere import REGISTRY\r\n")
    assert built["a"].decode() == expected.replace(
        "\t\tg( 1 )", '\t\tif os:\r\n\t\t\tREGISTRY["fast"](fast = self.fast)'
    )


def test_a_source_string_is_defined_in_the_module():
    change = rule("- a + b\n+ twice(a)", uses=("twice",))
    source = "import math\n" + function("return a + b")
    twice = {"twice": "import math\ndef twice(x):\n    return math.fsum([x, x])"}
    namespace = {}
    exec(decide([change], replacements=twice, a=source)[1]["a"], namespace)
    assert namespace["f"](4, 0, None, None) == 8
    for replacements, altered, code, name in (
        (twice, source + "twice = 2\n", "rule-name-clash", "`twice`"),
        (twice, source.replace("g, h", "twice"), "rule-name-clash", "`f`"),
        ({"twice": "def twice(x): return np.add(x, x)"}, source, "rule-undefined", "`np`"),
    ):
        verdict = decide([change], replacements=replacements, a=altered)[0]["r"]
        assert verdict.code == code and name in verdict.reason


def test_a_rule_may_not_add_super():
    verdicts, _ = decide([rule("- g()\n+ super().f()", function="C.f")], a="class C:\n  def f(self, g):\n    g()\n")
    assert verdicts["r"].code == "rule-closure"


@pytest.mark.parametrize(
    ("fields", "status", "code"),
    [
        ({"when": "h"}, "not-needed", "rule-when-unmet"),
        ({"when": "g"}, "applied", ""),
        ({"unless": "g($$_)"}, "not-needed", "rule-unless-met"),
        ({"unless": "h"}, "applied", ""),
        ({"function": "gone"}, "declined", "rule-no-function"),
        ({"function": "gone", "when": "g"}, "not-needed", "rule-no-function"),
    ],
)
def test_conditions(fields, status, code):
    assert decide([rule("- g()\n+ h()", **fields)], a=function("g()"))[0]["r"][1:3] == (status, code)


FITS, MISFITS = "- g()\n+ h()", "- g(1)\n+ h()"


def statuses(rules, **options):
    verdicts, built = decide(rules, **dict.fromkeys("abc", function("g()\na()")), **options)
    return {name for name, verdict in verdicts.items() if verdict.status == "applied"}, set(built)


def test_a_feature_applies_to_a_module_whole_and_takes_nothing_else_down():
    rules = [
        rule(FITS, "first"),
        rule(MISFITS, "second"),
        rule("- a()\n+ b()", "other-feature", feature="layers"),
        rule(FITS, "other-module", module="pkg.b"),
    ]
    assert statuses(rules) == ({"other-feature", "other-module"}, {"a", "b"})
    verdicts, built = decide(rules[:3], a=function("g()\na()"))
    assert verdicts["first"].code == "rule-linked" and "second" in verdicts["first"].reason
    assert built["a"].decode() == function("g()\nb()")


def test_of_two_features_that_edit_the_same_code_the_later_declines():
    assert statuses([rule(FITS, "first"), rule(FITS, "second", feature="layers")]) == ({"first"}, {"a"})


@pytest.mark.parametrize(
    ("a", "b", "helper", "applied"),
    [(FITS, FITS, FITS, "abc"), (FITS, FITS, MISFITS, ""), (MISFITS, FITS, FITS, "bc"), (MISFITS, MISFITS, FITS, "")],
)
def test_a_helper_stands_or_falls_with_the_modules_that_it_serves(a, b, helper, applied):
    rules = [
        rule(a, "a"),
        rule(b, "b", module="pkg.b"),
        rule(helper, "c", module="pkg.c", helper_of=("pkg.a", "pkg.b")),
    ]
    assert linked_rules([*rules, rule(FITS, "d", module="pkg.d")], "pkg.a") == rules
    assert statuses(rules) == (set(applied), set(applied))


def test_a_blocked_helper_keeps_its_module_stock():
    rules = [rule(FITS, "a"), rule(FITS, "c", module="pkg.c", helper_of=("pkg.a",))]
    assert statuses(rules, blocked={"pkg.c": RuleWhy.MODULE_IMPORTING()}) == (set(), set())


EVERY = "@ *\n- g($x)\n+ h($x)"


@pytest.mark.parametrize("calls", [1, 3])
def test_a_star_changes_every_match(calls):
    _, built = decide([rule(EVERY)], a=function("\n".join(f"g({n})" for n in range(calls))))
    assert built["a"].decode() == function("\n".join(f"h({n})" for n in range(calls)))


def test_a_star_needs_one_match():
    verdicts, built = decide([rule(EVERY)], a=function("h(a)"))
    assert not built
    assert verdicts["r"].code == "rule-mismatch"
