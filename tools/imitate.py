"""Run Python on a large Hopper GPU as if it were a smaller, older card, in every process that it starts.

    python tools/imitate.py sm_89 tools/bench_steps.py ...

Torch gets that card's memory, and patchkit makes that card's decisions. Triton generates that card's instructions and
refuses a kernel that its shared memory could not hold. Clocks, bandwidth and torch's own kernels remain the real GPU's,
so a result shows what the choices cost and what fits, and not how fast that card is. It works through a
sitecustomize module, so it misses a process that puts another one first on its path.
"""

import argparse
import json
import os
import sys
from pathlib import Path

from patchkit.cli.explanation.gpus import ARCHITECTURES as CARDS

MEMORY_GIB = {"sm_80": 40, "sm_86": 24, "sm_89": 24}
OVERHEAD_GIB = 1  # for the driver and the CUDA context, which torch's cap does not count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("card", choices=MEMORY_GIB)
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="Python's: a script or -m MODULE, and its own")
    given = parser.parse_args()
    if not given.arguments:
        parser.error("name a script to run")
    memory = MEMORY_GIB[given.card] - OVERHEAD_GIB
    search = Path(__file__).resolve().with_name("imitation"), *filter(None, [os.environ.get("PYTHONPATH")])
    os.environ.update(
        IMITATED_CARD=json.dumps({"card": CARDS[given.card]._asdict(), "memory": memory * 2**30}),
        PYTHONPATH=os.pathsep.join(map(str, search)),
        TRITON_OVERRIDE_ARCH=given.card.replace("_", ""),  # which is then assembled for the real GPU
    )
    print(f"An imitation of {given.card}, with {memory} GiB for torch", file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, *given.arguments])


if __name__ == "__main__":
    main()
