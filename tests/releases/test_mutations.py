"""The rules on altered copies of TRL: one release of each generation of its source."""

import ast
import functools
import re
import shutil
import subprocess
import sys

import pytest

from tests.support import RELEASES, TRAINED, extended, trl_release
from tests.trainers.contract import assert_head_ran, assert_same_training, paths_of, whole
from tests.trainers.launch import Workers
from tests.trainers.scenarios import SCENARIOS

from . import mutants

NEW, OLD = RELEASES
FIRST, SECOND, _, FOURTH, _ = TRAINED
HEAD = [rule for rule in mutants.RULES if rule.feature == "head"]
FUSED = {"grpo", "rloo", "dpo", "sft", "kto"}
sources = functools.cache(mutants.sources)


def short(module):
    return module.rpartition(".")[2].removesuffix("_trainer")


def statuses(result):
    return {verdict.status for verdict in result.verdicts} - {"not-needed"}


def assert_no_unbound_name(results, folder):
    for module, result in results.items():
        if result.built:
            (folder / f"{module}.py").write_bytes(result.built.content)
    ruff = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select=F821,F823",
        "--exit-zero",
        folder,
    ]
    report = subprocess.run([*ruff, "--output-format=concise"], capture_output=True, text=True, check=True).stdout
    assert not re.findall(r".*F82\d.*", report)


@pytest.mark.parametrize("release", [*map(extended, (FIRST, *TRAINED[1:-1])), NEW])
def test_comments_formatting_renamed_locals_and_unrelated_statements_do_not_matter(release, tmp_path):
    texts = {module: mutants.disguised(module, text) for module, text in sources(release).items()}
    assert all("_renamed" in text and "# logits =" in text for text in texts.values())
    results = mutants.decide(texts)
    assert [v for result in results.values() for v in result.verdicts if v.status == "declined"] == []
    assert all(result.built for result in results.values())
    assert_no_unbound_name(results, tmp_path)


def logits_in(assignment):
    """Expressions for the logits that it assigns."""
    value = ast.unparse(assignment.value)
    names = [name.id for name in ast.walk(assignment.targets[0]) if isinstance(name, ast.Name)]
    if re.match(r"([\w.]*model|super\(\).compute_loss)\(.*\)$", value):
        return [f"{name}.logits" for name in names if "output" in name]
    is_derived = re.search(r"logits|forward_output", value)
    return [name for name in names if is_derived and re.match(r"(?!total|avg|mean|output_router).*logits$", name)]


def new_uses(module, text):
    """The source with one more use, for each variable that holds logits in a function that a rule targets."""
    lines = text.splitlines(keepends=True)
    for function in mutants.targets(module, ast.parse(text)):
        assignments = [node for node in ast.walk(function) if isinstance(node, ast.Assign)]
        for logits, node in {logits: last for last in assignments for logits in logits_in(last)}.items():
            use, end = f"{' ' * node.col_offset}print({logits}.std())\n", node.end_lineno
            yield f"{function.name}: {logits}", "".join([*lines[:end], use, *lines[end:]])


@pytest.mark.parametrize("release", [*map(extended, TRAINED[:-2]), FOURTH])
def test_any_new_use_of_the_logits_declines_the_whole_feature(release):
    tried, survivors = 0, []
    for module, text in sources(release).items():
        if any(rule.module == module for rule in HEAD) and short(module) != "utils":
            for place, mutant in new_uses(module, text):
                result = mutants.decide({module: mutant}, HEAD)[module]
                tried += 1
                if statuses(result) != {"declined"} or result.built:
                    survivors.append(f"{short(module)} {place}")
    assert tried > 30
    assert survivors == []


@pytest.mark.parametrize(
    ("release", "file", "old", "new", "lost"),
    [
        (OLD, "grpo", "logits.div_(self.temperature)", "logits.div_(2)", {"grpo"}),
        (FOURTH, "rloo", "temperature=self.temperature, row_mask", "temperature=1.0, row_mask", {"rloo"}),
        (FOURTH, "grpo", "def _full_logits_logps(", "def _logits_logps(", {"grpo"}),
        (OLD, "dpo", "loss = 0.0", "loss = shift_logits.square().mean()", {"dpo"}),
        (
            OLD,
            "dpo",
            "\n        per_token_logps[shift",
            "\n        self.x = per_token_logps.sum(); per_token_logps[shift",
            {"dpo"},
        ),
        (SECOND, "dpo", "shift_labels = input_ids[", "input_ids, _ = f(); shift_labels = input_ids[", {"dpo"}),
        (FIRST, "dpo", "torch.roll(input_ids, shifts=-1", "torch.roll(input_ids, shifts=-2", {"dpo"}),
        (FIRST, "sft", "(per_token_entropy * attention_mask)", "(per_token_entropy.exp())", {"sft"}),
        (OLD, "sft", "loss + chunk_loss", "loss + chunk_loss; loss *= 2", {"sft"}),
        (OLD, "sft", "def _chunk(", "def _piece(", {"sft"}),
        (NEW, "dpo", "fused_lm_head=True).log_probs", "fused_lm_head=True).loss", {"dpo"}),
        (NEW, "utils", "label_mask=mask,", "label_mask=mask, z_loss=loss,", {*FUSED, "utils"}),
        (NEW, "utils", "def add_fused_lm_head(", "def add_head(", {*FUSED, "utils"}),
        (FIRST, "kto", "policy_chosen_logits.nansum()", "policy_chosen_logits.std()", {"kto"}),
        (OLD, "kto", "losses.nanmean()", "losses.nanmean() + shift_logits.var()", {"kto"}),
        (NEW, "orpo", "CrossEntropyLoss()", "CrossEntropyLoss(label_smoothing=0.1)", {"orpo"}),
        (NEW, "orpo", "def get_batch_logps(", "def batch_logps(", {"orpo"}),
        (NEW, "cpo", "policy_chosen_logits.detach().mean()", "policy_chosen_logits.std()", {"cpo"}),
        (NEW, "online_dpo", "(cr_logprobs * ~cr_padding_mask)", "cr_logprobs", {"online_dpo"}),
        (OLD, "gkd", "teacher_outputs.logits[:, :-1, :]", "teacher_outputs.logits[:, 1:, :]", {"gkd"}),
    ],
)
def test_a_change_of_meaning_declines_the_trainers_that_it_affects(release, file, old, new, lost, tmp_path):
    among = {*lost, "rloo", "utils"}  # with a bystander and its helper
    texts = {module: text for module, text in sources(release).items() if short(module) in among}
    (module,) = (module for module in texts if short(module) == file)
    assert old in texts[module]
    results = mutants.decide(texts | {module: texts[module].replace(old, new)}, HEAD)
    expected = {name: {"declined" if name in lost else "applied"} for name in among}
    expected["utils"].add("applied")  # its log-softmax is a unit of its own
    assert {short(module): statuses(result) for module, result in results.items()} == expected
    assert_no_unbound_name(results, tmp_path)


# What a later TRL might add. The first term reads padding, couples the rows, and reaches those with no advantage.
ADDITIONS = {
    "grpo": ("\n        return loss\n", "\n        return loss + per_token_logps.mean().square()\n"),
    "rloo": ("loss = per_sequence_loss.mean()", "loss = per_sequence_loss.mean() + 0.01 * logps.square().mean()"),
    "dpo": ("loss = 0.0", "loss = 0.01 * per_token_logps.square().mean()"),
    "cpo": ("        len_chosen = batch", "        batch = batch | {'unused': None}\n        len_chosen = batch"),
    "kto": (
        "model_kwargs = {k: v for k, v in batch.items()",
        "model_kwargs = {k: v for k, v in (batch | {'use_cache': False}).items()",
    ),
    "orpo": (
        "        chosen_logps = all_logps[",
        "        all_logps = all_logps + all_logits.mean()\n        chosen_logps = all_logps[",
    ),
}


@pytest.mark.parametrize("release", [NEW, extended(OLD)])
def test_new_terms_and_changed_scoring_calls_train_as_stock(release, tmp_path_factory):
    copy = shutil.copytree(trl_release(release), tmp_path_factory.mktemp("trl"), dirs_exist_ok=True)
    for module, text in sources(release).items():
        if short(module) in ADDITIONS:
            old, new = ADDITIONS[short(module)]
            assert old in text, module
            text = text.replace(old, new)
        (copy / f"{module.replace('.', '/')}.py").write_text(mutants.disguised(module, text))
    names = ["grpo-plain", "rloo-plain", "dpo", "sft", "kto", "cpo", "orpo", "gkd"]
    with (
        Workers(tmp_path_factory.mktemp("stock"), release, "stock", names, altered=[copy]) as stock,
        Workers(tmp_path_factory.mktemp("patched"), release, "patched", names, altered=[copy]) as patched,
    ):
        runs = {name: (patched.result(name), stock.result(name)) for name in names}
    for name, (ours, theirs) in runs.items():
        assert_same_training(ours, theirs, SCENARIOS[name].over_padding)
        assert all(whole(step).any() for step in theirs["gradients"])
        if name == "orpo":
            assert not paths_of(ours, "head")
        else:
            assert_head_ran(ours, SCENARIOS[name], "torch")

    def refusals(name):
        return {path[:2] for path in runs[name][0]["paths"] if path[2] == "declined" and path[3] == "loss-trial"}

    assert refusals("grpo-plain") == {("skip-zero", "training"), ("shared-prompt", "regrouping")}
    assert ("skip-zero", "training") in refusals("rloo-plain")
