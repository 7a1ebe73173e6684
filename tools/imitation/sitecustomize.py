"""Python imports this as it starts, in each process under imitate.py. It alters three modules as they are imported."""

import json
import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

IMITATED = json.loads(os.environ["IMITATED_CARD"])


def cap_memory(torch: Any) -> None:
    def cap() -> None:
        for index in range(torch.cuda.device_count()):
            total = torch.cuda.get_device_properties(index).total_memory
            torch.cuda.set_per_process_memory_fraction(min(IMITATED["memory"] / total, 1.0), index)

    torch.cuda._lazy_call(cap)  # when CUDA starts, if it ever does


def limit_shared_memory(compiler: Any) -> None:
    real = compiler.max_shared_mem
    compiler.max_shared_mem = lambda device: min(real(device), IMITATED["card"]["shared_memory"])


def replace_card(card: Any) -> None:
    real, imitated = card.describe, card.Card(**IMITATED["card"] | {"capability": (*IMITATED["card"]["capability"],)})
    card.describe = lambda device: imitated if device.type == "cuda" else real(device)


CHANGES = {"torch": cap_memory, "triton.compiler.compiler": limit_shared_memory, "patchkit.kernels.card": replace_card}


class Finder:
    def find_spec(self, name: str, path: Sequence[str] | None, _target: object = None, /) -> ModuleSpec | None:
        spec: Any = PathFinder.find_spec(name, path) if name in CHANGES else None
        if spec:
            execute = spec.loader.exec_module

            def execute_and_change(module: Any) -> None:
                execute(module)
                CHANGES[name](module)

            spec.loader.exec_module = execute_and_change
        return spec


sys.meta_path.insert(0, Finder())
