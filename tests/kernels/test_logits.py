"""`selective_log_softmax` against float64 and TRL."""

import pytest
import torch

from patchkit.kernels.losses.logits import selective_log_softmax

from .reference import DEVICE, assert_close, error

both_backends = pytest.mark.usefixtures("row_backend")


def problem(shape=(2, 3), vocabulary=301, dtype=torch.float32):
    torch.manual_seed(0)
    index = torch.randint(vocabulary, shape, device=DEVICE)
    index.view(-1)[0], index.view(-1)[-1] = 0, vocabulary - 1
    return (3 * torch.randn(*shape, vocabulary, device=DEVICE)).to(dtype), index


def formula(logits, index, temperature=1.0, mask=None, **_):
    log_p = (logits.to(torch.promote_types(logits.dtype, torch.float32)) / temperature).log_softmax(-1)
    fields = log_p.gather(-1, index.long()[..., None])[..., 0], -(log_p.exp() * log_p.clamp(min=-1e30)).sum(-1)
    return fields if mask is None else [field * mask for field in fields]


def run(function, logits, index, scale=1.0, **options):
    logits = logits.detach().requires_grad_()
    logprobs, entropy, *_ = function(logits, index, entropy=True, **options)
    weights = torch.randn(2, *index.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE) * scale
    (gradient,) = torch.autograd.grad((logprobs * weights[0] + entropy * weights[1]).sum(), logits)
    return {"logprobs": logprobs.detach(), "entropy": entropy.detach(), "gradient": gradient}


def check(logits, index, tolerance=1e-5, **options):
    expected = run(formula, logits.double(), index, **options)
    assert_close(run(selective_log_softmax, logits, index, **options), expected, tolerance)


@both_backends
@pytest.mark.parametrize("vocabulary", [1, 2, 257, 4096, 9001])
def test_any_vocabulary(vocabulary, small_tiles):
    check(*problem(vocabulary=vocabulary), temperature=0.7)


@both_backends
@pytest.mark.parametrize("shape", [(), (3,), (2, 1, 2)], ids=str)
def test_any_number_of_dimensions(shape):
    check(*problem(shape))


@both_backends
@pytest.mark.parametrize("shape", [(0,), (2, 0), (0, 2)], ids=str)
def test_no_tokens(shape):
    index = torch.zeros(shape, dtype=torch.long, device=DEVICE)
    check(torch.zeros(*shape, 7, device=DEVICE), index)


@both_backends
@pytest.mark.parametrize("scale", [1.0, 1024.0])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_rounds_only_the_gradient(dtype, scale):
    logits, index = problem(dtype=dtype)
    actual, expected = run(selective_log_softmax, logits, index, scale), run(formula, logits.double(), index, scale)
    assert [value.dtype for value in actual.values()] == [torch.float32, torch.float32, dtype]
    rounding = error(expected["gradient"].to(dtype), expected["gradient"])
    assert error(actual.pop("gradient"), expected["gradient"]) <= 1.1 * rounding
    assert_close(actual, expected)


LAYOUTS = {
    "shifted": lambda x: torch.cat([x, x[:, :1]], dim=1)[:, :-1],
    "narrowed": lambda x: torch.cat([x[..., :3], x, x[..., :2]], dim=2)[..., 3:-2],
    "time-major": lambda x: x.transpose(0, 1).contiguous().transpose(0, 1),
    "vocabulary-major": lambda x: x.transpose(1, 2).contiguous().transpose(1, 2),
    "expanded": lambda x: x[:1].expand_as(x),
}


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
@pytest.mark.parametrize("name", LAYOUTS)
def test_any_strides(name, inplace):
    logits, index = problem(vocabulary=304)
    logits = LAYOUTS[name](logits)
    whole = logits._base.detach()
    before = whole.clone()
    check(logits, index.int().T.contiguous().T, inplace=inplace)
    overwritten = inplace and name not in ("vocabulary-major", "expanded")
    assert (whole != before).sum() == (logits.numel() if overwritten else 0)


def test_sliced_logits_are_read_where_they_lie(row_backend, monkeypatch):
    rows, seen = pytest.importorskip(f"patchkit.kernels.losses.{row_backend}_rows"), []
    summarise = rows.summarise
    monkeypatch.setattr(rows, "summarise", lambda x, *args: (seen.append(x.data_ptr()), summarise(x, *args))[1])
    logits, index = problem()
    selective_log_softmax(logits[:, :-1], index[:, 1:])
    assert seen == [logits.data_ptr()]


@both_backends
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64, torch.float32])
def test_masked_rows_may_hold_anything(dtype):
    logits, index = problem()
    mask = torch.tensor([[1, 0, 1], [0, 0, 0]], device=DEVICE).to(dtype)
    expected = run(formula, logits.double(), index, mask=mask)
    logits[mask == 0], index[mask == 0] = torch.nan, -100
    assert_close(run(selective_log_softmax, logits, index, mask=mask), expected)


@both_backends
def test_extreme_logits():
    logits, index = problem(vocabulary=5000)
    logits = (logits * 4).round() / 4 - 1e4
    logits[..., :4500] = -torch.inf
    check(logits, index % 500 + 4500)


@both_backends
def test_an_unchecked_id_outside_the_vocabulary_gives_nan_in_its_own_row():
    logits, index = problem()
    expected = run(formula, logits.double(), index)
    index[0] = torch.tensor([-1, 301, 2**32 + 5])
    actual = run(selective_log_softmax, logits, index, check_targets=False)
    assert all(value[0].isnan().all() for value in actual.values())
    assert_close(*({name: value[1] for name, value in result.items()} for result in (actual, expected)))


@both_backends
@pytest.mark.parametrize("field", [0, 1])
def test_backward_twice_from_one_edited_field(field):
    logits, index = problem()
    logits.requires_grad_()
    gradients = []
    for function in selective_log_softmax, formula:
        values = function(logits, index, entropy=True)[field]
        values[0, 1] = 0
        torch.autograd.grad(values.sum() * 5, logits, retain_graph=True)
        gradients += torch.autograd.grad(values.sum() * -2, logits)
    assert error(*gradients) <= 1e-5


@both_backends
def test_overwritten_logits_are_never_read_again():
    logits, index = problem()
    logits.requires_grad_()
    loss = selective_log_softmax(logits * 1, index, inplace=True).logprobs.sum()
    loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="a second one needs inplace=False"):
        loss.backward()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):  # tanh needs its own output
        selective_log_softmax(logits.tanh(), index, inplace=True).logprobs.sum().backward()


@both_backends
def test_a_second_derivative_is_refused():
    logits, index = problem()
    loss = selective_log_softmax(logits.requires_grad_(), index).logprobs.sum()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(loss, logits, create_graph=True)[0].square().sum().backward()


@both_backends
def test_matches_trl():
    utils = pytest.importorskip("trl.trainer.utils")

    def trl(logits, index, **_):
        return utils.selective_log_softmax(logits / 0.7, index), utils.entropy_from_logits(logits / 0.7)

    logits, index = problem()
    assert_close(run(selective_log_softmax, logits, index, temperature=0.7), run(trl, logits.double(), index))


@both_backends
def test_strides_past_two_to_the_31():
    logits, index = problem((3, 3), dtype=torch.float16)
    storage = torch.empty(2**31 + 2**14, dtype=torch.float16, device=DEVICE)  # on a CPU the gaps take no memory
    for strides in (2**30 + 64, 320, 1), (320, 2**30 + 64, 1):
        check(storage.as_strided(logits.shape, strides).copy_(logits), index, 1e-3, inplace=True)


@pytest.mark.gpu
@pytest.mark.parametrize("vocabulary", [151936, 151665])
def test_logits_past_two_to_the_31(vocabulary):
    logits = torch.randn(2, 7101, vocabulary, dtype=torch.bfloat16, device=DEVICE)[:, :-1].requires_grad_()
    index = torch.randint(vocabulary, (2, 7100), device=DEVICE)
    logprobs = selective_log_softmax(logits, index).logprobs
    (gradient,) = torch.autograd.grad(logprobs.sum(), logits)
    last = logits[-1, -4:].detach().double().requires_grad_()
    expected = formula(last, index[-1, -4:])[0]
    assert error(logprobs[-1, -4:], expected) <= 1e-6
    assert error(gradient[-1, -4:], torch.autograd.grad(expected.sum(), last)[0]) <= 4e-3


@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"logits": [1.0]}, TypeError, "logits must be a tensor, not list"),
        ({"logits": torch.zeros(2, 3, 5).double()}, TypeError, "one of torch.float32, torch.bfloat16, torch.float16"),
        ({"logits": torch.zeros(2, 3, 0)}, ValueError, "a vocabulary above 0"),
        ({"index": torch.zeros(2, 3)}, TypeError, "one of torch.int64, torch.int32"),
        ({"index": torch.zeros(2, 3, 4).long()}, ValueError, r"index must have shape \[2, 3\], but has \[2, 3, 4\]"),
        ({"index": torch.full((2, 3), 5)}, ValueError, r"in \[0, 5\) or be masked, but 6 .* the first is 5"),
        ({"mask": torch.ones(2)}, ValueError, r"mask must have shape \[2, 3\]"),
        ({"mask": torch.ones(2, 3, device="meta")}, ValueError, "mask is on meta, but logits is on cpu"),
        ({"temperature": 0}, ValueError, "temperature must be finite and positive"),
    ],
)
def test_bad_arguments(change, kind, message):
    with pytest.raises(kind, match=message):
        selective_log_softmax(**{"logits": torch.zeros(2, 3, 5), "index": torch.zeros(2, 3).long()} | change)
