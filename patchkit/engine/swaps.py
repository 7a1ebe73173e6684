"""What the engine puts in the place of a live model's code, which no rewrite of source shows. Imports no torch.

Each lasts for one scoring call, or for the recomputation of one layer, and only in the calling thread.
"""

import enum


class Swap(enum.Enum):
    """Its feature, what stands aside, and what runs there."""

    HEAD = "head", "the call of the model's output embeddings", "the fused head (engine/head.py)"
    FORWARD = "head", "nothing: the model and its backbone are wrapped", "code that moves results (engine/passes.py)"
    ATTENTION = "packing", "the config's attention back end", "packed attention (engine/packed.py)"
    CHECKPOINT = "packing", "nothing: a layer's checkpoint function is wrapped", "the same swaps (engine/packed.py)"
    LAYER = "layers", "a decoder layer's forward", "the fused layer (engine/layers/fusion.py)"
    MIXER = "layers", "the forward of a layer's attention or MLP", "its fused parts (engine/layers/fusion.py)"

    def __init__(self, feature: str, replaces: str, runs: str) -> None:
        self.feature, self.replaces, self.runs = feature, replaces, runs
