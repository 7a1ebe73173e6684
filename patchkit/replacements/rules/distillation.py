"""GKD and Distillation, whose losses need whole distributions."""

from patchkit.replacements.rules import DISTILLATION, GKD, head_rules, variants

_INPUTS = 'input_ids=inputs["input_ids"], attention_mask=inputs["attention_mask"]'

_OLD, _NEW = variants(
    "self._get_teacher_logits($$_)",
    has="this distillation trainer builds full logits",
    lacks="this distillation trainer works on hidden states",
)
_gkd, _on_logits, _on_states = head_rules(GKD), head_rules(DISTILLATION, _OLD), head_rules(DISTILLATION, _NEW)

_DIVERGENCE = """- self.generalized_jsd_loss(
    -     student_logits=$student_logits, teacher_logits=$teacher_logits, labels=$labels, $$options
    - )
    + chunked_divergence(self, $student_logits, $teacher_logits, $labels, $$options)"""

# The branch for Liger, in releases that have one, comes first and shares these variables.
_GKD = f"""
    (
    = del $teacher
    = empty_cache()
    |
    )

    - $student = model({_INPUTS})
    + $student = defer_forward(self, model, return_outputs, {_INPUTS})
    ~ $student

    - $teacher = self.teacher_model({_INPUTS})
    + $teacher = defer_beside($student, self.teacher_model, {_INPUTS})

    ~ $student
    ~ $teacher
    (
    = $student_logits = $student.logits[:, $start:-1, :]
    = $teacher_logits = $teacher.logits[:, $start:-1, :]
    |
    = $student_logits = $student.logits[:, :-1, :]
    = $teacher_logits = $teacher.logits[:, :-1, :]
    )
    {_DIVERGENCE}

    (
    ! self.use_liger_gkd_loss
    - empty_cache()
    + empty_cache() if built_logits($student) else None
    |
    - empty_cache()
    + empty_cache() if self.use_liger_gkd_loss or built_logits($student) else None
    )
    = return ($_, $student) if return_outputs else $_

    ? $student = self._forward_redirection($$_)
    ? $student = $_($$_, use_cache=False)
    ? $teacher = $_($$_, use_cache=False)
    ? $student.last_hidden_state
    ? $teacher.last_hidden_state
    ? del $student, $teacher
    ! $student
    ! $teacher
    ! $student_logits
    ! $teacher_logits
"""


def _early(keep_logits: str) -> str:
    return f"""- $student = model({_INPUTS})
    + $student = defer_forward(self, model, {keep_logits}, {_INPUTS})"""


# Up to TRL 1.8 a teacher's server, and the loss on top tokens alone, have branches that read the logits.
_SPARSE = "self.beta > 0 and self.loss_top_k == 1"
_EARLY = f"""
    (
    {_early("return_outputs")}
    |
    {_early(f"return_outputs or self.use_teacher_server or ({_SPARSE})")}
    = self.use_teacher_server

    = $served = $student.logits[:, $_:-1, :]
    = F.log_softmax($served / self.temperature, dim=-1)
    )

    - $teacher_logits = self._get_teacher_logits(inputs)
    + $teacher_logits = defer_teacher(self, $student, inputs)
    = $student_logits = $student.logits[:, $start:-1, :]
    = $teacher_logits = $teacher_logits[:, $start:-1, :]
    (
    = {_SPARSE}
    ? self._compute_local_sparse_top_1_divergence_loss(student_logits=$served, teacher_logits=$teacher_logits, $$_)
    |
    )

    {_DIVERGENCE}

    = return ($_, $student) if return_outputs else $_
    ! $student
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

_BOTH_STATES = """= $states = self._get_last_hidden_state($$_)

            = $taught = self._forward_redirection($_, $_, self._get_last_hidden_state, $$_)"""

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
    _gkd(
        name="gkd-logits",
        function="GKDTrainer.compute_loss",
        uses=("defer_forward", "defer_beside", "chunked_divergence", "built_logits"),
        patch=_GKD,
        matches=(_GKD_CASE.format(liger=""), _GKD_CASE.format(liger=_LIGER_CASE)),
        near_misses=tuple(
            _GKD_CASE.format(liger=liger).replace(*change)
            for liger in ("", _LIGER_CASE)
            for change in [
                ("    loss = self.gen", "    x = x / 2\n    loss = self.gen"),
                ("    return (", "    loss += s.loss\n    return ("),
                ("t.logits[:, :-1", "t.logits[:, 1:"),
            ]
        ),
    ),
    # Changes nothing. Both passes are put off until the divergence, so they must not need a context that ends earlier.
    _gkd(
        name="gkd-contexts",
        function="GKDTrainer.compute_loss",
        patch=f"""
            = $_ = model({_INPUTS})
            = with torch.no_grad():
            =     $...
            =     $_ = self.teacher_model({_INPUTS})
            =     $...
            = $_ = self.generalized_jsd_loss($$_)
        """,
        matches=(_GKD_CASE.format(liger=""),),
        near_misses=(_GKD_CASE.format(liger="").replace("no_grad()", "no_grad(), model.disable_adapter()"),),
    ),
    _on_logits(
        name="distillation-logits",
        function="DistillationTrainer.compute_loss",
        uses=("defer_forward", "defer_teacher", "chunked_divergence"),
        patch=_EARLY,
        matches=(_EARLY_CASE,),
        near_misses=(
            _EARLY_CASE.replace("y[:, n - 1", "y[:, n"),
            _EARLY_CASE.replace("    return", "    self.log(y.max())\n    return"),
        ),
    ),
    # Changes nothing. `defer_teacher` replaces this method.
    _on_logits(
        name="distillation-teacher",
        function="DistillationTrainer._get_teacher_logits",
        patch=f"""
            = self.teacher_model.eval()
            = with torch.no_grad():
            =     $...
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
    _on_states(
        name="distillation-states",
        function="DistillationTrainer._get_last_hidden_state",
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
    _on_states(
        name="distillation-masking",
        function="DistillationTrainer._compute_loss",
        patch=f"""
            = $completion = inputs["completion_mask"]
            (
            = $mask = $completion if "tool_mask" not in inputs else $completion * inputs["tool_mask"]
            {_BOTH_STATES}

            (
            = $own = $mask[$rows] if $_ else torch.zeros_like($mask[:1])

            = _chunked_divergence_loss($states[$rows], $taught, $_, $_, $own, $$_)
            |
            = _chunked_divergence_loss($states, $taught, $_, $_, $mask, $$_)
            )
            |
            {_BOTH_STATES}

            = _chunked_divergence_loss($states, $taught, $_, $_, $completion, $$_)
            )

            ? $states = $states.to($_)
            ? $states.device
            ? self.liger_loss(
            ?     student_input=$states.reshape(-1, $states.size(-1)),
            ?     teacher_input=$taught.reshape(-1, $taught.size(-1)),
            ?     $$_,
            ? )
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
