"""A made-up tokenizer, rows and reward, which offer every saving: unequal lengths, shared prefixes and a tied group."""

from typing import Any

import datasets
import tokenizers
import transformers

from patchkit.cli.explanation.shrinking import EOS, PAD

GROUP, NEW_TOKENS = 2, 3
_PAIRED, _CHATTING = ("DPO", "ORPO", "CPO", "Reward"), ("GKD", "GOLD", "IWOPD")


def tokenizer() -> Any:
    """A token for each byte."""
    bytewise = tokenizers.pre_tokenizers.ByteLevel
    words = {"<pad>": PAD, "<eos>": EOS} | {word: i for i, word in enumerate(sorted(bytewise.alphabet()), 2)}
    core = tokenizers.Tokenizer(tokenizers.models.BPE(words, []))
    core.pre_tokenizer, core.decoder = bytewise(add_prefix_space=False), tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        pad_token="<pad>",
        eos_token="<eos>",
        model_input_names=["input_ids", "attention_mask"],
        chat_template="{% for message in messages %}{{ message.content }}{% endfor %}",
    )


def dataset(trainer: str, count: int) -> Any:
    def chat(**turns: str) -> list[dict[str, str]]:
        return [{"role": role, "content": text} for role, text in turns.items()]

    def row(number: int) -> dict[str, Any]:
        prompt, answer = f"abc{number:x}" + "d" * (number % 2), "efg"[: 1 + number % 3]
        if trainer in _PAIRED:
            return {"prompt": prompt, "chosen": answer, "rejected": "hijk"}
        if trainer in _CHATTING:
            return {"messages": chat(user=prompt, assistant=answer)}
        if trainer == "Trainer":
            ids = [*(prompt + answer).encode()]
            return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": ids}
        others: dict[str, dict[str, Any]] = {
            "SFT": {"completion": answer},
            "KTO": {"completion": answer, "label": number % 2 == 0},
            "SDFT": {"privileged_context": answer},
            "Distillation": {"prompt": chat(user=prompt)},
        }
        return {"prompt": prompt} | others.get(trainer, {})

    return datasets.Dataset.from_list([row(number) for number in range(count)])


def reward(completions: list[Any], **_: Any) -> list[float]:
    return [float(row >= GROUP and row % GROUP) for row in range(len(completions))]
