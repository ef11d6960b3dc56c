"""Processes for `top` and `metrics` to watch, and a double of NVML. None loads PyTorch."""

import contextlib
import functools
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pynvml
from children import child
from watching import PATIENCE

from pagewell import _folders, _layer

MiB = 2**20
_BUILT = tempfile.TemporaryDirectory(prefix="pagewell-ledger-writer-")

# The start of a program that uses the CPU's heap through the C interface.
ON_THE_HEAP = """
import ctypes, os, sys, time
from pagewell import _core
library = ctypes.CDLL(next(line.split()[-1] for line in open("/proc/self/maps") if "libpagewell" in line))
cpu, pointer = ctypes.c_uint64(0), ctypes.c_void_p()
def allocate(size):
    return library.pagewell_allocate(cpu, ctypes.c_size_t(size), None, ctypes.byref(pointer)) == 0
"""

DIES_OF_MEMORY = f"""{ON_THE_HEAP}
assert library.pagewell_set_budget(cpu, b"8MiB") == 0
assert not allocate(64 << 20)
os.kill(os.getpid(), 9)
"""


def run_out_of_memory():
    assert subprocess.run([sys.executable, "-c", DIES_OF_MEMORY], timeout=PATIENCE).returncode == -9


@functools.cache
def _ledger_writer():
    program, libraries = Path(_BUILT.name, "writer"), _folders.PACKAGE / "lib"
    source = Path(__file__).with_name("ledger_writer.cpp")
    linking = ["-L", libraries, f"-Wl,-rpath,{libraries}", "-lpagewell"]
    subprocess.run(
        [*_layer.find_compiler(), "-std=c++20", "-I", _layer.SOURCES, source, *linking, "-o", program], check=True
    )
    return program


@contextlib.contextmanager
def ledger_writer(*wrapper, **options):
    with child(
        [*wrapper, _ledger_writer()], stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0, **options
    ) as process:
        assert process.stdout.readline() == b"ready\n"
        yield process


def fetch(address):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(address, timeout=PATIENCE) as reply:
        return reply.read().decode()


def nvml_with(rows, graphics=(), partitioned=False):
    """pynvml with one GPU: GPU-a, or the parent of that MIG instance. It refuses what the GPU does not support."""

    def unsupported(_handle):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    def listing(pairs):
        return lambda _: [SimpleNamespace(pid=pid, usedGpuMemory=used) for pid, used in pairs]

    memory = SimpleNamespace(total=1000 * MiB, reserved=10 * MiB, used=700 * MiB)
    return mock.patch.multiple(
        pynvml,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 1,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetUUID=lambda _: "GPU-parent" if partitioned else "GPU-a",
        nvmlDeviceGetName=lambda _: "H100",
        nvmlDeviceGetMemoryInfo=lambda _, version: {pynvml.nvmlMemory_v2: memory}[version],
        nvmlDeviceGetMigMode=(lambda _: (1, 1)) if partitioned else unsupported,
        nvmlDeviceGetComputeRunningProcesses=listing(rows),
        nvmlDeviceGetGraphicsRunningProcesses=listing(graphics),
        nvmlDeviceGetMPSComputeRunningProcesses=unsupported,
    )


def as_on_the_host():
    """Wherever the tests run, NVML's pids are then those of this process's namespace."""
    from pagewell._monitor import processes

    return mock.patch.object(processes, "_HOSTS_NAMESPACE", processes.pid_namespace())
