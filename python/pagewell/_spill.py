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
