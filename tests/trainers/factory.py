"""From a scenario to a trainer."""

import copy
import importlib

import peft
import torch
import transformers
import trl

from tests.trainers import image_data, tiny, twists, vision
from tests.trainers.image_scenarios import WithImages
from tests.trainers.scenarios import DISTILLERS, SAMPLERS

ON_GPU = torch.cuda.is_available()
WITH_TEACHER = (*DISTILLERS, "GOLD", "IWOPD")


def on_grid(values):
    return (values * 128).round() / 128


def classes(trainer):
    """The trainer and its config, wherever this TRL keeps them."""
    package = {"OnlineDPO": "online_dpo", "IWOPD": "iw_opd"}.get(trainer, trainer.lower())
    home = trl if f"{trainer}Trainer" in trl.__all__ else importlib.import_module(f"trl.experimental.{package}")
    return getattr(home, f"{trainer}Trainer"), getattr(home, f"{trainer}Config")


def save_model(scenario, folder):
    if isinstance(scenario, WithImages):
        models = {"model": vision.model(scenario.model)}
    else:
        models = {"model": tiny.model(scenario.model, reward=scenario.trainer == "Reward")}
    if scenario.trainer in WITH_TEACHER:
        models["teacher"] = tiny.model("tied", hidden_size=48, num_hidden_layers=1)
    for name, model in models.items():
        for parameter in model.parameters() if scenario.precision else ():
            parameter.data = on_grid(parameter.data)
        model.save_pretrained(folder / name)
    if scenario.trainer == "IWOPD":  # which compares the vocabularies
        tiny.tokenizer().save_pretrained(folder / "teacher")


def build(scenario, folder):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if scenario.precision == "bf16" and scenario.config.get("bf16", True) else torch.float32
    kind = tiny.auto_class(reward=scenario.trainer == "Reward")
    kind = transformers.AutoModelForImageTextToText if isinstance(scenario, WithImages) else kind
    model = kind.from_pretrained(folder / "model", dtype=dtype, attn_implementation=scenario.attention)
    trainer_class, config_class = classes(scenario.trainer)

    config = {
        "output_dir": str(folder / "out"),
        "max_steps": 3,
        "per_device_train_batch_size": 4,
        "per_device_eval_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "learning_rate": 0.0,
        "max_grad_norm": 1e9,
        "logging_steps": 1,
        "bf16": scenario.precision == "bf16",
        "fp16": scenario.precision == "fp16",
        "use_cpu": not ON_GPU,
        "report_to": "none",
        "disable_tqdm": True,
    }
    setup = {"class": trainer_class, "model": model, "processing_class": tiny.tokenizer()}
    setup["train_dataset"] = tiny.dataset(scenario.trainer, 22)  # not a multiple of the step, so one window is short
    setup["eval_dataset"] = None if scenario.trainer == "OnlineDPO" else tiny.dataset(scenario.trainer, 4)
    if scenario.trainer in SAMPLERS:
        config["max_new_tokens" if scenario.trainer in ("GKD", "OnlineDPO") else "max_completion_length"] = 8
        if scenario.precision:
            twists.replayed(setup)
    if scenario.trainer in WITH_TEACHER:
        setup["teacher_model"] = kind.from_pretrained(folder / "teacher", dtype=dtype)
    if scenario.trainer in ("OnlineDPO", "SDPO"):
        setup["reward_funcs"] = tiny.reward
    if scenario.trainer in ("GRPO", "RLOO"):
        often_ends = {"sequence_bias": [[[tiny.EOS], 1.5]]}
        config |= {"num_generations": 4, "generation_kwargs": often_ends}
        setup["reward_funcs"] = tiny.reward
        if scenario.precision:
            # With few rows, or with a clip that rounding can tip a row over, one row's luck is all the error.
            config |= {"per_device_train_batch_size": 16, "epsilon": 1.0, "epsilon_high": 1e3}
    if scenario.lora is not None:
        lora = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
        lora |= {"task_type": "SEQ_CLS"} if scenario.trainer == "Reward" else {}
        setup["peft_config"] = peft.LoraConfig(**lora | scenario.lora)
    if isinstance(scenario, WithImages):
        image_data.set_up(scenario, setup, config)
    if scenario.twist:
        getattr(twists, scenario.twist)(setup)
    if scenario.trainer in set(SAMPLERS) - {"GRPO", "RLOO"} and "generate" not in vars(model):
        model.generation_config.eos_token_id = [tiny.EOS, *range(56, 64)]  # so that rows end at different times
    trainer = setup.pop("class")(args=config_class(**config | copy.deepcopy(scenario.config)), **setup)
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler._init_scale = 256.0  # low enough that no step overflows
    return trainer
