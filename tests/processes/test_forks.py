"""A forked process must be as good as a new one, or the tests that use it prove less than they seem to."""

import subprocess

import pytest

from tests.processes.forks import forking_python
from tests.support import environment, python, run, trl_release

LOOKS_AROUND = """
import atexit, os, sys
print(__name__, sys.argv, sys.path, os.getcwd(), os.environ["MINE"], {"patchkit", "transformers"} & set(sys.modules))
atexit.register(print, "at exit", file=sys.stderr)
sys.exit(3)
"""


@pytest.mark.parametrize("target", [["script.py"], ["-m", "script"], ["-c", LOOKS_AROUND]], ids=lambda words: words[0])
def test_it_sees_what_python_would_give_it(target, tmp_path):
    (tmp_path / "script.py").write_text(LOOKS_AROUND)
    fresh, forked = (
        run([*target, "-x"], trl_release("1.9.2"), status=3, cwd=tmp_path, forked=forked, MINE=tmp_path)
        for forked in (False, True)
    )
    assert (forked.stdout, forked.stderr) == (fresh.stdout, fresh.stderr)


def test_two_share_no_random_numbers_and_two_ranks_no_hash_seed():
    code = "import numpy, torch; print(torch.rand((), dtype=float).item(), numpy.random.rand(), hash('text'))"
    first, again, second = (python(code, forked=True, RANK=rank).stdout.split() for rank in "001")
    assert first[0] != again[0] and first[1] != again[1] and first[2] != second[2]


def test_it_can_be_killed():
    variables = environment()
    command = [*forking_python(variables), "-c", "import signal; print(flush=True); signal.pause()"]
    with subprocess.Popen(command, env=variables, stdout=subprocess.PIPE) as process:
        process.stdout.readline()
        process.kill()
        process.communicate(timeout=120)  # the pipe closes only when the fork has ended
