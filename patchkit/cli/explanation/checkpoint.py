"""What a Hub name or a folder says of a model, without its weights, its tokenizer or its code."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

import transformers
from transformers.models.auto import modeling_auto
from transformers.utils import cached_file

from patchkit.cli.explanation.job import InputError, first_line


class Checkpoint(NamedTuple):
    config: Any
    generation: dict[str, Any]  # its generation config's fields, if it has one
    adapter: dict[str, Any]  # and PEFT's, if it is an adapter. The rest is then its base model's.


def _json(model: str, name: str, revision: str | None) -> dict[str, Any]:
    """Empty if the model lacks that file."""
    try:
        file = cached_file(model, name, revision=revision, _raise_exceptions_for_missing_entries=False)
    except (OSError, ValueError) as error:
        if "gated repo" in str(error):
            raise InputError(f"{model} is gated: ask for access on the Hub, and log in.") from None
        return {}
    try:
        found = json.loads(Path(file).read_bytes()) if file else {}
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot read {name} of {model}: {first_line(error)}") from None
    if not isinstance(found, dict):
        raise InputError(f"{name} of {model} must hold a JSON object.")
    return found


def require(model: str, revision: str | None) -> None:
    """Only that it is there, whatever its kind."""
    if not (os.path.isdir(model) or any(_json(model, f"{x}config.json", revision) for x in ("", "adapter_"))):
        raise InputError(f"No model {model}: it is neither a folder, nor on the Hub as far as this machine can see.")


def read(model: str, revision: str | None = None) -> Checkpoint:
    model = os.path.dirname(model) or "." if os.path.isfile(model) and model.endswith("config.json") else model
    if not (fields := _json(model, "config.json", revision)):
        adapter = _json(model, "adapter_config.json", revision)
        if (base := adapter.get("base_model_name_or_path")) and base != model:
            return read(base, adapter.get("revision"))._replace(adapter=adapter)
        require(model, revision)
        raise InputError(f"{model} has no config.json, or an empty one.")
    kind = fields.get("model_type")
    if not isinstance(kind, str) or kind not in transformers.CONFIG_MAPPING:
        if "auto_map" in fields:
            raise InputError(f"{model} needs remote code, which explain never runs. patchkit trains it as stock does.")
        raise InputError(f"{model} has the model type {kind!r}, which transformers {transformers.__version__} lacks.")
    try:
        with tempfile.TemporaryDirectory() as folder:  # transformers would not read past a byte order mark
            Path(folder, "config.json").write_text(json.dumps(fields), "utf-8")
            config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:  # noqa: BLE001  each family and release refuses in its own way
        raise InputError(f"transformers refuses the config of {model}: {first_line(error)}") from None
    if not _is_causal(config):
        raise InputError(f"{model} is not a causal language model: its type is {kind}.")
    _check_sizes(config.get_text_config(), model)
    return Checkpoint(config, _json(model, "generation_config.json", revision), {})


def _check_sizes(config: Any, model: str) -> None:
    """transformers takes these from a config, and the stand-in has sizes of its own."""
    for name in "vocab_size", "hidden_size", "num_hidden_layers":
        if isinstance(size := getattr(config, name, None), int) and size < 1:
            raise InputError(f"In the config of {model}, {name} must be at least 1, not {size}.")


def _is_causal(config: Any) -> bool:
    """BERT and its like have a causal class too, which is one only with `is_decoder`."""
    kinds = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    is_masked = config.model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    is_encoder = is_masked and not getattr(config, "is_decoder", False)
    return any(config.model_type in each for each in kinds) and not (is_encoder or config.is_encoder_decoder)
