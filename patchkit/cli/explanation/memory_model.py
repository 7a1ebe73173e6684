"""A model's tensors and the widths of its layers, read from a full-size copy on the meta device."""

import copy
import functools
import math
import warnings
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import transformers
from torch import nn
from transformers.pytorch_utils import Conv1D

from patchkit.cli.explanation.job import Job
from patchkit.cli.explanation.shrinking import auto_class
from patchkit.engine.layers.parts import Footprint
from patchkit.kernels.head.layout import ROW_ALIGNMENT

_BLOCK, _NESTED_BLOCK = 64, 256  # bitsandbytes' weights for each scale, and scales for each scale of theirs
_QUANTISED = "bitsandbytes", "gptq", "awq"  # TRL dequantises MXFP4 and FP8 as it loads them
_PICKS = "num_experts_per_tok", "top_k_experts", "moe_topk"


class Stored(NamedTuple):
    """One parameter."""

    shape: torch.Size
    itemsize: float  # if it is quantised, with its share of the scales
    is_trained: bool
    is_embedding: bool
    layer: int | None

    @property
    def nbytes(self) -> float:
        return self.shape.numel() * self.itemsize

    @property
    def is_quantised(self) -> bool:
        return self.itemsize < 2


class Layer(NamedTuple):
    """In elements for each token, unless stated."""

    footprint: Footprint  # of one token
    tape: int  # what the fused layer keeps for its backward pass
    projections: list[int]  # the elements of each dense weight
    cached: int  # keys and values
    window: int | None
    state: int  # a recurrent layer's bytes for each row


@dataclass(frozen=True)
class Shape:
    tensors: list[Stored]
    layers: list[Layer]
    dtype: torch.dtype
    hidden: int
    heads: int
    vocabulary: int  # 0 for a reward model
    side: int  # the elements that all layers together get for each token, besides the stream
    trains_head: bool
    is_tied: bool
    is_eager: bool  # its own attention builds every score
    has_tower: bool

    @property
    def nbytes(self) -> float:
        return sum(each.nbytes for each in self.tensors)

    @property
    def trained(self) -> list[Stored]:
        return [each for each in self.tensors if each.is_trained]

    @functools.cached_property
    def is_quantised(self) -> bool:
        return any(each.is_quantised for each in self.tensors)

    @property
    def head(self) -> int:
        return self.vocabulary * self.hidden

    @property
    def padded_vocabulary(self) -> int:
        return math.ceil(self.vocabulary / ROW_ALIGNMENT) * ROW_ALIGNMENT


def dtype_of(job: Job, config: Any, options: str = "model_init_kwargs") -> torch.dtype:
    """As TRL loads a model by name. `options` is the field of the trainer's config that may say otherwise."""
    usual = getattr(job.model_args, "dtype", None) or getattr(job.model_args, "torch_dtype", None)
    named = (getattr(job.args, options, None) or {}).get("dtype", usual)
    if named == "auto" or (named is None and not transformers.__version__.startswith("4.")):
        named = config.dtype
    return getattr(torch, named) if isinstance(named, str) else named or torch.float32


def policy_of(job: Job) -> Shape:
    import trl

    adapters, quantised = trl.get_peft_config(job.model_args), trl.get_quantization_config(job.model_args)
    return _shape(job, job.config, dtype_of(job, job.config), quantised and quantised.to_dict(), adapters)


def teacher_of(job: Job) -> Shape:
    config = job.teacher or job.config
    return _shape(job, config, dtype_of(job, config, "teacher_model_init_kwargs"), None, None)


def _empty(job: Job, config: Any, dtype: torch.dtype) -> Any:
    config = copy.deepcopy(config)
    vars(config).pop("quantization_config", None)
    kind = auto_class(config.model_type)
    if job.trainer == "Reward":
        kind, config.num_labels = transformers.AutoModelForSequenceClassification, 1
    return kind.from_config(config, dtype=dtype, trust_remote_code=False)


def _shape(job: Job, config: Any, dtype: torch.dtype, quantised: dict[str, Any] | None, adapters: Any) -> Shape:
    with torch.device("meta"), warnings.catch_warnings(action="ignore"):
        model = _empty(job, config, dtype)
        text, head, embedding = (
            model.config.get_text_config(),
            model.get_output_embeddings(),
            model.get_input_embeddings(),
        )
        modules = _layers_in(model, text.num_hidden_layers)
        layers = [_layer(module, index, text) for index, module in enumerate(modules)]
        itemsize = _quantised_itemsize(getattr(config, "quantization_config", None) or quantised or {})
        matrices = {x.weight for x in model.modules() if _is_dense(x) and x is not head} if itemsize else set()
        if adapters:
            import peft

            peft.get_peft_model(model, adapters)  # in place
    if getattr(job.args, "cast_lm_head_to_fp32", False):
        head.float()
    places = {each: index for index, module in enumerate(modules) for each in module.parameters()}
    tables = {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}

    def stored(each: nn.Parameter) -> Stored:
        is_trained = each.requires_grad and each not in matrices
        halved = 2 if itemsize and is_trained else each.itemsize  # TRL keeps QLoRA's adapters in bfloat16
        return Stored(
            each.shape, itemsize if each in matrices else halved, is_trained, each in tables, places.get(each)
        )

    trains_head = head is not None and model.get_output_embeddings().weight.requires_grad
    return Shape(
        tensors=list(map(stored, model.parameters())),
        layers=layers,
        dtype=dtype,
        hidden=text.hidden_size,
        heads=getattr(text, "num_attention_heads", 0),
        vocabulary=0 if head is None else len(head.weight),
        side=len(layers) * (getattr(text, "hidden_size_per_layer_input", 0) or 0),
        trains_head=trains_head,
        is_tied=head is not None and head.weight is embedding.weight,
        is_eager=(job.model_args.attn_implementation or text._attn_implementation) == "eager",
        has_tower=text is not model.config,
    )


def _quantised_itemsize(settings: dict[str, Any]) -> float:
    """0 if the weights are whole."""
    if settings.get("quant_method") not in _QUANTISED:
        return 0
    if bits := settings.get("bits"):  # each group has a 16-bit scale and a zero
        return bits / 8 + (2 + bits / 8) / max(settings.get("group_size", 128), 32)
    if not settings.get("load_in_4bit"):
        return 1
    return 0.5 + (1 + 4 / _NESTED_BLOCK if settings.get("bnb_4bit_use_double_quant") else 4) / _BLOCK


def _is_dense(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear | Conv1D)


def _layers_in(model: nn.Module, count: int) -> nn.ModuleList:
    """A tower may have as many, but they are smaller."""
    lists = [each for each in model.modules() if isinstance(each, nn.ModuleList)]
    return max(lists, key=lambda each: (len(each) == count, sum(x.numel() for x in each.parameters())))


def _layer(layer: nn.Module, index: int, config: Any) -> Layer:
    hidden, picks = config.hidden_size, next(filter(None, (getattr(config, name, 0) for name in _PICKS)), 1)
    dense = {name: x.weight.shape for name, x in layer.named_modules() if _is_dense(x) and "experts." not in name}
    dense |= {name: shape[::-1] for name, shape in dense.items() if isinstance(layer.get_submodule(name), Conv1D)}
    sizes, outputs = list(map(math.prod, dense.values())), sum(shape[0] for shape in dense.values())
    # Each mixer keeps its input, and what its last projection reads.
    inputs = {name.partition(".")[0]: hidden for name in dense}
    inputs |= {name.partition(".")[0]: shape[1] for name, shape in dense.items() if shape[1] != hidden}
    tape = outputs + sum(hidden + inner for inner in inputs.values())

    stacks = [x[0] for name, x in layer.named_parameters() if "experts" in name and x.ndim == 3]
    stacks = stacks or [x for name, x in layer.named_parameters() if "experts.0." in name and x.ndim == 2]
    expert = sum(each.numel() for each in stacks)
    first = expert * 2 // 3 // hidden  # the outputs of its gate and up projections
    routed = Footprint.of_experts(picks, expert, first + hidden) if expert else Footprint()

    state, cached = _state_of(layer), _cached(layer, config)
    # Attention keeps its rotated queries and keys, and a recurrence about twice its inputs.
    mixed = next((name.partition(".")[0] for name, x in layer.named_modules() if isinstance(x, nn.Conv1d)), None)
    kept = 2 * sum(shape[0] for name, shape in dense.items() if name.partition(".")[0] == mixed)
    rotated = 0 if state else next(iter(inputs.values()), hidden) + cached // 2
    footprint = Footprint(sum(sizes) + routed.weights, outputs + routed.outputs, kept, kept)
    kinds, window = getattr(config, "layer_types", None), getattr(config, "sliding_window", None)
    window = window if not kinds or kinds[index] == "sliding_attention" else None
    return Layer(footprint, tape + picks * first + kept + rotated, sizes, cached, window, state)


def _cached(layer: nn.Module, config: Any) -> int:
    for module in layer.modules():
        if getattr(module, "is_kv_shared_layer", False):
            return 0
        if isinstance(keys := getattr(module, "k_proj", None), nn.Linear):
            return keys.out_features + (getattr(module, "v_proj", None) or keys).out_features
    if not hasattr(config, "num_attention_heads") or not any("Attention" in type(x).__name__ for x in layer.modules()):
        return 0
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    if hasattr(config, "qk_nope_head_dim"):  # latent attention, which is cached as it is attended to
        return heads * (config.qk_nope_head_dim + config.qk_rope_head_dim + config.v_head_dim)
    return 2 * heads * (getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _state_of(layer: nn.Module) -> int:
    """A convolution's last inputs, and the float32 matrices of a delta rule or of Mamba."""
    size = sum(each.weight.nbytes for each in layer.modules() if isinstance(each, nn.Conv1d))
    for module in map(vars, layer.modules()):
        size += 4 * module.get("value_dim", 0) * module.get("head_k_dim", 0)
        size += 4 * module.get("intermediate_size", 0) * module.get("ssm_state_size", 0)
    return size
