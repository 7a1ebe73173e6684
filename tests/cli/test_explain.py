"""`patchkit explain`, as a user calls it. tests/trainers/test_explained.py compares it with real runs."""

import json
import tomllib

import pytest
import transformers
import yaml
from click.testing import CliRunner

from patchkit.cli import main
from patchkit.cli.explanation import gpus, imitation, question, shrinking, trainers
from patchkit.kernels.layers.api import WIDEST_NORM
from tests.support import ROOT, installed, python, run

SHAPES = tomllib.loads((ROOT / "tools" / "shapes.toml").read_text())
QWEN = SHAPES["qwen3-1.7b"] | {"num_hidden_layers": 2}
OUTSIDE = """
env: {HF_ENDPOINT: "http://127.0.0.1:9"}
model_name_or_path: ignored
datasets: [{path: nobody/nothing}]
reward_model_name_or_path: nobody/reward
reward_funcs: [no_module.reward]
output_dir: written
push_to_hub: true
report_to: [wandb]
log_completions: true
resume_from_checkpoint: nowhere
use_vllm: true
vllm_mode: server
vllm_server_base_url: "http://127.0.0.1:9"
accelerate_config: zero3
num_processes: 2
num_generations: 16
bf16: true
tf32: true
learning_rate: 1e-6
attn_implementation: kernels-community/flash-attn3
"""
# Each command runs in the one process, which may open no connection.
COMMANDS = """
    import json, sys
    from click.testing import CliRunner
    from patchkit.cli import main

    connections = []
    sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and connections.append(event))
    results = [CliRunner().invoke(main, ["explain", *each], catch_exceptions=False) for each in {commands}]
    assert not connections and not any(each.exit_code or each.stderr for each in results), [r.stderr for r in results]
    print(json.dumps([each.stdout for each in results]))
"""


def written(folder, config=QWEN, settings=None, *options):
    """The command's arguments."""
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(config if isinstance(config, str) else json.dumps(config))
    if settings is not None:
        (folder / "job.yaml").write_text(settings if isinstance(settings, str) else yaml.safe_dump(settings))
    return [str(folder), *(["--config", str(folder / "job.yaml")] if settings is not None else []), *options]


def answers(folder, jobs, *paths):
    (work := folder / "work").mkdir()
    commands = [written(folder / name, *job) for name, job in jobs.items()]
    printed = json.loads(python(COMMANDS.format(commands=commands), *paths, cwd=work).stdout)
    assert not list(work.iterdir())
    return {
        name: json.loads(text) if "--json" in jobs[name] else text for name, text in zip(jobs, printed, strict=True)
    }


def outcomes(answer, feature):
    return {p["code"] or p["backend"] for p in answer["paths"] if p["feature"] == feature and p["trainer"] != "any"}


@pytest.fixture(scope="module")
def usual(tmp_path_factory):
    stretched = QWEN | {"max_position_embeddings": 1000, "rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}
    jobs = {
        "plain": (QWEN, None, "--json", "--gpu", "H100"),
        "outside": (QWEN | {"auto_map": {"AutoConfig": "missing.Config"}}, OUTSIDE, "--json"),
        "long": (stretched, {"beta": 0.1, "max_completion_length": 900}, "--prompt-length", "200", "--gpu", "T4"),
    }
    return answers(tmp_path_factory.mktemp("explain"), jobs)


def test_a_config_alone_gives_the_paths_on_a_gpu_and_the_memory(usual):
    answer = usual["plain"]
    assert (answer["trainer"], answer["sampler"], answer["fits"]) == ("GRPOTrainer", "patchkit", "yes")
    assert outcomes(answer, "layers") == {"fused layer"} and outcomes(answer, "packing") == {"Triton attention"}
    assert outcomes(answer, "sampling") == {"fused layer, as a CUDA graph", "Triton's choice of tokens"}
    assert outcomes(answer, "shared-prompt") == {"by token ids"} and outcomes(answer, "skip-zero") == {"forward only"}
    weights = 4 * 151936 * 2048 / 2**30  # the embedding's alone, at its full size
    assert weights < answer["parts"]["weights"] < answer["peak_gib"]


def test_a_config_for_a_cluster_reaches_nothing_outside(usual):
    answer = usual["outside"]
    assert (answer["trainer"], answer["sampler"]) == ("GRPOTrainer", "vLLM") and not outcomes(answer, "sampling")
    assert outcomes(answer, "skip-zero") == {"ranks-in-step"} and "DeepSpeed" in answer["untried"][0]


def test_the_text_says_why_not_and_what_to_change(usual):
    text = " ".join(usual["long"].split())
    assert "Sampler: transformers' generate" in text and "[rope-rescales] sampling" in text and "1000 tokens" in text
    assert "[every-row] skip-zero" in text and "beta" in text.partition("[every-row] skip-zero")[2]
    assert "packing yes dense attention" in text and "Peak memory" in text


@pytest.mark.extended
def test_options_that_a_cpu_cannot_run(tmp_path):
    qlora = {"use_peft": True, "load_in_4bit": True, "dtype": "bfloat16"}
    jobs = {
        "qlora": (QWEN, qlora),
        "odd": (QWEN | {"intermediate_size": 6148}, qlora),  # which does not fill the words of 4-bit codes
        "wide": (QWEN | {"hidden_size": WIDEST_NORM + 64}, {}),
        "flash": (QWEN, {"packing": True, "attn_implementation": "flash_attention_2", "dtype": "bfloat16"}),
        "flex": (QWEN, {"attn_implementation": "flex_attention", "fp16": True}),
        "narrow-heads": (QWEN | {"head_dim": 96}, {}),
        "fsdp1": (QWEN, {"accelerate_config": "fsdp1"}),
        "nvme": (QWEN, {"deepspeed": {"zero_optimization": {"stage": 3, "offload_param": {"device": "nvme"}}}}),
        "compiled": (QWEN, {"torch_compile": True}),
        "liger": (QWEN, {"use_liger_kernel": True}),
    }
    jobs = {name: (*job, "--json", "--gpu", "H100", "--trainer", "sft") for name, job in jobs.items()}
    found = answers(tmp_path, jobs, installed("bitsandbytes==0.50.2"))
    for name, feature, outcome in (
        ("qlora", "layers", "fused layer"),
        ("odd", "layers", "unfused-weight"),
        ("wide", "layers", "unfused-form"),
        ("flash", "packing", "flash-packed"),
        ("flex", "packing", "Triton attention"),
        ("narrow-heads", "packing", "flash attention"),
        ("fsdp1", "head", "wrapped"),
        ("nvme", "head", "deepspeed-feature"),
        ("compiled", "head", "wrapped"),
        ("liger", "layers", "other-kernels"),
    ):
        assert outcome in outcomes(found[name], feature), name


@pytest.mark.extended
def test_the_benchmarks_shapes_are_fused(tmp_path):
    jobs = {}
    for name, shape in SHAPES.items():
        if period := shape.get("layer_types"):
            shape = shape | {"layer_types": period * (shape["num_hidden_layers"] // len(period))}
        if "vision_config" not in shape and not name.startswith("tiny"):
            jobs[name] = shape, {"dtype": "bfloat16"}, "--json", "--trainer", "grpo", "--gpu", "H100"
    for name, answer in answers(tmp_path, jobs).items():
        assert "fused layer" in outcomes(answer, "layers"), name
        assert "fused layer, as a CUDA graph" in outcomes(answer, "sampling"), name


@pytest.mark.extended
def test_standard_output_is_only_the_json(tmp_path):
    result = run(["-m", "patchkit", "explain", *written(tmp_path, QWEN, None, "--trainer", "dpo", "--json")])
    assert json.loads(result.stdout)["peak_gib"] > 0 and not result.stderr


@pytest.mark.gpu
def test_this_machines_gpu_is_the_default(tmp_path):
    import torch

    answer = json.loads(run(["-m", "patchkit", "explain", *written(tmp_path, QWEN, None, "--json")]).stdout)
    assert answer["gpu"]["name"] == torch.cuda.get_device_name() and answer["sampler"] == "patchkit"


@pytest.fixture
def invoke(monkeypatch):
    """In this process, for a command that ends before its trial."""
    monkeypatch.setattr("patchkit.cli.explanation.process.isolate", lambda: None)
    return lambda *arguments: CliRunner().invoke(main, ["explain", "--gpu", "L4", *arguments], catch_exceptions=False)


@pytest.mark.parametrize(
    ("job", "words"),
    [
        (({"model_type": "bert"},), "not a causal"),
        (({"model_type": "t5"},), "not a causal"),
        (({"model_type": "vit"},), "not a causal"),
        (({"model_type": "new"},), "'new'"),
        (({"model_type": "new", "auto_map": {"AutoConfig": "own.Config"}},), "remote code"),
        (("{",), "Cannot read config.json"),
        (("[1]",), "JSON object"),
        ((QWEN, "a: 1\nb: [1\nc: 2"), "not valid YAML, at line 3"),
        ((QWEN, "- 1"), "mapping"),
        ((QWEN, "env: 1"), "env must be"),
        ((QWEN, "packing: true\nlearning_rat: 1"), "Did you mean learning_rate?"),
        ((QWEN, "packing: true", "--trainer", "grpo"), "GRPOTrainer has no field packing"),
        ((QWEN, "learning_rate: fast"), "learning_rate"),
        ((QWEN, "bf16: true\nfp16: true"), "fp16 and bf16"),
        ((QWEN, "num_generations: 7"), "divisible"),
        ((QWEN, "accelerate_config: zero9"), "zero9"),
        ((QWEN, "deepspeed: missing.json"), "missing.json"),
        ((QWEN, None, "--config", "missing.yaml"), "missing.yaml"),
        ((QWEN, None, "--trainer", "sfft"), "Choose from SFT"),
        ((QWEN | {"vocab_size": -1},), "vocab_size must be at least 1"),
        ((QWEN | {"num_hidden_layers": 0},), "num_hidden_layers must be at least 1"),
        ((QWEN, "per_device_train_batch_size: 0"), "per_device_train_batch_size must be a whole number"),
        ((QWEN, "gradient_accumulation_steps:"), "at least 1, not empty"),
        ((QWEN, "num_processes: two"), "num_processes must be a whole number"),
        ((QWEN, "model_dtype: bfloat16"), "Did you mean dtype?"),
        ((QWEN, None, "--processes", "0"), "--processes"),
        ((QWEN, None, "--gpu-memory", "24GB"), "--gpu-memory"),
        ((QWEN, None, "--gpu-memory", "nan"), "number of GiB"),
        ((QWEN, None, "--gpu", "Z9"), "--gpu-memory"),
    ],
)
def test_bad_input_gets_one_line(invoke, tmp_path, job, words):
    result = invoke(*written(tmp_path, *job))
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_missing_model_gets_one_line(invoke, tmp_path):
    for model, words in (tmp_path / "nothing", "No model"), (tmp_path, "no config.json"):
        result = invoke(str(model))
        assert result.exit_code == 2 and words in result.stderr and len(result.stderr.splitlines()) == 1


def test_a_trainer_with_no_rule_is_said_to_have_none(invoke, tmp_path):
    text = " ".join(invoke(*written(tmp_path), "--trainer", "async-grpo").stdout.split())
    assert "[no-rule]" in text and "no rule for AsyncGRPOTrainer" in text and "patchkit check" in text


def test_a_trainer_is_named_in_any_way():
    assert {trainers.named(name).name for name in ("online_dpo", "OnlineDPOTrainer", "ONLINE-DPO")} == {"OnlineDPO"}
    assert [trainers.named(name).kind for name in trainers.COVERED] == [*trainers.COVERED]


@pytest.mark.parametrize(
    ("file", "text", "trainer"),
    [
        ("a.yaml", "max_steps: 1", "SFT"),
        ("a.yaml", "ld_alpha: 1", "DPO"),
        ("my_rloo.yaml", "beta: 0", "RLOO"),
        ("a.yaml", "cpo_alpha: 0", "CPO"),
    ],
)
def test_a_config_tells_its_trainer(tmp_path, file, text, trainer):
    (path := tmp_path / "configs" / file).parent.mkdir()
    path.write_text(text)
    assert question.trainer_for(path).name == trainer


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_as_windows_saves_them(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(QWEN, indent=1), encoding, newline="\r\n")
    (file := tmp_path / "a.yaml").write_text("learning_rate: 2e-4\nnproc_per_node: 4\n", encoding, newline="\r\n")
    job = question.question_of(str(tmp_path), trainers.named("sft"), file).job
    assert (job.config.hidden_size, job.args.learning_rate, job.processes, job.wrapper) == (2048, 2e-4, 4, "ddp")


def test_a_gpu_is_named_as_its_driver_names_it():
    assert gpus.named("NVIDIA A100-SXM4-40GB", None)[1:] == (40, gpus.ARCHITECTURES["sm_80"])
    assert gpus.named("rtx4090", None).kind == gpus.ARCHITECTURES["sm_89"]


def test_a_misspelt_flash_attention_is_refused_as_in_a_real_run():
    config = transformers.AutoConfig.for_model("llama", hidden_size=32, vocab_size=8, num_hidden_layers=0)
    with imitation.with_flash_attention(), pytest.raises(ValueError, match="flash_attn_2"):
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="flash_attn_2")


def test_a_stand_in_keeps_its_layers_and_heads():
    config = transformers.AutoConfig.for_model("qwen2", use_sliding_window=True, max_window_layers=30)
    small = shrinking.narrowed(config)
    assert small.hidden_size < config.hidden_size and small.layer_types == config.layer_types
    assert small.hidden_size // small.num_attention_heads == config.hidden_size // config.num_attention_heads
