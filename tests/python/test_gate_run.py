"""The gate under `pagewell run`, and `--all-memory`, for programs that have no PyTorch, on the driver's double."""

import json
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from cuda_double import MIB, libcuda, needs_cuda_13

from pagewell._folders import PACKAGE

pytestmark = needs_cuda_13

PRELUDE = """
import ctypes, os, sys
import driver_calls as cu
from ctypes import byref, c_uint64
from driver_calls import MIB
def address_of(function):
    return ctypes.cast(function, ctypes.c_void_p).value
"""
SEES_THE_GATE = "print(hasattr(cu.driver(), 'pagewell_gate'))"
RUN = [sys.executable, "-m", "pagewell", "run"]


@pytest.fixture
def run(tmp_path):
    def run(options, program, status=0, **environment):
        usual = {"LD_LIBRARY_PATH": str(libcuda().parent), "PYTHONPATH": str(Path(__file__).parent)}
        inherited = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(program)] if isinstance(program, str) else program
        result = subprocess.run(
            [*RUN, "--report", "report.json", *options, "--", *command],
            env=inherited | usual | environment,
            cwd=tmp_path,
            capture_output=True,
            text=True,
            timeout=300,
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def compile_c(source, *options):
    subprocess.run(["gcc", "-xc", "-", "-xnone", *options], input=source, text=True, check=True)


@pytest.mark.parametrize(
    ("options", "present"),
    [
        ([], True),
        (["--no-gate"], False),
        (["--", *RUN], True),
        (["--no-gate", "--", *RUN, "--gate"], True),
        (["--", *RUN, "--no-gate"], False),
    ],
)
def test_the_innermost_option_decides(run, options, present):
    assert run(options, f"cu.start(); {SEES_THE_GATE}").stdout == f"{present}\n"


def test_all_memory_without_the_gate_is_refused(run):
    assert "Drop --no-gate" in run(["--all-memory", "--no-gate"], "", status=2).stderr


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no driver")
def test_with_no_driver_cuda_does_not_look_present(run):
    result = run(["--gate"], "cu.driver()", status=1, LD_LIBRARY_PATH="")
    assert "libcuda.so.1: cannot open shared object file" in result.stderr


@pytest.mark.parametrize(("arguments", "present"), [("", True), ("'cpu', gate=True", True), ("gate=False", False)])
def test_install_puts_it_in_front_of_the_driver_that_pytorch_loads_later(run, arguments, present):
    program = f"import pagewell; pagewell.install({arguments}); cu.start(); {SEES_THE_GATE}"
    assert run(["--no-gate"], program).stdout == f"{present}\n"


def test_a_cache_that_cannot_be_written_costs_only_the_gate_unless_that_was_asked_for(run):
    assert run([], SEES_THE_GATE, PAGEWELL_CACHE_DIR="/proc/none").stdout == "False\n"
    assert "cannot put the gate" in run(["--gate"], "", status=125, PAGEWELL_CACHE_DIR="/proc/none").stderr


@pytest.mark.parametrize(("fault", "status"), [("", "ok"), ("start", "warning")])
def test_the_doctor_tries_it(run, fault, status):
    program = "from pagewell._doctor import gate; print(*(one.status for one in gate.examine()))"
    assert run(["--no-gate"], program, DOUBLE_FAULT=fault).stdout == f"{status}\n"


def test_it_exports_only_the_drivers_names_and_its_own():
    symbols = subprocess.check_output(["nm", "-Dj", "--defined-only", PACKAGE / "lib/pagewell_gate.so"], text=True)
    assert "cuLaunchKernel_ptsz" in symbols.split()
    assert [name for name in symbols.split() if not name.startswith(("cu", "pagewell_gate"))] == []


def test_each_version_and_twin_has_its_own_entry_point_and_other_calls_are_the_drivers(run):
    program = """
        gate, real = cu.driver(), ctypes.CDLL("libpagewell_next.so")
        for symbol, asked in {
            "cuStreamBeginCapture": ("cuStreamBeginCapture", 10000),
            "cuStreamBeginCapture_v2": ("cuStreamBeginCapture", 12080),
            "cuMemAlloc_v2": ("cuMemAlloc", 13000),
            "cuMemsetD8Async": ("cuMemsetD8Async", 99000),
            "cuMemsetD8Async_ptsz": ("cuMemsetD8Async", 12000, True),
            "cuGetProcAddress_v2": ("cuGetProcAddress", 12000),
        }.items():
            assert address_of(cu.entry(*asked)) == address_of(gate[symbol]), symbol
        assert address_of(gate.cuMemAlloc_v2) != address_of(real.cuMemAlloc_v2)
        assert address_of(cu.entry("cuEventQuery")) == address_of(gate.cuEventQuery) == address_of(real.cuEventQuery)
        assert gate.double_count(b"waits") == 0
        assert ctypes.CDLL("libcuda.so")._handle == gate._handle
    """
    run(["--gate"], program)


@pytest.mark.parametrize("place", ["behind", "preloaded"])
def test_another_interposer_sees_each_call_once(run, tmp_path, place):
    source = """
        #define _GNU_SOURCE
        #include <dlfcn.h>
        #include <stdio.h>
        int cuMemsetD8Async(long start, int value, long size, void* stream) {
          puts("seen");
          int (*next)(long, int, long, void*) = dlsym(RTLD_NEXT, "cuMemsetD8Async");
          return next(start, value, size, stream);
        }
    """
    program = """
        cu.start()
        start = cu.made("cuMemAlloc", 64)
        library = ctypes.CDLL(None) if "LD_PRELOAD" in os.environ else cu.driver()
        assert library.cuMemsetD8Async(c_uint64(start), 5, c_uint64(64), None) == 0 and cu.read(start) == {5}
    """
    if place == "behind":  # It takes the driver's name, and has the driver under another.
        compile_c("", "-shared", "-o", tmp_path / "libreal.so")
        linked = ["-Wl,-soname,libcuda.so.1,--no-as-needed,-rpath,$ORIGIN", f"-L{tmp_path}", "-lreal"]
        compile_c(source, "-shared", "-fPIC", "-o", tmp_path / "libcuda.so.1", *linked)
        (tmp_path / "libreal.so").unlink()
        (tmp_path / "libreal.so").symlink_to(libcuda())
        environment = {"LD_LIBRARY_PATH": str(tmp_path)}
    else:
        compile_c(source, "-shared", "-fPIC", "-o", tmp_path / "libspy.so", "-Wl,--no-as-needed", libcuda())
        environment = {"LD_PRELOAD": str(tmp_path / "libspy.so")}
    result = run(["--gate"], textwrap.dedent(program) + SEES_THE_GATE, **environment)
    assert sorted(result.stdout.split()) == ["True", "seen"]


def test_a_c_program_gets_a_budget_and_a_summary(run, tmp_path):
    source = """
        #include <stdio.h>
        int cuInit(int), cuDevicePrimaryCtxRetain(void**, int), cuCtxSetCurrent(void*);
        int cuMemAlloc_v2(long*, long), cuMemGetInfo_v2(long*, long*);
        int main(void) {
          void* context;
          long start, free, total, count = 0;
          if (cuInit(0) || cuDevicePrimaryCtxRetain(&context, 0) || cuCtxSetCurrent(context)) return 1;
          cuMemGetInfo_v2(&free, &total);
          while (cuMemAlloc_v2(&start, 64 << 20) == 0) ++count;
          printf("%ld %ld %ld", free >> 20, total >> 20, count);
        }
    """
    compile_c(source, "-o", tmp_path / "program", libcuda())
    assert run(["--gate"], ["./program"], PAGEWELL_BUDGET="256MiB").stdout == "1024 1024 16"
    result = run(["--all-memory"], ["./program"], PAGEWELL_BUDGET="256MiB")
    assert result.stdout == "256 256 4" and "raise the budget" in result.stderr
    report = json.loads((tmp_path / "report.json").read_text())
    assert (report["peak_live_bytes"], report["oom_events"]) == (256 * MIB, 1)


def test_what_passes_the_budget_spills(run, tmp_path):
    program = """
        cu.start()
        blocks = [cu.made("cuMemAlloc", 64 * MIB) for _ in range(4)]
        for value, start in enumerate(blocks):
            cu.fill(start, value)
        assert [cu.read(start) for start in blocks] == [{0}, {1}, {2}, {3}]
    """
    run(["--all-memory", "--spill"], program, PAGEWELL_BUDGET="128MiB")
    assert json.loads((tmp_path / "report.json").read_text())["peak_spilled_bytes"] >= 128 * MIB


def test_served_memory_behaves_as_the_drivers_does(run):
    program = """
        import threading
        cu.start()
        free = cu.memory()[0]
        start, pitch = c_uint64(), c_uint64()
        cu.call("cuMemAllocPitch", byref(start), byref(pitch), 1000, 10, 4)
        assert pitch.value == 1024 and cu.range_around(start.value + 5000) == (start.value, 10240)
        assert cu.made("cuPointerGetAttribute", cu.LEGACY_IPC_CAPABLE, start.value) == 1
        assert cu.status("cuMemRetainAllocationHandle", byref(c_uint64()), start.value) == cu.INVALID_VALUE
        cu.call("cuMemFree", cu.made("cuMemAlloc", 256 * MIB))
        assert cu.memory()[0] >= free - 32 * MIB

        # What one stream has freed goes to no other while that stream still uses it.
        slow, quick, result = cu.new_stream(), cu.new_stream(), cu.made("cuMemAlloc", 64)
        released = threading.Event()
        stall = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: released.wait() and None)
        first = cu.made("cuMemAllocAsync", 64 * MIB, quick)
        cu.fill(first, 1, stream=quick)
        cu.call("cuStreamSynchronize", quick)
        cu.call("cuLaunchHostFunc", slow, stall, None)
        cu.add(1, first, result, stream=slow)
        cu.call("cuMemFreeAsync", first, slow)
        cu.call("cuStreamDestroy", slow)
        for stream in (quick, cu.new_stream()):
            cu.fill(cu.made("cuMemAllocAsync", 64 * MIB, stream), 9, stream=stream)
        released.set()
        assert cu.read(result) == {2}

        # A free during a capture must not wait for the device.
        cu.graph_of(lambda stream: cu.call("cuMemFree", result))
        assert cu.driver().double_count(b"plain_allocations") == 0

        cu.call("cuDevicePrimaryCtxReset", 0)
        cu.start()
        cu.fill(cu.made("cuMemAlloc", 64), 1)
        assert cu.driver().double_count(b"plain_allocations") == 1
    """
    run(["--all-memory"], program)


def test_nccl_keeps_its_own_memory(run, tmp_path):
    source = "int cuMemAlloc_v2(long*, long); int take(void) { long start; return cuMemAlloc_v2(&start, 1 << 20); }"
    compile_c(source, "-shared", "-fPIC", "-o", tmp_path / "libnccl.so.2", libcuda())
    program = """
        cu.start()
        cu.made("cuMemAlloc", MIB)
        assert ctypes.CDLL("./libnccl.so.2").take() == 0
        assert cu.driver().double_count(b"plain_allocations") == 1
    """
    run(["--all-memory"], program)
