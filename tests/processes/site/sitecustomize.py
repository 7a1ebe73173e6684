"""Every process that a test starts, and those that it starts in turn, spends less time collecting garbage.

The collector would take a third of the life of a short process that imports torch and transformers.
"""

import atexit
import gc
import os
import sys

gc.set_threshold(100_000, 50, 100)


@atexit.register  # the first to be registered, and so the last to run
def leave_torch_uncollected():
    if "torch" in sys.modules:
        gc.freeze()
        sys.stderr.flush()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # Triton's bindings would list their objects as leaks
