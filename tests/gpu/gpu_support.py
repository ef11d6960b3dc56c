"""Small tools for the GPU tests.

The first launch of a kernel loads it, which may wait for the whole device. A test that needs work to stay queued runs
its kernels once beforehand.
"""

import contextlib
import ctypes
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import forking
import torch
from allocators import MiB

from pagewell import _gate as gate


def block(size):
    return torch.empty(size, dtype=torch.uint8, device="cuda")


def filled(size, value):
    return torch.full((size // 4,), value, dtype=torch.int32, device="cuda")


def extremes(tensor):
    """The least and the greatest element, left on the device."""
    return torch.stack(tuple(torch.aminmax(tensor)))


def holds(tensor, value):
    return extremes(tensor).tolist() == [value, value]


def all_hold(tensors, value):
    return holds(torch.cat([extremes(tensor) for tensor in tensors]), value)


def occupy(seconds):
    """Keeps the current stream busy for at least about this long."""
    torch.cuda._sleep(int(seconds * 2e9))


def cap(size):
    torch.cuda.set_per_process_memory_fraction(size / torch.cuda.mem_get_info()[1])


def stat(name):
    return torch.cuda.memory_stats()[name]


def span(tensor):
    return range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)


def overlap(first, second):
    return first.start < second.stop and second.start < first.stop


def segments_of(pool_id):
    return [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] == tuple(pool_id)]


def in_pool(tensor, pool_id):
    return any(0 <= tensor.data_ptr() - part["address"] < part["total_size"] for part in segments_of(pool_id))


def churn(value):
    """Empties the cache, then returns tensors of many sizes, which take whatever memory was wrongly left free."""
    torch.cuda.empty_cache()
    return [filled(size, value) for size in (512, 4096, MiB, 3 * MiB, 16 * MiB, 80 * MiB) for _ in range(3)]


def in_children(functions, timeout):
    """Runs a dictionary of functions at once, each in its own process, and raises at the first failure."""
    jobs = {key: forking.Job(function, timeout) for key, function in functions.items()}
    with contextlib.closing(forking.run_all(jobs, len(jobs))) as outcomes:
        return {key: outcome.result() for key, outcome in outcomes}


def libcuda():
    return ctypes.CDLL("libcuda.so.1", ctypes.RTLD_GLOBAL)


@contextlib.contextmanager
def foreign_stream(*, blocking=False):
    """A stream of another library's, destroyed on leaving with its work still queued."""
    handle = ctypes.c_void_p()
    assert libcuda().cuStreamCreate(ctypes.byref(handle), int(not blocking)) == 0
    yield torch.cuda.ExternalStream(handle.value)
    assert libcuda().cuStreamDestroy_v2(handle) == 0


def separate_streams():
    """Call it before the first use of CUDA. Streams that share a hardware queue run in order, which hides races."""
    os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "32"


class Flag:
    """What a stream waits for, as a collective waits for its peer. A timer sets it if the test fails to."""

    def __init__(self):
        self.word, self.rescued = torch.zeros(1, dtype=torch.int32).pin_memory(), False
        self.timer = threading.Timer(15, self._rescue)
        self.timer.daemon = True
        self.timer.start()

    def wait_on(self, stream):
        self._queue(libcuda().cuStreamWaitValue32_v2, stream)

    def set_on(self, stream):
        self._queue(libcuda().cuStreamWriteValue32_v2, stream)

    def set(self):
        self.word.fill_(1)

    def _queue(self, function, stream):
        assert function(ctypes.c_void_p(stream.cuda_stream), ctypes.c_uint64(self.word.data_ptr()), 1, 0) == 0

    def _rescue(self):
        self.rescued = not self.word.item()
        self.set()


RUN = [sys.executable, "-m", "pagewell", "run"]


def side_by_side(commands, meanwhile=lambda: None):
    """Runs a dictionary of commands at once, with no gate of the test's, and returns what each printed."""
    search = os.pathsep.join(filter(None, [os.path.dirname(forking.__file__), os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"LD_LIBRARY_PATH": gate.search_path(False), "PYTHONPATH": search}
    running = {}
    for name, words in commands.items():
        with open(f"{name}.log", "w") as log:
            running[name] = subprocess.Popen(words, env=environment, stdout=log, stderr=log)

    def printed(name):
        return Path(f"{name}.log").read_text(errors="replace")

    try:
        while running:
            time.sleep(0.1)
            meanwhile()
            for name, process in list(running.items()):
                if process.poll() is not None:
                    assert running.pop(name).returncode == 0, f"{name} failed: {printed(name)[-6000:]}"
    finally:
        for process in running.values():
            process.terminate()
    return {name: printed(name) for name in commands}


def command(*arguments):
    return subprocess.run([sys.executable, "-m", "pagewell", *arguments], capture_output=True, text=True)
