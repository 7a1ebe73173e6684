import json
import os
import pty
import shutil
import subprocess
import sys
from collections import defaultdict

import pytest
from click.testing import CliRunner

from patchkit.cli import main
from tests.support import RELEASES, environment, python, run, trl_release

NEW, OLD = RELEASES
APPLIED = {
    NEW: {"grpo-fused", "rloo-fused", "dpo-fused", "dpo-reference-fused", "sft-fused", "fused-head-interface"}
    | {"grpo-table", "rloo-table", "kto-fused", "kto-kl-fused", "kto-reference-fused", "gkd-logits"}
    | {"distillation-states", "distillation-masking", "log-softmax-kernel"},
    OLD: {"grpo-logits", "rloo-logits", "dpo-logits", "dpo-reference-logits", "sft-chunked"}
    | {"sft-chunked-term", "sft-chunked-mean", "sft-chunked-forward", "log-softmax"}
    | {"kto-logits", "kto-kl-logits", "kto-reference-logits", "gkd-logits-beside-liger"}
    | {"distillation-logits", "distillation-teacher"},
}
ON_BOTH = {f"{trainer}-{rule}" for trainer in ("grpo", "rloo") for rule in ("regroup", "zero-rows", "chores")}
ON_BOTH |= {f"{trainer}-{rule}" for trainer in ("orpo", "cpo") for rule in ("logits", "logprobs", "metrics")}
ON_BOTH |= {"online-dpo-logits", "online-dpo-masking", "gkd-contexts", "reward-packing"}
ON_BOTH |= {"sft-dataset-map", "sft-dataset-filter"}


def patchkit(*arguments, status=0):
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def copy_of(release, folder):
    shutil.copytree(trl_release(release) / "trl", folder / "trl")
    return folder


@pytest.mark.parametrize("release", RELEASES)
def test_check(release):
    outcomes = json.loads(patchkit("check", "trl", "--json", "--path", trl_release(release)).stdout)
    assert {tuple(outcome) for outcome in outcomes} == {
        ("rule", "feature", "package", "version", "module", "status", "reason")
    }
    assert {outcome["version"] for outcome in outcomes} == {release}
    assert {outcome["rule"] for outcome in outcomes if outcome["status"] == "applied"} == APPLIED[release] | ON_BOTH
    assert all(o["status"] == "not-needed" and o["reason"] for o in outcomes if o["status"] != "applied")


def test_the_layer_rules_reach_most_of_transformers():
    applied = defaultdict(set)
    for outcome in json.loads(patchkit("check", "transformers", "--json").stdout):
        if outcome["status"] == "applied":
            applied[outcome["module"]].add(outcome["rule"])
    assert applied.pop("transformers.trainer") == {
        "trainer-loss",
        "trainer-evaluation",
        "trainer-mode",
        "trainer-filter",
    }
    assert len(applied) >= 100
    assert sum(rules >= {"rms-norm", "rope", "gated-mlp"} for rules in applied.values()) >= 75


def test_a_declined_rule_fails_check_and_is_named_by_diff(tmp_path):
    path = copy_of(OLD, tmp_path) / "trl" / "trainer" / "rloo_trainer.py"
    path.write_text(path.read_text().replace("logits.div_(self.temperature)", "logits.mul_(self.temperature)"))
    assert "declined" in patchkit("check", "--path", tmp_path, status=1).stdout
    result = patchkit("diff", "--stat", "--feature", "head", "--path", tmp_path)
    assert "rloo" not in result.stdout
    assert "rloo_trainer.py: expected `$logits.div_(self.temperature)` once, but the closest is line" in result.stderr


@pytest.mark.parametrize("release", RELEASES)
def test_the_diff_applies_with_patch_and_gives_the_code_that_runs(release, tmp_path):
    diff = run(["-m", "patchkit", "diff", "trl"], trl_release(release)).stdout
    subprocess.run(
        ["patch", "-p1", "--fuzz=0"], input=diff, text=True, cwd=copy_of(release, tmp_path / "copy"), check=True
    )
    python(
        "import patchkit; patchkit.patch_all(strict=True)", trl_release(release), PATCHKIT_CACHE_DIR=tmp_path / "cache"
    )
    entries = [path.parent for path in (tmp_path / "cache").glob("*/trl")]
    cached = {path.relative_to(entry): path.read_bytes() for entry in entries for path in entry.rglob("*.py")}
    assert len(cached) == diff.count("+++ b/") == 12
    assert all(content == (tmp_path / "copy" / path).read_bytes() for path, content in cached.items())


def test_diff_and_check_import_neither_torch_nor_trl():
    python("""
        import sys
        from patchkit.cli import main
        for command in "diff", "check":
            main([command, "trl"], standalone_mode=False)
        assert not {"torch", "triton", "trl", "transformers"} & set(sys.modules)
    """)


def test_diff_of_one_module_one_feature_or_as_counts():
    path = ["--path", trl_release(NEW)]
    counts = patchkit("diff", "trl.trainer.grpo_trainer", "--stat", "--feature", "head", *path).stdout
    assert counts == "trl/trainer/grpo_trainer.py | +2 -1\n"
    assert patchkit("diff", "--feature", "head", *path).stdout.count("+++ b/trl/trainer/") == 7
    assert patchkit("diff", "--feature", "dataset", *path).stdout.count("+++ b/") == 1
    layers = patchkit("diff", "transformers.models.qwen3").stdout
    assert layers.count("+++ b/") == 1 and all(name in layers for name in ("fused_rms_norm", "fused_rope", "gated("))


def test_diff_is_coloured_on_a_terminal():
    reader, terminal = pty.openpty()
    command = [sys.executable, "-m", "patchkit", "diff", "trl.trainer.grpo_trainer"]
    subprocess.run(command, stdout=terminal, env=environment(trl_release(NEW)), check=True)
    assert b"\x1b[32m+from patchkit import RL_REPLACEMENTS" in os.read(reader, 4096)
    os.close(reader)
    os.close(terminal)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["diff", "numpy"], "No rule changes numpy. There are rules for: transformers."),
        (["diff", "--feature", "haed"], "--feature names an unknown feature: 'haed'"),
        (["check", "--path", "."], "holds no transformers folder"),
        (["check", "--path", "nowhere"], "does not exist"),
    ],
)
def test_bad_arguments(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert message in patchkit(*arguments, status=2).stderr


def test_cache_shows_and_clears_only_its_own_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("PATCHKIT_CACHE_DIR", str(tmp_path))
    (tmp_path / "notes").mkdir()
    python("import patchkit; patchkit.patch_all(strict=True)")
    shown = patchkit("cache").stdout
    assert shown.startswith(f"{tmp_path}: 9 entries")
    assert "trl/trainer/grpo_trainer.py" in shown
    assert "removed 9 entries" in patchkit("cache", "--clear").stdout
    assert [path.name for path in tmp_path.iterdir()] == ["notes"]
