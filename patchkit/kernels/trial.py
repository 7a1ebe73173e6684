"""The smallest kernel that needs what the real ones need of a target. As a program, this compiles it for one.

The program imports nothing but Triton, and takes the target's fields as a JSON list.
"""

import json
import sys
from typing import Any

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _add_up(pointer: tl.tensor) -> None:
    tl.store(pointer, tl.sum(tl.load(pointer + tl.arange(0, 128))))


def compiled(target: GPUTarget) -> Any:
    return triton.compile(ASTSource(_add_up, {"pointer": "*fp32"}), target, {"enable_fp_fusion": True})


if __name__ == "__main__":
    try:
        compiled(GPUTarget(*json.loads(sys.argv[1])))
    except (triton.TritonError, RuntimeError) as error:
        sys.exit(str(error))
