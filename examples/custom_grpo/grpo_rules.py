"""Two rules that put registry entries into `grpo_loop`: a function, and a source string."""

import patchkit

patchkit.RL_REPLACEMENTS.add_rule(
    patchkit.Rule(
        name="my-logprobs",
        feature="my-grpo",
        module="grpo_loop",
        function="token_logprobs",
        uses=("selective_log_softmax",),
        patch="""
            - $logits.log_softmax(dim=-1).gather(-1, $ids[..., None]).squeeze(-1)
            + selective_log_softmax($logits, $ids)
        """,
    )
)
patchkit.RL_REPLACEMENTS.add_rule(
    patchkit.Rule(
        name="my-loss",
        feature="my-grpo",
        module="grpo_loop",
        function="policy_loss",
        uses=("grpo_compute_loss_slow",),
        patch="""
            - clipped_loss($logprobs, $advantages, $old, $reference)
            + grpo_compute_loss_slow(
            +     $logprobs, $advantages, old_logprobs=$old, ref_logprobs=$reference,
            +     loss_type="grpo", beta=KL_WEIGHT, epsilon_low=CLIP,
            + )[0]
        """,
    )
)
