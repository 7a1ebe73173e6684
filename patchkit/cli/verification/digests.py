"""Small summaries of batches, weights and gradients, by which runs are compared without keeping them."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

BUCKETS = 16381  # a prime, so that a matrix's columns do not fall into the same ones
_CHUNK = BUCKETS * 512


def digest(value: object) -> str:
    """Of the text and the integers in nested data. Floats are left out: they may be log-probs, which are rounded."""
    state = hashlib.sha256()
    for part in _parts(value):
        state.update(part)
    return state.hexdigest()


def _parts(value: object) -> Iterator[bytes]:
    if isinstance(value, Tensor) and (value.is_floating_point() or value.is_complex()):
        yield repr(tuple(value.shape)).encode()
    elif isinstance(value, Tensor | np.ndarray):
        array = value.cpu().numpy() if isinstance(value, Tensor) else value
        yield repr(array.shape).encode() + (array.astype(np.int64).tobytes() if array.dtype.kind in "biu" else b"")
    elif isinstance(value, Mapping):
        yield from _parts(sorted(value.items(), key=lambda item: str(item[0])))
    elif isinstance(value, list | tuple):
        yield b"[%d" % len(value)
        for item in value:
            yield from _parts(item)
    elif isinstance(value, str | bytes | int | np.integer):
        yield f"{value!r},".encode()


def sampled_rows(batch: Mapping[str, Any]) -> list[str]:
    """A digest for each row of a GRPO or RLOO micro-batch, whatever its padding."""
    halves = [zip(batch[f"{x}_ids"].cpu(), batch[f"{x}_mask"].cpu(), strict=True) for x in ("prompt", "completion")]
    return [digest([ids[mask != 0] for ids, mask in row]) for row in zip(*halves, strict=True)]


def checksum(weights: Iterable[Tensor]) -> str:
    """Exact, and the same for a bfloat16 or float16 weight as for its float32 copy."""
    plain = (w.detach() for w in weights if type(w) is torch.nn.Parameter and w.is_floating_point() and not w.is_meta)
    return digest([sum(int(part.float().view(torch.int32).sum()) for part in w.flatten().split(_CHUNK)) for w in plain])


def sketch(gradient: Tensor, seed: int) -> NDArray[np.float32]:
    """A count sketch: the entries, with random signs, summed into BUCKETS numbers. A small gradient is kept whole.

    It is linear and keeps norms to about 1%, so two sketches are as far apart as their gradients, however close.
    """
    flat = gradient.detach().to_dense().flatten()
    if len(flat) <= BUCKETS:
        return flat.to("cpu", torch.float32, copy=True).numpy()
    generator = torch.Generator(flat.device).manual_seed(seed)
    total = flat.new_zeros(BUCKETS, dtype=torch.float32)
    for part in flat.split(_CHUNK):
        signed = total.new_empty(len(part)).bernoulli_(0.5, generator=generator).mul_(2).sub_(1).mul_(part)
        total += torch.nn.functional.pad(signed, (0, -len(part) % BUCKETS)).view(-1, BUCKETS).sum(0)
    return total.cpu().numpy()
