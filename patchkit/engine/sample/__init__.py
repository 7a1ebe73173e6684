"""The sampler. docs/internals/sampler.md is its map.

`entry` takes the place of the loop inside `generate`, and `job` says whether the call is one for it. `loop` then runs
the prompts with `prefill`, and takes turns with `choice`, from logits to tokens, and `step`, from tokens to logits.
`ranks` stands between `job` and `loop` where there are several, and `shards` makes their weights whole.
"""
