"""Every reason that a rewritten trainer gives for not making a saving, and its row in the report. Imports no torch."""

from typing import Any

from patchkit.engine.reasons import Reason, Why
from patchkit.patcher.reasons import Expected, Reasons
from patchkit.patcher.report import JOURNAL

__all__ = ["DatasetWhy", "Reason", "TrainerWhy", "Why", "record"]


class TrainerWhy(Reasons):
    # The head
    LOGITS_WANTED = Expected("the caller asks for the logits")
    LOSS_ON_LOGITS = Expected("{code} calls the model for its logits")
    LOSS_TYPE_LOGITS = "in this TRL, loss_type={loss_type!r} reads the logits"
    OVERRIDDEN = "{method} is overridden, and patchkit cannot tell what it needs"
    SECOND_DERIVATIVE = "{code} may take a second derivative, which the fused head and the fused layer do not have"
    OWN_REFERENCE = Expected("{code} may compare the model with a reference that would round in another way")
    LABEL_SHAPES = Expected("the batch does not have its ids and mask, with one label for each position")
    LABEL_PAD = "label_pad_token_id is not -100"
    LABELS_DIFFER = "the labels differ from the input_ids, which the NLL term scores"
    SHIFT_LABELS = "the model ignores shift_labels, which SFT's accuracy reads"
    LOSS_INPUTS = Expected("the batch has {names}, which may enter the model's loss")
    RETURNS_TUPLE = Expected("the model returns a tuple")
    NO_PROMPT = Expected("truncation has left no prompt")
    TRL_FORWARD = "the model's forward is not the one that TRL installs"
    TRL_HEAD_ONLY = "only TRL's head supports {names}"
    TUNER_LOSS = "PEFT's {tuner} may add to the model's loss"
    SHARED_TEACHER = "the student shares modules with the teacher, whose turn changes their mode"
    DIVERGENCE = "generalized_jsd_loss is not a sum over the labelled tokens with plain numbers for options"

    # What GRPO's and RLOO's loss allows
    UNKNOWN_LOSS = "the loss uses {names}, which patchkit does not know"
    LOSS_TRIAL = "tried on a small batch, the loss fails or {fault}"
    SHARED_DROPOUT = Expected("dropout is on, and the loss may not be a sum over rows")
    COUPLED_ROWS = Expected("{term} depends on the rest of its micro-batch")
    EVERY_ROW = Expected("{term} can give every row a gradient")
    ROPE_WIDTH = Expected("RoPE's scaling depends on each micro-batch's width")
    SPANS_STEPS = Expected("the micro-batches belong to different optimizer steps")
    SOME_IMAGES = Expected("some rows have no image, and moving them could change which micro-batches run the tower")
    IMAGE_POSITIONS = Expected("the model gives an image positions that depend on the rows before it")
    ONE_TOKEN = Expected("only this rank's completions are all one token long")


class DatasetWhy(Reasons):
    DATASET_STREAM = Expected("a stream is prepared a row at a time, as it is read")
    DATASET_BATCHED = Expected("it is batched already")
    DATASET_INDEX = Expected("the dataset has a search index")
    DATASET_FORMAT = Expected("the dataset has the {format} format")
    DATASET_FUNCTION = Expected("it uses `{name}`, which is not part of TRL")
    DATASET_TRANSFORM = Expected("the dataset's transform uses `{name}`, which is not part of TRL")
    DATASET_COLUMNS = Expected("the dataset's transform is for chosen columns")
    DATASET_MEDIA = Expected("under a transform, a whole batch of images or sounds would be decoded at once")
    DATASET_TRANSFORMED_FILTER = Expected("the test is of transformed rows")
    DATASET_FILTER = "it filters rows by an unknown test"
    DATASET_ARGUMENT = "a pass over the dataset is given {argument}"
    DATASET_CLASS = "{name} is a custom dataset class"

    TOKENIZER_PROCESSOR = Expected("a processor takes one row at a time")
    TOKENIZER_SLOW = Expected("{name} is not backed by the `tokenizers` library")
    TOKENIZER_DROPOUT = Expected("the tokenizer samples, so equal texts must be encoded apart")
    TOKENIZER_FORKED = Expected("TOKENIZERS_PARALLELISM is on in a child process, where a batch can hang")
    TOKENIZER_UNBATCHED = Expected("most rows pad their text, or do more with the tokenizer than encode it")
    TOKENIZER_CLASS = "{name} is a custom tokenizer class"
    TOKENIZER_REPLACED = "something has replaced the tokenizer's `{method}`"
    TOKENIZER_RENDERER = "{name} renders chats in a way of its own"
    TOKENIZER_EFFECTS = "tokenizing a row uses `{name}`, which is not known to be safe to repeat"

    IMAGES_FOREIGN = "{code} takes part in decoding or processing the images"
    IMAGES_TOGETHER = Expected("{name} is not known to treat each image alone, with this processor and these options")
    IMAGES_NOT_PILLOWS = Expected("the images are not Pillow's")


def record(feature: str, trainer: Any, stage: str, outcome: Reason | str) -> None:
    """`outcome` is why the feature did not run, or else how it did."""
    JOURNAL.record(feature, type(trainer).__name__, stage, outcome)
