"""One API for CUDA, ROCm, Ascend, MUSA and SUPA devices, compatible with `slime.utils.accelerator`.

Importing it selects nothing, and imports no vendor's package. Nor does it import PyTorch: under `pagewell run`, the end
of that import asks this package for the device.
"""

import dataclasses
import importlib
import logging
import os
import threading
from collections.abc import Callable, Iterable
from types import ModuleType

from pagewell.accelerator import _vendors
from pagewell.accelerator._cpu import CPUAccelerator
from pagewell.accelerator._forwarding import *  # noqa: F403
from pagewell.accelerator.base import Accelerator
from pagewell.accelerator.cuda import CUDAAccelerator, ROCmAccelerator
from pagewell.accelerator.musa import MUSAAccelerator, is_musa_available
from pagewell.accelerator.npu import NPUAccelerator, is_npu_available
from pagewell.accelerator.supa import SUPAAccelerator, is_supa_available

# ruff: noqa: F405
__all__ = [
    "Accelerator",
    "CPUAccelerator",
    "CUDAAccelerator",
    "MUSAAccelerator",
    "NPUAccelerator",
    "ROCmAccelerator",
    "SUPAAccelerator",
    "accelerator_module",
    "attach_oom_observer",
    "autocast",
    "current_device",
    "current_stream",
    "default_stream",
    "device",
    "device_count",
    "device_name",
    "device_type",
    "distributed_device_id",
    "empty_cache",
    "get_accelerator",
    "get_device_properties",
    "get_rng_state",
    "initial_seed",
    "initialize_accelerator",
    "ipc_collect",
    "is_accelerator_backend",
    "is_musa_available",
    "is_musa_environment",
    "is_npu_available",
    "is_npu_environment",
    "is_supa_available",
    "is_supa_environment",
    "manual_seed",
    "manual_seed_all",
    "mem_get_info",
    "memory_allocated",
    "memory_module",
    "memory_reserved",
    "new_event",
    "new_stream",
    "post_import_torch",
    "process_group_backend",
    "register_accelerator",
    "reset_accelerator",
    "resolve_visible_device_id",
    "set_accelerator",
    "set_allocator_expandable_segments",
    "set_device",
    "set_rng_state",
    "stream",
    "supports",
    "synchronize",
    "visible_devices_env_key",
    "weight_update_backend",
]


@dataclasses.dataclass(frozen=True)
class _Registration:
    factory: Callable[[], Accelerator]
    is_available: Callable[[], bool]
    priority: int | None
    communication_backends: tuple[str, ...]


_lock = threading.RLock()  # Re-entrant, since a vendor's package may call us while we import it.

# slime's tests assign and patch the names from here to `_BUILT_IN` on this module, so they are looked up at each use.
_REGISTRY: dict[str, _Registration] = {}
_ACCELERATOR: Accelerator | None = None
_MUSA_PATCH_IMPORTED = _NPU_RUNTIME_IMPORTED = _SUPA_RUNTIME_IMPORTED = False
_MUSA_BOOTSTRAP_CHECKED = _NPU_BOOTSTRAP_CHECKED = _SUPA_BOOTSTRAP_CHECKED = False
_import_musa_patch = MUSAAccelerator()._bootstrap
_import_torch_npu = NPUAccelerator()._bootstrap
_import_torch_supa = SUPAAccelerator()._bootstrap


def _cuda_available() -> bool:
    return CUDAAccelerator().is_available()


_IMPORTED_FLAGS = {"musa": "_MUSA_PATCH_IMPORTED", "npu": "_NPU_RUNTIME_IMPORTED", "supa": "_SUPA_RUNTIME_IMPORTED"}
_BUILT_IN = {
    "cuda": (CUDAAccelerator, lambda: _cuda_available()),  # noqa: PLW0108
    "musa": (MUSAAccelerator, lambda: is_musa_available()),  # noqa: PLW0108
    "npu": (NPUAccelerator, lambda: is_npu_available()),  # noqa: PLW0108
    "supa": (SUPAAccelerator, lambda: is_supa_available()),  # noqa: PLW0108
    "rocm": (ROCmAccelerator, lambda: ROCmAccelerator().is_available()),
    "cpu": (CPUAccelerator, lambda: True),
}


def __getattr__(name: str) -> ModuleType:
    if name == "torch":
        return importlib.import_module(name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def get_accelerator() -> Accelerator:
    """The process's back end. The first call selects it: by request, by vendors' variables, then by priority."""
    if (backend := initialize_accelerator()) is None:
        raise RuntimeError(
            "No usable accelerator was detected. Run `pagewell doctor` to see why, "
            "or set SLIME_ACCELERATOR=cpu to do without one."
        )
    return backend


def initialize_accelerator() -> Accelerator | None:
    """As `get_accelerator`, but None where nothing is requested or available."""
    global _ACCELERATOR
    if (backend := _ACCELERATOR) is not None:
        return backend
    importlib.import_module("torch")  # Not under the lock: another thread may be importing it, and then call us.
    with _lock:
        name = _choose() if _ACCELERATOR is None else None
        if name and _ACCELERATOR is None:  # The vendor's package may have selected it.
            backend = _REGISTRY[name].factory()
            if not backend.is_available():
                raise RuntimeError(f"Accelerator {name!r} was selected but is unavailable at runtime")
            _ACCELERATOR = backend
            logging.getLogger(__name__).info("Selected accelerator %s", name)
        return _ACCELERATOR


def set_accelerator(accelerator: Accelerator) -> None:
    global _ACCELERATOR
    if not isinstance(accelerator, Accelerator):
        raise TypeError(f"Expected Accelerator, got {type(accelerator).__name__}")
    if not accelerator.is_available():
        raise RuntimeError(f"Cannot install unavailable accelerator backend {accelerator.name!r}")
    with _lock:
        _ACCELERATOR = accelerator


def reset_accelerator() -> None:
    """Forgets the selection. Registrations and imported packages stay."""
    global _ACCELERATOR
    with _lock:
        _ACCELERATOR = None


def register_accelerator(
    name: str,
    factory: Callable[[], Accelerator],
    is_available: Callable[[], bool] | None = None,
    priority: int = 0,
    communication_backends: Iterable[str] = (),
) -> None:
    """Adds or replaces a back end. It builds nothing, and a selection that has been made stands."""
    key = name.strip().lower()
    if key in ("", "auto", "none"):
        raise ValueError(f"An accelerator needs a non-empty backend name other than 'auto' and 'none', not {name!r}")
    backends = [communication_backends] if isinstance(communication_backends, str) else communication_backends
    lowered = tuple(backend.lower() for backend in backends if backend)
    with _lock:
        _REGISTRY[key] = _Registration(factory, is_available or (lambda: factory().is_available()), priority, lowered)


def is_accelerator_backend(backend: str) -> bool:
    """Whether a `torch.distributed` back end, such as "cpu:gloo,npu:hccl", has an accelerator's library in it."""
    with _lock:
        return any(name in backend.lower() for entry in _registry().values() for name in entry.communication_backends)


def is_musa_environment() -> bool:
    return _is_environment(_vendors.MUSA) or is_musa_available()


def is_npu_environment() -> bool:
    return _is_environment(_vendors.NPU) or is_npu_available()


def is_supa_environment() -> bool:
    return _is_environment(_vendors.SUPA) or is_supa_available()


def _is_environment(vendor: _vendors.Vendor) -> bool:
    return _vendors.requested_name() == vendor.name or vendor.is_demanded() or vendor.is_hinted()


def _registry() -> dict[str, _Registration]:
    for name, (factory, is_available) in _BUILT_IN.items():
        vendor = _vendors.VENDORS[name]
        backends = () if vendor is _vendors.CPU else (vendor.communication,)
        _REGISTRY.setdefault(name, _Registration(factory, is_available, vendor.priority, backends))
    return _REGISTRY


def _choose() -> str | None:
    registry = _registry()
    if name := _vendors.requested_name():
        if name not in registry:
            raise ValueError(
                f"Unknown accelerator {name!r}; registered backends: {', '.join(sorted(registry))}. "
                "Set SLIME_ACCELERATOR to one of them, or to auto."
            )
        return _require(name, "SLIME_ACCELERATOR")
    for vendor in _vendors.VENDORS.values():
        if vendor.is_demanded():
            return _require(vendor.name, vendor.visibility)
        if vendor.is_hinted():
            try:
                return _require(vendor.name, vendor.hint)
            except RuntimeError as error:  # Its software may be installed on a machine that has another's devices.
                logging.getLogger(__name__).warning("Trying other accelerators: %s", error)
    ranked = sorted((-entry.priority, name) for name, entry in registry.items() if entry.priority is not None)
    if name := next((name for _, name in ranked if registry[name].is_available()), None):
        _bootstrap(name)
    return name


def _require(name: str, variable: str) -> str:
    _bootstrap(name)
    if not _REGISTRY[name].is_available():
        raise RuntimeError(
            f"Requested accelerator {name!r} is unavailable. Check its driver, its PyTorch package and its visible "
            f"devices, or unset {variable}."
        )
    return name


def _bootstrap(name: str) -> None:
    """Imports a vendor's package once. After an error it tries again, so that every caller is told the cause."""
    state, checked = globals(), f"_{name.upper()}_BOOTSTRAP_CHECKED"
    if name not in _IMPORTED_FLAGS or state[checked]:
        return
    try:
        state[_IMPORTED_FLAGS[name]] = state[f"_import_{_vendors.VENDORS[name].package}"]()
    except BaseException:
        state[checked] = False  # The package may have called us before it failed.
        reset_accelerator()
        raise
    state[checked] = True


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)
