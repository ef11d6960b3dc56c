"""Makes the heap torch_npu's allocator."""

import ctypes
import importlib
import re
from pathlib import Path
from types import ModuleType

from pagewell import _devices, _folders, _layer
from pagewell._core import npu
from pagewell._layer.compile_command import TorchBuild

_OLDEST = (2, 5)  # Before it, the stream that a hook is given has one type or another, by torch_npu's release.
_PYTORCHS_OWN_STATS = (2, 13)
_STATS = "set_get_device_stats_fn"


def install() -> None:
    """Raises RuntimeError if it cannot, and torch_npu's allocator then stays."""
    try:
        _install()
    except (ImportError, OSError, RuntimeError) as error:
        raise RuntimeError(f"pagewell cannot be installed on the NPU: {error}") from error


def _install() -> None:
    torch = importlib.import_module("torch")
    try:
        torch_npu = importlib.import_module("torch_npu")
    except ImportError as error:
        raise RuntimeError(
            f"{error}. Install torch_npu and source CANN's set_env.sh, or use the device 'cpu'."
        ) from error
    if "npu" in _devices.installed:  # Under `pagewell run`, that import has done it.
        return
    version = tuple(map(int, re.findall("[0-9]+", str(torch.__version__))[:2]))
    if torch_npu.npu.is_initialized():
        raise RuntimeError(
            "torch_npu has already started, so its allocator stays. Call pagewell.install() before the first use of "
            "the NPU, or start the program with `pagewell run`."
        )
    too_old = RuntimeError("it needs PyTorch 2.5 and torch_npu of release 7.1.0, or newer. Update them.")
    if version < _OLDEST:
        raise too_old
    library = _folders.PACKAGE / "lib" / "libpagewell.so"
    pluggable = torch_npu.npu.NPUPluggableAllocator(str(library), "pagewell_npu_allocate", "pagewell_npu_free")
    setters = pluggable.allocator()
    if not hasattr(setters, _STATS):  # There, asking a pluggable allocator for statistics is undefined behaviour.
        raise too_old
    hooks = npu.connect(str(Path(torch_npu.__path__[0], "lib", "libtorch_npu.so")))
    if version >= _PYTORCHS_OWN_STATS:
        hooks[_STATS] = _compiled_stats_hook(torch)
    for name, address in hooks.items():
        if hasattr(setters, name):  # Releases without the hooks for pools refuse graphs by themselves.
            getattr(setters, name)(address)
    torch_npu.npu.change_current_allocator(pluggable)


def _compiled_stats_hook(torch: ModuleType) -> int:
    hook = ctypes.CDLL(str(_layer.obtain("npu", TorchBuild.of(torch)))).pagewell_npu_stats
    return ctypes.cast(hook, ctypes.c_void_p).value or 0
