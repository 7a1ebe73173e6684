"""One step of decoding: a token for each row.

`cache` holds keys and values, which `store` and `attention` use in Triton and `torch_attention` anywhere. `products`
and `stream` are the rest of a fused layer, and `choice` goes from logits to tokens. The kernels that a CUDA graph
replays `overlap`, read the step's number from the device, and are not compiled for a length or for a number of rows.
"""
