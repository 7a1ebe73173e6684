"""`patch_all` on a toy package, each test in new processes: the hook, grafting, the options and the cache."""

import json
import subprocess
import sys
import textwrap

import pytest

from tests.support import environment, python

TOY = '''
"""A toy."""
import functools

def logged(function):
    def wrapper(*args):
        return function(*args)
    return wrapper

class Base:
    def value(self):
        return 1

class Thing(Base):
    @logged
    def value(self):
        return super().value() + slow(10)

    @staticmethod
    @functools.cache
    def other():
        return slow(20)

def slow(x):
    return x
'''

PRELUDE = """
import inspect, pickle, sys, traceback, warnings
import patchkit
from patchkit import RL_REPLACEMENTS, Rule, patch_all, report

RL_REPLACEMENTS["fast"] = lambda x: 100 * x
for name, feature in ("value", "head"), ("other", "mine"):
    RL_REPLACEMENTS.add_rule(Rule(name=name, feature=feature, module="toy.things", function="Thing." + name,
                                  uses=("fast",), patch="- slow($x)\\n+ fast($x)"))

def values():
    from toy.things import Thing
    Thing.other.cache_clear()
    return Thing().value(), Thing.other()

def statuses():
    return {outcome.rule: outcome.status for outcome in report().rules}

STOCK, PATCHED = (11, 20), (1001, 2000)
warnings.simplefilter("error")
"""
WORKS = "patch_all(); assert values() == PATCHED"


class Toy:
    def __init__(self, folder):
        self.site, self.cache, self.source = folder / "site", folder / "cache", folder / "site" / "toy" / "things.py"
        self.source.parent.mkdir(parents=True)
        self.source.with_name("__init__.py").touch()
        self.source.write_text(TOY)

    def __call__(self, code, **variables):
        variables = {
            "PATCHKIT_CACHE_DIR": self.cache,
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": "",
        } | variables
        return python(PRELUDE + textwrap.dedent(code), self.site, **variables)

    def entries(self):
        return list(self.cache.glob("*/toy/things.py"))


@pytest.fixture
def toy(tmp_path):
    return Toy(tmp_path)


def test_the_patched_module_is_the_real_one_and_shows_its_source(toy):
    toy("""
        patch_all()
        assert values() == PATCHED
        assert statuses() == {"value": "applied", "other": "applied"}
        import toy.things as things
        assert things.__file__.endswith("toy/things.py")
        assert all("RL_REPLACEMENTS[" in inspect.getsource(x) for x in (things, things.Thing, things.Thing.other))
        assert b"patchkit" not in pickle.dumps(things.Thing())
        RL_REPLACEMENTS["fast"] = lambda x: 1 / 0
        try:
            values()
        except ZeroDivisionError:
            assert 'super().value() + RL_REPLACEMENTS["fast"](10)' in traceback.format_exc()
        else:
            raise AssertionError("the registry was not read")
    """)
    assert toy.source.read_text() == TOY


def test_bytecode_neither_hides_the_patch_nor_keeps_it(toy):
    for code in WORKS, "assert values() == STOCK", WORKS, "assert values() == STOCK":
        toy(code)
    assert list(toy.source.parent.glob("__pycache__/things.*.pyc"))


def test_a_loaded_module_is_grafted(toy):
    toy("""
        from toy.things import Thing
        class Child(Thing):
            pass
        early = Child().value
        patch_all()
        assert (early(), values()) == (1001, PATCHED)
        assert 'RL_REPLACEMENTS["fast"]' in inspect.getsource(Thing.other)
        assert statuses() == {"value": "applied", "other": "applied"}
    """)


def test_a_graft_is_all_or_none(toy):
    toy("""
        from toy.things import Thing
        Thing.value = lambda self: 7
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            patch_all()
        assert values() == (7, 20)
        assert "`Thing.value` is already loaded and differs" in str(caught[0].message)
        assert set(statuses().values()) == {"declined"}
    """)


@pytest.mark.parametrize("first", ["pass", "values()"])
def test_only_and_skip_and_the_last_call_wins(toy, first):
    toy(f"""
        {first}
        patch_all(only="head")
        assert (values(), statuses()) == ((1001, 20), {{"value": "applied"}})
        patch_all(skip=["head"])
        assert (values(), statuses()) == ((11, 2000), {{"other": "applied"}})
        patch_all(only=["head"], skip=["head"])
        assert (values(), statuses()) == (STOCK, {{}})
        hooks = len(sys.meta_path)
        patch_all()
        patch_all()
        assert (values(), len(sys.meta_path)) == (PATCHED, hooks)
        import importlib, toy.things
        importlib.reload(toy.things)
        assert values() == PATCHED
    """)


def test_an_unknown_feature_is_refused(toy):
    assert "skip names an unknown feature: 'haed'. Choose from head," in toy("patch_all(skip='haed')", status=1).stderr


def test_disabled(toy):
    toy("patch_all(strict=True); assert values() == STOCK; assert report().rules == ()", PATCHKIT_DISABLE=1)
    assert not toy.cache.exists()


def test_a_decline_warns_or_under_strict_raises(toy):
    toy.source.write_text(TOY.replace("slow(20)", "slow(20) * slow(1)"))
    output = toy("warnings.resetwarnings(); patch_all(); assert values() == (1001, 20); print(report())")
    assert (
        "PatchkitWarning: patchkit: rule other does not apply to toy unknown: toy/things.py: expected" in output.stderr
    )
    assert "declined" in output.stdout
    assert "PatchkitError: patchkit (strict=True): rule other" in toy("patch_all(strict=True)", status=1).stderr
    toy("patch_all(strict=True, skip='mine'); assert values() == (1001, 20)")


def test_the_report_is_data(toy):
    data = json.loads(toy(f"{WORKS}; import json; print(json.dumps(report().as_dict()))").stdout)
    assert data["rules"][0] == {
        **{"rule": "value", "feature": "head", "package": "toy", "version": "unknown"},
        **{"module": "toy.things", "status": "applied", "reason": ""},
    }


RIVAL = """
        from importlib.machinery import PathFinder, SourceFileLoader
        class Loader(SourceFileLoader):
            pass
        class Rival:
            def find_spec(self, name, path, target=None):
                if name == "toy.things":
                    spec = PathFinder.find_spec(name, path)
                    spec.loader = Loader(name, spec.origin)
                    return spec
        warnings.resetwarnings()
"""


@pytest.mark.parametrize(
    ("order", "reason"),
    [
        ("sys.meta_path.insert(0, Rival()); patch_all()", "loaded by __main__.Loader"),
        ("patch_all(); sys.meta_path.insert(0, Rival())", "loaded past patchkit's hook"),
    ],
)
def test_another_import_hook_is_noticed(toy, order, reason):
    toy(f"""{RIVAL}
        {order}
        assert values() == STOCK
        assert [({reason!r} in o.reason, o.status) for o in report().rules] == [(True, "declined")] * 2
    """)


def test_a_module_that_finds_data_beside_itself_still_does(toy):
    toy.source.write_text(TOY + "HERE = __file__\n")
    toy(f"{WORKS}; import toy.things; assert toy.things.HERE == {str(toy.source)!r}")


def test_a_warm_cache_does_not_import_libcst(toy):
    toy(f"{WORKS}; assert 'libcst' in sys.modules")
    toy(f"{WORKS}; assert 'libcst' not in sys.modules and 'torch' not in sys.modules")
    assert len(toy.entries()) == 1


def test_the_key_covers_the_source_the_patch_the_replacements_and_the_features(toy):
    toy(WORKS)
    toy("RL_REPLACEMENTS['value'] = '- slow($x)\\n+ fast(-$x)'; patch_all(); assert values() == (-999, 2000)")
    toy("RL_REPLACEMENTS['fast'] = 'def fast(x): return -x'; patch_all(); assert values() == (-9, -20)")
    toy("patch_all(skip='head'); assert values() == (11, 2000)")
    toy.source.write_text(TOY.replace("10", "30"))
    toy("patch_all(); assert values() == (3001, 2000)")
    assert len(toy.entries()) == 5


def test_cache_dir_overrides_the_environment(toy, tmp_path):
    toy(f"patch_all(cache_dir={str(tmp_path / 'mine')!r}); assert values() == PATCHED")
    assert not toy.cache.exists()
    assert len(list(tmp_path.glob("mine/*/toy/things.py"))) == 1


@pytest.mark.parametrize("file", ["toy/things.py", "manifest.json"])
@pytest.mark.parametrize("damage", ["truncated", "edited", "missing"])
def test_a_damaged_entry_is_rebuilt_and_never_run(toy, file, damage):
    toy(WORKS)
    (path,) = toy.cache.glob(f"*/{file}")
    good = path.read_text()
    path.unlink()
    if damage != "missing":
        path.write_text(
            good[:90] if damage == "truncated" else good.replace("(10)", "(99)").replace("applied", "declined")
        )
    toy(WORKS)
    assert path.read_text() == good


@pytest.mark.parametrize("damage", ["truncated", "edited", "moved"])
def test_bytecode_is_reused_only_while_it_is_sound(toy, damage, tmp_path):
    counted = "seen = []; sys.addaudithook(lambda event, args: event == 'compile' and seen.append(str(args[1])))"
    check = f"{counted}; {WORKS}; import toy.things as t; assert t.slow.__code__.co_filename == t.__file__; "
    compiles, reuses = check + "assert t.__file__ in seen", check + "assert t.__file__ not in seen"
    toy(compiles)
    toy(reuses)
    (path,) = toy.cache.glob("*/toy/things.code")
    if damage == "moved":
        toy.cache.rename(tmp_path / "moved")
        compiles, reuses = (
            c.replace("all()", f"all(cache_dir={str(tmp_path / 'moved')!r})") for c in (compiles, reuses)
        )
    else:
        path.write_bytes(
            path.read_bytes()[:90] if damage == "truncated" else path.read_bytes().replace(b"fast", b"slow")
        )
    toy(compiles)
    toy(reuses)


@pytest.mark.parametrize("fault", ["unwritable", "open to others"])
def test_an_unusable_cache_warns_once_and_still_patches(toy, fault):
    if fault == "unwritable":
        toy.cache.write_text("a file, where root too cannot make a folder")
    else:
        toy(WORKS)
        next(toy.cache.iterdir()).chmod(0o777)
    shows_source = "import toy.things as t; assert 'RL_REPLACEMENTS' in open(t.__file__).read()"
    output = toy(f"warnings.simplefilter('always'); {WORKS}; patch_all(); {shows_source}")
    assert output.stderr.count("patchkit cannot keep its cache in") == 1


def test_cold_processes_at_once(toy):
    variables = environment(toy.site, PATCHKIT_CACHE_DIR=toy.cache)
    processes = [subprocess.Popen([sys.executable, "-c", PRELUDE + WORKS], env=variables) for _ in range(8)]
    assert [process.wait() for process in processes] == [0] * 8
    files = sorted(path.name for path in toy.cache.rglob("*") if path.is_file())
    assert files == ["manifest.json", "things.code", "things.py"]


SWEEP = """
    RL_REPLACEMENTS.add_rule(Sweep(name="all", feature="swept", module="toy.*s", uses=("fast",),
                                   patch="- slow($x)\\n+ fast($x)"))
"""


@pytest.mark.parametrize("first", ["", "values()"], ids=["on import", "grafted"])
def test_a_sweep_reaches_each_module_that_its_glob_names(toy, first):
    for name in "others", "unnamed":
        toy.source.with_name(f"{name}.py").write_text(TOY)
    toy.source.with_name("needless.py").write_text("def f():\n    return 1\n")
    toy(f"""
    from patchkit.patcher.registry import Sweep
    {SWEEP}
    {first}
    patch_all(only="swept", strict=True)
    from toy import needless, others, unnamed
    assert values() == PATCHED and (others.Thing().value(), unnamed.Thing().value()) == (1001, 11)
    found = {{outcome.module: outcome.status for outcome in report().rules}}
    assert found == {{"toy.things": "applied", "toy.others": "applied", "toy.needless": "not-needed"}}
    patch_all(only=())
    assert values() == STOCK
    """)
