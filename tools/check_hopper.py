"""Compile the delta rule's kernels for an H100, and look in the result for two faults of the compiler. Needs no GPU.

Both give wrong results without a word, and come and go with small changes to a kernel:

- ptxas 12.8, which Triton 3.6 brings, may drop the instruction that sets part of the address of a product's operand.
- Triton may load a loop's next tile into the one buffer from which a product is still reading.

The status is 1 if either is found.
"""

import argparse
import itertools
import re
import subprocess
import tempfile
from typing import Any
from unittest import mock

import torch
import triton
from compile_delta import launch_heads
from compile_kernels import Driver, deciding_for, launch

from patchkit.kernels.recurrent.delta import Heads


def unset_reads(sass: str) -> list[str]:
    """The instructions that use a uniform register which nothing above them has set."""
    known: set[int] = set()
    found = []
    for name, operands in re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?(\S+) ?(.*?) ?;", sass):
        width = 2 if name.startswith("U") and ".64" in name else 1
        target = re.match(r"(?:P\w, )?UR(\d+)\b", operands) if re.match("U|.2UR|VOTEU|REDUX", name) else None
        read = set()
        for kind, number in re.findall(r"(\w*desc\[)?UR(\d+)", operands[target.end() if target else 0 :]):
            span = range(2 if kind else width)
            if kind == "gdesc[":  # of both operands, or only of the right one if the left is in registers
                span = range(0 if re.match(r"R\d+, gdesc", operands) else 2, 4)
            read |= {int(number) + i for i in span}
        if target:
            written = {int(target[1]) + i for i in range(2 if ".WIDE" in name else width)}
            known = known | written if read <= known else known - written
        elif not read <= known:
            found.append(f"{name} {operands}")
    return found


def overwritten_operands(ttgir: str) -> list[str]:
    """The tiles that a product still reads after a loop's pass, and that have fewer buffers than the others."""
    buffers = {name: int(n) for name, n in re.findall(r"(%\S+) = ttg.local_alloc : \(\) -> \S+?<(\d+)x", ttgir)}
    for view, source in re.findall(r"(%\S+) = ttg.memdesc_(?:index|trans) (%\w+)", ttgir):
        if source in buffers:
            buffers[view] = buffers[source]
    found = []
    for operands in re.findall(r"warp_group_dot_wait (.*) \{pendings = [1-9]", ttgir):
        counts = {name: buffers[name] for name in operands.split(", ") if name in buffers}
        found += [name for name, count in counts.items() if count < max(2, *counts.values())]
    return found


def faults(compiled: Any) -> list[str]:
    with tempfile.NamedTemporaryFile() as file:
        file.write(compiled.kernel)
        file.flush()
        sass = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-sass", file.name], text=True)
    return unset_reads(sass) + overwritten_operands(compiled.asm["ttgir"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--heads", nargs="*", type=int, default=[16, 32, 48, 64], help="of values, for 16 of keys")
    parser.add_argument("--dtypes", nargs="+", choices=["bfloat16", "float16"], default=["bfloat16"])
    parser.add_argument("--parts", nargs="+", default=[], help="other kernels too, as for compile_kernels.py")
    given, run = parser.parse_args(), triton.JITFunction.run
    found: dict[Any, list[str]] = {}

    def only_compile(kernel: Any, *args: Any, **options: Any) -> None:
        compiled = run(kernel, *args, **options | {"warmup": True})
        if compiled not in found:
            found[compiled] = faults(compiled)
            print(f"{kernel.__name__}: {'; '.join(found[compiled]) or 'sound'}", flush=True)

    triton.runtime.driver.set_active(Driver("sm_90"))
    with mock.patch.object(triton.JITFunction, "run", only_compile), deciding_for("sm_90"):
        for heads, dtype in itertools.product(given.heads, given.dtypes):
            launch_heads(Heads(16, heads, 128, 128), getattr(torch, dtype))
        for part in given.parts:
            launch(part, "sm_90")
    if any(found.values()):
        raise SystemExit("The compiler has made faulty code.")


if __name__ == "__main__":
    main()
