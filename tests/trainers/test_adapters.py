"""Every kind of PEFT adapter, first seen while it is disabled for a reference pass, against its own padded forward."""

import dataclasses

import peft
import pytest
import torch

import patchkit
from patchkit.engine.model.rows import KINDS

from . import tiny
from .test_planner import DEVICE, outcomes, padded, planned, random_batch

pytestmark = pytest.mark.usefixtures("planner")
FITTING = {
    "ADALORA": {"r": 8, "total_step": 3, "init_r": 4, "target_r": 2},
    "C3A": {"block_size": 8},
    "FOURIERFT": {"n_frequency": 20},
    "IA3": {"feedforward_modules": []},
    "LN_TUNING": {"target_modules": ["input_layernorm"]},
    "OFT": {"r": 0, "oft_block_size": 8},
    "ROAD": {"group_size": 8},
    "TRAINABLE_TOKENS": {"target_modules": ["embed_tokens"], "token_indices": [5]},
    "VBLORA": {"vector_length": 8},
    "WAVEFT": {"n_frequency": 20},
}
BLOCKS = {"target_modules_bd_a": ["q_proj"], "target_modules_bd_b": ["v_proj"], "nblocks": 2}
PER_TOKEN = {kind: (kind, FITTING.get(kind, {})) for kind in sorted(KINDS)} | {
    "dora": ("LORA", {"use_dora": True}),
    "mica": ("LORA", {"init_lora_weights": "mica"}),
    "kasa": ("LORA", {"kasa_config": peft.KasaConfig()}),
    "block-diagonal": ("LORA", {"use_bdlora": peft.BdLoraConfig(**BLOCKS)}),
}
BY_BATCH = {
    "lily": ("LILY", {}),
    "pvera": ("PVERA", {}),
    "activated": ("LORA", {"alora_invocation_tokens": [5]}),
    "velora": ("LORA", {"velora_config": peft.VeloraConfig(num_groups=4)}),
    "monteclora": ("LORA", {"monteclora_config": peft.MontecloraConfig()}),
}


def gradient(score, kind, options):
    config = peft.PEFT_TYPE_TO_CONFIG_MAPPING[kind]
    names = {field.name for field in dataclasses.fields(config)}
    defaults = {
        name: value for name, value in {"r": 4, "target_modules": ["q_proj", "v_proj"]}.items() if name in names
    }
    base = tiny.model("llama")
    base.gradient_checkpointing_enable({"use_reentrant": False})
    model = peft.get_peft_model(base, config(task_type="CAUSAL_LM", **defaults | options)).to(DEVICE).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trained:
        parameter.data += 0.1 * torch.randn_like(parameter)
    inputs, targets, _idle = random_batch(5)
    if "alora_invocation_tokens" not in options:  # under checkpointing, PEFT allows that one forward for each backward
        with torch.no_grad(), model.disable_adapter():
            score(model, inputs, targets)
    scores = score(model, inputs, targets)
    found = torch.autograd.grad(scores, trained, torch.randn_like(scores), materialize_grads=True)
    return torch.cat([each.flatten() for each in found])


def assert_like_padded(kind, options):
    ours, theirs = gradient(planned, kind, options), gradient(padded, kind, options)
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()


@pytest.mark.parametrize("name", PER_TOKEN)
def test_one_that_treats_each_token_alone_is_packed(name, journal):
    assert_like_padded(*PER_TOKEN[name])
    assert outcomes(journal, "packing") == {("ran", "")}


@pytest.mark.parametrize("name", BY_BATCH)
def test_any_other_keeps_only_the_head(name, journal):
    with pytest.warns(patchkit.PatchkitWarning, match="adapter-kind]"):
        assert_like_padded(*BY_BATCH[name])
    assert outcomes(journal, "head") == {("ran", "")}
