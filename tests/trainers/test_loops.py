"""The registry's entries for custom loops, against the stock trainer's own loss on the same batch."""

import pytest
import torch

from patchkit import RL_REPLACEMENTS
from tests.support import RELEASES, python, trl_release

from .factory import build, save_model
from .scenarios import Scenario


@pytest.fixture
def trainer_with(tmp_path):
    """A trainer in mid-step, whose policy has left the old policy and the reference, and one of its micro-batches."""

    def make(config, **fields):
        scenario = Scenario("GRPO", {"beta": 0.3, "num_iterations": 2, "temperature": 0.7} | config, **fields)
        save_model(scenario, tmp_path)
        trainer = build(scenario, tmp_path)
        trainer.model.train()
        trainer.current_gradient_accumulation_steps = 2
        batch = trainer._prepare_inputs(next(iter(trainer.get_train_dataloader())))
        for parameter in filter(lambda p: p.requires_grad, trainer.model.parameters()):
            parameter.data += 0.05 * torch.randn_like(parameter)
        return trainer, batch

    return make


def assert_same_loss(trainer, batch):
    parameters = [parameter for parameter in trainer.model.parameters() if parameter.requires_grad]
    expected = trainer.compute_loss(trainer.model, batch)
    unreferenced = {name: value for name, value in batch.items() if name != "ref_per_token_logps"}
    actual, metrics = RL_REPLACEMENTS["grpo_accumulated_loss"](trainer, unreferenced)
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-6)
    ours, theirs = (torch.cat([g.flatten() for g in torch.autograd.grad(x, parameters)]) for x in (actual, expected))
    assert (ours - theirs).norm() < 1e-4 * theirs.norm()
    assert metrics["kl"] > 1e-3


@pytest.mark.parametrize(
    ("config", "fields"),
    [
        ({}, {}),
        ({"steps_per_generation": 4}, {"lora": {}}),
        ({"router_aux_loss_coef": 0.5, "delta": 1.1, "importance_sampling_level": "sequence"}, {"model": "moe"}),
        ({}, {"twist": "rollout"}),
    ],
)
def test_the_accumulated_loss_is_the_trainers(trainer_with, config, fields):
    trainer, batch = trainer_with(config, **fields)
    for trainer.loss_type in "grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo", "dapo":
        assert_same_loss(trainer, batch)
    trainer.model.eval()
    assert_same_loss(trainer, batch)


def test_the_accumulated_loss_makes_vllms_correction(trainer_with):
    trainer, batch = trainer_with({"vllm_importance_sampling_clip_min": 0.7, "vllm_importance_sampling_clip_max": 1.3})
    batch["sampling_per_token_logps"] = batch["old_per_token_logps"] + 0.3 * torch.randn_like(
        batch["old_per_token_logps"]
    )
    trainer.use_vllm = True
    for mode in "token_truncate", "token_mask", "sequence_truncate", "sequence_mask":
        trainer.vllm_importance_sampling_mode = mode
        assert_same_loss(trainer, batch)


def test_the_accumulated_loss_names_what_it_cannot_do(trainer_with):
    trainer, batch = trainer_with({})
    accumulated = RL_REPLACEMENTS["grpo_accumulated_loss"]
    with pytest.raises(ValueError, match="the batch lacks prompt_mask, completion_ids"):
        accumulated(trainer, {"prompt_ids": None})
    trainer.ref_model = batch["ref_per_token_logps"] = None
    with pytest.raises(ValueError, match="no reference model and no adapter"):
        accumulated(trainer, batch)
    trainer.top_entropy_quantile = 0.5
    with pytest.raises(ValueError, match="does not support top_entropy_quantile"):
        accumulated(trainer, batch)


def test_the_source_string_is_the_function_and_needs_no_torch_to_derive():
    python("""
        import ast, inspect, sys
        from patchkit import RL_REPLACEMENTS
        source = RL_REPLACEMENTS["grpo_compute_loss_slow"]
        assert "torch" not in sys.modules
        derived = ast.parse(source).body[-1]
        derived.name, derived.decorator_list = "grpo_compute_loss", []
        assert ast.dump(derived) == ast.dump(ast.parse(inspect.getsource(RL_REPLACEMENTS[derived.name])).body[0])
    """)


@pytest.mark.parametrize("release", RELEASES)
def test_trls_log_softmax_keeps_its_results_and_dtypes(release):
    """TRL 1.20 has a kernel of its own on a GPU, and only that is replaced."""
    python(
        f"""
        import patchkit, torch
        from trl.trainer.utils import selective_log_softmax
        torch.set_default_device("cuda" if (on_gpu := torch.cuda.is_available()) else "cpu")
        logits, ids = torch.randn(2, 6, 301, requires_grad=True), torch.randint(301, (2, 5))
        cases = [(torch.float32, ids), (torch.bfloat16, ids), (torch.float32, ids[..., None].expand(2, 5, 3))]
        options = {{"temperature": 0.5, "row_mask": ids % 2}} if {release!r} == "1.20.0" else {{}}

        def results():
            found = [selective_log_softmax(logits.to(dtype)[:, :-1], index) for dtype, index in cases]
            found.append(selective_log_softmax(logits[:, 1:], ids, **options))
            return [*found, *torch.autograd.grad(found[0].square().sum() + found[-1].sum(), logits)]

        stock = results()
        patchkit.patch_all(strict=True)
        for ours, theirs in zip(results(), stock, strict=True):
            torch.testing.assert_close(ours, theirs)
        assert sum(path.calls for path in patchkit.report().paths) == (3 if on_gpu or not options else 0)
        """,
        trl_release(release),
        forked=True,
        TRITON_INTERPRET=int(not torch.cuda.is_available()),
    )
