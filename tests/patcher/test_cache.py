"""The cache, on a toy package: its key, its checks, crowds, faults and pruning."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from click.testing import CliRunner

from patchkit.cli import main
from patchkit.patcher import eviction
from tests.patcher.toy import TOY, WORKS, Toy
from tests.support import ROOT

WARNING = "patchkit cannot keep its cache in"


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


@pytest.mark.parametrize("file", ["toy/things.py", "manifest.txt"])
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
    assert output.stderr.count(WARNING) == 1


def test_the_key_covers_the_patcher_itself(toy, tmp_path):
    copy = shutil.copytree(ROOT / "patchkit", tmp_path / "upgraded" / "patchkit")
    with open(copy / "patcher" / "editor.py", "a") as file:
        file.write("# the same version\n")
    toy(WORKS)
    toy(WORKS, cwd=copy.parent)
    assert len(toy.entries()) == 2


def test_it_is_private_whatever_the_umask(toy):
    toy(f"os.umask(0); {WORKS}")
    assert {path.stat().st_mode & 0o077 for path in (toy.cache, *toy.cache.rglob("*"))} == {0}


def test_a_file_that_others_could_have_written_or_that_is_a_pipe_is_replaced(toy):
    toy("""
        import pathlib, patchkit.patcher.editor
        def run():
            patch_all()
            assert values() == PATCHED
        assert status_of(fork(run)) == 0
        files = [path for path in pathlib.Path(os.environ["PATCHKIT_CACHE_DIR"]).rglob("*.*")]
        assert len(files) == 3
        for path in files:
            for spoil in lambda: path.chmod(0o666), lambda: (path.unlink(), os.mkfifo(path, 0o600)):
                spoil()
                assert status_of(fork(run)) == 0 and path.stat().st_mode == 0o100600
    """)


# Forks of a process that has imported libcst, but has not touched the cache.
RANK = """
        import signal, patchkit.patcher.editor
        def rank(cache, dies_at=None, start=None):
            renames, replace = iter(range(9)), os.replace
            def last_rename(source, target):
                if next(renames) == dies_at:
                    os.truncate(source, 20)
                    os.kill(os.getpid(), signal.SIGKILL)
                replace(source, target)
            os.replace = last_rename
            if start:
                start.wait(300)
            patch_all(cache_dir=cache, strict=True)
            assert values() == PATCHED and "torch" not in sys.modules
            with open(sys.modules["toy.things"].__file__) as file:
                assert file.read() == EXPECTED
        with open(os.environ["SOURCE"]) as file:
            EXPECTED = file.read().replace("functools\\n", "functools\\nfrom patchkit import RL_REPLACEMENTS\\n", 1)
        EXPECTED = EXPECTED.replace(" slow(", ' RL_REPLACEMENTS["fast"](', 2)
"""


def test_sixteen_cold_processes_at_once_of_which_one_is_killed(toy):
    code = f"""{RANK}
        import gc, multiprocessing
        gc.freeze()
        for turn in range(20):
            start = multiprocessing.get_context("fork").Barrier(16)
            caches = [f"{toy.cache}/{{turn}}/{{max(index, 13)}}" for index in range(16)]  # the last two have their own
            ranks = [fork(rank, cache, None if index else turn % 3, start) for index, cache in enumerate(caches)]
            doomed, *others = map(status_of, ranks)
            assert doomed in (0, -signal.SIGKILL) and others == [0] * 15  # it may find nothing left to write
    """
    toy(code, SOURCE=toy.source)
    entries = list(toy.cache.glob("*/*/*"))
    assert len(entries) == 60
    for entry in entries:
        files = sorted(path.name for path in entry.rglob("*.*"))
        assert [name for name in files if not name.endswith(".tmp")] == ["manifest.txt", "things.code", "things.py"]
        assert len(files) <= 4


def test_a_writer_killed_at_any_file_leaves_nothing_in_the_way(toy):
    code = f"""{RANK}
        for file in range(3):
            cache = f"{toy.cache}/{{file}}"
            assert [status_of(fork(rank, cache, dies_at)) for dies_at in (file, None, 0)] == [-signal.SIGKILL, 0, 0]
    """
    toy(code, SOURCE=toy.source)


@pytest.mark.parametrize("first", ["", "values()"], ids=["on import", "grafted"])
def test_on_a_full_disk_the_source_is_served_from_memory(toy, first):
    said = toy(f"""
        import resource, patchkit.patcher.editor
        {first}
        sys.dont_write_bytecode = True
        resource.setrlimit(resource.RLIMIT_FSIZE, (50, 50))
        warnings.simplefilter("always")
        {WORKS}
        patch_all()
        from toy.things import Thing, __file__
        linecache.clearcache()
        assert "RL_REPLACEMENTS[" in inspect.getsource(Thing.other) and os.path.exists(__file__)
    """).stderr
    assert said.count(WARNING) == 1 and "rewrites on every start" in said
    assert not [path for folder in (toy.cache, toy.temporary) for path in folder.rglob("*") if path.is_file()]
    toy(WORKS)


@pytest.fixture
def open_toy():
    """One that a user other than root can reach."""
    with tempfile.TemporaryDirectory() as folder:
        os.chmod(folder, 0o755)
        toy = Toy(Path(folder))
        toy.temporary.chmod(0o1777)
        yield toy


@pytest.mark.parametrize("fault", ["read-only cache", "read-only home", "no home", "edited read-only entry"])
def test_an_ordinary_user_with_nowhere_to_write_gets_a_private_temporary_folder(open_toy, fault):
    home, cwd = (open_toy.site.with_name(name) for name in ("home", "cwd"))
    for folder in home, cwd, open_toy.cache:
        folder.mkdir()
        folder.chmod(0o777)
    code = f"""
        import multiprocessing.popen_fork, pathlib, pwd, patchkit.patcher.editor
        if os.getuid() == 0:  # whom no mode stops
            os.setuid(54321)
        def run(is_cold):
            {WORKS}
            patch_all()
            assert shows_its_source() and ("patchkit.patcher.editor" in sys.modules) == is_cold
        cache = pathlib.Path(os.environ["PATCHKIT_CACHE_DIR"])
        if "entry" in {fault!r}:
            assert status_of(fork(run, True)) == 0
            (source,) = cache.rglob("*.py")
            source.write_text(source.read_text().replace("(10)", "(99)"))
            for path in cache.rglob("*"):
                path.chmod(0o500)
        if {fault!r} == "no home":
            del os.environ["HOME"]
            pwd.getpwuid = {{}}.__getitem__
        warnings.simplefilter("always")
        assert status_of(fork(run, True)) == 0
        del sys.modules["patchkit.patcher.editor"]
        assert status_of(fork(run, "entry" in {fault!r})) == 0
    """
    home.chmod(0o555)
    open_toy.cache.chmod(0o555 if fault == "read-only cache" else 0o777)
    chosen = "" if "home" in fault else open_toy.cache
    said = open_toy(code, cwd=cwd, HOME=home, XDG_CACHE_HOME="", PATCHKIT_CACHE_DIR=chosen).stderr
    (fallback,) = open_toy.temporary.iterdir()
    assert said.count(WARNING) == said.count(f"so it uses {fallback}") == 2  # once in each process
    assert fallback.stat().st_mode & 0o777 == 0o700 and not list(cwd.iterdir())


def test_a_temporary_folder_that_others_can_write_to_is_not_used(toy):
    toy.cache.touch()
    (fallback := toy.temporary / f"patchkit-{os.getuid()}").mkdir()
    fallback.chmod(0o777)
    assert "rewrites on every start" in toy(f"warnings.resetwarnings(); {WORKS}").stderr
    assert not list(fallback.iterdir())


def test_a_running_process_outlives_its_entry(toy):
    toy(f"""
        import shutil
        {WORKS}
        shutil.rmtree(os.environ["PATCHKIT_CACHE_DIR"])
        linecache.checkcache()
        assert shows_its_source()
        linecache.clearcache()
        assert shows_its_source()
        patch_all(only=())
        assert values() == STOCK
    """)


def aged(path, days):
    os.utime(path, (time.time() - days * 24 * 3600,) * 2, follow_symlinks=False)
    return path


def entry(folder, number, days):
    (path := folder / eviction.entry_name(f"{number:040x}")).mkdir()
    return aged(path, days)


def test_only_a_cold_start_prunes_and_use_keeps_an_entry_young(toy):
    toy(WORKS)
    (used,) = (aged(path, 40) for path in toy.cache.iterdir())
    unused = entry(toy.cache, 1, 40)
    toy(WORKS)
    assert unused.exists()
    toy("patch_all(only='head'); values()")
    assert used.exists() and not unused.exists()


@pytest.mark.parametrize(("days", "kept"), [(2, eviction.MOST_ENTRIES), (0.5, 300)])
def test_the_least_recently_used_go_unless_they_were_used_today(tmp_path, days, kept):
    made = [entry(tmp_path, number, days + number / 1000) for number in range(300)]
    eviction.prune_once(tmp_path)
    assert eviction.entries(tmp_path) == made[:kept]


def test_what_a_killed_writer_left_is_pruned(tmp_path):
    folder = entry(tmp_path, 1, 0)
    for name, days in ("old.tmp", 2), ("being-written.tmp", 0):
        (folder / name).touch()
        aged(folder / name, days)
    eviction.prune_once(tmp_path)
    assert [path.name for path in folder.iterdir()] == ["being-written.tmp"]


def clear(folder):
    assert CliRunner().invoke(main, ["cache", "--clear"], env={"PATCHKIT_CACHE_DIR": str(folder)}).exit_code == 0


@pytest.mark.parametrize("remove", [eviction.prune_once, clear])
def test_nothing_but_entries_is_removed(tmp_path, remove):
    for name in "a" * 64, "patchkit-notes":
        (tmp_path / name).mkdir()
    (tmp_path / eviction.entry_name("d" * 40)).symlink_to("patchkit-notes")
    others = {aged(path, 99) for path in tmp_path.iterdir()}
    entry(tmp_path, 1, 99)
    remove(tmp_path)
    assert set(tmp_path.iterdir()) == others
