"""Train the job's real trainer, patched, for one step on a stand-in, and read the report."""

import contextlib
import gc
import importlib
import inspect
import os
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import transformers
from accelerate.state import AcceleratorState

from patchkit.cli.explanation import imitation, rows, settings, shrinking, stand_in
from patchkit.cli.explanation.brief import brief
from patchkit.cli.explanation.job import InputError, first_line
from patchkit.cli.explanation.question import Question
from patchkit.kernels.backend import backend_for
from patchkit.kernels.card import Card
from patchkit.patcher.report import JOURNAL, Journal, PathOutcome


def paths_of(question: Question, card: Card, untried: list[str]) -> tuple[PathOutcome, ...]:
    """It adds to `untried` what the stand-in leaves out."""
    job, has_triton = question.job, backend_for("cpu") == "triton"
    if not has_triton:
        untried.append("the fused layers and Triton's kernels, as Triton is not installed here")
    completion = job.completion_length or completion_limit(job.args)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="patchkit-")))
        stack.callback(AcceleratorState._reset_state, True)
        stack.callback(gc.unfreeze)
        gc.freeze()  # Trainer collects as it starts, and would go through all that is imported
        stack.enter_context(mock.patch.dict(vars(JOURNAL), vars(Journal())))
        for context in (
            mock.patch.dict(os.environ),
            torch.compiler.set_stance("force_eager"),
            imitation.with_flash_attention(),
            imitation.on_gpu(card, has_triton),
            imitation.at_length(job.prompt_length, completion),
            imitation.among_ranks(question.sharding),
            imitation.beside_liger(question.trainer.class_name)
            if job.args.use_liger_kernel
            else contextlib.nullcontext(),
        ):
            stack.enter_context(context)
        try:
            trainer = _trainer(question, folder, untried)
            trainer.train()
            if trainer.eval_dataset is not None:
                trainer.evaluate()
        except InputError:
            raise
        except Exception as error:  # the libraries refuse a job in many ways, and only as it starts
            cause = f"{type(error).__name__}: {first_line(error)}".replace(str(folder / "model"), question.model)
            raise InputError(
                f"{question.trainer.class_name} fails on a stand-in for {question.model}. {cause}"
            ) from error
        return JOURNAL.paths()


def completion_limit(args: Any) -> int | None:
    options = getattr(args, "generation_kwargs", None) or {}
    limits = (
        options.get("max_new_tokens"),
        *(getattr(args, x, None) for x in ("max_completion_length", "max_new_tokens")),
    )
    return next(filter(None, limits), None)


def _trainer(question: Question, folder: Path, untried: list[str]) -> Any:
    job, kind = question.job, question.trainer.load()
    transformers.set_seed(0)
    args, _ = settings.parse(question.trainer, brief(question.settings, job.args, str(folder / "out")))
    model = stand_in.save(question.checkpoint, folder / "model", job.trainer == "Reward")
    options, adapter = stand_in.options_of(job, untried), stand_in.adapter_of(job, question.checkpoint)
    count = 4 * args.per_device_train_batch_size * args.gradient_accumulation_steps
    given = {"args": args, "processing_class": rows.tokenizer(), "train_dataset": rows.dataset(job.trainer, count)}
    if job.args.eval_strategy != "no" and job.trainer != "OnlineDPO":
        given["eval_dataset"] = rows.dataset(job.trainer, args.per_device_eval_batch_size)
    takes = {name for each in kind.__mro__[:2] for name in inspect.signature(each).parameters}
    if "reward_funcs" in takes:
        given["reward_funcs"] = rows.reward
    if "teacher_model" in takes:
        teacher = stand_in.save(question.teacher, folder / "teacher") if question.teacher else model
        given["teacher_model"] = _loaded(teacher, {k: v for k, v in options.items() if k != "quantization_config"})
    if job.trainer == "Trainer":
        whole = _loaded(model, options)
        whole = importlib.import_module("peft").get_peft_model(whole, adapter) if adapter else whole
        trainer = kind(whole, data_collator=transformers.DataCollatorForSeq2Seq(rows.tokenizer()), **given)
    elif hasattr(args, "model_init_kwargs"):  # with which it also loads a reference
        args.model_init_kwargs = options
        trainer = kind(model, peft_config=adapter, **given)
    else:
        trainer = kind(_loaded(model, options, job.trainer == "Reward"), peft_config=adapter, **given)
    for module in trainer.model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):  # bitsandbytes would repack the weight for this CPU
            module.support_avx512bf16_for_cpu = False
    return trainer


def _loaded(folder: str, options: dict[str, Any], is_reward: bool = False) -> Any:
    kind = shrinking.auto_class(transformers.AutoConfig.from_pretrained(folder).model_type)
    return (transformers.AutoModelForSequenceClassification if is_reward else kind).from_pretrained(folder, **options)
