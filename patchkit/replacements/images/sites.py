"""What rewritten trainers call where they fetch a batch, and where GRPO and RLOO call their processor."""

import contextlib
import copy
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch

from patchkit.engine.context import wrapped
from patchkit.engine.provenance import origins
from patchkit.engine.provenance.vouch import is_vouched
from patchkit.engine.swaps import Swap
from patchkit.replacements.reasons import DatasetWhy, record
from patchkit.replacements.rules import DPO, SFT, UTILS

_COLLATORS = {(SFT, "DataCollatorForVisionLanguageModeling"), (DPO, "DataCollatorForVisionPreference")}
# What may get hold of a processor's results before they are moved to the device.
_READERS = {
    "fetching": "get_train_dataloader _get_dataloader _get_collator_with_removed_columns get_batch_samples",
    "sampling": "_generate _tokenize_prompts _generate_single_turn rollout_func _prepare_input",
    "scoring": "_prepare_input",
}
_OTHER_SAMPLERS = "tools use_vllm use_transformers_paged use_transformers_continuous_batching"
_DECODERS = weakref.WeakKeyDictionary[Any, Any]()  # by callback handler, as a trainer may have no hash


def _device(trainer: Any, stage: str) -> torch.device | None:
    """The GPU, if moving them there is all that happens next to a processor's results."""
    readers = (getattr(trainer, name, None) for name in _READERS[stage].split())
    if any(origins.is_foreign(reader) and not is_vouched(reader) for reader in readers):
        return None
    if stage == "sampling" and any(getattr(trainer, name, None) for name in _OTHER_SAMPLERS.split()):
        return None
    return trainer.args.device if trainer.args.device.type == "cuda" else None


def _processing(trainer: Any, processor: Any, stage: str) -> contextlib.AbstractContextManager[None]:
    if getattr(processor, "image_processor", None) is None or "PIL.Image" not in sys.modules:
        return contextlib.nullcontext()
    from patchkit.replacements.images.processing import each_once  # Pillow is optional

    return each_once(processor, _device(trainer, stage), functools.partial(record, "dataset", trainer, stage))


def process_images(trainer: Any, stage: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """`function` is the trainer's processor, or one of its methods."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with _processing(trainer, trainer.processing_class, stage):
            return function(*args, **kwargs)

    return call


def copy_prompts(prompts: Any) -> Any:
    if "PIL.Image" not in sys.modules:
        return copy.deepcopy(prompts)
    from patchkit.replacements.images.copying import deep_copy

    return deep_copy(prompts)


def _has_images(feature: Any) -> bool:
    if isinstance(feature, dict):
        return any(map(_has_images, feature.values()))
    if hasattr(feature, "feature"):  # a list
        return _has_images(feature.feature)
    return type(feature) is sys.modules["datasets"].Image and feature.decode


def _homes(code: Any) -> set[str]:
    return {origins.home_of(function) for function in origins.functions_of(code)}


def _decoding(trainer: Any) -> Iterator[contextlib.AbstractContextManager[None]]:
    datasets, rows = sys.modules.get("datasets"), trainer.train_dataset
    if not (datasets and type(rows) is datasets.Dataset and _has_images(rows.info.features)):
        return
    import PIL.Image

    from patchkit.replacements.images.decoding import Decoder

    for code in datasets.Features.decode_batch, datasets.Image.decode_example, PIL.Image.open:
        if not set(map(origins.package_of, _homes(code))) <= {"datasets", "PIL", "patchkit"}:
            record("dataset", trainer, "decoding", DatasetWhy.IMAGES_FOREIGN(code=origins.label(code)))
            return
    record("dataset", trainer, "decoding", "images, each decoded once")
    decoder = _DECODERS.setdefault(trainer.callback_handler, Decoder())
    # GRPO and RLOO, which do not collate, fetch a generation's rows again for each micro-batch, and do not read them.
    decoder.defers = _homes(trainer.data_collator) == {UTILS} and rows.format["type"] is None
    yield wrapped(datasets.Features, "decode_batch", decoder.decode_batch, Swap.DECODER)


def _pin(stock: Callable[..., Any], data: Any, *args: Any, **kwargs: Any) -> Any:
    """The loader would fail to pin what is on the device already."""
    return data if isinstance(data, torch.Tensor) and not data.is_cpu else stock(data, *args, **kwargs)


def _collating(trainer: Any) -> Iterator[contextlib.AbstractContextManager[None]]:
    collator = trainer.data_collator
    if (type(collator).__module__, type(collator).__name__) not in _COLLATORS:
        return
    methods = (getattr(collator, name) for name in dir(collator) if name.startswith(("_collate", "torch_", "__call")))
    if foreign := next(filter(origins.is_foreign, methods), None):
        record("dataset", trainer, "fetching", DatasetWhy.IMAGES_FOREIGN(code=origins.label(foreign)))
        return

    def collate(stock: Callable[..., Any], own: Any, *args: Any, **kwargs: Any) -> Any:
        with _processing(trainer, own.processor, "fetching") if own is collator else contextlib.nullcontext():
            return stock(own, *args, **kwargs)

    yield wrapped(type(collator), "torch_call", collate, None)
    yield wrapped(torch.utils.data._utils.pin_memory, "pin_memory", _pin, None)


def next_batch(trainer: Any, batches: Iterator[Any]) -> Any:
    """A loader's workers do all as stock, since they run beside the training."""
    with contextlib.ExitStack() as stack:
        for swap in () if trainer.args.dataloader_num_workers else (*_decoding(trainer), *_collating(trainer)):
            stack.enter_context(swap)
        return next(batches)
