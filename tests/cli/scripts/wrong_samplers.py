"""Faults for the sampler. As a file of rules, it puts in the one that SAMPLER_FAULT names."""

import functools
import os
from dataclasses import replace

import torch
from transformers import LogitsProcessorList, TemperatureLogitsWarper

from patchkit.engine.context import wrapped
from patchkit.engine.sample import loop, ranks


def temperature(sample, job):
    """It leaves the logits right, and so shows only in the tokens."""
    kept = [each for each in job.processors if not isinstance(each, TemperatureLogitsWarper)]
    return sample(replace(job, processors=LogitsProcessorList(kept)))


def positions(sample, job):
    """The new tokens are one place too far from their prompt."""
    with wrapped(loop, "prefill", lambda prefill, _, *args: prefill(job, *args), None):
        return sample(replace(job, shifts=job.shifts + 1))


def draw(sample, job):
    result = sample(job)
    torch.rand(1, device=job.input_ids.device)
    return result


FAULTS = {fault.__name__: fault for fault in (temperature, positions, draw)}
if name := os.environ.get("SAMPLER_FAULT"):
    ranks.sample = functools.partial(FAULTS[name], ranks.sample)
