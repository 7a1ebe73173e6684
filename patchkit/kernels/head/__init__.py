"""The fused head: hidden states to per-token log-probs, without ever holding all the logits.

For one token, with x = W h + b and target t:

    z = softcap(logit_scale * x) / temperature        p = softmax(z)
    d log p_t / dz = onehot(t) - p                    d entropy / dz = -p (log p + entropy)

`api` checks the arguments, `chunks` runs the `products` tile by tile, and `triton_tiles` or `torch_tiles` turns a
tile of x into statistics or, in place, into its gradient. `layout` is what they agree on. An `objective` adds
cross-entropy's options.
"""
