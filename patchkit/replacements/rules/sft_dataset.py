"""SFT's dataset preparation."""

from patchkit.patcher.registry import Rule

FUNCTIONS: dict[str, str] = {}
RULES: tuple[Rule, ...] = ()
