"""What rewritten models and helpers call: one operation on its Triton kernel, or None if the stock code must run."""

import sys
from types import FrameType, SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from patchkit import kernels
from patchkit.engine import context
from patchkit.engine.provenance import hooks
from patchkit.engine.provenance.reach import foreign_behind
from patchkit.kernels.backend import FLOAT_DTYPES, autocast_dtype, backend_for
from patchkit.kernels.checks import ID_DTYPES
from patchkit.kernels.layers.api import WIDEST_NORM, rope_mismatch, rope_of_one, unweighted_rms_norm
from patchkit.kernels.losses import logits as kernel
from patchkit.patcher.report import JOURNAL
from patchkit.replacements import RL_REPLACEMENTS

_ACTIVATIONS = {
    "transformers.activations.SiLUActivation": "silu",
    "transformers.activations.GELUActivation": "gelu",
    "transformers.activations.GELUTanh": "gelu_tanh",
    "transformers.activations.PytorchGELUTanh": "gelu_tanh",
    "transformers.activations.NewGELUActivation": "gelu_tanh",
    "torch.nn.modules.activation.SiLU": "silu",
}
_ATTACHMENTS = *hooks.KINDS, "forward", "_compiled_call_impl"
_CALL = "forward", "__call__", "_call_impl"
_LOOPS = "transformers.generation.", "patchkit.engine.sample."
_EVERYWHERE = SimpleNamespace()


def _as_in_forward(holder: object, is_watched: bool) -> bool:
    """A recomputed layer must save the tensors that it saved the first time, though a hook has since come or gone."""
    state = vars(holder)
    if torch._C._current_graph_task_id() != -1:
        return "_was_watched" in state
    if torch.is_grad_enabled() and is_watched:
        state["_was_watched"] = True
    elif torch.is_grad_enabled():
        state.pop("_was_watched", None)
    return is_watched


def _is_plain(module: nn.Module) -> bool:
    """Whether calling the module runs its library's forward and nothing else."""
    is_watched = any(map(vars(module).get, _ATTACHMENTS)) or foreign_behind(type(module), _CALL) is not None
    return not _as_in_forward(module, is_watched)


def _is_all_watched() -> bool:
    return _as_in_forward(_EVERYWHERE, hooks.global_watcher() is not None)


def _has_foreign_helpers() -> bool:
    """Whether the rewritten function, below its early return, calls a helper that is no longer its library's."""
    frame: FrameType | None = sys._getframe(2)
    while frame is not None and frame.f_code.co_name != "patchkit_fused":
        frame = frame.f_back
    if frame is None or (caller := frame.f_back) is None:
        return False
    names, owner = caller.f_code.co_names, caller.f_locals.get("self")
    if isinstance(owner, nn.Module):
        is_shadowed = any(callable(vars(owner).get(name)) for name in names)
        if is_shadowed or foreign_behind(type(owner), names):
            return True
    module = sys.modules.get(caller.f_globals["__name__"])
    return module is None or foreign_behind(module, names) is not None


def _is_generating(states: Tensor) -> bool:
    """transformers' own loop keeps stock's arithmetic, so that it samples the very same tokens."""
    if states.ndim > 2 and states.shape[1] == 1:  # a decoding step, which should not pay for the search
        return True
    if context.current().attend:  # nor should a packed pass, whose frozen tower has no gradient
        return False
    frame: FrameType | None = sys._getframe(3)
    while frame is not None and not frame.f_globals.get("__name__", "").startswith(_LOOPS):
        frame = frame.f_back
    return frame is not None and frame.f_globals["__name__"].startswith(_LOOPS[0])


def _is_transformed() -> bool:
    """Tracers, `torch.func` and forward-mode differentiation cannot see into a kernel."""
    traced = torch._C._is_tracing() or torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None
    return traced or torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0


def suits_triton(states: Tensor, *others: Tensor) -> bool:
    if type(states) is not Tensor or backend_for(states.device.type) != "triton":
        return False
    if not torch.is_grad_enabled() and (torch.is_inference_mode_enabled() or _is_generating(states)):
        return False
    if _is_transformed() or not states.ndim or not states.numel():
        return False
    if _is_all_watched() or hooks.saved_tensor_watcher():
        return False
    return all(
        type(x) in (Tensor, nn.Parameter) and x.dtype in FLOAT_DTYPES and x.device == states.device and not x.is_nested
        for x in (states, *others)
    )


def _ran(kernel: str) -> None:
    JOURNAL.record("layers", "any", kernel, "triton")


def _suits_norm(x: Tensor, *parameters: Tensor) -> bool:
    return (
        suits_triton(x, *parameters) and all(p.shape == x.shape[-1:] for p in parameters) and x.shape[-1] <= WIDEST_NORM
    )


def fused_rms_norm(
    x: Tensor, weight: Tensor | None, eps: float, offset: float = 0.0, promoted: bool = False
) -> Tensor | None:
    """If `promoted`, a wider weight widens the result."""
    if trace := context.current().trace:
        return trace.norm(x, weight, eps, offset)
    if not _suits_norm(x, *(() if weight is None else (weight,))) or isinstance(eps, Tensor) or _has_foreign_helpers():
        return None
    _ran("rms_norm")
    if weight is None:
        return unweighted_rms_norm(x, eps)
    dtype = torch.promote_types(x.dtype, weight.dtype) if promoted else x.dtype
    return kernels.rms_norm(x, weight, eps, offset=offset, dtype=dtype)


def fused_layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, dtype: torch.dtype | None = None
) -> Tensor | None:
    if (
        context.current().trace
        or not _suits_norm(x, weight, *(() if bias is None else (bias,)))
        or isinstance(eps, Tensor)
    ):
        return None
    if _has_foreign_helpers():
        return None
    _ran("layer_norm")
    return kernels.layer_norm(x, weight, bias, eps, dtype=dtype)


def fused_layer_norm_module(norm: Any, x: Tensor) -> Tensor | None:
    if type(norm) is not nn.LayerNorm or type(x) is not Tensor or not suits_triton(x) or not _is_plain(norm):
        return None
    widened = x.is_cuda and autocast_dtype("cuda") is not None  # as torch's own is
    return fused_layer_norm(x, norm.weight, norm.bias, norm.eps, torch.float32 if widened else None)


def fused_rope(
    q: Tensor, k: Tensor | None, cos: Tensor, sin: Tensor, heads_at: int, promoted: bool = False, partial: bool = False
) -> tuple[Tensor, Tensor] | Tensor | None:
    """`heads_at` is the dimension that `cos` and `sin` lack. Without `k`, the result is one tensor."""
    if trace := context.current().trace:
        turned = trace.rope(q, cos, sin, heads_at)
        return turned if k is None else (turned, trace.rope(k, cos, sin, heads_at))
    is_alone, k = k is None, q if k is None else k
    if not suits_triton(cos, sin, q, k) or cos.requires_grad or sin.requires_grad or _has_foreign_helpers():
        return None
    if not q.ndim == k.ndim == cos.ndim + 1 or q.ndim not in (3, 4) or not (partial or cos.shape[-1] == q.shape[-1]):
        return None
    place, unbatched = heads_at % q.ndim - q.ndim, q.ndim == 3
    if unbatched:
        q, k, cos, sin = q[None], k[None], cos[None], sin[None]
    if place == -2:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    if place not in (-2, -3) or rope_mismatch(q, k, cos, sin) or q.dtype != k.dtype or cos.dtype != sin.dtype:
        return None
    _ran("rope")
    dtype = torch.promote_types(q.dtype, cos.dtype) if promoted else q.dtype
    q, k = [rope_of_one(q, cos, sin, dtype)] * 2 if is_alone else kernels.rope(q, k, cos, sin, dtype=dtype)
    if place == -2:
        q, k = q.transpose(1, 2), k.transpose(1, 2)
    q, k = (q[0], k[0]) if unbatched else (q, k)
    return q if is_alone else (q, k)


def fusable_activation(act: Any) -> bool:
    """Whether nothing could tell that it was not called, or was called after the projection that it gates."""
    if _activation_of(act) is None or vars(act).get("inplace"):
        return False
    return context.current().trace is not None or (_is_plain(act) and not _is_all_watched())


def _activation_of(act: Any) -> Any:
    return _ACTIVATIONS.get(f"{type(act).__module__}.{type(act).__qualname__}")


def fused_glu(act: Any, gate: Tensor, up: Tensor) -> Tensor | None:
    activation = _activation_of(act)
    if trace := context.current().trace:
        return trace.glu(gate, up, activation)
    if not suits_triton(gate, up) or gate.shape != up.shape or gate.dtype != up.dtype:
        return None
    _ran("glu")
    return kernels.glu(gate, up, activation)


def selective_log_softmax(
    logits: Tensor, index: Tensor, temperature: float = 1.0, row_mask: Tensor | None = None
) -> Tensor:
    """Float32 log-probs of one id a row. It never waits for the device, so an id out of range gives NaN."""
    scores = kernel.selective_log_softmax(logits, index, mask=row_mask, temperature=temperature, check_targets=False)
    return scores.logprobs


def fused_log_softmax(logits: Tensor, index: Tensor, *options: object, rounded: bool = False) -> Tensor | None:
    """None if the stock code must run. If `rounded`, the result has the dtype that torch's log-softmax would give."""
    one_id_a_row = index.shape == logits.shape[:-1] and index.dtype in ID_DTYPES
    if not (one_id_a_row and index.device == logits.device and suits_triton(logits)):
        return None
    JOURNAL.record("head", "any", "selective_log_softmax", "triton")
    logprobs = RL_REPLACEMENTS["selective_log_softmax"](logits, index, *options)
    promoted = logits.is_cuda and autocast_dtype("cuda") is not None
    return logprobs.to(logits.dtype) if rounded and not promoted else logprobs
