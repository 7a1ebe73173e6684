"""Where a trainer's images are decoded and processed. Each call stays, and runs with swaps that skip what repeats."""

from collections.abc import Iterator

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import GRPO, RLOO, TRAINER

_FETCH = """
def f(self, batches, count):
    return [next(batches) for _ in range(count)]
"""

_TOKENIZE = """
def f(self, prompts):
    tokenized = self.processing_class.apply_chat_template(conversation=prompts, tokenize=True)
    return tokenized["input_ids"]
"""

_COPY = """
def f(self, prompts):
    return copy.deepcopy(prompts)
"""

_SCORE = """
def f(self, images, texts):
    fields = self.processing_class(images=images, text=texts, return_tensors="pt")
    fields = super()._prepare_inputs(fields)
    return fields
"""


def _policy_rules(name: str, module: str) -> Iterator[Rule]:
    yield Rule(
        name=f"{name}-sampled-images",
        feature="dataset",
        module=module,
        function=f"{name.upper()}Trainer._tokenize_prompts",
        uses=("process_images",),
        when="self.processing_class.apply_chat_template",
        patch="""
            @ *
            - self.processing_class.apply_chat_template
            + process_images(self, "sampling", self.processing_class.apply_chat_template)
        """,
        matches=(_TOKENIZE,),
        near_misses=(_TOKENIZE.replace("self.processing_class", "tokenizer"),),
    )
    yield Rule(
        name=f"{name}-copied-images",
        feature="dataset",
        module=module,
        function=f"{name.upper()}Trainer._generate",
        uses=("copy_prompts",),
        when="copy.deepcopy(prompts)",
        patch="""
            - copy.deepcopy(prompts)
            + copy_prompts(prompts)
        """,
        matches=(_COPY,),
        near_misses=(_COPY.replace("deepcopy", "copy"),),
    )
    yield Rule(
        name=f"{name}-scored-images",
        feature="dataset",
        module=module,
        function=f"{name.upper()}Trainer._generate_and_score_completions",
        uses=("process_images",),
        when="self.processing_class($$_, images=$_)",
        patch="""
            - $fields = self.processing_class($$others, images=$images)
            + $fields = process_images(self, "scoring", self.processing_class)($$others, images=$images)
            ~ $fields
            = $fields = super()._prepare_inputs($fields)
        """,
        matches=(_SCORE,),
        near_misses=(
            _SCORE.replace("super()._prepare_inputs", "to_numpy"),
            _SCORE.replace("    fields = super", "    self.inspect(fields)\n    fields = super"),
        ),
    )


RULES = (
    Rule(
        name="trainer-fetch",
        feature="dataset",
        module=TRAINER,
        function="Trainer.get_batch_samples",
        uses=("next_batch",),
        when="next($_)",
        patch="""
            - next($batches)
            + next_batch(self, $batches)
        """,
        matches=(_FETCH,),
        near_misses=(_FETCH.replace("next(batches)", "next(batches, None)"),),
    ),
    *_policy_rules("grpo", GRPO),
    *_policy_rules("rloo", RLOO),
)
