"""GRPO's and RLOO's groups: which rows have no gradient, and which may share a micro-batch.

`losses` says what the trainer's loss allows, with `trial` as a second line of defence. `regroup` moves the rows, and
`census` and `balancing` keep the logged means. docs/internals/planner.md has the reasons.
"""
