"""A CUDA program with no PyTorch, which evaluates each line of its input and prints the result as JSON."""

import ctypes
import json
import mmap
import os
import sys
import threading
import time

import driver_calls as cu
from driver_calls import MIB

COUNTED = 64  # The bytes at a block's start that `work` adds to.
blocks = {}  # By address: the size, the value of the counted bytes, and that of the rest.


def take(mib):
    """False if it does not fit."""
    sizes = [16 * MIB] * (mib // 16) + [MIB // 2] * (mib % 16 * 2)
    for size in sizes:
        start = ctypes.c_uint64()
        if cu.status("cuMemAlloc", ctypes.byref(start), size) == cu.OUT_OF_MEMORY:
            return False
        value = (os.getpid() + len(blocks)) % 255 + 1
        blocks[start.value] = [size, value, value]
        cu.fill(start.value, value, size)
    return True


def drop():
    while blocks:
        cu.call("cuMemFree", blocks.popitem()[0])


def step():
    for start, block in blocks.items():
        cu.add(1, start, start, COUNTED)
        block[1] = (block[1] + 1) % 256


def work(seconds, more=lambda: None):
    """Returns the number of steps."""
    steps, end = 0, time.monotonic() + seconds
    while time.monotonic() < end:
        step()
        more()
        steps += 1
        time.sleep(0.002)
    return steps


def intact():
    host = ctypes.create_string_buffer(16 * MIB)
    cu.call("cuCtxSynchronize")
    for start, (size, counted, rest) in blocks.items():
        cu.call("cuMemcpyDtoH", host, start, size)
        if ctypes.string_at(host, size) != bytes([counted]) * COUNTED + bytes([rest]) * (size - COUNTED):
            return False
    return True


def in_step_with_a_peer(path, rank, more=lambda: None):
    """Steps until the file's last byte is set. Each ends in a collective, which runs until the peer's has begun."""
    with open(path, "r+b") as file:
        shared = memoryview(mmap.mmap(file.fileno(), 0)).cast("q")

    @ctypes.CFUNCTYPE(None, ctypes.c_void_p)
    def collective(number):
        shared[rank] = number
        while shared[1 - rank] < number:
            time.sleep(0.001)

    number = 0
    while shared[2] == 0 or number < shared[2]:
        number += 1
        step()
        more()
        cu.call("cuLaunchHostFunc", 0, collective, number)
        if number % 3 == 0:
            cu.call("cuCtxSynchronize")
    cu.call("cuCtxSynchronize")
    return number


_released = threading.Event()
_stall = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: _released.wait() and None)


_slow = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: time.sleep(0.02))


def slow_kernels():
    for _ in range(8):
        cu.call("cuLaunchHostFunc", 0, _slow, None)


def grow():
    """Takes a block for a moment, of a size that has to come from the device."""
    start = cu.made("cuMemAlloc", 48 * MIB)
    cu.call("cuMemFree", start)


def hang():
    cu.call("cuLaunchHostFunc", 0, _stall, None)


def unhang():
    _released.set()


def forks():
    if (child := os.fork()) == 0:
        os._exit(0)
    return os.waitpid(child, 0)[1] == 0


if __name__ == "__main__":
    print(os.getpid(), flush=True)
    cu.start()
    for line in sys.stdin:
        print(json.dumps(eval(line)), flush=True)
