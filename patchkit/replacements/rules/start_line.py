"""The line that says what a run gets. Every trainer tells its callbacks of these two events, even from its own loop."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import EVENTS, START_LINE

_EVENT = """
def f(self, args, state, control):
    return self.call_event("EVENT", args, state, control)
"""


def _rule(name: str, event: str, entry: str) -> Rule:
    return Rule(
        name=name,
        feature=START_LINE,
        module=EVENTS,
        function=f"CallbackHandler.{event}",
        uses=(entry,),
        patch=f"""
            - self.call_event("{event}", $$rest)
            + {entry}(self).call_event("{event}", $$rest)
        """,
        matches=(_EVENT.replace("EVENT", event),),
        near_misses=(_EVENT.replace("EVENT", "on_log"),),
    )


RULES = (
    _rule("train-begin", "on_train_begin", "training_begins"),
    _rule("step-end", "on_step_end", "step_ends"),
)
