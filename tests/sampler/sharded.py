"""One rank's side of test_ranks.py: sample by `generate` and by the sampler, each from a fresh copy of a sharded model.

    python -m tests.sampler.sharded patched OUTPUT_FOLDER CASE...

A case is some words joined by hyphens. Those that end in `1` apply to the second rank alone.
"""

import contextlib
import datetime
import functools
import os
import sys
from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed import fsdp
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import DeviceMesh

import patchkit
from patchkit.engine.model.rows import random_state
from patchkit.patcher.report import JOURNAL, Journal
from tests import interpreter
from tests.trainers import tiny, vision, zero
from tests.trainers.image_batches import OTHER, WIDE, batch
from tests.trainers.ranks import gathered
from tests.trainers.test_fused_layer import build
from tests.trainers.test_planner import DEVICE
from tools.steps.traffic import counting

from . import graphs
from .support import SAMPLING, prompts, ran, torch_paths
from .test_memory import short_of_memory

RANK = int(os.environ["RANK"])


class Stop(Exception):
    pass


def under_fsdp(model, words):
    """In the units that accelerate makes, and with `generate` as Trainer leaves it."""
    options = {"mesh": DeviceMesh.from_group(distributed.group.WORLD, DEVICE)}
    options["reshard_after_forward"] = "kept" not in words
    if "bf16" in words:
        options["mp_policy"] = fsdp.MixedPrecisionPolicy(torch.bfloat16, torch.bfloat16, torch.bfloat16)
    if "offloaded" in words:
        options["offload_policy"] = fsdp.CPUOffloadPolicy(pin_memory=DEVICE == "cuda")
    for name, module in list(model.named_modules())[::-1]:
        if type(module).__name__.endswith(("DecoderLayer", "VisionBlock", *["MLP"] * ("finer" in words))):
            model.set_submodule(name, module := checkpoint_wrapper(module) if "wrapped" in words else module)
            fsdp.fully_shard(module, **options)
    embedding, head, tail = model.get_input_embeddings(), model.get_output_embeddings(), [model.get_decoder().norm]
    if embedding.weight is head.weight:
        tail.append(embedding)
    else:
        fsdp.fully_shard(embedding, **options)
    if "mixed" in words:  # one unit has a policy of its own
        fsdp.fully_shard(tail.pop(0), **options, mp_policy=fsdp.MixedPrecisionPolicy(torch.float32))
    fsdp.fully_shard([*tail, head], **options | {"reshard_after_forward": False})
    fsdp.fully_shard(model, **options | {"reshard_after_forward": None})
    if "bare" not in words:
        fsdp.register_fsdp_forward_method(model, "generate")
    return model, contextlib.nullcontext


def under_zero(model, words):
    import deepspeed
    from trl.models.utils import add_hooks, remove_hooks

    settings = {
        "stage": 3 if "zero3" in words else 2,
        "stage3_param_persistence_threshold": 0,
        "reduce_bucket_size": 10**4,
    }
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": settings}
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad])
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
    engine.tput_timer.global_step_count = 5  # from its third step on, it waits for the device in each forward

    @contextlib.contextmanager
    def as_trl_gathers():
        with deepspeed.zero.GatheredParameters(list(engine.parameters())):
            remove_hooks(engine)
            yield
            add_hooks(engine)

    return engine, contextlib.nullcontext if words & {"apart", "zero2"} else as_trl_gathers


def fsdp_state(model):
    """All that a later forward, backward or checkpoint goes by."""
    states = [each._get_fsdp_state() for each in model.modules() if isinstance(each, fsdp.FSDPModule)]
    hooks = [[*each._forward_pre_hooks.values(), *each._forward_hooks.values()] for each in model.modules()]
    return (
        [(state._training_state.name, state._state_ctx.iter_forward_root is None) for state in states],
        [[getattr(hook, "__qualname__", None) for hook in each] for each in hooks],
        [type(each).__name__ for each in model.parameters()],
        [name for each in model.modules() for name in ("forward", "_call_impl") if name in vars(each)],
    )


def gradients(model):
    ids = prompts()["input_ids"]
    loss = model(input_ids=ids, labels=ids, use_cache=False).loss
    if hasattr(model, "backward"):
        model.backward(loss)
        return zero.whole_gradients(model)
    loss.backward()
    return {name: gathered(p.grad) for name, p in model.named_parameters() if p.grad is not None}


def arguments_for(model, words, patch):
    """The ranks' prompts differ in number and length, and the first rank's rows end long before the second's."""
    arguments = prompts(((2, 1), (3, 1, 2))[RANK], seed=RANK) | SAMPLING
    arguments |= {"min_new_tokens": 4, "max_new_tokens": 8} if RANK else {"max_new_tokens": 3}
    if "fused" in words and DEVICE == "cpu":
        arguments = prompts((2,), seed=RANK) | SAMPLING | dict.fromkeys(("min_new_tokens", "max_new_tokens"), 3 + RANK)
    elif "fused" in words:
        arguments |= {"min_new_tokens": 20, "max_new_tokens": 40 + 40 * RANK}
    if "images" in words:
        arguments |= batch("qwen3-vl", [[5, WIDE, 6], [5, WIDE, 6], [5, OTHER, 6, 7]][: 2 + RANK])[0]
        arguments["suppress_tokens"] = vision.PLACEHOLDERS
    changes = {
        "zero3": {"synced_gpus": True},  # as under Trainer
        "synced": {"synced_gpus": True},
        "unsynced": {"synced_gpus": False, "min_new_tokens": 3, "max_new_tokens": 3},
        "single": {"max_new_tokens": 1, "min_new_tokens": 0},
        "beams": {"num_beams": 2},
        "states": {"output_hidden_states": True},
        "processor": {"logits_processor": [lambda _, scores: scores * 2]},
    }
    for word in words & changes.keys():
        arguments |= changes[word]
    if "hook" in words:
        model.get_decoder().layers[0].register_forward_hook(lambda *_: None)
    if "replaced" in words:
        model.generate = lambda stock=model.generate, **given: stock(**given)
    if "absent" in words:
        model.generate = lambda input_ids, **_: input_ids
    if "crowded" in words:
        patch.setattr("patchkit.kernels.card.free_memory", lambda _: 1000)
    if "waves" in words:
        short_of_memory(patch, lambda rows, step: rows * step < 8)
    if "starved" in words:
        short_of_memory(patch, lambda _, step: step < 1)
    if "error" in words:

        def stop(*_):
            raise Stop

        arguments["logits_processor"] = [stop]
    if "torn" in words:
        patch.setattr("patchkit.engine.tokens.NextTokens.attend", functools.partial(fail, torch.OutOfMemoryError))
    return arguments


def fail(error, *_, **__):
    raise error


def sampled(case, is_stock, patch):
    words = {word.removesuffix("1") for word in case.split("-") if RANK or not word.endswith("1")}
    torch.manual_seed(0)
    if "images" in words:
        model = vision.model("qwen3-vl").to(DEVICE)
    else:
        name = next(iter(words & tiny.MODELS.keys()), "llama")
        model = build(name, checkpointing=False, lora={} if "lora" in words else None)
    wrap = under_zero if words & {"zero2", "zero3"} else under_fsdp if "fsdp" in words else None
    outer, gathering = wrap(model, words) if wrap else (model, contextlib.nullcontext)
    arguments, result = arguments_for(model, words, patch), {"tokens": None}
    for name, fresh in vars(Journal()).items():
        patch.setattr(JOURNAL, name, fresh)
    generate = model.generate if is_stock else functools.partial(patchkit.generate, model)
    if "fused" in words and DEVICE == "cpu":
        graphs.emulate(patch)
    torch.manual_seed(RANK)
    for _ in range(2 if "twice" in words else 1):
        paths = contextlib.nullcontext() if "fused" in words and not is_stock else torch_paths()
        with gathering(), paths, counting() as calls, contextlib.suppress(Stop, torch.OutOfMemoryError):
            if RANK or "lone" not in words:
                result["tokens"] = generate(**arguments).tolist()
        result |= {"random_state": random_state(torch.device(DEVICE)), "calls": calls, "ran": ran(JOURNAL)}
        result |= {"sampled": JOURNAL.tokens["sampled"], "state": fsdp_state(model) if "fsdp" in words else None}
        result.setdefault("was_timed", wrap is under_zero and outer.tput_timer.started)
        if "torn" not in words:
            with torch_paths():
                result["gradients"] = gradients(outer)
        with torch.no_grad():  # so that a second round must not find the first one's weights
            for parameter in model.parameters() if "twice" in words else ():
                with zero.editable(parameter):
                    parameter.mul_(1.5)
    return result


def main():
    patchkit.patch_all()
    if os.environ.get("TRITON_INTERPRET") == "1":
        interpreter.tune()
    zero.allow_deepspeed()
    backend = os.environ.get("RANKS_BACKEND", "nccl" if DEVICE == "cuda" else "gloo")
    distributed.init_process_group(backend, timeout=datetime.timedelta(seconds=200))
    for case in sys.argv[3:]:
        results = {}
        for mode in "stock", "ours":
            with pytest.MonkeyPatch.context() as patch:
                results[mode] = sampled(case, mode == "stock", patch)
        torch.save(results, Path(sys.argv[2]) / f"{case}.{RANK}.pt")
    distributed.destroy_process_group()


if __name__ == "__main__":
    main()
