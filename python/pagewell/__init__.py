"""A compact heap for accelerator memory that replaces PyTorch's allocator."""

from pagewell._api import RegionStats, Stats, install, stats, trim
from pagewell._budget import available_bytes, startup_lock
from pagewell._region import pause, region, resume
from pagewell._share import Offer, attach, publish
from pagewell._spill import unspill

__all__ = [
    "Offer",
    "RegionStats",
    "Stats",
    "attach",
    "available_bytes",
    "install",
    "pause",
    "publish",
    "region",
    "resume",
    "startup_lock",
    "stats",
    "trim",
    "unspill",
]
