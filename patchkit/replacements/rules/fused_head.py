"""Trainers that ask their model for log-probs through TRL's own fused head, from TRL 1.15."""

from patchkit.patcher.registry import Sign, VariantRule
from patchkit.replacements.rules import DPO, FUSED_CALL, GRPO, KTO, RLOO, RLOO_SCORES, SFT, UTILS


def _calls(name: str, module: str, function: str, count: int, *signs: Sign) -> VariantRule:
    call = "    out = model(**batch, labels=labels, fused_lm_head=True)\n"
    case = "def f(self, model, batch, labels):\n" + call * count
    return VariantRule(
        name=name,
        feature="head",
        module=module,
        function=function,
        signs=signs,
        when=FUSED_CALL,
        uses=("score_labels",),
        patch=f"""
            @ {count}
            - $model($$inputs, fused_lm_head=True)
            + score_labels(self, $model, $$inputs)

            ! $_.loss
        """,
        matches=(case, case.replace("model(**batch, labels=labels, ", "self.ref_model(\n**batch,\n")),
        near_misses=(
            case + call,
            case + "    return out.loss",
            case.replace("True", "False"),
            case.replace("self, ", ""),
        ),
    )


_HEAD = """
def f(model, temperature, cast_lm_head_to_fp32, outputs):
    def _fused_forward(self, body, ids, support_ids, score_ids):
        x = body.last_hidden_state
        results = _ChunkedLogProbFunction.apply(
            x, w, bias, ids, temperature, 64, final_logit_softcapping, logit_scale, outputs, support_ids, score_ids
        )
        b, c, d, e, f, g = results
        i = load_balancing_loss_func(routing)
        return FusedCausalLMOutput(
            loss=a, log_probs=b, entropy=c, log_sum_sq_probs=d, mean_logits=e, is_top1=f, score_log_probs=g,
            label_mask=h, aux_loss=i,
        ) if fused_lm_head else None
"""

RULES = (
    _calls("grpo-fused", GRPO, "GRPOTrainer._get_per_token_logps_and_entropies", 1),
    _calls("rloo-fused", RLOO, "RLOOTrainer._get_per_token_logps_and_entropies", 1, RLOO_SCORES),
    _calls("dpo-fused", DPO, "DPOTrainer._compute_loss", 3),
    _calls("dpo-reference-fused", DPO, "DPOTrainer.compute_ref_log_probs", 1),
    _calls("sft-fused", SFT, "SFTTrainer.compute_loss", 3),
    _calls("kto-fused", KTO[0], "KTOTrainer._compute_loss", 3),
    _calls("kto-kl-fused", KTO[0], "KTOTrainer._compute_kl_logps", 1),
    _calls("kto-reference-fused", KTO[0], "KTOTrainer.compute_ref_log_probs", 2),
    # Changes nothing. `score_labels` replaces this head, and reads these settings from its closure, so a head
    # that gains an input, an output or a step must stop the rules above.
    VariantRule(
        name="fused-head-interface",
        feature="head",
        module=UTILS,
        function="add_fused_lm_head",
        signs=(Sign("fused_lm_head", True, "this TRL has no fused head"),),
        helper_of=(GRPO, RLOO, DPO, SFT, KTO[0]),
        patch="""
            = $states = $_.last_hidden_state

            (
            = _ChunkedLogProbFunction.apply(
            =     $_, $_, $_, $_, temperature, $_, final_logit_softcapping, logit_scale, outputs, support_ids, score_ids
            = )

            = $logprobs, $entropy, $squares, $mean, $top1, $_ = $_
            |
            = _ChunkedLogProbFunction.apply(
            =     $_, $_, $_, $_, temperature, $_, final_logit_softcapping, logit_scale, outputs
            = )

            = $logprobs, $entropy, $squares, $mean, $top1 = $_
            )

            = $aux = load_balancing_loss_func($$_)

            (
            = FusedCausalLMOutput(
            =     loss=$_, log_probs=$logprobs, entropy=$entropy, log_sum_sq_probs=$squares, mean_logits=$mean,
            =     is_top1=$top1, score_log_probs=$_, label_mask=$_, aux_loss=$aux,
            = )
            |
            = FusedCausalLMOutput(
            =     loss=$_, log_probs=$logprobs, entropy=$entropy, log_sum_sq_probs=$squares, mean_logits=$mean,
            =     is_top1=$top1, label_mask=$_, aux_loss=$aux,
            = )
            )

            ? $states = $_.last_hidden_state[:, :-1]
            ? $states = $states.to($_)
            ? $states = $states.float()
            ! $states = $_
            ? $logprobs.sum()
            ! $logprobs
            ! $entropy
        """,
        matches=(_HEAD,),
        near_misses=(
            _HEAD.replace("score_ids\n", "score_ids, smoothing\n"),
            _HEAD.replace("        results =", "        x = x / 2\n        results ="),
            _HEAD.replace("        i =", "        b = b.clamp(min=-3)\n        i ="),
            _HEAD.replace("aux_loss=i", "aux_loss=2 * i"),
            _HEAD.replace("ids, temperature", "ids, 1.0"),
            _HEAD.replace("aux_loss=i", "aux_loss=i, z_loss=j"),
        ),
    ),
)
