"""The real TRL, with `patch_all()` at each point of a script, on a machine with no GPU and no Triton."""

import pickle

import pytest
import torch

from tests.support import run

ORDERS = ["first", "between", "after", "trainers exist"]


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    folder = tmp_path_factory.mktemp("orders")
    run(["-m", "tests.trainers.orders", folder], CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS=1)
    return {path.stem: pickle.loads(path.read_bytes()) for path in folder.glob("*.pickle")}


def savings(result):
    applied = {(rule["rule"], rule["module"]) for rule in result["report"]["rules"] if rule["status"] == "applied"}
    paths = result["report"]["paths"]
    return applied, {(p["trainer"], p["feature"]) for p in paths if p["status"] == "ran" and p["feature"] != "dataset"}


@pytest.mark.parametrize("order", ORDERS)
def test_every_order_takes_full_effect_and_trains_as_stock(results, order):
    applied, ran = savings(results[order])
    assert (applied, ran) == savings(results["first"])
    assert ran >= {(f"{name}Trainer", feature) for name in ("SFT", "DPO", "GRPO") for feature in ("head", "packing")}
    gradients = [results[name]["gradients"] for name in (order, "first", "stock")]
    assert len(gradients[0]) == 3
    for ours, first, stock in zip(*gradients, strict=True):
        assert torch.equal(ours, first) and (ours - stock).norm() < 1e-4 * stock.norm()


@pytest.mark.parametrize("order", [*ORDERS, "disabled"])
def test_no_config_field_signature_variable_or_torch_flag_changes(results, order):
    ours, stock = (results[name]["settings"] for name in (order, "stock"))
    for part in stock:
        assert ours[part] == stock[part], part
    assert ours["GRPO"]["beta"] == 0.1 and not ours["trained"]["is_initialized"]


def test_disabled_is_bit_identical_to_stock(results):
    assert results["disabled"]["report"] == {"rules": [], "paths": [], "swaps": [], "tokens": {}, "seconds": {}}
    pairs = zip(results["disabled"]["gradients"], results["stock"]["gradients"], strict=True)
    assert [torch.equal(*pair) for pair in pairs] == [True] * 3


def test_spawned_loader_workers_give_stocks_batches(results):
    assert len(results["stock"]["batches"]) == 4
    assert [batch for batch, _ in results["first"]["batches"]] == [batch for batch, _ in results["stock"]["batches"]]
    assert results["first"]["batches"][0][1] == 2
