"""Vision-language models, with their own processors: patched trainers against stock ones."""

import contextlib
import functools

import pytest
import torch

from tests.support import extended, with_torchvision

from . import image_scenarios as named
from .contract import (
    BACKEND,
    assert_fused,
    assert_head_ran,
    assert_same_gradients,
    assert_same_training,
    assert_sampled,
    assert_savings,
    error_ratios,
    paths_of,
    stages_of,
    whole,
)
from .launch import Workers, compared
from .ranks import two_checked_ranks, two_cpu_ranks
from .scenarios import FOURTH, NEW, OLD, SCENARIOS, float32_twin
from .test_ranks import assert_in_step

ONCE = "images, each encoded once"


@pytest.fixture(scope="module")
def runs(tmp_path_factory, request):
    """Gives a scenario's results in a mode. One process for each mode and release trains all that are selected."""
    wanted = {}
    for item in request.session.items:
        if item.path == request.path and "runs" in item.fixturenames:
            params = item.callspec.params
            name, release = params["name"], params.get("release", NEW)
            wanted.setdefault((release, "stock"), []).extend([name, params.get("mistake", float32_twin(name))])
            if "mistake" not in params:
                wanted.setdefault((release, params.get("mode", "patched")), []).append(name)
    with contextlib.ExitStack() as stack:
        workers = {}

        def result(mode, name, release=NEW):
            for key in {(release, "stock"), (release, mode)} - workers.keys():
                ranks = [{"TRITON_INTERPRET": 1} if key[1] == "interpreted" else {}]
                arguments = release, key[1].replace("interpreted", "patched"), dict.fromkeys(wanted[key]), ranks
                workers[key] = stack.enter_context(
                    Workers(tmp_path_factory.mktemp(key[1]), *arguments, with_torchvision())
                )
            return workers[release, mode].result(name)

        yield result


def assert_encoded_once(patched, scenario):
    """In every pass, and for all the rows of a group or a pair together."""
    rows = {"GRPO": 4, "RLOO": 4, "DPO": 2}.get(scenario.trainer, 1)
    assert {stage for stage, _, detail in paths_of(patched, "packing") if detail == ONCE} >= stages_of(scenario)
    encoded, images = patched["tokens"]["encoded"], patched["tokens"]["images"]
    assert 0 < encoded < images and rows * encoded <= images


def assert_all_ran(patched, scenario, backend=BACKEND):
    assert_head_ran(patched, scenario, backend)
    assert_savings(patched, scenario)
    assert_sampled(patched, scenario)
    for feature in ("packing",) if scenario.trainer == "SFT" else ("packing", "shared-prompt"):
        paths = paths_of(patched, feature)
        assert all(status == "ran" for _, status, _ in paths), paths  # and not just for the batches without images
    if backend == "triton":
        assert_fused(patched, scenario)
    if scenario.rows != "text":
        assert_encoded_once(patched, scenario)


@pytest.mark.parametrize(
    ("release", "name"),
    [
        *((NEW, name) for name in named.USUAL + named.TEXT),
        *(extended(NEW, name) for name in named.FURTHER + named.FURTHER_TEXT),
        *(extended(release, name) for release in (OLD, FOURTH) for name in named.OLDER),
    ],
)
def test_float32(runs, release, name):
    patched, stock = runs("patched", name, release), runs("stock", name, release)
    assert_same_training(patched, stock)
    assert all(whole(step).any() for step in stock["gradients"])
    assert_all_ran(patched, SCENARIOS[name])


@pytest.mark.parametrize("name", ["images-grpo-replayed-llava-projector-unchecked"])
def test_where_only_tied_groups_have_images_the_projector_has_a_gradient_of_zero(runs, name):
    for mode in "patched", "stock":
        steps = [[x for label, x in step.items() if "projector" in label] for step in runs(mode, name)["gradients"]]
        assert [[bool(x.any()) for x in step] for step in steps] == [[True] * 4, [False] * 4, [True] * 4]


@pytest.mark.parametrize("name", ["images-dpo-gemma4-full"])
def test_a_step_without_images_leaves_the_tower_no_gradient(runs, name):
    for mode in "patched", "stock":
        assert [any("vision" in label for label in step) for step in runs(mode, name)["gradients"]] == [
            True,
            True,
            False,
        ]


@pytest.mark.extended
@pytest.mark.parametrize(("name", "mistake"), named.MISTAKES)
def test_a_mistake_moves_the_gradient_far_beyond_the_bound(runs, name, mistake):
    right, wrong = (runs("stock", each)["gradients"][0] for each in (name, mistake))
    floor = 1e-6 * whole(right).norm()
    assert any(
        (wrong[key] - x).norm() > 100 * (1e-4 * x.norm() + floor) for key, x in right.items() if "language" in key
    )


@pytest.mark.extended
@pytest.mark.parametrize("name", named.HALVES)
def test_bfloat16(runs, name):
    patched = runs("patched", name)
    assert_all_ran(patched, SCENARIOS[name])
    assert max(error_ratios(patched, runs("stock", name), runs("stock", float32_twin(name)))) <= 1.5


@pytest.mark.extended
@pytest.mark.skipif(torch.cuda.is_available(), reason="on a GPU every scenario runs the Triton kernels")
@pytest.mark.parametrize(("mode", "name"), [("interpreted", name) for name in named.INTERPRETED])
def test_through_the_triton_interpreter(runs, mode, name):
    patched = runs(mode, name)
    assert_same_training(patched, runs("stock", name))
    assert_all_ran(patched, SCENARIOS[name], "triton")


@pytest.mark.parametrize("name", named.OTHER_MEDIA)
def test_video_audio_and_cross_attention_stay_padded_with_a_reason(runs, name):
    patched = runs("patched", name)
    assert_same_training(patched, runs("stock", name))
    assert set(paths_of(patched, "packing")) == {
        (stage, "declined", "other-inputs") for stage in ("training", "no-grad")
    }


@pytest.mark.extended
@pytest.mark.parametrize("name", [named.SAMPLED_VIDEO])
def test_generate_samples_from_a_video(runs, name):
    patched = runs("patched", name)
    assert_same_training(patched, runs("stock", name))
    assert_sampled(patched, SCENARIOS[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", [named.MISALIGNED])
def test_token_types_that_mark_padding_stay_padded(runs, name):
    patched = runs("patched", name)
    assert_same_training(patched, runs("stock", name))
    assert ("training", "declined", "image-layout") in paths_of(patched, "packing")


@pytest.mark.extended
@pytest.mark.parametrize("name", [named.STOCK_FAILS])
def test_stocks_grpo_cannot_sample_for_prompts_with_images_and_without_at_once(runs, name):
    for mode in "patched", "stock":
        with pytest.raises(AssertionError, match=r"TypeError: .*NoneType"):
            runs(mode, name)


@pytest.fixture(scope="module")
def on_two_ranks(tmp_path_factory):
    """Gives the results of the sharded scenarios, or of the replicated ones."""

    @functools.cache
    def trained(is_sharded):
        names = [*named.SHARDED, named.LONE_HEAD] if is_sharded else named.REPLICATED
        ranks = two_checked_ranks if is_sharded else two_cpu_ranks
        return compared(tmp_path_factory, names, ranks, paths=with_torchvision())

    return trained


@pytest.mark.extended
@pytest.mark.parametrize("name", named.REPLICATED + named.SHARDED)
def test_on_two_ranks(on_two_ranks, name):
    results = on_two_ranks(name in named.SHARDED)
    assert_in_step(results, name)
    for patched in results["patched"][name]:
        assert_encoded_once(patched, SCENARIOS[name])


@pytest.mark.extended
@pytest.mark.parametrize("name", [named.LONE_HEAD])
def test_a_head_that_is_sharded_alone(on_two_ranks, name):
    """There TRL 1.20's own head gives a wrong gradient, so the yardstick is stock under DDP."""
    patched, stock = on_two_ranks(True)["patched"][name][0], on_two_ranks(False)["stock"][name.replace("-fsdp", "")][0]
    assert_same_gradients(patched, stock)
    assert_encoded_once(patched, SCENARIOS[name])
