"""Online DPO."""

from patchkit.replacements.rules import ONLINE_DPO, head_rules

_FORWARD = """
def f(self, model, prompt_ids, completion_ids, kw):
    ids = torch.cat((prompt_ids, completion_ids), dim=1)
    out = model(ids, **kw)
    n = prompt_ids.size(1)
    a = n - 1 if n > 0 else 0
    b = -1 if n > 0 else None
    x = out.logits[:, a:b]
    return torch.take_along_dim(x.log_softmax(dim=-1), completion_ids.unsqueeze(-1), dim=2).squeeze(-1)
"""

_STEP = """
def f(self, model, ids, keep):
    lp = self._forward(model, prompts, prompt_mask, ids, keep)
    ordered = lp[order]
    ordered_ref = ref[order]
    padding = ~keep.bool()
    ordered_padding = padding[order]
    gaps = (ordered * ~ordered_padding).sum(1) - (ordered_ref * ~ordered_padding).sum(1)
    loss = gaps.mean()
    kl = lp - ref
    entropy = -lp.sum(1).mean()
    self.accelerator.backward(loss)
"""

RULES = (
    head_rules(ONLINE_DPO)(
        name="online-dpo-logits",
        function="OnlineDPOTrainer._forward",
        uses=("score_online", "read_logprobs"),
        patch="""
            = $ids = torch.cat((prompt_ids, completion_ids), dim=1)
            (
            - $outputs = model($ids, **$kwargs)
            + $outputs = score_online(self, model, completion_ids.size(1), $ids, **$kwargs)
            |
            - $outputs = model($ids, attention_mask=$mask)
            + $outputs = score_online(self, model, completion_ids.size(1), $ids, attention_mask=$mask)
            )
            = $length = prompt_ids.size(1)
            = $start = $length - 1 if $length > 0 else 0
            (
            = $stop = -1 if $length > 0 else None
            = $logits = $outputs.logits[:, $start:$stop]
            |
            = $logits = $outputs.logits[:, $start:-1]
            )
            - torch.take_along_dim($logits.log_softmax(dim=-1), completion_ids.unsqueeze(-1), dim=2).squeeze(-1)
            + read_logprobs($logits, completion_ids)

            ! $outputs
            ! $logits
        """,
        matches=(_FORWARD,),
        near_misses=(
            _FORWARD.replace("    return", "    x = x / self.temperature\n    return"),
            _FORWARD.replace("n - 1 if", "n if"),
        ),
    ),
    # Changes nothing. `score_online` leaves padding at 0, so only diagnostics may read it.
    head_rules(ONLINE_DPO)(
        name="online-dpo-masking",
        function="OnlineDPOTrainer.training_step",
        patch="""
            = $logprobs = self._forward(model, $_, $_, $_, $mask, $$_)
            = $ordered = $logprobs[$order]
            = $ordered_reference = $reference[$order]
            = $padding = ~$mask.bool()
            = $ordered_padding = $padding[$order]
            = $ordered * ~$ordered_padding
            = $ordered_reference * ~$ordered_padding
            = $loss = $_.mean()
            = $_ = $logprobs - $reference
            = $_ = -$logprobs.sum(1).mean()

            = self.accelerator.backward($loss, $$_)

            ? $logprobs.device
            ? $reference = self._forward($$_)
            ? $loss = $loss.mean()
            ? $loss.detach()
            ? amp.scale_loss($loss, $_)
            ! $logprobs
            ! $reference
            ! $ordered
            ! $ordered_reference
            ! $loss
        """,
        matches=(_STEP,),
        near_misses=(
            _STEP.replace("ordered * ~ordered_padding", "ordered"),
            _STEP.replace("ordered_ref * ~ordered_padding", "ordered_ref"),
            _STEP.replace("    self.acc", "    loss = loss + kl.mean()\n    self.acc"),
        ),
    ),
)
