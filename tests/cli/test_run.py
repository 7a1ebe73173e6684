import socket
import textwrap
import zipfile

import pytest
from click.testing import CliRunner

from patchkit.cli import main
from tests.support import python, run

RUN = ["-m", "patchkit", "run"]
LOOKS_AROUND = """
import atexit, pickle, sys

class Mine:
    pass

print(sys.argv, sys.path[0], __name__, __file__, __package__, __spec__ and __spec__.name, type(__loader__).__name__)
atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Mine()))) is Mine))
raise EOFError("the script's own")
"""


@pytest.mark.parametrize("target", [["link.py"], ["-m", "package.train"], ["package.zip"]], ids=" ".join)
def test_a_script_sees_what_python_would_give_it(target, tmp_path):
    (tmp_path / "package").mkdir()
    (tmp_path / "package" / "train.py").write_text(LOOKS_AROUND)
    (tmp_path / "link.py").symlink_to("package/train.py")
    with zipfile.ZipFile(tmp_path / "package.zip", "w") as archive:
        archive.writestr("__main__.py", LOOKS_AROUND)
    arguments = [*target, "--help", "-m", "--", "--report"]
    theirs, ours = (run([*prefix, *arguments], status=1, cwd=tmp_path) for prefix in ([], RUN))
    assert (ours.stdout, ours.stderr) == (theirs.stdout, theirs.stderr)
    assert ours.stdout.endswith("True\n") and ours.stderr.endswith("EOFError: the script's own\n")


def test_options_and_rules_reach_the_script_and_its_spawned_workers(tmp_path):
    files = {
        "rules/answers.py": "def answer():\n    return 1 + 1",
        "rules/mine.py": """
            import patchkit
            rule = patchkit.Rule(name="two", feature="mine", module="answers", function="answer", patch="- 1 + 1\\n+ 3")
            patchkit.RL_REPLACEMENTS.add_rule(rule)
        """,
        "train.py": """
            import dataclasses, multiprocessing, sys
            import answers

            @dataclasses.dataclass
            class Result:
                value: int

            def work():
                return Result(answers.answer())

            if __name__ == "__main__":
                import patchkit
                patchkit.patch_all(only="head")
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(work(), pool.apply_async(work).get(timeout=120))
                sys.exit(7)
        """,
    }
    (tmp_path / "rules").mkdir()
    for name, source in files.items():
        (tmp_path / name).write_text(textwrap.dedent(source))
    options = ["--rules", "rules/mine.py", "--only", "mine", "--strict", "--cache-dir", "cache", "--report"]
    result = run([*RUN, *options, "train.py"], status=7, cwd=tmp_path)
    assert result.stdout == "Result(value=3) Result(value=3)\n"
    assert ["two", "mine", "answers", "unknown", "applied"] in map(str.split, result.stderr.splitlines())
    assert list((tmp_path / "cache").rglob("answers.py"))


def test_trls_own_script(sft, tmp_path):
    result = run([*RUN, "--report", *sft], cwd=tmp_path)
    assert ["head", "SFTTrainer", "training", "ran", "2"] in [line.split()[:5] for line in result.stderr.splitlines()]
    assert (tmp_path / "out" / "model.safetensors").is_file()


def test_torchrun_patches_every_rank_and_one_reports(tmp_path):
    (tmp_path / "train.py").write_text(
        "import os, patchkit.replacements as r; open(os.environ['RANK'], 'w').write(' '.join(sorted(r.ACTIVE)))"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    result = run([*torchrun, *RUN, "--report", "--only", "packing", "train.py"], cwd=tmp_path)
    assert [(tmp_path / rank).read_text() for rank in "01"] == ["head packing"] * 2
    assert result.stderr.count("patchkit has changed nothing") == 1


@pytest.mark.parametrize(
    ("arguments", "variables", "message"),
    [
        (["run", "missing.py"], {}, "There is no file missing.py"),
        (["run", "-m", "torch.distributed.run", "train.py"], {}, "is a launcher"),
        (["run", "bin/trl", "sft"], {}, "is a launcher"),
        (["verify", "trl", "env"], {}, "`trl env` is no training command"),
        (["verify", "--skip", "heads", __file__], {}, "--skip names an unknown feature: 'heads'"),
        (["verify", "--steps", "0", __file__], {}, "--steps"),
        (["verify", __file__], {"WORLD_SIZE": "2"}, "one process on one device"),
    ],
)
def test_bad_input(arguments, variables, message):
    result = CliRunner().invoke(main, arguments, env=variables)
    assert result.exit_code == 2 and message in result.output


def test_help_imports_no_torch():
    python("""
        import sys
        from patchkit.cli import main
        for command in [], ["run"], ["verify"]:
            main([*command, "--help"], standalone_mode=False)
        assert not {"numpy", "torch", "transformers"} & set(sys.modules)
    """)
