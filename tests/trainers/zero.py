"""Real DeepSpeed in a worker. It steps before any callback, and keeps gradients and weights of its own."""

import contextlib
import importlib.util
import os

from transformers import training_args
from transformers.integrations.deepspeed import unset_hf_deepspeed_config


def allow_deepspeed():
    """Leaves out the shared-memory all-reduce of its CPU build, which needs a compiler and would go round the count."""
    if importlib.util.find_spec("deepspeed") and os.environ.get("DS_ACCELERATOR") == "cpu":
        importlib.import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False
        importlib.import_module("deepspeed").get_accelerator().is_fp16_supported = lambda: True  # slow, on some CPUs
        training_args.is_torch_bf16_gpu_available = lambda: True  # or bf16 needs `use_cpu`, which turns DeepSpeed off


def forget_deepspeed():
    """Or the next model would be partitioned as it loads."""
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)


def before_each_step(engine, callback):
    step = engine.step

    def stepped(*args, **kwargs):
        callback()
        return step(*args, **kwargs)

    engine.step = stepped


def whole_gradients(engine):
    """Without the loss scale."""
    from deepspeed.utils import safe_get_full_grad

    scale = getattr(engine.optimizer, "loss_scale", 1.0)
    found = {name: safe_get_full_grad(p) for name, p in engine.module.named_parameters() if p.requires_grad}
    return {name: gradient.float() / scale for name, gradient in found.items() if gradient is not None}


@contextlib.contextmanager
def editable(parameter):
    """Meanwhile it is whole. Afterwards ZeRO's partitions and float32 copy, if it has them, hold its new values."""
    if not (hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping")):
        yield
        return
    import deepspeed

    with deepspeed.zero.GatheredParameters([parameter], modifier_rank=0):
        yield
        values = parameter.detach().float().clone()
    deepspeed.utils.safe_set_full_fp32_param(parameter, values)
