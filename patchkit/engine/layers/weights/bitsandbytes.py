"""bitsandbytes' `Linear4bit`, in NF4 or FP4. Each product dequantises the weight anew."""

import functools
import sys
from dataclasses import dataclass
from typing import Any, Self

import torch
from torch import Tensor

from patchkit.engine.layers.parts import DecodeFrame, Frame, Reader
from patchkit.engine.layers.weights import Weight
from patchkit.kernels import four_bit
from patchkit.kernels.decode.products import Linear

_CLASSES = "Linear4bit", "LinearNF4", "LinearFP4"


@functools.cache  # never dropped, because a CUDA graph may still use them
def _values(kind: str, device: torch.device) -> Tensor:
    """bitsandbytes' kernels, too, go by the name and not by the table in a checkpoint."""
    with torch.inference_mode(False):
        return sys.modules["bitsandbytes.functional"].get_4bit_type(kind, device).float()


@dataclass(frozen=True)
class Linear4bit(Weight):
    lora_layer = "peft.tuners.lora.bnb.Linear4bit"
    kind: str
    block: int
    slots: tuple[int, ...]  # of the words, the scales, and what those are nested in

    @classmethod
    def read(cls, module: Any, reader: Reader) -> Self | None:
        if type(module).__module__ != "bitsandbytes.nn.modules" or type(module).__name__ not in _CLASSES:
            return None
        weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
        # FSDP gathers the words into a plain parameter, and then only the module still has their scales.
        state = getattr(weight, "quant_state", None) or vars(module).get("quant_state")
        if state is None or not _computes_alike(module, state, reader):
            return None
        with torch._C.DisableTorchFunctionSubclass():
            packed, is_trained = weight.data, weight.requires_grad
        scales = [state.absmax, *((state.state2.code, state.state2.absmax, state.offset) if state.nested else ())]
        tensors = packed, *scales
        is_whole = 2 * packed.nbytes == module.out_features * module.in_features
        is_whole &= all(type(x) is Tensor and x.device == reader.device and x.is_contiguous() for x in tensors)
        is_usual = tuple(state.shape) == (module.out_features, module.in_features) and state.blocksize % 32 == 0
        is_usual &= not state.nested or state.state2.blocksize == four_bit.NESTED_BLOCK
        is_usual &= not (is_trained or vars(state).get("packing_format_for_cpu"))
        if not (is_whole and is_usual) or module.in_features % four_bit.WORD or packed.data_ptr() % 4:
            return None
        reader.lasts = False  # these tensors are no parameters, so nothing would notice if they moved
        slots = tuple(map(reader.slot, (packed.view(-1).view(torch.int32), *scales)))
        settings = module.compute_dtype, None if bias is None else reader.slot(bias), state.quant_type, state.blocksize
        return cls(module.out_features, module.in_features, *settings, slots)

    @property
    def scratch(self) -> int:
        return self.outputs * self.inputs

    def _packed(self, frame: Frame | DecodeFrame) -> four_bit.FourBit:
        words, scales, *nested = (frame.tensors[slot] for slot in self.slots)
        values = _values(self.kind, words.device)
        return four_bit.FourBit(words.view(self.outputs, -1), values, self.block, scales, tuple(nested))

    def matrix(self, frame: Frame | DecodeFrame) -> Tensor:
        return four_bit.dequantise(self._packed(frame), frame.dtype)

    def for_decoding(self, frame: DecodeFrame) -> Linear:
        return Linear(self._packed(frame), None if self.bias is None else frame.tensors[self.bias])


def _computes_alike(module: Any, state: Any, reader: Reader) -> bool:
    """Stock's first call may still settle the product's dtype and the bias's. Without autocast, it may mix several."""
    bias, dtype = module._parameters.get("bias"), module.compute_dtype
    if not module.compute_type_is_set or not (bias is None or (reader.is_whole(bias) and bias.dtype == dtype)):
        return False
    return reader.autocast is not None or dtype == state.dtype == reader.stream_dtype
