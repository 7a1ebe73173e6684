"""SFT up to TRL 1.14, where the model computes the loss. Its metrics read lazy logits, so each use is matched."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import FUSED_CALL, SFT


def _call(option: str) -> str:
    return f"""- $loss, $outputs = super().compute_loss(model, inputs, $$arguments)
    + $loss, $outputs = super().compute_loss(scoring_model(self, model, return_outputs{option}), inputs, $$arguments)"""


# From TRL 0.22 to 1.2 the logged entropy covers the prompts too.
_PATCH = f"""
    (
    = $given = inputs["labels"]
    |
    = $given = inputs["labels"] if "shift_labels" not in inputs else None
    |
    )

    (
    {_call("")}
    |
    {_call(", every_token=True")}

    - $everywhere = entropy_from_logits($outputs.logits)
    + $everywhere = read_entropy($outputs.logits)
    ? $everywhere = $everywhere[:, self.num_virtual_tokens :]
    ? torch.sum($everywhere * $_)
    ? torch.mean($everywhere)
    ! $everywhere
    )

    = $logits = $outputs.logits[..., :-1, :].?contiguous()

    (
    - $entropy = entropy_from_logits($logits)
    + $entropy = read_entropy($logits)
    |
    )

    = $predictions = $logits.argmax(dim=-1)
    = ($predictions == $labels) & $mask

    ? $labels = $given[..., 1:].?contiguous()
    ? $labels = inputs["labels"][..., 1:].?contiguous()
    ? $labels = inputs["shift_labels"]
    ? $mask = $labels != -100
    ? $entropy * $mask
    ! $labels = $_
    ! $mask = $_

    ? $logits = $outputs.logits[..., :-1, :].?contiguous()
    ? $logits = $outputs.logits.?contiguous()
    ? $logits = $logits[:, self.num_virtual_tokens :, :]
    ? $outputs.aux_loss
    ? $outputs.entropy_sum
    ? $outputs.num_correct_tokens
    ? $outputs.num_valid_tokens
    ? $outputs.token_accuracy
    ? hasattr($outputs, "token_accuracy")
    ? return ($loss, $outputs) if return_outputs else $loss
    ! $outputs
    ! $logits
    ! $entropy
    ! $predictions
"""

_CASE = """
def f(self, model, inputs, return_outputs):
    loss, out = super().compute_loss(model, inputs, return_outputs=True)
    x = out.logits[..., :-1, :]
    y = inputs["labels"][..., 1:]
    guess = x.argmax(dim=-1)
    self.log((guess == y) & keep)
"""
_ENTROPY = "    spread = entropy_from_logits(out.logits)\n    self.log(torch.mean(spread))\n    x ="

RULES = (
    Rule(
        name="sft-logits",
        feature="head",
        module=SFT,
        function="SFTTrainer.compute_loss",
        unless=FUSED_CALL,
        uses=("scoring_model", "read_entropy"),
        patch=_PATCH,
        matches=(_CASE, _CASE.replace("    x =", _ENTROPY)),
        near_misses=(
            _CASE.replace("(model,", "(self.model,"),
            _CASE.replace("    x =", _ENTROPY) + "    return loss - spread.sum()",
            _CASE + "    return loss + x.square().mean()",
            _CASE + "    self.log(guess)",
            _CASE.replace('"labels"', '"input_ids"'),
            _CASE.replace(
                "    guess =", "    spread = entropy_from_logits(x)\n    self.log(spread * real)\n    guess ="
            ),
        ),
    ),
)
