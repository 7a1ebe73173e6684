"""KTO up to TRL 1.5, whose batches have labels. Its logits become lazy logits, so each use of them is matched."""

from patchkit.patcher.registry import VariantRule
from patchkit.replacements.rules import KTO, head_rules, variants
from patchkit.replacements.rules.concatenated_logits import logprobs_rule

LABELLED, INLINE = variants(
    "self.get_batch_logps($$_)",
    has="this KTO scores through `get_batch_logps`",
    lacks="this KTO has no `get_batch_logps`",
)


def _columns(batch: str, prefix: str) -> str:
    return f'{batch}["{prefix}completion_input_ids"], attention_mask={batch}["{prefix}completion_attention_mask"]'


_FORWARD = f"""
    - $outputs = model({_columns("batch", "")}, **$kwargs)
    + $outputs = score_labelled(self, model, batch["completion_labels"], True, {_columns("batch", "")}, **$kwargs)
    = $logits = $outputs.logits
    = self.get_batch_logps($logits, batch["completion_labels"], $$_)
    (
    = $chosen = $logits[$_, ...]
    = $rejected = $logits[$_, ...]
    |
    = $chosen = $logits.index_select(0, $_)
    = $rejected = $logits.index_select(0, $_)
    )

    ? $logits.device
    ? return ($_, $_, $chosen, $rejected, $_)
    ? return ($_, $_, $chosen, $rejected, $_, $outputs.aux_loss)
    ! $outputs
    ! $logits
    ! $chosen
    ! $rejected
"""

_FORWARD_CASE = f"""
def f(self, model, batch, kw):
    out = model({_columns("batch", "")}, **kw)
    x = out.logits
    lp = self.get_batch_logps(x, batch["completion_labels"], average_log_prob=False)
    good = x[liked, ...]
    bad = x[disliked, ...]
    return (lp[liked], lp[disliked], good, bad, kl)
"""

_KL = """
    - $logits = model(**$kwargs).logits
    + $logits = score_labelled(self, model, batch["KL_completion_labels"], False, **$kwargs).logits

    = self.get_batch_logps($logits, batch["KL_completion_labels"], $$_)
    ! $logits
"""

_KL_CASE = """
def f(self, model, batch, kw):
    x = model(**kw).logits
    lp = self.get_batch_logps(x, batch["KL_completion_labels"])
"""


def _precomputed(logits: str, prefix: str) -> str:
    labels, columns = f'padded_batch["{prefix}completion_labels"]', _columns("padded_batch", prefix)
    return f"""
    = self.get_batch_logps({logits}, {labels}, $$_)
    ? {logits} = $model({columns}).logits
    + {logits} = score_labelled(self, $model, {labels}, False, {columns}).logits
    ? {logits} = $_($_, labels={labels}, $$_).logits
    ! {logits}
"""


_REFERENCE_CASE = f"""
def f(self, padded_batch):
    x = self.ref_model({_columns("padded_batch", "")}).logits
    y = self.ref_model({_columns("padded_batch", "KL_")}).logits
    lp = self.get_batch_logps(x, padded_batch["completion_labels"])
    kl = self.get_batch_logps(y, padded_batch["KL_completion_labels"])
"""

_METRICS = """
    - $output = self.forward(model, $batch)
    + $output = forward_for_loss(self, "forward", model, $batch)
    = $_, $_, $chosen, $rejected, $_ = $output[:5]

    ? $a, $b, _, _, $c = self.forward($model, $batch)[:5]
    + $a, $b, _, _, $c = forward_for_loss(self, "forward", $model, $batch)[:5]
    ? $output[5]
    ? $chosen = $_["chosen_logits_sum"]
    ? $rejected = $_["rejected_logits_sum"]
    ? $chosen.nansum()
    ? $rejected.nansum()
    ! self.forward
    ! _
    ! $output
    ! $chosen
    ! $rejected
"""

_METRICS_CASE = """
def f(self, model, batch):
    results = self.forward(model, batch)
    a, b, x, y, kl = results[:5]
    c, d, _, _, e = self.forward(self.ref_model, batch)[:5]
    self.log(x.nansum(), y.nansum())
"""


def _rule(name: str, method: str, patch: str, use: str, case: str, renamed: str | None = None) -> VariantRule:
    return head_rules(KTO, LABELLED)(
        name=name,
        function=f"KTOTrainer.{method}",
        renamed=renamed,
        uses=(use,),
        patch=patch,
        matches=(case,),
        near_misses=(case + "    self.log(x.std())",),
    )


RULES = (
    _rule("kto-labelled", "forward", _FORWARD, "score_labelled", _FORWARD_CASE),
    _rule("kto-kl-labelled", "_compute_kl_logps", _KL, "score_labelled", _KL_CASE),
    _rule(
        "kto-reference-labelled",
        "compute_reference_log_probs",
        _precomputed("$logits", "") + _precomputed("$kl_logits", "KL_"),
        "score_labelled",
        _REFERENCE_CASE,
    ),
    logprobs_rule("kto", KTO, "KTOTrainer", LABELLED),
    _rule(
        "kto-metrics", "get_batch_loss_metrics", _METRICS, "forward_for_loss", _METRICS_CASE, "KTOTrainer._compute_loss"
    ),
)
