"""The examples, and the programs and links in the docs."""

import re
import statistics

import pytest

from tests.support import ROOT, extended, python, run
from tests.trainers import tiny

GRPO = ROOT / "examples" / "grpo_sums.py"
SIDE_BY_SIDE = ROOT / "examples" / "side_by_side.py"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template = "{% for message in messages %}{{ message.content }} {% endfor %}"
    tokenizer.save_pretrained(folder)
    tiny.model("llama").save_pretrained(folder)
    return folder


def assert_trained(output, steps=2):
    assert f"step {steps:3}/{steps}" in output
    assert "grad norm 0.00" not in output
    rows = [line.split() for line in output.splitlines() if "GRPOTrainer" in line]
    assert [row[3:5] for row in rows if row[0] in ("head", "packing")] == [["ran", str(steps)]] * 2


def test_grpo_as_stock_and_patched_side_by_side(model_folder, tmp_path):
    output = run([SIDE_BY_SIDE, "--model", model_folder, "--steps", 12, "--save", "saved"], cwd=tmp_path).stdout
    stock, patched = output.split("With patchkit:")
    assert_trained(patched, steps=12)
    lines = patched.rpartition("\nOn ")[2].splitlines()[2:]
    steps, seconds, _, memory, first, last = (re.split(r"  +", line)[1:] for line in lines)
    assert steps == [str(stock.count("/12  reward")), "12"] and int(steps[0]) < 12
    assert all(float(figure) > 0 for figure in (*seconds[:2], *memory[:2]))
    for side, figure in zip((stock, patched), first, strict=True):
        logged = list(map(float, re.findall(r"/12  reward (\S+)", side)))
        assert float(figure) == pytest.approx(statistics.mean(logged[: int(steps[0])]), abs=0.006)
    assert len(last) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["saved"]
    assert (tmp_path / "saved" / "model.safetensors").is_file()


def test_grpo_names_a_model_that_it_cannot_load(tmp_path):
    error = run([SIDE_BY_SIDE, "--model", tmp_path], status=2).stderr
    assert f"cannot load {tmp_path}" in error and "Traceback" not in error


@pytest.mark.extended
def test_grpo_from_an_installed_wheel(model_folder, tmp_path):
    run(["-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT])
    run(["-m", "pip", "install", "--no-deps", "--target", tmp_path / "site", *tmp_path.glob("*.whl")])
    script = f"import patchkit, runpy; print(patchkit.__file__); runpy.run_path({str(GRPO)!r}, run_name='__main__')"
    output = run(["-c", script, "--model", model_folder, "--steps", 2], tmp_path / "site", cwd=tmp_path).stdout
    assert output.startswith(str(tmp_path / "site"))
    assert_trained(output)


@pytest.mark.extended
def test_grpo_on_pictures_learns_and_encodes_each_once(tmp_path):
    output = run([ROOT / "examples" / "grpo_colours.py"], cwd=tmp_path, forked=True, CUDA_VISIBLE_DEVICES="").stdout
    assert int(re.findall(r"correct +(\d+)%", output)[-1]) >= 75  # the text alone would give 25
    counts = "images: 3,840 stock, 480 encoded"
    assert counts in output and counts in (ROOT / "docs" / "guide" / "images.md").read_text()


def test_a_custom_rule():
    folder = ROOT / "examples" / "custom_rule"
    output = run([folder / "main.py"]).stdout
    assert 'RL_REPLACEMENTS["fused_logprobs"](head, hidden, targets)' in output
    stock, patched = (float(part.split()[-1]) for part in output.partition("loss: ")[2].splitlines()[0].split(","))
    assert patched == pytest.approx(stock, abs=2e-4)
    assert (
        "-    logits = head(hidden)"
        in run(["-m", "patchkit", "diff", "my_loop", "--rules", folder / "my_rules.py"]).stdout
    )


@pytest.mark.parametrize("compiled", [False, extended(True)])
def test_a_custom_grpo_loop_gives_trls_gradient_and_learns(compiled):
    folder = ROOT / "examples" / "custom_grpo"
    output = run([folder / "train.py"], TORCHDYNAMO_DISABLE=int(not compiled)).stdout
    assert "return grpo_compute_loss_slow(" in output
    differences = dict(re.findall(r"(\w+): the gradient differs from TRL's by (\S+)", output))
    assert list(differences) == ["grpo_compute_loss_slow", "EfficientGRPO", "grpo_accumulated_loss"]
    assert all(float(difference) < 1e-5 for difference in differences.values())
    first, last = map(float, re.findall(r"reward (\S+)", output))
    assert first < 0.7 and last > 0.9
    diff = run(["-m", "patchkit", "diff", "grpo_loop", "--rules", folder / "grpo_rules.py"]).stdout
    assert "+@torch.compile(dynamic=True)\n+def grpo_compute_loss_slow(" in diff
    assert 'RL_REPLACEMENTS["selective_log_softmax"](logits, batch["completion_ids"])' in diff


def test_the_programs_in_the_manual_run():
    """Each in a namespace of its own, with the model and the vector that a reader brings."""
    manual = [page for page in PAGES if page.parent.name != "internals"]
    programs = [code for page in manual for language, code in FENCED.findall(page.read_text()) if language == "python"]
    assert len(programs) >= 4
    python(f"""
        import torch
        from tests.trainers import tiny

        for program in {programs!r}:
            model = tiny.model("llama")
            exec(program, {{"model": model, "direction": torch.ones(model.config.hidden_size)}})
            model(torch.tensor([[1, 2, 3]]))
    """)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    names = [re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings]
    return {f"{name}-{count}" if (count := names[:i].count(name)) else name for i, name in enumerate(names)}


def broken_links(page):
    def resolves(link):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        return target.exists() and (not anchor or anchor in anchors(target))

    links = re.findall(r"\]\(([^)\s]+)[^)]*\)", re.sub(r"`[^`]*`", "", prose(page)))
    return [link for link in links if not re.match(r"\w+:", link) and not resolves(link)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_resolves(page):
    assert broken_links(page) == []


def test_a_missing_page_or_heading_is_a_broken_link(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# `a_b`, and C\n## Twice\n## Twice\n```sh\n# comment\n[x](in-a-block.md)\n```\n"
        "[`x`](#a_b-and-c) [x](page.md#twice-1) [x](https://example.com) `f[x](y)`\n"
        "[x](#comment) [x](page.md#twice-2) ![x](gone.png)\n"
    )
    assert broken_links(page) == ["#comment", "page.md#twice-2", "gone.png"]
