"""Train a tiny random model with a GRPO loop of your own, and check each way to its loss against TRL's gradient.

python examples/custom_grpo/train.py
patchkit diff grpo_loop --rules examples/custom_grpo/grpo_rules.py
patchkit verify examples/custom_grpo/train.py
"""

import copy
import inspect
import tempfile
from collections.abc import Callable
from typing import Any

import datasets
import grpo_loop
import grpo_rules  # noqa: F401 - registers the rules
import tokenizers
import torch
import transformers
import trl
from grpo_loop import CLIP, GROUP, KL_WEIGHT, LENGTH, Batch
from torch import Tensor

import patchkit
from patchkit import RL_REPLACEMENTS

VOCABULARY, STEPS = 64, 20
SETTINGS = {"loss_type": "grpo", "beta": KL_WEIGHT, "epsilon_low": CLIP}


def trl_trainer(folder: str) -> Any:
    """Its `train` is never called. It supplies a model, a reference, and TRL's own loss to compare with."""
    shape = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    config = transformers.LlamaConfig(vocab_size=VOCABULARY, **shape)
    transformers.LlamaForCausalLM(config).save_pretrained(folder)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0"))
    options = {"num_generations": GROUP, "loss_type": "grpo", "beta": KL_WEIGHT, "epsilon": CLIP, "bf16": False}
    trainer = trl.GRPOTrainer(
        folder,
        reward_funcs=lambda completion_ids, **_: grpo_loop.reward(torch.tensor(completion_ids)).tolist(),
        args=trl.GRPOConfig(folder, use_bias_correction_kl=True, report_to="none", **options),
        train_dataset=datasets.Dataset.from_dict({"prompt": ["3"]}),
        processing_class=transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2"),
    )
    trainer.model.generation_config.eos_token_id = None  # so that every completion has the same length
    trainer.model.eval()
    return trainer


def from_hidden_states(model: Any, batch: Batch) -> Tensor:
    """No logits are built at all."""
    ids = torch.cat([batch["prompt_ids"], batch["completion_ids"]], dim=1)
    hidden = model.model(ids).last_hidden_state[:, -LENGTH - 1 : -1]
    given = {"old_logprobs": batch["old_per_token_logps"], "ref_logprobs": batch["ref_per_token_logps"]}
    criterion = RL_REPLACEMENTS["EfficientGRPO"](**SETTINGS)
    return criterion(
        hidden, model.lm_head.weight, batch["completion_ids"], advantages=batch["advantages"], **given
    ).loss


def gradient(model: Any, loss: Tensor) -> Tensor:
    return torch.cat([part.flatten() for part in torch.autograd.grad(loss, list(model.parameters()))])


def main(trainer: Any) -> None:
    model, reference = trainer.model, copy.deepcopy(trainer.model)
    patchkit.patch_all(only="my-grpo", strict=True)  # TRL itself stays stock
    print(inspect.getsource(grpo_loop.policy_loss))

    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    for step in range(1, STEPS + 1):
        batch = grpo_loop.sample(model, reference, torch.randint(3, VOCABULARY, (4, 3), device=model.device))
        optimizer.zero_grad()
        grpo_loop.policy_loss(model, batch).backward()
        optimizer.step()
        if step in (1, STEPS):
            print(f"step {step}: reward {grpo_loop.reward(batch['completion_ids']).mean():.2f}")
        if step == 2:  # the policy has now moved from both the old policy and the reference
            compare(trainer, batch)


def compare(trainer: Any, batch: Batch) -> None:
    losses: dict[str, Callable[[Any, Batch], Tensor]] = {
        "grpo_compute_loss_slow": grpo_loop.policy_loss,
        "EfficientGRPO": from_hidden_states,
        "grpo_accumulated_loss": lambda *_: RL_REPLACEMENTS["grpo_accumulated_loss"](trainer, batch).loss,
    }
    expected = gradient(trainer.model, trainer.compute_loss(trainer.model, batch))
    for name, loss in losses.items():
        difference = (gradient(trainer.model, loss(trainer.model, batch)) - expected).norm() / expected.norm()
        print(f"{name}: the gradient differs from TRL's by {difference:.1e}")


if __name__ == "__main__":
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as scratch:
        main(trl_trainer(scratch))
