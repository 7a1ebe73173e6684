"""`patch_all` with the real TRL, in new processes."""

import pytest

from tests.support import RELEASES, extended, python, trl_release


@pytest.mark.parametrize("release", [RELEASES[0], extended(RELEASES[1])])
def test_it_takes_effect_on_a_trainer_that_already_exists(release, tmp_path):
    code = f"""
        import trl
        from tests.trainers import tiny
        args = trl.SFTConfig({str(tmp_path)!r}, max_steps=1, bf16=False, use_cpu=True, report_to="none")
        data = tiny.dataset("SFT", 8)
        trainer = trl.SFTTrainer(tiny.model("llama"), args, train_dataset=data, processing_class=tiny.tokenizer())

        import patchkit
        patchkit.patch_all(strict=True)
        trainer.train()
        def calls():
            return {{path.feature: path.calls for path in patchkit.report().paths if path.status == "ran"}}
        assert calls() == {{"head": 1, "packing": 1}}
        for features, expected in [
            (dict(skip="head"), (1, 1)),
            (dict(skip="packing"), (2, 1)),
            (dict(only="shared-prompt"), (3, 2)),
            (dict(only="skip-zero"), (4, 2)),
        ]:
            patchkit.patch_all(**features)
            trainer.train()
            assert (calls()["head"], calls()["packing"]) == expected
    """
    python(code, trl_release(release), forked=True)


def test_sampling_is_switched_by_itself(tmp_path):
    code = f"""
        import trl
        from tests.trainers import tiny
        sizes = dict(max_steps=1, num_generations=4, per_device_train_batch_size=4, max_completion_length=4)
        args = trl.GRPOConfig({str(tmp_path)!r}, bf16=False, use_cpu=True, report_to="none", **sizes)
        data = dict(train_dataset=tiny.dataset("GRPO", 4), processing_class=tiny.tokenizer())
        trainer = trl.GRPOTrainer(tiny.model("llama"), tiny.reward, args, **data)

        import patchkit
        def features_that_run(**features):
            patchkit.patch_all(strict=True, **features)
            before = set(patchkit.report().paths)
            trainer.train()
            return {{path.feature for path in set(patchkit.report().paths) - before if path.status == "ran"}}
        assert features_that_run(only="sampling") == {{"sampling"}}
        assert features_that_run(skip="sampling") & {{"head", "sampling"}} == {{"head"}}
        assert features_that_run() >= {{"head", "sampling"}}
    """
    python(code, forked=True)


def test_a_feature_whose_need_is_skipped_says_so():
    result = python("import patchkit; patchkit.patch_all(only='shared-prompt', skip='packing')")
    assert "shared-prompt stays off: it needs packing" in result.stderr


def test_with_a_warm_cache_it_imports_no_libcst_and_touches_no_gpu():
    python("""
        import patchkit, sys
        patchkit.patch_all(strict=True)
        assert "torch" not in sys.modules
        from trl import DPOTrainer, GRPOTrainer, RLOOTrainer, SFTTrainer
    """)
    python("""
        import patchkit, sys
        patchkit.patch_all()
        from trl import DPOTrainer, GRPOTrainer, RLOOTrainer, SFTTrainer
        import torch
        assert "libcst" not in sys.modules and not torch.cuda.is_initialized()
        applied = {outcome.module for outcome in patchkit.report().rules if outcome.status == "applied"}
        assert len({module for module in applied if module.startswith("trl.")}) == 6
        assert "transformers.trainer" in applied
    """)


def test_the_head_works_without_triton():
    python("""
        import sys
        sys.modules["triton"] = None
        import patchkit, torch
        scores = patchkit.kernels.linear_logprobs(torch.zeros(1, 2), torch.zeros(4, 2), torch.tensor([3]))
        assert torch.allclose(scores.logprobs.exp(), torch.tensor(0.25))
    """)


def test_the_layer_kernels_take_effect_on_a_model_that_already_exists_and_never_on_a_cpu():
    code = """
        import os, torch
        from tests.trainers import tiny
        model, ids = tiny.model("gemma3"), torch.arange(3, 9)[None]
        stock = model(ids).logits

        import patchkit
        patchkit.patch_all(strict=True)
        logits, ran = model(ids).logits, {path.stage for path in patchkit.report().paths}
        if os.environ["TRITON_INTERPRET"] == "1":
            assert ran == {"rms_norm", "rope", "glu"} and torch.allclose(logits, stock, atol=1e-4)
        else:
            assert not ran and torch.equal(logits, stock)
    """
    for interpreted in 0, 1:
        python(code, TRITON_INTERPRET=interpreted)
