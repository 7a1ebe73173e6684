"""A representative part of what tools/check_models.py compares with stock."""

import pytest

from tests.support import ROOT, TRAINED, run, runnable

pytest.importorskip("triton")
FUSED = {"llama", "mistral", "gemma", "gemma2", "gemma3", "gemma3_text", "qwen2", "qwen3", "phi3", "granite", "olmo2"}
FUSED |= {"mixtral", "qwen3_moe"}
FUSED |= {"gemma3/image", "qwen2_vl/image", "qwen2_5_vl/image"}
PADDED = {"paligemma/image"}
HYBRIDS = {"qwen3_5", "gemma4", "lfm2"}


def rows(page):
    cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in page.splitlines() if line.startswith("| ")]
    header = next(row for row in cells if row[0] == "Model")
    return {row[0].strip("`"): dict(zip(header[1:], row[1:], strict=True)) for row in cells if row[0].startswith("`")}


def test_the_named_families_match_stock_and_the_docs():
    names = FUSED | PADDED | HYBRIDS
    found = rows(run([ROOT / "tools" / "check_models.py", *sorted(names)]).stdout)
    assert found.keys() == names
    for name, row in found.items():
        assert row["Head"] and bool(row["Packed"]) == bool(row["Shared"]) == (name not in PADDED), name
        if name in HYBRIDS:
            assert row["Checkpoint"] and (row["Fused"], row["Sampled"]) == ("yes", "fused"), name
            continue
        assert {"RMSNorm", "RoPE", "GLU"} <= set(row["Kernels"].split(", ")), name
        assert (row["Fused"] == "yes") == (name in FUSED), name
        assert (row["Sampled"] == "fused") == (name in FUSED), name
    assert "LayerNorm" in found["paligemma/image"]["Kernels"]
    documented = rows((ROOT / "docs" / "reference" / "models.md").read_text(encoding="utf-8"))
    assert found == {name: documented.get(name) for name in names}
    assert sum(bool(row["Kernels"]) for row in documented.values()) >= 60


@pytest.mark.extended
def test_on_transformers_4():
    """There PaliGemma's attention mask depends on whether it is given labels, so its head must stay stock's."""
    found = rows(run([ROOT / "tools" / "check_models.py", "paligemma/image", "llama"], *runnable(TRAINED[0])).stdout)
    assert {name: row["Head"] for name, row in found.items()} == {"paligemma/image": "", "llama": "yes"}
    assert found["llama"]["Sampled"] == "fused"
