"""Chooses the allocator of a process that has not used CUDA yet, and asks about the GPU without using it."""

from typing import Any

import forking
import torch

import pagewell
from pagewell import _core

MiB = 2**20
GiB = 2**30


def use(allocator: str) -> None:
    """Takes "native", "expandable" or "pagewell"."""
    if allocator == "pagewell":
        pagewell.install("cuda")
    else:
        # Importing PyTorch has already read the environment variable that sets this.
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:{allocator == 'expandable'}")


def confirm(allocator: str) -> None:
    """Raises unless `allocator` is the one that served this process."""
    if torch.cuda.get_allocator_backend() == "pagewell":
        found = "pagewell"
    else:
        found = "expandable" if any(part["is_expandable"] for part in torch.cuda.memory_snapshot()) else "native"
    if found != allocator:
        raise RuntimeError(f"the case was meant for {allocator}, but ran on {found}")


def heap_stats() -> dict[str, int]:
    """All zeroes unless pagewell serves the first GPU."""
    return _core.stats("cuda", 0)


def find_gpu() -> dict[str, Any] | None:
    """Describes the first GPU. A child does the asking, since no process forked after that could use CUDA."""

    def describe() -> dict[str, Any] | None:
        if not torch.cuda.is_available():
            return None
        properties = torch.cuda.get_device_properties(0)
        return {"name": properties.name, "bytes": properties.total_memory, "count": torch.cuda.device_count()}

    return forking.run(describe, timeout=60).result()


def build_layer() -> None:
    """Fills the cache of compiled layers, so that no case spends its time on that."""
    forking.run(lambda: pagewell.install("cuda"), timeout=300).result()
