"""KTO where it builds full logits, as in TRL 1.9. The logits become a stand-in, so each use of them is matched."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import FUSED_CALL, KTO


def _reduction(logits: str, name: str, batch: str, prefix: str = "") -> str:
    """From `logits` to masked log-probs. `name` keeps these metavariables apart from another reduction's."""
    return f"""
    = ${name}_shifted = {logits}[:, :-1, :]
    - ${name} = selective_log_softmax(${name}_shifted, {batch}["{prefix}input_ids"][:, 1:])
    + ${name} = read_logprobs(${name}_shifted, {batch}["{prefix}input_ids"][:, 1:])
    = ${name}[{batch}["{prefix}completion_mask"][:, 1:] == 0] = 0.0
    """


def _reduction_case(logits: str, name: str, batch: str, prefix: str = "") -> str:
    return f"""
    {name} = {logits}[:, :-1, :]
    {name}_lp = selective_log_softmax({name}, {batch}["{prefix}input_ids"][:, 1:])
    {name}_lp[{batch}["{prefix}completion_mask"][:, 1:] == 0] = 0.0"""


_LOSS = f"""
    - $outputs = model(**$kwargs)
    + $outputs = score_unpaired(self, model, $kwargs, batch["completion_mask"], return_outputs, statistics=True)
    {_reduction("$outputs.logits", "policy", "batch")}

    - $ref = self.model(**$ref_kwargs)
    + $ref = score_unpaired(self, self.model, $ref_kwargs, batch["completion_mask"], return_outputs)

    - $ref = self.ref_model(**$ref_kwargs)
    + $ref = score_unpaired(self, self.ref_model, $ref_kwargs, batch["completion_mask"], return_outputs)
    {_reduction("$ref.logits", "reference", "batch")}

    - $entropy = entropy_from_logits($policy_shifted.detach())
    + $entropy = read_entropy($policy_shifted.detach())
    = $mask = batch["completion_mask"][:, 1:]
    = $entropy * $mask
    = $chosen = $policy_shifted.detach().index_select(0, $_)
    = $rejected = $policy_shifted.detach().index_select(0, $_)
    = $chosen[$_].mean(-1)
    = $rejected[$_].mean(-1)
    = return ($_, $outputs) if return_outputs else $_

    ? $outputs.logits.device
    ? $outputs.aux_loss
    ! $outputs
    ! $ref
    ! $policy_shifted
    ! $reference_shifted
    ! $entropy
    ! $chosen
    ! $rejected
"""

_LOSS_CASE = f"""
def f(self, model, batch, kw, return_outputs):
    out = model(**kw){_reduction_case("out.logits", "x", "batch")}
    if self.ref_model is None:
        ref = self.model(**kw)
    else:
        ref = self.ref_model(**kw){_reduction_case("ref.logits", "y", "batch")}
    entropy = entropy_from_logits(x.detach())
    keep = batch["completion_mask"][:, 1:]
    self.log(entropy * keep)
    good = x.detach().index_select(0, liked)
    bad = x.detach().index_select(0, disliked)
    self.log(good[good_mask].mean(-1), bad[bad_mask].mean(-1))
    return (loss, out) if return_outputs else loss
"""

_KL = f"""
    - $logits = model(**$kwargs).logits
    + $logits = score_unpaired(self, model, $kwargs, batch["KL_completion_mask"]).logits
    {_reduction("$logits", "policy", "batch", "KL_")}

    ? $logits = $_ @ $_.weight.t()
    ? $logits = $logits + $_.bias
    ! $logits
    ! $policy_shifted
"""

_KL_CASE = f"""
def f(self, model, batch, kw):
    logits = model(**kw).logits{_reduction_case("logits", "x", "batch", "KL_")}
"""

_REFERENCE = f"""
    @ 2
    - model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    + score_unpaired_columns(self, model, inputs, "").logits

    @ 2
    - model(inputs["KL_input_ids"], attention_mask=inputs["KL_attention_mask"]).logits
    + score_unpaired_columns(self, model, inputs, "KL_").logits
    {_reduction("$logits", "completion", "inputs")}
    {_reduction("$kl_logits", "kl", "inputs", "KL_")}

    ? $logits = $_.logits
    ? $kl_logits = $_.logits
    ! $logits
    ! $kl_logits
    ! $completion_shifted
    ! $kl_shifted
"""

_CALLS_CASE = """
    a = model(inputs["input_ids"], attention_mask=inputs["attention_mask"]).logits
    b = model(inputs["KL_input_ids"], attention_mask=inputs["KL_attention_mask"]).logits"""
_REFERENCE_CASE = f"""
def f(self, model, inputs):{_CALLS_CASE * 2}{_reduction_case("a", "x", "inputs")}
    {_reduction_case("b", "y", "inputs", "KL_")}
"""


def _rule(name: str, method: str, patch: str, uses: tuple[str, ...], case: str) -> Rule:
    return Rule(
        name=name,
        feature="head",
        module=KTO,
        function=f"KTOTrainer.{method}",
        unless=FUSED_CALL,
        uses=("read_logprobs", *uses),
        patch=patch,
        matches=(case,),
        near_misses=(
            case + "    self.log(x.std())",
            case.replace("selective_log_softmax(x,", "selective_log_softmax(x / 2,"),
            case.replace("== 0] = 0.0", "== 0] *= 0.5"),
        ),
    )


RULES = (
    _rule("kto-logits", "_compute_loss", _LOSS, ("score_unpaired", "read_entropy"), _LOSS_CASE),
    _rule("kto-kl-logits", "_compute_kl_logps", _KL, ("score_unpaired",), _KL_CASE),
    _rule("kto-reference-logits", "compute_ref_log_probs", _REFERENCE, ("score_unpaired_columns",), _REFERENCE_CASE),
)
