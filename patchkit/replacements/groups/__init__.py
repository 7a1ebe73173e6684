"""GRPO's and RLOO's groups: which rows have no gradient, and which may share a micro-batch.

`losses` says what the trainer's loss allows, with `trial` as a second line of defence. `zero_rows` and `regroup` are
what the rewritten trainers call, and `census` keeps their logged means. docs/internals/planner.md has the reasons.
"""
