"""Call a model's own `generate`, with the sampler in the place of its decoding loop.

So the config, the processors and the stopping criteria are whatever the installed transformers makes of the arguments.
"""

import time
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationMixin

from patchkit.engine.context import Function, wrapped
from patchkit.engine.reasons import Reason, Why
from patchkit.engine.request import Caller
from patchkit.engine.sample.encoding import Encoding
from patchkit.engine.sample.job import job_of, obstacle_to
from patchkit.engine.sample.loop import sample
from patchkit.engine.swaps import Swap
from patchkit.patcher.report import JOURNAL


@torch.compiler.disable
def generate(module: Any, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
    """`module.generate(*args, **kwargs)`. Where that runs as stock, the report says why."""
    if reason := obstacle_to(module, kwargs):
        caller.record("sampling", reason)
        return module.generate(*args, **kwargs)
    is_reached, encoding = False, Encoding()

    def loop(stock: Function, inner: Any, input_ids: Tensor, **arguments: Any) -> Any:
        nonlocal is_reached

        def as_stock() -> Any:
            return stock(inner, input_ids, **arguments)

        if is_reached or arguments["generation_config"].is_assistant:  # a processor, too, may generate for itself
            return as_stock()
        is_reached, start = True, time.perf_counter()
        job = job_of(module, inner, input_ids, arguments, as_stock, caller)
        if isinstance(result := job if isinstance(job, Reason) else sample(job), Reason):
            caller.record("sampling", result)
            return stock(inner, input_ids, **encoding.done(arguments))
        JOURNAL.seconds["sampling"] += time.perf_counter() - start
        return result

    with wrapped(GenerationMixin, "_sample", loop, Swap.LOOP), encoding.put_off(kwargs):
        result = module.generate(*args, **kwargs)
    if not is_reached:
        caller.record("sampling", Why.DECODING_STRATEGY())
    return result
