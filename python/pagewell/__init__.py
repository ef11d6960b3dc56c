"""A compact heap for accelerator memory that replaces PyTorch's allocator."""

from pagewell._api import RegionStats, Stats, install, stats, trim
from pagewell._region import pause, region, resume
from pagewell._spill import unspill

__all__ = ["RegionStats", "Stats", "install", "pause", "region", "resume", "stats", "trim", "unspill"]
