"""A head with the right log-probs and 1% too much gradient, which clipping and Adam would both hide."""

import patchkit
from patchkit import kernels


def too_steep(*args, **kwargs):
    scores = kernels.linear_logprobs(*args, **kwargs)
    return scores._replace(logprobs=scores.logprobs + 0.01 * (scores.logprobs - scores.logprobs.detach()))


patchkit.RL_REPLACEMENTS["linear_logprobs"] = too_steep
