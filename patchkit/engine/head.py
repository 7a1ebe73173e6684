"""From the scored tokens' hidden states to their scores, on the fused head, and back into the batch's shape."""

import contextlib
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from patchkit.engine.model.describe import upcasts_its_input
from patchkit.engine.model.logit_transform import LogitTransform
from patchkit.engine.request import Caller, Request
from patchkit.engine.run.steps import Result, Step
from patchkit.kernels import TokenScores
from patchkit.kernels.backend import autocast_dtype
from patchkit.kernels.head.api import scatter_scores
from patchkit.kernels.losses.candidates import candidate_logprobs
from patchkit.kernels.losses.projection import Projection
from patchkit.patcher.report import JOURNAL


def apply(
    project: Callable[..., Any], head: nn.Linear, transform: LogitTransform, float32: bool, states: Tensor, step: Step
) -> Any:
    """Call `project` with the operands, and under the autocast, that stock's product would have."""
    device = states.device.type
    if float32 or upcasts_its_input(head):
        states = states.float()
    with torch.autocast(device, enabled=False) if float32 else contextlib.nullcontext():
        dtype = head.weight.dtype if autocast_dtype(device) else states.dtype
        bias = None if head.bias is None else head.bias.to(dtype)
        return project(Projection(states, head.weight.to(dtype), bias, transform.scale, transform.softcap), step)


def logprobs(request: Request, caller: Caller, states: Projection, targets: Tensor) -> TokenScores:
    """For targets that are all valid."""
    JOURNAL.tokens.update(projected=len(targets))
    return caller.logprobs(
        states.hidden,
        states.weight,
        targets,
        states.bias,
        temperature=request.temperature,
        logit_scale=states.logit_scale,
        softcap=states.softcap,
        expected_grad=torch.ones_like(targets) if request.mean_loss else None,
        lookahead=not request.entropy_in_loss,
        check_targets=False,
        **dict.fromkeys(request.statistics, True),
    )


def token_scores(request: Request, caller: Caller, states: Projection, step: Step) -> TokenScores:
    if request.candidates is None:
        return logprobs(request, caller, states, step.targets)
    with torch.set_grad_enabled(torch.is_grad_enabled() and request.entropy_in_loss):
        statistics = logprobs(request, caller, states, step.targets)  # these are over the whole vocabulary
    width = request.targets.shape[1]
    candidates = request.candidates.to(step.targets.device)[step.destinations // width, step.destinations % width]
    return statistics._replace(logprobs=candidate_logprobs(states, step.targets, candidates, request.temperature))


def scatter(results: Sequence[Result], shape: torch.Size) -> TokenScores:
    fields = zip(*(result.projected for result in results), strict=True)
    flat = TokenScores._make(None if pieces[0] is None else torch.cat(pieces) for pieces in fields)
    return scatter_scores(flat, torch.cat([result.step.destinations for result in results]), shape)
