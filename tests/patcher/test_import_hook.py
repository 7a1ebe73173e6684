"""`patch_all` on a toy package, each test in new processes: the hook, grafting and the options."""

import json
import re
import shutil

import pytest

from tests.patcher.toy import PRELUDE, TOY, WORKS
from tests.support import run


def test_the_patched_module_is_the_real_one_and_shows_its_source(toy):
    toy("""
        patch_all()
        assert values() == PATCHED
        assert statuses() == {"value": "applied", "other": "applied"}
        import toy.things as things
        assert things.__file__.endswith("toy/things.py")
        assert shows_its_source()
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
        assert shows_its_source()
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
        assert "`Thing.value`" in str(caught[0].message)
        assert {outcome.code for outcome in report().rules} == {"module-changed"}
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
        "<sys>:0: PatchkitWarning: patchkit: rule other does not apply to toy unknown, so toy.things runs without "
        "the feature mine [rule-ambiguous]: toy/things.py: expected" in output.stderr
    )
    assert re.search(r"declined +rule-ambiguous", output.stdout)
    assert "PatchkitError: patchkit (strict=True): rule other" in toy("patch_all(strict=True)", status=1).stderr
    toy("patch_all(strict=True, skip='mine'); assert values() == (1001, 20)")


def test_the_report_is_data(toy):
    data = json.loads(toy(f"{WORKS}; import json; print(json.dumps(report().as_dict()))").stdout)
    assert data["rules"][0] == {
        **{"rule": "value", "feature": "head", "package": "toy", "version": "unknown"},
        **{"module": "toy.things", "status": "applied", "code": "", "reason": "", "remedy": ""},
    }
    assert (data["paths"], data["tokens"], data["swaps"]) == ([], {}, [])


OTHER_HOOK = """
        from importlib.machinery import PathFinder, SourceFileLoader
        class Loader(SourceFileLoader):
            pass
        class OtherFinder:
            def find_spec(self, name, path, target=None):
                if name == "toy.things":
                    spec = PathFinder.find_spec(name, path)
                    spec.loader = Loader(name, spec.origin)
                    return spec
        warnings.resetwarnings()
"""


@pytest.mark.parametrize(
    ("order", "code"),
    [
        ("sys.meta_path.insert(0, OtherFinder()); patch_all()", "module-loader"),
        ("patch_all(); sys.meta_path.insert(0, OtherFinder())", "module-past-hook"),
    ],
)
def test_another_import_hook_is_noticed(toy, order, code):
    toy(f"""{OTHER_HOOK}
        {order}
        assert values() == STOCK
        assert [(o.code, o.status) for o in report().rules] == [({code!r}, "declined")] * 2
    """)


@pytest.mark.parametrize("then", ["", "import wave; print('next', file=sys.stderr)"], ids=["exit", "next import"])
def test_a_hook_that_gets_ahead_is_warned_of_unasked(toy, then):
    said = toy(f"""{OTHER_HOOK}
        patch_all()
        sys.meta_path.insert(0, OtherFinder())
        values()
        {then}
    """).stderr
    assert "toy.things was loaded past patchkit's hook, so it runs without the fused head" in said
    warning = "[module-loader]: it is loaded by __main__.Loader"
    assert said.count(warning) == 1 and warning in said.partition("next")[0]


HELPER = """
        RL_REPLACEMENTS.add_rule(Rule(name="user", feature="head", module="toy.user", function="f", patch="- 1\\n+ 2"))
        RL_REPLACEMENTS.add_rule(Rule(name="value", feature="head", module="toy.things", function="Thing.value",
                                      uses=("fast",), patch="- slow($x)\\n+ fast($x)", helper_of=("toy.user",)))
"""


def test_a_module_whose_helper_another_hook_takes_stays_stock(toy):
    toy.source.with_name("user.py").write_text("from toy import things\ndef f():\n    return 1\n")
    toy(f"""{OTHER_HOOK}{HELPER}
        def run(place):
            patch_all()
            sys.meta_path.insert(place, OtherFinder())
            from toy import user
            assert (user.f(), values(), set(statuses().values())) == (1, STOCK, {{"declined"}})
        assert [status_of(fork(run, place)) for place in (0, 1)] == [0, 0]
    """)


def test_hooks_that_only_wrap_or_delay_the_loader_leave_the_patch_in_place(toy):
    toy("""
        import importlib.util, types
        class Wrapper:
            asking = False
            def find_spec(self, name, path, target=None):
                if name == "toy.things" and not self.asking:
                    self.asking = True
                    spec = importlib.util.find_spec(name)
                    spec.loader = self.wrap(spec.loader)
                    return spec
        def run(wrap):
            patch_all(strict=True)
            sys.meta_path.insert(0, Wrapper())
            sys.meta_path[0].wrap = wrap
            import toy.things, wave
            assert values() == PATCHED and set(statuses().values()) == {"applied"}
        def plain(loader):
            return types.SimpleNamespace(create_module=loader.create_module, exec_module=loader.exec_module)
        assert [status_of(fork(run, wrap)) for wrap in (plain, importlib.util.LazyLoader)] == [0, 0]
    """)


def test_finding_a_module_is_not_importing_it(toy):
    toy("""
        import importlib.util
        patch_all()
        spec = importlib.util.find_spec("toy.things")
        assert not os.path.exists(os.environ["PATCHKIT_CACHE_DIR"]) and b"patchkit" not in pickle.dumps(spec)
        assert values() == PATCHED
    """)


def test_a_zipped_package_is_declined_with_the_reason(toy, tmp_path):
    archive = shutil.make_archive(tmp_path / "packed", "zip", toy.site)
    said = toy("warnings.resetwarnings(); patch_all(); assert values() == STOCK; print(report())", archive)
    assert "zipimport.zipimporter" in said.stderr and "module-loader" in said.stdout


def test_imports_in_other_threads_do_not_upset_the_hook(toy):
    toy("""
        import importlib.util, threading
        patch_all()
        sys.setswitchinterval(1e-6)
        def churn():
            while not done.is_set():
                sys.modules.pop("passing", None) or sys.modules.setdefault("passing", sys)
        done = threading.Event()
        threading.Thread(target=churn, daemon=True).start()
        assert not any(sys.meta_path[0].find_spec("absent", None) for _ in range(3000))
        done.set()
    """)


def test_a_call_that_raises_leaves_the_call_before_it_in_force(toy):
    toy.source.write_text(TOY.replace("slow(20)", "20"))
    toy("""
        patch_all(only="head")
        try:
            patch_all(only="mine", strict=True)
        except patchkit.PatchkitError:
            assert values() == (1001, 20)
        else:
            raise AssertionError("strict did not raise")
    """)


def test_a_notebook_that_reloads_and_reruns_its_cells(toy):
    toy("""
        from toy import things
        for cell in range(3):
            patch_all()
            patch_all()
            assert values() == PATCHED and shows_its_source() and set(statuses().values()) == {"applied"}
            # IPython's autoreload takes a newer file for an edit.
            assert os.path.getmtime(things.__file__) <= os.path.getmtime(things.__spec__.origin)
            importlib.reload(things)
            importlib.reload(patchkit)
            assert values() == PATCHED and shows_its_source()
        patch_all(only=())
        assert values() == STOCK and things.__file__ == things.__spec__.origin
        assert "RL_REPLACEMENTS" not in inspect.getsource(things.Thing) + inspect.getsource(things.Thing.other)
    """)


def test_an_upgrade_under_a_running_process_is_not_mixed_into_it(toy):
    toy(f"""
        patch_all()
        values()
        with open({str(toy.source)!r}, "w") as file:
            file.write({TOY.replace("10", "300").replace("20", "400")!r})
        for features, expected in (None, PATCHED), ("head", (1001, 20)), ((), STOCK), (None, PATCHED):
            patch_all(only=features)
            assert values() == expected
        importlib.reload(sys.modules["toy.things"])
        assert values() == (30001, 40000)
    """)


def test_a_private_method_is_grafted(toy):
    toy.source.write_text(TOY + "class _Hidden:\n    def __f(self):\n        return 1\n")
    toy("""
        from toy.things import _Hidden
        RL_REPLACEMENTS.add_rule(Rule(name="f", feature="f", module="toy.things", function="_Hidden.__f",
                                      patch="- 1\\n+ 2"))
        patch_all()
        assert _Hidden()._Hidden__f() == 2
    """)


@pytest.mark.parametrize(("place", "expected"), [("", "PATCHED"), ("    ", "STOCK")], ids=["top level", "main only"])
def test_spawned_workers_after_a_change_of_folder(toy, tmp_path, place, expected):
    lines = ['if __name__ == "__main__":' * bool(place), f"{place}patch_all()", 'if __name__ == "__main__":']
    (tmp_path / "script.py").write_text(
        PRELUDE
        + "\n".join(lines)
        + f"""
    import multiprocessing
    from toy.things import Thing
    os.chdir("tmp")
    for method in "spawn", "forkserver":
        with multiprocessing.get_context(method).Pool(1) as pool:
            assert pool.apply_async(Thing.other).get(120) == {expected}[1]
            assert type(pool.apply_async(Thing).get(120)) is Thing
    assert values() == PATCHED and not os.listdir()
    """
    )
    run(["script.py"], toy.site, cwd=tmp_path, PATCHKIT_CACHE_DIR=toy.cache)


def test_a_module_that_finds_data_beside_itself_still_does(toy):
    toy.source.write_text(TOY + "HERE = __file__\n")
    toy(f"{WORKS}; import toy.things; assert toy.things.HERE == {str(toy.source)!r}")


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
