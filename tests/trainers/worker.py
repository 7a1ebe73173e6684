"""Train scenarios in this process, stock or patched, and save what happened.

    python -m tests.trainers.worker stock|patched OUTPUT_FOLDER SCENARIO...

The optimizer's steps are zero, and seeded noise moves the weights instead. So two processes take every gradient at the
very same weights, and the policy still drifts from the old policy and the reference.
"""

import functools
import gc
import os
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

if PATCHED := sys.argv[1] == "patched":
    import patchkit

    patchkit.patch_all()

import peft
import torch
import transformers
import trl
from accelerate.state import AcceleratorState

from tests.trainers import tiny
from tests.trainers.scenarios import SCENARIOS

ON_GPU = torch.cuda.is_available() and "WORLD_SIZE" not in os.environ


class Recorder(transformers.TrainerCallback):
    def __init__(self, exact_in_bfloat16):
        self.gradients, self.exact = [], exact_in_bfloat16
        self.generator = torch.Generator().manual_seed(1)

    @torch.no_grad()
    def nudge(self, model):
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                noise = torch.randn(parameter.shape, generator=self.generator) * (0.1 if "lora_" in name else 0.02)
                if self.exact:  # on a grid that bfloat16 and float16 both hold
                    parameter.copy_(on_grid(on_grid(parameter.float().cpu()) + on_grid(noise)))
                else:
                    parameter += noise.to(parameter.device)

    def on_train_begin(self, args, state, control, model, **_):
        self.nudge(model)

    def on_pre_optimizer_step(self, args, state, control, model, **_):
        gradients = {name: p.grad for name, p in model.named_parameters() if p.grad is not None}
        self.gradients.append({name: gradient.float().cpu().clone() for name, gradient in gradients.items()})

    def on_step_end(self, args, state, control, model, **_):
        self.nudge(model)


def on_grid(values):
    return (values * 128).round() / 128


def hook_on_head(setup):
    setup["model"].lm_head.register_forward_hook(lambda _module, _args, logits: logits * 1.5)


def unknown_transform(setup):
    class Squashed(type(setup["model"])):
        def forward(self, *args, **kwargs):
            outputs = super().forward(*args, **kwargs)
            outputs.logits = outputs.logits.asinh()
            return outputs

    setup["model"].__class__ = Squashed


def loss_reads_padding(setup):
    class Subclass(setup["class"]):
        def _compute_loss(self, model, inputs):
            ids, mask = (torch.cat([inputs[f"prompt_{k}"], inputs[f"completion_{k}"]], 1) for k in ("ids", "mask"))
            logprobs, *_ = self._get_per_token_logps_and_entropies(model, ids, mask, inputs["completion_ids"].size(1))
            return super()._compute_loss(model, inputs) - logprobs.mean()

    setup["class"] = Subclass


def six_prompts(setup):
    setup["train_dataset"] = tiny.dataset("GRPO", 6)


def second_step_is_tied(setup):
    def reward(completion_ids, trainer_state, **_):
        return [0.5] * len(completion_ids) if trainer_state.global_step == 1 else tiny.reward(completion_ids)

    setup["reward_funcs"] = reward


def second_rank_is_tied(setup):
    def reward(completion_ids, **_):
        return [0.5] * len(completion_ids) if os.environ.get("RANK") == "1" else tiny.reward(completion_ids)

    setup["reward_funcs"] = reward


def rollout(setup):
    """Completions from elsewhere: some of one token, some alike, and some with a tool's output in them."""

    def complete(prompts, trainer):
        ids = trainer.processing_class(prompts)["input_ids"]
        completions = [[[9, 8, 7, 6], [9, 8, 5], [], [9, 8, 5]][row % 4] + [tiny.EOS] for row in range(len(ids))]
        mask = [[int(token != 8) for token in completion] for completion in completions]
        return {"prompt_ids": ids, "completion_ids": completions, "logprobs": None, "env_mask": mask}

    setup["rollout_func"] = complete


def sampling_mask(setup):
    """As vLLM's top-k sampling would supply."""

    class Subclass(setup["class"]):
        def _get_per_token_logps_and_entropies(self, model, ids, mask, length, *args, **kwargs):
            candidates = (ids[:, -length:, None] + torch.arange(3, device=ids.device)) % tiny.VOCABULARY
            kwargs["sampling_mask"] = candidates
            return super()._get_per_token_logps_and_entropies(model, ids, mask, length, *args, **kwargs)

    setup["class"] = Subclass


def compute_metrics(setup):
    def metrics(prediction):
        assert prediction.predictions.shape[-1] == tiny.VOCABULARY
        return {"largest_logit": float(prediction.predictions.max())}

    setup["compute_metrics"] = metrics


def prompt_tuning(setup):
    setup["peft_config"] = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3)


def plain_trainer(setup):
    """transformers' own, on the same data."""

    def build(model, processing_class, peft_config=None, **rest):
        def tokenise(row):
            prompt, completion = (processing_class(row[name])["input_ids"] for name in ("prompt", "completion"))
            ids = prompt + completion
            return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + completion}

        rest |= {name: rest[name].map(tokenise) for name in ("train_dataset", "eval_dataset")}
        model = model if peft_config is None else peft.get_peft_model(model, peft_config)
        return transformers.Trainer(model, data_collator=transformers.DataCollatorForSeq2Seq(processing_class), **rest)

    setup["class"] = build


def plain_trainer_with_router_loss(setup):
    plain_trainer(setup)
    setup["model"].config.output_router_logits, setup["model"].router_aux_loss_coef = True, 0.5


def stream(setup):
    """On several ranks, its loader has `__len__` but no length."""
    setup["train_dataset"] = tiny.dataset("GRPO", 60).to_iterable_dataset()


def save_model(scenario, folder):
    model = tiny.model(scenario.model)
    if scenario.precision:
        for parameter in model.parameters():
            parameter.data = on_grid(parameter.data)
    model.save_pretrained(folder / "model")


def build(scenario, folder):
    torch.manual_seed(0)
    dtype = torch.bfloat16 if scenario.precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(
        folder / "model", dtype=dtype, attn_implementation=scenario.attention
    )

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
    setup = {"class": getattr(trl, f"{scenario.trainer}Trainer"), "model": model, "processing_class": tiny.tokenizer()}
    setup["train_dataset"] = tiny.dataset(scenario.trainer, 22)  # not a multiple of the step, so one window is short
    if scenario.trainer in ("GRPO", "RLOO"):
        often_ends = {"sequence_bias": [[[tiny.EOS], 1.5]]}
        config |= {"num_generations": 4, "max_completion_length": 8, "generation_kwargs": often_ends}
        setup["reward_funcs"] = tiny.reward
        if scenario.precision:
            model.generate = tiny.replayed_generate
            # With few rows, or with a clip that rounding can tip a row over, one row's luck is all the error.
            config |= {"per_device_train_batch_size": 16, "epsilon": 1.0, "epsilon_high": 1e3}
    if scenario.lora is not None:
        lora = {"r": 4, "target_modules": ["q_proj", "v_proj", "down_proj"], "task_type": "CAUSAL_LM"}
        setup["peft_config"] = peft.LoraConfig(**lora | scenario.lora)
    if scenario.twist:
        globals()[scenario.twist](setup)
    trainer = setup.pop("class")(
        args=getattr(trl, f"{scenario.trainer}Config")(**config | scenario.config),
        eval_dataset=tiny.dataset(scenario.trainer, 4),
        **setup,
    )
    if trainer.accelerator.scaler is not None:
        trainer.accelerator.scaler._init_scale = 256.0  # low enough that no step overflows
    return trainer


def paths_so_far():
    paths = patchkit.report().paths if PATCHED else ()
    return Counter({(p.trainer, p.feature, p.stage, p.status, p.backend or p.reason): p.calls for p in paths})


def tokens_so_far():
    return Counter(patchkit.report().tokens if PATCHED else {})


@functools.lru_cache(maxsize=1)
def switch_on(features):
    patchkit.patch_all(only=features)


def train(scenario, folder):
    if PATCHED:
        switch_on(scenario.only)
    before, tokens_before = paths_so_far(), tokens_so_far()
    trainer = build(scenario, folder)
    recorder = Recorder(exact_in_bfloat16=scenario.precision is not None)
    trainer.add_callback(recorder)
    trainer.train()
    trainer.evaluate()
    saved = {p.name: p.read_bytes() for p in (folder / "out" / "checkpoint-3").glob("*")}
    return {
        "gradients": recorder.gradients,
        "logs": trainer.state.log_history,
        "table": [list(getattr(trainer, "_logs", {}).get(column, ())) for column in ("prompt", "completion")],
        "random_state": torch.cuda.get_rng_state() if ON_GPU else torch.get_rng_state(),
        "checkpoint": {name: content if name.endswith(".safetensors") else None for name, content in saved.items()},
        "checkpoint_names_patchkit": any(b"patchkit." in content for content in saved.values()),
        "paths": [key[1:] for key in paths_so_far() - before],
        "tokens": tokens_so_far() - tokens_before,
        "trl": trl.__version__,
    }


def main(scratch):
    output, names = Path(sys.argv[2]), sys.argv[3:]
    for name in names:  # first, because only rank 0 saves once a process group exists
        save_model(SCENARIOS[name], scratch / name)
    for name in names:
        gc.collect()
        gc.freeze()  # Trainer collects at each start, and going through all that is imported would take a third longer
        AcceleratorState._reset_state()  # it would hold every scenario to the first one's precision
        try:
            result = train(SCENARIOS[name], scratch / name)
        except Exception:  # noqa: BLE001 - fails that scenario's test, and lets the others run
            result = {"error": traceback.format_exc()}
        torch.save(result, output / f"{name}.{os.environ.get('RANK', 0)}.pt")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder))
