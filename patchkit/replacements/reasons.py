"""Every reason that a rewritten trainer gives for not making a saving, and its row in the report. Imports no torch."""

from typing import Any

from patchkit.engine.reasons import Reason, Why
from patchkit.patcher.reasons import NO_REMEDY, NOT_NEEDED, Expected, Reasons
from patchkit.patcher.report import JOURNAL

__all__ = ["DatasetWhy", "Reason", "TrainerWhy", "Why", "record"]

_DO_WITHOUT = "Change that setting, if you can do without it."
_ONCE = "If preparing is slow, set dataset_num_proc, or tokenize the dataset beforehand."
_PLAIN_DATASET = "Call dataset.with_format(None) first, if you do not need that."
_AUTO = "Use the fast tokenizer that AutoTokenizer loads, unchanged."


class TrainerWhy(Reasons):
    NO_RULE = (
        "patchkit has no rule for {trainer}'s loss. It still gets {gets}",
        "For the other savings, use a trainer that `patchkit check` lists with `head`.",
    )

    # The head
    LOGITS_WANTED = (
        Expected("the logits are asked for, as by compute_metrics or predict"),
        "There is nothing to do, if you need them.",
    )
    LOSS_ON_LOGITS = (
        Expected("{code} needs the model's logits"),
        "Use the trainer's own loss, if you can. In SFT and Trainer, packing and fused layers stay either way.",
    )
    LOSS_TYPE_LOGITS = "in this TRL, loss_type={loss_type!r} reads the logits", "Use TRL 1.15 or later."
    OVERRIDDEN = (
        "{method} is overridden, and patchkit cannot tell what it needs",
        "Keep TRL's own method, and move logging and the like to a callback.",
    )
    SECOND_DERIVATIVE = (
        "{code} may take a second derivative, which the fused head and the fused layer do not have",
        "If it takes none, remove its mention of create_graph, hessian, hvp, vhp or jvp.",
        "head",
    )
    OWN_REFERENCE = (
        Expected("{code} may compare the model with a reference that would round in another way"),
        "Take the reference from the same model with its adapter disabled, under no_grad and with use_cache=False.",
    )
    LABEL_SHAPES = (
        Expected("the batch lacks input_ids, attention_mask or one label for each token"),
        "Have the collator give all three, in one shape.",
    )
    LABEL_PAD = "label_pad_token_id is not -100", "Leave it at -100."
    LABELS_DIFFER = (
        "the labels differ from the input_ids, which the NLL term scores",
        "Make each label its token's id, or -100.",
    )
    SHIFT_LABELS = "the model ignores shift_labels, which SFT's accuracy reads", "Have the collator give labels alone."
    LOSS_INPUTS = (
        Expected("the batch has {names}, which may enter the model's loss"),
        "If the model does not need that, leave it out of the batch.",
    )
    RETURNS_TUPLE = Expected("the model returns a tuple"), "Set return_dict=True in its config."
    NO_PROMPT = Expected("truncation has left no prompt"), "Raise max_length."
    TRL_FORWARD = (
        "the model's forward is not the one that TRL installs",
        "Do not replace or wrap model.forward once the trainer is built.",
    )
    TRL_HEAD_ONLY = "the loss needs {names}, which only TRL's own head gives", "Turn off the option that asks for it."
    TUNER_LOSS = "PEFT's {tuner} may add to the model's loss", "Use LoRA, or loss_type='nll'."
    SHARED_TEACHER = (
        "the student shares modules with the teacher, whose turn puts them in evaluation mode",
        "Load the teacher as a separate model.",
    )
    DIVERGENCE = (
        "generalized_jsd_loss is not a sum over the labelled tokens with plain numbers for options",
        "Give it labels, numbers for beta and temperature, and its default reduction.",
    )

    # What GRPO's and RLOO's loss allows
    UNKNOWN_LOSS = (
        "the loss uses {names}, which patchkit does not know",
        "Turn that off, or try a newer patchkit.",
        "skip-zero",
    )
    LOSS_TRIAL = (
        "tried on a small batch, the loss fails or {fault}",
        "Use an unmodified TRL, in a release that patchkit supports.",
    )
    SHARED_DROPOUT = (
        Expected("dropout is on, and the loss may not be a sum over rows"),
        "Set disable_dropout=True, or lora_dropout=0.",
    )
    COUPLED_ROWS = Expected("{term} depends on the rest of its micro-batch"), _DO_WITHOUT
    EVERY_ROW = Expected("{term} can give every row a gradient"), _DO_WITHOUT
    ROPE_WIDTH = Expected("RoPE's scaling depends on each micro-batch's width"), NO_REMEDY
    SPANS_STEPS = (
        Expected("the micro-batches belong to different optimizer steps"),
        "Make steps_per_generation equal to gradient_accumulation_steps.",
    )
    SOME_IMAGES = (
        Expected("some rows have no image, and moving them could change which micro-batches run the vision encoder"),
        NO_REMEDY,
    )
    IMAGE_POSITIONS = Expected("the model gives an image positions that depend on the rows before it"), NO_REMEDY
    ONE_TOKEN = Expected("only this rank's completions are all one token long"), NOT_NEEDED


class DatasetWhy(Reasons):
    DATASET_STREAM = (
        Expected("a stream is prepared a row at a time, as it is read"),
        "Load the dataset without streaming, if it fits on disk.",
    )
    DATASET_BATCHED = Expected("TRL already does this a batch at a time"), NOT_NEEDED
    DATASET_INDEX = Expected("the dataset has a search index"), "Call dataset.drop_index first."
    DATASET_FORMAT = Expected("the dataset has the {format} format"), _PLAIN_DATASET
    DATASET_FUNCTION = Expected("preparing a row calls `{name}`, which is not part of TRL"), _ONCE
    DATASET_TRANSFORM = Expected("the dataset's transform uses `{name}`, which is not part of TRL"), _PLAIN_DATASET
    DATASET_COLUMNS = Expected("the dataset's transform is for chosen columns"), _PLAIN_DATASET
    DATASET_MEDIA = Expected("under a transform, a whole batch of images or sounds would be decoded at once"), _ONCE
    DATASET_TRANSFORMED_FILTER = Expected("TRL filters rows that a transform has changed"), _ONCE
    DATASET_FILTER = "the rows are filtered by a test that patchkit does not know", _ONCE
    DATASET_ARGUMENT = "the dataset's map or filter is given {argument}, which patchkit does not know", _ONCE
    DATASET_CLASS = "{name} is a custom dataset class", "Use a plain datasets.Dataset."

    TOKENIZER_PROCESSOR = (
        Expected("a processor takes one row at a time"),
        "For text alone, pass its tokenizer as processing_class.",
    )
    TOKENIZER_SLOW = Expected("{name} is not backed by the `tokenizers` library"), _AUTO
    TOKENIZER_DROPOUT = Expected("the tokenizer has BPE dropout, so equal texts must be encoded apart"), _ONCE
    TOKENIZER_FORKED = (
        Expected("TOKENIZERS_PARALLELISM is on in a child process, where a batch can hang"),
        "Unset TOKENIZERS_PARALLELISM, or dataset_num_proc.",
    )
    TOKENIZER_UNBATCHED = Expected("most rows pad their text, or do more with the tokenizer than encode it"), _ONCE
    TOKENIZER_CLASS = "{name} is a custom tokenizer class", _AUTO
    TOKENIZER_REPLACED = "something has replaced the tokenizer's `{method}`", _AUTO
    TOKENIZER_RENDERER = "{name} renders chats in a way of its own", _ONCE
    TOKENIZER_EFFECTS = "tokenizing a row uses `{name}`, which is not known to be safe to repeat", _ONCE

    IMAGES_FOREIGN = (
        "{code} takes part in decoding or processing the images",
        "Use the library's own processor and collator, and change the images in the dataset beforehand.",
    )
    IMAGES_TOGETHER = (
        Expected("{name} is not known to treat each image alone, with this processor and these options"),
        NO_REMEDY,
    )
    IMAGES_NOT_PILLOWS = Expected("the images are not PIL images"), "Give the column the feature datasets.Image."


def record(feature: str, trainer: Any, stage: str, outcome: Reason | str) -> None:
    """`outcome` is why the feature did not run, or else how it did."""
    JOURNAL.record(feature, type(trainer).__name__, stage, outcome)
