"""A plugin: the order of the files, and `--quick`, which keeps the tests that quick.py lists."""

import re

import pytest

from tests.quick import QUICK
from tests.support import ROOT


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="run only the cross-section in tests/quick.py")


def matching(entry, items):
    pattern = re.compile(".*".join(map(re.escape, f"tests/{entry}".split("*"))) + r"($|/|::|\[)")
    return [item for item in items if pattern.match(item.nodeid)]


def is_stale(entry, items):
    """A file that was not collected is only looked for."""
    path = entry.partition("::")[0]
    collected = matching(path, items)
    if not collected:
        return not (ROOT / "tests" / path).exists()
    return all(item.get_closest_marker("extended") for item in matching(entry, collected))


@pytest.hookimpl(tryfirst=True)  # before -m and -k have taken any out
def pytest_collection_modifyitems(config, items):
    has_whole_files = not config.getoption("lf", False) and not any("::" in argument for argument in config.args)
    if stale := [entry for entry in QUICK if has_whole_files and is_stale(entry, items)]:
        message = "\n".join(f"{entry} names no test of the default run" for entry in stale)
        config.hook.pytest_collectreport(report=pytest.CollectReport("tests/quick.py", "failed", message, []))
    if config.getoption("quick"):
        chosen = {item for entry in QUICK for item in matching(entry, items)}
        config.hook.pytest_deselected(items=[item for item in items if item not in chosen])
        items[:] = [item for item in items if item in chosen]
    # The kernels' files are many and short, so with those last, both cores are busy to the end.
    items.sort(key=lambda item: item.nodeid.startswith("tests/kernels/"))
