"""TRL's `selective_log_softmax` itself, which reaches every trainer that calls it. The stock code stays below ours."""

from functools import partial

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import UTILS

_OWN_KERNEL = "_fused_logprob_entropy($$_)"

_TORCH_CASE = """
import torch
def f(logits, index):
    flat = index.ndim == logits.ndim - 1
    if flat:
        index = index.unsqueeze(-1)
    if logits.dtype in [torch.float32]:
        picked = torch.gather(logits, dim=-1, index=index)
        totals = torch.stack([torch.logsumexp(row, dim=-1) for row in logits])
        result = picked - totals.unsqueeze(-1)
    return result
"""

_KERNEL_CASE = """
import torch
def f(logits, index, temperature, row_mask):
    if on_gpu:
        result, _ = _fused_logprob_entropy(logits, index, temperature=temperature, row_mask=row_mask)
        return result
"""


def _early_return(statement: str) -> str:
    return f"""- {statement}
            + fused = None if torch.compiler.is_compiling() else fused_log_softmax(logits, index, rounded=True)
            + if fused is not None:
            +     return fused
            + {statement}"""


_rule = partial(Rule, feature="head", module=UTILS, function="selective_log_softmax", uses=("fused_log_softmax",))
RULES = (
    _rule(
        name="log-softmax",
        when="$_",
        unless=_OWN_KERNEL,
        patch=f"""
            (
            {_early_return("$squeeze = index.ndim == logits.ndim - 1")}

            = $selected = torch.gather(logits, dim=-1, index=index)
            = $totals = torch.stack([torch.logsumexp($row, dim=-1) for $row in logits])
            = $result = $selected - $totals.unsqueeze(-1)
            |
            {_early_return("$selected = torch.gather(logits, dim=-1, index=index.unsqueeze(-1)).squeeze(-1)")}
            = $totals = torch.stack([torch.logsumexp($row, dim=-1) for $row in logits])
            = $result = $selected - $totals

            {_early_return("$result = []")}
            )

            = return $result

            ? logits.dtype
            ? zip(logits, index, $$_)
            ? index = index.unsqueeze(-1)
            ? $result = []
            ? $result.append($_)
            ? $result = torch.stack($result)
            ? $result = $result.squeeze(-1)
            ! $result
            ! logits
            ! index
        """,
        matches=(_TORCH_CASE,),
        near_misses=(
            _TORCH_CASE.replace("    if logits", "    logits = logits / temperature\n    if logits"),
            _TORCH_CASE.replace("    return", "    result = result * mask\n    return"),
        ),
    ),
    _rule(
        name="log-softmax-kernel",
        when=_OWN_KERNEL,
        patch="""
            - $result, $entropy = _fused_logprob_entropy(logits, index, temperature=temperature, row_mask=row_mask)
            + compiling = torch.compiler.is_compiling()
            + $result = None if compiling else fused_log_softmax(logits, index, temperature, row_mask)
            + if $result is None:
            +     $result, $entropy = _fused_logprob_entropy(logits, index, temperature=temperature, row_mask=row_mask)

            ! $entropy
        """,
        matches=(_KERNEL_CASE,),
        near_misses=(
            _KERNEL_CASE.replace("row_mask=row_mask", "row_mask=row_mask, softcap=softcap"),
            _KERNEL_CASE.replace("return result", "return result, _"),
        ),
    ),
)
