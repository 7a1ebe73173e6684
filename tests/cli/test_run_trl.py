"""`patchkit run trl ...`, and TRL's scripts under `-m`."""

import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import time

import pytest
import yaml

from tests.support import TRAINED, environment, extended, python, run, runnable, with_deepspeed
from tests.trainers import tiny

RUN = ["-m", "patchkit", "run"]
OPTIONS = ["--rules", "rules.py", "--only", "head", "--only", "packing", "--skip", "layers", "--cache-dir", "a cache"]
# As a rules file, this runs in the launcher, and in each rank before TRL's script.
RECORDS = """
import atexit, json, os, pathlib, sys, time
import patchkit
from patchkit.replacements import ACTIVE

def record():
    ran = sorted({path.feature for path in patchkit.report().paths if path.status == "ran"})
    found = {"ran": ran, "active": sorted(ACTIVE), "command": sys.orig_argv}
    pathlib.Path(f"rank{os.environ.get('RANK', 0)}.json").write_text(json.dumps(found))

if "trl_rank.py" in str(sys.orig_argv):
    atexit.register(record)
    if "ENDING" in os.environ:
        record()
        while len(list(pathlib.Path().glob("rank*.json"))) < int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
            time.sleep(0.05)
        exec(os.environ["ENDING"])
"""


@pytest.fixture
def job(model_folder, tmp_path, monkeypatch):
    """Writes job.yaml and its data in the current folder."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HF_DATASETS_CACHE", str(tmp_path.parent / "datasets"))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    (tmp_path / "rules.py").write_text(RECORDS)
    settings = shutil.copytree(model_folder, tmp_path / "model") / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("TokenizersBackend", "PreTrainedTokenizerFast"))  # for release 4

    def write(trainer="SFT", **fields):
        (tmp_path / "data").mkdir(exist_ok=True)
        (tmp_path / "data" / "train.jsonl").write_text("\n".join(map(json.dumps, tiny.dataset(trainer, 24))))
        common = {"model_name_or_path": "model", "dataset_name": str(tmp_path / "data"), "output_dir": "out"}
        common |= {"per_device_train_batch_size": 4, "max_steps": 2, "use_cpu": True, "bf16": False}
        (tmp_path / "job.yaml").write_text(yaml.safe_dump(common | {"report_to": "none"} | fields))
        return ["--config", "job.yaml"]

    return write


def ranks(folder):
    return [json.loads(path.read_text()) for path in sorted(folder.glob("rank*.json"))]


def two_ranks(launcher):
    """The fields with which TRL starts them on this machine."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    if launcher == "torchrun":
        return {"nproc_per_node": 2, "master_addr": "127.0.0.1", "master_port": port}
    return {"num_processes": 2, "accelerate_config": launcher, "main_process_port": port}


@pytest.mark.parametrize(
    ("release", "form", "launcher"),
    [
        (TRAINED[-1], "trl sft", "torchrun"),
        extended(TRAINED[-1], "-m trl.scripts.sft", "multi_gpu"),
        *(extended(release, "trl sft", "multi_gpu") for release in TRAINED[:-1]),
    ],
)
def test_each_of_two_ranks_trains_patched(job, release, form, launcher, tmp_path):
    command = [*RUN, *OPTIONS, "--report", *form.split(), *job(**two_ranks(launcher))]
    result = run(command, *runnable(release), cwd=tmp_path, forked=True)
    assert [(rank["ran"], rank["active"]) for rank in ranks(tmp_path)] == [(["head", "packing"],) * 2] * 2
    assert result.stderr.count("swapped at run time") == 1
    assert list((tmp_path / "a cache").rglob("sft_trainer.py"))
    assert (tmp_path / "out" / "model.safetensors").is_file()


@pytest.mark.extended
@pytest.mark.parametrize("trainer", ["DPO", "KTO", "GRPO", "RLOO", "Reward"])
def test_the_other_training_commands(job, trainer, tmp_path):
    (tmp_path / "mine.py").write_text("from tests.trainers.tiny import reward")
    sampling = {"reward_funcs": ["mine.reward"], "num_generations": 4, "max_completion_length": 8}
    fields = sampling if trainer in ("GRPO", "RLOO") else {}
    run([*RUN, "--rules", "rules.py", "trl", trainer.lower(), *job(trainer, **fields)], cwd=tmp_path, forked=True)
    [rank] = ranks(tmp_path)
    assert {"packing", *["sampling"] * bool(fields)} <= set(rank["ran"])


@pytest.mark.parametrize(
    ("launcher", "ending", "status"),
    [
        (None, "os._exit(7)", 7),
        extended(None, "os.kill(os.getpid(), 9)", 137),
        extended("single_gpu", "os._exit(7)", 7),
        extended("torchrun", "os._exit(7)", 7),
        extended("zero2", "os._exit(7)", 7),
    ],
)
def test_the_options_go_to_a_rank_and_its_status_comes_back(job, launcher, ending, status, tmp_path):
    fields = two_ranks(launcher) if launcher else {}
    command = [*RUN, *OPTIONS, "--strict", "--report", "trl", "sft", *job(**fields), "--seed", "3"]
    paths = with_deepspeed() if launcher == "zero2" else ()
    result = run(command, *paths, status=status, cwd=tmp_path, forked=True, ENDING=ending)
    assert "Traceback" not in result.stderr
    assert len(ranks(tmp_path)) == (2 if launcher in ("torchrun", "zero2") else 1)
    for rank in ranks(tmp_path):
        words = rank["command"][rank["command"].index("run") + 1 :]
        paths = [f"--cache-dir={tmp_path / 'a cache'}", f"--rules={tmp_path / 'rules.py'}"]
        assert words[:7] == ["--only=head", "--only=packing", "--skip=layers", *paths, "--strict", "--report"]
        assert words[8:] == ["--config", "job.yaml", "--seed", "3"]


@pytest.mark.extended
def test_deepspeeds_own_launcher(job, tmp_path):
    """As the first of two machines. With `nossh` it calls on no other, and the rank ends before it joins them."""
    (tmp_path / "hosts").write_text("127.0.0.1 slots=1\nlocalhost slots=1\n")
    fields = two_ranks("zero2") | {"num_machines": 2, "machine_rank": 0, "main_process_ip": "127.0.0.1"}
    fields |= {"deepspeed_multinode_launcher": "nossh", "deepspeed_hostfile": "hosts"}
    folders = with_deepspeed()
    path = os.pathsep.join([*(str(folder / "bin") for folder in folders), os.environ["PATH"]])
    run([*RUN, *OPTIONS, "trl", "sft", *job(**fields)], *folders, cwd=tmp_path, PATH=path, ENDING="os._exit(0)")
    [rank] = ranks(tmp_path)
    assert "--skip=layers" in rank["command"] and (tmp_path / ".deepspeed_env").is_file()


@pytest.mark.extended
@pytest.mark.parametrize("launcher", [None, "single_gpu", "torchrun"])
def test_ctrl_c_ends_every_process(job, launcher, tmp_path):
    command = [sys.executable, *RUN, *OPTIONS, "trl", "sft", *job(**two_ranks(launcher) if launcher else {})]
    variables = environment(ENDING="pathlib.Path('waiting').touch(); time.sleep(600)")
    with subprocess.Popen(command, env=variables, start_new_session=True, stdout=subprocess.PIPE) as process:
        while process.poll() is None and not (tmp_path / "waiting").exists():
            time.sleep(0.1)
        os.killpg(process.pid, signal.SIGINT)
        process.communicate(timeout=120)  # the ranks hold the pipe too
    assert process.returncode == 130


@pytest.mark.extended
@pytest.mark.parametrize("form", ["-m trl.scripts.sft", "trl sft"])
def test_under_a_launcher_nothing_is_launched_again(job, form, tmp_path):
    accelerate = ["-m", "accelerate.commands.launch", "--num_processes", "1"]
    result = run([*accelerate, *RUN, "--report", *form.split(), *job(num_processes=8, stale=1)], cwd=tmp_path)
    assert "already started this process, so these have no effect: num_processes\n" in result.stderr
    assert "TRL's script ignores the unknown field stale in job.yaml\n" in result.stderr
    assert ["head", "SFTTrainer", "training", "ran", "2"] in [line.split()[:5] for line in result.stderr.splitlines()]


@pytest.mark.extended
def test_verify_takes_the_command_and_says_what_it_leaves_out(job, tmp_path):
    command = ["-m", "patchkit", "verify", "trl", "sft", "--num_processes", "8", *job(accelerate_config="zero3")]
    result = run(command, cwd=tmp_path)
    assert "so these have no effect: accelerate_config, num_processes\n" in result.stderr
    assert result.stdout.splitlines()[-1].startswith("PASSED")


@pytest.mark.extended
def test_an_old_trl_that_would_drop_the_launchers_options(job, tmp_path):
    result = run([*RUN, "trl", "dpo", *job(num_processes=2)], *runnable("0.24.0"), status=2, cwd=tmp_path)
    assert "dpo ignores num_processes. Put the launcher first: accelerate launch" in result.stderr


BAD = {
    "trl sft --config missing.yaml": "No such file or directory: 'missing.yaml'",
    "-m trl.scripts.sft --config broken.yaml": 'in "broken.yaml", line 2',
    "trl sft --config empty.yaml": "empty.yaml must contain a YAML mapping",
    "trl sft --config": "--config FILE",
    "trl sft --config typo.yaml": "unknown field learning_rat in typo.yaml. Did you mean learning_rate?",
    "trl sft --config switch.yaml": "Put --multi_gpu on the command line",
    "-m trl.scripts.sft --config job.yaml --max_stesp 1": "no option --max_stesp. Did you mean --max_steps?",
    "trl sft --config job.yaml --max_steps many": "invalid int value: 'many'",
    "trl sft --config job.yaml --accelerate_config zero9": "zero9 is neither a file nor",
    "trl sft --config job.yaml --run-path": "would run TRL's script unpatched",
    "trl sft --config job.yaml --model_name_or_path ./no/such/folder": "No model ./no/such/folder",
    "trl sftt": "invalid choice: 'sftt'",
}


def test_bad_input_gets_one_line_and_other_commands_run(job, tmp_path):
    job()
    files = {"broken": "a: [1\nb: 2", "empty": "", "typo": "\ufefflearning_rat: 1\r\n", "switch": "multi_gpu: true"}
    for name, text in files.items():
        (tmp_path / f"{name}.yaml").write_text(text, encoding="utf-8")
    lines = [["run", *shlex.split(line)] for line in (*BAD, "trl env")]
    code = f"""
        import json
        from click.testing import CliRunner
        from patchkit.cli import main

        results = [CliRunner().invoke(main, line) for line in {lines}]
        print(json.dumps([(result.exit_code, result.output) for result in results]))
    """
    *results, env = json.loads(python(code, cwd=tmp_path, forked=True, PYTHONWARNINGS="ignore").stdout)
    for message, (status, output) in zip(BAD.values(), results, strict=True):
        assert status == 2 and message in output and output.count("\n") == 1, output
    assert env[0] == 0 and "TRL version" in env[1]
