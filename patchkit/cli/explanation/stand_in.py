"""Write a narrow checkpoint with random weights, and say how the job would load it."""

import importlib.util
from pathlib import Path
from typing import Any

import torch
import transformers
import trl

from patchkit.cli.explanation import rows, shrinking
from patchkit.cli.explanation.brief import in_few_tokens
from patchkit.cli.explanation.checkpoint import Checkpoint
from patchkit.cli.explanation.job import Job

# Arguments of `from_pretrained` that say where things are, or fetch code.
_ELSEWHERE = """
    revision code_revision trust_remote_code subfolder variant cache_dir token proxies force_download gguf_file
    device_map max_memory offload_folder tp_plan tp_size distributed_config use_kernels kernel_config allow_all_kernels
"""


def save(checkpoint: Checkpoint, folder: Path, is_reward: bool = False) -> str:
    config = shrinking.narrowed(checkpoint.config)
    kind = shrinking.auto_class(config.model_type)
    if is_reward:
        kind, config.num_labels = transformers.AutoModelForSequenceClassification, 1
    dtype = config.dtype
    model = kind.from_config(config, dtype=torch.float32).to(dtype or torch.float32)  # half precision draws slowly
    model.save_pretrained(folder)
    if checkpoint.generation and not is_reward:
        ids = {name: getattr(config, name) for name in ("pad_token_id", "bos_token_id", "eos_token_id")}
        generation = transformers.GenerationConfig.from_dict(in_few_tokens(checkpoint.generation) | ids)
        generation.to_json_file(folder / "generation_config.json")
    rows.tokenizer().save_pretrained(folder)
    return str(folder)


def options_of(job: Job, notes: list[str]) -> dict[str, Any]:
    """For `from_pretrained`, as TRL's scripts put them together."""
    given = job.model_args
    options = {"dtype": getattr(given, "dtype", None), "attn_implementation": given.attn_implementation}
    options |= getattr(job.args, "model_init_kwargs", None) or {}
    options["dtype"] = options.pop("torch_dtype", None) or options["dtype"] or getattr(given, "torch_dtype", None)
    if options.get("use_kernels"):
        notes.append("Hub kernels, which take the place of patchkit's in the modules that have one")
    if "/" in (attention := options["attn_implementation"] or "") and "flash" not in attention:
        notes.append(f"{options.pop('attn_implementation')}, which is not fetched")
    wanted = options.pop("quantization_config", None) or getattr(job.config, "quantization_config", None)
    is_asked = given.load_in_4bit or given.load_in_8bit
    method = "bitsandbytes" if is_asked else wanted and wanted.get("quant_method", "bitsandbytes")
    if method == "bitsandbytes" and importlib.util.find_spec("bitsandbytes"):
        asked = trl.get_quantization_config(given) if is_asked else transformers.BitsAndBytesConfig.from_dict(wanted)
        options |= {"quantization_config": asked}
    elif method:
        cause = ", which is not installed" if method == "bitsandbytes" else ""
        notes.append(f"quantisation by {method}{cause}: the paths are those of unquantised weights")
    return {name: value for name, value in options.items() if value is not None and name not in _ELSEWHERE.split()}


def adapter_of(job: Job, checkpoint: Checkpoint) -> Any:
    """A saved one starts in the plain way, which reads neither data nor real weights."""
    if not checkpoint.adapter:
        return trl.get_peft_config(job.model_args)
    own: dict[str, Any] = {"inference_mode": False, "base_model_name_or_path": None, "init_lora_weights": True}
    if tokens := checkpoint.adapter.get("trainable_token_indices"):
        few = [shrinking.PAD, shrinking.EOS]
        own["trainable_token_indices"] = dict.fromkeys(tokens, few) if isinstance(tokens, dict) else few
    fields = {name: own.get(name, value) for name, value in checkpoint.adapter.items()}
    return importlib.import_module("peft").PeftConfig.from_peft_type(**fields)
