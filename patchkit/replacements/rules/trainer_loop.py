"""The host's work between micro-batches. Each of these saves over 2% of a step, which is the bar for another."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import TRAINER, UTILS

_FILTER = """
def f(self, step):
    if self.args.logging_nan_inf_filter and not is_torch_xla_available() and (torch.isnan(step) or torch.isinf(step)):
        self._tr_loss += self._tr_loss / (1 + count)
    else:
        self._tr_loss += step
"""

_REDACT = """
def f(rows):
    def clean(text):
        return _SECRET_PATTERN.sub("", text)
    return list(map(clean, rows))
"""

_STEP = """
def f(self, model, inputs):
    model.train()
    return 6 * inputs.numel() * self.model.num_parameters(exclude_embeddings=True)
"""

RULES = (
    Rule(
        name="trainer-mode",
        feature="layers",
        module=TRAINER,
        function="Trainer.training_step",
        uses=("set_training",),
        when="model.train()",
        patch="""
            - model.train()
            + set_training(model)
        """,
        matches=(_STEP,),
        near_misses=(_STEP.replace("train()", "train(self.mode)"),),
    ),
    Rule(
        name="trainer-size",
        feature="layers",
        module=TRAINER,
        function="Trainer.floating_point_ops",
        uses=("count_parameters",),
        when="self.model.num_parameters(exclude_embeddings=True)",
        patch="""
            - self.model.num_parameters(exclude_embeddings=True)
            + count_parameters(self.model)
        """,
        matches=(_STEP,),
        near_misses=(_STEP.replace("True", "False"),),
    ),
    Rule(
        name="secret-search",
        feature="layers",
        module=UTILS,
        function="redact_secrets",
        uses=("substitute",),
        when="_SECRET_PATTERN.sub($_, $_)",
        patch="""
            - _SECRET_PATTERN.sub($replacement, $text)
            + substitute(_SECRET_PATTERN, $replacement, $text)
        """,
        matches=(_REDACT,),
        near_misses=(_REDACT.replace('"", text', '"", text, count=1'),),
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
