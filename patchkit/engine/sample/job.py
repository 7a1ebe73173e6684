"""Whether the sampler can do what `generate` is about to, and all that it needs for that."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, GenerationMixin, LogitsProcessorList, StoppingCriteriaList
from transformers.integrations.fsdp import is_fsdp_managed_module

from patchkit.engine.context import around_call
from patchkit.engine.images.batch import IMAGE_INPUTS, Images
from patchkit.engine.images.form import images_of
from patchkit.engine.images.pixels import PIXELS
from patchkit.engine.model.decoder import Decoder, decoder_of
from patchkit.engine.model.describe import Model, describe_backbone, read_by, with_head, without_adapter
from patchkit.engine.model.fsdp import is_sharded
from patchkit.engine.model.probe import once_per_model
from patchkit.engine.model.rows import has_dropout, noisy_embedding, pins_rows
from patchkit.engine.model.text import without_blank_types
from patchkit.engine.plan.passes import BOUNDARIES, PER_TOKEN
from patchkit.engine.provenance.origins import is_foreign, label
from patchkit.engine.provenance.reach import foreign_behind
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller
from patchkit.engine.sample.encoding import PREPARE
from patchkit.engine.sample.precision import update_autocast
from patchkit.kernels.attention.layout import Indices

LONGEST = 2**31 - 1  # the kernels count columns in 32 bits
# The methods that the sampler runs in the place of, in one release of transformers or another.
_LOOP = "_sample", "_prefill", "_update_model_kwargs_for_generation", "_get_initial_cache_position"
_ENCODING = PREPARE, "_prepare_multimodal_encoder_kwargs_for_generation"
_BYPASSED = (*_LOOP, *_ENCODING, "prepare_inputs_for_generation", "_has_unfinished_sequences")
_CACHES = "cache", "past_key_values"
_OPTIONS = "output_attentions", "output_hidden_states", "prefill_chunk_size", "return_legacy_cache"
_INPUTS = {*PER_TOKEN, *BOUNDARIES, *_CACHES, "cache_position", "use_cache", "logits_to_keep", "return_dict"}
_INPUTS |= {"tokenizer"}  # which is for stop strings, and reaches the forward unread


@dataclass(frozen=True)
class Job:
    model: Model  # a LanguageModel if its head is understood
    decoder: Decoder
    caller: Caller
    config: GenerationConfig
    processors: LogitsProcessorList
    criteria: StoppingCriteriaList
    input_ids: Tensor
    max_length: int
    paddings: Indices  # for each row: the column of its first token
    shifts: Indices  # and what turns a column into a position
    selects_logits: bool  # the forward takes `logits_to_keep`
    has_dropout: bool
    images: Images | None
    is_in_step: bool = False  # each forward gathers weights, so there must be no more than stock's, and like stock's

    def autocast(self) -> contextlib.AbstractContextManager[Any]:
        """For each call of the model, if accelerate has wrapped the forward that the update calls."""
        is_prepared = "_original_forward" in vars(self.model.root)
        return update_autocast(self.model.inner) if is_prepared else contextlib.nullcontext()


def obstacle_to(module: Any, options: dict[str, Any]) -> Reason | None:
    """What can be told before `generate` has prepared the call."""
    if names := [name for name in (*_CACHES, "custom_generate", "position_ids") if options.get(name) is not None]:
        return Why.GENERATE_OPTIONS(names=", ".join(names))
    inner = without_adapter(module)
    found = [getattr(each, "generate", None) for each in (module, inner)]
    found += (getattr(each, name, None) for each in (inner, GenerationMixin) for name in _BYPASSED)
    if code := next(filter(is_foreign, found), None):
        return Why.OWN_GENERATE(code=label(code))
    if foreign := foreign_behind(type(inner), _LOOP):
        return Why.OWN_GENERATE(code=foreign.name)
    for name in _LOOP if isinstance(inner, GenerationMixin) else ():
        if getattr(type(inner), name, None) is not getattr(GenerationMixin, name, None):
            return Why.OWN_GENERATE(code=f"{type(inner).__name__}.{name}")
    return None


def job_of(
    module: nn.Module, inner: Any, ids: Tensor, arguments: dict[str, Any], stock: Callable[[], Any], caller: Caller
) -> Job | Reason:
    """`ids` and `arguments` are those of transformers' loop, which `stock` runs on `inner`."""
    config, criteria = arguments["generation_config"], arguments["stopping_criteria"]
    if names := _other_options(arguments):
        return Why.GENERATE_OPTIONS(names=", ".join(names))
    if is_fsdp_managed_module(inner) and not is_sharded(module):  # by FSDP1, or from further out
        return Why.SHARDED_SAMPLING()
    if isinstance(model := describe_backbone(module), Reason):
        return model
    if model.inner is not inner:
        return Why.OWN_GENERATE(code="another model's generate")
    model = read_by(caller.reader, model if isinstance(whole := with_head(model), Reason) else whole)
    if isinstance(decoder := decoder_of(model), Reason):
        return decoder
    if reason := pins_rows(model):
        return reason
    if noisy_embedding(model) is not None:  # a wave could not draw its rows' earlier noise again
        return Why.NEFTUNE()

    inputs, drops = _first_inputs(inner, stock), has_dropout(model.root)
    if inputs.get(PIXELS) is None:
        inputs = without_blank_types(model, inputs)
    given = {name for name, value in inputs.items() if _is_given(value)}
    if others := given - _INPUTS - (IMAGE_INPUTS if PIXELS in given else set()):
        return Why.OTHER_INPUTS(names=", ".join(sorted(others)))
    if isinstance(images := _images(model, decoder, inputs, not drops) if PIXELS in given else None, Reason):
        return images
    if ids.device != model.device or (layout := _layout(ids, inputs, decoder, images)) is None:
        return Why.PROMPT_LAYOUT()
    max_length = max(math.ceil(min(float(criteria.max_length), LONGEST)), ids.shape[1] + 1)
    if decoder.length_dependent and max_length + layout[1].max() > (length := _unscaled_length(model)):
        return Why.ROPE_RESCALES(length=length)
    if _cache_forgets(inputs, decoder, max_length):
        return Why.CACHE_WINDOW()
    if decoder.recurrent and any(type(inputs[name]) is not DynamicCache for name in _CACHES if name in given):
        return Why.OWN_CACHE(model=model.name)
    if decoder.feels_padding and layout[0].any():
        return Why.RECURRENT_PADDING()
    described = model, decoder, caller, config, arguments["logits_processor"], criteria
    return Job(*described, ids, max_length, *layout, "logits_to_keep" in inputs, drops, images)


def _is_given(value: object) -> bool:
    """A model that can take images gets an empty dict of them."""
    return bool(value) if value is None or isinstance(value, bool | dict) else True


def _other_options(arguments: dict[str, Any]) -> list[str]:
    config = arguments["generation_config"]
    names = [name for name in _OPTIONS if getattr(config, name, None)]
    if config.cache_implementation not in (None, "dynamic"):
        names.append("cache_implementation")
    if arguments.get("streamer") is not None:
        names.append("streamer")
    if arguments["stopping_criteria"].max_length is None:
        names.append("no max_length")
    return names


class _Reached(Exception):
    pass


def _first_inputs(inner: nn.Module, stock: Callable[[], Any]) -> dict[str, Any]:
    """What stock's loop would call the model with. Nothing runs."""

    def stop(_call: object, /, **inputs: Any) -> NoReturn:
        raise _Reached(inputs)

    try:
        with around_call(inner, stop, None):
            stock()
    except _Reached as reached:
        return reached.args[0]
    raise AssertionError("generate's loop did not call the model")


def _images(model: Model, decoder: Decoder, inputs: dict[str, Any], merges: bool) -> Images | Reason:
    """With the axes that `generate` has made, less any that it has put before them for the mask."""
    if inputs.get("input_ids") is None:
        return Why.PROMPT_LAYOUT()
    axes = inputs["position_ids"] if getattr(inputs.get("position_ids"), "ndim", 0) == 3 else None
    images = images_of(model, decoder, inputs if axes is None else inputs | {"position_ids": None}, merges)
    if isinstance(images, Reason):
        return images
    if axes is not None:
        if images.axes is None or axes.shape[1:] != images.axes.shape[1:]:
            return Why.PROMPT_LAYOUT()
        images = replace(images, axes=axes[-len(images.axes) :].cpu().numpy())
    ends_in_text = not images.marked[:, -1].any() and (images.axes is None or not np.ptp(images.axes[..., -1], 0).any())
    return images if ends_in_text else Why.PROMPT_LAYOUT()


def _layout(
    ids: Tensor, inputs: dict[str, Any], decoder: Decoder, images: Images | None
) -> tuple[Indices, Indices] | None:
    """A job's paddings and shifts, if those say it all. Waits for the device."""
    given = {name: inputs[name] for name in PER_TOKEN if inputs.get(name) is not None}
    if images and images.axes is not None:  # those are the prompts', and the rows go on from the last
        given["position_ids"] = torch.from_numpy(images.axes[0, :, -1:] + np.arange(1 - ids.shape[1], 1)).to(ids)
    if getattr(axes := given.get("position_ids"), "ndim", 0) == 3 and bool((axes == axes[:1]).all()):  # type: ignore[index]
        given["position_ids"] = given["position_ids"][0]  # text has one position on all of M-RoPE's axes
    shapes = {tuple(getattr(each, "shape", ())) for each in given.values()}
    if "input_ids" not in given or not ids.numel() or not shapes <= {tuple(ids.shape), (1, ids.shape[1])}:
        return None
    asked, *planes = torch.stack([each.long().expand_as(ids) for each in (ids, *given.values())]).cpu().numpy()
    host, columns = dict(zip(given, planes, strict=True)), np.arange(ids.shape[1])
    attended = host.get("attention_mask", np.ones_like(asked)) != 0
    paddings = attended.argmax(1)
    positions = host.get("position_ids", columns - paddings[:, None] * decoder.counted_positions)
    shifts = positions[:, -1] - columns[-1]
    is_plain = (positions == columns + shifts[:, None]) & (host["input_ids"] == asked)
    is_padded = np.array_equal(attended, columns >= paddings[:, None])
    return (paddings, shifts) if is_padded and is_plain[attended].all() else None


def _cache_forgets(inputs: dict[str, Any], decoder: Decoder, max_length: int) -> bool:
    """transformers sizes its cache by the config's `sliding_window`, even for a model that never reads that."""
    layers = [layer for name in _CACHES for layer in getattr(inputs.get(name), "layers", ())]
    layers = [layer for layer in layers if hasattr(layer, "keys")]
    kept = (getattr(layer, "sliding_window", None) or max_length for layer in layers)
    return any(
        size < min(window or max_length, max_length) for size, window in zip(kept, decoder.windows, strict=False)
    )


@once_per_model
def _unscaled_length(model: Model) -> int:
    """Up to which dynamic and long RoPE keep their first frequencies. Beyond, stock's result depends on its cache."""
    config = model.config
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    tables = vars(config), rope, *(each for each in rope.values() if isinstance(each, dict))
    lengths = [each.get("original_max_position_embeddings") for each in tables]
    return min(filter(None, (config.max_position_embeddings, *lengths)))
