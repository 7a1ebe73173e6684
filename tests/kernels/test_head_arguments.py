"""What the head does with empty and wrong input."""

import pytest
import torch

from patchkit.kernels import linear_logprobs

from .reference import ALL_STATISTICS, DEVICE, problem, run


@pytest.mark.parametrize("tokens", [0, 13])
@pytest.mark.parametrize("train", [["hidden"], ["hidden", "weight", "bias"]])
def test_nothing_to_score_gives_zeros_and_zero_gradients(tokens, train):
    inputs = problem(bias=True)
    inputs |= {"hidden": inputs["hidden"][:tokens], "targets": torch.full((tokens,), -100, device=DEVICE)}
    result = run(linear_logprobs, inputs, lambda scores: scores.logprobs.sum(), train, **ALL_STATISTICS)
    assert result["logprobs"].shape == (tokens,)
    assert not any(value.any() for value in result.values())


def test_a_vocabulary_id_can_be_the_ignored_one():
    inputs = problem()
    logprobs = linear_logprobs(**inputs, ignore_index=0).logprobs
    assert torch.equal(logprobs == 0, inputs["targets"] == 0)


def test_only_logprobs_and_entropy_are_differentiable():
    inputs = problem()
    inputs["hidden"].requires_grad_()
    assert [field.requires_grad for field in linear_logprobs(**inputs, **ALL_STATISTICS)] == [True] * 2 + [False] * 3


@pytest.mark.parametrize(
    ("argument", "spoil", "error", "message"),
    [
        ("hidden", lambda x: x[:, :5], ValueError, r"hidden must be \[\.\.\., 24\]"),
        ("hidden", lambda x: x.double(), TypeError, "hidden has dtype torch.float64"),
        ("hidden", lambda x: x.tolist(), TypeError, "hidden must be a tensor"),
        ("weight", lambda x: x[0], ValueError, "weight must be"),
        ("weight", lambda x: x[:0], ValueError, "weight must be .* not empty"),
        ("weight", lambda x: x.half(), TypeError, "weight is torch.float16 but hidden"),
        ("weight", lambda x: x.to("meta"), ValueError, "weight is on meta"),
        ("bias", lambda x: x[:-1], ValueError, r"bias must have shape \[300\]"),
        ("bias", lambda x: x.bfloat16(), TypeError, "bias is torch.bfloat16"),
        ("targets", lambda x: x[None], ValueError, r"targets must have shape \[13\]"),
        ("targets", lambda x: x.float(), TypeError, "targets has dtype"),
        ("targets", lambda x: x + 1, ValueError, r"targets must be in \[0, 300\).*the first is 300"),
        ("targets", lambda x: x - 1, ValueError, "targets must be in .*the first is -1"),
        ("expected_grad", lambda _: torch.ones(3, device=DEVICE), ValueError, "expected_grad must have shape"),
        ("trained_columns", lambda _: torch.ones(300, 25, device=DEVICE), ValueError, "trained_columns must be some"),
        ("temperature", lambda _: 0, ValueError, "temperature must be finite and positive"),
        ("temperature", lambda _: torch.ones(()), TypeError, "temperature must be a Python number"),
        ("softcap", lambda _: -1.0, ValueError, "softcap must be finite and positive"),
        ("logit_scale", lambda _: float("nan"), ValueError, "logit_scale must be finite"),
    ],
)
def test_the_error_names_the_argument(argument, spoil, error, message):
    inputs = problem(bias=True)
    with pytest.raises(error, match=message):
        linear_logprobs(**inputs | {argument: spoil(inputs.get(argument))})


def test_a_second_derivative_is_an_error_and_not_a_wrong_answer():
    hidden, weight = torch.randn(3, 4, requires_grad=True), torch.randn(5, 4)
    loss = linear_logprobs(hidden, weight, torch.arange(3)).logprobs.sum() + hidden.pow(3).sum()
    (gradient,) = torch.autograd.grad(loss, hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(gradient.square().sum(), hidden)


@pytest.mark.parametrize(("size", "is_used"), [(2**16, True), (64, False)])
def test_a_tile_lies_in_the_scratch_if_it_fits(size, is_used):
    inputs, scratch = problem(bias=True), torch.full((size,), 255, dtype=torch.uint8, device=DEVICE)
    assert torch.equal(linear_logprobs(**inputs, scratch=scratch).logprobs, linear_logprobs(**inputs).logprobs)
    assert (scratch != 255).any() == is_used
