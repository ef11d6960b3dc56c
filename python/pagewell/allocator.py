"""Stands in for `mooncake.allocator`: allocators for a `torch.cuda.MemPool` whose memory a transfer engine can expose.

docs/transfer-allocators.md lists the differences.
"""

from __future__ import annotations

import ctypes
import enum
import importlib.machinery
import threading
from collections.abc import Hashable
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

from pagewell import _core

if TYPE_CHECKING:
    from torch.cuda.memory import CUDAPluggableAllocator

__all__ = ["BarexAllocator", "MemoryBackend", "NVLinkAllocator"]

_SYSTEM_FOLDERS = ("/usr/lib", "/usr/lib64")


class MemoryBackend(enum.IntEnum):
    USE_CUDAMALLOC = 0
    USE_CUMEMCREATE = 1
    UNKNOWN = -1
    UNSUPPORTED = -2


class _Allocators:
    _instances: ClassVar[dict[Hashable, CUDAPluggableAllocator]]
    _lock: ClassVar[threading.Lock]

    @classmethod
    def get_allocator(cls, device: Hashable) -> CUDAPluggableAllocator:
        """The same allocator for the same `device`, which is only a key. It lasts as long as the process."""
        from torch.cuda.memory import CUDAPluggableAllocator

        with cls._lock:
            if device not in cls._instances:
                path = cls._get_so_path()
                cls._instances[device] = CUDAPluggableAllocator(path, *cls._symbols(path))
            return cls._instances[device]

    @classmethod
    def _get_so_path(cls) -> str:
        raise NotImplementedError

    @classmethod
    def _symbols(cls, path: str) -> tuple[str, str]:
        raise NotImplementedError


class NVLinkAllocator(_Allocators):
    """Gives each segment one physical handle: RDMA-capable, and a fabric handle where one can be created."""

    _instances: ClassVar[dict[Hashable, CUDAPluggableAllocator]] = {}
    _lock = threading.Lock()
    _backend: ClassVar[MemoryBackend | None] = None

    @classmethod
    def detect_mem_backend(cls) -> MemoryBackend:
        """Whether device 0 can create fabric handles (`USE_CUMEMCREATE`). It asks once, and never raises."""
        with cls._lock:
            if cls._backend is None:
                try:
                    answer = ctypes.CDLL(cls._get_so_path()).mc_allocator_probe(0)
                    cls._backend = MemoryBackend(answer) if answer in (0, 1) else MemoryBackend.UNKNOWN
                except (ImportError, OSError, AttributeError):
                    cls._backend = MemoryBackend.UNSUPPORTED
            return cls._backend

    @classmethod
    def _get_so_path(cls) -> str:
        path = Path(_core.__file__).parent / "lib" / "nvlink_allocator.so"
        if not path.is_file():
            raise ImportError(f"NVLinkAllocator requires {path}, which is missing. Reinstall pagewell.")
        return str(path)

    @classmethod
    def _symbols(cls, path: str) -> tuple[str, str]:
        return "mc_allocator_malloc", "mc_allocator_free"


class BarexAllocator(_Allocators):
    """Loads the vendor's `libaccl_barex.so`, which pagewell does not include."""

    _instances: ClassVar[dict[Hashable, CUDAPluggableAllocator]] = {}
    _lock = threading.Lock()

    @classmethod
    def _get_so_path(cls) -> str:
        # This finder sees the installed package, not a stand-in of `--replace`, and does not import it.
        mooncake = importlib.machinery.PathFinder.find_spec("mooncake")
        folders = [*_SYSTEM_FOLDERS, *(getattr(mooncake, "submodule_search_locations", None) or ())]
        for path in (Path(folder, "libaccl_barex.so") for folder in folders):
            if path.is_file():
                return str(path)
        raise ImportError(
            f"BarexAllocator requires libaccl_barex.so. Install it in {', '.join(_SYSTEM_FOLDERS)} or the folder of "
            "the mooncake package."
        )

    @classmethod
    def _symbols(cls, path: str) -> tuple[str, str]:
        suffix = "_with_stream" if hasattr(ctypes.CDLL(path), "u2mm_alloc_wrapper_with_stream") else ""
        return f"u2mm_alloc_wrapper{suffix}", f"u2mm_free_wrapper{suffix}"
