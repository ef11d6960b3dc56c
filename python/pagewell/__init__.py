"""A compact heap for accelerator memory that replaces PyTorch's allocator."""

from typing import TYPE_CHECKING

from pagewell._api.neighbours import available_bytes, startup_lock
from pagewell._api.regions import pause, region, resume
from pagewell._api.share import Offer, publish
from pagewell._api.share_attach import Attachment, Ranks, Shard, attach, attach_ranks

if TYPE_CHECKING:
    from pagewell._api.heap import RegionStats, Stats, no_spill, stats, trim, unspill
    from pagewell._install import install
else:

    def __getattr__(name: str) -> object:
        """These two modules take longer to import than all the rest, so they wait for their first use."""
        if name == "install":
            from pagewell import _install as home
        elif name in __all__:
            from pagewell._api import heap as home
        else:
            raise AttributeError(f"module 'pagewell' has no attribute {name!r}")
        return globals().setdefault(name, getattr(home, name))

    def __dir__() -> list[str]:
        return __all__


__all__ = [
    "Attachment",
    "Offer",
    "Ranks",
    "RegionStats",
    "Shard",
    "Stats",
    "attach",
    "attach_ranks",
    "available_bytes",
    "install",
    "no_spill",
    "pause",
    "publish",
    "region",
    "resume",
    "startup_lock",
    "stats",
    "trim",
    "unspill",
]
