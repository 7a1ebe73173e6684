"""The planner on seeded, awkward batches, against each model's own padded forward."""

import functools
import random
import types

import pytest
import torch

import patchkit
from patchkit.engine import context
from patchkit.engine.request import IGNORED, Request, next_tokens
from patchkit.replacements.scoring.calls import score

from . import tiny

pytestmark = pytest.mark.usefixtures("planner")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TRAINER = types.SimpleNamespace()
DESCRIPTION = "_engine_description"  # the one thing that a model is left with
MODELS = [("llama", "sdpa"), ("windowed", "sdpa"), ("softcapped", "eager"), ("absolute", "eager"), ("longrope", "sdpa")]


@functools.cache
def model_for(name, attention=None):
    model = tiny.model(name, attention).to(DEVICE).train()
    model.gradient_checkpointing_enable()
    return model


def random_batch(seed, holes=False):
    """Rows as GRPO lays them out. Three distinct tokens make duplicates common, and the padding is one of them."""
    rng = random.Random(seed)

    def tokens(*lengths):
        return [rng.choice([tiny.EOS, 5, 6]) for _ in range(rng.choice(lengths))]

    prompts = [tokens(1, 1, 2, 5, 9) for _ in range(rng.randint(1, 3))]
    rows = [(rng.choice(prompts), tokens(0, 1, 1, 3, 8)) for _ in range(rng.randint(1, 7))]
    left, right = max(len(p) for p, _ in rows), max(len(c) for _, c in rows) + rng.choice([0, 1, 6])
    ids, mask = torch.full((len(rows), left + right), tiny.EOS), torch.zeros(len(rows), left + right, dtype=torch.long)
    for row, (prompt, completion) in enumerate(rows):
        span = slice(left - len(prompt), left + len(completion))
        ids[row, span], mask[row, span] = torch.tensor(prompt + completion), 1
        if holes and len(prompt + completion) > 2:
            mask[row, rng.randrange(span.start + 1, span.stop)] = 0
    labels = ids.masked_fill(mask == 0, IGNORED)
    labels[:, :left] = IGNORED
    idle = torch.tensor([rng.random() < chance for chance in [rng.choice([0, 0.5, 0.5, 1])] * len(rows)])
    return {"input_ids": ids.to(DEVICE), "attention_mask": mask.to(DEVICE)}, next_tokens(labels).to(DEVICE), idle


def planned(model, inputs, targets, idle=None):
    with context.using(idle_rows=None if idle is None else idle.to(DEVICE)):
        return score(TRAINER, model, Request(inputs, targets)).tokens.logprobs


def padded(model, inputs, targets):
    logits = model(**inputs, use_cache=False).logits
    return -torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none")


def assert_like_padded(model, inputs, targets, idle=None):
    weights = torch.randn(targets.shape, generator=torch.Generator().manual_seed(0))
    weights = (weights if idle is None else weights * ~idle[:, None]).to(DEVICE)
    ours, theirs = planned(model, inputs, targets, idle), padded(model, inputs, targets)
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    gradients = [torch.autograd.grad(x, parameters, weights, materialize_grads=True) for x in (ours, theirs)]
    floor = 1e-6 * torch.nn.utils.get_total_norm(gradients[1])
    for mine, stock in zip(*gradients, strict=True):
        assert (mine - stock).norm() <= 1e-4 * stock.norm() + floor


def outcomes(journal, feature):
    return {(path.status, path.code) for path in journal.paths() if path.feature == feature}


@pytest.mark.parametrize("holes", [False, True])
@pytest.mark.parametrize(("name", "attention"), [*MODELS, ("moe", "sdpa")])
def test_scores_and_gradients_are_the_padded_ones(name, attention, holes, journal):
    for seed in range(40):
        assert_like_padded(model_for(name, attention), *random_batch(seed, holes))
    assert outcomes(journal, "packing") == {("ran", "")}
    assert all(("ran", "") in outcomes(journal, feature) for feature in ("shared-prompt", "skip-zero"))
    assert 0 < journal.tokens["backward"] < journal.tokens["run"] < journal.tokens["stock"] / 2


def test_idle_rows_are_split_off_where_rows_stay_padded(journal, monkeypatch):
    monkeypatch.setattr("patchkit.replacements.scoring.calls.ACTIVE", {"skip-zero"})
    for seed in range(20):
        assert_like_padded(model_for("convolutional"), *random_batch(seed))
    assert 0 < journal.tokens["backward"] < journal.tokens["run"] == journal.tokens["stock"]


def test_each_distinct_prefix_runs_once_and_nothing_else_does(journal):
    model, seen = tiny.model("llama").to(DEVICE).train(), []
    model.gradient_checkpointing_enable()
    model.model.layers[0].mlp.register_forward_pre_hook(patchkit.tokenwise(lambda _, x: seen.append(x[0].shape[1])))
    for seed in range(60):
        inputs, targets, idle = random_batch(seed)
        live, every = set(), set()
        for ids, mask, wanted, spared in zip(*inputs.values(), targets, idle, strict=True):
            end = max([0, *((wanted != IGNORED).nonzero().flatten() + 1).tolist()])
            text = torch.where(mask == 1, ids, -1).tolist()
            prefixes = {tuple(text[: column + 1]) for column in range(end) if mask[column]}
            every |= prefixes
            live |= set() if spared else prefixes
        journal.tokens.clear()
        seen.clear()
        scores = planned(model, inputs, targets, idle)
        assert sum(seen) == journal.tokens["run"] == max(len(every), 1)
        seen.clear()
        (scores * ~idle.to(DEVICE)[:, None]).sum().backward()  # which recomputes the layer
        assert sum(seen) == journal.tokens["backward"] == len(live)
        assert journal.tokens["stock"] == targets.numel()


@pytest.mark.parametrize(("name", "attention"), MODELS)
def test_changing_one_sequence_changes_no_other(name, attention):
    model, moved = model_for(name, attention), 0
    for seed in range(30):
        inputs, targets, idle = random_batch(seed, holes=seed % 3 == 0)
        row, before = seed % len(idle), planned(model, inputs, targets, idle)
        inputs["input_ids"][row, seed % targets.shape[1] :] += 20
        after = planned(model, inputs, targets, idle)
        others = torch.arange(len(idle)) != row
        torch.testing.assert_close(after[others], before[others], rtol=0, atol=2e-5)
        moved += not torch.allclose(after[row], before[row], atol=1e-2)
    assert moved > 5


@pytest.mark.parametrize(("name", "attention"), MODELS)
@pytest.mark.parametrize("masked", [False, True], ids=["no-mask", "all-ones-mask"])
def test_packed_input_keeps_its_meaning(name, attention, masked, journal):
    """With a mask, even an idle one, transformers lets a row's sequences see each other."""
    ids = torch.randint(3, tiny.VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0)).to(DEVICE)
    positions = torch.tensor([[*range(6), 0, *range(5)], [*range(9), *range(3)]], device=DEVICE)
    inputs = {"input_ids": ids, "position_ids": positions} | ({"attention_mask": ids > 0} if masked else {})
    assert_like_padded(model_for(name, attention), inputs, next_tokens(ids.masked_fill(positions == 0, IGNORED)))
    assert outcomes(journal, "packing") == {("ran", "")}


@pytest.mark.parametrize("idle", [None, torch.tensor([True, False])])
def test_an_all_masked_batch_gives_every_parameter_zeros(idle):
    model, ids = tiny.model("llama").to(DEVICE), torch.zeros(2, 4, dtype=torch.long, device=DEVICE)
    scores = planned(model, {"input_ids": ids, "attention_mask": ids}, ids + IGNORED, idle)
    scores.sum().backward()
    assert not scores.any() and not any(parameter.grad.any() for parameter in model.parameters())


def test_a_parameter_that_stock_never_reaches_keeps_no_gradient():
    model = tiny.model("llama").to(DEVICE)
    model.model.unused = torch.nn.Linear(2, 2)
    inputs, targets, idle = random_batch(3)
    (planned(model, inputs, targets, torch.ones_like(idle)) * 0).sum().backward()
    assert {name for name, p in model.named_parameters() if p.grad is None} == {
        "model.unused.weight",
        "model.unused.bias",
    }


def test_a_gradient_for_an_idle_row_is_an_error_and_not_lost():
    ids = torch.arange(3, 11, device=DEVICE).view(2, 4)
    scores = planned(model_for("llama", "sdpa"), {"input_ids": ids}, next_tokens(ids), torch.tensor([True, False]))
    with pytest.raises(patchkit.PatchkitError, match="whose advantage is 0"):
        scores.sum().backward()


@pytest.mark.parametrize(
    ("name", "mask", "reason"),
    [
        ("llama", [0, 0, 1, 1, 1, 1], "no-context]"),
        ("windowed", [1, 0, 0, 0, 1, 1], "empty-window]"),
        ("bare-decoder", [1, 1, 0, 1, 1, 1], "masked-targets]"),
    ],
)
def test_a_position_whose_value_depends_on_the_back_end_stays_padded(name, mask, reason):
    ids = torch.arange(3, 9, device=DEVICE)[None]
    inputs = {"input_ids": ids, "attention_mask": torch.tensor([mask], device=DEVICE)}
    with pytest.warns(patchkit.PatchkitWarning, match=reason):
        assert_like_padded(tiny.model(name).to(DEVICE).eval(), inputs, next_tokens(ids))


def test_a_balancing_loss_counts_a_shared_token_for_each_row():
    model = model_for("moe", "sdpa")
    for seed in range(10):
        inputs, targets, _ = random_batch(seed)
        inputs["output_router_logits"] = True
        losses = score(TRAINER, model, Request(inputs, targets)).outputs.aux_loss, model(**inputs).aux_loss
        ours, theirs = (torch.autograd.grad(loss, model.model.layers[0].mlp.gate.weight)[0] for loss in losses)
        torch.testing.assert_close((losses[0], ours), (losses[1], theirs))


@pytest.mark.parametrize("where", ["attention", "adapter"])
def test_under_dropout_a_loss_that_couples_rows_shares_nothing(where, journal):
    import peft

    model = tiny.model("llama", attention_dropout=0.5 * (where == "attention")).to(DEVICE)
    config = peft.LoraConfig(
        target_modules=["v_proj"], lora_dropout=0.5 * (where == "adapter"), init_lora_weights=False
    )
    model, ids = peft.get_peft_model(model, config), torch.arange(3, 9, device=DEVICE).repeat(2, 1)
    first, second = planned(model.train(), {"input_ids": ids}, next_tokens(ids))
    assert not torch.allclose(first, second)
    assert outcomes(journal, "shared-prompt") == {("not-needed", "shared-dropout")}
    torch.testing.assert_close(*planned(model.eval(), {"input_ids": ids}, next_tokens(ids)))


@pytest.mark.parametrize("how", ["reentrant", "not-reentrant", "wrapper"])
def test_a_recomputed_layer_draws_the_same_dropout(how):
    from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing

    gradients = []
    for checkpointed in False, True:
        model = tiny.model("dropout").to(DEVICE).train()
        if checkpointed and how == "wrapper":
            apply_activation_checkpointing(model, check_fn=lambda module: type(module).__name__ == "GPT2Block")
        elif checkpointed:
            model.gradient_checkpointing_enable({"use_reentrant": how == "reentrant"})
        torch.manual_seed(0)
        planned(model, *random_batch(5)[:2]).sum().backward()
        gradients.append(model.transformer.wpe.weight.grad)
    assert gradients[0].any()
    torch.testing.assert_close(*gradients)


def test_the_model_is_left_as_it_was():
    model = model_for("moe", "sdpa")

    def state():
        modules = [
            (vars(m).keys() - {DESCRIPTION}, vars(m).get("_gradient_checkpointing_func")) for m in model.modules()
        ]
        return modules, dict(vars(model.config)), [len(m._forward_pre_hooks) for m in model.modules()]

    inputs, targets, idle = random_batch(5)
    model(**inputs, output_router_logits=True)
    before = state()
    assert_like_padded(model, inputs, targets, idle)
    assert state() == before


@pytest.mark.gpu
def test_a_planned_forward_waits_for_the_device_once():
    model = tiny.model("llama").to(DEVICE, torch.bfloat16)
    inputs, targets, _ = random_batch(5)
    planned(model, inputs, targets)
    torch.cuda.set_sync_debug_mode("warn")
    try:
        with pytest.warns(UserWarning, match="synchronizing") as caught:
            planned(model, inputs, targets)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1


def test_an_idle_batch_gives_zeros_to_whoever_could_see_them():
    model, seen, (inputs, targets, idle) = tiny.model("llama").to(DEVICE), [], random_batch(5)
    weight = model.model.norm.weight

    def loss():
        return (0 * planned(model, inputs, targets, torch.ones_like(idle))).sum()

    planned(model, inputs, targets).sum().backward()
    before, version = weight.grad.clone(), weight.grad._version
    loss().backward()
    assert weight.grad._version == version
    assert not torch.autograd.grad(loss(), weight)[0].any()
    late, node = loss(), torch.autograd.graph.get_gradient_edge(weight).node
    node.register_prehook(seen.extend)
    late.backward()
    assert len(seen) == 1 and not seen[0].any() and torch.equal(weight.grad, before)


def test_an_idle_batch_gives_a_parameters_hook_a_zero():
    model, seen, (inputs, targets, idle) = tiny.model("llama").to(DEVICE), [], random_batch(5)
    model.model.norm.weight.register_hook(lambda gradient: seen.append(gradient.abs().sum()))
    for _ in range(2):  # the second time, there are gradients already
        (0 * planned(model, inputs, targets, torch.ones_like(idle))).sum().backward()
    assert seen == [0, 0]
