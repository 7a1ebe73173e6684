"""The experts' grouped kernels against float64, one expert at a time."""

from collections import deque

import pytest
import torch

pytest.importorskip("triton")

from patchkit.kernels.experts import by_hand, configurations, formulas, order
from patchkit.kernels.experts.configurations import Configuration, Tile
from patchkit.kernels.experts.stacks import Activation, Gradients, Stack, Trained, address_of
from patchkit.kernels.precompile import precompiling
from tests.support import ROOT, extended, run

from .reference import DEVICE, assert_close

TOLERANCES = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.2e-2}
SILU, CLAMPED = Activation("silu"), Activation("clamped", True, 1.702, 1.5)


class Problem:
    """With more experts than slots, the second gets no token."""

    def __init__(
        self,
        tokens=11,
        experts=4,
        slots=2,
        width=24,
        inner=40,
        activation=SILU,
        dtype=torch.float32,
        stored=None,
        transposed=False,
        biases=False,
        ranks=(0, 0),
    ):
        torch.manual_seed(0)

        def new(*shape):
            return torch.randn(shape, device=DEVICE)

        def stack(outputs, inputs, rank):
            weight = new(experts, inputs, outputs).mT if transposed else new(experts, outputs, inputs)
            weight = weight.mul_(inputs**-0.5).to(stored or dtype)
            a, b = new(experts, rank, inputs) * inputs**-0.5, (new(outputs, rank, experts) / rank).permute(2, 0, 1)
            bias = new(experts, outputs).to(weight.dtype) if biases else None
            return Stack(weight, address_of(weight), bias, *((a, b, 0.7) if rank else ()))

        scores = new(tokens, experts) + torch.linspace(2, 0, experts, device=DEVICE)
        scores[:, 1:2] = -torch.inf
        self.x, self.grad = new(tokens, width).to(dtype), new(tokens, width).to(dtype)
        self.chosen, self.gains = scores.topk(slots).indices, new(tokens, slots).softmax(1)
        self.stacks = stack(inner * (1 + activation.is_gated), width, ranks[0]), stack(width, inner, ranks[1])
        self.activation, self.trained = activation, tuple(Trained(True, biases, rank > 0) for rank in ranks)

    @property
    def described(self):
        """The kernels must find each weight by its address."""
        return *(stack._replace(weight=stack.weight.to("meta")) for stack in self.stacks), self.activation

    def forward(self, tape, work=by_hand.forward):
        return work(self.x, self.chosen, self.gains, *self.described, tape)

    def backward(self, tape, overwrites=True):
        x, gains, *stacks = by_hand.backward(self.grad, *self.described, tape, self.trained, overwrites)
        return {"x": x, "gains": gains} | named(stacks)

    def found(self):
        return {"out": self.forward(tape := [])} | self.backward(tape)

    def expected(self, dtype=torch.float64):
        tensors = {"x": self.x, "gains": self.gains} | named(self.stacks)
        leaves = {name: x.to(dtype).detach().requires_grad_() for name, x in tensors.items()}
        up, down = (
            stack._replace(**{field: leaves.get(f"{side} {field}") for field in Gradients._fields})
            for side, stack in zip(("up", "down"), self.stacks, strict=True)
        )
        out = formulas.routed(leaves["x"], self.chosen, leaves["gains"], up, down, self.activation)
        grads = torch.autograd.grad(out, list(leaves.values()), self.grad.to(dtype))
        return {"out": out.detach()} | dict(zip(leaves, grads, strict=True))

    def compile(self):
        if DEVICE == "cuda":
            with precompiling():
                self.found()
        return self

    def check(self):
        found, expected = self.compile().found(), self.expected()
        assert found.keys() == expected.keys()
        for name, x in found.items():
            assert_close({name: x}, expected, max(TOLERANCES[self.x.dtype], TOLERANCES[x.dtype]))
        assert found["out"].dtype == found["x"].dtype == self.x.dtype and found["gains"].dtype == torch.float32
        for name, x in named(self.stacks).items():
            assert found[name].dtype == x.dtype and strides(found[name]) == strides(x), name
            assert len(x) <= self.chosen.shape[1] or not found[name][1].any(), name


def named(stacks):
    sides = zip(("up", "down"), stacks, strict=True)
    tensors = {f"{side} {field}": getattr(stack, field) for side, stack in sides for field in Gradients._fields}
    return {name: x for name, x in tensors.items() if x is not None}


def strides(x):
    return [stride for stride, size in zip(x.stride(), x.shape, strict=True) if size > 1]


def assert_same(first, second):
    for name, x in first.items():
        assert torch.equal(x, second[name]), name


@pytest.fixture(autouse=True)
def new_memory_is_nan():
    was = torch.are_deterministic_algorithms_enabled()
    torch.use_deterministic_algorithms(was or DEVICE == "cpu")
    yield
    torch.use_deterministic_algorithms(was)


QWEN = {"dtype": torch.bfloat16, "ranks": (32, 16)}
GPT_OSS = {"activation": CLAMPED, "transposed": True, "biases": True, "ranks": (4, 3)}
FORMS = {
    "qwen": QWEN,
    "gpt-oss": GPT_OSS,
    "cast": {
        "activation": Activation("gelu_tanh"),
        "dtype": torch.float16,
        "stored": torch.float32,
        "transposed": True,
    },
    "ungated": {"activation": Activation("relu2"), "experts": 1, "slots": 1, "tokens": 1, "ranks": (0, 1)},
}
MORE_FORMS = {
    "odd": {"activation": Activation("gelu", True), "width": 7, "inner": 5, "biases": True, "ranks": (136, 0)},
    "halves": {"activation": CLAMPED._replace(interleaved=False), "stored": torch.bfloat16},
    "many": {"experts": 512, "slots": 10, "tokens": 3, "width": 16, "inner": 8},
}


@pytest.mark.parametrize("form", [*FORMS, *map(extended, MORE_FORMS)])
def test_results_and_gradients(form):
    Problem(**(FORMS | MORE_FORMS)[form]).check()


@pytest.mark.parametrize("form", [{"dtype": torch.bfloat16}, extended(QWEN), extended(GPT_OSS)])
def test_many_ragged_tiles(form, monkeypatch):
    """The first expert has over 8 tiles of rows, and the last tiles are of both heights."""
    monkeypatch.setattr(configurations, "INTERPRETED", Configuration(*[Tile(32, 32, 16, 1, 1, heights=2)] * 7))
    tokens = 300 if DEVICE == "cpu" else 1180
    problem = Problem(tokens=tokens, experts=3, slots=1, width=40, inner=36, **form)
    problem.chosen[:] = 2 * (torch.arange(tokens, device=DEVICE)[:, None] % 12 == 0)
    problem.check()


@pytest.mark.parametrize(
    ("tokens", "slots", "experts"), [(1, 1, 1), (300, 3, 5), (70, 10, 512), extended(4500, 8, 128)]
)
def test_the_sort_is_stable(tokens, slots, experts, monkeypatch):
    monkeypatch.setattr(order, "_MOST_PROGRAMS", 20 if tokens < 1000 else order._MOST_PROGRAMS)
    chosen = (torch.rand(tokens, slots, device=DEVICE) ** 3 * experts).long()
    found, (values, pairs) = order.sort(chosen, experts), chosen.flatten().sort(stable=True)
    assert torch.equal(found.pairs.long(), pairs)
    starts = torch.searchsorted(values, torch.arange(experts + 1, device=DEVICE))
    assert torch.equal(found.table[: experts + 1].long(), starts)
    assert ((starts.diff() + 15) // 16).sum() <= order.most_tiles(found, 16)


def test_no_tokens():
    found = Problem(tokens=0, **GPT_OSS).compile().found()
    assert found["out"].shape == found["x"].shape == (0, 24) and not any(x.any() for x in found.values())


def test_a_tape_changes_nothing_and_serves_twice():
    problem = Problem(**QWEN)
    expected = problem.compile().found()
    assert torch.equal(problem.forward(deque(maxlen=0)), expected["out"])
    problem.forward(tape := [], by_hand.record)
    kept = [x.shape[1:] for x in tape if x is not problem.x and x is not problem.gains]
    assert kept == [(32,), (), (80,)]
    assert_same(problem.backward(list(tape), overwrites=False), expected)
    assert_same(problem.backward(tape), expected)
    assert not tape


@pytest.mark.parametrize("trained", [Trained(), Trained(adapter=True), Trained(bias=True)])
def test_only_what_is_trained_gets_a_gradient(trained):
    problem = Problem(**GPT_OSS)
    problem.trained = trained, trained
    found = problem.compile().found()
    assert len(found) == 3 + 2 * trained.bias + 4 * trained.adapter
    assert_close(found, problem.expected())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_nan_stays_with_its_token_and_experts():
    problem = Problem(**GPT_OSS)
    problem.chosen[:] = torch.tensor([0, 3])
    problem.chosen[0, 1] = 2
    clean = problem.compile().found()
    problem.x[0], problem.grad[0] = torch.nan, torch.inf
    spoilt = problem.found()
    assert spoilt["out"][0].isnan().all()
    for name, x in spoilt.items():
        others = slice(1, None) if name in ("out", "x", "gains") else [1, 3]
        assert torch.equal(x[others], clean[name][others]), name


@pytest.mark.extended
def test_the_compiler_makes_sound_code_for_hopper():
    output = run([ROOT / "tools" / "check_hopper.py", "--heads", "--parts", "experts"]).stdout
    assert "experts_product_kernel: sound\n" in output and "experts_outer_kernel: sound\n" in output


@pytest.mark.extended
@pytest.mark.parametrize("target", ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_120", "gfx942"])
def test_every_form_compiles_and_fits(target):
    output = run([ROOT / "tools" / "compile_kernels.py", "--targets", target, "--parts", "experts"]).stdout
    assert f"{target} experts_product_kernel: " in output


REAL = {  # with fewer experts, and as many rows for each
    "qwen": QWEN | {"experts": 12, "slots": 8, "width": 2048, "inner": 768, "tokens": 400},
    "gpt-oss": GPT_OSS
    | {"experts": 3, "width": 2880, "inner": 2880, "tokens": 560, "ranks": (16, 16), "dtype": torch.bfloat16}
    | {"activation": CLAMPED._replace(limit=7.0)},
}


@pytest.mark.gpu
@pytest.mark.parametrize("form", REAL)
def test_real_shapes_in_a_graph_that_serves_other_weights_and_choices(form):
    problem = Problem(**REAL[form])
    problem.check()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = problem.found()
    problem.stacks = [stack._replace(weight=-stack.weight) for stack in problem.stacks]
    for stack in problem.stacks:
        stack.address.copy_(address_of(stack.weight))
    problem.chosen.add_(1).remainder_(REAL[form]["experts"])
    graph.replay()
    assert_same(replayed, problem.found())
