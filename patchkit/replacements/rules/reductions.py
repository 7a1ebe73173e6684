"""The part of a patch that takes lazy logits to log-probs, which are zero outside a mask."""

from patchkit.replacements.rules import either

READERS = ("read_logprobs", "read_logprobs_and_entropy")


def masked_logprobs(result: str, logits: str, mask: str, *spellings: str) -> str:
    """`result` is a new metavariable. The labels may have any of the `spellings`."""
    forms = [
        f"""
    - {result} = selective_log_softmax({logits}, {labels}.?contiguous())
    + {result} = read_logprobs({logits}, {labels})
    ~ {result}
    = {result}[{mask} == 0] = 0.0
        """
        for labels in spellings
    ]
    masked = f"{logits}, {spellings[0]}, row_mask={mask}"
    return either(
        *forms,
        f"""
    - selective_log_softmax({masked})
    + read_logprobs({masked})
        """,
        f"""
    - selective_log_softmax_and_entropy({masked}, entropy_requires_grad=False)
    + read_logprobs_and_entropy({masked}, entropy_requires_grad=False)
        """,
    )
