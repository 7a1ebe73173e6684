"""Record each optimizer step, through torch's own hooks, so that a loop written by hand is seen as a trainer's is."""

import contextlib
import inspect
import math
import sys
from collections.abc import Iterator, Mapping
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
from patchkit.cli.verification.models import Precision, Rate
from patchkit.cli.verification.records import Draws, Step
from patchkit.cli.verification.redraws import MicroBatch, redraw, switch
from patchkit.cli.verification.sampling import Sampling
from patchkit.cli.verification.tape import Tape

if TYPE_CHECKING:
    from patchkit.cli.verification.worker import Worker

_MOST_OVERFLOWS = 16  # by then the loss scale has fallen from its default to 1


class Recorder:
    def __init__(self, worker: "Worker") -> None:
        self._worker, self._job, self._run = worker, worker.job, worker.run
        self._meter = Meter()
        self._tape = Tape(self._job.folder / "tape", self._job.side == "stock", self._meter, worker.diverge)
        self._precision = Precision(force_float32=self._job.side == "float32")
        self._models: list[nn.Module] = []
        self._first_weights = ""
        self._rates: list[Rate] = []  # of the dropout that training would run
        self._trainer: Any = None
        self._trainers_steps = 0  # that it has left as it starts
        self._to_redraw: MicroBatch | None = None
        self._unscaled = self._in_backward = False
        self._updates: list[contextlib.ExitStack] = []  # an optimizer may step inside a scaler, or inside another
        # Of the step under way:
        self._losses: list[Tensor] = []
        self._batches: list[str] = []
        self._micro_batches: list[MicroBatch] = []

    def install(self) -> None:
        self._meter.install()
        self._tape.install(Sampling(self._run, self._meter))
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
            if self._trainer is None:
                self._announce_step()

    def _on_train_begin(self, original: Wrapper, handler: Any, /, *args: Any, **kwargs: Any) -> Any:
        control = original(handler, *args, **kwargs)
        self._trainers_steps = self._trainer.state.max_steps - self._trainer.state.global_step if self._trainer else 0
        self._start(handler.optimizer)  # again: a checkpoint may have been loaded since
        self._announce_step()
        return control

    def _start(self, optimizer: Optimizer) -> None:
        if not self._models:  # for a loop that samples by itself
            around(torch, "multinomial", self._tape.wrapper("multinomial"))
        self._models, weights = models.live_models(), models.trained_by(optimizer)
        self._precision.meet(self._models)
        if models.fill_zero_matrices(weights):
            self._run.notes.append("Trained matrices of zeros, such as LoRA's B, were given small random values.")
        trained = set(map(id, weights))
        owners = [model for model in self._models if not trained.isdisjoint(map(id, model.parameters()))]
        for model in self._models:
            switch(rates := models.rates_in(model), on=False)
            self._rates += rates if model in owners or model.training else ()
        self._run.dropout = models.describe(self._rates)
        if any("neftune_noise_alpha" in vars(module) for model in owners for module in model.modules()):
            self._run.notes.append("NEFTune was on in the steps: it draws stock's noise, so it is compared exactly.")
        self._first_weights = digest(sorted({checksum(model.parameters()) for model in owners}))
        self._losses.clear()
        self._worker.start_training()
        self._meter.restart(weight.device for weight in weights)

    def _train(self, original: Wrapper, trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        self._trainer = trainer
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
        names = frame.f_locals if frame else {}
        if frame and isinstance(inputs := names.get("inputs"), Mapping):
            is_trainers = frame.f_globals["__name__"] == "transformers.trainer"
            batch = MicroBatch(names.get("model"), dict(inputs), names.get("num_items_in_batch"), is_trainers)
            self._micro_batches.append(batch)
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
            rows = sorted(row for each in self._micro_batches if each.is_sampled for row in sampled_rows(each.inputs))
            batches = digest([self._batches, rows])
            self._run.steps.append(Step(identity, batches, losses, gradients, overflowed, self._meter.cost))
            self._conclude_step(weights)
            models.nudge(weights, len(self._run.steps))
        self._meter.restart(weight.device for weight in weights)

    def _conclude_step(self, weights: list[Tensor]) -> None:
        run, device = self._run, weights[0].device if weights else torch.device("cpu")
        for batch in self._micro_batches if run.dropout else ():
            if self._to_redraw is None or not batch.is_sampled or batch.inputs["advantages"].any():
                self._to_redraw = batch
        self._losses, self._batches, self._micro_batches, self._unscaled = [], [], [], False
        run.precision = self._precision.name
        run.device = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
        if self._tape.calls:
            run.notes.append("Every side trained on stock's samples and rewards, which were replayed.")
        if self._trainer is None:
            run.notes.append("This loop is not a Trainer's, so its data is seeded but not compared.")
        self._worker.end_step()
        if len(run.steps) < self._last_step():
            self._announce_step()
            return
        self._worker.take_report()
        if run.dropout and self._job.side != "float32":
            self._try_dropout(weights)
        self._worker.finish()

    def _last_step(self) -> int:
        """Stock goes on until it has enough steps to compare, and the others take as many as it did."""
        steps = self._run.steps
        spare = min(sum(step.overflowed for step in steps), _MOST_OVERFLOWS) if self._job.side == "stock" else 0
        return min(self._job.steps + spare, self._trainers_steps or sys.maxsize)

    def _announce_step(self) -> None:
        self._worker.announce(f"step {len(self._run.steps) + 1} of {self._last_step()}")

    def _try_dropout(self, weights: list[Tensor]) -> None:
        if self._trainer is None:
            self._run.draws = Draws(untried="verify cannot repeat a micro-batch of a loop that is not a Trainer's")
        elif self._to_redraw is None or not self._to_redraw.is_trainers:
            self._run.draws = Draws(untried="this trainer has a training_step of its own")
        elif not self._job.draws:
            self._run.draws = Draws(untried="--draws is 0")
        else:
            named = dict(zip(models.names_of(weights, self._models), weights, strict=True))
            with self._tape.stopped():
                draws = redraw(self._job, self._trainer, self._to_redraw, named, self._rates, self._worker.announce)
            self._run.draws, self._run.dropout = (draws, self._run.dropout) if draws else (Draws(), "")


def _without_limit(name: str) -> Wrapper:
    def clip(original: Wrapper, /, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments[name] = math.inf
        return original(*call.args, **call.kwargs)

    return clip
