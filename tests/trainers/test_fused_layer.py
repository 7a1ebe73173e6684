"""The rewritten layers on live models, against the same models' stock code. test_parity compares whole runs."""

import contextlib
import copy
import functools
import pickle

import numpy as np
import peft
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from trl.models.utils import disable_gradient_checkpointing

import patchkit
from patchkit.engine.layers.fusion import SKIPPED
from patchkit.engine.layers.weights.dense import Dense
from patchkit.engine.request import IGNORED
from patchkit.engine.swaps import Swap
from patchkit.kernels.attention import tiled
from patchkit.replacements import operations
from tests.support import extended
from tools import tiny_models

from . import tiny
from .test_allow_lists import Counting
from .test_planner import DEVICE, outcomes, padded, planned, random_batch

pytestmark = pytest.mark.usefixtures("planner")
KERNELS = {"rms_norm", "rope", "glu"}
FAMILIES = ["llama", "windowed", "qwen2", "tied", "gemma3", "phi3", "smollm3", "olmo2"]
LINEARS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
DORA = {"use_dora": True}


@pytest.fixture(autouse=True, scope="module")
def patched():
    patchkit.patch_all()
    yield
    patchkit.patch_all(only=())


@contextlib.contextmanager
def stock_code():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operations, "backend_for", lambda _: "torch")
        yield


def build(name, attention=None, checkpointing=True, lora=None, **changes):
    model = (tiny.model(name, attention, **changes) if name in tiny.MODELS else tiny_models.build(name)).to(DEVICE)
    for label, parameter in model.named_parameters():  # norms start at 1 or 0, and biases at 0
        if parameter.ndim == 1:
            parameter.data += torch.randn_like(parameter) * (0.2 if "norm" in label else 0.05)
    if checkpointing:
        model.gradient_checkpointing_enable()
    if lora is not None:
        options = {"r": 4, "lora_alpha": 3, "target_modules": LINEARS, "init_lora_weights": False}
        model = peft.get_peft_model(model, peft.LoraConfig(**options | lora))
    for label, parameter in model.named_parameters():  # DoRA's gains start at 1
        if "lora_magnitude" in label:
            parameter.data *= 0.5 + torch.rand_like(parameter)
    return model.train()


def gradients(model, scores, idle):
    weights = torch.randn(scores.shape, generator=torch.Generator().manual_seed(0)) * ~idle[:, None]
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    return torch.autograd.grad(scores, trained, weights.to(DEVICE), materialize_grads=True, retain_graph=True)


def assert_like_stock(model, seeds=(5, 13)):
    for seed in seeds:
        inputs, targets, idle = random_batch(seed, holes=seed == 13)
        ours = planned(model, inputs, targets, idle)
        mine = gradients(model, ours, idle)
        with stock_code():
            theirs = padded(model, inputs, targets)
            expected = gradients(model, theirs, idle)
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        floor = 1e-6 * torch.nn.utils.get_total_norm(expected)
        assert floor > 0
        assert all((a - b).norm() <= 1e-4 * b.norm() + floor for a, b in zip(mine, expected, strict=True))


def details(journal):
    """What the layers feature has done, or why not."""
    paths = [path for path in journal.paths() if path.feature == "layers"]
    return {path.code or (path.stage if path.trainer == "any" else path.backend) for path in paths}


def assert_fused(journal):
    found = {detail.removesuffix(", as a CUDA graph") for detail in details(journal)}
    assert found - KERNELS - {SKIPPED} == {"fused layer"}


@pytest.mark.parametrize(
    ("name", "checkpointing"),
    [
        *((name, True) for name in FAMILIES),
        (FAMILIES[0], False),
        *(extended(name, False) for name in FAMILIES[1:]),
    ],
)
def test_the_fused_layer(name, checkpointing, journal):
    assert_like_stock(build(name, checkpointing=checkpointing))
    assert_fused(journal)


@pytest.mark.parametrize(
    "options",
    [
        {"name": "softcapped", "attention": "eager"},
        {"name": "divided", "residual_multiplier": 0.4, "attention_multiplier": 0.2},
        {"name": "llama", "attention_bias": True, "mlp_bias": True, "hidden_act": "gelu"},
        {"name": "phi3", "partial_rotary_factor": 0.5},
        {"name": "tied", "lora": {}},
        {"name": "gemma3", "lora": {"use_rslora": True}, "checkpointing": False},
        {"name": "qwen2", "lora": {"target_modules": ["q_proj", "v_proj", "up_proj"], "bias": "all"}},
        {"name": "llama", "lora": {"rank_pattern": {"k_proj": 2}, "alpha_pattern": {"k_proj": 1.5, "up_proj": 9}}},
        {"name": "phi3", "lora": {"target_modules": "all-linear"}},
        {"name": "tied", "lora": DORA | {"use_rslora": True, "rank_pattern": {"k_proj": 20}}},
        {
            "name": "qwen2",
            "lora": DORA | {"target_modules": ["q_proj", "v_proj", "up_proj"], "bias": "all"},
            "checkpointing": False,
        },
        extended({"name": "phi3", "lora": DORA | {"target_modules": "all-linear"}}),
        extended({"name": "olmo2", "lora": DORA | {"target_modules": ["k_proj", "gate_proj", "down_proj"]}}),
    ],
    ids=str,
)
def test_variants(options, journal):
    assert_like_stock(build(**options), seeds=[5])
    assert_fused(journal)


def test_layers_with_different_numbers_of_heads(journal, monkeypatch):
    monkeypatch.setattr(tiled, "_is_tuned_for", lambda _: True)
    model, (inputs, targets, _) = build("wide-heads"), random_batch(5)
    other = build("wide-heads", num_attention_heads=2, num_key_value_heads=2).model.layers[1].self_attn
    other.config, model.model.layers[1].self_attn = model.config, other
    with torch.autocast(DEVICE, torch.float16), torch.no_grad():
        ours = planned(model, inputs, targets)
        with stock_code():
            torch.testing.assert_close(ours, padded(model, inputs, targets), rtol=0, atol=0.1)
    assert_fused(journal)
    assert any("Triton attention" in path.backend for path in journal.paths())


@pytest.mark.parametrize("trained", ["norm", "embed", "layers.1.self_attn.k_proj", "lora_B"])
def test_only_some_parameters_are_trained(trained, journal):
    model = build("tied", lora={} if trained == "lora_B" else None)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_like_stock(model, seeds=[5])
    assert_fused(journal)


@pytest.mark.parametrize("lora", [{}, extended(DORA)], ids=["lora", "dora"])
def test_a_reference_pass_between_forward_and_backward(lora, journal):
    """It runs without the adapter, or with another, through the buffers that the policy's backward will use."""
    model, (inputs, targets, idle) = build("llama", lora=lora), random_batch(5)
    model.add_adapter("other", copy.deepcopy(model.peft_config["default"]))
    model.set_adapter("default")
    scores = planned(model, inputs, targets, idle)
    before = gradients(model, scores, idle)
    with torch.no_grad():
        for switch in model.disable_adapter, functools.partial(using, model, "other"):
            with switch():
                reference = planned(model, inputs, targets)
                with stock_code():
                    torch.testing.assert_close(reference, padded(model, inputs, targets), rtol=1e-4, atol=1e-4)
            assert not torch.allclose(reference, scores, atol=1e-2)
    torch.testing.assert_close(gradients(model, scores, idle), before)
    assert_fused(journal)


@contextlib.contextmanager
def using(model, adapter):
    model.set_adapter(adapter)
    yield
    model.set_adapter("default")


@pytest.mark.parametrize(
    ("checkpointing", "dora"), [(True, False), (False, False), (True, True), extended(False, True)]
)
def test_adapter_dropout_gives_the_gradient_of_the_masks_that_it_drew(checkpointing, dora, journal):
    """Stock's layers draw a mask for each projection in the same order, and on the same packed shapes."""
    model = build("llama", None, checkpointing, {"lora_dropout": 0.4, "use_dora": dora}, mlp_bias=dora)
    (inputs, targets, idle), results = random_batch(5), []
    if dora:  # which also drops the input of the weight itself, but only while its wrapper is in training mode
        first = model.get_decoder().layers[0]
        first.mlp.requires_grad_(True)
        first.self_attn.k_proj.training = False
    for hooked in False, True:
        for layer in model.get_decoder().layers if hooked else ():
            for linear in (module for name, module in layer.named_modules() if name.endswith("_proj")):
                linear.register_forward_pre_hook(patchkit.tokenwise(lambda *_: None))
        with pytest.MonkeyPatch.context() as patch:
            if hooked:
                native = patchkit.tokenwise(lambda x, p, on, *_: torch.native_dropout(x, p, on)[0])
                patch.setattr(torch.nn.functional, "dropout", native)
            torch.manual_seed(0)
            scores = planned(model, inputs, targets)
            results.append((scores, gradients(model, scores, idle), torch.rand(3, device=DEVICE)))
        assert ("unfused-code" in details(journal)) == hooked
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-4)
    assert not torch.allclose(scores, planned(model.eval(), inputs, targets), atol=1e-2)


@patchkit.tokenwise
class Subclassed(torch.nn.Linear):
    """As bitsandbytes' quantised layers are."""

    def forward(self, x):
        return torch.nn.functional.linear(x, (self.weight * 8).round() / 8)


def quantised():
    model = build("llama")
    for layer in model.model.layers:
        layer.mlp.up_proj.__class__ = Subclassed
    return peft.get_peft_model(model, peft.LoraConfig(target_modules=LINEARS, init_lora_weights=False))


def hooked(find, name="llama", lora=()):
    model = build(name, lora=dict(lora))
    for layer in model.get_decoder().layers:
        find(layer).register_forward_hook(patchkit.tokenwise(lambda _module, _args, out: out * 1.5))
    return model


def merged():
    model = build("llama", lora={"bias": "all"}, mlp_bias=True)
    model.merge_adapter()
    return model


ATTENTION, MLP = "fused attention", "fused gated MLP"


@pytest.mark.parametrize(
    ("make", "code", "fused"),
    [
        (quantised, "unfused-code", {ATTENTION, MLP}),
        (
            lambda: hooked(lambda layer: layer.mlp.up_proj.lora_magnitude_vector.default, lora=DORA),
            "unfused-code",
            {ATTENTION, MLP},
        ),
        (
            lambda: build("phi3", lora={"lora_bias": True, "target_modules": "all-linear"}),
            "unfused-adapter",
            {ATTENTION, MLP},
        ),
        (lambda: hooked(lambda layer: layer.input_layernorm), "unfused-code", {ATTENTION, MLP}),
        (lambda: hooked(lambda layer: layer.mlp.up_proj.lora_A["default"]), "unfused-code", {ATTENTION, MLP}),
        (lambda: hooked(lambda layer: layer.mlp.act_fn), "unfused-code", {ATTENTION}),
        (lambda: hooked(lambda layer: layer.self_attn.q_norm, "tied"), "unfused-code", {MLP}),
        (merged, "unfused-adapter", {ATTENTION, MLP}),
        (lambda: build("ministral3", checkpointing=False), "unfused-form", {MLP}),
        (lambda: build("ministral3"), "unfused-form", {MLP}),
    ],
)
def test_a_part_with_no_fused_form_runs_its_own_module_between_fused_ones(make, code, fused, journal, monkeypatch):
    monkeypatch.setattr("patchkit.engine.layers.work._COMPILED", set())  # as in a new process
    assert_like_stock(make(), seeds=[5])
    assert details(journal) - KERNELS == {code, *fused}
    assert {path.feature for path in journal.paths() if path.status == "ran"} >= {"head", "packing"}


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputed_layer_keeps_its_parts_and_calls_the_others_as_stock_does(reentrant, journal):
    model, calls, (inputs, targets, _) = build("llama"), [], random_batch(5)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    mlp = model.model.layers[0].mlp
    mlp.gate_proj.register_forward_hook(patchkit.tokenwise(lambda *_: calls.append(1)))
    mlp.register_forward_hook(patchkit.tokenwise(lambda _module, _args, out: out.mul_(2)))
    found = []
    for run in planned, padded:
        model.zero_grad(), calls.clear()
        run(model, inputs, targets).sum().backward()
        found.append((len(calls), [parameter.grad for parameter in model.parameters()]))
    torch.testing.assert_close(*found, rtol=1e-3, atol=1e-4)
    assert details(journal) >= {ATTENTION, MLP, "fused layer"}


@pytest.mark.parametrize("saved", ["input_layernorm", "mlp"])
def test_a_reference_pass_gets_the_original_of_a_module_that_peft_saves(saved):
    model, (inputs, targets, _) = build("llama", lora={"modules_to_save": [saved]}), random_batch(5)
    for name, parameter in model.named_parameters():
        parameter.data *= 1.5 if "modules_to_save" in name else 1
    assert_like_stock(model, seeds=[5])
    with model.disable_adapter(), torch.no_grad():
        torch.testing.assert_close(
            planned(model, inputs, targets), padded(model, inputs, targets), rtol=1e-4, atol=1e-4
        )


def test_the_report_names_each_swap(journal):
    planned(model := build("moe", hidden_act="relu"), *random_batch(5)[:2])
    usual = set(Swap) - {Swap.NOISE, Swap.TOKENS, Swap.BACKBONE, Swap.RECURRENCE, Swap.ARRIVAL}
    usual -= {Swap.DECODER, Swap.PROCESSOR, Swap.IMAGES, Swap.ENCODING}
    usual -= {Swap.SHARDS, Swap.RANKS, Swap.GATHERING, Swap.STREAM}
    assert {swap for swap, _ in journal.swaps} == usual - {Swap.LOOP, Swap.DECODE}
    patchkit.generate(model, torch.tensor([[3, 4]], device=DEVICE), max_new_tokens=2, min_new_tokens=2)
    assert {swap for swap, _ in journal.swaps} == usual
    assert {(Swap.LAYER, "Qwen3MoeDecoderLayer.forward"), (Swap.HEAD, "Linear.forward")} < journal.swaps


def test_float32_adapters_on_a_float16_base_are_fused_only_under_autocast(journal):
    model, (inputs, targets, _) = build("llama", lora={}), random_batch(5)
    for label, parameter in model.named_parameters():
        parameter.data = parameter.data if "lora_" in label else parameter.data.half()
    with torch.no_grad():
        with torch.autocast(DEVICE, torch.float16):
            planned(model, inputs, targets)
        assert_fused(journal)
        planned(model, inputs, targets)
    assert "float16-adapters" in details(journal)


def test_forward_mode_and_tracing_see_the_stock_code(journal):
    norm, x = build("llama").model.norm, torch.randn(2, 3, 32, device=DEVICE)
    with torch.autograd.forward_ad.dual_level():
        assert torch.autograd.forward_ad.unpack_dual(norm(torch.autograd.forward_ad.make_dual(x, x))).tangent.any()
    traced = make_fx(norm)(x)
    assert not journal.paths()
    torch.testing.assert_close(traced(2 * x + 1), norm(2 * x + 1))


def test_a_changed_layer_is_traced_again(journal):
    model = build("llama")
    assert_like_stock(model, seeds=[5])
    first, second = model.model.layers
    first.input_layernorm.variance_epsilon, first.self_attn.scaling = 0.5, 0.9
    first.post_attention_layernorm.weight = torch.nn.Parameter(first.input_layernorm.weight * 2)
    second.mlp.act_fn = torch.nn.Tanh()
    assert_like_stock(model, seeds=[5])
    assert details(journal) - KERNELS >= {"unfused-form", ATTENTION}


@pytest.mark.parametrize(
    "how", ["scaling", "numpy", "tensor", "tied", "adapter", "weight", "data", "dropout", "merged", "hook"]
)
def test_a_change_between_passes_is_read(how, journal):
    model, (inputs, targets, _) = build("llama", lora={"lora_dropout": 0.5}).eval(), random_batch(5)
    linear = model.get_decoder().layers[0].mlp.up_proj
    attention = model.get_decoder().layers[0].self_attn
    linear.scaling.update(default={"numpy": np.cos(1), "tensor": torch.ones(())}.get(how, 1.0))
    mlps = [layer.mlp.gate_proj.base_layer for layer in model.get_decoder().layers]
    mlps[1].weight, attention.scaling = mlps[0].weight, np.float64(attention.scaling)
    changes = {
        "numpy": lambda: (linear.scaling.update(default=np.exp(2)), setattr(attention, "scaling", np.cos(0))),
        "tensor": lambda: linear.scaling["default"].mul_(9),
        "tied": lambda: setattr(mlps[1], "weight", linear.weight),
        "scaling": lambda: linear.scaling.update(default=9.0),
        "adapter": lambda: linear.enable_adapters(False),
        "weight": lambda: setattr(linear.base_layer, "weight", torch.nn.Parameter(2 * linear.weight)),
        "data": lambda: setattr(linear.lora_A.default.weight, "data", 3 * linear.lora_A.default.weight),
        "dropout": lambda: setattr(linear.lora_dropout.default.train(), "p", 1.0),
        "merged": lambda: (linear.merge(), linear.lora_B.default.weight.mul_(2), linear.weight.mul_(2)),
        "hook": lambda: linear.register_forward_hook(patchkit.tokenwise(lambda _module, _args, out: 2 * out)),
    }
    with torch.no_grad():
        before = planned(model, inputs, targets)
        changes[how]()
        after = planned(model, inputs, targets)
        torch.testing.assert_close(after, padded(model, inputs, targets), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, after, atol=1e-2) and "fused layer" in str(details(journal))


def test_what_trainers_switch_between_passes_costs_no_new_reading(monkeypatch):
    model, batch, reads, read = build("llama", lora={}), random_batch(5)[:2], [], Dense.read
    monkeypatch.setattr(Dense, "read", lambda *args: (reads.append(1), read(*args))[1])
    for _ in range(2):
        with torch.no_grad():
            planned(model, *batch)
            with disable_gradient_checkpointing(model), model.disable_adapter():
                planned(model, *batch)
    assert len(reads) == 2 * 2 * len(LINEARS)  # for each layer, with and without adapters


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
def test_a_reentrant_checkpoint_on_frozen_input_trains_no_layer():
    model = build("llama", checkpointing=False)
    model.model.embed_tokens.requires_grad_(False)
    model._set_gradient_checkpointing(True, functools.partial(torch.utils.checkpoint.checkpoint, use_reentrant=True))
    planned(model, *random_batch(5)[:2]).sum().backward()
    assert {name for name, p in model.named_parameters() if p.grad is not None} == {
        "model.norm.weight",
        "lm_head.weight",
    }


def test_a_hook_may_change_an_adapters_scale_for_the_pass_that_it_is_in():
    model, scales = build("llama", lora={}), iter([1.0, 5.0, 5.0])
    layer, (inputs, targets, _) = model.get_decoder().layers[1], random_batch(5)
    layer.register_forward_pre_hook(patchkit.tokenwise(lambda *_: layer.mlp.up_proj.set_scale("default", next(scales))))
    with torch.no_grad():
        _, ours, theirs = (run(model, inputs, targets) for run in (planned, planned, padded))
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)


def test_a_layers_own_forward_left_on_the_instance_is_no_change(journal):
    """As transformers 4 leaves it, once it has recorded hidden states."""
    model = build("llama")
    for layer in model.model.layers:
        layer.forward = layer.forward
    assert_like_stock(model, seeds=[5])
    assert_fused(journal)


def test_a_subclass_that_overrides_a_norms_helper_is_left_alone(journal):
    norm = build("gemma3").model.norm

    class Doubled(type(norm)):
        def _norm(self, x):
            return 2 * super()._norm(x)

    x = torch.randn(2, 3, 32, device=DEVICE)
    expected, norm.__class__ = 2 * norm(x), Doubled
    torch.testing.assert_close(norm(x), expected)
    assert [path.calls for path in journal.paths()] == [1]


def test_layers_that_another_library_owns_are_named(journal):
    model = build("llama")

    @patchkit.tokenwise
    def forward(x):
        return x * 0.5

    forward.__module__ = "liger_kernel.transformers.rms_norm"
    model.model.layers[0].input_layernorm.forward = forward
    model.model.layers[1].mlp.forward, model.model.layers[1].mlp.kernel_layer_name = (
        patchkit.tokenwise(lambda x: x.sin()),
        "MLP",
    )
    assert_like_stock(model, seeds=[5])
    named = [path.reason for path in journal.paths() if path.code == "other-kernels"]
    assert [("Liger" in text, "LlamaMLP" in text) for text in named] == [(True, False), (False, True)]


def test_a_hook_that_leaves_before_the_recomputation_changes_no_saved_tensor(journal):
    model, ids = build("llama"), torch.arange(3, 9, device=DEVICE)[None]
    found = []
    for context in contextlib.nullcontext, stock_code:
        with context():
            with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
                logits = model(ids, use_cache=False).logits
            found.append(torch.autograd.grad(logits.sum(), model.model.embed_tokens.weight))
    torch.testing.assert_close(*found)


def test_trained_rotary_angles_get_their_gradient(journal):
    model = build("llama")

    @patchkit.tokenwise
    class Scaled(type(model.model.rotary_emb)):
        def forward(self, *args, **options):
            return tuple(self.gain * angles for angles in super().forward(*args, **options))

    model.model.rotary_emb.__class__ = Scaled
    model.model.rotary_emb.gain = torch.nn.Parameter(torch.ones((), device=DEVICE))
    assert_like_stock(model, seeds=[5])
    assert "trained-angles" in details(journal)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
@pytest.mark.parametrize("part", ["input_layernorm", "mlp"])
def test_a_rewritten_module_can_be_scripted(part):
    module, x = getattr(build("llama").model.layers[0], part), torch.randn(2, 3, 32, device=DEVICE)
    torch.testing.assert_close(torch.jit.script(module)(x), module(x), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("how", ["in-place", "wrapped", "forward"])
def test_compiled_attention_gets_the_padded_batch(how, journal):
    model = build("llama", checkpointing=False)
    layers = model.model.layers
    if how == "in-place":
        layers[0].compile(backend="eager")
    elif how == "wrapped":
        layers[0] = torch.compile(layers[0], backend="eager", fullgraph=True)
    else:
        layers[0].forward = torch.compile(layers[0].forward, backend="eager")
    with pytest.warns(patchkit.PatchkitWarning, match="compiled attention on model.layers.0"):
        assert_like_stock(model, seeds=[5])
    assert outcomes(journal, "head") == {("ran", "")}


def test_a_marked_activation_is_called_as_often_as_in_stock(journal):
    model = build("llama", checkpointing=False)
    counter = model.model.layers[0].mlp.act_fn = Counting().to(DEVICE)
    planned(model, *random_batch(5)[:2])
    assert counter.calls == 1 and "fused layer" in details(journal)


def test_a_kernel_gives_way_to_a_patched_operator(monkeypatch, journal):
    model, ids = build("llama"), torch.arange(3, 9, device=DEVICE)[None]
    monkeypatch.setattr(torch.Tensor, "__neg__", lambda x: x * -2)
    model(ids, use_cache=False)
    assert not details(journal)


def test_generate_runs_stock_code(journal):
    model, ids = build("gemma3").eval(), torch.arange(3, 9, device=DEVICE)[None]
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    ours = model.generate(ids, **options).logits
    assert not journal.paths()
    with stock_code():
        assert all(map(torch.equal, ours, model.generate(ids, **options).logits))


def test_a_model_still_compiles_to_one_graph_and_pickles_without_patchkit(journal):
    model, ids = build("tied", checkpointing=False), torch.arange(3, 9, device=DEVICE)[None]
    compiled = torch.compile(model, backend="eager", fullgraph=True)(ids, use_cache=False).logits
    assert not journal.paths()
    torch.testing.assert_close(compiled, model(ids).logits, rtol=1e-4, atol=1e-4)
    planned(model, {"input_ids": ids}, torch.where(ids > 4, ids, IGNORED))
    assert b"patchkit" not in pickle.dumps(model)


@pytest.mark.parametrize("weights", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("lora", [None, {}, extended(DORA)], ids=["full", "lora", "dora"])
@pytest.mark.parametrize("name", ["tied", "olmo2", extended("gemma3"), extended("windowed")])
def test_under_autocast_the_error_is_no_more_than_stocks(name, lora, weights, journal):
    model = build(name, lora=lora).bfloat16().float()
    ids = torch.randint(3, tiny.VOCABULARY, (4, 24), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    ids[1:3, :9] = ids[0, :9]
    batch, idle = ({"input_ids": ids}, ids.roll(-1, 1)), torch.tensor([False, False, True, False])
    with stock_code():
        truth = gradients(model, padded(model, *batch), idle)
    for label, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if "lora_" in label else weights)
    errors = []
    for context, run in (contextlib.nullcontext, functools.partial(planned, idle=idle)), (stock_code, padded):
        with context():
            with torch.autocast(DEVICE, torch.bfloat16):
                scores = run(model, *batch)
            found = gradients(model, scores, idle)
        errors.append(torch.nn.utils.get_total_norm([a - b for a, b in zip(found, truth, strict=True)]))
    assert errors[0] <= 1.5 * errors[1]
    assert_fused(journal)


@pytest.mark.gpu
def test_two_hundred_lengths_compile_a_small_fixed_number_of_kernels(monkeypatch, journal):
    import triton

    compiled = []
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **hook: compiled.append(hook["fn"].name))
    model = build("tied", hidden_size=192, head_dim=48, intermediate_size=320, lora={}).bfloat16()
    counts = []
    for length in range(3, 203):
        ids = torch.randint(3, tiny.VOCABULARY, (2, length), device=DEVICE)
        ids[1, : length // 2 + 1] = ids[0, : length // 2 + 1]
        planned(model, {"input_ids": ids}, ids.roll(-1, 1)).sum().backward()
        model(ids, use_cache=False).logits.sum().backward()  # padded, through each operation's own kernel
        counts.append(len(compiled))
    print("compilations:", counts[0], counts[19], counts[-1])
    assert counts[19] == counts[-1] <= 40, compiled
    assert_fused(journal)


def half_errors(model, inputs, targets, idle, half, truth):
    """Under autocast: how far the engine's gradient is from the truth, and how far stock's is."""
    errors = []
    for context, run in (contextlib.nullcontext, functools.partial(planned, idle=idle)), (stock_code, padded):
        with context():
            with torch.autocast(DEVICE, half):
                scores = run(model, inputs, targets)
            found = gradients(model, scores, idle)
        errors.append(torch.nn.utils.get_total_norm([a - b for a, b in zip(found, truth, strict=True)]))
    return errors
