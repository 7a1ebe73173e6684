"""Make this process a lone, quiet and patched one with no GPU. It must not have imported torch yet."""

import contextlib
import gc
import io
import logging
import os
import re
import warnings
from collections.abc import Iterator

import patchkit

_OF_A_LAUNCH = re.compile(r"(LOCAL_)?(RANK|WORLD_SIZE)|(ACCELERATE|FSDP|PMI|OMPI|MV2|KUBEFLOW)_.*|PATCHKIT_DISABLE")
_SET = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "TRITON_INTERPRET": "1"}
_SET |= {"HF_HUB_DISABLE_TELEMETRY": "1", "TRL_EXPERIMENTAL_SILENCE": "1", "OMP_NUM_THREADS": "1"}


def isolate() -> None:
    for name in list(filter(_OF_A_LAUNCH.fullmatch, os.environ)):
        del os.environ[name]
    os.environ.update(_SET)
    gc.set_threshold(100_000, 50, 100)  # or it would go through the libraries many times as they are imported
    with quiet():
        patchkit.patch_all()


@contextlib.contextmanager
def quiet() -> Iterator[None]:
    """What the libraries say is about the stand-in, and the answer has what patchkit would warn of."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(contextlib.redirect_stderr(io.StringIO()))
        stack.callback(logging.disable, logging.NOTSET)
        logging.disable()
        yield
