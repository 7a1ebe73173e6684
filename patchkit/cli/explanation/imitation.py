"""Have the engine decide on a CPU as it would on a GPU, at full length and among other ranks.

Only what it asks of its surroundings is replaced. Triton's kernels are not launched, and noise takes their results'
place. No decision reads those: the probes, which do read numbers, run single kernels' torch paths.
"""

import contextlib
import functools
import importlib
import re
import types
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import accelerate
import torch
import transformers
from torch import Tensor

from patchkit.cli.explanation.settings import Sharding
from patchkit.engine.model import decoder, describe, zero
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.sample.job import job_of
from patchkit.kernels.card import Card
from patchkit.kernels.layers import formulas
from patchkit.patcher.report import JOURNAL

_WIDEST_FLASH = 256


@contextlib.contextmanager
def _replaced(names: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, value in names.items():
            stack.enter_context(mock.patch(name, value))
        yield


def _with_noise(allocate: Callable[..., Tensor], generator: torch.Generator) -> Callable[..., Tensor]:
    """Indices are 0. The filling is hidden from the sampler, which watches for random numbers."""

    def allocated(*args: Any, **kwargs: Any) -> Tensor:
        tensor = allocate(*args, **kwargs)
        with torch._C._DisableTorchDispatch():
            tensor.data.uniform_(generator=generator) if tensor.is_floating_point() else tensor.data.zero_()
        return tensor

    return allocated


def _with_float16(start: Callable[..., None]) -> Callable[..., None]:
    """On a CPU, accelerate would leave `fp16` without autocast."""

    @functools.wraps(start)
    def started(accelerator: Any, *args: Any, **kwargs: Any) -> None:
        start(accelerator, *args, **kwargs)
        if accelerator.mixed_precision == "fp16":
            accelerator.native_amp, accelerator.scaler = True, torch.GradScaler("cpu", enabled=False)

    return started


def _unweighted_norm(x: Tensor, eps: float) -> Tensor:
    return formulas.norm(x, x.new_ones(x.shape[-1]), None, x.dtype, eps, 0.0, False)


def _can_use_flash(given: Any) -> bool:
    sizes = {each.shape[-1] for each in (given.query, given.key, given.value)}
    return given.query.itemsize == 2 and len(sizes) == 1 and max(sizes) <= _WIDEST_FLASH


def _flash_forward(query: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    return query.clone(memory_format=torch.contiguous_format), *(query.new_zeros(1) for _ in range(4))


def _flash_backward(_grad: Tensor, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, ...]:
    return tuple(each.new_zeros(each.shape) for each in (query, key, value))


@functools.cache
def _flash_on_cpus() -> torch.library.Library:
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _flash_forward, "CPU")
    library.impl("_flash_attention_backward", _flash_backward, "CPU")
    return library


def _launching() -> dict[str, Any]:
    """But for the choice of tokens, which ends the rows."""
    stock = importlib.import_module("triton.runtime.interpreter").InterpretedFunction.run

    def run(kernel: Any, *args: Any, **kwargs: Any) -> None:
        if kernel.fn.__module__ == "patchkit.kernels.decode.choice":
            stock(kernel, *args, **kwargs)

    return {
        "triton.runtime.interpreter.InterpretedFunction.run": run,
        "patchkit.engine.sample.kernel_choice.BURST": 1,
        "patchkit.kernels.graphs.has_room": lambda _device, size=0: not size,  # only the sampler states none
        "patchkit.kernels.graphs.capture": lambda step, *_: step,
    }


def on_gpu(card: Card, has_triton: bool) -> contextlib.AbstractContextManager[None]:
    _flash_on_cpus()
    with torch.device("meta"):  # which lists torch's constructors once, and must list the real ones
        torch.empty(0)
    generator, applies_sinks = torch.Generator(), decoder._may_apply_sinks
    names = _launching() if has_triton else {}
    if card.platform == "rocm":
        names["patchkit.kernels.graphs.has_room"] = lambda *_: False
    return _replaced(
        names
        | {
            "patchkit.kernels.card.describe": lambda _: card,
            "patchkit.kernels.head.products.backend_for": lambda _: "torch",
            "patchkit.kernels.layers.api.backend_for": lambda _: "torch",
            "patchkit.replacements.operations.unweighted_rms_norm": _unweighted_norm,
            "patchkit.replacements.operations.rope_of_one": formulas.rotated,
            "patchkit.engine.model.decoder._may_apply_sinks": lambda name, _: applies_sinks(name, torch.device("cuda")),
            "accelerate.Accelerator.__init__": _with_float16(accelerate.Accelerator.__init__),
            "torch.backends.cuda.can_use_flash_attention": _can_use_flash,
            "torch.empty": _with_noise(torch.empty, generator),
            "torch.empty_like": _with_noise(torch.empty_like, generator),
            "torch.Tensor.new_empty": _with_noise(torch.Tensor.new_empty, generator),
        }
    )


def with_flash_attention() -> contextlib.AbstractContextManager[None]:
    """Lets a model name flash attention, or a Hub kernel for it, and lets stock's passes get through it."""
    stock = transformers.PreTrainedModel._check_and_adjust_attn_implementation

    def checked(model: Any, attn_implementation: str | None, *args: Any, **kwargs: Any) -> str:
        if re.search(r"flash_attention_\d|/.*flash", attn_implementation or "") and model._supports_flash_attn:
            return "flash_attention_2"
        return stock(model, attn_implementation, *args, **kwargs)

    def flash(query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> Tensor:
        return query[..., : value.shape[-1]] + 0 * (key.sum() + value.sum())

    return _replaced(
        {
            "transformers.PreTrainedModel._check_and_adjust_attn_implementation": checked,
            "transformers.integrations.flash_attention._flash_attention_forward": flash,
        }
    )


def at_length(prompt: int | None, completion: int | None) -> contextlib.AbstractContextManager[None]:
    """The sampler is asked about rows that long, and if it would take them, it gets the short ones."""

    def asked(module: Any, inner: Any, ids: Tensor, arguments: dict[str, Any], *rest: Any) -> Any:
        limit = transformers.MaxLengthCriteria((prompt or ids.shape[1]) + (completion or 1))
        long = job_of(
            module, inner, ids, arguments | {"stopping_criteria": transformers.StoppingCriteriaList([limit])}, *rest
        )
        return long if isinstance(long, Reason) else job_of(module, inner, ids, arguments, *rest)

    return _replaced({"patchkit.engine.sample.entry.job_of": asked})


def among_ranks(sharding: Sharding) -> contextlib.AbstractContextManager[None]:
    """The model stays whole. The engine is told how it would be held, wherever that costs a saving."""
    partitioning = zero.unsupported_partitioning

    def partitioned(root: Any, model: Any) -> Reason | None:
        gatherer = types.new_class("DeepSpeedZeRoOffload")()
        vars(gatherer)[zero._HOOKING] = None
        gatherer.offload_device = (sharding.zero.get("offload_param") or {}).get("device")
        gatherer.fast_sharding_for_leaf_module = sharding.zero.get("stage3_module_granularity_threshold")
        with mock.patch.object(zero, "_gatherers", lambda _: [gatherer]):
            return partitioning(root, model)

    names: dict[str, Any] = {}
    if sharding.wrapper in ("fsdp2", "zero3"):
        names["patchkit.engine.plan.planner.has_shards"] = lambda _: True
    if sharding.wrapper == "zero3":
        names[f"{describe.__name__}.unsupported_partitioning"] = partitioned
    if sharding.wrapper == "fsdp1" or sharding.is_model_parallel:
        reason = (
            Why.WRAPPED(wrapper="FullyShardedDataParallel") if sharding.wrapper == "fsdp1" else Why.MODEL_PARALLEL()
        )
        names[f"{describe.__name__}.unsupported_parallelism"] = lambda *_: reason
    return _replaced(names)


def beside_liger(trainer: str) -> contextlib.AbstractContextManager[None]:
    """Its kernels need a GPU, so the model's own modules run in their place, and none of patchkit's."""
    JOURNAL.record("layers", trainer, "training", Why.OTHER_KERNELS(owner="Liger", modules="the layers"))
    names = dict.fromkeys(("patchkit.engine.run.steps.fuses", "patchkit.engine.sample.step.fuses"), lambda *_: False)
    return _replaced(names | {"patchkit.replacements.operations.suits_triton": lambda *_: False})
