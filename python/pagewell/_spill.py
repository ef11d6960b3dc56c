"""Running past the device's memory."""

import os

from pagewell._core import spill

# Kinds of device.
_spilling: set[str] = set()
_budgeted: set[str] = set()


def configure(kind: str, *, wanted: bool, budgeted: bool) -> None:
    """Adds to what earlier calls asked for. A budget makes a spill likely, so host pages are then made ahead."""
    if budgeted or os.environ.get("PAGEWELL_BUDGET"):
        _budgeted.add(kind)
    if wanted or (budgeted and kind in _spilling):
        spill.enable(kind, kind in _budgeted)
        _spilling.add(kind)


def unspill() -> int:
    """Move what has spilled back to the device, as far as there is room. Returns the bytes left in host memory.

    Call it between steps: it waits for queued work, and no other thread may use tensors meanwhile.
    """
    return spill.unspill()
