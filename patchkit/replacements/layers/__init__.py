"""What rewritten modeling files call. docs/layers.md has the reasons.

`operations` runs one norm, RoPE or gated activation on its kernel. `tracing` watches a decoder layer call those, and
`reading` looks at its live modules; if both find the dense form, `substitution` runs it as one lean function.
"""
