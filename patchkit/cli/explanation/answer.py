"""Put a job's paths and its memory together, and say what was not tried."""

from dataclasses import asdict, dataclass
from typing import Any

import patchkit
from patchkit.cli.explanation import gpus, memory, trial
from patchkit.cli.explanation.question import Question
from patchkit.patcher.report import PathOutcome, RuleOutcome

_BATCHING = "use_transformers_continuous_batching", "use_transformers_paged"
_SHARDED = "the paths are a whole model's, less the savings that the engine gives up under it"


@dataclass(frozen=True)
class Answer:
    model: str
    trainer: str
    gpu: gpus.Gpu | None
    paths: tuple[PathOutcome, ...] = ()
    rules: tuple[RuleOutcome, ...] = ()  # those that are declined
    sampler: str | None = None
    untried: tuple[str, ...] = ()
    estimate: memory.Estimate | None = None  # None if the trainer has no rule

    def as_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        fields, gpu = asdict(self), self.gpu and {"name": self.gpu.name, "gib": round(self.gpu.gib, 2)}
        estimate = fields.pop("estimate") or {"peak_gib": None}
        return fields | {"gpu": gpu, "covered": self.estimate is not None} | estimate


def answer(question: Question, gpu: gpus.Gpu | None) -> Answer:
    job, untried = question.job, list[str]()
    paths = trial.paths_of(question, (gpu and gpu.kind) or gpus.USUAL, untried)
    if sampler := _other_sampler(job.args):
        paths = tuple(each for each in paths if each.stage != "sampling")
    elif statuses := {each.status for each in paths if each.feature == "sampling"}:
        sampler = "patchkit" if "ran" in statuses else "generate"
    estimate = memory.estimate(job, paths, gpu and memory.Card(gpu.name, gpu.gib))
    rules = tuple(each for each in patchkit.report().rules if each.status == "declined")
    untried += _left_out(question, gpu)
    return Answer(question.model, question.trainer.class_name, gpu, paths, rules, sampler, tuple(untried), estimate)


def _other_sampler(args: Any) -> str | None:
    if getattr(args, "use_vllm", False):
        return "vLLM"
    return "continuous batching" if any(getattr(args, name, False) for name in _BATCHING) else None


def _lacks_flash(model_args: Any, gpu: gpus.Gpu | None) -> bool:
    is_old = gpu and gpu.kind and gpu.kind.platform == "cuda" and not gpu.kind.is_cuda_from(8)
    return bool(is_old) and "flash" in (model_args.attn_implementation or "")


def _left_out(question: Question, gpu: gpus.Gpu | None) -> list[str]:
    job = question.job
    trusts = any(getattr(each, "trust_remote_code", False) for each in (job.args, job.model_args))
    lines = {
        f"the kernels of a {gpu and gpu.name}: the paths are an H100's": gpu and not gpu.kind,
        "flash attention, which does not run on this GPU: use sdpa": _lacks_flash(job.model_args, gpu),
        f"FSDP itself: {_SHARDED}": job.wrapper.startswith("fsdp"),
        f"DeepSpeed itself, and its features beyond ZeRO: {_SHARDED}": job.wrapper.startswith("zero"),
        "Liger's kernels: they are taken to run all the layers": job.args.use_liger_kernel,
        "the model's remote code, which would run as stock": trusts and hasattr(job.config, "auto_map"),
        "images, and the processor: the rows were text": hasattr(job.config, "vision_config"),
    }
    return [line for line, applies in lines.items() if applies]
