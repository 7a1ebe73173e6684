"""The host's work on images, done once for each distinct one, with stock's results bit for bit.

`decoding` is for the rows that a loader fetches, and `processing` for a processor's call. Rewritten trainers call
`sites`, which decides how much of either is safe there.
"""
