"""Each argument of `generate` gives stock's result, through the sampler or with the reason why not."""

import copy
import string
import threading

import numpy as np
import pytest
import tokenizers
import torch
import transformers

import patchkit
from tests.trainers import tiny
from tests.trainers.test_fused_layer import build

from .support import KERNEL, MODULES, PROCESSORS, SAMPLING, as_ours, as_stock, assert_same_samples, prompts, ran


def letters():
    vocabulary = {letter: number for number, letter in enumerate(string.printable[: tiny.VOCABULARY])}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    core.decoder = tokenizers.decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core)


FAST = {
    "plain": {},
    "greedy": {"do_sample": False, "repetition_penalty": 1.5},
    "temperature": {"temperature": 0.4},
    "top-k": {"top_k": 4},
    "default top-k": {"top_k": None, "temperature": 9.0},
    "top-p": {"top_p": 0.5},
    "min-p": {"min_p": 0.3},
    "repetition": {"repetition_penalty": 0.2},
    "one end token": {"eos_token_id": 56},
    "suppressed": {"suppress_tokens": list(range(20, 50))},
    "suppressed at first": {"begin_suppress_tokens": list(range(20, 67))},
    "min new tokens": {"min_new_tokens": 9},
    "min length": {"min_length": 16},
    "one token": {"max_new_tokens": 1},
    "all end early": {"eos_token_id": list(range(1, 40)), "max_new_tokens": 10**9},
    "a length from numpy": {"max_new_tokens": np.int64(3)},
    "a length as a float": {"max_new_tokens": 3.0},
    "a tokenizer's length": {"eos_token_id": list(range(1, 40)), "max_new_tokens": None, "max_length": int(1e30)},
    "several returned": {"num_return_sequences": 2},
    "no cache": {"use_cache": False, "pad_token_id": 2},
    "together": {"temperature": 1.5, "top_k": 30, "top_p": 0.8, "min_p": 0.1, "repetition_penalty": 0.7},
}
OTHERS = {
    "n-grams": {"no_repeat_ngram_size": 1},
    "bias": {"sequence_bias": [[[tiny.EOS], 3.0]]},
    "typical": {"typical_p": 0.3},
    "forced end": {"forced_eos_token_id": tiny.EOS},
    "stop strings": {"stop_strings": ["ku", "uk", "yJ", "3", "a", "B", "c", "D"], "tokenizer": letters()},
    "another order": {"logits_processor": [transformers.TopPLogitsWarper(0.5)], "temperature": 3.0},
    "two kept": {"logits_processor": [transformers.TopPLogitsWarper(0.01, min_tokens_to_keep=2)]},
    "guidance": {"guidance_scale": 2.0},
}


@pytest.fixture(scope="module")
def model():
    return build("llama", checkpointing=False).eval()


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("name", FAST | OTHERS)
def test_in_torch(name, model, journal):
    sequences = assert_same_samples(model, **(FAST | OTHERS)[name])
    assert ran(journal) == {MODULES, PROCESSORS}
    if name != "plain":
        assert sequences.tolist() != as_stock(model, **prompts() | SAMPLING)[0].tolist()


@pytest.mark.usefixtures("only_the_choice_in_triton")
@pytest.mark.parametrize("name", FAST | OTHERS)
def test_with_triton(name, model, journal):
    assert_same_samples(model, **(FAST | OTHERS)[name])
    assert ran(journal) == {MODULES, KERNEL if name in FAST else PROCESSORS}


@pytest.mark.usefixtures("only_the_choice_in_triton")
def test_the_models_own_config_fills_in_what_is_not_given(journal):
    model = build("llama", checkpointing=False)
    model.generation_config.update(do_sample=True, min_p=0.4, repetition_penalty=2.0, eos_token_id=[5, 6, 7, 8])
    arguments = prompts() | {"generation_config": transformers.GenerationConfig(max_new_tokens=9, temperature=2.0)}
    before = copy.deepcopy([model.generation_config, arguments["generation_config"]])
    assert as_ours(model, **arguments)[0].tolist() == as_stock(model, **arguments)[0].tolist()
    assert KERNEL in ran(journal) and [model.generation_config, arguments["generation_config"]] == before


@pytest.mark.usefixtures("only_the_choice_in_triton")
def test_logits_that_are_nan_raise(model):
    broken = copy.deepcopy(model)
    broken.lm_head.weight.data[3] = torch.nan
    with pytest.raises(RuntimeError, match="NaN"):
        patchkit.generate(broken, **prompts(), **SAMPLING)


class Noting(transformers.LogitsProcessor):
    """It looks across the rows, and at those that have ended."""

    def __init__(self):
        self.seen = []

    def __call__(self, input_ids, scores):
        self.seen.append((input_ids, scores.clone()))
        return scores - scores.mean(0)


class EveryThird(transformers.StoppingCriteria):
    def __call__(self, input_ids, scores, **_):
        return (input_ids[:, -1] % 3 == 0) & (input_ids.shape[1] > 11)


@pytest.mark.usefixtures("only_the_choice_in_triton")
@pytest.mark.parametrize("ends", [SAMPLING["eos_token_id"], None])
def test_the_users_own_processor_and_criterion_see_what_stock_shows(ends, journal, monkeypatch):
    monkeypatch.setattr("patchkit.engine.sample.loop.MOST_STEPS", 3)  # in a later wave too
    model, seen, results = build("llama", checkpointing=False, eos_token_id=None), [], []
    for run in as_ours, as_stock:
        own = {"logits_processor": [noting := Noting()], "stopping_criteria": [EveryThird()], "eos_token_id": ends}
        results.append(run(model, **prompts() | SAMPLING | own | {"max_new_tokens": 10**9}))
        seen.append(noting.seen)
    assert len(seen[0]) > 3
    torch.testing.assert_close(*results)
    torch.testing.assert_close(*seen, rtol=1e-4, atol=1e-4)
    assert ran(journal) == {MODULES, PROCESSORS}


@pytest.mark.usefixtures("only_the_choice_in_triton")
@pytest.mark.parametrize("fields", [(), ("scores", "logits")])
def test_a_dict(fields, model, journal):
    asked = prompts() | SAMPLING | {"return_dict_in_generate": True, "temperature": 0.5}
    ours, theirs = (run(model, **asked, **{f"output_{x}": True for x in fields})[0] for run in (as_ours, as_stock))
    assert type(ours) is type(theirs) and [*ours] == ["sequences", *fields]
    torch.testing.assert_close(dict(ours), {name: theirs[name] for name in ours}, rtol=1e-4, atol=1e-4)
    assert MODULES in ran(journal)


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    "inputs",
    [
        lambda given: {"input_ids": given["input_ids"]},
        lambda given: {"input_ids": given["input_ids"][:, -1:]},
        lambda given: {name: each[:1].int() for name, each in given.items()},
        lambda given: given | {"attention_mask": given["attention_mask"].bool()},
    ],
    ids=["no mask", "one column", "one row of int32", "a mask of bools"],
)
def test_forms_of_the_prompt(inputs, model, journal):
    assert_same_samples(model, inputs(prompts()))
    assert MODULES in ran(journal)


class Collecting:
    def put(self, _):
        pass

    def end(self):
        pass


def with_holes(inputs):
    inputs["attention_mask"][0, -2] = 0
    return inputs


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize(
    ("options", "code"),
    [
        (lambda: {"num_beams": 2}, "decoding-strategy"),
        (lambda: prompts((1,)) | {"prompt_lookup_num_tokens": 2}, "decoding-strategy"),
        (lambda: {"streamer": Collecting()}, "generate-options"),
        (lambda: {"prefill_chunk_size": 4}, "generate-options"),
        (lambda: {"cache_implementation": "static", "disable_compile": True}, "generate-options"),
        (lambda: {"past_key_values": transformers.DynamicCache()}, "generate-options"),
        (lambda: {name: each.flip(1) for name, each in prompts().items()}, "prompt-layout"),
        (lambda: with_holes(prompts()), "prompt-layout"),
        (lambda: {"position_ids": prompts()["attention_mask"].cumsum(1) * 2}, "generate-options"),
    ],
)
def test_what_goes_to_stock(options, code, model, journal):
    results = [run(model, **prompts() | SAMPLING | options()) for run in (as_ours, as_stock)]
    torch.testing.assert_close(*results)
    assert [(path.status, path.code) for path in journal.paths()] == [
        ("not-needed" if code == "decoding-strategy" else "declined", code)
    ]


@pytest.mark.usefixtures("without_triton")
@pytest.mark.parametrize("name", ["generate", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation"])
@pytest.mark.parametrize("on_the_class", [False, True])
def test_a_replaced_part_of_generate_stays(name, on_the_class, model, journal, monkeypatch):
    stock, calls = getattr(model, name), []

    def own(*args, inputs_embeds=None, **kwargs):
        calls.append(name)
        return stock(*args[on_the_class:], **kwargs)

    if on_the_class:
        monkeypatch.setattr(transformers.GenerationMixin, name, own)
    else:
        monkeypatch.setitem(vars(model), name, own)
    assert_same_samples(model)
    assert ran(journal) == {"own-generate"} and calls and len(calls) % 2 == 0


@pytest.mark.usefixtures("without_triton")
def test_a_hook_sees_what_stock_shows_until_it_is_vouched_for(journal):
    model, shapes = build("llama", checkpointing=False), []

    def hook(_module, _args, out):
        shapes.append(out.shape[0])
        return out * 2

    model.model.layers[0].mlp.register_forward_hook(hook)
    with pytest.warns(patchkit.PatchkitWarning, match="hook"):
        assert_same_samples(model)
    assert ran(journal) == {"foreign-layers"} and set(shapes) == {6}
    patchkit.tokenwise(hook)
    assert_same_samples(model)
    assert MODULES in ran(journal) and set(shapes) == {6, 1}


@pytest.mark.usefixtures("without_triton")
def test_an_adapter_for_each_row_goes_to_stock(journal):
    model = build("llama", checkpointing=False, lora={}).eval()
    with pytest.warns(patchkit.PatchkitWarning):
        assert_same_samples(model, adapter_names=["default", "__base__"] * 3)
    assert ran(journal) == {"foreign-layers"}


@pytest.mark.usefixtures("without_triton")
def test_another_thread_gets_stock_meanwhile(model, journal):
    greedy, found = prompts() | {"max_new_tokens": 3}, []

    class Meanwhile(transformers.StoppingCriteria):
        def __call__(self, input_ids, scores, **_):
            thread = threading.Thread(target=lambda: found.append(model.generate(**greedy)))
            thread.start()
            thread.join()
            found.append(model.generate(**greedy))
            return input_ids[:, 0] < 0

    ours = patchkit.generate(model, **greedy, stopping_criteria=[Meanwhile()])
    assert len(found) == 6 and all(torch.equal(each, ours) for each in found)
    assert [path.calls for path in journal.paths()] == [1, 1]


def test_it_is_stock_when_patchkit_is_disabled(model, journal, monkeypatch, without_triton):
    monkeypatch.setenv("PATCHKIT_DISABLE", "1")
    assert_same_samples(model)
    assert not journal.paths()
