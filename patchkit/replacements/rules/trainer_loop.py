"""The host's work between micro-batches, in transformers' Trainer and so in all of TRL's."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules.plain_trainer import TRAINER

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

RULES = (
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
