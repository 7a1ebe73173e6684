"""A live model's description: what it notices, what it leaves alone, and when it dies."""

import copy
import functools
import gc
import pickle
import threading
import types
import warnings
import weakref
from unittest import mock

import peft
import pytest
import torch
from torch import nn

import patchkit
from patchkit.engine.model.twin import twins_of
from patchkit.engine.provenance.description import description_of
from patchkit.engine.provenance.hooks import KINDS
from patchkit.engine.provenance.origins import is_foreign
from patchkit.engine.provenance.vouch import is_vouched
from patchkit.engine.request import Request
from patchkit.replacements.scoring.calls import score
from tests.support import installed, python, runnable

from . import tiny
from .test_planner import DEVICE, TRAINER, assert_like_padded, outcomes, padded, planned, random_batch

pytestmark = pytest.mark.usefixtures("planner")
RAN = {("ran", "")}


def llama():
    return tiny.model("llama").to(DEVICE).train()


def test_tokenwise_returns_its_argument_and_imports_no_torch():
    python("""
        import sys, patchkit
        def hook(module, args, out): ...
        assert patchkit.tokenwise(hook) is hook and "torch" not in sys.modules
    """)


def test_a_mark_covers_calls_of_the_code_but_no_wrapper_or_subclass():
    @patchkit.tokenwise
    class Gate(nn.Module):
        def forward(self, x):
            return x

    class Child(Gate): ...

    hook = patchkit.tokenwise(lambda *_: None)
    assert all(map(is_vouched, (hook, functools.partial(hook, 1), Gate(), Gate().forward)))
    assert not any(map(is_vouched, (Child(), functools.wraps(hook)(lambda *_: None))))


@pytest.mark.parametrize("value", [3, "hook", torch.relu])
def test_what_cannot_be_marked_is_an_error(value):
    with pytest.raises(TypeError, match="tokenwise takes a hook, a function or a module class"):
        patchkit.tokenwise(value)


def test_a_mark_that_comes_after_the_warning_counts(journal):
    model, hook = llama(), lambda _module, _args, out: 2 * out
    model.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.warns(patchkit.PatchkitWarning, match="patchkit.tokenwise"):
        assert_like_padded(model, *random_batch(5))
    patchkit.tokenwise(hook)
    assert_like_padded(model, *random_batch(5))
    assert outcomes(journal, "packing") > RAN


def test_no_probe_runs_a_hook_even_if_it_is_marked(journal):
    model, calls = llama(), []
    model.model.layers[0].register_forward_hook(patchkit.tokenwise(lambda *_: calls.append(1)))
    planned(model, *random_batch(5)[:2])
    assert calls == [1] and outcomes(journal, "packing") == RAN


def test_the_description_dies_with_the_model_and_stays_out_of_copies(journal):
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    inputs, targets, idle = random_batch(5)
    planned(model, inputs, targets, idle)
    twin, alive = copy.deepcopy(model), [weakref.ref(each) for each in (*model.modules(), *model.parameters())]
    del model
    gc.collect()
    assert not any(each() is not None for each in alive)
    torch.testing.assert_close(planned(twin, inputs, targets), padded(twin, inputs, targets), rtol=1e-4, atol=1e-4)
    assert outcomes(journal, "packing") == RAN


def test_the_description_follows_the_modules_and_parameters():
    model = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear"))
    layers, description = model.get_decoder().layers, description_of(model)
    for change in (
        lambda: layers[0].mlp.add_module("again", layers[1].mlp),
        lambda: layers[0].add_module("none", None),
        lambda: layers[1].mlp.up_proj.lora_A._modules.update(default=nn.Linear(2, 3)),
        lambda: layers[1].mlp.up_proj.register_parameter("extra", nn.Parameter(torch.ones(7))),
        lambda: layers.pop(0),
    ):
        change()
        description.refresh()
        assert description.modules == list(model.modules())
        assert list(map(id, description.parameters)) == list(map(id, model.parameters()))


def test_no_probe_lets_bitsandbytes_repack_a_weight():
    """It does so in evaluation mode, on some CPUs, and then has no right gradient."""
    linear = nn.Linear(2, 2)
    linear.support_avx512bf16_for_cpu = True
    with twins_of(linear, {}, training=False) as twins:
        assert linear.support_avx512bf16_for_cpu and not twins[linear].support_avx512bf16_for_cpu


def test_no_probe_runs_a_finaliser():
    model, calls = llama(), []

    class Closing(type(model.model.norm)):
        def __del__(self):
            calls.append(1)

    model.model.norm.__class__ = Closing
    planned(model, *random_batch(5)[:2])
    gc.collect()
    assert not calls


def test_another_thread_gets_the_model_as_it_is(journal):
    model, (inputs, targets, _), found = llama(), random_batch(5), []
    expected, main = padded(model, inputs, targets), threading.current_thread()

    @patchkit.tokenwise
    def in_mid_pass(*_):
        if threading.current_thread() is main:
            other = threading.Thread(target=lambda: found.append(padded(model, inputs, targets)))
            other.start()
            other.join()

    model.model.layers[1].register_forward_pre_hook(in_mid_pass)
    torch.testing.assert_close(planned(model, inputs, targets), expected, rtol=1e-4, atol=1e-4)
    assert len(found) == 1 and torch.equal(found[0], expected) and outcomes(journal, "packing") == RAN


def test_the_survey_follows_hooks_of_each_kind_as_they_come_and_go():
    model = llama()
    (description := description_of(model)).refresh()
    for module in model, model.model.layers[1].mlp, model.lm_head:
        for table, kind in [*KINDS.items()] * 2:
            vars(module)[table][-1] = lambda *_: None
            description.refresh()
            found = [(each, hook.name) for each, entry in description.survey.entries.items() for hook in entry.in_hooks]
            assert [(each, name.startswith(f"the {kind} ")) for each, name in found] == [(module, True)]
            del vars(module)[table][-1]
            description.refresh()
            assert not description.survey.entries[module].in_hooks


def test_a_hook_that_adds_positions_sends_the_call_to_stock():
    model, ids = llama(), torch.arange(3, 11, device=DEVICE).view(2, 4)
    model.model.embed_tokens.register_forward_hook(lambda _module, _args, out: torch.cat([out[:, :1], out], 1))
    with pytest.warns(patchkit.PatchkitWarning, match="foreign-positions]"):
        assert score(TRAINER, model, Request({"input_ids": ids}, ids)) is None


def test_a_loss_that_differentiates_twice_runs_as_stock():
    def penalty(loss, weights):
        return torch.autograd.grad(loss, weights, create_graph=True)

    class Penalised:
        def compute_loss(self, *args):
            return penalty(*args)

    with pytest.warns(patchkit.PatchkitWarning, match="second-derivative].*Penalised.compute_loss"):
        assert score(Penalised(), llama(), Request(*random_batch(5)[:2])) is None


def test_hooks_get_zeros_of_their_own():
    model, (inputs, targets, idle) = llama(), random_batch(5)
    model.model.norm.weight.register_hook(lambda gradient: gradient.add_(1))
    for _ in range(2):
        (0 * planned(model, inputs, targets, torch.ones_like(idle))).sum().backward()
    assert [name for name, p in model.named_parameters() if p.grad.any()] == ["model.norm.weight"]
    assert (model.model.norm.weight.grad == 2).all()


def test_the_usual_preparations_cost_nothing(journal):
    model = peft.prepare_model_for_kbit_training(llama())
    model.enable_input_require_grads()
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    planned(model.train(), *random_batch(5))
    assert all(outcomes(journal, feature) == RAN for feature in ("head", "packing", "shared-prompt", "skip-zero"))


def running(x: torch.Tensor) -> torch.Tensor:
    return x.cumsum(1)


@pytest.mark.filterwarnings("ignore:`torch.jit.script` is")
def test_code_that_cannot_be_read_is_foreign_unless_it_is_torchs():
    operator = torch.library.custom_op("tests::running", running, mutates_args=())
    assert all(map(is_foreign, (torch.jit.script(running), operator, torch.ops.tests.running, mock.Mock())))
    assert not any(map(is_foreign, (torch.ops.aten.add, torch.ops.aten.add.Tensor, torch.relu, print, nn.SiLU())))


def test_a_pickle_that_is_made_in_mid_pass_does_not_name_patchkit():
    model, pickles = llama(), []
    model.model.norm.register_forward_hook(patchkit.tokenwise(lambda *_: pickles.append(pickle.dumps(model.lm_head))))
    planned(model, *random_batch(5)[:2])
    assert b"patchkit" not in pickles[0]
    assert pickle.loads(pickles[0])(torch.ones(32, device=DEVICE)).shape == (tiny.VOCABULARY,)


HUB_KERNEL = """
import torch
def norm(self, x): return torch.rms_norm(x, x.shape[-1:], self.weight, self.variance_epsilon)
def rope(self, q, k, cos, sin): return q, k
"""


@pytest.mark.parametrize("place", ["norm", "rope"])
@pytest.mark.parametrize("publisher", ["kernels-community", "someone"])
def test_only_the_hub_kernels_that_transformers_would_choose_are_known(place, publisher, monkeypatch, journal):
    model, kernel = llama(), types.ModuleType("_kernel_0123abc")
    layer = model.model.layers[0]
    if not hasattr(layer.self_attn, "_kernel_funcs"):
        pytest.skip("needs a recent release of the kernels package")
    planned(model, *random_batch(5))
    exec(HUB_KERNEL, vars(kernel))
    loaded = types.SimpleNamespace(module=kernel, repo_info=types.SimpleNamespace(repo_id=f"{publisher}/layers"))
    monkeypatch.setattr("kernels.get_loaded_kernels", lambda: [loaded])
    for module in [layer.input_layernorm] if place == "norm" else layer.self_attn._kernel_funcs.values():
        module.forward = types.MethodType(getattr(kernel, place), module)
    with warnings.catch_warnings(action="ignore"):
        assert_like_padded(model, *random_batch(5))
    assert (outcomes(journal, "packing") == RAN) == (publisher == "kernels-community")


LORA = """
    import patchkit
    patchkit.patch_all()
    import peft, torch, types
    from patchkit.engine.request import Request
    from patchkit.replacements.scoring.calls import score
    from tests.trainers import tiny

    model = peft.get_peft_model(tiny.model("llama"), peft.LoraConfig(target_modules="all-linear"))
    ids = torch.arange(3, 11).view(2, 4)
    if scored := score(types.SimpleNamespace(), model, Request({"input_ids": ids}, ids)):
        scored.tokens.logprobs.sum().backward()
    print(patchkit.report().as_dict())
"""


@pytest.mark.extended
@pytest.mark.parametrize(("version", "expected"), [("0.15.2", "old-peft"), ("0.16.0", "fused layer")])
def test_the_oldest_peft(version, expected):
    paths = installed(f"peft=={version}"), *runnable("0.24.0")
    assert expected in python(LORA, *paths, TRITON_INTERPRET=1, CUDA_VISIBLE_DEVICES="").stdout
