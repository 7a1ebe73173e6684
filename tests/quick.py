"""What `tools/test --quick` runs: a cross-section that takes two cores under five minutes.

An entry is a folder, a file, a test or one case, under tests/. A `*` after the `::` stands for any text. An entry that
names nothing fails every run, quick or not.
"""

from tests.support import RELEASES

NEW = RELEASES[0]
SCENARIOS = "grpo grpo-plain grpo-plain-on-policy-lora rloo dpo dpo-lora sft sft-packed trainer kto orpo gkd reward"

QUICK = (
    # The patcher and the rules.
    "patcher/test_cache.py::test_the_key_*",
    "patcher/test_import_hook.py",
    "patcher/test_patch_language.py",
    "patcher/test_properties.py",
    "patcher/test_registry.py",
    "patcher/test_report.py",
    "test_rules.py",
    "test_reasons.py",
    "releases/test_parameters.py",
    # The commands.
    "test_cli.py::test_check",
    "test_cli.py::test_diff_of_one_module_one_feature_or_as_counts",
    "cli/test_contract.py",
    "cli/test_recorder.py",
    "cli/test_run.py",
    "cli/test_verify.py::test_the_examples_with_loops_of_their_own",
    # Each family of kernels.
    "kernels/test_attention.py",
    "kernels/test_cross_entropy.py",
    "kernels/test_decode.py",
    "kernels/test_distillation.py::test_matches_float64",
    "kernels/test_grpo.py::test_*_option_by_option[*dapo]",
    "kernels/test_head.py::test_float32_matches_float64",
    "kernels/test_layers.py",
    "kernels/test_logits.py",
    "kernels/test_preference.py",
    # The engine.
    "kernels/test_layer_parts.py",
    "trainers/test_allow_lists.py",
    "trainers/test_fused_layer.py::test_the_fused_layer",
    "trainers/test_fused_layer.py::test_a_part_with_no_fused_form_*",
    "trainers/test_hybrids.py::test_changing_one_row_*",
    "trainers/test_packing.py",
    "trainers/test_planner.py",
    "trainers/test_score.py",
    "sampler/test_options.py::test_in_torch",
    "sampler/test_models.py::test_as_a_graph_*",
    # Patched against stock.
    *(f"trainers/test_parity.py::test_float32[{NEW}-{name}]" for name in SCENARIOS.split()),
    *(f"trainers/test_parity.py::test_half_precision[{NEW}-{name}]" for name in ("grpo-bf16", "sft-lora-bf16")),
    f"trainers/test_image_parity.py::test_float32[{NEW}-images-grpo-qwen3-vl-full]",
    "trainers/test_foreign_code.py::test_each_kind_*[*_hook]",
    "dataset/test_parity.py::test_a_user_sees_what_stock_shows",
)
