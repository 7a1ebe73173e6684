"""What a user is told as training starts: that a trainer has no rule, and what the first optimizer step got."""

import logging
import sys
import traceback
import weakref
from typing import Any

from tqdm.auto import tqdm

from patchkit.engine.model.describe import without_adapter
from patchkit.kernels.backend import backend_for
from patchkit.patcher.report import JOURNAL, PathOutcome
from patchkit.patcher.wording import listed
from patchkit.replacements import ACTIVE, ranks
from patchkit.replacements.coverage import SAMPLED, SCORED
from patchkit.replacements.reasons import TrainerWhy, record
from patchkit.replacements.scoring.own_loss import is_language_model, loss_on_logits
from patchkit.replacements.start_line import start_line

_OWN_TRAINING = {"train", "training_step", "compute_loss"}
# For each trainer that has yet to end its first step: it, and the report's rows from before it began. The key is its
# callback handler, since a trainer that is a dataclass has no hash.
_STARTING = weakref.WeakKeyDictionary[Any, tuple[weakref.ref[Any], set[PathOutcome]]]()


class _StandardError(logging.Handler):
    """Above any progress bar, and only if the program's own logging will not put the line on the console."""

    def emit(self, record: logging.LogRecord) -> None:
        streams = [getattr(handler, "stream", None) for handler in logging.root.handlers if _LOGGER.propagate]
        if sys.stderr not in streams and sys.stdout not in streams:
            print(self.format(record), file=sys.stderr, flush=True)


_LOGGER = logging.getLogger("patchkit")
_LOGGER.setLevel(_LOGGER.level or logging.INFO)
_LOGGER.addHandler(_StandardError())


def training_begins(handler: Any) -> Any:
    """Returns `handler`, the trainer's callback handler, which has no reference to the trainer that calls it."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    trainer = next((each for each in callers if getattr(each, "callback_handler", None) is handler), None)
    if trainer is not None:
        _STARTING[handler] = weakref.ref(trainer), set(JOURNAL.paths())
        ranks.share_early_warnings()
        classes = _trls_classes(trainer)
        if all(cls.__module__ not in SCORED for cls in classes) and any(_OWN_TRAINING & {*vars(c)} for c in classes):
            _say_no_rule(trainer)
    return handler


def step_ends(handler: Any) -> Any:
    """Returns `handler`."""
    if (found := _STARTING.pop(handler, None)) and (trainer := found[0]()) is not None:
        before = found[1]
        ranks.show_held_warnings()
        classes, rows = _trls_classes(trainer), _rows_since(before)
        is_scored = any(row.feature in ("head", "packing") and row.stage == "training" for row in rows)
        if classes and classes[0].__module__ not in SCORED and not is_scored:  # it goes past its parent's rules
            _say_no_rule(trainer)
        if trainer.args.process_index == 0 and _LOGGER.isEnabledFor(logging.INFO):
            names = type(trainer).__name__, type(without_adapter(trainer.model)).__name__
            line = start_line(*names, _rows_since(before), _absences(trainer))
            with tqdm.external_write_mode(sys.stderr):
                _LOGGER.info(line)
    return handler


def _rows_since(before: set[PathOutcome]) -> list[PathOutcome]:
    """A row's count of calls is a part of it. A reward function or a callback may sample from some other model."""
    return [
        row for row in JOURNAL.paths() if row not in before and row.trainer not in ("patchkit.generate", "callbacks")
    ]


def _trls_classes(trainer: Any) -> list[type]:
    classes = (cls for cls in type(trainer).__mro__ if cls.__module__.startswith("trl."))
    return [cls for cls in classes if cls.__module__ != "trl.trainer.base_trainer"]


def _say_no_rule(trainer: Any) -> None:
    own = _trls_classes(trainer)[0]
    gets = ["the fast sampler where it calls generate"] * ("sampling" in ACTIVE and own.__module__ in SAMPLED)
    gets += ["the kernels for norms, RoPE and MLPs on a GPU"] * ("layers" in ACTIVE)
    if "head" in ACTIVE:
        record("head", trainer, "training", TrainerWhy.NO_RULE(trainer=own.__name__, gets=listed(gets or ["nothing"])))


def _absences(trainer: Any) -> dict[str, str]:
    """Why a feature may have no row in the report."""
    found = {"head": _other_head(trainer), "sampling": _other_sampler(trainer)}
    if backend_for(trainer.args.device.type) != "triton":
        found["layers"] = "they need a GPU with Triton"
    offered = "head", "packing", "layers", *["sampling"] * hasattr(trainer, "generation_config")
    return found | {feature: "switched off" for feature in offered if feature not in ACTIVE}


def _other_head(trainer: Any) -> str:
    if not is_language_model(trainer.model):
        return "only for causal language models"
    reason = hasattr(trainer, "label_smoother") and loss_on_logits(trainer)  # a loop of TRL's own sets no such field
    return f"{reason.text} [{reason.code}]" if reason else "this loss does not go through patchkit"


def _other_sampler(trainer: Any) -> str:
    """What stands in for patchkit's sampler if the first step did not call it. Empty if the trainer never samples."""
    if getattr(trainer.args, "use_vllm", False) or hasattr(trainer, "rollout_worker"):
        return "vLLM samples"
    if any(getattr(trainer.args, f"use_transformers_{name}", False) for name in ("paged", "continuous_batching")):
        return "transformers' continuous batching samples"
    if getattr(trainer, "rollout_func", None):
        return "your rollout_func samples"
    return "the first step did not call it" if hasattr(trainer, "generation_config") else ""
