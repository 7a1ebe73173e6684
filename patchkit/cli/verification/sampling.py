"""Run a call of `generate` for real, and then once more along stock's tokens. Every side does both, and keeps neither.

The first shows which tokens are chosen, and the second the distribution that they are chosen from.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from patchkit.cli.verification.digests import digest
from patchkit.cli.verification.hooks import Wrapper, intercept
from patchkit.cli.verification.meter import Meter
from patchkit.cli.verification.models import dropout_rates
from patchkit.cli.verification.records import Run, Sample
from patchkit.cli.verification.seeds import random_states, set_random_states
from patchkit.engine.context import wrapped
from patchkit.patcher.report import JOURNAL

if TYPE_CHECKING:
    from patchkit.engine.request import Caller

FORCED_TOKENS = 32  # of each row

_CALLBACKS = "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"
_USED_UP = "cache", "past_key_values", "streamer", "custom_generate"  # a call that is given one cannot be made twice


class Sampling:
    def __init__(self, run: Run, meter: Meter) -> None:
        self._samples, self._notes, self._meter = run.samples, run.notes, meter
        self._engine: Callable[..., Any] | None = None  # the way into the sampler that the call under way took

    def install(self) -> None:
        intercept("patchkit.engine.sample.entry:generate", self._enter)

    def _enter(self, original: Wrapper, module: Any, caller: "Caller", /, *args: Any, **kwargs: Any) -> Any:
        outer, self._engine = self._engine, functools.partial(_unreported, original, module, caller)
        try:
            return original(module, caller, *args, **kwargs)
        finally:
            self._engine = outer

    def run(self, stocks: Any, original: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        """`stocks` is stock's result, or None on stock's side. All else is left as the real call leaves it."""
        from patchkit.engine.sample.precision import update_autocast

        precision = update_autocast(model) if stocks is None else contextlib.nullcontext()  # as the sampler may
        if isinstance(precision, torch.autocast) and "_original_forward" not in vars(model):  # accelerate's autocast
            self._notes.append(
                "Stock sampled under autocast, as the sampler does. A real stock run samples in float32."
            )
        with precision:
            return self._run(stocks, original, model, *args, **kwargs)

    def _run(self, stocks: Any, original: Wrapper, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        from transformers import GenerationMixin

        loops: list[tuple[int, Any]] = []

        def note(loop: Wrapper, inner: Any, input_ids: Tensor, **arguments: Any) -> Any:
            if inner is model and not (config := arguments["generation_config"]).is_assistant:
                loops.append((input_ids.shape[1], config._pad_token_tensor))
            return loop(inner, input_ids, **arguments)

        before, counted = random_states(), JOURNAL.tokens["sampled"]
        with wrapped(GenerationMixin, "_sample", note, None), self._meter.counting("sampling"):
            result = original(model, *args, **kwargs)
        self._meter.cost.columns += _sequences(result).shape[1] - loops[0][0] if loops else 0
        if not loops or model.config.is_encoder_decoder or _has_dropout(model):
            self._samples.append(None)
            return result
        tokens, states = _sequences(result).cpu().numpy().copy(), random_states()
        (width, pad), by_sampler = loops[0], JOURNAL.tokens["sampled"] > counted

        logprobs = None
        if len(args) <= 2 and all(kwargs.get(name) is None for name in _USED_UP):
            # The engine takes only the first loop of a call, so the second must enter it anew.
            generate = self._engine if by_sampler and self._engine else functools.partial(original, model)
            options = {name: value for name, value in kwargs.items() if name not in _CALLBACKS}
            along = _sequences(result if stocks is None else stocks)[:, : width + FORCED_TOKENS]
            set_random_states(before)  # the model may draw noise
            logprobs = _forced(functools.partial(generate, *args, **options), along).numpy()
            set_random_states(states)
        has_callbacks = len(args) > 2 or any(map(kwargs.get, _CALLBACKS))
        ending = digest([states.on_cpu, () if model.device.type == "cpu" else states.on_gpus])
        padding = -1 if pad is None else int(pad)
        self._samples.append(Sample(tokens, width, padding, ending, logprobs, has_callbacks, by_sampler))
        return result


def _sequences(result: Any) -> Tensor:
    return result if isinstance(result, Tensor) else result.sequences


def _has_dropout(model: Any) -> bool:
    """Only before training starts, when verify switches it off."""
    return any(dropout_rates(module) for module in model.modules() if module.training)


def _forced(generate: Callable[..., Any], along: Tensor) -> Tensor:
    """The log-probs of the new tokens in `along`, before temperature and truncation. It may stop short of padding."""
    from transformers import LogitsProcessorList, MaxLengthCriteria, StoppingCriteriaList

    columns = []

    def force(input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = along[:, input_ids.shape[1], None].to(scores.device)
        columns.append(scores.detach().float().log_softmax(-1).gather(1, tokens))
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens, 0.0)

    criteria = StoppingCriteriaList([MaxLengthCriteria(along.shape[1])])
    generate(logits_processor=LogitsProcessorList([force]), stopping_criteria=criteria)
    return torch.cat(columns, 1).cpu()


def _unreported(generate: Wrapper, module: Any, caller: "Caller", /, *args: Any, **kwargs: Any) -> Any:
    """The report counts only the script's own calls."""
    tokens, seconds = JOURNAL.tokens.copy(), JOURNAL.seconds.copy()
    with wrapped(JOURNAL, "record", lambda *_: None, None):
        result = generate(module, caller, *args, **kwargs)
    JOURNAL.tokens, JOURNAL.seconds = tokens, seconds
    return result
