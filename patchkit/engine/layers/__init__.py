"""The fused decoder layer, composed of parts. docs/internals/models.md says how to add one. All of it needs Triton.

`parts` is the interface. `weights`, `token_mixers` and `channel_mixers` have one file for each kind, `projection` puts
weights side by side with their adapters, and `glue` makes a layer of mixers. `forms` finds these in a model's modules,
by a `trace`, and `readings` gives them the live tensors. `fusion` swaps them in for a pass, `runner` runs them under
autograd and as CUDA graphs, and `decode` swaps them in for a step of the sampler. `calls` sorts a layer's arguments,
`exchange` passes those that are not the stream, and `tail` leaves out tokens that the last layers do not need.
"""
