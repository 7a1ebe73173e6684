import pytest

from patchkit.kernels.head import chunks, products


@pytest.fixture(params=["triton", "torch"])
def backend(request, monkeypatch):
    """Run a test on each tile implementation, and fail it if that implementation was never called."""
    tiles = pytest.importorskip(f"patchkit.kernels.head.{request.param}_tiles")
    summarise, calls = tiles.summarise, []
    monkeypatch.setattr(tiles, "summarise", lambda *args: (calls.append(1), summarise(*args)))
    monkeypatch.setattr(products, "backend_for", lambda _: request.param)
    yield request.param
    assert calls


@pytest.fixture
def torch_path(monkeypatch):
    monkeypatch.setattr(products, "backend_for", lambda _: "torch")


@pytest.fixture
def small_tiles(monkeypatch):
    """Cut a 13-token, 300-word problem into several tiles along both axes, the last ones ragged."""
    monkeypatch.setattr(products, "TILE_BYTES", dict.fromkeys(products.TILE_BYTES, 3000))
    monkeypatch.setattr(chunks, "VOCABULARY_SLICE", 128)
    monkeypatch.setattr(products, "_MOST_ELEMENTS", 192 * 24)


@pytest.fixture
def recomputations(monkeypatch):
    """A list that grows whenever backward builds the logits again."""
    recompute, calls = chunks._recompute, []
    monkeypatch.setattr(chunks, "_recompute", lambda *args: (calls.append(1), recompute(*args))[1])
    return calls


@pytest.fixture(params=["triton", "torch"])
def row_backend(request, monkeypatch):
    """As `backend`, for the functions on logits that already exist."""
    rows = pytest.importorskip(f"patchkit.kernels.losses.{request.param}_rows")
    summarise, calls = rows.summarise, []
    monkeypatch.setattr(rows, "summarise", lambda *args: (calls.append(1), summarise(*args))[1])
    monkeypatch.setattr(products, "backend_for", lambda _: request.param)
    yield request.param
    assert calls
