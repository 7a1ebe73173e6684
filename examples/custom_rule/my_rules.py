"""A replacement, and a rule that puts it into `my_loop`."""

from torch import Tensor, nn

import patchkit
from patchkit.kernels import linear_logprobs


def fused_logprobs(head: nn.Linear, hidden: Tensor, targets: Tensor) -> Tensor:
    return linear_logprobs(hidden, head.weight, targets, head.bias).logprobs


CASE = """
def loss(layer, x, y):
    z = layer(x)
    return torch.log_softmax(z, dim=-1).gather(-1, y[..., None]).squeeze(-1).sum()
"""

patchkit.RL_REPLACEMENTS["fused_logprobs"] = fused_logprobs
patchkit.RL_REPLACEMENTS.add_rule(
    patchkit.Rule(
        name="my-loop-head",
        feature="head",
        module="my_loop",
        function="sequence_loss",
        uses=("fused_logprobs",),
        patch="""
            - $logits = $head($hidden)
            - torch.log_softmax($logits, dim=-1).gather(-1, $targets[..., None]).squeeze(-1)
            + fused_logprobs($head, $hidden, $targets)
            ! $logits
        """,
        matches=(CASE,),
        near_misses=(CASE.replace(".sum()", ".sum() + z.max()"), CASE.replace("(z, dim", "(z / 2, dim")),
    )
)
