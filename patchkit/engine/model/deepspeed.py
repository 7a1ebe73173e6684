"""Models that a DeepSpeed engine holds."""

from collections.abc import Callable
from typing import Any

from torch import nn

from patchkit.engine.provenance.wrappers import engines_of
from patchkit.engine.reasons import Reason, Why


def _compresses(engine: Any) -> bool:
    methods = engine._config.compression_config.values()
    return any(each.get("shared_parameters", each).get("enabled") for each in methods)


# Each changes the forward or the backward pass, or measures it.
_FEATURES: dict[str, Callable[[Any], object]] = {
    "a pipeline": lambda engine: engine.pipeline_parallelism,
    "compression": _compresses,
    "eigenvalues": lambda engine: engine.eigenvalue_enabled(),
    "progressive layer drop": lambda engine: engine.pld_enabled(),
    "a curriculum": lambda engine: engine.curriculum_enabled_legacy() or engine.curriculum_learning_enabled(),
    "random-LTD": lambda engine: engine.random_ltd_enabled(),
    "its own mixture of experts": lambda engine: engine.has_moe_layers,
    "tensor parallelism": lambda engine: engine.mp_world_size > 1 or engine.autotp_size() > 1,
    "sequence parallelism": lambda engine: engine.sequence_parallel_size > 1,
    "DeepCompile": lambda engine: engine._config.compile_config.deepcompile,
    "a compiled model": lambda engine: engine.is_compiled,
    "the flops profiler": lambda engine: engine.flops_profiler_enabled(),
    "autotuning": lambda engine: engine.autotuning_enabled(),
    "sparse gradients": lambda engine: engine.sparse_gradients_enabled(),
    "Apex's amp": lambda engine: engine.amp_enabled(),
    "ZenFlow": lambda engine: getattr(engine, "zenflow", False),
}


def unsupported_engine(root: nn.Module) -> Reason | None:
    found = (name for engine in engines_of(root) for name, is_on in _FEATURES.items() if is_on(engine))
    return Why.DEEPSPEED_FEATURE(feature=name) if (name := next(found, None)) else None
