"""SFT where the model computes the loss, by default through TRL's chunked cross-entropy, as in TRL 1.9."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import FUSED_CALL, SFT

_CALL = """
def f(self, model, inputs, return_outputs):
    loss, out = super().compute_loss(model, inputs, return_outputs=True)
"""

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
    Rule(
        name="sft-chunked",
        feature="head",
        module=SFT,
        function="SFTTrainer.compute_loss",
        unless=FUSED_CALL,
        uses=("scoring_model",),
        patch="""
            - super().compute_loss(model, $$arguments)
            + super().compute_loss(scoring_model(self, model), $$arguments)
        """,
        matches=(_CALL,),
        near_misses=(_CALL.replace("(model,", "(self.model,"), _CALL + "    super().compute_loss(model, inputs)"),
    ),
    # These three change nothing. `scoring_model` stands in for the chunked forward, so that forward's loss must still
    # be a plain mean of negative log-probs, plus the balancing loss.
    Rule(
        name="sft-chunked-term",
        feature="head",
        module=SFT,
        function="_chunk",
        when="$_",
        patch="""
            = $logits = $_.float() @ $_.float().t()

            = $logprobs = F.log_softmax($logits, dim=-1)
            = $loss = F.nll_loss($logprobs, $_, ignore_index=-100, reduction="sum")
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
    Rule(
        name="sft-chunked-mean",
        feature="head",
        module=SFT,
        function="_chunked_cross_entropy_loss",
        when="$_",
        patch="""
            = $loss = $loss + $_

            = $loss = $loss / $count

            = $loss = $loss / num_items_in_batch

            ? return $loss, $_, $_, $count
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
    Rule(
        name="sft-chunked-forward",
        feature="head",
        module=SFT,
        function="_patch_chunked_ce_lm_head",
        when="$_",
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
