"""Log-probs among a sampler's candidates, against float64."""

import pytest
import torch

from patchkit.kernels.head import products
from patchkit.kernels.losses.candidates import candidate_logprobs
from patchkit.kernels.losses.projection import Projection

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VOCABULARY = 131


def reference(model, targets, candidates, temperature):
    logits = model.logit_scale * (model.hidden @ model.weight.T + model.bias)
    logits = (logits if model.softcap is None else model.softcap * (logits / model.softcap).tanh()) / temperature
    ids = torch.arange(VOCABULARY, device=DEVICE)
    allowed = (candidates[:, :, None] == ids).any(1) | (targets[:, None] == ids)
    return logits.masked_fill(~allowed, -torch.inf).log_softmax(1).gather(1, targets[:, None])[:, 0]


def results(function, dtype, tokens, transform):
    torch.manual_seed(0)
    shapes = (tokens, 16), (VOCABULARY, 16), (VOCABULARY,)
    tensors = [(torch.randn(shape) / 2).bfloat16().to(DEVICE, dtype).requires_grad_() for shape in shapes]
    targets, candidates = torch.randint(VOCABULARY, (tokens,)), torch.randint(-1, 12, (tokens, 6))  # with repeats
    candidates[::2, 0], candidates[::5, 1:] = targets[::2], -1
    logprobs = function(Projection(*tensors, *transform), targets.to(DEVICE), candidates.to(DEVICE), 0.7)
    return logprobs, *torch.autograd.grad(logprobs, tensors, torch.randn(tokens).to(logprobs))


@pytest.mark.parametrize("tokens", [0, 1, 45])
@pytest.mark.parametrize("transform", [(1.0, None), (0.5, 1.5)])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 1e-2), (torch.float16, 2e-3)])
def test_values_and_gradients(dtype, tolerance, transform, tokens, monkeypatch):
    monkeypatch.setattr(products, "_MOST_ROWS", 8)
    exact = results(reference, torch.float64, tokens, transform)
    for ours, theirs in zip(results(candidate_logprobs, dtype, tokens, transform), exact, strict=True):
        assert ours.shape == theirs.shape and (ours - theirs).norm() <= tolerance * theirs.norm()
