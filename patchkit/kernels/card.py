"""What a GPU is and what it has room for. Every choice that depends on the card asks here."""

import functools
import sys
from typing import Any, Literal, NamedTuple

import torch


class Card(NamedTuple):
    platform: Literal["cuda", "rocm", "none"]
    capability: tuple[int, int]
    shared_memory: int  # the most bytes that one program may have
    multiprocessors: int

    def is_cuda_from(self, major: int) -> bool:
        """ROCm's capabilities count something else."""
        return self.platform == "cuda" and self.capability[0] >= major


@functools.cache
def describe(device: torch.device) -> Card:
    if device.type != "cuda":
        return Card("none", (0, 0), 0, 1)
    found: Any = torch.cuda.get_device_properties(device)  # whose stubs lack a field
    capability, multiprocessors = (found.major, found.minor), found.multi_processor_count
    if torch.version.hip:
        return Card("rocm", capability, 64 * 2**10, multiprocessors)  # the least of any
    return Card("cuda", capability, found.shared_memory_per_block_optin, multiprocessors)


def total_memory(device: torch.device) -> int:
    """The bytes that torch may reserve, under any `set_per_process_memory_fraction`. Only a GPU has a limit."""
    if device.type != "cuda":
        return sys.maxsize
    fraction = torch.cuda.get_per_process_memory_fraction(device.index) if _keeps_accounts() else 1.0
    return int(torch.cuda.get_device_properties(device).total_memory * fraction)


def free_memory(device: torch.device) -> int:
    """The bytes that torch could still allocate. Its cached blocks count, even those in a CUDA graph's pool."""
    if device.type != "cuda":
        return sys.maxsize
    unclaimed, _ = torch.cuda.mem_get_info(device)
    if not _keeps_accounts():
        return unclaimed
    stats = torch.cuda.memory_stats_as_nested_dict(device)
    reserved, allocated = (stats[name]["all"]["current"] for name in ("reserved_bytes", "allocated_bytes"))
    return max(min(unclaimed + reserved, total_memory(device)) - allocated, 0)


def _keeps_accounts() -> bool:
    """A user's own allocator has neither statistics nor a cap, and torch raises if it is asked for them."""
    return torch.cuda.get_allocator_backend() != "pluggable"
