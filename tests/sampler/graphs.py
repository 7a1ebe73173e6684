"""A CUDA graph's behaviour on a CPU: a replay repeats the captured operations on the same tensors, and no Python."""

import functools

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from triton.runtime.interpreter import InterpretedFunction


class Capture(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, operation, _types, args=(), kwargs=None):
        assert torch.Tag.data_dependent_output not in operation.tags, f"{operation} waits for the device"
        call = functools.partial(operation, *args, **kwargs or {})
        if operation._schema.is_mutable:
            self.steps.append(call)
            return (kwargs or {}).get("out", args[0])
        result = call()
        given = {x.untyped_storage().data_ptr() for x in tree_leaves(args) if isinstance(x, torch.Tensor)}
        made = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor)]
        if any(x.untyped_storage().data_ptr() not in given for x in made):
            self.steps.append(lambda: list(map(torch.Tensor.copy_, made, tree_leaves(call()))))
        return result


def emulate(monkeypatch):
    """The list that it returns gets each capture's number of replays."""
    replays = []

    def capture(work, _device, _draws):
        recorder, run, number = Capture(), InterpretedFunction.run, len(replays)
        replays.append(0)

        def note(*args, **kwargs):
            recorder.steps.append(functools.partial(run, *args, **kwargs))

        with monkeypatch.context() as patch, torch.random.fork_rng(), recorder:
            patch.setattr(InterpretedFunction, "run", note)
            results = work()

        def replay():
            replays[number] += 1
            for step in recorder.steps:
                step()
            return results

        return replay

    monkeypatch.setattr("patchkit.kernels.graphs.capture", capture)
    monkeypatch.setattr("patchkit.kernels.graphs.has_room", lambda _: 1)
    monkeypatch.setattr("patchkit.engine.layers.work.Work.is_worth_replaying", lambda *_, **__: False)
    return replays
