"""Models that a DeepSpeed engine holds."""

import sys
from collections.abc import Iterator
from typing import Any

from torch import nn

from patchkit.engine.provenance.wrappers import engines_of
from patchkit.engine.reasons import Reason, Why

OLDEST = 0, 19

# Each changes the forward or the backward pass, or measures it. A release that lacks an attribute lacks its feature.
_SWITCHES = {
    "a pipeline": "pipeline_parallelism",
    "eigenvalues": "eigenvalue_enabled",
    "progressive layer drop": "pld_enabled",
    "a curriculum": "curriculum_learning_enabled",
    "a legacy curriculum": "curriculum_enabled_legacy",
    "random-LTD": "random_ltd_enabled",
    "its own mixture of experts": "has_moe_layers",
    "DeepCompile": "is_deepcompile_enabled",
    "a compiled model": "is_compiled",
    "the flops profiler": "flops_profiler_enabled",
    "autotuning": "autotuning_enabled",
    "sparse gradients": "sparse_gradients_enabled",
    "Apex's amp": "amp_enabled",
    "ZenFlow": "zenflow",
}


def _features(engine: Any) -> Iterator[str]:
    package = sys.modules["deepspeed"]
    if (package.__version_major__, package.__version_minor__) < OLDEST:
        yield "a release before {}.{}".format(*OLDEST)
    for name, attribute in _SWITCHES.items():
        if switch() if callable(switch := getattr(engine, attribute, False)) else switch:
            yield name
    methods = getattr(engine._config, "compression_config", {}).values()
    if any(each.get("shared_parameters", each).get("enabled") for each in methods):
        yield "compression"
    if max(engine.mp_world_size, engine.autotp_size(), engine.sequence_parallel_size) > 1:
        yield "tensor or sequence parallelism"


def unsupported_engine(root: nn.Module) -> Reason | None:
    found = (name for engine in engines_of(root) for name in _features(engine))
    return Why.DEEPSPEED_FEATURE(feature=name) if (name := next(found, None)) else None
