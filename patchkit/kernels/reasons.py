"""Why the kernels run in plain torch."""

from patchkit.patcher.reasons import Reasons


class KernelWhy(Reasons):
    NO_TRITON = (
        "{obstacle}",
        "Use a build of torch that brings Triton 3.4 or later, a C compiler and a GPU it supports.",
    )
