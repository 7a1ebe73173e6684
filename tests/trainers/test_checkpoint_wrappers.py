"""Fused layers inside torch's checkpoint wrappers, which is how FSDP checkpoints them."""

import functools
from collections import Counter

import pytest
import torch
from torch.distributed.algorithms._checkpoint import checkpoint_wrapper as wrappers
from torch.utils.checkpoint import noop_context_fn

import patchkit
from patchkit.engine.layers import glue
from tests.support import extended

from .test_fused_layer import KERNELS, MLP, assert_fused, assert_like_stock, build, details, patched  # noqa: F401
from .test_graphs import GRAPHED, assert_like_eager, batch, deep, replays  # noqa: F401
from .test_planner import planned

pytestmark = pytest.mark.usefixtures("planner")


def wrapped(model, around="DecoderLayer", **options):
    wrap = functools.partial(wrappers.checkpoint_wrapper, preserve_rng_state=False, **options)
    wrappers.apply_activation_checkpointing(model, wrap, lambda module: type(module).__name__.endswith(around))
    return model


def test_layers_replay_a_graph(journal, monkeypatch):
    assert_like_eager(wrapped(deep("llama", checkpointing=False, lora={})), monkeypatch, batch())
    assert GRAPHED in details(journal)


def saved_by_layers(scores):
    nodes, found = {scores.grad_fn}, set()
    while nodes:
        found |= nodes
        nodes = {child for node in nodes for child, _ in node.next_functions if child} - found
    return [node.saved_tensors for node in found if type(node).__name__ == "_FunctionBackward" and node.same]


@pytest.mark.parametrize("checkpoints_too", [False, extended(True)])
def test_a_layer_keeps_its_input_alone_and_is_recomputed_once(checkpoints_too, journal, monkeypatch):
    model, (inputs, targets, _) = wrapped(build("llama", checkpointing=checkpoints_too)), batch()
    monkeypatch.setattr("patchkit.engine.layers.work.MOST_REPLAYED_WORK", 0)
    monkeypatch.setattr("patchkit.engine.layers.work.Work.compile", lambda *_: None)
    calls, layers = Counter(), model.config.num_hidden_layers

    def count(name):
        function = getattr(glue.Layer, name)
        monkeypatch.setattr(glue.Layer, name, lambda *args: (calls.update([name]), function(*args))[1])

    count("forward"), count("record")
    scores = planned(model, inputs, targets)
    shape = 1, journal.tokens["run"], model.config.hidden_size
    assert [[each.shape for each in saved] for saved in saved_by_layers(scores)] == [[shape]] * layers
    scores.sum().backward()
    assert calls == {"forward": layers, "record": layers}
    assert_fused(journal)


@pytest.mark.extended
def test_a_layer_with_no_fused_form_stays_under_its_wrapper(journal):
    model, calls = wrapped(build("llama", checkpointing=False)), []
    model.model.layers[0].input_layernorm.register_forward_hook(patchkit.tokenwise(lambda *_: calls.append(1)))
    planned(model, *batch()[:2]).sum().backward()
    assert len(calls) == 2 and {"fused layer", "unfused-code", MLP} <= {x.partition(",")[0] for x in details(journal)}
    assert_like_stock(model, seeds=[5])


@pytest.mark.extended
@pytest.mark.parametrize(
    "options",
    [{"around": "MLP"}, {"checkpoint_impl": wrappers.CheckpointImpl.REENTRANT}, {"context_fn": noop_context_fn}],
    ids=["children", "reentrant", "selective"],
)
def test_other_wrappers_leave_the_single_kernels(options, journal):
    model = wrapped(build("llama", checkpointing=False), **options)
    ours = planned(model, *batch()[:2])
    ours.sum().backward()
    assert details(journal) - KERNELS == {"checkpointing"}
    assert torch.stack([each.grad.norm() for each in model.parameters()]).all()
