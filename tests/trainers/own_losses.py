"""Scenarios whose loss reads real logits, or that offload. Run as a module, this is their worker."""

import copy
import runpy
from unittest import mock

import torch
import transformers

from tests.trainers import twists
from tests.trainers.setups import SCENARIOS, set_up, sharded


def weighted_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
    """Token weights, the model's own loss, and a term over every position."""
    outputs, targets = model(**inputs), inputs["labels"][:, 1:]
    losses = torch.nn.functional.cross_entropy(outputs.logits[:, :-1].mT, targets, reduction="none")
    loss = (losses * (1 + targets % 3)).mean() + outputs.loss
    loss = loss + self.state.global_step % 2 * outputs.logits.logsumexp(-1).square().mean()
    return (loss, outputs) if return_outputs else loss


def weighted(setup):
    setup["class"] = type("Weighted", (setup["class"],), {"compute_loss": weighted_loss})


def against_a_copy(setup):
    def loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(**inputs)
        loss = outputs.loss + (outputs.logits - self.frozen(**inputs).logits).abs().mean()
        return (loss, outputs) if return_outputs else loss

    frozen = copy.deepcopy(setup["model"]).requires_grad_(False).to("cuda" if torch.cuda.is_available() else "cpu")
    setup["class"] = type("Anchored", (setup["class"],), {"compute_loss": loss, "frozen": frozen})


def plain_on_the_left(setup):
    setup["processing_class"].padding_side = "left"
    twists.plain_trainer(setup, transformers.DataCollatorForSeq2Seq(setup["processing_class"]))


def gradient_penalty(setup):
    def loss(outputs, labels, **_):
        first = outputs.logits.square().mean()
        (slope,) = torch.autograd.grad(first, setup["model"].model.layers[0].mlp.up_proj.weight, create_graph=True)
        return first + slope.square().sum()

    setup["compute_loss_func"], setup["eval_dataset"] = loss, None


def as_trl_offloads(setup):
    """The hooks that TRL gives the head, without the accelerator that its offloading needs."""
    from trl.models import activation_offloading

    with mock.patch.object(activation_offloading, "OffloadActivations"):
        activation_offloading.get_act_offloading_ctx_manager(setup["model"])


for twist in weighted, against_a_copy, plain_on_the_left, gradient_penalty, as_trl_offloads:
    setattr(twists, twist.__name__, twist)

set_up("sft-lora", "weighted", precisions=["bf16"], twist="weighted")
set_up("sft-lora-weighted", "fsdp", sharded())
set_up("sft-lora-weighted", "noisy", {"neftune_noise_alpha": 5})
set_up("sft", "anchored", twist="against_a_copy")
set_up("sft", "left", {"label_smoothing_factor": 0.2}, twist="plain_on_the_left")
set_up("sft", "penalty", twist="gradient_penalty", attention="eager")
set_up("sft", "exempt-head", twist="as_trl_offloads")
set_up("sft-lora-weighted", "offloading", {"activation_offloading": True})
set_up("sft-lora", "offloading", {"activation_offloading": True}, precisions=["bf16"])
set_up(
    "sft-lora", "checkpoints-offloaded", {"gradient_checkpointing_kwargs": {"offload": True, "use_reentrant": False}}
)

__all__ = ["SCENARIOS"]

if __name__ == "__main__":
    runpy.run_module("tests.trainers.worker", run_name="__main__")
