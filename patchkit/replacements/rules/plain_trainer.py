"""transformers' own Trainer, whose model computes the loss."""

from functools import partial

from patchkit.patcher.registry import VariantRule
from patchkit.replacements.rules import TRAINER

_LOSS = """
def f(self, model, inputs, return_outputs):
    out = model(**inputs)
    if self.compute_loss_func is not None:
        loss = self.compute_loss_func(out, labels)
    elif labels is not None:
        loss = self.label_smoother(out, labels)
    else:
        loss = out["loss"] if isinstance(out, dict) else out[0]
    return (loss, out) if return_outputs else loss
"""

_EVALUATION = """
def f(self, model, inputs, prediction_loss_only):
    loss, out = self.compute_loss(model, inputs, return_outputs=True, num_items_in_batch=count)
    if prediction_loss_only:
        return (loss, None, None)
    return loss, out[1:], labels
"""

_STEP = """
def f(self, model, inputs, count):
    return self.training_step(model, inputs, count)
"""

_rule = partial(VariantRule, feature="head", module=TRAINER)
RULES = (
    _rule(
        name="trainer-step",
        function="Trainer._inner_training_loop",
        renamed="Trainer._run_epoch",
        uses=("reported_step",),
        when="self.training_step(model, $$_)",
        patch="""
            @ *
            - self.training_step(model, $$rest)
            + reported_step(self, model, $$rest)
        """,
        matches=(_STEP,),
        near_misses=(_STEP.replace("(model, inputs, count)\n", "(inputs, count)\n"),),
    ),
    _rule(
        name="trainer-loss",
        function="Trainer.compute_loss",
        uses=("model_loss",),
        patch="""
            - $outputs = model(**inputs)
            + $outputs = model_loss(self, model, inputs, return_outputs)
            = return ($loss, $outputs) if return_outputs else $loss

            ? self.compute_loss_func($outputs, $$_)
            ? self.label_smoother($outputs, $$_)
            ? $outputs["loss"] if isinstance($outputs, dict) else $outputs[0]
            ? isinstance($outputs, dict) and "loss" not in $outputs
            ? $outputs.keys()
            ? self._past = $outputs[self.args.past_index]
            ! $outputs
        """,
        matches=(_LOSS,),
        near_misses=(_LOSS.replace("    return", "    loss += out.logits.square().mean()\n    return"),),
    ),
    _rule(
        name="trainer-evaluation",
        function="Trainer.prediction_step",
        uses=("evaluation_loss",),
        patch="""
            - self.compute_loss(model, inputs, return_outputs=True, $$rest)
            + evaluation_loss(self, prediction_loss_only, model, inputs, $$rest)

            = if prediction_loss_only:
            =     $...
            =     return ($_, None, None)
        """,
        matches=(_EVALUATION,),
        near_misses=(_EVALUATION.replace("(loss, None, None)", "(loss, out, None)"),),
    ),
)
