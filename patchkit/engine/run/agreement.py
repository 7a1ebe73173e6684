"""Have ranks agree on a plan's path where it decides their collective calls, and gather as that needs."""

import zlib
from dataclasses import replace
from typing import TypeVar

from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from patchkit.engine.model.describe import LanguageModel, Model
from patchkit.engine.model.fsdp import trains_a_lone_head
from patchkit.engine.model.head_parts import parts_of
from patchkit.engine.model.zero import gather_by_layer, is_partitioned
from patchkit.engine.plan.passes import Plan
from patchkit.engine.provenance.wrappers import inside_wrapper
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller
from patchkit.engine.run.steps import fuses, switches_of

M = TypeVar("M", bound=Model)


def must_agree(module: object, reads_head: bool) -> bool:
    """Whether a rank that ran as stock would make other collective calls than one in the engine, and so hang.

    Under FSDP2 a stock that `reads_head` gathers a lone one by hand, and the engine through FSDP's hook.
    """
    root = inside_wrapper(module)
    return isinstance(root, nn.Module) and (is_partitioned(root) or (reads_head and trains_a_lone_head(root)))


def agreed(model: M, plan: Plan, caller: Caller) -> M | Reason:
    """The model as all ranks will run it. Call it once nothing else can decline, and before any forward."""
    if not must_agree(model.root, isinstance(model, LanguageModel) and model.is_head_read):
        return model
    if model.watched:  # such code may yet stop the pass, on this rank alone
        return model.watched
    form = _form(model) if plan.decoder and fuses(model, caller) else 0
    if isinstance(is_alike := caller.ballot.propose(model.device, form), Reason):
        return is_alike
    if not is_partitioned(model.root):
        return model
    layers = [each for each in switches_of(model).layers if isinstance(each, GradientCheckpointingLayer)]
    gather_by_layer(model.root, layers, parts_of(model.head).tensors if isinstance(model, LanguageModel) else ())
    return replace(model, unfused=None if is_alike else Why.UNFUSED_RANKS())


def _form(model: Model) -> int:
    """Not 0, and equal on ranks that fuse the same modules. Only those fill ZeRO's buckets in the same order."""
    entries = model.description.survey.entries.values()
    unplain = (each.is_altered or each.has_hooks for each in entries)
    return model.description.once(_form, lambda: zlib.crc32(bytes(unplain)) // 4 + 1, sees_hooks=True)
