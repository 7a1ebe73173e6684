"""KTO where its loss builds full logits, from TRL 1.6 to 1.14. They become lazy logits, so each use is matched."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import FUSED_CALL, KTO, head_rules
from patchkit.replacements.rules.kto_labelled import INLINE
from patchkit.replacements.rules.reductions import READERS, masked_logprobs


def _reduction(logits: str, name: str, batch: str, prefix: str = "") -> str:
    """From `logits` to masked log-probs. `name` keeps these metavariables apart from another reduction's."""
    labels = (f'{batch}["{prefix}{column}"][:, 1:]' for column in ("input_ids", "completion_input_ids"))
    return f"""= ${name}_shifted = {logits}[:, :-1, :].?contiguous()
    {masked_logprobs(f"${name}", f"${name}_shifted", f'{batch}["{prefix}completion_mask"][:, 1:]', *labels)}"""


def _columns(logits: str, prefix: str) -> str:
    """Each call that scores those columns of `inputs`."""
    calls = (
        f'inputs["{x}input_ids"], attention_mask=inputs["{x}attention_mask"]' for x in (prefix, prefix + "completion_")
    )
    return "\n    ".join(
        f"""? {logits} = $model({call}).logits
    + {logits} = score_unpaired_columns(self, $model, inputs["{prefix}completion_mask"], {call}).logits"""
        for call in calls
    )


def _reduction_case(logits: str, name: str, batch: str, prefix: str = "") -> str:
    return f"""
    {name} = {logits}[:, :-1, :]
    {name}_lp = selective_log_softmax({name}, {batch}["{prefix}input_ids"][:, 1:])
    {name}_lp[{batch}["{prefix}completion_mask"][:, 1:] == 0] = 0.0"""


_SCORED = 'score_unpaired(self, {}, $batch["completion_mask"], return_outputs'

_LOSS = f"""
    = self._compute_kl_logps(model, $batch)

    (
    - $outputs = model(**$kwargs)
    + $outputs = {_SCORED.format("model, $kwargs")}, statistics=True)
    ! $outputs.logits.index_select($$_)
    |
    - $outputs = model(**$kwargs)
    + $outputs = {_SCORED.format("model, $kwargs")}, statistics=True, every_token=True)
    )
    {_reduction("$outputs.logits", "policy", "$batch")}

    (
    = $chosen = $outputs.logits.index_select(0, $_)
    = $rejected = $outputs.logits.index_select(0, $_)
    ? $chosen.nansum()
    ? $rejected.nansum()
    |
    )

    - $ref = self.model(**$ref_kwargs)
    + $ref = {_SCORED.format("self.model, $ref_kwargs")})

    - $ref = self.ref_model(**$ref_kwargs)
    + $ref = {_SCORED.format("self.ref_model, $ref_kwargs")})

    {_reduction("$ref.logits", "reference", "$batch")}

    (
    - $entropy = entropy_from_logits($policy_shifted.detach())
    + $entropy = read_entropy($policy_shifted.detach())
    = $mask = $batch["completion_mask"][:, 1:]
    = $entropy * $mask
    |
    )

    (
    = $chosen = $policy_shifted.detach().index_select(0, $_)
    = $rejected = $policy_shifted.detach().index_select(0, $_)
    = $chosen[$_].mean(-1)
    = $rejected[$_].mean(-1)
    |
    )

    ? return ($_, $outputs) if return_outputs else $_
    ? $outputs.logits.device
    ? $outputs.aux_loss
    ? $_, $_, $outputs = self._get_per_token_logps_and_entropies($$_)
    ? $_, $_, $ref = $_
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
    self._compute_kl_logps(model, batch)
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
    {_reduction("$logits", "completion", "inputs")}

    {_reduction("$kl_logits", "kl", "inputs", "KL_")}

    {_columns("$logits", "")}
    {_columns("$kl_logits", "KL_")}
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


def _rule(name: str, method: str, patch: str, uses: tuple[str, ...], case: str, renamed: str | None = None) -> Rule:
    return head_rules(KTO, INLINE)(
        name=name,
        function=f"KTOTrainer.{method}",
        renamed=renamed,
        unless=FUSED_CALL,
        uses=(*READERS, *uses),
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
    _rule(
        "kto-reference-logits",
        "compute_ref_log_probs",
        _REFERENCE,
        ("score_unpaired_columns",),
        _REFERENCE_CASE,
        "KTOTrainer._compute_ref_log_probs",
    ),
)
