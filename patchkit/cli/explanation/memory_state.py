"""What one rank holds however long the rows are: weights, gradients and the optimizer's state. All in bytes."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from patchkit.cli.explanation.job import Job
from patchkit.cli.explanation.memory_model import Shape, Stored

# By a word in the name, how many tensors an optimizer keeps for each parameter. Adam's two are the rule.
_MOMENTS = {
    "schedule_free_sgd": 1,
    "sgd": 0,
    "lomo": 0,
    "adagrad": 1,
    "rmsprop": 1,
    "lion": 1,
    "ademamix": 3,
    "grok": 3,
}
_FOREACH = "adamw_torch", "rmsprop", "adagrad"  # these take the root of all the second moments at once
_SMALL, _PAGED = 4096, 100_000  # elements, below which bitsandbytes does not quantise a state, or page it
_DEEPSPEED = {"reduce_bucket_size": 5e8, "sub_group_size": 1e9, "stage3_max_live_parameters": 1e9}  # its defaults


@dataclass
class State:
    weights: float
    gradients: float  # when a backward pass has ended
    optimizer: float
    step: float = 0  # besides, while the optimizer steps
    buckets: float = 0  # besides, in a backward pass
    gathered: float = 0  # weights, besides, in any pass
    kept: float = 0  # of the gradients, that are never freed
    whole: float = 0  # weights, besides, while it samples
    share: float = 1  # that this rank has of any other model
    notes: list[str] = field(default_factory=list)


def optimizer_bytes(name: str, tensors: Sequence[Stored]) -> float:
    """In torch's allocator, which paged state is not."""
    if "adafactor" in name:  # in float32, and for a matrix only by row and by column
        shapes = [each.shape for each in tensors]
        return 4 * sum(x[:-1].numel() + x[:-2].numel() * x[-1] if len(x) > 1 else x.numel() for x in shapes)
    moments = next((count for word, count in _MOMENTS.items() if word in name), 2)

    def itemsize(each: Stored) -> float:
        count, is_torchs = each.shape.numel(), "torch" in name
        if "paged" in name and count >= _PAGED:
            return 0
        if "4bit" in name or "8bit" in name:  # Trainer keeps bitsandbytes from quantising an embedding's
            is_whole = count < _SMALL or (each.is_embedding and not is_torchs)
            return 4 if is_whole else (0.5 if "4bit" in name else 1) + 4 / 256
        return 4 if "32bit" in name or "bnb" in name or name == "ademamix" else each.itemsize

    return moments * sum(each.shape.numel() * itemsize(each) for each in tensors)


def _bytes(tensors: Sequence[Stored]) -> float:
    return sum(each.nbytes for each in tensors)


def _cast(tensors: Sequence[Stored], itemsize: int | None) -> list[Stored]:
    return [each._replace(itemsize=itemsize) if itemsize and not each.is_quantised else each for each in tensors]


def _plain(name: str, weights: float, trained: Sequence[Stored], share: float = 1) -> State:
    state = State(weights, _bytes(trained) * share, optimizer_bytes(name, trained) * share)
    if name in _FOREACH:
        state.step = state.gradients
    elif "adafactor" in name:  # a gradient, its square and the update, in float32
        state.step = 3 * 4 * max((each.shape.numel() for each in trained), default=0) * share
    if "paged" in name:
        size = optimizer_bytes(name.replace("paged_", ""), trained) * share - state.optimizer
        state.notes.append(
            f"{size / 2**30:.1f} GiB of paged optimizer state is left out: it moves to the host if it must."
        )
    if "galore" in name or "apollo" in name:
        state.notes.append(f"{name} is counted at full rank, which is too much.")
    return state


def state_of(job: Job, shape: Shape) -> State:
    name = getattr(job.args.optim, "value", job.args.optim)
    half = 2 if job.args.bf16 or job.args.fp16 else None
    if job.wrapper.startswith("zero"):
        return _under_deepspeed(job, shape, name, half)
    if job.wrapper.startswith("fsdp"):
        return _under_fsdp(job, shape, name, half)
    state = _plain(name, shape.nbytes, shape.trained)
    if job.wrapper == "ddp":  # its buckets are a second copy
        state.kept, state.gradients = state.gradients, 2 * state.gradients
    return state


def _units(tensors: Sequence[Stored]) -> tuple[float, float]:
    """All that is outside the layers, and the largest layer."""
    sizes = Counter[int | None]()
    for each in tensors:
        sizes[each.layer] += round(each.nbytes)
    return sizes.pop(None, 0), max(sizes.values(), default=0)


def _under_fsdp(job: Job, shape: Shape, name: str, half: int | None) -> State:
    """Under mixed precision, accelerate keeps the trained shards in float32, unless the model is quantised."""
    share, trained = 1 / job.processes, _cast(shape.trained, 4 if half and not shape.is_quantised else None)
    state = _plain(name, (shape.nbytes - _bytes(shape.trained) + _bytes(trained)) * share, trained, share)
    root, layer = _units(_cast(shape.tensors, half))
    # A unit arrives in a buffer of its own, and the next layer arrives while one runs.
    state.gathered, state.whole, state.share = root + max(root, 3 * layer), _bytes(_cast(shape.tensors, half)), share
    state.buckets = 2 * max(_units(_cast(shape.trained, half)))
    if job.args.gradient_accumulation_steps > 1:  # they stay whole until the last micro-batch
        state.gradients = max(state.gradients, _bytes(_cast(shape.trained, half)))
    return state


def _under_deepspeed(job: Job, shape: Shape, name: str, half: int | None) -> State:
    """It casts the model to half precision, and its optimizer has float32 shards of its own."""
    stage, itemsize = int(job.wrapper[-1]), half or shape.dtype.itemsize
    settings = _DEEPSPEED | (job.args.deepspeed or {}).get("zero_optimization", {})
    tensors, trained, masters = _cast(shape.tensors, half), _cast(shape.trained, half), _cast(shape.trained, 4)
    share = 1 / job.processes if stage else 1
    whole, shard = _bytes(trained), _bytes(trained) * share
    optimizer = (_bytes(masters) + optimizer_bytes(name, masters)) * share
    state = State(_bytes(tensors), shard if stage > 1 else whole, optimizer)
    sizes = {key: shape.hidden**2 if settings[key] == "auto" else float(settings[key]) for key in _DEEPSPEED}
    # To step, it flattens the gradients' shard and casts that to float32: in stage 3, a sub-group at a time.
    elements = min(shard / itemsize, sizes["sub_group_size"]) if stage == 3 else shard / itemsize
    state.step, state.buckets = elements * (itemsize + 4), sizes["reduce_bucket_size"] * itemsize
    if stage == 3:
        root, layer = _units(tensors)
        live = min(sizes["stage3_max_live_parameters"] * itemsize, state.weights)
        absent = 1 - share  # one rank alone uses its shards as they are
        state.gathered, state.share = absent * min(live + max(root, layer), state.weights), share
        state.whole = absent * state.weights if getattr(job.args, "ds3_gather_for_generation", True) else state.gathered
        state.weights, state.gradients, state.buckets = state.weights * share, shard + state.buckets, 0
        state.kept = state.gradients
    if _is_offloaded(settings, "offload_optimizer"):
        state.optimizer = state.step = 0
        state.gradients -= shard if stage > 1 else 0
        state.kept = min(state.kept, state.gradients)
    if stage == 3 and _is_offloaded(settings, "offload_param"):
        state.whole, state.gathered = state.whole + state.weights, max(state.gathered, live)
        state.weights = state.share = 0
    return state


def _is_offloaded(settings: dict[str, Any], key: str) -> bool:
    return (settings.get(key) or {}).get("device") in ("cpu", "nvme")
