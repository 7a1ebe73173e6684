"""A broken `--rules` file is a usage error that names the file, the line and the cause."""

import pytest

from tests.support import ROOT, run

EXAMPLE = ROOT / "examples" / "custom_rule"
BAD_RULE = b"import patchkit\n\npatchkit.Rule(name='r', feature='f', module='m', function='g', patch='x')"
BROKEN = {
    "syntax": (b"x = 1\ndef f(:\n", ", line 2: SyntaxError: invalid syntax"),
    "exception": (b"def f():\n    return {}['key']\nf()", ", line 2: KeyError: 'key'"),
    "rule": (BAD_RULE, ", line 3: ValueError: rule 'r': `x` must start with"),
    "import": (b"import absent", ", line 1: ModuleNotFoundError: No module named 'absent'"),
    "source": (
        b"import patchkit\npatchkit.RL_REPLACEMENTS['s'] = 'a b'",
        ", line 2: SyntaxError: invalid syntax (<rep",
    ),
    "exit": (b"raise SystemExit", ", line 1: SystemExit"),
    "latin-1": ("x = 1\nname = 'é'".encode("latin-1"), "Save it as UTF-8"),
    "utf-16": ("x = 1".encode("utf-16"), "Save it as UTF-8"),
}


@pytest.mark.parametrize(
    ("command", "kind"),
    [*(("check", kind) for kind in BROKEN), ("diff", "import"), ("run", "rule"), ("verify", "syntax")],
)
def test_a_broken_file(command, kind, tmp_path):
    content, cause = BROKEN[kind]
    (tmp_path / "mine.py").write_bytes(content)
    (tmp_path / "train.py").write_text("print('trained')")
    script = ["train.py"] if command in ("run", "verify") else []
    result = run(["-m", "patchkit", command, "--rules", "mine.py", *script], status=2, cwd=tmp_path)
    (message,) = result.stderr.splitlines()
    assert message.startswith("Error: cannot load --rules ") and cause in message.partition("mine.py")[2]
    assert not result.stdout


@pytest.mark.extended
def test_a_file_as_windows_saves_it(tmp_path):
    (tmp_path / "mine.py").write_text((EXAMPLE / "my_rules.py").read_text(), "utf-8-sig", newline="\r\n")
    ours, plain = (
        run(["-m", "patchkit", "diff", "my_loop", "--rules", rules], EXAMPLE).stdout
        for rules in (tmp_path / "mine.py", EXAMPLE / "my_rules.py")
    )
    assert ours == plain != ""
