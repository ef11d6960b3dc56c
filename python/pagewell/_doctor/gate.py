"""Whether CUDA works through the gate."""

import ctypes
from collections.abc import Iterator

from pagewell import _gate as gate
from pagewell._core import probe
from pagewell._doctor import Finding, ok, warning
from pagewell._doctor.trial import Trial


def examine() -> Iterator[Finding]:
    driver = gate.find_driver()
    if driver is None:
        return
    if trouble := Trial(_try).finish()[1]:
        remedy = "Use `pagewell run --no-gate`, or `pagewell.install(gate=False)`."
        yield warning("gate", f"Does not work in front of {driver}: {trouble}", remedy, works=False, driver=str(driver))
    else:
        yield ok("gate", f"Works in front of {driver}", works=True, driver=str(driver))


def _try() -> Iterator[None]:
    gate.load()
    cuda = ctypes.CDLL("libcuda.so.1")
    found = ctypes.c_void_p()
    # The CUDA runtime finds every call in this way.
    status = cuda.cuGetProcAddress_v2(b"cuLaunchKernel", ctypes.byref(found), 12000, ctypes.c_uint64(0), None)
    if status != 0 or found.value != ctypes.cast(cuda.cuLaunchKernel, ctypes.c_void_p).value:
        raise RuntimeError("launches would go past it")
    probe.cuda_version()
    yield None
