"""Find the script's models, and give them the same weights in every run, in the precision that it asks for.

The optimizer's own updates would carry each side's rounding into the next step, and under warm-up, or a small learning
rate in bfloat16, would hardly move the policy from its reference. So they are held back, and seeded noise moves it.
"""

import contextlib
import gc
import itertools
import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from patchkit.cli.verification.hooks import Wrapper, around

HALF = (torch.bfloat16, torch.float16)
_NUDGE = 0.01  # of each weight: a few times bfloat16's rounding
_FILL = 0.04  # at which LoRA's A gets a gradient of about the size of B's
_CHUNK = 2**23

_FORMER_DTYPES = WeakIdKeyDictionary()  # of the weights that `widen` has made float32


def live_models() -> list[nn.Module]:
    """The outermost modules in this process, other than a vLLM engine's."""
    gc.collect()
    modules = [value for value in gc.get_objects() if issubclass(type(value), nn.Module) and "_modules" in vars(value)]
    inner = {id(child) for module in modules for child in module.children()}
    roots = [module for module in modules if id(module) not in inner]
    return [root for root in roots if not any(type(m).__module__.startswith("vllm") for m in root.modules())]


def trained_by(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"] if weight.requires_grad]


def names_of(weights: Sequence[Tensor], models: Iterable[nn.Module]) -> list[str]:
    """All different. A weight that several models hold gets its shortest name."""
    known = sorted(((name, id(w)) for m in models for name, w in m.named_parameters()), key=lambda x: (len(x[0]), x[0]))
    shortest = {weight: name for name, weight in reversed(known)}
    names = [shortest.get(id(weight), "parameter") for weight in weights]
    return names if len(set(names)) == len(names) else [f"{name} ({index})" for index, name in enumerate(names)]


class Rate(NamedTuple):
    holder: object
    name: str
    value: float
    label: str  # as a user would know it


def rates_in(model: nn.Module) -> list[Rate]:
    """Its dropout and its routers' jitter. A config's have no label: most were copied to a module, or are unused."""
    rates = []
    for path, module in model.named_modules():
        own = next((part for part in reversed(path.split(".")) if "drop" in part), "dropout")
        for name in dropout_rates(module):
            rates.append(
                Rate(module, name, value := getattr(module, name), f"{own if name == 'p' else name} {value:g}")
            )
        if hasattr(config := vars(module).get("config"), "__dict__"):
            rates += (Rate(config, name, getattr(config, name), "") for name in dropout_rates(config))
    return rates


def describe(rates: Sequence[Rate]) -> str:
    labels = [rate.label for rate in rates if rate.label] or [f"{rate.name} {rate.value:g}" for rate in rates]
    return ", ".join(dict.fromkeys(labels))


def dropout_rates(holder: object) -> list[str]:
    """The names of those that a module or a config has above zero."""
    names = [name for name in vars(holder) if "drop" in name or "jitter" in name]
    names = ["p"] if isinstance(holder, nn.modules.dropout._DropoutNd) else names
    return [name for name in names if type(rate := getattr(holder, name)) is float and rate]


def widen(model: nn.Module) -> None:
    """To float32, in place. Quantised weights stay as they are, and are multiplied in float32."""
    for weight in itertools.chain(model.parameters(), model.buffers()):
        if weight.dtype in HALF and type(weight) in (nn.Parameter, Tensor):
            _FORMER_DTYPES[weight] = weight.dtype
            weight.data = weight.data.float()
    for module in model.modules():
        if vars(module).get("compute_dtype") in HALF:
            vars(module)["compute_dtype"] = torch.float32
        config = vars(module).get("config")
        if config is not None and "flash" in str(getattr(config, "_attn_implementation", "")):  # has no float32
            config._attn_implementation = "sdpa"


@torch.no_grad()
def fill_zero_matrices(weights: Iterable[Tensor]) -> bool:
    """Whether there were any. While LoRA's B is zero, A has no gradient to compare."""
    empty = [weight for weight in weights if weight.ndim > 1 and weight.numel() and not weight.any()]
    for seed, weight in enumerate(empty):
        for part, noise in _with_noise(weight, seed):
            part.copy_((noise * _FILL / min(weight.shape) ** 0.5).to(_FORMER_DTYPES.get(weight, weight.dtype)))
    return bool(empty)


@torch.no_grad()
def nudge(weights: Iterable[Tensor], step: int) -> None:
    """A widened weight is rounded as it would have been."""
    for index, weight in enumerate(weights):
        for part, noise in _with_noise(weight, step * 1_000_003 + index):
            part.copy_(noise.mul_(_NUDGE).add_(1).mul_(part).to(_FORMER_DTYPES.get(weight, weight.dtype)))


def _with_noise(weight: Tensor, seed: int) -> Iterator[tuple[Tensor, Tensor]]:
    # Not the plain seed: a weight that was drawn from that one would get itself as noise.
    generator = torch.Generator(weight.device).manual_seed(seed + 2**31)
    for part in torch.atleast_1d(weight.detach()).chunk(weight.numel() // _CHUNK + 1):
        yield part, torch.randn(part.shape, generator=generator, device=part.device, dtype=torch.float32)


@contextlib.contextmanager
def held_back(optimizer: Optimizer) -> Iterator[None]:
    """A step in this block takes its usual time and memory, and leaves the weights as they are."""
    for weight in trained_by(optimizer):
        if weight.grad is not None:
            weight.grad.detach().mul_(0)  # unlike `zero_`, it leaves an overflow for the loss scaler to find
    rates = [(group, group["lr"]) for group in optimizer.param_groups if group.get("lr") is not None]
    for group, rate in rates:
        group["lr"] = rate * 0
    yield
    for group, rate in rates:
        group["lr"] = rate


class Precision:
    def __init__(self, force_float32: bool) -> None:
        self._forced = force_float32
        self._seen: set[torch.dtype] = set()

    @property
    def name(self) -> str:
        return next((str(dtype).removeprefix("torch.") for dtype in HALF if dtype in self._seen), "float32")

    def install(self) -> None:
        around(torch.autocast, "__enter__", self._autocast)
        if self._forced:
            nn.modules.module.register_module_forward_pre_hook(_before_forward)  # type: ignore[arg-type]

    def meet(self, models: Iterable[nn.Module]) -> None:
        """As training starts."""
        for model in models:
            self._seen.update(weight.dtype for weight in model.parameters())
            if self._forced:
                widen(model)
        if self._forced:
            torch.compiler.set_stance("force_eager")

    def _autocast(self, original: Wrapper, context: Any) -> Any:
        result = original(context)
        if self._forced:
            torch.set_autocast_enabled(context.device, False)
        elif torch.is_autocast_enabled(context.device):
            self._seen.add(torch.get_autocast_dtype(context.device))
        return result


def _before_forward(module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A model may run before training does, as when DPO precomputes its reference's log-probs."""
    if isinstance(module, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())):
        widen(module)
    if (weight := next(module.parameters(recurse=False), None)) is None or weight.dtype != torch.float32:
        return None
    if type(module).__module__.startswith("vllm"):
        return None
    return tuple(x.float() if isinstance(x, torch.Tensor) and x.dtype in HALF else x for x in inputs)
