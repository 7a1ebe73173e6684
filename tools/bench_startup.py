"""Time what patchkit adds to importing the four trainers, in new processes.

torch, transformers and everything else that the trainers import are loaded before the clock starts: their seconds, and
their noise, are the same either way.
"""

import os
import statistics
import subprocess
import sys
import tempfile

_TRAINERS = "from trl import DPOTrainer, GRPOTrainer, RLOOTrainer, SFTTrainer"
_PATCH = "import patchkit; patchkit.patch_all()"
_TIMED = """
import gc, importlib, sys, time
for name in ("dpo", "grpo", "rloo", "sft"):
    importlib.import_module(f"trl.trainer.{{name}}_trainer")
    del sys.modules[f"trl.trainer.{{name}}_trainer"]
gc.collect()
gc.freeze()
start = time.perf_counter()
{code}
print(time.perf_counter() - start, "libcst" in sys.modules)
gc.unfreeze()
"""


def measure(code: str, cache: str) -> tuple[float, bool]:
    environment = os.environ | {"PATCHKIT_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
    output = subprocess.check_output([sys.executable, "-c", _TIMED.format(code=code)], env=environment, text=True)
    seconds, used_libcst = output.split()[-2:]
    return float(seconds), used_libcst == "True"


def main() -> None:
    with tempfile.TemporaryDirectory() as cache:
        stock = statistics.median(measure(_TRAINERS, cache)[0] for _ in range(3))
        for name, code, runs in (
            ("cold cache", f"{_PATCH}; {_TRAINERS}", 1),
            ("warm cache", f"{_PATCH}; {_TRAINERS}", 5),
            ("warm cache, TRL imported first", f"{_TRAINERS}; {_PATCH}", 5),
        ):
            times, used_libcst = zip(*(measure(code, cache) for _ in range(runs)), strict=True)
            print(f"{name}: +{statistics.median(times) - stock:.3f} s, libcst imported: {any(used_libcst)}")


if __name__ == "__main__":
    main()
