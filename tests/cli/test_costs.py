"""What verify says of times and memory, from made-up ones."""

import itertools
import re
from types import SimpleNamespace

import numpy as np
import pytest

from patchkit.cli.verification import meter, progress
from patchkit.cli.verification.chance import side_of
from patchkit.cli.verification.costs import costs
from patchkit.cli.verification.records import Cost, Run, Step
from patchkit.cli.verify import verify

DEFAULT_STEPS = next(option.default for option in verify.params if option.name == "steps")


def share_shown(ratio, pairs, jitter, stalls=0.0):
    """Batches differ severalfold, each run has a speed of its own, and a stall takes up to four times as long."""
    rng, shape = np.random.default_rng(0), (2000, pairs, 2)
    times = rng.lognormal(0, 0.5, (2000, pairs, 1)) * rng.lognormal(0, 0.02, (2000, 1, 2)) * [ratio, 1]
    times *= rng.lognormal(0, jitter, shape) * np.where(rng.random(shape) < stalls, rng.uniform(1, 4, shape), 1)
    return np.mean([side_of(each) != 0 for each in times.tolist()])


@pytest.mark.parametrize("pairs", [3, 4, 19])
@pytest.mark.parametrize(
    ("jitter", "stalls", "most"), [(0.003, 0, 0.002), (0.1, 0, 0.005), (0.05, 0.1, 0.005), (0.3, 0, 0.01)]
)
def test_equal_sides_very_rarely_get_a_ratio(pairs, jitter, stalls, most):
    """However large the jitter, the interval's own level is 1%."""
    assert share_shown(1, pairs, jitter, stalls) <= most


@pytest.mark.parametrize(
    ("ratio", "pairs", "jitter"), [(3, DEFAULT_STEPS - 1, 0.1), (1 / 3, DEFAULT_STEPS - 1, 0.1), (1.3, 19, 0.05)]
)
def test_a_real_difference_gets_one(ratio, pairs, jitter):
    assert share_shown(ratio, pairs, jitter) >= 0.98


def run(update, sampling=0, replayed=0, gib=1, **others):
    """Each is one number for all five steps, or a list."""
    columns = {"update": update, "sampling": sampling, "replayed": replayed, "gib": gib} | others
    steps = []
    for values in zip(*np.broadcast_arrays(*columns.values(), *[[0] * 5] * (np.ndim(update) == 0)), strict=False):
        step = dict(zip(columns, map(float, values), strict=False))
        cost = Cost(peak_bytes=int(step.pop("gib") * 2**30), **{name: step.pop(name) for name in others})
        cost.seconds.update(step)
        steps.append(Step("", "", (), {}, False, cost))
    return Run(steps)


def table(stock, patched):
    text = costs(stock, patched, by_sampler=True)
    cells = [re.split("  +", line) for line in text.partition("\n\n")[0].splitlines()[2:]]
    return {name: rest for name, *rest in cells}, text.partition("\n\n")[2]


def test_a_step_in_parts_without_its_warm_up():
    patched = run([30, 1, 0.2, 1.2, 1.6], [20, 1, 1, 1, 1], gib=4, compiling=[10, 0, 3, 0, 0])
    rows, remarks = table(run(4, 20, 1, gib=10), patched)
    assert rows == {
        "sampling": ["20 s", "1 s", "20.0x faster (20.0 to 20.0 by step)"],
        "rewards and other replayed calls": ["1 s", "1 s", "timed in stock only"],
        "update": ["4 s", "1 s", "4.0x faster (2.5 to 20.0 by step)"],
        "whole step": ["25 s", "3 s", "8.3x faster (6.9 to 11.4 by step)"],
        "left out: step 1, the warm-up": ["25 s", "61 s"],
        "left out: later compilation": ["0 s", "3 s"],
        "peak memory, resident": ["10 GiB", "4 GiB", "2.5x less (2.5 to 2.5 by step)"],
    }
    assert "--steps" not in remarks


@pytest.mark.parametrize(
    ("stock", "patched", "time", "memory", "remark"),
    [
        (run(1), run(3, gib=2), "3.0x slower", "2.0x more", "means for one step"),
        (run(1.05, gib=1.05), run(1), "no measurable", "no measurable", "--steps 20"),
        (run([1, 9, 1, 1, 1], gib=[1, 1, 2, 1, 1]), run(1), "no measurable", "no measurable", "--steps 20"),
        (run(2, gib=2), run(1, gib=[2, 1, 1, 1, 1]), "2.0x faster", "no measurable", ""),
        (run([9, 9, 9]), run([1, 1, 1]), "too few steps", "too few steps", "at least --steps 4"),
        (run([9]), run([1]), "too few steps", "too few steps", "at least --steps 4"),
        (run(2, queued=1), run(1), "no measurable", "no measurable", "waited for a core for 50%"),
        (run(2, queued=1.4), run(1, queued=0.7), "2.0x faster", "no measurable", "and patched for 70%"),
        (run(9, queued=4.5), run(1), "9.0x faster", "no measurable", "waited for a core for 50%"),
    ],
)
def test_a_ratio_only_where_the_steps_show_one(stock, patched, time, memory, remark):
    rows, remarks = table(stock, patched)
    assert rows["whole step, all update"][2].startswith(time) and rows["peak memory, resident"][2].startswith(memory)
    assert remark in remarks


@pytest.mark.parametrize(
    ("seconds", "columns", "expected"),
    [(1, 25, "no measurable"), (8, 200, "no measurable"), (0.5, 50, "4.0x faster"), (1, 200, "4.0x faster")],
)
def test_completions_of_another_length_make_no_difference(seconds, columns, expected):
    rows, _ = table(run(1, 4, columns=100), run(1, seconds, columns=columns))
    assert rows["sampling"][2].startswith(expected)


@pytest.mark.parametrize(
    ("period", "steps", "whole", "advice"),
    [
        (2, 7, ["7 s", "2 s", "3.5x faster (3.5 to 3.5 by step)"], None),
        (2, 6, ["7 s", "2 s", "too few steps"], 7),
        (8, 5, ["-", "-", "too few steps"], 16),
    ],
)
def test_samples_that_last_for_several_steps(period, steps, whole, advice):
    samples = np.arange(steps) % period == 0
    rows, remarks = table(run([3] * steps, 8 * samples), run([1] * steps, 2 * samples))
    assert rows["whole step"] == whole and rows["update"][2].startswith("3.0x faster")
    assert re.findall(r"at least --steps (\d+)", remarks) == ([str(advice)] if advice else [])


def test_the_meter_counts_each_part_and_not_what_is_between(monkeypatch):
    clock = SimpleNamespace(perf_counter=lambda: clock.now, now=0)
    monkeypatch.setattr(meter, "time", clock)

    def work(seconds):
        clock.now += seconds

    counter = meter.Meter()
    work(1)
    counter._compile(counter._compile, work, 2)
    with counter.paused():
        counter._compile(work, 100)
        with counter.counting("sampling"):
            work(4)
        work(100)
    work(8)
    with counter.paused():
        assert (counter.cost.seconds, counter.cost.compiling) == ({"update": 9, "sampling": 4}, 2)


def test_progress_is_whole_lines_and_is_never_silent_for_long(monkeypatch, tmp_path, capsys):
    clock, writes = SimpleNamespace(monotonic=lambda: clock.now, now=0), iter(["step 1", " of 2\n", "", "", "x\n"])

    def sleep(_):
        clock.now += 20
        with (tmp_path / "progress").open("a") as file:
            file.write(next(writes))

    clock.sleep, statuses = sleep, itertools.chain([None] * 5, [3])
    monkeypatch.setattr(progress, "time", clock)
    (tmp_path / "progress").touch()
    assert progress.Progress().follow(SimpleNamespace(poll=statuses.__next__), "stock", tmp_path / "progress") == 3
    assert capsys.readouterr().err.splitlines() == [
        "[ 0:00] stock: loading",
        "[ 0:40] stock: step 1 of 2",
        "[ 1:20] stock: step 1 of 2, still running",
        "[ 1:40] stock: x",
    ]
