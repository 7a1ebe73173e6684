"""Switch patchkit on at each point of a script's imports, without Triton, train, and save what happened.

    python -m tests.trainers.orders OUTPUT_FOLDER

Each order is a fork, taken at its own point, so that the orders share the cost of importing.
"""

import functools
import gc
import inspect
import multiprocessing
import os
import pickle
import sys
import warnings
from pathlib import Path


def switch_on():
    import patchkit

    patchkit.patch_all()


def global_settings():
    import torch

    backends = torch.backends
    getters = [getattr(backends.cuda, f"{kind}_sdp_enabled") for kind in ("flash", "mem_efficient", "math", "cudnn")]
    getters += torch.get_default_dtype, torch.get_float32_matmul_precision, torch.get_num_threads, torch.is_grad_enabled
    getters += torch.are_deterministic_algorithms_enabled, torch.cuda.is_initialized
    flags = {getter.__name__: getter() for getter in getters}
    flags |= {f"cudnn.{name}": getattr(backends.cudnn, name) for name in ("allow_tf32", "benchmark", "deterministic")}
    for name in "allow_tf32", "allow_fp16_reduced_precision_reduction", "allow_bf16_reduced_precision_reduction":
        flags[name] = getattr(backends.cuda.matmul, name)
    flags |= {"dynamo": torch._dynamo.config.get_config_copy(), "recursion": sys.getrecursionlimit()}
    return flags | {name: value for name, value in os.environ.items() if name != "PATCHKIT_DISABLE"}


def signatures(*classes):
    members = ((kind, *member) for kind in classes for member in inspect.getmembers(kind, inspect.isfunction))
    return {f"{kind.__name__}.{name}": str(inspect.signature(function)) for kind, name, function in members}


def trainers():
    """With the settings after the imports, and after the trainers are built."""
    from trl import DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer

    from tests.trainers import tiny

    def plain(**fields):
        return {"output_dir": "out", "max_steps": 1, "bf16": False, "use_cpu": True, "save_strategy": "no"} | fields

    settings = {"imported": global_settings()}
    settings["signatures"] = signatures(DPOConfig, DPOTrainer, GRPOConfig, GRPOTrainer, SFTConfig, SFTTrainer)
    tiny.model("llama").save_pretrained("model")
    dapo = GRPOConfig(**plain(loss_type="dapo", beta=0.1, num_generations=4, max_completion_length=4))
    built = {}
    for name, kind in {
        "SFT": functools.partial(SFTTrainer, args=SFTConfig(**plain())),
        "DPO": functools.partial(DPOTrainer, args=DPOConfig(**plain())),
        "GRPO": functools.partial(GRPOTrainer, args=dapo, reward_funcs=tiny.reward),
    }.items():
        built[name] = kind("model", train_dataset=tiny.dataset(name, 8), processing_class=tiny.tokenizer())
        settings[name] = built[name].args.to_dict() | built[name].model.config.to_dict()
    return built, settings | {"built": global_settings()}


def train(name, existing=None):
    import torch
    import transformers

    class Recorder(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **_):
            gradients.append(torch.cat([parameter.grad.flatten() for parameter in model.parameters()]))

    (built, settings), gradients = existing or trainers(), []
    for trainer in built.values():
        trainer.add_callback(Recorder())
        trainer.train()
    result = {"gradients": gradients, "settings": settings | {"trained": global_settings()}}
    if "patchkit" in sys.modules:
        result["report"] = sys.modules["patchkit"].report().as_dict()
    if name == "stock":
        result["batches"] = batches(built["SFT"], workers=0)
    elif name == "first":
        result["batches"] = batches(built["SFT"], workers=2)
    Path(f"{name}.pickle").write_bytes(pickle.dumps(result))


def batches(trainer, workers):
    """The workers are spawned in another folder, and do not call `patch_all`."""
    assert not multiprocessing.active_children()
    multiprocessing.set_start_method("spawn", force=True)
    trainer.args.dataloader_num_workers, trainer.args.per_device_eval_batch_size = workers, 2
    home = os.getcwd()
    os.chdir("out")
    seen = [
        ({key: value.tolist() for key, value in batch.items()}, len(multiprocessing.active_children()))
        for batch in trainer.get_eval_dataloader(trainer.train_dataset)
    ]
    os.chdir(home)
    return seen


def branch(name, existing=None):
    def work():
        os.environ["PATCHKIT_DISABLE"] = "1" if name == "disabled" else ""
        if name != "stock":
            switch_on()
        train(name, existing)

    gc.freeze()  # Trainer collects at each start
    (child := multiprocessing.get_context("fork").Process(target=work)).start()
    child.join()
    assert child.exitcode == 0, name


def main():
    os.chdir(sys.argv[1])
    warnings.filterwarnings("error", "patchkit")
    warnings.filterwarnings("ignore", ".*no-triton")
    sys.modules["triton"] = None
    import datasets  # noqa: F401
    import torch._dynamo  # noqa: F401

    assert "transformers" not in sys.modules
    branch("first")
    from transformers import LlamaForCausalLM, Trainer  # noqa: F401

    branch("between")
    from trl import DPOTrainer, GRPOTrainer, SFTTrainer  # noqa: F401

    for name in "stock", "disabled", "after":
        branch(name)
    branch("trainers exist", trainers())


if __name__ == "__main__":
    main()
