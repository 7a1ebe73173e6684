"""Record each optimizer step, through torch's own hooks, so that a loop written by hand is seen as a trainer's is."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from patchkit.cli.verification import models
from patchkit.cli.verification.digests import checksum, digest, sampled_rows, sketch
from patchkit.cli.verification.hooks import Wrapper, around, intercept
from patchkit.cli.verification.meter import Meter
from patchkit.cli.verification.models import Precision
from patchkit.cli.verification.records import Step
from patchkit.cli.verification.sampling import Sampling
from patchkit.cli.verification.tape import Tape

if TYPE_CHECKING:
    from patchkit.cli.verification.worker import Worker

_MOST_OVERFLOWS = 16  # by then the loss scale has fallen from its default to 1
_SAMPLED = {"prompt_ids", "prompt_mask", "completion_ids", "completion_mask", "advantages"}


class Recorder:
    def __init__(self, worker: "Worker") -> None:
        self._worker, self._job, self._run = worker, worker.job, worker.run
        self._meter = Meter()
        self._tape = Tape(self._job.folder / "tape", self._job.side == "stock", self._meter, worker.diverge)
        self._precision = Precision(force_float32=self._job.side == "float32")
        self._models: list[nn.Module] = []
        self._first_weights = ""
        self._has_trainer = self._unscaled = self._in_backward = False
        self._updates: list[contextlib.ExitStack] = []  # an optimizer may step inside a scaler, or inside another
        # Of the step under way:
        self._losses: list[Tensor] = []
        self._batches: list[str] = []
        self._micro_batches: list[dict[str, Any]] = []

    def install(self) -> None:
        self._tape.install(Sampling(self._run.samples))
        self._precision.install()
        around(Optimizer, "__init__", self._new_optimizer)
        around(Tensor, "backward", self._backward)
        around(torch.amp.GradScaler, "unscale_", self._unscale)
        around(torch.amp.GradScaler, "step", self._scaled_step)
        around(nn.utils, "clip_grad_norm_", _without_limit("max_norm"))
        around(nn.utils, "clip_grad_value_", _without_limit("clip_value"))
        register_optimizer_step_pre_hook(lambda optimizer, *_: self._enter(optimizer, scale=None))
        register_optimizer_step_post_hook(lambda *_: self._updates.pop().close())
        intercept("transformers.trainer:Trainer.train", self._train)
        intercept("transformers.trainer_callback:CallbackHandler.on_train_begin", self._on_train_begin)
        intercept("transformers.trainer_callback:CallbackHandler.on_train_end", lambda *_, **__: self._worker.finish())

    def _new_optimizer(self, original: Wrapper, optimizer: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(optimizer, *args, **kwargs)
        if not self._updates:
            self._start(optimizer)

    def _on_train_begin(self, original: Wrapper, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        control = original(handler, *args, **kwargs)
        self._start(handler.optimizer)  # again: a checkpoint may have been loaded since
        return control

    def _start(self, optimizer: Optimizer) -> None:
        if not self._models:  # for a loop that samples by itself
            around(torch, "multinomial", self._tape.wrapper("multinomial"))
        self._models, weights = models.live_models(), models.trained_by(optimizer)
        self._precision.meet(self._models)
        if sum(map(models.switch_off_dropout, self._models)):
            self._run.notes.append("Dropout was switched off, since the contract lets it draw other numbers.")
        if models.fill_zero_matrices(weights):
            self._run.notes.append("Trained matrices of zeros, such as LoRA's B, were given small random values.")
        trained = set(map(id, weights))
        owners = [model for model in self._models if not trained.isdisjoint(map(id, model.parameters()))]
        self._first_weights = digest(sorted({checksum(model.parameters()) for model in owners}))
        self._losses.clear()
        self._worker.start_training()
        self._meter.restart(weight.device for weight in weights)

    def _train(self, original: Wrapper, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        self._has_trainer = True
        self._tape.attach(trainer)
        around(trainer, "get_batch_samples", self._get_batch_samples)
        around(trainer, "compute_loss_context_manager", self._before_loss)
        if trainer.args.max_grad_norm:  # clipping would hide a gradient that is wrong by a factor
            trainer.args.max_grad_norm = math.inf
        with self._worker.never_returning(trainer):
            original(trainer, *args, **kwargs)

    def _get_batch_samples(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        samples = original(*args, **kwargs)
        with self._meter.paused():
            self._batches.append(digest(samples[0]))
        return samples

    def _before_loss(self, original: Wrapper) -> Any:
        """Reads the micro-batch from `training_step`, which calls this. A wrapper of `compute_loss` would be given it,
        but would also make the planner decline."""
        frame = inspect.currentframe()
        while frame is not None and frame.f_code.co_name != "training_step":
            frame = frame.f_back
        inputs = frame and frame.f_locals.get("inputs")
        if isinstance(inputs, dict) and inputs.keys() >= _SAMPLED:
            self._micro_batches.append({name: inputs[name] for name in _SAMPLED})
        return original()

    def _backward(self, original: Wrapper, loss: Tensor, /, *args: Any, **kwargs: Any) -> None:
        outer, self._in_backward = self._in_backward, True
        if not outer and loss.numel() == 1:
            self._losses.append(loss.detach().clone())
        try:
            original(loss, *args, **kwargs)
        finally:
            self._in_backward = outer

    def _unscale(self, original: Wrapper, /, *args: Any, **kwargs: Any) -> None:
        self._unscaled = True
        original(*args, **kwargs)

    def _scaled_step(self, original: Wrapper, scaler: Any, /, optimizer: Optimizer, *args: Any, **kwargs: Any) -> Any:
        """After an overflow the scaler does not call the optimizer, and the runs' steps must still line up."""
        self._enter(optimizer, scaler.get_scale() if scaler.is_enabled() else None)
        result = original(scaler, optimizer, *args, **kwargs)
        self._updates.pop().close()
        return result

    def _enter(self, optimizer: Optimizer, scale: float | None) -> None:
        update = contextlib.ExitStack()
        if not self._updates:
            update.enter_context(self._update(optimizer, scale))
        self._updates.append(update)

    @contextlib.contextmanager
    def _update(self, optimizer: Optimizer, scale: float | None) -> Iterator[None]:
        weights = models.trained_by(optimizer)
        with contextlib.ExitStack() as stack:
            with self._meter.paused():
                divisor = 1.0 if scale is None or self._unscaled else scale
                named = enumerate(zip(models.names_of(weights, self._models), weights, strict=True))
                gradients = {name: sketch(w.grad, i) / divisor for i, (name, w) in named if w.grad is not None}
                identity = digest([self._first_weights, checksum(weights)])
                for weight in weights if self._job.side == "float32" else ():
                    weight.grad = None if scale is None else weight.grad  # spares the optimizer's state
                stack.enter_context(models.held_back(optimizer))
            yield
        with self._meter.paused():
            overflowed = scale is not None and not all(np.isfinite(part).all() for part in gradients.values())
            losses = tuple(float(loss) / (scale or 1.0) for loss in self._losses)
            # In any order, because the planner regroups rows among the micro-batches of a step.
            rows = sorted(row for batch in self._micro_batches for row in sampled_rows(batch))
            batches = digest([self._batches, rows])
            self._run.steps.append(Step(identity, batches, losses, gradients, overflowed, *self._meter.read()))
            self._conclude_step(weights[0].device if weights else torch.device("cpu"))
            models.nudge(weights, len(self._run.steps))
        self._meter.restart(weight.device for weight in weights)

    def _conclude_step(self, device: torch.device) -> None:
        run = self._run
        self._losses, self._batches, self._micro_batches, self._unscaled = [], [], [], False
        run.precision = self._precision.name
        run.device = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        if self._tape.calls:
            run.notes.append("Stock's samples, and a trainer's rewards, were replayed. The steps' figures omit them.")
        if not self._has_trainer:
            run.notes.append("This loop is not a Trainer's, so its data is seeded but not compared.")
        self._worker.end_step()
        # Stock goes on until it has enough steps to compare, and the others take as many as it did.
        spare = min(sum(step.overflowed for step in run.steps), _MOST_OVERFLOWS) if self._job.side == "stock" else 0
        if len(run.steps) >= self._job.steps + spare:
            self._worker.finish()


def _without_limit(name: str) -> Wrapper:
    def clip(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments[name] = math.inf
        return original(*call.args, **call.kwargs)

    return clip
