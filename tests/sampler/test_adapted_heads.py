"""The sampler's fused head and its graph, with saved and adapted embeddings and heads."""

import pytest
import torch

from tests.trainers.test_adapted_heads import CASES, adapted

from . import graphs
from .support import PROCESSORS, as_ours, prompts, ran
from .test_models import ON_GPU, SHORT, assert_same_logits


@pytest.mark.parametrize("case", [*CASES[1:2], "capped lora", *CASES[2:-1]])
def test_as_a_graph_with_the_adapter_on_and_off(case, journal, monkeypatch):
    if not ON_GPU:
        graphs.emulate(monkeypatch)
    model, options = adapted(case, checkpointing=False), SHORT | {"min_new_tokens": 3}
    assert_same_logits(model, (2,), **options)
    with model.disable_adapter():
        assert_same_logits(model, (2,), **options)
    assert ran(journal) == {"fused layer, as a CUDA graph", PROCESSORS}


@pytest.mark.usefixtures("without_triton")
def test_trained_tokens_are_copied_in_once_a_call():
    model = adapted("tied tokens", checkpointing=False)
    assert_same_logits(model, max_new_tokens=2)
    for parameter in model.parameters():
        parameter.data *= 1 + parameter.requires_grad
    assert_same_logits(model, max_new_tokens=2)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        as_ours(model, **prompts(), max_new_tokens=5, min_new_tokens=5)
    assert sum(event.name == "aten::index_copy" for event in profile.events()) == 1
