import sys

import pytest

from patchkit.patcher.registry import Registry, Rule

CASE = "def f(g, h):\n    return g(1)"


def rule(**fields):
    defaults = {"name": "r", "feature": "head", "module": "m", "function": "f", "patch": "- g(1)\n+ h(1)"}
    return Rule(**defaults | fields)


@pytest.fixture
def registry():
    return Registry("somewhere", "REGISTRY")


def test_a_lazy_function_is_imported_on_first_use(registry, monkeypatch):
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    registry.add_lazy("convert", "colorsys:rgb_to_hsv")
    registry.add_rule(rule(uses=("convert",)))
    assert "convert" in registry
    assert list(registry) == ["convert", "r"]
    assert "colorsys" not in sys.modules
    assert registry["convert"] is sys.modules["colorsys"].rgb_to_hsv


def test_a_rules_entry_is_its_patch(registry):
    registry.add_rule(rule())
    assert registry["r"] == "- g(1)\n+ h(1)"
    registry["r"] = "- g(2)"
    assert [each.patch for each in registry.rules] == ["- g(2)"]
    with pytest.raises(ValueError, match="must start with"):
        registry["r"] = "g(3)"
    assert registry["r"] == "- g(2)"
    del registry["r"]
    assert registry.rules == ()


def test_mistakes_are_named(registry):
    registry["helper"] = print
    registry.add_rule(rule(uses=("helper",)))
    with pytest.raises(ValueError, match="'absent', which is not a registered replacement"):
        registry.add_rule(rule(uses=("absent",)))
    with pytest.raises(ValueError, match="a replacement already has that name"):
        registry.add_rule(rule(name="helper"))
    with pytest.raises(ValueError, match="uses must be a tuple"):
        rule(uses="helper")
    with pytest.raises(ValueError, match="it is used by r"):
        del registry["helper"]
    with pytest.raises(TypeError, match="a function or a source string, not int"):
        registry["number"] = 3
    with pytest.raises(SyntaxError, match="replacement 'broken'"):
        registry["broken"] = "def ("


@pytest.mark.parametrize(
    ("cases", "message"),
    [
        ({"matches": (CASE, CASE.replace("1", "2"))}, r"matches\[1\] was declined"),
        ({"near_misses": (CASE,)}, r"near_misses\[0\] was applied"),
    ],
)
def test_a_failing_case_is_named(registry, cases, message):
    registry.add_rule(rule(**cases))
    with pytest.raises(AssertionError, match=message):
        registry.check_cases("r")
