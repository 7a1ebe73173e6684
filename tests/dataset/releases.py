"""The cases that each release of TRL gets, and the passes that it has for them."""

from dataclasses import replace

from tests.dataset.cases import ARRAYS, BATCHES, CASES, MASKS, TOKENIZED


def _without_labels(names):
    """These releases build labels in the collator, and truncate in Arrow by themselves."""
    return {
        name: replace(CASES[name], passes=tuple(how for how in CASES[name].passes if how != ARRAYS))
        for name in names.split()
    }


# Their dataset has TRL's transform, in place of any format, and their tokenizing function closes over the trainer.
_TRANSFORMED = _without_labels(
    "text text-and-messages sharegpt chat-pairs masks tools null-fields null-fields-beside-text other-columns workers"
) | {
    "pairs-that-merge": replace(CASES["pairs-that-merge"], passes=(BATCHES, TOKENIZED)),
    "torch-format": replace(CASES["torch-format"], passes=(BATCHES, TOKENIZED)),
    "images": replace(CASES["images"], passes=("dataset-media",)),
    "packed": replace(CASES["chat"], passes=(TOKENIZED,), config=MASKS | {"packing": True}),
    "no-limit": replace(CASES["no-limit"], passes=(TOKENIZED,)),
}
_TRANSFORMERS_4 = _without_labels(
    """
    two-batches too-long truncates-without-a-limit tokenizer-truncates-some leftover-settings split-special-tokens
    replaced-method replaced-inner-method first-error-wins warning-before-error encoding-error formatting spawned
    """
)
_SUBSETS = {
    "0.24.0": _TRANSFORMED | _TRANSFORMERS_4,
    "0.29.1": _TRANSFORMED | _without_labels("tools-as-text"),
    "1.14.2": {name: CASES[name] for name in ("text", "masks", "pairs-that-merge", "chat-pairs-that-differ")},
}


def cases_of(release):
    return _SUBSETS.get(release, CASES)
