"""A toy package with two rules, and new processes that import it."""

import textwrap

from tests.support import python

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
import importlib, inspect, linecache, os, pickle, sys, traceback, warnings
import patchkit
from patchkit import RL_REPLACEMENTS, Rule, patch_all, report

for name in {rule.name for rule in RL_REPLACEMENTS.rules}:  # `strict` would rewrite all of TRL
    del RL_REPLACEMENTS[name]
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

def fork(work, *arguments):
    from multiprocessing import get_context
    (child := get_context("fork").Process(target=work, args=arguments)).start()
    return child

def status_of(child):
    child.join()
    return child.exitcode

def shows_its_source():
    import toy.things as things
    return all("RL_REPLACEMENTS[" in inspect.getsource(x) for x in (things, things.Thing, things.Thing.other))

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
        self.temporary = folder / "tmp"
        self.temporary.mkdir()

    def __call__(self, code, *paths, **variables):
        variables = {
            "PATCHKIT_CACHE_DIR": self.cache,
            "TMPDIR": self.temporary,
            "PYTHONDONTWRITEBYTECODE": "",
            "PYTHONPYCACHEPREFIX": "",
        } | variables
        return python(PRELUDE + textwrap.dedent(code), *paths, self.site, **variables)

    def entries(self):
        return list(self.cache.glob("*/toy/things.py"))
