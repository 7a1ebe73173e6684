"""Scores and samples tokens. It knows transformers and PEFT, not TRL. docs/internals/architecture.md is its map.

Start at `score`. It uses, in this order: `model` to describe the model, `plan` to lay out the batch, `run` to call the
model, with `layers` fused, and `head` to project. `provenance` tells known code from foreign.
`sample` is the other operation, and starts at its `entry`.
"""
