"""Runs each case with images as stock and then patched, and saves what it saw. It needs torchvision."""

import collections
import contextlib
import copy
import functools
import io
import itertools
import pickle
import random
import sys
import tempfile
import warnings
from unittest import mock

import datasets
import numpy as np
import PIL.Image
import PIL.ImageFile
import torch
import transformers
import trl

import patchkit
from patchkit.patcher.report import JOURNAL
from tests.trainers import vision

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
PAN = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 4, "pan_and_scan_max_num_crops": 4}
PAN |= {"pan_and_scan_min_ratio_to_activate": 1.5}
PROCESSORS = {name: (name, {}) for name in ("qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma3", "gemma4", "llava", "mllama")}
PROCESSORS |= {"pan-and-scan": ("gemma3", PAN), "padded": ("llava", {"do_pad": True, "do_center_crop": False})}
PREPARE = PIL.ImageFile.ImageFile.load_prepare  # which runs once for each file that is decoded


def plain(value):
    """Equal only if the values are, with their types and devices."""
    if isinstance(value, torch.Tensor):
        return str(value.dtype), value.device.type, value.shape, value.cpu().numpy().tobytes()
    if isinstance(value, np.ndarray):
        return value.dtype, value.tolist()
    if isinstance(value, PIL.Image.Image):
        return type(value).__name__, value.format, value.mode, value.size, value.tobytes(), dict(value.info)
    if hasattr(value, "items"):
        return {key: plain(each) for key, each in value.items()}
    return list(map(plain, value)) if isinstance(value, list | tuple) else value


def chat(text, images=(), role="user"):
    parts = [{"type": "image", "image": image} for image in images]
    return [{"role": role, "content": [*parts, {"type": "text", "text": text}]}]


def processed(name, is_patched):
    from patchkit.replacements.images.processing import each_once

    family, options = PROCESSORS[name]
    processor, (a, b) = vision.processor(family), (vision.picture(family, 0, *size) for size in ((6, 6), (2, 5)))
    near, indexed = a.copy(), a.convert("P")
    near.putpixel((0, 0), (1, 2, 3))
    (recoloured := indexed.copy()).putpalette(indexed.getpalette()[::-1])
    rows = [a], [b, a.copy(), a], [near], [b.copy(), indexed, recoloured], [a], *[[]] * (family != "mllama")
    chats, seen, paths, calls = [chat("w5 w6", images) for images in rows], [], [], []
    for kind in "pt", None:
        arguments = {"tokenize": True, "return_dict": True, "return_tensors": kind}
        arguments["processor_kwargs"] = options | {"padding": True}
        call = functools.partial(processor.apply_chat_template, chats, **arguments)
        if is_patched:
            call = each_once(processor, DEVICE, paths.append)(call)
        calls.clear()
        sys.setprofile(lambda frame, event, _: calls.append((event, frame.f_code.co_name)))  # a mock would be foreign
        result = call()
        sys.setprofile(None)
        seen.append(plain({key: x.to(DEVICE) if isinstance(x, torch.Tensor) else x for key, x in result.items()}))
    return {
        "seen": seen,
        "processed": calls.count(("call", "process_image")),
        "tokenized": calls.count(("call", "_convert_encoding")),
        "codes": {getattr(path, "code", "ran") for path in paths},
    }


def table(family, kind, folder):
    """Files of several kinds: one is turned by its EXIF data, and one is on the disk."""

    def cell(seed, format, **options):
        vision.picture(family, seed, 2, 2 + seed % 3).save(file := io.BytesIO(), format, **options)
        return {"bytes": file.getvalue(), "path": None}

    (turned := PIL.Image.Exif())[0x0112] = 6
    vision.picture(family, 9, 3, 2).save(path := f"{folder}/picture.png")
    images = [[cell(0, "JPEG")], [cell(1, "PNG"), cell(2, "JPEG", exif=turned)], [{"bytes": None, "path": path}]]
    images.append([cell(3, "GIF"), cell(0, "JPEG")])
    columns = {"prompt": [[{"role": "user", "content": f"w{5 + row}"}] for row in range(4)], "images": images}
    for name in {"SFT": ["completion"], "DPO": ["chosen", "rejected"]}.get(kind, ()):
        columns[name] = [[{"role": "assistant", "content": f"w{5 + len(name)}"}]] * 4
    return datasets.Dataset.from_dict(columns).cast_column("images", datasets.List(datasets.Image()))


def scribble(images):
    for image in images:
        image.load()[0, 0] = random.randrange(256)


def augmented(setup, seen):
    def transform(batch):
        for images in batch["images"]:
            scribble(images)
        seen.append(plain(batch))
        return batch

    setup["train_dataset"].set_transform(transform)


def subclassed(setup, seen):
    class Noisy(transformers.Qwen2VLImageProcessor):
        def rescale_and_normalize(self, images, *args):
            seen.append(plain(images))
            return super().rescale_and_normalize(images, *args) + torch.rand(())

    setup["processing_class"].image_processor.__class__ = Noisy


def resized_at_random(setup, seen):
    module = sys.modules[transformers.Qwen2VLImageProcessor.__module__]
    return mock.patch.object(module, "smart_resize", lambda *_, **__: (8, random.choice((8, 12))))


def own_collator(setup, seen):
    stock = trl.trainer.sft_trainer.DataCollatorForVisionLanguageModeling(setup["processing_class"])

    def collate(rows):
        seen.append(plain(rows))
        seen.append(plain(batch := stock(rows)))
        return batch

    setup["data_collator"] = collate


def workers(setup, seen):
    setup["args"].dataloader_num_workers = 1


def streamed(setup, seen):
    setup["train_dataset"] = setup["train_dataset"].to_iterable_dataset()


# The trainer, the family, and a change to its arguments.
TRAININGS = {
    "grpo": ("GRPO", "qwen3-vl", None),
    "grpo-lists": ("GRPO", "llava", None),
    "rloo": ("RLOO", "gemma4", None),
    "dpo": ("DPO", "gemma3", None),
    "sft": ("SFT", "qwen3-vl", None),
    "transform": ("GRPO", "qwen3-vl", augmented),
    "subclass": ("GRPO", "qwen3-vl", subclassed),
    "helper": ("DPO", "qwen3-vl", resized_at_random),
    "collator": ("SFT", "qwen3-vl", own_collator),
    "workers": ("SFT", "qwen3-vl", workers),
    "stream": ("GRPO", "qwen3-vl", streamed),
}


def trained(name, folder):
    """The model does not run: what it would get is noted. The reward edits each image, for the next to see."""
    (kind, family, change), seen = TRAININGS[name], []
    model, processor = vision.model(family), vision.processor(family)
    config = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 3, "bf16": False}
    config |= {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": DEVICE.type == "cpu"}
    setup = {"model": model, "processing_class": processor, "train_dataset": table(family, kind, folder)}

    def reward(images, **_):
        for row in images:
            seen.append(plain(row))
            scribble(row)
        return [float(row % 2) for row in range(len(images))]

    def generate(input_ids, generation_config, **fields):
        seen.append(plain(fields))
        return torch.nn.functional.pad(input_ids, (0, 2), value=7)

    def compute_loss(model, inputs, **_):
        seen.append(plain(inputs))
        return next(model.parameters()).sum() * 0

    if kind in ("GRPO", "RLOO"):
        config, setup["reward_funcs"] = config | {"num_generations": 2, "beta": 0.0}, reward
    if kind == "DPO":
        setup["ref_model"] = copy.deepcopy(model)
    setup["args"] = getattr(trl, f"{kind}Config")(folder, **config)
    with (change and change(setup, seen)) or contextlib.nullcontext():
        trainer = getattr(trl, f"{kind}Trainer")(**setup)
        model.generate, trainer.compute_loss = generate, compute_loss
        trainer._get_per_token_logps_and_entropies = scored_as_zeros
        trainer.remove_callback(transformers.PrinterCallback)
        JOURNAL._calls.clear()
        with mock.patch.object(PIL.ImageFile.ImageFile, "load_prepare", autospec=True, side_effect=PREPARE) as loads:
            trainer.train()
    seen += random.getstate(), plain(torch.get_rng_state()), attributes(processor, processor.image_processor)
    codes = {(path.stage, path.code or "ran") for path in patchkit.report().paths}
    return {"seen": seen, "decoded": loads.call_count, "codes": codes}


def scored_as_zeros(model, ids, mask, kept, *_, **__):
    return ids.new_zeros(len(ids), kept).float(), None, None


def attributes(*parts):
    holders = itertools.chain(parts, *(type(part).__mro__ for part in parts))
    return [{name: type(value).__name__ for name, value in vars(each).items() if callable(value)} for each in holders]


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    datasets.disable_progress_bars()
    results = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        for is_patched in False, True:
            if is_patched:
                patchkit.patch_all(only="dataset")
            for name in sys.argv[2:]:
                results[name].append(processed(name, is_patched) if name in PROCESSORS else trained(name, folder))
    with open(sys.argv[1], "wb") as file:
        pickle.dump(dict(results), file)
