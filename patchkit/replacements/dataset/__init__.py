"""What SFT's rewritten dataset preparation calls.

TRL still chooses the passes, and writes each as a function of one row. `passes` picks how to run that function over a
batch: `columns` has it as an array operation, `token_batches` batches its tokenizer calls, or `rows` just calls it.
`functions` reads it, to tell which of those is exact. Older releases need `closures` and `transforms` first.
"""
