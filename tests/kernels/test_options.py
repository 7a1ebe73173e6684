"""What all the library's functions and modules do with their options."""

import copy

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from patchkit import kernels

from .reference import DEVICE

MODULES = [getattr(kernels, name) for name in kernels.__all__ if name.endswith(("Loss", "Softmax"))]


def head():
    torch.manual_seed(0)
    with torch.device(DEVICE):
        return torch.randn(2, 3, 8), torch.randn(40, 8, requires_grad=True), torch.randint(40, (2, 3))


@pytest.mark.parametrize("module", MODULES)
def test_an_unknown_option_lists_the_valid_ones(module):
    assert getattr(kernels, module._function.__name__) is module._function
    for call in module, module(), module._function:
        with pytest.raises(TypeError, match=r"unknown option betta; the options are .*(softcap|temperature)"):
            call(betta=1)


def test_a_modules_options_are_attributes():
    hidden, weight, targets = head()
    criterion = kernels.LinearDistillationLoss(
        teacher_weight=weight.detach().flip(0), teacher_bias=weight[:, 0].detach()
    )
    assert [name for name, _ in criterion.named_buffers()] == ["teacher_weight", "teacher_bias"]  # DDP goes by order
    assert not criterion.state_dict()
    before = criterion(hidden, weight, targets, teacher_hidden=hidden).loss
    criterion.soft_weight = np.float32(2)
    torch.testing.assert_close(
        copy.deepcopy(criterion)(hidden, weight, targets, teacher_hidden=hidden).loss, 2 * before
    )


@pytest.mark.parametrize(
    ("function", "options", "message"),
    [
        (kernels.linear_cpo_loss, {"ignore_index": None}, "ignore_index must be an int"),
        (kernels.linear_grpo_loss, {"loss_type": ["grpo"]}, "loss_type must be one of grpo, bnpo"),
        (kernels.linear_grpo_loss, {"num_items_in_batch": -5}, "num_items_in_batch must be in"),
    ],
)
def test_a_bad_value_is_named(function, options, message):
    hidden, weight, targets = head()
    advantages = {"advantages": hidden[:, 0, 0]} if function is kernels.linear_grpo_loss else {}
    with pytest.raises((TypeError, ValueError), match=message):
        function(hidden, weight, targets, **options, **advantages)


def test_under_checkpointing_nothing_is_overwritten_or_run_a_third_time():
    (hidden, weight, targets), runs = head(), []

    def loss(inplace):
        runs.append(inplace)
        logits = hidden @ weight.T
        other = logits.logsumexp(-1).square().mean()
        policy = kernels.linear_grpo_loss(hidden, weight, targets, advantages=hidden[:, 0, 0]).loss
        return other + policy + kernels.cross_entropy(logits, targets, inplace=inplace)

    actual = torch.autograd.grad(checkpoint(loss, True, use_reentrant=False), weight)
    torch.testing.assert_close(actual, torch.autograd.grad(loss(False), weight))
    assert runs == [True, True, False]


def test_a_reference_from_inference_mode():
    hidden, weight, targets = head()
    with torch.inference_mode():
        reference = kernels.linear_logprobs(hidden, weight / 2, targets).logprobs
    gradients = []
    for given in reference, reference.clone():
        options = {"advantages": hidden[:, 0, 0], "ref_logprobs": given, "beta": 0.5, "reduce": False}
        gradients += torch.autograd.grad(kernels.grpo_loss(hidden @ weight.T, targets, **options).loss.sum(), weight)
    torch.testing.assert_close(*gradients)
