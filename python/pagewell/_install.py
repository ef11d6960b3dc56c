"""Decides whether and where the heap can be installed, and installs it."""

import ctypes
import os
import re
import warnings
from pathlib import Path
from types import ModuleType

from pagewell import _layer, _layer_command

SUPPORTED_MINORS = range(10, 15)

_NCCL_HOOKS = ("TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK")
_DEVICES = Path("/dev")


def default_kind() -> str:
    torch = _import_torch()
    if torch.version.hip:
        foreign = "ROCm" if (_DEVICES / "kfd").exists() else None
    else:
        built_for = torch.accelerator.current_accelerator()  # It does not ask the driver.
        foreign = built_for.type if built_for and built_for.type != "cuda" else None
    if foreign:
        raise RuntimeError(
            f"This PyTorch drives {foreign} devices, and pagewell serves only NVIDIA GPUs and the CPU. "
            "Run without pagewell, or call pagewell.install('cpu') for the CPU tensors alone."
        )
    return "cuda" if torch.version.cuda and _has_nvidia_gpu(torch) else "cpu"


def install(kind: str) -> None:
    torch = _import_torch()
    if kind == "cuda":
        _check_cuda(torch)
    build = _layer_command.TorchBuild(
        root=Path(torch.__path__[0]),
        version=str(torch.__version__),
        commit=torch.version.git_version,
        cuda=torch.version.cuda,
    )
    path = _layer.obtain(kind, build)
    try:
        entry = ctypes.PyDLL(str(path)).pagewell_install_layer
    except (OSError, AttributeError) as error:
        raise RuntimeError(f"pagewell cannot load its PyTorch layer: {error}. Delete {path} to rebuild it.") from None
    entry.restype = ctypes.c_char_p
    if failure := entry():
        raise RuntimeError(f"pagewell cannot be installed: {failure.decode()}")
    if kind == "cuda":
        _switch_nccl_hook_off()


def _import_torch() -> ModuleType:
    try:
        import torch
    except ImportError as error:
        raise RuntimeError(
            f"pagewell.install() needs PyTorch 2.10 to 2.14, which cannot be imported: {error}"
        ) from error
    match = re.match(r"2\.([0-9]+)\.", str(torch.__version__))
    if not match or int(match[1]) not in SUPPORTED_MINORS:
        raise RuntimeError(
            f"pagewell supports PyTorch 2.10 to 2.14, and this is {torch.__version__}. "
            "Install one of those, or run without pagewell."
        )
    return torch


def _has_nvidia_gpu(torch: ModuleType) -> bool:
    """`torch.cuda.is_available()` would start the driver, after which a forked child cannot use CUDA."""
    if not torch.cuda._parse_visible_devices():
        return False
    # NVML is slow to start, so it is asked only where there are no device files, as under WSL.
    return any(_DEVICES.glob("nvidia[0-9]*")) or bool(torch.cuda._device_count_nvml() > 0)


def _check_cuda(torch: ModuleType) -> None:
    if not torch.version.cuda:
        reason = f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build, or use the device 'cpu'."
    elif torch.cuda.is_initialized():
        reason = (
            "PyTorch has already initialised CUDA, so its allocator stays. Call pagewell.install() before the first "
            "use of CUDA, or start the program with `pagewell run`."
        )
    elif not _has_nvidia_gpu(torch):
        reason = "no NVIDIA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES, or use the device 'cpu'."
    elif os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") == "1":
        reason = "PYTORCH_NO_CUDA_MEMORY_CACHING=1 asks for cudaMalloc instead of a heap. Unset it to use pagewell."
    else:
        return
    raise RuntimeError(f"pagewell cannot be installed: {reason}")


def _switch_nccl_hook_off() -> None:
    enabled = [name for name in _NCCL_HOOKS if os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true")]
    if enabled:
        os.environ.update(dict.fromkeys(enabled, "0"))
        warnings.warn(
            f"pagewell switched {enabled[0]} off: NCCL would register pages that the heap moves. "
            "To register buffers, allocate them in a torch.cuda.MemPool with NCCL's allocator.",
            stacklevel=4,
        )
