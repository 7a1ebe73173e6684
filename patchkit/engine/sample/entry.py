"""Call a model's own `generate`, with the sampler in the place of its decoding loop.

So the config, the processors and the stopping criteria are whatever the installed transformers makes of the arguments.
"""

import functools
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
from patchkit.engine.sample.ranks import Ranks
from patchkit.engine.swaps import Swap
from patchkit.patcher.report import JOURNAL


@torch.compiler.disable
def generate(module: Any, caller: Caller, /, *args: Any, **kwargs: Any) -> Any:
    """`module.generate(*args, **kwargs)`. Where that runs as stock, the report says why."""
    ranks = Ranks(module, caller.gathers)
    if reason := obstacle_to(module, kwargs):
        caller.record("sampling", reason)
        with ranks.around(kwargs, is_known=False):
            return module.generate(*args, **kwargs)
    is_reached, encoding = False, Encoding()

    def loop(stock: Function, inner: Any, input_ids: Tensor, **arguments: Any) -> Any:
        nonlocal is_reached
        if is_reached or arguments["generation_config"].is_assistant:  # a processor, too, may generate for itself
            return stock(inner, input_ids, **arguments)
        is_reached, is_stock, start = True, False, time.perf_counter()

        def as_stock(reason: Reason, **changes: Any) -> Any:
            nonlocal is_stock
            is_stock = True
            caller.record("sampling", reason)
            return stock(inner, input_ids, **encoding.done(arguments | changes))

        alone = functools.partial(stock, inner, input_ids, **arguments | {"synced_gpus": False})
        find = functools.partial(job_of, module, inner, input_ids, arguments, alone, caller)
        result = ranks.decode(find, bool(arguments.get("synced_gpus")), as_stock)
        if not is_stock:
            JOURNAL.seconds["sampling"] += time.perf_counter() - start
        return result

    swapped = wrapped(GenerationMixin, "_sample", loop, Swap.LOOP)
    with swapped, encoding.put_off(kwargs), ranks.around(kwargs, is_known=True):
        result = module.generate(*args, **kwargs)
    if not is_reached:
        caller.record("sampling", Why.DECODING_STRATEGY())
    return result
