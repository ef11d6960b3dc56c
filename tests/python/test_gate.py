"""The gate in a PyTorch process, on the double."""

import ctypes
import json
import os
import subprocess
import sys
import tempfile
import threading
import time
from ctypes import byref

import driver_calls as cu
import gate_cases
import moving_cases
import pytest
from actors import Actor
from cuda_double import MIB, block, count, double, on_double, on_gate, stalled
from gate_cases import ends, filled, values
from watching import eventually

import pagewell


@pytest.mark.parametrize("case", gate_cases.CASES, ids=lambda case: case.__name__)
@on_gate
def test_case(case):
    pagewell.install(gate=True)
    case()
    double.check_cuda_heap(0)


@pytest.mark.parametrize("case", moving_cases.CASES, ids=lambda case: case.__name__)
@on_gate
def test_moving(case):
    if "compressed" in case.__name__:
        os.environ["DOUBLE_FAULT"] = "hopper"
    case()
    double.check_cuda_heap(0)


@pytest.mark.skipif("os.environ.get('TEST_THROUGH_THE_GATE')")
@on_double
def test_install_says_when_it_comes_too_late_for_the_gate():
    with pytest.raises(RuntimeError, match=r"loaded already.*pagewell run"):
        pagewell.install(gate=True)


@pytest.mark.parametrize("ending", ["alive", "destroyed", "per thread"])
@on_gate
def test_pages_stay_under_the_work_of_a_stream_that_the_heap_was_never_told_of(ending):
    import torch

    pagewell.install()
    tensor, result, side = filled(256, 1), filled(1, 0), torch.cuda.Stream()
    stream, later = 2 if ending == "per thread" else cu.new_stream(), []
    with stalled(ctypes.c_void_p(stream)):
        for address in range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, 32 * MIB):
            cu.add(1, address, address, stream=stream)
        cu.add(0, ends(tensor)[0], result.data_ptr(), stream=stream)
        if ending == "destroyed":
            cu.call("cuStreamDestroy", stream)
        del tensor
        with torch.cuda.stream(side):  # PyTorch would not give this stream the block.
            for _ in range(8):
                later.append(block(32))
                cu.fill(later[-1].data_ptr(), 9, stream=side.cuda_stream)
    assert [cu.read(one.data_ptr()) for one in later] == [{9}] * 8
    assert values(result) == {2, 0}


@on_gate
def test_pages_pass_on_once_an_external_stream_is_done_though_nothing_names_it_again():
    import torch

    pagewell.install()
    cu.start()
    stream = cu.new_stream()
    with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
        cu.fill(block(256).data_ptr(), 1, stream=stream)
    cu.call("cuStreamSynchronize", stream)
    _other = block(256)
    assert pagewell.stats().held_bytes < 384 * MIB and count("waits") == 0


@on_gate
def test_a_stream_for_each_request_maps_nothing_after_the_first():
    import torch

    pagewell.install()
    cu.start()
    calls = set()
    for stream in [cu.new_stream() for _ in range(20)]:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            cu.fill(block(128).data_ptr(), 1, stream=stream)
        cu.call("cuStreamSynchronize", stream)
        cu.call("cuStreamDestroy", stream)
        calls.add(pagewell.stats().driver_calls)
    assert len(calls) == 1


@on_gate
def test_a_capture_survives_a_neighbours_request_for_idle_pages():
    def capture():
        kept, stream = filled(1, 0), cu.new_stream()
        filled(256, 1)
        cu.call("cuStreamBeginCapture", stream, 1)
        yield
        cu.fill(kept.data_ptr(), 7, stream=stream)
        yield cu.status("cuStreamEndCapture", stream, byref(ctypes.c_void_p()))
        eventually(lambda: pagewell.stats().idle_bytes == 0)
        yield

    def ask():
        time.sleep(0.3)  # For the idle pages to reach the ledger.
        pagewell.install("cuda", budget="100%")
        with pytest.raises(RuntimeError, match="does not fit"):
            block(1000)
        yield

    capturer = Actor(capture, "cuda")
    capturer()
    Actor(ask)()
    assert capturer() == 0
    capturer()


@on_gate
def test_top_shows_what_other_libraries_took():
    def libraries():
        shown = json.loads(subprocess.check_output([sys.executable, "-m", "pagewell", "top", "--json"]))
        return [list(one["libraries"].values()) for device in shown["devices"] for one in device["processes"]]

    pagewell.install()
    _tensor = filled(1, 0)
    taken = cu.made("cuMemAlloc", 30 * MIB)
    eventually(lambda: libraries() == [[30 * MIB]])
    cu.call("cuMemFree", taken)
    eventually(lambda: libraries() == [[]])


@pytest.mark.parametrize("heap", ["cuda", None])
@pytest.mark.parametrize("walker", [False, True])
@on_gate
def test_legacy_ipc_shares_blocks_both_ways_and_gives_them_back(heap, walker):
    def send():
        import torch

        tensors = [filled(mib, index) for index, mib in enumerate((0.25, 0.25, 3, 100))]
        if walker:
            cu.made("cuPointerGetAttribute", cu.LEGACY_IPC_CAPABLE, tensors[0].data_ptr())
        yield [(*cu.export(one.data_ptr()), one.nbytes) for one in tensors]
        assert [values(one) for one in tensors] == [{index, 50} for index in range(4)]
        del tensors
        torch.cuda.empty_cache()
        assert pagewell.stats().held_bytes >= 100 * MIB
        yield
        eventually(lambda: torch.cuda.empty_cache() or count("allocations") == 0)
        yield

    def receive():
        cu.start()
        sent = yield
        starts = [cu.open_handle(handle) for handle, _, _ in sent]
        for index, (start, (handle, offset, size)) in enumerate(zip(starts, sent, strict=True)):
            assert cu.open_handle(handle) == start
            cu.call("cuIpcCloseMemHandle", start)
            assert cu.read(start + offset + size - 64) == {index}
            cu.fill(start + offset, 50)
        yield
        for start in starts:
            cu.call("cuIpcCloseMemHandle", start)
        assert count("allocations") == 0
        yield

    sender, receiver = Actor(send, "cuda"), Actor(receive, heap)
    receiver()
    receiver(sender())
    for actor in (sender, receiver, sender):
        actor()


@on_gate
def test_a_handle_never_opens_to_wrong_memory():
    def send():
        tensor = filled(3, 1)
        yield cu.export(tensor.data_ptr())[0]
        del tensor
        yield filled(3, 2).nbytes

    def receive():
        cu.start()
        handle = cu.IpcHandle.from_buffer_copy((yield))
        without_the_gate = ctypes.CDLL("libpagewell_next.so").cuIpcOpenMemHandle_v2
        yield without_the_gate(byref(ctypes.c_uint64()), handle, 1)
        yield cu.status("cuIpcOpenMemHandle", byref(ctypes.c_uint64()), handle, 1)

    sender, receiver = Actor(send, "cuda"), Actor(receive)
    receiver()
    assert receiver(sender()) == cu.INVALID_VALUE
    sender()
    assert receiver() == cu.INVALID_VALUE


@on_gate
def test_a_graphs_freed_activation_can_be_exported_and_its_pages_then_stay():
    def send():
        import torch

        graph = torch.cuda.CUDAGraph()
        with pagewell.region("graphs"), torch.cuda.graph(graph):
            address = ends(block(40))[1]
        cu.start()
        cu.fill(address, 4)
        yield cu.export(address)
        with pytest.raises(RuntimeError, match="pid"):
            pagewell.pause()
        double.check_cuda_heap(0)
        yield
        pagewell.pause()
        yield pagewell.stats().regions["graphs"].held_bytes

    def receive():
        cu.start()
        handle, offset = yield
        start = cu.open_handle(handle)
        yield cu.read(start + offset)
        yield cu.call("cuIpcCloseMemHandle", start)

    sender, receiver = Actor(send, "cuda"), Actor(receive)
    receiver()
    assert receiver(sender()) == {4}
    sender()
    receiver()
    assert sender() == 0


@on_gate
def test_a_thread_that_holds_the_gil_can_wait_for_a_move():
    pagewell.install()
    with pagewell.region("weights"):
        tensor = filled(64, 1)
    with_the_gil, done = ctypes.PyDLL("libcuda.so.1").cuMemsetD8Async, threading.Event()

    def write():
        cu.start()
        while not done.is_set():
            with_the_gil(ctypes.c_uint64(tensor.data_ptr()), 2, ctypes.c_size_t(64), None)

    thread = threading.Thread(target=write)
    thread.start()
    for _ in range(5):
        pagewell.pause()
        pagewell.resume()
    done.set()
    thread.join()
    assert values(tensor) == {1, 2}


@on_gate
def test_a_child_forked_while_threads_are_in_the_gate_gets_the_drivers_error():
    def child():
        yield (
            cu.status("cuMemsetD8Async", tensor.data_ptr(), 0, 1, 0),
            cu.status("cuMemAlloc", byref(ctypes.c_uint64()), 1),
        )

    def work():
        cu.start()
        while not done.is_set():
            cu.call("cuMemFree", cu.made("cuMemAlloc", 1))
            cu.fill(other.data_ptr(), 1)

    pagewell.install()
    with pagewell.region("weights"):
        tensor = filled(1, 1)
    other, done = filled(1, 1), threading.Event()
    pagewell.pause()
    thread = threading.Thread(target=work)
    thread.start()
    results = [Actor(child)() for _ in range(5)]
    done.set()
    thread.join()
    not_initialised = 3
    assert results == [(not_initialised, not_initialised)] * 5


@on_gate
def test_a_new_kernel_is_launched_while_another_thread_is_in_the_loader():
    """That thread may be in a constructor that launches too, and would wait for any lock that this launch holds."""
    pagewell.install(spill=True)
    tensor = filled(1, 1)
    launch = cu.launcher(1, tensor.data_ptr(), tensor.data_ptr())
    assert launch() == 0
    cu.call("cuModuleUnload", cu.made("cuModuleLoadData", cu._ADD))  # The gate forgets every kernel's parameters.
    with tempfile.TemporaryDirectory() as folder:
        os.mkfifo(pipe := f"{folder}/library")
        loader = threading.Thread(target=ctypes.CDLL(None).dlopen, args=(pipe.encode(), os.RTLD_NOW))
        # The pipe opens once the loader has opened it, which then waits for bytes until the shell ends.
        script = 'exec 3>"$0"; echo; read -t 20'
        with subprocess.Popen(["bash", "-c", script, pipe], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            loader.start()
            holder.stdout.readline()
            assert launch() == 0
            holder.communicate(b"\n")
        loader.join()
    assert holder.returncode == 0, "the launch waited for the loader"


@on_gate
def test_a_spilled_block_is_exposed_while_queued_work_waits_for_the_caller():
    pagewell.install(budget=256 * MIB, spill=True)
    resident, spilled = filled(256, 1), filled(128, 2)
    assert pagewell.stats().spilled_bytes != 0
    with stalled(ctypes.c_void_p(0)):
        for tensor in (spilled, resident):
            cu.call("cuMemRelease", cu.made("cuMemRetainAllocationHandle", tensor.data_ptr()))
    assert values(resident) == {1} and values(spilled) == {2}
