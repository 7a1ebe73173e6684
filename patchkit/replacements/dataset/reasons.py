"""Why a pass over a dataset ran as stock. Imports neither torch nor `datasets`."""

from patchkit.patcher.reasons import Expected, Reasons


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
