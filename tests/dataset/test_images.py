"""That images which are decoded and processed once give stock's bits, to the model and to the user's code."""

import copy
import io
import pickle
from types import SimpleNamespace

import datasets
import PIL.Image
import pytest
import torch

import patchkit
from patchkit.replacements.images import processing, sites
from patchkit.replacements.images.decoding import Decoder
from tests.support import extended, run, with_torchvision

PROCESSORS = dict.fromkeys(("qwen2.5-vl", "qwen3-vl", "qwen3.5", "gemma3", "pan-and-scan", "gemma4", "llava"), "ran")
PROCESSORS |= dict.fromkeys(("mllama", "padded"), "images-together")
_POLICY, _COLLATED = {"decoding": "ran", "sampling": "ran", "scoring": "ran"}, {"decoding": "ran", "fetching": "ran"}
TRAININGS = {
    "grpo": _POLICY,
    "sft": _COLLATED,
    "transform": _POLICY,
    "subclass": _POLICY | {"sampling": "images-foreign", "scoring": "images-foreign"},
    "grpo-lists": _POLICY,
    "rloo": _POLICY,
    "dpo": _COLLATED,
    "helper": _COLLATED | {"fetching": "images-foreign"},
    "collator": {"decoding": "ran"},
    "workers": {},
    "stream": {"sampling": "ran", "scoring": "ran"},
}
USUAL = list(TRAININGS)[:4]


@pytest.fixture(scope="module")
def results(request, tmp_path_factory):
    """Stock's and ours, of the cases that were selected."""
    ours = (item for item in request.session.items if item.module is request.module and "results" in item.fixturenames)
    file, names = tmp_path_factory.mktemp("images") / "results", [item.callspec.params["name"] for item in ours]
    run(["-m", "tests.dataset.images", file, *names], *with_torchvision(), forked=True)
    return pickle.loads(file.read_bytes())


@pytest.mark.parametrize("name", PROCESSORS)
def test_a_processor_gives_stocks_results_from_the_distinct_images(results, name):
    stock, ours = results[name]
    assert ours["seen"] == stock["seen"] and ours["codes"] == {PROCESSORS[name]}
    assert (stock["processed"], ours["processed"]) == (9, 5 if PROCESSORS[name] == "ran" else 9)
    assert ours["tokenized"] < stock["tokenized"] or PROCESSORS[name] != "ran"


@pytest.mark.parametrize("name", [name if name in USUAL else extended(name) for name in TRAININGS])
def test_the_model_and_the_users_code_see_what_stock_shows_them(results, name):
    stock, ours = results[name]
    assert ours["seen"] == stock["seen"] and ours["codes"] == set(TRAININGS[name].items())
    assert (ours["decoded"] < stock["decoded"]) == ("decoding" in TRAININGS[name])


def decoded(decoder, *files):
    features = datasets.Features({"image": datasets.Image()})
    cells = [file and {"bytes": file, "path": None} for file in files]
    return decoder.decode_batch(datasets.Features.decode_batch, features, {"image": cells})["image"]


def test_a_repeated_fetch_decodes_only_what_is_read():
    PIL.Image.new("RGB", (4, 4), "red").save(file := io.BytesIO(), "PNG")
    decoder = Decoder()
    decoder.defers = True
    first, second = (decoded(decoder, file.getvalue(), None, file.getvalue()) for _ in range(2))
    assert not first[0].tile and not first[2].tile and second[0].tile and second[2].tile
    assert first == second


def test_a_broken_file_fails_at_every_fetch():
    PIL.Image.effect_noise((64, 64), 50).save(file := io.BytesIO(), "JPEG")
    decoder = Decoder()
    decoder.defers = True
    for content, message in [(file.getvalue()[:-500], "truncated"), (b"no image", "cannot identify")] * 2:
        with pytest.raises(OSError, match=message):
            decoded(decoder, content)


@pytest.mark.parametrize(
    ("stage", "changes", "is_on_device"),
    [
        ("sampling", {}, True),
        ("sampling", {"tools": [print]}, False),
        ("sampling", {"use_vllm": True}, False),
        ("sampling", {"_generate_single_turn": lambda: None}, False),
        ("sampling", {"rollout_func": patchkit.tokenwise(lambda: None)}, True),
        ("scoring", {"use_vllm": True}, True),
        ("scoring", {"_prepare_input": lambda: None}, False),
        ("fetching", {"get_train_dataloader": lambda: None}, False),
    ],
)
def test_pixels_are_made_on_the_gpu_only_if_nothing_reads_them_on_the_host(stage, changes, is_on_device):
    trainer = SimpleNamespace(args=SimpleNamespace(device=torch.device("cuda")), **changes)
    assert (sites._device(trainer, stage) is not None) == is_on_device


def test_the_loader_does_not_pin_what_is_on_the_device(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor + 1)
    monkeypatch.setattr(sites, "_COLLATORS", {("transformers.data.data_collator", "DataCollatorForLanguageModeling")})
    from transformers import DataCollatorForLanguageModeling

    collator = object.__new__(DataCollatorForLanguageModeling)
    trainer = SimpleNamespace(args=SimpleNamespace(dataloader_num_workers=0), train_dataset=[], data_collator=collator)
    batch = {"ids": torch.zeros(1), "pixels": torch.zeros(1, device="meta")}
    pinned = sites.next_batch(trainer, (torch.utils.data._utils.pin_memory.pin_memory(each) for each in [batch]))
    assert pinned["ids"] == 1 and pinned["pixels"] is batch["pixels"]


@pytest.mark.parametrize(("mode", "kind"), [("RGB", "JPEG"), ("RGB", "PNG"), ("RGB", None), ("P", "PNG")])
def test_prompts_are_copied_as_by_deepcopy(mode, kind):
    image = PIL.Image.effect_noise((9, 5), 50).convert(mode)
    if kind:
        image.save(file := io.BytesIO(), kind, dpi=(7, 7))
        image = PIL.Image.open(file)
    prompts = [[{"content": [{"image": image}, {"text": "a"}, {"image": image}]}]]
    ours, theirs = (function(prompts)[0][0]["content"] for function in (sites.copy_prompts, copy.deepcopy))
    assert ours == theirs and ours[0]["image"] is ours[2]["image"]
    assert vars(ours[0]["image"]).keys() == vars(theirs[0]["image"]).keys()
    ours[0]["image"].paste(1, (0, 0, 9, 5))
    assert theirs[0]["image"] == image != ours[0]["image"]


@pytest.mark.parametrize("mode", ["RGB", "RGBA", "F"])
def test_one_pixel_tells_two_images_apart(mode):
    first, second = (PIL.Image.new(mode, (64, 64)) for _ in range(2))
    second.putpixel((1, 0), 1)
    assert processing._firsts([first, second, first.copy(), second.copy()]) == [0, 1, 0, 1]
