"""The head as eager torch, and the helpers that compare with it."""

import torch

from patchkit.kernels import TokenScores

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
ALL_STATISTICS = dict.fromkeys(TokenScores._fields[1:], True)


def problem(tokens=13, size=24, vocabulary=300, dtype=torch.float32, bias=False, spread=3.0):
    """Seeded keyword arguments for the head. The first and last ids are always among the targets."""
    torch.manual_seed(0)
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)
    targets[0], targets[-1] = 0, vocabulary - 1
    return {
        "hidden": torch.randn(tokens, size, device=DEVICE).to(dtype),
        "weight": (torch.randn(vocabulary, size, device=DEVICE) * spread / size**0.5).to(dtype),
        "targets": targets,
        "bias": torch.randn(vocabulary, device=DEVICE).to(dtype) if bias else None,
    }


def eager(hidden, weight, targets, bias=None, *, temperature=1.0, logit_scale=1.0, softcap=None, **_):
    z = torch.nn.functional.linear(hidden, weight, bias)
    z = z.to(torch.promote_types(z.dtype, torch.float32)) * logit_scale
    if softcap is not None:
        z = softcap * torch.tanh(z / softcap)
    z = z / temperature
    log_p = z.log_softmax(-1)
    fields = (
        log_p.gather(-1, targets.clamp(min=0).long()[..., None])[..., 0],
        -(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1),
        z.mean(-1),
        z.argmax(-1) == targets,
        (2 * log_p).logsumexp(-1),
    )
    return TokenScores._make(field.masked_fill(targets == -100, 0) for field in fields)


def exact(hidden, weight, targets, bias=None, **options):
    """`eager` in float64."""
    return eager(hidden.double(), weight.double(), targets, None if bias is None else bias.double(), **options)


def run(head, inputs, loss, train=("hidden", "weight", "bias"), **options):
    """Every output of `head`, and the gradients of `loss(scores)`, by name."""
    leaves = {name: inputs[name].detach() for name in train if inputs[name] is not None}
    leaves = {name: (x.double() if head is exact else x).requires_grad_() for name, x in leaves.items()}
    scores = head(**inputs | leaves, **options)
    gradients = torch.autograd.grad(loss(scores), list(leaves.values()))
    outputs = {name: value.detach() for name, value in scores._asdict().items() if value is not None}
    return outputs | dict(zip(leaves, gradients, strict=True))


def weighted(weights, entropy_weights=None):
    def loss(scores):
        total = (scores.logprobs * weights).sum()
        return total if entropy_weights is None else total + (scores.entropy * entropy_weights).sum()

    return loss


def random_weights(inputs):
    weights = torch.randn(inputs["targets"].shape, device=DEVICE)
    weights.view(-1)[0] = 0
    return weights


def far_apart(rows):
    """A copy whose last row starts past element 2**31. On a CPU the gaps take no memory."""
    stride = (2**31 // (len(rows) - 1) // 64 + 1) * 64
    storage = torch.empty((len(rows) - 1) * stride + rows[0].numel() + 64, dtype=rows.dtype, device=DEVICE)
    return storage.as_strided(rows.shape, (stride, *rows.contiguous().stride()[1:])).copy_(rows)


def error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm().clamp(min=1e-30)).item()


def assert_close(actual, expected, tolerance=1e-5):
    for name, value in actual.items():
        assert value.shape == expected[name].shape, name
        assert error(value, expected[name]) <= tolerance, name
