"""Running past the device's memory."""

from pagewell._core import spill


def unspill() -> int:
    """Move what has spilled back to the device, as far as there is room. Returns the bytes left in host memory.

    Call it between steps: it waits for queued work, and no other thread may use tensors meanwhile.
    """
    return spill.unspill()
