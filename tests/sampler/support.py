"""Compare `patchkit.generate` with the same model's `generate`. tests/trainers compares with another process."""

import contextlib
import random
from unittest import mock

import torch

import patchkit
from patchkit.engine.model.rows import random_state
from patchkit.kernels import backend
from tests.trainers import tiny
from tests.trainers.test_planner import DEVICE

MODULES, PROCESSORS, KERNEL = "the model's modules", "transformers' processors", "Triton's choice of tokens"
FUSED = "fused layer, as a CUDA graph" if torch.cuda.is_available() else "fused layer"
SAMPLING = {"do_sample": True, "top_k": 0, "max_new_tokens": 12, "eos_token_id": [tiny.EOS, 5, 6, 7, 8, 9, 10]}


@contextlib.contextmanager
def torch_paths():
    backend.backend_for.cache_clear()
    with mock.patch.object(backend, "_has_triton", lambda: False):
        try:
            yield
        finally:
            backend.backend_for.cache_clear()


def prompts(sizes=(3, 1, 2), seed=0, vocabulary=tiny.VOCABULARY):
    """Left-padded groups of those sizes. All begin alike, and one is the start of another."""
    rng = random.Random(seed)
    texts = [[11, 12, *(rng.randrange(3, vocabulary) for _ in range(rng.randint(2, 7)))] for _ in sizes]
    texts[-1] = texts[0][:-1] if len(texts) > 1 else texts[-1]
    rows = [text for text, size in zip(texts, sizes, strict=True) for _ in range(size)]
    rng.shuffle(rows)
    width = max(map(len, rows))
    ids = torch.tensor([[tiny.PAD] * (width - len(row)) + row for row in rows], device=DEVICE)
    return {"input_ids": ids, "attention_mask": (ids != tiny.PAD).long()}


def seeded(generate, seed=0, **arguments):
    """The result, and the generator's state after it."""
    torch.manual_seed(seed)
    return generate(**arguments), random_state(torch.device(DEVICE))


def as_stock(model, seed=0, **arguments):
    with torch_paths():
        return seeded(model.generate, seed, **arguments)


def as_ours(model, seed=0, **arguments):
    return seeded(lambda **given: patchkit.generate(model, **given), seed, **arguments)


def assert_same_samples(model, inputs=None, seed=0, **options):
    arguments = (inputs or prompts()) | SAMPLING | options
    (ours, our_state), (theirs, their_state) = as_ours(model, seed, **arguments), as_stock(model, seed, **arguments)
    assert ours.dtype == theirs.dtype
    assert ours.tolist() == theirs.tolist()
    assert torch.equal(our_state, their_state)
    return ours


def ran(journal, feature="sampling"):
    """How it ran, or the codes of why it did not."""
    paths = [path for path in journal.paths() if (path.feature, path.stage) == (feature, "sampling")]
    return {path.backend or path.code for path in paths}
