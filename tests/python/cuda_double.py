"""Builds the double of CUDA in tests/cuda, once for all tests, and runs PyTorch's real CUDA code on it."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import importlib.metadata
import os
import subprocess
import threading
from pathlib import Path
from unittest import mock

import pytest
from isolation import isolated, new_parent

from pagewell import _folders
from pagewell import _gate as gate
from pagewell._layer import compile_command

ROOT = Path(__file__).parents[2]
MIB = 1 << 20

needs_cuda_13 = pytest.mark.skipif(
    not any(importlib.metadata.distributions(name="nvidia-cuda-runtime"))
    or "cuda-toolkit" not in str(importlib.metadata.requires("torch")),
    reason="the double stands in for the runtime of a CUDA 13 build of PyTorch",
)


@functools.cache
def built():
    """The build's folder. Each environment has its own, since it has its own headers and its own pagewell."""
    torch = Path(importlib.metadata.distribution("torch").locate_file("torch"))
    includes = compile_command.cuda_includes(compile_command.TorchBuild(torch, "", "", "13"))[1::2]
    library = _folders.PACKAGE / "lib/libpagewell.so"
    options = [f"-DPAGEWELL_CUDA_INCLUDE={';'.join(includes)}", f"-DPAGEWELL_LIBRARY={library}"]
    folder = ROOT / "build/cuda-double" / hashlib.sha256(repr(options).encode()).hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Other pytest workers want it too.
        if not (folder / "cmake_install.cmake").exists():
            subprocess.run(["cmake", "-S", ROOT / "tests/cuda", "-B", folder, *options], check=True)
        subprocess.run(["cmake", "--build", folder], check=True)
    return folder


def libcuda():
    return built() / "driver/libcuda.so.1"


def start_parent(through_the_gate="TEST_THROUGH_THE_GATE" in os.environ):
    parent = new_parent(_load_runtime, built(), through_the_gate)
    parent.submit(_prepare, built()).result()
    return parent


def _load_runtime(folder, through_the_gate):
    if through_the_gate:
        with mock.patch.dict(os.environ, LD_LIBRARY_PATH=str(folder / "driver")):
            gate.load()
    ctypes.CDLL(str(folder / "libruntime_double.so"), ctypes.RTLD_GLOBAL)  # Ahead of PyTorch.


def _prepare(folder):
    ctypes.CDLL(str(folder / "libheap_checks.so"), ctypes.RTLD_GLOBAL)
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    torch = importlib.import_module("torch")
    importlib.import_module("torch._inductor.codecache")  # A snapshot's stacks import it, which takes seconds.
    torch.cuda._device_count_nvml = lambda: 2


def _load_driver(path):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    ctypes.CDLL(path, ctypes.RTLD_GLOBAL)


on_driver = isolated(lambda: new_parent(_load_driver, str(libcuda())))
"""For tests that need the driver's double, and no PyTorch."""

_in_a_child = isolated(start_parent)
_behind_the_gate = isolated(lambda: start_parent(True))


def on_double(test):
    return needs_cuda_13(_in_a_child(test))


def on_gate(test):
    """The same, with the gate in front of the driver's double."""
    return needs_cuda_13(_behind_the_gate(test))


# The rest is for tests that run on the double.

double = ctypes.CDLL(None)
"""The calls of the driver and the runtime, and the functions of heap_checks.cpp."""


def count(name):
    """One of the counters in tests/cuda/driver/counters.h."""
    return double.double_count(name.encode())


@contextlib.contextmanager
def stalled(stream):
    released = threading.Event()
    function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: released.wait() and None)
    assert double.cuLaunchHostFunc(stream, function, None) == 0
    try:
        yield
    finally:
        released.set()
        double.cuCtxSynchronize()


def has_context(device):
    flags, active = ctypes.c_uint(), ctypes.c_int()
    assert double.cuDevicePrimaryCtxGetState(device, ctypes.byref(flags), ctypes.byref(active)) == 0
    return bool(active.value)


def block(mib, device="cuda"):
    import torch

    return torch.empty(int(mib * MIB), dtype=torch.uint8, device=device)


def custom_pool(**options):
    import torch

    functions = (double.double_pool_allocate, double.double_pool_free)
    allocator = torch._C._cuda_customAllocator(*(ctypes.cast(one, ctypes.c_void_p).value for one in functions))
    return torch.cuda.MemPool(allocator, **options)
