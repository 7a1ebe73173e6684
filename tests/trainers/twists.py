"""Changes to a scenario's set-up: the trainer's class and the arguments for it."""

import copy
import os
import types

import peft
import tokenizers
import torch
import transformers
import trl
from packaging.version import Version

import patchkit
from tests.trainers import hub, tiny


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


def rollout_with_images(setup):
    """The one way in which stock's GRPO takes rows with images and without in one batch."""

    def complete(prompts, trainer):
        ids = trainer.processing_class.apply_chat_template(prompts, tokenize=True, add_generation_prompt=True)
        rows = tiny.replayed_generate(torch.full((len(ids), 1), trainer.state.global_step))[:, 1:].tolist()
        return {"prompt_ids": ids, "completion_ids": [row[: row.index(tiny.EOS) + 1] for row in rows], "logprobs": None}

    setup["rollout_func"] = complete


def lenient_processor(setup):
    """It takes the None that GRPO gives for a row without images."""

    class Lenient(type(setup["processing_class"])):
        def __call__(self, images=None, **options):
            return super().__call__(images=images and [each or [] for each in images], **options)

    setup["processing_class"].__class__ = Lenient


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


def bare_trainer(setup):
    """transformers' own, for a set-up that has a collator."""

    def build(model, peft_config=None, **rest):
        return transformers.Trainer(model if peft_config is None else peft.get_peft_model(model, peft_config), **rest)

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


def replayed(setup):
    setup["model"].generate = tiny.replayed_generate


def tools(setup):
    """The vocabulary's last word is a whole call, so a model that is biased to it calls the tool."""

    def look_up(word: str) -> str:
        """Looks a word up.

        Args:
            word: The word.
        """
        return f" {word} w8"

    tokenizer = tiny.tokenizer('<call>{"name":"look_up","arguments":{"word":"w7"}}</call>')
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.content }}{% for call in m.tool_calls or [] %} {{ call | tojson }}{% endfor %}"
        "{{ ' <eos> ' if m.role == 'assistant' }}{% endfor %}{{ ' w3 ' if add_generation_prompt }}"
    )
    call = {"open": "<call>", "close": "</call>", "repeats": True, "content": "json"}
    call["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": call, "content": {"close": "<eos>", "content": "text"}}
    tokenizer.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "w3", "fields": fields}
    setup |= {"processing_class": tokenizer, "tools": [look_up]}
    for name in "train_dataset", "eval_dataset":
        setup[name] = tiny.dataset("Distillation", len(setup[name]))


def byte_level(setup):
    """GOLD takes no other kind of tokenizer."""
    setup["processing_class"].backend_tokenizer.decoder = tokenizers.decoders.ByteLevel()


def generates_to_log(setup):
    """In evaluation, and in a callback. The trainer's own option would also ask for a logging service."""

    def switch_on(trainer):
        config = transformers.GenerationConfig(max_new_tokens=6, do_sample=True)
        trainer.add_callback(trl.LogCompletionsCallback(trainer, config, freq=3))
        trainer.generate_during_eval, trainer.max_length = True, 24

    _once_built(setup, switch_on)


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


def _once_built(setup, change):
    build = setup["class"]

    def built(**arguments):
        change(trainer := build(**arguments))
        return trainer

    setup["class"] = built


def _reloaded(setup, **options):
    model = setup["model"]
    setup["model"] = type(model).from_pretrained(model.name_or_path, dtype=model.dtype, **options)
    vars(setup["model"]).update({name: value for name, value in vars(model).items() if name == "generate"})


def quantised(setup, kind="nf4", nested=True, storage=torch.uint8):
    """QLoRA. TRL then casts the adapters to bfloat16, which would leave no float32 run to compare."""
    dtype = setup["model"].dtype
    options = {"bnb_4bit_quant_type": kind, "bnb_4bit_use_double_quant": nested, "bnb_4bit_compute_dtype": dtype}
    config = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_storage=storage, **options)
    _reloaded(setup, quantization_config=config, device_map={"": 0 if torch.cuda.is_available() else "cpu"})
    assert type(setup["model"].model.layers[0].self_attn.q_proj).__name__ == "Linear4bit"
    for module in setup["model"].modules():
        module.support_avx512bf16_for_cpu = False  # it would repack the weights in evaluation, and they are too small

    def restore(trainer):
        for parameter in trainer.model.parameters():
            parameter.data = parameter.data.to(dtype) if parameter.requires_grad else parameter.data

    _once_built(setup, restore)


def hub_kernels(setup):
    hub.serve()
    _reloaded(setup, use_kernels=True, device_map={"": 0 if torch.cuda.is_available() else "cpu"})
    assert "forward" in vars(setup["model"].model.layers[0].mlp.act_fn)


def in_fp4(setup):
    quantised(setup, "fp4", nested=False)


def quantised_in_floats(setup):
    """FSDP shards no integers."""
    quantised(setup, storage=setup["model"].dtype)


def quantised_with_a_watched_rank(setup):
    quantised_in_floats(setup)
    first_rank_is_watched(setup)


def int8(setup, threshold=0.0):
    config = transformers.BitsAndBytesConfig(load_in_8bit=True, llm_int8_threshold=threshold)
    _reloaded(setup, quantization_config=config, device_map={"": 0 if torch.cuda.is_available() else "cpu"})
    assert type(setup["model"].model.layers[0].mlp.up_proj).__name__ == "Linear8bitLt"


def int8_outliers(setup):
    int8(setup, threshold=2.0)


def no_tf32(setup):
    """transformers and accelerate each switch it on for a compiled model, in a way of their own."""
    _once_built(setup, lambda _: torch.set_float32_matmul_precision("highest"))


def offloaded_head(setup):
    near, far = (0, "cpu") if torch.cuda.is_available() else ("cpu", "disk")
    _reloaded(setup, device_map={"model": near, "lm_head": far}, offload_folder=f"{setup['model'].name_or_path}/far")


def vllm(setup, truncates=False):
    """In vLLM's place, a sampler whose log-probs are not the model's."""

    def generate(prompts, **_):
        rows = tiny.replayed_generate(torch.tensor([[sum(map(sum, prompts))]] * len(prompts)))[:, 1:].tolist()
        rows = [row[: row.index(tiny.EOS) + 1] for row in rows]
        logprobs = [[[-4.5 - token % 5 / 4] for token in row] for row in rows]
        # From one candidate to four. The sampled token is always among them.
        drawn = [[[(token + 9 * i) % tiny.VOCABULARY for i in range(1 + token % 4)] for token in row] for row in rows]
        return (prompts, rows, logprobs, None, drawn if truncates else None)[
            : 4 + (Version(trl.__version__) >= Version("1.17"))
        ]

    def switch_on(trainer):
        trainer.use_vllm, trainer._last_loaded_step = True, -1
        trainer.vllm_generation = types.SimpleNamespace(sync_weights=lambda: None, generate=generate)

    _once_built(setup, switch_on)


def vllm_with_top_k(setup):
    vllm(setup, truncates=True)


def reward_model(setup):
    """Of the policy's own architecture, and beside it a copy of the policy that stays on the CPU."""
    judge = tiny.model("llama", reward=True)
    judge.config._name_or_path = "judge"
    twin = copy.deepcopy(setup["model"])

    def liked(completion_ids, **_):
        return [twin(torch.tensor([ids])).logits.mean().item() for ids in completion_ids]

    setup |= {"reward_funcs": [judge, liked], "reward_processing_classes": [tiny.tokenizer(), None]}


def own_loss_function(setup):
    def loss(outputs, labels, **_):
        return outputs.logits[:, :-1][labels[:, 1:] != -100].square().mean()

    setup["compute_loss_func"] = loss


def second_rank_has_no_labels(setup):
    def mask(trainer):
        collate = trainer.data_collator

        def masked(rows):
            batch = collate(rows)
            return batch | {"labels": torch.full_like(batch["labels"], -100)}

        trainer.data_collator = masked if os.environ.get("RANK") == "1" else collate

    _once_built(setup, mask)


def first_rank_is_watched(setup):
    """As by a logger. That rank alone runs as stock."""
    if os.environ.get("RANK") == "0":
        setup["model"].register_forward_hook(lambda *_: None)


def first_rank_is_unfused(setup):
    """In its first layer alone."""
    if os.environ.get("RANK") == "0":
        setup["model"].model.layers[0].mlp.act_fn.register_forward_hook(patchkit.tokenwise(lambda *_: None))


def sharded_teacher(setup):
    """TRL leaves it whole on each rank. Here its head is gone again as soon as it has been called."""

    def shard(trainer):
        (teacher,) = trainer.teacher_models.values() if hasattr(trainer, "teacher_models") else [trainer.teacher_model]
        teacher.requires_grad_(False)  # or the backward pass of Distillation's own loss fails on its shards
        for unit in *teacher.model.layers, teacher:
            torch.distributed.fsdp.fully_shard(unit, reshard_after_forward=True)

    _once_built(setup, shard)


def sharded_teacher_with_a_watched_rank(setup):
    sharded_teacher(setup)
    first_rank_is_watched(setup)


def first_ranks_layer_is_watched(setup):
    """That rank alone stays padded, and runs the model's own modules."""
    if os.environ.get("RANK") == "0":
        setup["model"].model.layers[0].mlp.register_forward_hook(lambda *_: None)


def engine_is_watched(setup):
    def watch(trainer):
        class Watch(transformers.TrainerCallback):
            def on_train_begin(self, *_, **__):
                trainer.model_wrapped.register_forward_hook(lambda *_: None)

        trainer.add_callback(Watch())

    _once_built(setup, watch)


def half_of_each_group_is_at_zero(setup):
    """Their rewards are the group's mean, so each micro-batch takes a second, idle pass."""
    setup["reward_funcs"] = lambda completion_ids, **_: [
        (0.0, 0.5, 1.0, 0.5)[row % 4] for row in range(len(completion_ids))
    ]


def watched_teacher(setup):
    if os.environ.get("RANK") == "0":
        setup["teacher_model"].model.norm.register_forward_hook(lambda *_: None)


def by_name(setup):
    """The trainer loads it, and so under ZeRO-3 it is partitioned as it is built."""
    setup["model"] = setup["model"].name_or_path


def _on_first_rank_in_second_step(setup, hook):
    class Hooking(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            if state.global_step == 1:
                self.handle = hook(model)
            if state.global_step == 2:
                self.handle.remove()

    setup["callbacks"] = [Hooking()] if os.environ.get("RANK") == "0" else []


def first_rank_declines_once(setup):
    _on_first_rank_in_second_step(setup, lambda model: model.get_decoder().norm.register_forward_hook(lambda *_: None))


def first_rank_is_unfused_once(setup):
    hook = patchkit.tokenwise(lambda *_: None)
    _on_first_rank_in_second_step(setup, lambda model: model.get_decoder().layers[1].mlp.register_forward_hook(hook))


def mostly_tied(setup):
    """One group in four has a gradient, on the first rank only."""

    def reward(completion_ids, **_):
        live = 4 * (os.environ.get("RANK", "0") == "0")
        return [row / 4 if row < live else 0.5 for row in range(len(completion_ids))]

    setup["reward_funcs"] = reward


def centred_micro_batches(setup):
    class Subclass(setup["class"]):
        def _prepare_inputs(self, batch):
            inputs = super()._prepare_inputs(batch)
            return inputs | {"advantages": inputs["advantages"] - inputs["advantages"].mean()}

    setup["class"] = Subclass


def adapter_from_before(setup):
    """TRL copies it to a second adapter, which is the reference."""
    config = setup.pop("peft_config")
    config.init_lora_weights = False
    setup["model"] = peft.get_peft_model(setup["model"], config)


def no_loss_kwargs(setup):
    setup["model"].accepts_loss_kwargs = False


def plain_trainer_without_loss_kwargs(setup):
    plain_trainer(setup)
    no_loss_kwargs(setup)


def _train_only(setup, part):
    for name, parameter in setup["model"].named_parameters():
        parameter.requires_grad_(part in name)


def only_norms(setup):
    _train_only(setup, "norm")


def only_head(setup):
    _train_only(setup, "lm_head")


def only_last_experts(setup):
    _train_only(setup, "layers.1.mlp.experts")


def only_last_experts_with_unused_scale(setup):
    """TRL's head applies the scale, so the engine declines each call, after the rows have been regrouped."""
    only_last_experts(setup)
    setup["model"].config.logit_scale = 0.5


def float32_weights(setup):
    """As TRL loads a model by name."""
    setup["model"].float()


def only_embeddings(setup):
    _train_only(setup, "embed")


def unlabelled_rows(setup):
    """One row in three, and on a second rank every row."""
    padding = transformers.DataCollatorForSeq2Seq(setup["processing_class"])

    def collate(rows):
        batch = padding(rows)
        batch["labels"][(batch["input_ids"][:, 0] % 3 == 0) | (os.environ.get("RANK") == "1")] = -100
        return batch

    plain_trainer(setup, collate)


def pad_is_eos(setup):
    setup["processing_class"].pad_token = "<eos>"


def wider_teacher(setup):
    setup["teacher_model"] = tiny.model("tied", vocab_size=tiny.VOCABULARY + 5)


def narrower_teacher(setup):
    setup["teacher_model"] = tiny.model("tied", vocab_size=tiny.VOCABULARY - 5)


def own_scores(setup):
    class Subclass(setup["class"]):
        def _get_per_token_logps_and_entropies(self, *args, **kwargs):
            logprobs, *rest = super()._get_per_token_logps_and_entropies(*args, **kwargs)
            return 2 * logprobs, *rest

    setup["class"] = Subclass


def predicts(setup):
    class Subclass(setup["class"]):
        def evaluate(self):
            found = self.predict(self.eval_dataset).predictions
            self.log({"largest_logit": float(found.max()), "width": found.shape[-1]})

    setup["class"] = Subclass


def adalora(setup):
    """It adds a penalty to whatever loss the model returns."""
    ranks = {"init_r": 4, "target_r": 2, "total_step": 3}
    setup["peft_config"] = peft.AdaLoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], **ranks)
