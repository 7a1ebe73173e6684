"""The elementwise parts of a decoder layer.

`api` has the public functions, with their checks, and `formulas` their torch paths. Each operation has a pair of
kernels, plain launchers that write into given buffers, and an autograd function. The engine's fused layer calls the
launchers. Arithmetic is float32, rounded once, and nothing specialises on the number of tokens.
"""
