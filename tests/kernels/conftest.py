import pytest
import torch

from patchkit.kernels.head import chunking


@pytest.fixture(autouse=True)
def interpreter_rounds_to_nearest(monkeypatch):
    """Triton's interpreter (3.6 to 3.9) truncates float32 to bfloat16, where a GPU rounds. Make it round."""
    interpreter = pytest.importorskip("triton.runtime.interpreter")
    convert = interpreter._convert_float

    def rounded_first(values, source, target, mode):
        if source.is_fp32() and target.is_bf16():
            values = torch.tensor(values).bfloat16().float().numpy()
        return convert(values, source, target, mode)

    monkeypatch.setattr(interpreter, "_convert_float", rounded_first)


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    """Run a test on each tile implementation, and fail it if that implementation was never called."""
    tiles = pytest.importorskip(f"patchkit.kernels.head.{request.param}_tiles")
    summarise, calls = tiles.summarise, []
    monkeypatch.setattr(tiles, "summarise", lambda *args: (calls.append(1), summarise(*args)))
    monkeypatch.setattr(chunking, "backend_for", lambda _: request.param)
    yield request.param
    assert calls


@pytest.fixture
def small_tiles(monkeypatch):
    """Cut a 13-token, 300-word problem into several tiles along both axes, the last ones ragged."""
    monkeypatch.setattr(chunking, "TILE_BYTES", dict.fromkeys(chunking.TILE_BYTES, 3000))
    monkeypatch.setattr(chunking, "VOCABULARY_SLICE", 128)
    monkeypatch.setattr(chunking, "_MOST_ELEMENTS", 192 * 24)


@pytest.fixture
def recomputations(monkeypatch):
    """A list that grows whenever backward builds the logits again."""
    recompute, calls = chunking._recompute, []
    monkeypatch.setattr(chunking, "_recompute", lambda *args: (calls.append(1), recompute(*args))[1])
    return calls
