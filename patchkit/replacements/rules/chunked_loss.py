"""SFT's chunked cross-entropy, from TRL 1.4 to 1.14. These rules change nothing.

`scoring_model` replaces the chunked forward, so that forward's loss must still be a plain mean of negative
log-probs, plus the balancing loss.
"""

from functools import partial

from patchkit.patcher.registry import Sign, VariantRule
from patchkit.replacements.rules import FUSED_CALL, SFT

_CHUNKED = Sign('"chunked_nll"', True, "this SFT has no chunked cross-entropy")
_UNFUSED = Sign(FUSED_CALL, False, "this SFT uses TRL's fused head")
_rule = partial(VariantRule, feature="head", module=SFT, signs=(_CHUNKED, _UNFUSED))

_CHUNK = """
def _chunk(h, w, y):
    x = h.float() @ w.float().t()
    lp = F.log_softmax(x, dim=-1)
    nll = F.nll_loss(lp, y, ignore_index=-100, reduction="sum")
    return nll, hits, entropy
"""

_SUM = """
def f(num_items_in_batch):
    total = total + part
    if num_items_in_batch is None:
        total = total / valid
    else:
        total = total / num_items_in_batch
    return total, hits, entropy, valid
"""

_FORWARD = """
def f(model):
    def _chunked_ce_forward(self):
        total, hits, entropy, valid = _chunked_cross_entropy_loss(
            x, logit_scale=logit_scale, final_logit_softcapping=final_logit_softcapping
        )
        total = total + weight * aux.to(total.device)
        return _ChunkedCELMHeadOutput(loss=total, logits=None)
"""

RULES = (
    _rule(
        name="sft-chunked-term",
        function="_chunk",
        patch="""
            (
            = $logits = $_.float() @ $_.float().t()
            |
            = $logits = ($_ @ $_.to($_.dtype).t()).float()
            )

            = $logprobs = F.log_softmax($logits, dim=-1)
            (
            = $loss = F.nll_loss($logprobs, $_, ignore_index=-100, reduction="sum")
            |
            = $loss = F.nll_loss($logprobs, $_, reduction="sum")
            )
            = return $loss, $_, $_

            ? $logits = $logits + $_.float()
            ? $logits = $logits * logit_scale
            ? $logits = final_logit_softcapping * torch.tanh($logits / final_logit_softcapping)
            ? $logits.argmax(dim=-1)
            ! $logits
            ! $loss
        """,
        matches=(_CHUNK,),
        near_misses=(
            _CHUNK.replace("(x, dim", "(x / 2, dim"),
            _CHUNK.replace('"sum"', '"sum", weight=w'),
            _CHUNK.replace("    return", "    nll += z\n    return"),
        ),
    ),
    _rule(
        name="sft-chunked-mean",
        function="_chunked_cross_entropy_loss",
        patch="""
            = $loss = $loss + $_

            = $loss = $loss / $count.?clamp(min=1)

            = $loss = $loss / num_items_in_batch

            ? return $loss, $_, $_, $_
            ? $loss = $_.new_zeros($$_)
            ? $loss = $_ * 0.0
            ? $loss = $loss + $_ * 0.0
            ? $loss.device
            ! $loss
        """,
        matches=(_SUM,),
        near_misses=(
            _SUM.replace("    return", "    total = total + z\n    return"),
            _SUM.replace("/ num_items_in_batch", "/ rows"),
        ),
    ),
    _rule(
        name="sft-chunked-forward",
        function="_patch_chunked_ce_lm_head",
        patch="""
            = $loss, $_, $_, $_ = _chunked_cross_entropy_loss(
            =     $$_, logit_scale=logit_scale, final_logit_softcapping=final_logit_softcapping
            = )

            = $loss = $loss + $_ * $_.to($loss.device)

            = _ChunkedCELMHeadOutput(loss=$loss, logits=None, $$_)
            ! $loss
        """,
        matches=(_FORWARD,),
        near_misses=(
            _FORWARD.replace("        return", "        total = total * 2\n        return"),
            _FORWARD.replace("logits=None", "logits=x"),
        ),
    ),
)
