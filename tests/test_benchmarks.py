"""That the benchmark of whole steps runs and keeps its records. No time is asserted."""

import json

import pytest
import torch

from tests.support import ROOT, run, with_deepspeed, with_torchvision

TOOL = ROOT / "tools" / "bench_steps.py"


@pytest.mark.extended
def test_a_stack_that_fails_costs_no_other_its_record(tmp_path):
    data, plot = tmp_path / "steps.json", tmp_path / "steps.png"
    job = "--model", "tiny", "--jobs", "sft", "--tunes", "lora", "--steps", 1, "--data", data
    measured = run([TOOL, *job, "--stacks", "stock", "no-such-feature", "patchkit"], status=1)
    assert "no-such-feature" in measured.stderr

    stock, patched = json.loads(data.read_text())
    assert (stock["stack"], patched["stack"]) == ("stock", "patchkit")
    assert patched["grad_norm"] == pytest.approx(stock["grad_norm"], rel=2e-2)
    assert patched["tokens"]["run"] < patched["tokens"]["stock"] and not any(stock["tokens"].values())
    assert run([TOOL, "--show", "--data", data, "--plot", plot]).stdout == measured.stdout
    assert plot.read_bytes().startswith(b"\x89PNG")


@pytest.mark.extended
@pytest.mark.parametrize(("study", "job"), [("images", "grpo"), ("images", "sft"), ("sampling", "grpo")])
def test_the_jobs_with_images_train_as_stock(study, job, tmp_path):
    case = "--studies", study, "--jobs", f"{job}-images", "--model", "tiny-vl", "--warm-up", 1, "--steps", 1
    data = tmp_path / "steps.json"
    run([TOOL, *case, "--stacks", "stock", "patchkit", "--data", data], *with_torchvision())
    stock, patched = json.loads(data.read_text())
    assert all(stock["grad_norm"] + patched["grad_norm"])
    if study == "images":  # in the other, only stock's warm-up is replayed
        assert patched["grad_norm"] == pytest.approx(stock["grad_norm"], rel=2e-2)


@pytest.mark.extended
def test_each_wrapper_trains_alike_and_has_its_calls_counted(tmp_path):
    case = "--studies", "wrappers", "--jobs", "sft", "--tunes", "full", "--model", "tiny", "--warm-up", 1, "--steps", 1
    shown = run([TOOL, *case, "--data", data := tmp_path / "steps.json"], *with_deepspeed()).stdout
    bare, *wrapped = json.loads(data.read_text())
    assert len(wrapped) == 5 and not bare["collectives"] and "Collective calls a step" in shown
    for record in wrapped:
        assert record["wrapped_in"] != bare["wrapped_in"] and record["collectives"]
        assert record["grad_norm"] == pytest.approx(bare["grad_norm"], rel=2e-2)


def test_unsloth_gets_only_the_options_that_its_trainer_has(monkeypatch):
    monkeypatch.syspath_prepend(TOOL.parent)
    from steps import stacks, studies

    given = {}
    monkeypatch.setattr("workloads.build", lambda job, *_, **options: given.update({job: options}))
    for job in "grpo-math", "sft-long":
        stacks.build(studies.Case("peers", "tiny", job, "lora", "unsloth", 0, 1))
    assert given["grpo-math"].keys() == {"adapt"} and given["sft-long"]["activation_offloading"] is False


@pytest.mark.parametrize("name", ["tiny-moe", "tiny-gpt-oss"])
def test_the_samplers_floor_counts_the_experts_that_live_rows_chose(name, monkeypatch):
    monkeypatch.syspath_prepend(TOOL.parent)
    import bench_sampler
    import workloads

    monkeypatch.setattr(bench_sampler, "SCORED_TOKENS", 16)
    model = workloads.random_model(name, torch.float32)
    sequences, prompts, lengths = torch.randint(3, 1000, (3, 10), device=model.device), (4, 2, 3), (2, 6, 4)
    mask = torch.tensor([[0] * (4 - prompt) + [1] * prompt for prompt in prompts], device=model.device)
    chosen = torch.zeros(2, 6, bench_sampler.expert_count(model), device=model.device)
    for row, prompt, length in zip(sequences, prompts, lengths, strict=True):
        logits = torch.stack(model(row[None, 4 - prompt :], output_router_logits=True).router_logits)
        chosen[:, :length].scatter_(2, logits[:, prompt - 1 :][:, :length].topk(2).indices, 1)
    counted = bench_sampler.experts_read(model, mask, sequences, mask.new_tensor(lengths))
    assert counted.tolist() == chosen.sum(2).tolist()
