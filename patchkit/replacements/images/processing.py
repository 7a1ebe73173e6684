"""Has a processor work once on each distinct image, and make the large tensors on the device that they are for."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

import PIL.Image
import PIL.ImageChops
import torch

from patchkit.engine.context import unwrapped, wrapped
from patchkit.engine.provenance import origins
from patchkit.engine.swaps import Swap
from patchkit.replacements.dataset.token_batches import unknown_tokenizer
from patchkit.replacements.reasons import DatasetWhy, Reason

# Each result of these is the images' own, end to end. After scaling the pixels, they only move values about.
_PROCESSORS = {
    "Qwen2VLProcessor": {"Qwen2VLImageProcessor"},
    "Qwen2_5_VLProcessor": {"Qwen2VLImageProcessor"},
    "Qwen3VLProcessor": {"Qwen2VLImageProcessor"},
    "Gemma3Processor": {"Gemma3ImageProcessor"},
    "Gemma4Processor": {"Gemma4ImageProcessor"},
    "LlavaProcessor": {"LlavaImageProcessor", "CLIPImageProcessor", "SiglipImageProcessor"},
}
_PADS_ALONE = {"LlavaImageProcessor", "Gemma4ImageProcessor"}  # the others pad to the batch's largest image
_BY_ROW = {"add_special_tokens", "padding", "padding_side", "pad_to_multiple_of", "truncation", "max_length", "verbose"}
_BY_ROW |= {"return_tensors", "return_attention_mask", "return_token_type_ids"}
_IMPORTED = "huggingface_hub.", "torchvision.", "typing_extensions"


def _foreign_in(part: Any) -> str | None:
    """Its class, or a function on it, on its classes or in their modules, that is not of transformers' making."""
    if not type(part).__module__.startswith("transformers.models."):
        return type(part).__name__
    kinds = type(part).__mro__
    modules = (sys.modules[kind.__module__] for kind in kinds if kind.__module__.startswith("transformers."))
    values = [value for holder in (part, *kinds, *modules) for value in vars(holder).values()]
    values.append(unwrapped(_owner(part, "__call__"), "__call__"))
    routines = (value for value in values if isinstance(value, FunctionType | MethodType | functools.partial))
    entries = (function for routine in routines for function in origins.functions_of(routine))
    unknown = (f for f in entries if not origins.is_known(f) and not origins.home_of(f).startswith(_IMPORTED))
    return next(map(origins.label, unknown), None)


def _why_not(processor: Any, options: dict[str, Any]) -> Reason | None:
    part = processor.image_processor
    if name := _foreign_in(processor) or _foreign_in(part):
        return DatasetWhy.IMAGES_FOREIGN(code=name)
    name, settings = type(part).__name__, functools.partial(_setting, part, options)
    is_listed = name in _PROCESSORS.get(type(processor).__name__, ()) and settings("backend") == "torchvision"
    pads = settings("do_pad") and name not in _PADS_ALONE
    if not is_listed or pads or settings("disable_grouping") is False or settings("device") is not None:
        return DatasetWhy.IMAGES_TOGETHER(name=name)
    return None


def _setting(part: Any, options: dict[str, Any], name: str) -> Any:
    return options[name] if options.get(name) is not None else getattr(part, name, None)


def _flat(images: Any) -> list[Any]:
    return [image for each in images for image in _flat(each)] if isinstance(images, list | tuple) else [images]


def _have_equal_pixels(first: Any, second: Any) -> bool:
    """They have one mode and size. `tobytes` takes ten times as long, but suits every mode."""
    if first.mode == "RGB":
        return first is second or PIL.ImageChops.subtract_modulo(first, second).getbbox() is None
    return first.tobytes() == second.tobytes()


def _firsts(images: list[Any]) -> list[int]:
    """For each image, the place of the first that is equal to it. Only those that look alike are read whole."""
    alike: dict[object, list[int]] = {}
    firsts = []
    for place, image in enumerate(images):
        sample = image.resize((8, 8), PIL.Image.Resampling.NEAREST).tobytes()
        notes = repr((image.palette and image.getpalette(None), image.info.get("transparency"), image.info.get("exif")))
        others = alike.setdefault((image.mode, image.size, sample, notes), [])
        firsts.append(next((other for other in others if _have_equal_pixels(images[other], image)), place))
        others += [place] * (firsts[-1] == place)
    return firsts


def _joined(parts: list[Any]) -> Any:
    """TRL makes a NumPy array of a list, so that stays on the host."""
    if isinstance(parts[0], torch.Tensor):
        return torch.cat(parts)
    return [each.to("cpu", copy=True) if isinstance(each, torch.Tensor) else each for part in parts for each in part]


def _tokenize(tokenizer: Any, stock: Callable[..., Any], own: Any, /, *args: Any, **options: Any) -> Any:
    """Each distinct text once, since an image's placeholders make it long. The processor reads only the fields."""
    others = dict(options)
    texts = args[0] if len(args) == 1 else None if args else others.pop("text", None)
    is_plain = own is tokenizer and {name for name, value in others.items() if value} <= _BY_ROW
    if not (is_plain and type(texts) is list and {*map(type, texts)} == {str}):
        return stock(own, *args, **options)
    places = {text: place for place, text in enumerate(dict.fromkeys(texts))}
    found, rows = stock(own, list(places), **others), [places[text] for text in texts]
    return type(found)(
        {key: [x[row].copy() for row in rows] if isinstance(x, list) else x[rows] for key, x in found.items()}
    )


def _owner(part: Any, name: str) -> type:
    return next(kind for kind in type(part).__mro__ if name in vars(kind))


@contextlib.contextmanager
def each_once(processor: Any, device: torch.device | None, report: Callable[[Reason | str], None]) -> Iterator[None]:
    """For calls of the processor by code that will only move their results to `device`, or by any if that is None."""
    part = processor.image_processor

    def scale(stock: Callable[..., Any], own: Any, images: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        """Bytes go up in the place of floats. The arithmetic on them rounds alike on a CPU and a GPU."""
        return stock(own, images.to(device), *args, **kwargs)

    def process(stock: Callable[..., Any], own: Any, /, *args: Any, **options: Any) -> Any:
        if own is not part or len(args) != 1 or not (images := _flat(args[0])):
            return stock(own, *args, **options)
        reason = _why_not(processor, options)
        if not all(type(image).__module__.startswith("PIL.") for image in images):
            reason = reason or DatasetWhy.IMAGES_NOT_PILLOWS()
        report(reason or f"images, each processed once{', on the device' if device else ''}")
        if reason:
            return stock(own, *args, **options)
        firsts, scaling = _firsts(images), "rescale_and_normalize"
        with wrapped(_owner(part, scaling), scaling, scale, None) if device else contextlib.nullcontext():
            results = {first: stock(own, [images[first]], **options) for first in dict.fromkeys(firsts)}
        return type(results[0])({key: _joined([results[first][key] for first in firsts]) for key in results[0]})

    with contextlib.ExitStack() as stack:
        if not (unknown_tokenizer(tokenizer := getattr(processor, "tokenizer", None)) or _why_not(processor, {})):
            tokenize = functools.partial(_tokenize, tokenizer)
            stack.enter_context(wrapped(_owner(tokenizer, "__call__"), "__call__", tokenize, Swap.PROCESSOR))
        stack.enter_context(wrapped(_owner(part, "__call__"), "__call__", process, Swap.PROCESSOR))
        yield
