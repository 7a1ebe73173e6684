"""GKD and Distillation, whose losses need whole distributions."""

from patchkit.patcher.registry import Rule
from patchkit.replacements.rules import DISTILLATION, EARLY_DISTILLATION, GKD

_INPUTS = 'input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]'

_GKD = f"""
    - $student = model({_INPUTS})
    + $student = defer_forward(self, model, return_outputs, {_INPUTS})

    - $teacher = self.teacher_model({_INPUTS})
    + $teacher = defer_beside($student, self.teacher_model, {_INPUTS})

    = $student_logits = $student.logits[:, :-1, :]
    = $teacher_logits = $teacher.logits[:, :-1, :]
    - self.generalized_jsd_loss(
    -     student_logits=$student_logits, teacher_logits=$teacher_logits, labels=$labels, beta=$beta,
    -     num_items_in_batch=$items,
    - )
    + chunked_divergence(self, $student_logits, $teacher_logits, $labels, $items, beta=$beta)

    - empty_cache()
    + empty_cache() if built_logits($student) else None
    = return ($_, $student) if return_outputs else $_
"""
# The branch for Liger, in releases that have one, returns before all that, and shares its variables.
_LIGER_BRANCH = """
    = $student = self._forward_redirection($$_)

    = $teacher = $_($$_, use_cache=False)

    = del $teacher
    = empty_cache()
"""
_NO_OTHER_USE = """
    ? $student.last_hidden_state
    ? $teacher.last_hidden_state
    ! $student
    ! $teacher
    ! $student_logits
    ! $teacher_logits
"""

_GKD_CASE = f"""
def f(self, model, inputs, return_outputs):{{liger}}
    s = model({_INPUTS})
    with torch.no_grad():
        t = self.teacher_model({_INPUTS})
    x = s.logits[:, :-1, :]
    y = t.logits[:, :-1, :]
    loss = self.generalized_jsd_loss(student_logits=x, teacher_logits=y, labels=z, beta=b, num_items_in_batch=n)
    empty_cache()
    return (loss, s) if return_outputs else loss
"""
_LIGER_CASE = """
    if self.use_liger_gkd_loss:
        s = self._forward_redirection(model)
        t = backbone(ids, use_cache=False)
        loss = self.liger_loss(s.last_hidden_state, t.last_hidden_state)
        del t
        empty_cache()
        return loss"""


def _gkd(name: str, has_liger: bool) -> Rule:
    case, condition = _GKD_CASE.format(liger=_LIGER_CASE * has_liger), "self.use_liger_gkd_loss"
    return Rule(
        name=name,
        feature="head",
        module=GKD,
        function="GKDTrainer.compute_loss",
        when=condition if has_liger else "$_",
        unless=None if has_liger else condition,
        uses=("defer_forward", "defer_beside", "chunked_divergence", "built_logits"),
        patch=_LIGER_BRANCH * has_liger + _GKD + _NO_OTHER_USE,
        matches=(case,),
        near_misses=(
            case.replace("    loss = self.gen", "    x = x / 2\n    loss = self.gen"),
            case.replace("    return (", "    loss += s.loss\n    return ("),
            case.replace("beta=b", "beta=b, top_k=k"),
        ),
    )


_EARLY_CASE = f"""
def f(self, model, inputs, return_outputs):
    s = model({_INPUTS})
    y = self._get_teacher_logits(inputs)
    x = s.logits[:, n - 1 : -1, :]
    y = y[:, n - 1 : -1, :]
    loss = self.generalized_jsd_loss(
        student_logits=x, teacher_logits=y, labels=z, beta=b, temperature=t, num_items_in_batch=m
    )
    return (loss, s) if return_outputs else loss
"""

_TEACHER_CASE = f"""
def f(self, inputs):
    self.teacher_model.eval()
    with torch.no_grad():
        return self.teacher_model({_INPUTS}).logits
"""

_STATES_CASE = """
def f(self, unwrapped_model, backbone, kw, logits_to_keep):
    h = backbone(**kw).last_hidden_state
    h = h[:, :-1, :]
    h = h[:, -logits_to_keep:, :]
    return h
"""

_MASKING_CASE = """
def f(self, student, inputs):
    keep = inputs["completion_mask"]
    mask = keep if "tool_mask" not in inputs else keep * inputs["tool_mask"]
    h = self._get_last_hidden_state(student, ids)
    teacher = self._forward_redirection(a, b, self._get_last_hidden_state, ids)
    own = mask[rows] if rows else torch.zeros_like(mask[:1])
    return _chunked_divergence_loss(h[rows], teacher, w, v, own, self.beta)
"""

RULES = (
    _gkd("gkd-logits", has_liger=False),
    _gkd("gkd-logits-beside-liger", has_liger=True),
    # Changes nothing. Both passes are put off until the divergence, so they must not need a context that ends earlier.
    Rule(
        name="gkd-contexts",
        feature="head",
        module=GKD,
        function="GKDTrainer.compute_loss",
        when="$_",
        patch=f"""
            = $_ = model({_INPUTS})
            = with torch.no_grad():
            =     $_ = self.teacher_model({_INPUTS})
            = $_ = self.generalized_jsd_loss($$_)
        """,
        matches=(_GKD_CASE.format(liger=""),),
        near_misses=(_GKD_CASE.format(liger="").replace("no_grad()", "no_grad(), model.disable_adapter()"),),
    ),
    Rule(
        name="distillation-logits",
        feature="head",
        module=EARLY_DISTILLATION,
        function="DistillationTrainer.compute_loss",
        when="$_",
        uses=("defer_forward", "defer_teacher", "chunked_divergence"),
        patch=f"""
            - $student = model({_INPUTS})
            + $student = defer_forward(self, model, return_outputs, {_INPUTS})
            - $teacher_logits = self._get_teacher_logits(inputs)
            + $teacher_logits = defer_teacher(self, $student, inputs)
            = $student_logits = $student.logits[:, $start:-1, :]
            = $teacher_logits = $teacher_logits[:, $start:-1, :]
            - self.generalized_jsd_loss(
            -     student_logits=$student_logits, teacher_logits=$teacher_logits, labels=$labels, beta=$beta,
            -     temperature=$temperature, num_items_in_batch=$items,
            - )
            + chunked_divergence(
            +     self, $student_logits, $teacher_logits, $labels, $items, beta=$beta, temperature=$temperature
            + )
            = return ($_, $student) if return_outputs else $_

            ! $student
            ! $student_logits
            ! $teacher_logits
        """,
        matches=(_EARLY_CASE,),
        near_misses=(
            _EARLY_CASE.replace("y[:, n - 1", "y[:, n"),
            _EARLY_CASE.replace("    return", "    self.log(y.max())\n    return"),
        ),
    ),
    # Changes nothing. `defer_teacher` stands in for this method.
    Rule(
        name="distillation-teacher",
        feature="head",
        module=EARLY_DISTILLATION,
        function="DistillationTrainer._get_teacher_logits",
        when="$_",
        patch=f"""
            = self.teacher_model.eval()
            = with torch.no_grad():
            =     return self.teacher_model({_INPUTS}).logits

            ! return $_
            ! inputs
        """,
        matches=(_TEACHER_CASE,),
        near_misses=(
            _TEACHER_CASE.replace(".logits", ".logits / 2"),
            _TEACHER_CASE.replace("no_grad()", "no_grad(), other()"),
        ),
    ),
    Rule(
        name="distillation-states",
        feature="head",
        module=DISTILLATION,
        function="DistillationTrainer._get_last_hidden_state",
        when="$_",
        uses=("completion_states",),
        patch="""
            - $states = $backbone(**$inputs).last_hidden_state
            + $states = completion_states(self, unwrapped_model, $backbone, $inputs, logits_to_keep)

            = $states = $states[:, :-1, :]
            = $states = $states[:, -logits_to_keep:, :]
            = return $states

            ! $states
        """,
        matches=(_STATES_CASE,),
        near_misses=(
            _STATES_CASE.replace("    h = h[:, :-1, :]\n", ""),
            _STATES_CASE.replace("return h", "return h, h"),
        ),
    ),
    # Changes nothing. `completion_states` leaves padding at 0, so the loss must mask it.
    Rule(
        name="distillation-masking",
        feature="head",
        module=DISTILLATION,
        function="DistillationTrainer._compute_loss",
        when="self._get_last_hidden_state($$_)",
        patch="""
            = $completion = inputs["completion_mask"]
            = $mask = $completion if "tool_mask" not in inputs else $completion * inputs["tool_mask"]
            = $states = self._get_last_hidden_state($$_)

            = $taught = self._forward_redirection($_, $_, self._get_last_hidden_state, $$_)

            = $own = $mask[$rows] if $_ else torch.zeros_like($mask[:1])

            = _chunked_divergence_loss($states[$rows], $taught, $_, $_, $own, $$_)

            ? $states = $states.to($_)
            ? $states.device
            ? $mask = $mask.to($_)
            ? $taught = $taught.to($_)
            ! $states
            ! $taught
            ! $mask = $_
        """,
        matches=(_MASKING_CASE,),
        near_misses=(
            _MASKING_CASE.replace("v, own", "v, everything"),
            _MASKING_CASE + "    self.log(h.norm())",
            _MASKING_CASE + "    self.log(teacher.norm())",
        ),
    ),
)
