"""What each card gets, and the imitation of one on another."""

import json
import textwrap
from types import SimpleNamespace

import numpy as np
import pytest
import torch

pytest.importorskip("triton")

from patchkit.kernels import card
from patchkit.kernels.attention import dense
from patchkit.kernels.attention.by_hand import AttentionKernels
from patchkit.kernels.attention.padding import Padding
from patchkit.kernels.decode import overlap
from patchkit.kernels.decode.products import stages
from tests.support import ROOT, run
from tools.compile_kernels import CARDS

from .test_attention import DEVICE, LAYOUTS, formula, layout_of
from .test_long_rows import Peak, inputs_for

GIB, GPU = 2**30, torch.device("cuda", 0)


def become(monkeypatch, name):
    monkeypatch.setattr(card, "describe", lambda _: CARDS[name])


@pytest.mark.parametrize(
    ("name", "usual", "at_192", "at_256", "at_512"),
    [
        *((name, "dense", "dense", "dense", "dense") for name in ("sm_70", "sm_75", "gfx942")),
        *((name, "Triton", "flash", "flash", "Triton") for name in ("sm_80", "sm_86", "sm_89", "sm_120")),
        ("sm_90", "Triton", "flash", "Triton", "Triton"),
        ("sm_100", "flash", "flash", "flash", "dense"),
    ],
)
def test_which_attention_the_fused_layer_gets(name, usual, at_192, at_256, at_512, monkeypatch):
    become(monkeypatch, name)
    monkeypatch.setattr(torch.backends.cuda, "SDPAParams", lambda query, *_: query)
    monkeypatch.setattr(torch.backends.cuda, "can_use_flash_attention", lambda query: query.shape[-1] <= 256)

    def chosen(size, softcap=None):
        return AttentionKernels(LAYOUTS["shared"], (4, 2, 2), size, torch.float16, 0.3, None, softcap).backend

    assert [chosen(size) for size in (64, 128, 192, 256, 512)] == [usual, usual, at_192, at_256, at_512]
    assert chosen(64, softcap=30.0) == "dense"


@pytest.mark.parametrize("window", [None, 100])
@pytest.mark.parametrize("name", ["sm_75", "gfx942"])
def test_a_t4_and_rocm_fuse_attention_in_linear_memory(name, window, monkeypatch):
    become(monkeypatch, name)
    monkeypatch.setattr(dense, "MOST_QUERIES", 64)

    def peak(length):
        layout = layout_of([(length, 0), (length // 2, length // 2)])
        inputs, upstream = inputs_for(layout, torch.float16, 16)
        attention, tape = AttentionKernels(layout, (4, 2, 2), 16, torch.float16, 0.3, window, None), []
        value_grad = torch.empty_like(inputs[2])
        with torch.no_grad(), Peak() as mode:
            results = attention.forward(*inputs, tape), *attention.backward(upstream, tape, value_grad), value_grad
        exact = [x.detach().double().requires_grad_() for x in inputs]
        expected = formula(*exact, layout, window, None)
        truths = expected, *torch.autograd.grad(expected, exact, upstream.double())
        assert all((ours - truth).norm() <= 3e-3 * truth.norm() for ours, truth in zip(results, truths, strict=True))
        return mode.most

    assert peak(1024) <= 4.1 * peak(256)


def test_padding_with_wide_heads_takes_linear_memory(monkeypatch):
    become(monkeypatch, "sm_90")
    monkeypatch.setattr(dense, "MOST_QUERIES", 64)

    def peak(length):
        tokens = np.arange(length)
        padding = Padding(layout_of([(length, 0)]), [tokens], [tokens + length])
        inputs = [torch.randn(length, 1, 512, device=DEVICE).half().requires_grad_() for _ in range(3)]
        with Peak() as mode:
            padding.attend(*inputs, scale=0.1, window=None, softcap=None).sum().backward()
        return mode.most

    assert peak(2048) <= 4.1 * peak(512)


@pytest.mark.parametrize(
    ("name", "tiles", "overlaps"),
    [("sm_75", 1, False), ("sm_80", 5, False), ("sm_89", 3, False), ("sm_90", 5, True), ("gfx942", 2, False)],
)
def test_decoding_follows_the_card(name, tiles, overlaps, monkeypatch):
    become(monkeypatch, name)
    assert stages(GPU, 36 * 2**10, 5) == tiles
    assert overlap._options.__wrapped__(0).get("launch_pdl", False) == overlaps


@pytest.mark.parametrize(
    ("fraction", "unclaimed", "allocator", "total", "free"),
    [
        (1.0, 70, "native", 80, 74),
        (1.0, 10, "native", 80, 14),  # another process has the rest
        (0.25, 70, "native", 20, 15),
        (0.25, 3, "native", 20, 7),
        (0.05, 70, "native", 4, 0),  # the cap came late
        (None, 70, "pluggable", 80, 70),
    ],
)
def test_memory_under_a_cap(fraction, unclaimed, allocator, total, free, monkeypatch):
    """Of 80 GiB, torch has reserved 9 and allocated 5."""
    stats = {"reserved_bytes": {"all": {"current": 9 * GIB}}, "allocated_bytes": {"all": {"current": 5 * GIB}}}
    answers = {
        "get_device_properties": SimpleNamespace(total_memory=80 * GIB),
        "get_per_process_memory_fraction": fraction,
        "mem_get_info": (unclaimed * GIB, 80 * GIB),
        "get_allocator_backend": allocator,
        "memory_stats_as_nested_dict": stats,
    }
    for function, answer in answers.items():
        monkeypatch.setattr(torch.cuda, function, lambda *_, answer=answer: answer)
    assert (card.total_memory(GPU), card.free_memory(GPU)) == (total * GIB, free * GIB)


@pytest.mark.gpu
def test_triton_agrees_on_this_card():
    from triton.runtime import driver

    found, theirs = card.describe(GPU), driver.active.utils.get_device_properties(0)
    assert (found.shared_memory, found.multiprocessors) == (theirs["max_shared_mem"], theirs["multiprocessor_count"])


IMITATED = """
    import json, multiprocessing, sys

    def look():
        import torch
        from patchkit.kernels import card
        from patchkit.kernels.decode import overlap

        gpu = torch.device("cuda", 0)
        found = {"card": card.describe(gpu), "cpu": card.describe(torch.device("cpu")), "launch": overlap._options(0)}
        if torch.cuda.is_available():
            found["total"] = card.total_memory(gpu)
            kept = torch.empty(card.free_memory(gpu) - 2**26, dtype=torch.uint8, device=gpu)
            try:
                torch.empty(2**27, dtype=torch.uint8, device=gpu)
            except torch.OutOfMemoryError:
                found["kept"] = len(kept)
        print(json.dumps(found))

    if __name__ == "__main__":
        (child := multiprocessing.get_context("spawn").Process(target=look)).start()
        child.join()
        sys.exit(child.exitcode or int(sys.argv[2]))
"""


def test_an_imitation_reaches_a_spawned_process(tmp_path):
    (script := tmp_path / "script.py").write_text(textwrap.dedent(IMITATED))
    result = run([ROOT / "tools" / "imitate.py", "sm_89", script, "--status", 7], status=7)
    found = json.loads(result.stdout)
    assert found["card"] == ["cuda", [8, 9], 99 * 2**10, 128] and found["cpu"][0] == "none"
    assert found["launch"] == {"OVERLAPS": False} and "An imitation of sm_89" in result.stderr
    if DEVICE.type == "cuda":
        assert found["total"] <= 23 * GIB and found["kept"] == pytest.approx(found["total"], rel=0.1)
