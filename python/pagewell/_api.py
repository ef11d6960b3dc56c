"""The public functions. Importing them loads no PyTorch and touches no device."""

from __future__ import annotations

import dataclasses
import re
import sys
from typing import TYPE_CHECKING, Any

from pagewell import _core
from pagewell._core import region as _regions

if TYPE_CHECKING:
    import torch

_ACCELERATORS = ("cuda", "npu")
_MAX_DEVICES = 128

_installed: set[str] = set()


@dataclasses.dataclass(frozen=True)
class RegionStats:
    """One tag on one device."""

    paused: bool
    live_bytes: int
    """In its blocks, as requested, paused or not."""
    held_bytes: int
    """In the pages under its blocks."""
    paused_bytes: int
    """What resuming it will take from the device."""
    backup_bytes: int
    """Saved in host memory or on disk."""


@dataclasses.dataclass(frozen=True)
class Stats:
    """One device's heap at one moment. `torch.cuda.reset_peak_memory_stats` resets the peaks."""

    live_bytes: int
    """In blocks that are in use, as requested. Paused blocks count."""
    held_bytes: int
    """Taken from the device."""
    peak_live_bytes: int
    peak_held_bytes: int
    idle_bytes: int
    """Held in pages that any block may take, and that `trim` gives back."""
    pinned_bytes: int
    """Held for CUDA graphs and memory pools."""
    driver_calls: int
    """Made so far to reserve, create, map, unmap, release or grant memory."""
    paused_bytes: int = 0
    """What resuming every region will take from the device."""
    regions: dict[str, RegionStats] = dataclasses.field(default_factory=dict, hash=False)
    """By tag."""
    spilled_bytes: int = 0
    """In host pages under live blocks. They do not count as held."""
    peak_spilled_bytes: int = 0


def install(
    device: str | int | torch.device | None = None, *, budget: str | int | None = None, spill: bool = False
) -> None:
    """Make the heap PyTorch's allocator for "cuda" or "npu" (every such device), or "cpu". None picks for you.

    Call it before the first use of the device. It initialises no device, and calling it again is harmless.
    Raises RuntimeError if the heap cannot be installed, and PyTorch's allocator then stays.

    `budget`, such as "20GiB" or "40%", is a cap and a reservation on each device that the process uses, or on the one
    that `device` numbers. It defaults to PAGEWELL_BUDGET. MemoryError names the holders if it does not fit.

    With `spill`, what passes the budget or the device's memory goes to host memory. It then stays on.
    """
    kind, index = (None, None) if device is None else _parse(device)
    from pagewell import _budget, _install, _spill  # Here, so that `import pagewell` does not pay for it.

    amount = None if budget is None else _budget.checked(budget)
    kind = kind or _install.default_kind()
    if amount or kind not in _installed:
        _budget.reserve(kind, index, amount)
    try:
        _spill.configure(kind, wanted=spill, budgeted=amount is not None)
        if kind not in _installed:
            _install.install(kind)
            _installed.add(kind)
    finally:
        if kind not in _installed:
            _budget.withdraw(kind)


def stats(device: str | int | torch.device | None = None) -> Stats:
    """Describe a device's heap: all zeroes if it is unused. None means the current GPU if installed, else the CPU."""
    kind, index = _locate(device)
    regions = {tag: RegionStats(*figures) for tag, figures in _regions.stats(kind, index).items()}
    values: dict[str, Any] = {**_core.stats(kind, index), "regions": regions}
    return Stats(**{field.name: values[field.name] for field in dataclasses.fields(Stats)})


def trim() -> None:
    """Give every heap's idle pages back to its device, and drop retained backups. It waits for queued GPU work."""
    _core.trim()


def _locate(device: object) -> tuple[str, int]:
    """A kind and a number, with None, or a kind alone, standing for the current device."""
    if device is None:
        device = next((kind for kind in _ACCELERATORS if kind in _installed), "cpu")
    kind, index = _parse(device)
    if index is None:
        runtime = getattr(sys.modules.get("torch"), kind, None)
        index = runtime.current_device() if runtime and runtime.is_initialized() else 0
    return kind, index


def _parse(device: object) -> tuple[str, int | None]:
    """A device as PyTorch names it, where a bare number is a GPU."""
    text = f"cuda:{device}" if type(device) is int else str(device)
    if text in ("cpu", "cpu:0"):
        return "cpu", 0
    if text in _ACCELERATORS:
        return text, None
    if (match := re.fullmatch(r"(cuda|npu):([0-9]{1,3})", text)) and int(match[2]) < _MAX_DEVICES:
        return match[1], int(match[2])
    raise ValueError(
        f"pagewell has no heap for device {device!r}. Use 'cpu', 'cuda', or 'cuda:0' to 'cuda:127', and 'npu' likewise."
    )
