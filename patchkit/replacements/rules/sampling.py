"""Where TRL samples from a model that it holds. vLLM and continuous batching are other calls, which stay."""

from functools import partial

from patchkit.patcher.registry import Sign, VariantRule
from patchkit.replacements import rules

_CASE = """
def f(self, model, inputs):
    if self.use_vllm:
        return self.llm.generate(inputs, sampling_params=self.parameters)
    if self.is_paged:
        return model.generate_batch(inputs, OPTION=self.option)
    return model.generate(**inputs, OPTION=self.option, disable_compile=True)
"""


def _site(
    name: str,
    homes: tuple[str, ...],
    function: str,
    renamed: str | None = None,
    *,
    caller: str = "self",
    option: str = "generation_config",
    signs: tuple[Sign, ...] = (rules.AT_HOME,),
    when: str | None = None,
) -> VariantRule:
    """`option` is a keyword that tells transformers' `generate` from vLLM's."""
    case = _CASE.replace("OPTION", option)
    return VariantRule(
        name=f"{name}-sampling",
        feature="sampling",
        module=homes[0],
        homes=homes,
        function=function,
        renamed=renamed,
        signs=signs,
        when=when,
        uses=("generate_for",),
        patch=f"""
            - $model.generate($$arguments, {option}=$option)
            + generate_for({caller}, $model, $$arguments, {option}=$option)
        """,
        matches=(case,),
        near_misses=(case.replace("model.generate(", "model.stream("), case.replace("generate_batch", "generate")),
    )


_SCORED, _TURN = "_generate_and_score_completions", "_generate_single_turn"
_in_evaluation = partial(_site, option="do_sample")
_if_defined = partial(_site, when="$_")  # in their early releases, these two sample elsewhere

RULES = (
    _site("grpo", (rules.GRPO,), f"GRPOTrainer.{_SCORED}", f"GRPOTrainer.{_TURN}"),
    _site("rloo", (rules.RLOO,), f"RLOOTrainer.{_SCORED}", f"RLOOTrainer.{_TURN}", signs=(rules.RLOO_SCORES,)),
    _site("online-dpo", rules.ONLINE_DPO, "OnlineDPOTrainer._generate"),
    _site("gkd", rules.GKD, "GKDTrainer.generate_on_policy_outputs", caller='"GKDTrainer"'),  # a static method
    _site(
        "distillation", rules.DISTILLATION, "DistillationTrainer._generate_with_model", f"DistillationTrainer.{_TURN}"
    ),
    _site("gold", (rules.GOLD,), "GOLDTrainer.generate_on_policy_outputs"),
    _site("iw-opd", (rules.IW_OPD,), "IWOPDTrainer._generate_with_model"),
    _if_defined("sdft", (rules.SDFT,), "SDFTTrainer._generate_transformers"),
    _if_defined("sdpo", (rules.SDPO,), "SDPOTrainer._generate_transformers"),
    _in_evaluation("orpo", rules.ORPO, "ORPOTrainer.generate_from_model"),
    _in_evaluation("cpo", rules.CPO, "CPOTrainer.generate_from_model"),
    _site("callback", (rules.CALLBACKS,), "_generate_completions", caller='"callbacks"', signs=()),
)
