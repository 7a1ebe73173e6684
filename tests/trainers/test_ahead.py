"""A micro-batch starts while the last one's backward pass is on the GPU, unless foreign code could tell."""

import pytest
import torch
import transformers

import patchkit
from patchkit.engine.layers import runner
from patchkit.engine.plan.passes import Batch

from . import tiny

pytestmark = pytest.mark.gpu

IDS = torch.randint(3, tiny.VOCABULARY, (28, 9), generator=torch.Generator().manual_seed(0))


class Watching(transformers.Trainer):
    def training_step(self, *args, **kwargs):
        return super().training_step(*args, **kwargs)


def trained(kind, folder):
    """The change of the weights, over a step of four micro-batches and one of three."""
    torch.manual_seed(0)
    model = tiny.model("llama")
    before = torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
    options = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 4, "num_train_epochs": 1}
    options |= {"optim": "sgd", "learning_rate": 1.0, "accelerator_config": {"non_blocking": True}}
    args = transformers.TrainingArguments(str(folder), report_to="none", save_strategy="no", **options)
    kind(model, args, train_dataset=[{"input_ids": row, "labels": row} for row in IDS]).train()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu() - before


@pytest.mark.parametrize(("kind", "early"), [(transformers.Trainer, [0, 1, 1, 1, 0, 1, 1]), (Watching, [0] * 7)])
def test_a_batch_is_read_while_the_last_backward_pass_runs(kind, early, tmp_path, monkeypatch):
    expected, main, found = trained(kind, tmp_path), torch.cuda.current_stream(), []
    gradients, read = runner._gradients, Batch.read

    def slowly(*args):
        torch.cuda._sleep(2**29)
        return gradients(*args)

    def noting(*args):
        batch = read(*args)
        found.append(torch.cuda.current_stream() != main and not main.query())
        return batch

    patchkit.patch_all()
    try:
        trained(kind, tmp_path)  # loading a kernel waits for the device
        monkeypatch.setattr(runner, "_gradients", slowly)
        monkeypatch.setattr(Batch, "read", noting)
        change = trained(kind, tmp_path)
    finally:
        patchkit.patch_all(only=())
    assert found == early
    assert torch.cuda.current_stream() == main
    assert (change - expected).norm() <= 1e-4 * expected.norm()
