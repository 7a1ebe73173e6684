"""What the planner does not know, it leaves alone, and it says why."""

import functools
import types
from pathlib import Path

import pytest
import torch
import transformers
import trl

import patchkit
from patchkit.engine.request import Request, next_tokens
from patchkit.replacements.groups import losses, regroup
from patchkit.replacements.scoring.calls import score
from tools import tiny_models

from . import tiny
from .test_planner import DEVICE, TRAINER, assert_like_padded, outcomes, planned, random_batch

pytestmark = pytest.mark.usefixtures("planner")


class Running(torch.nn.Module):
    """Too faint for a comparison of outputs to notice."""

    def forward(self, states):
        return states + 1e-7 * states.cumsum(1)


def with_unknown_layer():
    model = tiny.model("llama")
    model.model.layers[1].mlp = Running()
    return model


def with_unknown_backend():
    transformers.AttentionInterface.register("mine", transformers.AttentionInterface()["sdpa"])
    transformers.AttentionMaskInterface.register("mine", transformers.AttentionMaskInterface()["sdpa"])
    return tiny.model("llama", "mine")


def with_sinks_that_are_dropped():
    model = tiny_models.build("gpt_oss")
    model.config._attn_implementation = "sdpa"
    return model


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (with_unknown_layer, "foreign-layers].*Running.forward .* on model.layers.1.mlp"),
        (with_unknown_backend, "attention-backend].*'mine'"),
        (functools.partial(tiny_models.build, "minimax"), "layer-types].*linear_attention"),
        (functools.partial(tiny_models.build, "llama4_text"), "layer-types].*chunked_attention"),
        (with_sinks_that_are_dropped, "attention-options].*sinks, which sdpa"),
        (functools.partial(tiny_models.build, "bloom"), "probe-failed]"),
        (functools.partial(tiny_models.build, "marian"), "mixes-tokens]"),
        (functools.partial(tiny_models.build, "bert"), "attention-mask].*bidirectional"),
    ],
)
def test_a_model_that_cannot_be_packed_keeps_the_head(build, reason, journal):
    model = build().to(DEVICE).eval()
    inputs, targets, _idle = random_batch(5)
    with pytest.warns(patchkit.PatchkitWarning, match=reason), torch.no_grad():
        scores = score(TRAINER, model, Request(inputs, targets)).tokens.logprobs
    logits = model(**inputs, use_cache=False).logits.mT
    torch.testing.assert_close(scores, -torch.nn.functional.cross_entropy(logits, targets, reduction="none"))
    assert outcomes(journal, "head") == {("ran", "")}


@pytest.mark.parametrize(
    "name",
    ["deepseek_v3", "gemma3", "gpt_neox", "hrm_text", "mixtral", "modernbert-decoder", "olmo3", "opt", "smollm3"],
)
def test_a_model_that_no_code_names_is_packed(name, journal):
    assert_like_padded(tiny_models.build(name).to(DEVICE).eval(), *random_batch(5))
    assert outcomes(journal, "packing") == {("ran", "")}


def as_its_own(module, source, file=None):
    """What the source defines, as if another release of that module had it."""
    exec(compile(source, file or module.__file__, "exec"), vars(module), made := {})
    return made.popitem()[1]


def test_a_softcap_is_dropped_where_stocks_back_end_drops_it(monkeypatch, journal):
    source = "def sdpa_without_cap(*args, softcap, **rest): return sdpa_attention_forward(*args, **rest)"
    sdpa = as_its_own(transformers.integrations.sdpa_attention, source)
    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", sdpa)
    model = tiny.model("softcapped", "eager").to(DEVICE)
    for backend in "eager", "sdpa":
        model.config._attn_implementation = backend
        assert_like_padded(model, *random_batch(5))
    assert outcomes(journal, "packing") == {("ran", "")}


def test_a_batch_with_other_inputs_stays_padded():
    ids = torch.arange(3, 11, device=DEVICE).view(2, 4)
    with pytest.warns(patchkit.PatchkitWarning, match="other-inputs].*token_type_ids"):
        inputs = {"input_ids": ids, "token_type_ids": ids % 2}
        assert_like_padded(tiny.model("absolute").to(DEVICE), inputs, next_tokens(ids), torch.tensor([True, False]))


@pytest.fixture
def trainer(tmp_path, monkeypatch):
    monkeypatch.setattr(regroup, "keeps_means", lambda _: True)  # the loss is not rewritten in this process
    sizes = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 4, "num_generations": 2}
    args = trl.GRPOConfig(str(tmp_path), bf16=False, use_cpu=True, report_to="none", beta=0.0, **sizes)
    data = tiny.dataset("GRPO", 8)
    return trl.GRPOTrainer(tiny.model("llama"), tiny.reward, args, data, processing_class=tiny.tokenizer())


def generation_batch():
    prompts = torch.tensor([7, 8, 9, 6, 8, 6, 7, 9])[:, None]
    advantages = torch.tensor([1.0, 0, 0, 2, 0, -2, -1, 3])
    columns = {"prompt_ids": prompts, "prompt_mask": prompts > 0, "advantages": advantages, "notes": list("abcdefgh")}
    return columns | {"num_items_in_batch": torch.tensor(5), "tool_mask": None}


def order(trainer):
    return "".join(regroup.regroup_rows(trainer, generation_batch())["notes"])


def test_rows_are_regrouped_by_prompt_with_idle_groups_last(trainer):
    state = torch.get_rng_state()
    assert order(trainer) == "agchdfbe"
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(("taken", "expected"), [(1, "abcdefgh"), (2, "adbcfghe"), (3, "abcdefgh")])
def test_rows_stay_in_their_optimizer_step_when_generation_starts_within_one(trainer, taken, expected):
    for _ in range(taken):
        regroup.count_micro_batch(trainer, {})
    assert order(trainer) == expected
    trainer.state.global_step += 1
    assert order(trainer) == "agchdfbe"


def as_a_later_trl(trainer, monkeypatch, statement):
    home = trl.trainer.grpo_trainer
    monkeypatch.setattr(home, "as_now", trl.GRPOTrainer._compute_loss, raising=False)
    body = f" def _compute_loss(self, model, inputs):\n  {statement}\n  return as_now(self, model, inputs)"
    source = f"class GRPOTrainer:\n{body}"
    (file := Path(trainer.args.output_dir, "trl", "trainer", "grpo_trainer.py")).parent.mkdir(parents=True)
    file.write_text(source)
    later = as_its_own(home, source, file)
    monkeypatch.setattr(trl.GRPOTrainer, "_compute_loss", later._compute_loss)


@pytest.mark.parametrize("statement", ["self.z_coef", "self.args.z_coef", "inputs.get('z_coef')"])
def test_an_option_that_a_later_trl_adds_counts_once_it_is_set(trainer, monkeypatch, statement):
    as_a_later_trl(trainer, monkeypatch, statement)
    batch = generation_batch() | {"z_coef": None}
    trainer.z_coef = trainer.args.z_coef = 0.0
    assert losses.reaches_zero_rows(trainer, batch) is losses.depends_on_grouping(trainer, batch) is None
    trainer.z_coef = trainer.args.z_coef = batch["z_coef"] = 0.1
    for decline in losses.reaches_zero_rows(trainer, batch), losses.depends_on_grouping(trainer, batch):
        assert decline.code == "unknown-loss" and "z_coef" in decline.text


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("loss_type", "novel", "unknown-loss].*'novel'"),
        ("_compute_loss", lambda *_: 0, "overridden].* _compute_loss"),
        ("compute_loss", functools.wraps(trl.GRPOTrainer.compute_loss)(lambda *_: 0), "overridden].* compute_loss"),
        ("get_off_policy_mask", print, "overridden].* get_off_policy_mask"),
    ],
)
def test_an_unknown_loss_is_neither_regrouped_nor_skipped(trainer, name, value, reason):
    setattr(trainer, name, value)
    assert reason.startswith(losses.reaches_zero_rows(trainer, generation_batch()).code)
    with pytest.warns(patchkit.PatchkitWarning, match=reason):
        assert order(trainer) == "abcdefgh"


def test_a_helper_of_the_loss_that_is_replaced_is_never_tried(trainer, monkeypatch):
    calls = []
    monkeypatch.setattr(trl.trainer.grpo_trainer, "nanmin", lambda x: calls.append(x) or x.min())
    with pytest.warns(patchkit.PatchkitWarning, match="unknown-loss].* as trl.trainer.grpo_trainer.nanmin"):
        assert order(trainer) == "abcdefgh"
    assert not calls


class Counter(transformers.TrainerCallback):
    substeps = 0

    def on_substep_end(self, args, state, control, **_):
        self.substeps = self.more(state.global_step * args.gradient_accumulation_steps)

    def more(self, count):
        return count + 1


class Clipper(Counter):
    def more(self, count):
        self.helper.clip()


def test_only_a_callback_that_can_get_at_the_model_keeps_the_rows_in_place(trainer):
    trainer.add_callback(Counter)
    assert order(trainer) == "agchdfbe"
    clipper, weights = Clipper(), list(trainer.model.parameters())
    clipper.helper = types.SimpleNamespace(clip=lambda: torch.nn.utils.clip_grad_norm_(weights, 1))
    trainer.add_callback(clipper)
    with pytest.warns(patchkit.PatchkitWarning, match="foreign-gradients].* Counter.on_substep_end"):
        assert order(trainer) == "abcdefgh"


def test_under_dropout_only_a_sum_over_rows_shares_its_prompt(trainer, journal):
    model, ids = tiny.model("dropout").to(DEVICE).train(), torch.arange(3, 9, device=DEVICE).repeat(2, 1)
    trainer.model_wrapped = model
    for quantile, shared in (1.0, True), (0.5, False):
        trainer.top_entropy_quantile = quantile
        scores = score(trainer, model, Request({"input_ids": ids}, next_tokens(ids))).tokens.logprobs
        assert torch.allclose(*scores, atol=1e-5) == shared


def steer_the_last_columns(layer):
    steering = torch.tensor([0.0] * 99 + [1.0] * 3, device=DEVICE)[:, None]
    layer.register_forward_hook(lambda _module, _args, out: out + steering[-out.shape[1] :])


def checkpoint_attention(layer):
    layer.self_attn.forward = lambda *args, **kwargs: type(layer.self_attn).forward(layer.self_attn, *args, **kwargs)


@pytest.mark.parametrize(
    ("attach", "reason"),
    [(steer_the_last_columns, "the forward hook .* on model.layers.0"), (checkpoint_attention, "as its forward")],
)
def test_what_is_attached_after_the_first_batch_is_noticed(attach, reason):
    model = tiny.model("llama").to(DEVICE)
    assert_like_padded(model, *random_batch(5))
    attach(model.model.layers[0])
    with pytest.warns(patchkit.PatchkitWarning, match=reason):
        assert_like_padded(model, *random_batch(5))


def test_an_overridden_loss_may_read_a_hooks_rows_so_they_stay_padded(trainer):
    model, seen, (inputs, targets, _) = trainer.model.to(DEVICE), [], random_batch(5)
    model.model.layers[0].register_forward_hook(patchkit.tokenwise(lambda _module, _args, out: seen.append(out)))
    trainer.compute_loss = lambda *_: 0
    with (
        pytest.warns(patchkit.PatchkitWarning, match="foreign-layers].* may read from the forward hook"),
        torch.no_grad(),
    ):
        score(trainer, model, Request(inputs, targets))
    assert seen[-1].shape[:2] == targets.shape


@patchkit.tokenwise
class Counting(torch.nn.SiLU):
    """As a quantiser's observer keeps statistics."""

    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.calls += 1
        return super().forward(x)


def test_the_probes_leave_a_models_statistics_alone(journal):
    model = tiny.model("llama")
    counter = model.model.layers[0].mlp.act_fn = Counting()
    score(TRAINER, model.to(DEVICE).train(), Request(*random_batch(5)[:2]))
    assert counter.calls == 1 and outcomes(journal, "packing") == {("ran", "")}


def test_spectral_normalisation_takes_one_step_in_a_call(journal):
    models = [tiny.model("llama").to(DEVICE).train() for _ in range(2)]
    for model in models:
        torch.manual_seed(0)
        torch.nn.utils.parametrizations.spectral_norm(model.model.layers[0].mlp.up_proj)
    inputs, targets, idle = random_batch(5)
    planned(models[0], inputs, targets, torch.arange(len(idle)) == 0)
    models[1](**inputs)
    torch.testing.assert_close(*(model.state_dict() for model in models))
    assert outcomes(journal, "packing") == {("not-needed", "spectral-norm")}


def test_layers_that_pick_outliers_from_the_batch_keep_it_whole(journal):
    model = tiny.model("llama").to(DEVICE).eval()
    model.model.layers[0].mlp.up_proj.state = types.SimpleNamespace(threshold=6.0)  # as a Linear8bitLt has
    assert_like_padded(model, *random_batch(5))
    assert outcomes(journal, "packing") == outcomes(journal, "skip-zero") == {("not-needed", "outliers")}


def test_a_router_that_samples_keeps_its_rows_in_place(journal):
    score(TRAINER, tiny.model("sampling-router").to(DEVICE).train(), Request(*random_batch(5)[:2]))
    assert outcomes(journal, "packing") == {("not-needed", "token-noise")}
