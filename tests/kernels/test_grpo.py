"""GRPO: the formula against TRL's trainer, and the kernels and the fused head against the formula in float64."""

import collections
import types

import pytest
import torch

from patchkit.kernels.losses.grpo import grpo_loss, linear_grpo_loss
from patchkit.kernels.losses.grpo_formula import grpo_compute_loss
from patchkit.kernels.losses.modules import GRPOLoss, LinearGRPOLoss

from .reference import DEVICE, assert_close, error, exact, problem

LOSS_TYPES = ["grpo", "bnpo", "dr_grpo", "dapo", "cispo", "sapo", "luspo", "vespo"]
CLIPPING = [*LOSS_TYPES[:4], "luspo"]
B, T, V = 4, 5, 37

both_backends = pytest.mark.usefixtures("row_backend")


class Batch:
    """Off-policy, with ratios on both sides of every bound. One row is masked, and one has a hole."""

    def __init__(self, dtype=torch.float32, vocabulary=V):
        self.head = problem(B * T, 8, vocabulary, dtype, bias=True)
        self.head |= {"hidden": self.head["hidden"].view(B, T, 8), "targets": self.head["targets"].view(B, T)}
        self.targets = self.head["targets"]
        self.logits = torch.nn.functional.linear(*(self.head[name] for name in ("hidden", "weight", "bias")))
        self.logprobs = exact(**self.head).logprobs
        noise = torch.randn(5, B, T, generator=torch.Generator().manual_seed(2)).to(DEVICE)
        with torch.device(DEVICE):
            self.mask = torch.tensor([[1, 1, 1, 1, 1], [1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 0, 0]])
            self.advantages = torch.tensor([0.6, -0.7, -0.4, -1.1])
            drift = torch.tensor([[0.3], [0.1], [0.0], [0.6]]) + 0.3 * (noise[0] - noise[0].mean(1, keepdim=True))
        drift[1, 0], drift[1, 2] = -1.7, -0.4  # the first is below CISPO's ceiling
        self.options = {
            "old_logprobs": self.logprobs.float() - drift,
            "ref_logprobs": self.logprobs.float() + 0.5 * noise[1],
            "beta": 0.1,
            "max_completion_length": 7,
        }
        self.token_advantages, self.upstream = noise[2], noise[3]
        self.vllm_ratio = (0.2 * noise[4]).exp()
        self.vllm_ratio[0, 1] = 0


# Each change to `Batch.options`, and the loss types whose gradient it must move.
def changes(batch):
    return {
        "none": ({}, []),
        "on-policy": ({"old_logprobs": None}, LOSS_TYPES),
        "no-kl": ({"beta": 0.0}, LOSS_TYPES),
        "biased-kl": ({"use_bias_correction_kl": False}, LOSS_TYPES),
        "sequence": ({"importance_sampling_level": "sequence"}, LOSS_TYPES[:-1]),
        "epsilon-low": ({"epsilon_low": 0.6, "epsilon_high": 0.2}, CLIPPING),
        "epsilon-high": ({"epsilon_high": 1.5}, [*CLIPPING, "cispo"]),
        "delta": ({"delta": 1.5}, CLIPPING),
        "low-delta": ({"delta": 1.1, "importance_sampling_level": "sequence"}, LOSS_TYPES[:-1]),
        "sapo-pos": ({"sapo_temperature_pos": 2.0}, ["sapo"]),
        "sapo-neg": ({"sapo_temperature_neg": 3.0}, ["sapo"]),
        "vespo-k-pos": ({"vespo_k_pos": 1.0}, ["vespo"]),
        "vespo-k-neg": ({"vespo_k_neg": 1.0}, ["vespo"]),
        "vespo-lambda-pos": ({"vespo_lambda_pos": 0.5}, ["vespo"]),
        "vespo-lambda-neg": ({"vespo_lambda_neg": 0.0}, ["vespo"]),
        "length": ({"max_completion_length": 9}, ["dr_grpo"]),
        "items": ({"num_items_in_batch": torch.tensor(31, device=DEVICE)}, ["dapo", "cispo", "vespo"]),
        "vllm-token": ({"vllm_ratio": batch.vllm_ratio}, LOSS_TYPES),
        "vllm-sequence": ({"vllm_ratio": batch.vllm_ratio[:, 0]}, LOSS_TYPES),
        "token-advantages": ({"advantages": batch.token_advantages}, LOSS_TYPES),
        "gspo-token": (
            {"advantages": batch.token_advantages, "importance_sampling_level": "sequence", "epsilon_high": 0.7},
            LOSS_TYPES,
        ),
    }


def trl_loss(logprobs, advantages, mask, *, old_logprobs, ref_logprobs, vllm_ratio=None, **options):
    """`GRPOTrainer._compute_loss` itself, on a trainer that has only what it reads, and TRL's own defaults."""
    from trl import GRPOConfig, GRPOTrainer

    defaults = {name: field.default for name, field in GRPOConfig.__dataclass_fields__.items()}
    args = types.SimpleNamespace(**defaults | options | {"steps_per_generation": 1})
    trainer = object.__new__(GRPOTrainer)
    vars(trainer).update(
        vars(args),
        args=args,
        epsilon_low=options.get("epsilon_low", args.epsilon),
        epsilon_high=args.epsilon_high or args.epsilon,
        use_vllm=vllm_ratio is not None,
        model=torch.nn.Identity(),
        accelerator=types.SimpleNamespace(
            num_processes=1, device=DEVICE, gather=lambda x: x, reduce=lambda x, reduction: x
        ),
        current_gradient_accumulation_steps=1,
        aux_loss_enabled=False,
        _entropy_bonus_enabled=False,
        _metrics={"train": collections.defaultdict(list)},
        _get_per_token_logps_and_entropies=lambda *_, **__: (logprobs, torch.zeros_like(logprobs), None),
    )
    inputs = dict.fromkeys(["prompt_ids", "prompt_mask", "completion_ids", "completion_mask"], mask) | {
        "advantages": advantages.double(),
        "old_per_token_logps": None if old_logprobs is None else old_logprobs.double(),
        "ref_per_token_logps": ref_logprobs.double(),
        "num_items_in_batch": options.get("num_items_in_batch", mask.sum()).double(),
    }
    if vllm_ratio is not None:  # the sampler's log-probs from which TRL gets this ratio; it masks those that are 0
        log_ratio = vllm_ratio.double().clamp(min=1e-3).log()
        if vllm_ratio.ndim == 1:
            log_ratio = (log_ratio / mask.sum(1).clamp(min=1))[:, None]
        inputs["sampling_per_token_logps"] = old_logprobs - log_ratio
        trainer.vllm_importance_sampling_mode = "sequence_mask" if vllm_ratio.ndim == 1 else "token_mask"
        trainer.vllm_importance_sampling_clip_min = 0.01
    loss, logged = trainer._compute_loss(None, inputs), trainer._metrics["train"]
    names = {"kl": "kl", "clip_ratio/region_mean": "clip_ratio", "cispo_clip_ratio": "clip_ratio"}
    return loss, {ours: loss.new_tensor(logged[theirs][0]) for theirs, ours in names.items() if theirs in logged}


def run(function, leaves, batch, scale=1.0, **options):
    """The loss, its metrics and its gradients, by name. An unreduced loss gets a gradient for each token."""
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    options = {"advantages": batch.advantages, "mask": batch.mask} | batch.options | options
    loss, metrics = function(**leaves, **options)
    upstream = batch.upstream if loss.ndim else torch.ones((), device=DEVICE)
    gradients = torch.autograd.grad(loss, list(leaves.values()), (upstream * scale).to(loss.dtype))
    assert not any(value.requires_grad for value in metrics.values())
    return {"loss": loss.detach()} | metrics | dict(zip(leaves, gradients, strict=True))


def float64(logits, targets, mask, temperature=1.0, inplace=False, **options):
    logits, kept = logits[:, : targets.shape[1]].double(), torch.ones_like(targets) if mask is None else mask
    logprobs = (logits / temperature).log_softmax(2).gather(2, targets.long()[..., None])[..., 0]
    loss, metrics = grpo_compute_loss(logprobs, mask=mask, **options)
    return loss, metrics | {"mean_logit": (logits.detach().mean(2) * kept).sum() / kept.sum().clamp(min=1)}


def linear_float64(hidden, weight, bias, logit_scale=1.0, softcap=None, **options):
    logits = torch.nn.functional.linear(hidden.double(), weight.double(), bias.double()) * logit_scale
    return float64(logits if softcap is None else softcap * (logits / softcap).tanh(), **options)


def check(batch, tolerance=1e-5, **options):
    options = {"targets": batch.targets} | options
    expected = run(float64, {"logits": batch.logits.double()}, batch, **options)
    actual = run(grpo_loss, {"logits": batch.logits}, batch, **options)
    assert actual.keys() == expected.keys()
    assert_close(actual, expected, tolerance)
    return actual


def check_linear(batch, train=("hidden", "weight", "bias"), **options):
    leaves = {name: batch.head[name] for name in train}
    options = {name: x for name, x in batch.head.items() if name not in train} | options
    expected = run(linear_float64, {name: x.double() for name, x in leaves.items()}, batch, **options)
    actual = run(linear_grpo_loss, leaves, batch, **options)
    assert actual.keys() == expected.keys()
    assert_close(actual, expected)


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_the_formula_matches_trl_option_by_option(loss_type):
    pytest.importorskip("trl", "1.20")
    batch = Batch()
    leaves = {"logprobs": batch.logprobs}
    plain = run(trl_loss, leaves, batch, loss_type=loss_type)
    for name, (change, moved) in changes(batch).items():
        expected = run(trl_loss, leaves, batch, loss_type=loss_type, **change)
        actual = run(grpo_compute_loss, leaves, batch, loss_type=loss_type, **change)
        assert (error(expected["logprobs"], plain["logprobs"]) > 1e-3) == (loss_type in moved), name
        for key, value in expected.items():  # TRL keeps some constants in float32
            assert error(actual[key], value) <= 1e-6, (name, key)


def test_the_formulas_own_metrics_and_unreduced_losses():
    batch = Batch()
    result = run(grpo_compute_loss, {"logprobs": batch.logprobs}, batch, reduce=False)
    kept = batch.logprobs[batch.mask == 1]
    assert result["completion_length"] == 11 / 4
    torch.testing.assert_close([result["logprob_mean"], result["logprob_std"]], [kept.mean(), kept.std(correction=0)])
    assert not result["loss"][batch.mask == 0].any()
    mean = run(grpo_compute_loss, {"logprobs": batch.logprobs}, batch, loss_type="bnpo")["loss"]
    torch.testing.assert_close(result["loss"].sum() / 11, mean)


@pytest.mark.parametrize("loss_type", ["dr_grpo", "cispo", "sapo", "vespo"])
def test_the_formula_compiles_whole(loss_type):
    torch.compiler.reset()
    batch = Batch()
    options = {"loss_type": loss_type, "delta": 1.5, "vllm_ratio": batch.vllm_ratio[:, 0], "num_items_in_batch": 9}
    options |= {"importance_sampling_level": "sequence" if loss_type == "dr_grpo" else "token"}
    compiled = torch.compile(grpo_compute_loss, fullgraph=True, dynamic=True, backend="eager")
    assert_close(*(run(f, {"logprobs": batch.logprobs}, batch, **options) for f in (compiled, grpo_compute_loss)))


@both_backends
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_logits_match_float64_option_by_option(loss_type):
    batch = Batch()
    for name, (change, moved) in changes(batch).items():
        # The other clipping losses differ from "grpo" only in what they divide by.
        if name in ("none", "items", "sequence") or (loss_type in moved and loss_type not in CLIPPING[1:]):
            check(batch, loss_type=loss_type, **change)


@both_backends
@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", ["grpo", "vespo"])
def test_unreduced_losses_take_a_gradient_for_each_token(loss_type, level):
    batch = Batch()
    check(batch, loss_type=loss_type, importance_sampling_level=level, vllm_ratio=batch.vllm_ratio, reduce=False)


@both_backends
def test_sequences_and_batches_longer_than_a_block(monkeypatch):
    monkeypatch.setitem(pytest.importorskip("patchkit.kernels.losses.grpo_triton").LAUNCH, "BLOCK", 2)
    check(Batch(), importance_sampling_level="sequence", num_items_in_batch=17.5)


@both_backends
def test_only_what_is_required():
    batch = Batch()
    batch.options = {}
    assert "kl" not in check(batch, mask=None, temperature=0.7)


@both_backends
@pytest.mark.parametrize("inplace", [False, True])
def test_one_position_more_and_any_strides(inplace):
    batch = Batch()
    batch.logits = torch.cat([batch.logits, batch.logits[:, :2]], dim=1)[:, :-1]
    batch.upstream = batch.upstream[:1].expand(B, T)
    strided = {"targets": batch.targets.int(), "mask": batch.mask.bool(), "advantages": batch.token_advantages}
    strided |= {"vllm_ratio": batch.vllm_ratio} | {name: batch.options[name] for name in list(batch.options)[:2]}
    strided = {name: x.T.contiguous().T for name, x in strided.items()}
    before = {name: x.clone() for name, x in (strided | {"logits": batch.logits}).items()}
    gradient = check(batch, inplace=inplace, reduce=False, **strided)["logits"]
    assert torch.equal(batch.logits, gradient if inplace else before["logits"])
    assert all(torch.equal(x, before[name]) for name, x in strided.items())


@both_backends
@pytest.mark.parametrize("reduce", [True, False])
def test_backward_twice_with_any_scalar(reduce):
    batch = Batch()
    logits, gradients = batch.logits.requires_grad_(), []
    for function in grpo_loss, float64:
        loss, _ = function(logits, batch.targets, advantages=batch.advantages, mask=batch.mask, reduce=reduce)
        loss *= 3
        assert not torch.autograd.grad(loss.sum() * 0, logits, retain_graph=True)[0].any()
        gradients += torch.autograd.grad(loss.sum() * -2, logits)
    assert error(*gradients) <= 1e-5


@both_backends
def test_float16_under_a_loss_scale():
    batch = Batch(torch.float16)
    check(batch, 1e-3, scale=65536.0, num_items_in_batch=100_000)
    overflowed = run(grpo_loss, {"logits": batch.logits}, batch, scale=torch.inf, targets=batch.targets)
    assert not overflowed["logits"].isfinite().all()


@both_backends
@pytest.mark.parametrize("loss_type", ["grpo", "dapo", "vespo"])
@pytest.mark.parametrize("everything", [False, True])
def test_masked_tokens_may_hold_anything(everything, loss_type, monkeypatch):
    batch = Batch()
    batch.mask *= not everything
    options = {"loss_type": loss_type, "advantages": batch.token_advantages, "vllm_ratio": batch.vllm_ratio}
    options |= {"targets": batch.targets}
    head = {name: batch.head[name] for name in ("hidden", "weight", "bias")}
    expected = run(float64, {"logits": batch.logits}, batch, **options) | run(linear_float64, head, batch, **options)
    for x in batch.logits, head["hidden"], batch.token_advantages, batch.vllm_ratio, *list(batch.options.values())[:2]:
        x[batch.mask == 0] = torch.nan
    batch.targets[batch.mask == 0] = -7
    for function, leaves in (grpo_loss, {"logits": batch.logits}), (linear_grpo_loss, head):
        actual = run(function, leaves, batch, **options)
        assert_close(actual, expected)
        assert any(value.any() for value in actual.values()) != everything


@both_backends
@pytest.mark.parametrize("shape", [(0, 3), (2, 0)], ids=str)
def test_no_tokens(shape):
    logits = torch.zeros(*shape, V, device=DEVICE, requires_grad=True)
    loss, metrics = grpo_loss(logits, logits[..., 0].long(), rewards=torch.ones(shape[0], device=DEVICE), group_size=2)
    loss.backward()
    assert loss == 0
    assert not any(metrics.values())


@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_the_fused_head_matches_float64_option_by_option(loss_type, torch_path):
    batch = Batch()
    for change, _ in changes(batch).values():
        check_linear(batch, loss_type=loss_type, **change)


@pytest.mark.parametrize("train", [["hidden"], ["hidden", "weight", "bias"]])
@pytest.mark.parametrize("reduce", [True, False])
def test_the_fused_head_in_small_tiles_with_every_transform(reduce, train, backend, small_tiles):
    check_linear(Batch(vocabulary=300), train, reduce=reduce, scale=-2.0, temperature=0.7, logit_scale=1.3, softcap=4.0)


@pytest.mark.parametrize("level", ["token", "sequence"])
@pytest.mark.parametrize("loss_type", LOSS_TYPES)
def test_on_policy_a_trained_head_builds_its_logits_once(loss_type, level, torch_path, recomputations):
    batch = Batch()
    options = {"loss_type": loss_type, "importance_sampling_level": level, "vllm_ratio": batch.vllm_ratio}
    check_linear(batch, scale=1 / 3, old_logprobs=None, beta=0.0, **options)
    assert not recomputations


@pytest.mark.parametrize("linear", [False, True])
def test_other_policies_as_hidden_states(linear, torch_path):
    batch = Batch()
    transform = {"temperature": 0.7} | ({"logit_scale": 1.3, "softcap": 4.0} if linear else {})
    pad = torch.nn.functional.pad  # a reference with another hidden size, a wider head and no bias
    ref = {"hidden": pad(batch.head["hidden"], (0, 4)), "weight": pad(batch.head["weight"], (0, 4, 0, 3)), "bias": None}
    ref["targets"] = batch.targets
    old = batch.head | {"hidden": (batch.head["hidden"] * 1.1).requires_grad_()}
    policies = {"ref": ref, "old": old}
    logprobs = {f"{name}_logprobs": exact(**head, **transform).logprobs for name, head in policies.items()}
    heads = {f"{name}_{part}": head[part] for name, head in policies.items() for part in ("hidden", "weight", "bias")}
    leaves = {name: batch.head[name] for name in ("hidden", "weight", "bias")} if linear else {"logits": batch.logits}
    results = [
        run(linear_grpo_loss if linear else grpo_loss, leaves, batch, targets=batch.targets, **transform, **given)
        for given in (heads | dict.fromkeys(logprobs), logprobs)
    ]
    assert_close(*results)


@pytest.mark.parametrize("scale_rewards", ["group", "batch", "none"])
@pytest.mark.parametrize("rewards", [[1, 4, 0, 2, 2, 2], [0.5, torch.nan, 2, torch.nan, torch.nan, 3]], ids=str)
def test_rewards_become_advantages(rewards, scale_rewards, torch_path):
    rewards = torch.tensor(rewards, device=DEVICE)
    expected = torch.zeros(6, dtype=torch.float64, device=DEVICE)
    known = rewards.isfinite().nonzero()[:, 0]
    for row in known:
        group = rewards[known[known // 3 == row // 3]].double()
        pool = group if scale_rewards == "group" else rewards[known].double()
        if len(group) > 1:
            expected[row] = (rewards[row] - group.mean()) / (1 if scale_rewards == "none" else pool.std() + 1e-4)
    logits = torch.zeros(6, 1, V, device=DEVICE)
    options = {"rewards": rewards, "group_size": 3, "scale_rewards": scale_rewards, "reduce": False}
    assert error(grpo_loss(logits, logits[..., 0].long(), **options).loss[:, 0], -expected) <= 1e-6


def test_the_modules_hold_options_that_a_call_may_override(torch_path):
    batch = Batch()
    head = batch.head["hidden"], batch.head["weight"]
    for module, function, first in (GRPOLoss, grpo_loss, [batch.logits]), (LinearGRPOLoss, linear_grpo_loss, head):
        args = *first, batch.targets
        options = batch.options | {"advantages": batch.advantages, "mask": batch.mask}
        criterion = module(loss_type="sapo", temperature=0.7, beta=0.5)
        expected = function(*args, loss_type="sapo", temperature=0.7, **options)
        torch.testing.assert_close(criterion(*args, **options), expected)
        assert "loss_type='sapo'" in repr(criterion)
        with pytest.raises(TypeError, match=r"unknown option epsilon; the options are .*epsilon_low"):
            module(epsilon=0.1)


@pytest.mark.gpu
def test_logits_past_two_to_the_31():
    logits = torch.randn(28, 513, 151936, dtype=torch.bfloat16, device=DEVICE)
    targets, advantages = torch.randint(151936, (28, 512), device=DEVICE), torch.ones(28, device=DEVICE)
    last = logits[-1:].double().requires_grad_()
    (expected,) = torch.autograd.grad(float64(last, targets[-1:], None, advantages=advantages[-1:])[0] / 28, last)
    loss, _ = grpo_loss(logits.requires_grad_(), targets, advantages=advantages, inplace=True)
    assert error(torch.autograd.grad(loss, logits)[0][-1:], expected) <= 4e-3


ONES = torch.ones(2, 3)


@pytest.mark.parametrize("linear", [False, True])
@pytest.mark.parametrize(
    ("change", "kind", "message"),
    [
        ({"loss_type": "ppo"}, ValueError, "one of " + ", ".join(LOSS_TYPES)),
        ({"importance_sampling_level": "batch"}, ValueError, "must be token or sequence"),
        ({"epsilon": 0.1}, TypeError, "unknown option epsilon; the options are .*temperature.*epsilon_low"),
        ({"epsilon_high": -1}, ValueError, "must be at least 0"),
        ({"beta": 0.1}, ValueError, "needs the reference"),
        ({"beta": None}, TypeError, "beta must be a Python number"),
        ({"reduce": "none"}, TypeError, "reduce must be True or False"),
        ({"delta": 0}, ValueError, "delta must be positive"),
        ({"loss_type": "dr_grpo"}, ValueError, "needs a positive max_completion_length"),
        ({"temperature": 0}, ValueError, "temperature must be finite and positive"),
        ({"targets": torch.full((2, 3), -100)}, ValueError, r"in \[0, 5\) or be masked, but 6"),
        ({"targets": torch.zeros(2, 5).long()}, ValueError, "must have shape"),
        ({"mask": torch.ones(2)}, ValueError, r"mask must have shape \[2, 3\]"),
        ({"advantages": torch.ones(3)}, ValueError, r"advantages must have shape \[2\] or \[2, 1\] or \[2, 3\]"),
        ({"vllm_ratio": torch.ones(3)}, ValueError, r"vllm_ratio must have shape \[2\] or"),
        ({"old_logprobs": torch.ones(2)}, ValueError, r"old_logprobs must have shape \[2, 3\]"),
        ({"ref_logprobs": ONES.to("meta")}, ValueError, "ref_logprobs is on meta"),
        ({"num_items_in_batch": ONES}, ValueError, r"num_items_in_batch must have shape \[\]"),
        ({"advantages": None}, ValueError, "either advantages, or rewards and a group_size"),
        ({"rewards": torch.ones(2)}, ValueError, "either advantages, or rewards and a group_size"),
        ({"advantages": None, "rewards": torch.ones(2), "group_size": 3}, ValueError, "divides 2 rewards"),
        (
            {"advantages": None, "rewards": torch.ones(2), "group_size": 2, "scale_rewards": True},
            ValueError,
            "one of group, batch, none",
        ),
        ({"ref_hidden": torch.ones(2, 3, 3)}, ValueError, "either ref_logprobs, or both ref_hidden and ref_weight"),
        ({"old_hidden": torch.ones(2, 3, 4), "old_weight": ONES}, ValueError, r"old_hidden.*must be \[..., 3\]"),
    ],
)
def test_bad_arguments(change, kind, message, linear):
    arguments = {"targets": torch.zeros(2, 3).long(), "advantages": torch.ones(2)} | change
    first = [torch.ones(2, 3, 4), torch.ones(5, 4)] if linear else [torch.ones(2, 3, 5)]
    with pytest.raises(kind, match=message):
        (linear_grpo_loss if linear else grpo_loss)(*first, **arguments)


@pytest.mark.parametrize("name", ["logprobs", "advantages", "mask", "old_logprobs", "ref_logprobs", "vllm_ratio"])
def test_the_formula_checks_its_own_shapes(name):
    with pytest.raises(ValueError, match=rf"{name} must .*\[3\]"):
        grpo_compute_loss(**{"logprobs": ONES, "advantages": ONES, name: torch.ones(3)})
