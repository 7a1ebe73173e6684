"""A representative part of what tools/check_models.py compares with stock."""

import pytest

from tests.support import ROOT, TRAINED, run, runnable

pytest.importorskip("triton")
FUSED = {"llama", "mistral", "gemma", "gemma2", "gemma3_text", "qwen2", "qwen3", "phi3", "granite", "olmo2"}
OTHERS = {"mixtral", "qwen3_moe", "gemma3", "paligemma", "qwen2_vl", "qwen2_5_vl"}


def rows(table):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in table.splitlines() if line.startswith("| `")]
    return {row[0].split("`")[1]: row[1:] for row in cells}


def test_the_named_families_match_stock_and_the_docs():
    found = rows(run([ROOT / "tools" / "check_models.py", *sorted(FUSED | OTHERS)]).stdout)
    assert found.keys() == FUSED | OTHERS
    for name, (kernels, head, _packed, fused, sampled) in found.items():
        assert {"RMSNorm", "RoPE", "GLU"} <= set(kernels.split(", ")) and head, name
        assert (fused == "yes") == (name in FUSED), name
        assert (sampled == "fused") == (name in FUSED | {"gemma3"}), name
    assert "LayerNorm" in found["paligemma"][0]
    documented = rows((ROOT / "docs" / "reference" / "models.md").read_text())
    assert found.items() <= documented.items()
    assert sum(bool(kernels) for kernels, *_ in documented.values()) >= 60


def test_on_transformers_4():
    """There PaliGemma's attention mask depends on whether it is given labels, so its head must stay stock's."""
    found = rows(run([ROOT / "tools" / "check_models.py", "paligemma", "llama"], *runnable(TRAINED[0])).stdout)
    assert {name: head for name, (_, head, *_) in found.items()} == {"paligemma": "", "llama": "yes"}
    assert found["llama"][-1] == "fused"
