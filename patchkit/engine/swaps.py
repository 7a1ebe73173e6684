"""What the engine puts in the place of a live model's code, which no rewrite of source shows. Imports no torch.

Each lasts for one scoring or sampling call, for the recomputation of one layer, for one micro-batch of a loss on
logits, or for one call of a loader or a processor, and only in the calling thread. ARRIVAL and GATHERING
last as long as their DeepSpeed engine.
"""

import enum


class Swap(enum.Enum):
    """Its feature, what stands aside, and what runs there."""

    HEAD = "head", "the call of the model's output embeddings", "the fused head (engine/head.py)"
    FORWARD = "head", "the calls of the model and its backbone", "the same, wrapped (engine/run/passes.py)"
    ARRIVAL = "head", "ZeRO's taking of each gradient", "the same, in a fixed order (engine/run/arrival.py)"
    STREAM = "head", "the CUDA stream, until a micro-batch calls the model", "another (engine/ahead.py)"
    BACKBONE = "packing", "the call of the backbone, for a loss on logits", "the same, packed (engine/states.py)"
    ATTENTION = "packing", "the config's attention back end", "packed attention (engine/tokens.py)"
    RECURRENCE = "packing", "a recurrent token mixer's forward", "the same, on padded rows (engine/recurrence.py)"
    CHECKPOINT = "packing", "a layer's checkpoint function", "the same with these swaps, or none (engine/attention.py)"
    NOISE = "packing", "the call of an embedding with NEFTune", "the same, on the padded shape (engine/run/noise.py)"
    IMAGES = "packing", "the model's image encoder", "the same, once for each image (engine/images/features.py)"
    LAYER = "layers", "a decoder layer's forward", "the fused layer, where it has one (engine/layers/fusion.py)"
    MIXER = "layers", "the forward of a layer's attention, MLP or experts", "its fused parts (engine/layers/fusion.py)"
    GATHERING = "head", "ZeRO-3's hooks inside a decoder layer", "the layer's own, for good (engine/model/zero.py)"
    LOOP = "sampling", "the decoding loop inside generate", "the sampler (engine/sample/loop.py)"
    ENCODING = "sampling", "generate's encoding of each row's images", "the prefill's (engine/sample/encoding.py)"
    TOKENS = "sampling", "PEFT's copy of a weight at each step", "one copy (engine/sample/trained_tokens.py)"
    SHARDS = "sampling", "FSDP2's or DeepSpeed's hooks, on whole weights", "nothing (engine/sample/shards.py)"
    RANKS = "sampling", "how generate keeps sharded ranks in step", "the same passes, or none (engine/sample/ranks.py)"
    DECODE = (
        "sampling",
        "the attention back end, and layers and a head that are fused",
        "one step (engine/sample/step.py)",
    )
    DECODER = "dataset", "the decoding of a batch", "each distinct image once (replacements/images/decoding.py)"
    PROCESSOR = "dataset", "an image processor's call", "each distinct image once (replacements/images/processing.py)"

    def __init__(self, feature: str, replaces: str, runs: str) -> None:
        self.feature, self.replaces, self.runs = feature, replaces, runs
