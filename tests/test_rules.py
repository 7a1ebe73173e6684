"""The built-in rules, on their own cases."""

import pytest

from patchkit import RL_REPLACEMENTS

RULES = {rule.name: rule for rule in RL_REPLACEMENTS.rules}


@pytest.mark.parametrize("name", RULES)
def test_cases(name):
    assert RULES[name].matches
    assert RULES[name].near_misses
    RL_REPLACEMENTS.check_cases(name)
