"""The host's work between micro-batches, in transformers, and so in all of TRL's trainers, and in TRL's helpers."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import BASE_MODEL, TRAINER, UTILS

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

_REDACT = """
def f(rows):
    def clean(text):
        return _SECRET_PATTERN.sub("", text)
    return list(map(clean, rows))
"""

_SWITCH = """
def f(self, enable):
    for part in self.modules():
        if hasattr(part, "gradient_checkpointing"):
            part.gradient_checkpointing = enable
"""


def _walk(name: str, module: str, function: str, old: str, new: str) -> Rule:
    """One call that walks the model, wherever the function still makes it."""
    return Rule(
        name=name,
        feature="layers",
        module=module,
        function=function,
        uses=(new.partition("(")[0],),
        when=old,
        patch=f"@ *\n- {old}\n+ {new}",
        matches=(f"def f(self, model):\n    return {old}\n",),
        near_misses=(f"def f(self, model):\n    return {old.removesuffix(')')}{'' if '()' in old else ', '}x=1)\n",),
    )


RULES = (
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
    _walk("reference-adapters", UTILS, "use_adapter", "model.disable_adapter()", "without_adapters(model)"),
    _walk("trainer-clip", TRAINER, "Trainer._clip_grad_norm", "model.parameters()", "parameters_of(model)"),
    _walk("trainer-zero", TRAINER, "Trainer._run_epoch", "model.zero_grad()", "drop_gradients(model)"),
    _walk(
        "trainer-flops",
        TRAINER,
        "Trainer.floating_point_ops",
        "self.model.num_parameters(exclude_embeddings=True)",
        "size_without_embeddings(self.model)",
    ),
    # TRL switches checkpointing off and on around each pass that needs no gradient, which calls these two.
    _walk(
        "model-inputs", BASE_MODEL, "PreTrainedModel.enable_input_require_grads", "self.modules()", "modules_of(self)"
    ),
    Rule(
        name="model-checkpointing",
        feature="layers",
        module=BASE_MODEL,
        function="PreTrainedModel._set_gradient_checkpointing",
        uses=("modules_that_may_have",),
        when='for $m in self.modules():\n    if hasattr($m, "gradient_checkpointing"):\n        $...',
        patch="""
            - self.modules()
            + modules_that_may_have(self, "gradient_checkpointing")
        """,
        matches=(_SWITCH,),
        near_misses=(_SWITCH + "        part.seen = True\n", _SWITCH + "        else:\n            part.eval()\n"),
    ),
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
