"""The built-in rules: on their own cases, and on altered copies of real TRL releases."""

import ast
import re

import pytest

from patchkit import RL_REPLACEMENTS
from patchkit.patcher.registry import resolve
from patchkit.patcher.rewrite import rewrite
from patchkit.patcher.sources import SourceFile, SourceTree
from tests.support import RELEASES, trl_release

NEW, OLD = RELEASES
FUSED = {f"{name}_trainer" for name in ("grpo", "rloo", "dpo", "sft", "kto")}
OTHERS = {f"{name}_trainer" for name in ("orpo", "cpo", "online_dpo", "gkd", "distillation", "reward")}
MODULES = {*FUSED, *OTHERS, "utils"}


@pytest.mark.parametrize("rule", RL_REPLACEMENTS.rules, ids=lambda rule: rule.name)
def test_cases(rule):
    assert rule.matches
    assert rule.near_misses
    RL_REPLACEMENTS.check_cases(rule.name)


def rewritten(release, alter, among=MODULES):
    """The modules that are rewritten in full once `alter(file name, text)` has had each file."""
    tree, files = SourceTree(trl_release(release)), {}
    rules = [rule for rule in RL_REPLACEMENTS.rules if rule.module.split(".")[-1] in among]
    for rule in rules:
        file, name = tree.read(rule.module), rule.module.split(".")[-1]
        files[rule.module] = file and SourceFile(file.path, alter(name, file.content.decode()).encode())
    results = rewrite([resolve(RL_REPLACEMENTS, rule) for rule in rules], files)
    declined = {module for module, result in results.items() if any(v.status == "declined" for v in result.verdicts)}
    return {module.split(".")[-1] for module, result in results.items() if result.built and module not in declined}


@pytest.mark.parametrize("release", RELEASES)
def test_comments_formatting_and_renamed_locals_do_not_matter(release):
    def disguise(_, text):
        names = "shift_logits|model_inputs|model_kwargs|shift_labels|all_logits|student_outputs|per_token_logps"
        renamed = re.sub(rf"(?<![.\w])({names})\b", r"\1_2", text)
        return ast.unparse(ast.parse(renamed))

    assert rewritten(release, disguise) == MODULES


@pytest.mark.parametrize(
    ("release", "file", "old", "new", "lost"),
    [
        (OLD, "grpo_trainer", "logits.div_(self.temperature)", "logits.div_(2)", {"grpo_trainer"}),
        (OLD, "dpo_trainer", "loss = 0.0", "loss = shift_logits.square().mean()", {"dpo_trainer"}),
        (OLD, "sft_trainer", "loss + chunk_loss", "loss + chunk_loss; loss *= 2", {"sft_trainer"}),
        (NEW, "dpo_trainer", "fused_lm_head=True).log_probs", "fused_lm_head=True).loss", {"dpo_trainer"}),
        (NEW, "utils", "label_mask=mask,", "label_mask=mask, z_loss=loss,", {*FUSED, "utils"}),
        (OLD, "kto_trainer", "losses.nanmean()", "losses.nanmean() + shift_logits.var()", {"kto_trainer"}),
        (NEW, "orpo_trainer", "CrossEntropyLoss()", "CrossEntropyLoss(label_smoothing=0.1)", {"orpo_trainer"}),
        (NEW, "cpo_trainer", "policy_chosen_logits.detach().mean()", "policy_chosen_logits.std()", {"cpo_trainer"}),
        (NEW, "online_dpo_trainer", "(cr_logprobs * ~cr_padding_mask)", "cr_logprobs", {"online_dpo_trainer"}),
        (OLD, "gkd_trainer", "teacher_outputs.logits[:, :-1, :]", "teacher_outputs.logits[:, 1:, :]", {"gkd_trainer"}),
    ],
)
def test_a_change_of_meaning_declines_the_trainers_that_it_affects(release, file, old, new, lost):
    among = {*lost, *FUSED, "utils"}  # with bystanders and their helper

    def alter(name, text):
        assert old in text or name != file
        return text.replace(old, new) if name == file else text

    assert rewritten(release, alter, among) == among - lost
