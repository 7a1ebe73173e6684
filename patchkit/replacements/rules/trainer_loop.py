"""The host's work between micro-batches, in transformers' Trainer, and so in all of TRL's, and in GRPO and RLOO."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import GRPO, RLOO, TRAINER

_STEP = """
def f(self, model, inputs):
    model.train()
    return self.compute_loss(model, inputs)
"""

_FILTER = """
def f(self, step):
    if self.args.logging_nan_inf_filter and not is_torch_xla_available() and (torch.isnan(step) or torch.isinf(step)):
        self._tr_loss += self._tr_loss / (1 + count)
    else:
        self._tr_loss += step
"""

_TIMED_STEP = """
def f(self, model, inputs, count):
    output = super().training_step(model, inputs, count)
    return output
"""

_TABLE = """
def f(self, prompts, completions):
    self._logs["prompt"].extend(gather_object(redact_secrets(prompts)))
    self._logs["completion"].extend(gather_object(redact_secrets(completions)))
"""


def _postponing(name: str, module: str, trainer: str) -> tuple[Rule, Rule]:
    """Searching a step's text for secrets takes about as long as a micro-batch's backward pass."""
    step = Rule(
        name=f"{name}-chores",
        feature="layers",
        module=module,
        function=f"{trainer}.training_step",
        uses=("postponing",),
        when="super().training_step($$_)",
        patch="""
            - $output = super().training_step($$arguments)
            + with postponing(self):
            +     $output = super().training_step($$arguments)
        """,
        matches=(_TIMED_STEP,),
        near_misses=(_TIMED_STEP.replace("count)\n    return", "count).detach()\n    return"),),
    )
    table = Rule(
        name=f"{name}-table",
        feature="layers",
        module=module,
        function=f"{trainer}._generate_and_score_completions",
        uses=("postpone",),
        when="redact_secrets($_)",
        patch="""
            - self._logs["prompt"].extend(gather_object(redact_secrets($prompts)))
            + postpone(lambda rows=$prompts: self._logs["prompt"].extend(gather_object(redact_secrets(rows))))
            - self._logs["completion"].extend(gather_object(redact_secrets($completions)))
            + postpone(lambda rows=$completions: self._logs["completion"].extend(gather_object(redact_secrets(rows))))

            ! self._logs["prompt"]
            ! self._logs["completion"]
        """,
        matches=(_TABLE,),
        near_misses=(_TABLE + '    print(self._logs["completion"])\n', _TABLE.replace("extend", "append")),
    )
    return step, table


RULES = (
    *_postponing("grpo", GRPO, "GRPOTrainer"),
    *_postponing("rloo", RLOO, "RLOOTrainer"),
    Rule(
        name="trainer-mode",
        feature="layers",
        module=TRAINER,
        function="Trainer.training_step",
        uses=("start_training",),
        patch="""
            - model.train()
            + start_training(model)
        """,
        matches=(_STEP,),
        near_misses=(_STEP.replace("train()", "train(mode)"),),
    ),
    Rule(
        name="trainer-filter",
        feature="layers",
        module=TRAINER,
        function="Trainer._run_epoch",
        uses=("finite_or",),
        when="self._tr_loss",
        patch="""
            - (self.args.logging_nan_inf_filter and not is_torch_xla_available()
            -  and (torch.isnan($step) or torch.isinf($step)))
            + False

            = self._tr_loss += self._tr_loss / $count

            - self._tr_loss += $step
            + if self.args.logging_nan_inf_filter and not is_torch_xla_available():
            +     self._tr_loss += finite_or($step, self._tr_loss / $count)
            + else:
            +     self._tr_loss += $step
        """,
        matches=(_FILTER,),
        near_misses=(_FILTER.replace("isinf", "isneginf"),),
    ),
)
