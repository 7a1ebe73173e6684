"""Which tokens of a batch run, in what layout, and which run backward. docs/planner.md has the reasons.

`choice` picks the savings that are exact here: `losses` knows what the trainer allows, and `decoder` what the model
does. `packing` and `passes` turn the batch into passes, and `running` runs one. `regroup` and `zero_rows` are what
the rewritten GRPO and RLOO trainers call.
"""
