"""A compact heap for accelerator memory that replaces PyTorch's allocator."""

from pagewell._api import Stats, install, stats, trim

__all__ = ["Stats", "install", "stats", "trim"]
