"""Changes to a scenario's set-up: the trainer's class and the arguments for it."""

import os

import peft
import torch
import transformers

from tests.trainers import tiny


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


def plain_trainer(setup, collator=None):
    """transformers' own, on the same data."""

    def build(model, processing_class, peft_config=None, **rest):
        def tokenise(row):
            prompt, completion = (processing_class(row[name])["input_ids"] for name in ("prompt", "completion"))
            ids = prompt + completion
            return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + completion}

        rest |= {name: rest[name].map(tokenise) for name in ("train_dataset", "eval_dataset")}
        model = model if peft_config is None else peft.get_peft_model(model, peft_config)
        padding = transformers.DataCollatorForSeq2Seq(processing_class)
        return transformers.Trainer(model, data_collator=collator or padding, **rest)

    setup["class"] = build


def plain_trainer_with_router_loss(setup):
    plain_trainer(setup)
    setup["model"].config.output_router_logits, setup["model"].router_aux_loss_coef = True, 0.5


def flattened(setup):
    plain_trainer(setup, transformers.DataCollatorWithFlattening())


def stream(setup):
    """On several ranks, its loader has `__len__` but no length."""
    setup["train_dataset"] = tiny.dataset("GRPO", 60).to_iterable_dataset()


def even_rows(setup):
    """No padding, so the diagnostics that stock takes over padding too must agree."""

    def two_words(row):
        return {k: "".join(f" {w}" for w in v.split()[:2]) for k, v in row.items() if isinstance(v, str)}

    for name in filter(setup.get, ("train_dataset", "eval_dataset")):
        setup[name] = setup[name].map(two_words)
    setup["model"].generate = lambda input_ids, **_: torch.cat([input_ids, 3 + input_ids.cumsum(0) % 60], dim=1)


def sampled(setup):
    del setup["model"].generate


def hook_on_teacher(setup):
    hook_on_head({"model": setup["teacher_model"]})


def capped_teacher(setup):
    setup["teacher_model"] = tiny.model("capped")


def two_teachers(setup):
    setup["teacher_model"] = {"first": setup["teacher_model"], "second": tiny.model("capped")}
    for name in "train_dataset", "eval_dataset":
        setup[name] = setup[name].map(lambda _, row: {"teacher_id": ("first", "second")[row % 2]}, with_indices=True)


def own_divergence(setup):
    class Subclass(setup["class"]):
        def generalized_jsd_loss(self, *args, **kwargs):
            return super().generalized_jsd_loss(*args, **kwargs).sqrt()

    setup["class"] = Subclass


def own_logprobs(setup):
    class Subclass(setup["class"]):
        def get_batch_logps(self, logits, *args, **kwargs):
            return super().get_batch_logps(logits / 2, *args, **kwargs)

    setup["class"] = Subclass


def loss_reads_logits(setup):
    class Subclass(setup["class"]):
        def get_batch_loss_metrics(self, model, batch, train_eval="train"):
            loss, metrics = super().get_batch_loss_metrics(model, batch, train_eval)
            return loss + self.concatenated_forward(model, batch)[2].square().mean(), metrics

    setup["class"] = Subclass


def margins(setup):
    setup["train_dataset"] = setup["train_dataset"].map(lambda _, row: {"margin": row % 3 * 1.0}, with_indices=True)


def some_empty_answers(setup):
    def emptied(row, index):
        return {"messages": [row["messages"][0], row["messages"][1] | ({"content": ""} if index % 3 == 0 else {})]}

    setup["train_dataset"] = setup["train_dataset"].map(emptied, with_indices=True)


def own_teacher(setup):
    setup["teacher_model"] = setup["model"]


def unused_teachers(setup):
    class Subclass(setup["class"]):
        teacher_model, teacher_models = "a name", ("another",)

    setup["class"] = Subclass
