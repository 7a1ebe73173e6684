"""`explain`'s counts of bytes, against the tensors of real tiny models."""

import contextlib
import dataclasses

import peft
import pytest
import torch
import transformers
import trl

import patchkit
from patchkit.cli.explanation.job import Job
from patchkit.cli.explanation.memory import GIB, Card, estimate
from patchkit.cli.explanation.memory_model import policy_of
from patchkit.cli.explanation.memory_passes import Passes, Savings
from patchkit.cli.explanation.memory_rows import Lengths, Rows, rows_of
from patchkit.cli.explanation.memory_state import optimizer_bytes, state_of
from patchkit.kernels.decode.cache import PAGE, Cache
from patchkit.patcher.report import PathOutcome
from tests.sampler.support import DEVICE, torch_paths
from tests.support import ROOT, extended, installed, python, run
from tests.trainers import tiny

SAVINGS = "head", "packing", "shared-prompt", "layers", "sampling"
LARGE = transformers.Qwen3Config(
    hidden_size=2048, intermediate_size=6144, num_hidden_layers=4, num_attention_heads=16, num_key_value_heads=8
)
LORA = {"use_peft": True, "lora_target_modules": ["q_proj", "down_proj"]}


def job_of(config=LARGE, trainer="SFT", model=None, rest=None, **fields):
    args = getattr(trl, f"{trainer}Config")(output_dir="unused", use_cpu=True, report_to="none", **fields)
    return Job(config, trainer, args, trl.ModelConfig(**{"dtype": "bfloat16"} | (model or {})), **rest or {})


def paths_without(*lost):
    stages = [(name, "sampling" if name == "sampling" else "training") for name in SAVINGS if name not in lost]
    stages += [] if "shared-prompt" in lost else [("shared-prompt", "regrouping")]
    blank = dict.fromkeys((each.name for each in dataclasses.fields(PathOutcome)), "")
    ran = blank | {"status": "ran", "backend": "fused layer"}
    return [PathOutcome(**ran | {"feature": feature, "stage": stage}) for feature, stage in stages]


def estimated(*lost, card=None, **options):
    return estimate(job_of(**options), paths_without(*lost), card)


def size(tensors):
    return sum(each.nbytes for each in tensors)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("llama", {"dtype": "float32"}),
        ("tied", {}),
        ("dropout", {"use_peft": True}),
        ("tied", LORA | {"lora_modules_to_save": ["embed_tokens", "lm_head"]}),
        ("gemma4", LORA | {"use_dora": True}),
        ("moe", LORA | {"lora_target_parameters": ["mlp.experts.down_proj"], "lora_dropout": 0}),
    ],
)
def test_weights_and_gradients_are_a_real_models(name, settings):
    job = job_of((model := tiny.model(name)).config, model=settings)
    model.to(getattr(torch, job.model_args.dtype))
    if job.model_args.use_peft:
        model = peft.get_peft_model(model, trl.get_peft_config(job.model_args))
    state = state_of(job, policy_of(job))
    assert state.weights == size(model.parameters())
    assert state.gradients == size(each for each in model.parameters() if each.requires_grad)


def test_the_dtype_is_the_one_that_trl_loads():
    config = tiny.model("llama").config
    config.dtype = torch.float16
    job = job_of(config, model={"dtype": trl.ModelConfig().dtype})
    assert policy_of(job).dtype == torch.float32
    job.args.model_init_kwargs = {"dtype": "auto"}
    assert policy_of(job).dtype == torch.float16


def test_a_reward_model_has_no_vocabulary_head():
    model = tiny.model("llama", reward=True).bfloat16()
    assert policy_of(job_of(model.config, "Reward")).nbytes == size(model.parameters())


@pytest.mark.parametrize("name", ["adamw_torch_fused", "adafactor", "sgd", "adagrad", "rmsprop"])
def test_the_optimizers_state_is_a_real_ones(name):
    model = tiny.model("moe").bfloat16()
    job = job_of(model.config, optim=name)
    kind, options = transformers.Trainer.get_optimizer_cls_and_kwargs(job.args)
    optimizer = kind(model.parameters(), **options)
    for each in model.parameters():
        each.grad = torch.ones_like(each)
    optimizer.step()
    tensors = [x for state in optimizer.state.values() for x in state.values() if torch.is_tensor(x) and x.ndim]
    assert state_of(job, policy_of(job)).optimizer == size(tensors)


def test_paged_state_is_outside_torch_and_is_named():
    found = estimated(optim="paged_adamw_32bit")
    whole = optimizer_bytes("adamw_32bit", policy_of(job_of()).tensors) / GIB
    assert found.phases["update"]["optimizer"] == 0
    assert any(line.startswith(f"{whole:.1f} GiB of paged") for line in found.assumptions)


@pytest.mark.extended
def test_quantised_weights_and_state_are_bitsandbytes():
    code = """
        import bitsandbytes as bnb, torch
        from patchkit.cli.explanation.memory_model import policy_of
        from patchkit.cli.explanation.memory_state import optimizer_bytes
        from tests.cli.test_memory import job_of, size, tiny

        config = tiny.model("blocks", hidden_size=256, intermediate_size=512).config
        for nested in False, True:
            shape = policy_of(job_of(config, model={"load_in_4bit": True, "use_bnb_nested_quant": nested}))
            assert len(quantised := [each for each in shape.tensors if each.is_quantised]) == 14
            for each in (x for x in quantised if x.shape.numel() % 2**14 == 0):
                words, state = bnb.functional.quantize_4bit(torch.randn(each.shape), compress_statistics=nested)
                assert each.nbytes == size([words, state.absmax, *([state.state2.absmax] if nested else [])])

        for each in (x for x in policy_of(job_of(config)).tensors if not x.is_embedding):
            optimizer = bnb.optim.AdamW8bit([weight := torch.nn.Parameter(torch.zeros(each.shape))])
            optimizer.init_state(optimizer.param_groups[0], weight, 0, 0)
            state = [x for name, x in optimizer.state[weight].items() if name.startswith(("state", "absmax"))]
            assert optimizer_bytes("adamw_bnb_8bit", [each]) == size(state)
    """
    python(code, installed("bitsandbytes==0.50.2"))


def even_rows(prompt, completion, count, group):
    return Rows(Lengths(prompt, prompt), Lengths(completion, completion), count, group, count, completion, False)


@pytest.mark.parametrize(
    ("name", "changes", "steps"),
    [
        ("llama", {}, 2 * PAGE),
        ("phi3", {"sliding_window": None}, 3),
        ("absolute", {"num_key_value_heads": 4}, 3),
        extended("gemma4", {}, 2),  # whose layers share a cache only if they are fused
    ],
)
def test_the_cache_is_the_samplers(name, changes, steps, monkeypatch, request):
    if name == "gemma4":
        request.addfinalizer(lambda: patchkit.patch_all(only=()))
        patchkit.patch_all()
    model, caches = tiny.model(name, **changes).eval().to(DEVICE), []
    monkeypatch.setattr("patchkit.engine.sample.prefill.Cache", lambda *x: caches.append(Cache(*x)) or caches[-1])
    ids = torch.arange(3, 13, device=DEVICE).view(2, 5).repeat_interleave(3, 0)
    with contextlib.nullcontext() if name == "gemma4" else torch_paths():  # the last token is never run
        patchkit.generate(model, ids, torch.ones_like(ids), max_new_tokens=steps + 1, min_new_tokens=steps + 1)
    real = {x.data_ptr(): x for layer in caches[0].layers for x in (layer.keys, layer.values, *layer.pages.values())}
    job = job_of(model.config, model={"dtype": "float32"}, bf16=False)
    passes = Passes(job, policy_of(job), Savings.of(job, paths_without()), even_rows(5, steps, 6, 3))
    assert passes.cache(6) == size(real.values())


def test_a_delta_rules_state_is_the_models():
    model = tiny.model("qwen3.5")
    with torch_paths():
        cache = model(torch.ones(1, 5, dtype=torch.long), use_cache=True).past_key_values
    real = [size(torch.utils._pytree.tree_leaves((x.conv_states, x.recurrent_states))) for x in cache.layers[::2]]
    layers = policy_of(job_of(model.config, model={"dtype": "float32"})).layers
    assert [(each.state, bool(each.cached)) for each in layers] == [(real[0], False), (0, True), (real[1], False)]


@pytest.mark.parametrize(
    ("wrapper", "expected"),  # bytes for each parameter, on one of four ranks
    [
        ("none", (2, 2, 4)),
        ("ddp", (2, 4, 4)),
        ("zero1", (2, 2, 3)),
        ("zero2", (2, 0.5, 3)),
        ("zero3", (0.5, 0.5, 3)),
        ("fsdp2", (1, 1, 2)),
    ],
)
def test_each_wrapper_divides_its_own_parts(wrapper, expected):
    model = tiny.model("llama")
    job = job_of(model.config, rest={"wrapper": wrapper, "processes": 4}, bf16=True)
    job.args.deepspeed = {"zero_optimization": {"reduce_bucket_size": 0}}
    state = state_of(job, policy_of(job))
    assert (state.weights, state.gradients, state.optimizer) == tuple(x * model.num_parameters() for x in expected)
    job.args.deepspeed["zero_optimization"]["offload_optimizer"] = {"device": "cpu"}
    assert (state_of(job, policy_of(job)).optimizer == 0) == wrapper.startswith("zero")


@pytest.mark.parametrize(
    ("options", "has_reference"),
    [
        ({"trainer": "DPO"}, True),
        ({"trainer": "DPO", "model": LORA}, False),
        ({"trainer": "DPO", "precompute_ref_log_probs": True}, False),
        ({"trainer": "GRPO"}, False),
        ({"trainer": "GRPO", "beta": 0.1}, True),
    ],
)
def test_a_reference_model_is_counted_where_trl_loads_one(options, has_reference):
    found = estimated(**options)
    assert found.parts.get("reference model") == (found.parts["weights"] if has_reference else None)
    assert sum(found.parts.values()) == pytest.approx(found.peak_gib, abs=0.03)


def test_sampling_and_the_update_do_not_peak_together():
    found = estimated(trainer="GRPO", model=LORA, gradient_accumulation_steps=64)
    assert found.parts == found.phases["sampling"] and not found.parts["gradients"] and "activations" not in found.parts
    served = estimated(trainer="GRPO", model=LORA, gradient_accumulation_steps=64, use_vllm=True, vllm_mode="server")
    assert served.phases == {"update": found.phases["update"]}


@pytest.mark.parametrize("lost", ["packing", "shared-prompt", "layers", "sampling"])
def test_a_declined_saving_costs_memory(lost):
    phase, part = ("sampling", "sampler's cache") if lost == "sampling" else ("update", "activations")
    kept, declined = (estimated(*x, trainer="GRPO", model=LORA, gradient_checkpointing=False) for x in ((), (lost,)))
    assert declined.phases[phase][part] > 1.1 * kept.phases[phase][part]


def test_a_loss_on_logits_holds_them_all():
    found = estimated("head", model=LORA, label_smoothing_factor=0.1, max_length=1024)
    assert found.parts["head"] > 8 * 1024 * LARGE.vocab_size * 4 / GIB > 4 * estimated(model=LORA).parts["head"]


@pytest.mark.parametrize(
    ("options", "usual", "limit"),
    [
        ({"max_length": 4096}, 1408, 4096),
        ({"max_length": 512}, 512, 512),
        ({"max_length": 2}, 2, 2),
        ({"max_length": None}, 1408, 1408),
        ({"max_length": 32768}, 8 * 1408, 32768),
        ({"max_length": 4096, "packing": True}, 4096, 4096),
        ({"max_length": 4096, "rest": {"prompt_length": 100, "completion_length": 50}}, 150, 150),
        ({"max_length": 4096, "rest": {"prompt_length": 3000, "completion_length": 3000}}, 4096, 4096),
        ({"trainer": "GRPO", "max_completion_length": 2000, "rest": {"prompt_length": 100}}, 2100, 2100),
        ({"trainer": "GRPO", "max_completion_length": 200, "rest": {"completion_length": 999}}, 584, 584),
    ],
)
def test_the_longest_row_follows_the_limits_and_the_given_lengths(options, usual, limit):
    typical, longest = (rows_of(job_of(**options), at_limit) for at_limit in (False, True))
    assert (typical.width, longest.width) == (usual, limit)
    assert typical.tokens(8, 8) <= longest.tokens(8, 8) == 8 * limit


def test_shuffled_rows_share_fewer_prompts():
    rows = dataclasses.replace(even_rows(5, 5, 2, 2), sampled=4)
    assert rows.distinct(is_regrouped=True) == 1
    assert rows.distinct(is_regrouped=False) == pytest.approx(5 / 3)  # a row's neighbour is its sibling once in three


def test_the_verdict_allows_for_more_than_is_allocated():
    found = estimated(model=LORA, max_length=4096)
    assert found.fits is None and found.peak_gib + 1 < found.needed_gib
    sizes = found.peak_gib + 1, found.needed_gib + 0.01, 2 * found.limit_gib
    verdicts = [estimated(model=LORA, max_length=4096, card=Card("any", each)).fits for each in sizes]
    assert verdicts == ["no", "unless rows are long", "yes"]


def test_only_the_sampler_fits_by_taking_waves():
    options = {"trainer": "GRPO", "model": LORA, "gradient_accumulation_steps": 256}
    found = estimated(card=Card("small", 10), **options)
    assert estimated(**options).peak_gib > 10 > found.peak_gib
    assert found.fits == "yes" and any("waves" in line for line in found.assumptions)
    assert estimated("sampling", card=Card("small", 10), **options).fits == "no"


@pytest.mark.extended
def test_the_command_is_within_15_percent_of_the_recorded_peaks():
    assert "%" in run([ROOT / "tools" / "bench_estimates.py"]).stdout  # it fails if one is further
