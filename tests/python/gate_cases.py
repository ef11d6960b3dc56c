"""What the gate gives a PyTorch process. Each case runs on the double and on a GPU, with the heap installed."""

import contextlib
import os
import tempfile
import threading
from ctypes import byref, c_void_p

import driver_calls as cu
import pytest
from driver_calls import MIB

import pagewell

CASES = []


def case(function):
    CASES.append(function)
    return function


def filled(mib, value):
    """A tensor with `value` at both ends."""
    import torch

    tensor = torch.empty(int(mib * MIB), dtype=torch.uint8, device="cuda")
    cu.start()
    for address in ends(tensor):
        cu.fill(address, value)
    return tensor


def ends(tensor):
    return tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes - 64


def values(tensor):
    return set.union(*map(cu.read, ends(tensor)))


def held(tag):
    return pagewell.stats().regions[tag].held_bytes


@contextlib.contextmanager
def printed():
    """Gives a list, which afterwards has the lines that went to stderr."""
    lines, saved = [], os.dup(2)
    with tempfile.TemporaryFile("w+") as file:
        os.dup2(file.fileno(), 2)
        try:
            yield lines
        finally:
            os.dup2(saved, 2)
            file.seek(0)
            lines += file.read().splitlines()


def touch_brings_back_one_block(keep):
    with pagewell.region("weights", keep=keep):
        read, written, untouched = filled(64, 1), filled(64, 2), filled(64, 3)
    kept = (lambda value: value) if keep else (lambda _: 0)
    pagewell.pause()
    with printed() as lines:
        assert values(read) == {kept(1)}
        assert held("weights") == 64 * MIB
        cu.fill(written.data_ptr(), 9)
    [line] = lines
    assert "'weights'" in line and ("zeroes" in line) == (keep is None)
    assert pagewell.stats().regions["weights"].paused and held("weights") == 128 * MIB
    pagewell.resume()
    assert (values(read), values(written), values(untouched)) == ({kept(1)}, {9, kept(2)}, {kept(3)})


@case
def a_touch_restores_from_the_host():
    touch_brings_back_one_block("host")


@case
def a_touch_restores_from_disk():
    touch_brings_back_one_block("disk")


@case
def a_touch_of_discarded_memory_gives_zeroes():
    touch_brings_back_one_block(None)


@case
def another_pause_saves_what_was_written_meanwhile():
    with pagewell.region("weights", retain=True):
        tensor, small, other = filled(64, 1), filled(0.01, 2), filled(64, 3)
    for value in (4, 5):
        pagewell.pause()
        cu.fill(tensor.data_ptr(), value)
        cu.add(1, small.data_ptr(), small.data_ptr())
        pagewell.pause()
        assert held("weights") == 0
        pagewell.resume()
        assert (values(tensor), values(small), values(other)) == ({value, 1}, {value - 1, 2}, {3})


@case
def a_kernel_brings_back_the_blocks_in_its_parameters():
    with pagewell.region("weights"):
        source, destination, _untouched = filled(64, 1), filled(64, 2), filled(64, 3)
    pagewell.pause()
    cu.add(10, ends(source)[1], destination.data_ptr())
    assert held("weights") == 128 * MIB
    assert values(destination) == {11, 2}


@case
def a_graph_brings_back_what_its_nodes_name_when_it_is_launched():
    with pagewell.region("weights"):
        added, set_, _untouched = filled(64, 1), filled(64, 2), filled(64, 3)
    pagewell.pause()

    def work(stream):
        cu.add(1, added.data_ptr(), added.data_ptr(), stream=stream)
        cu.fill(set_.data_ptr(), 7, stream=stream)

    graph = cu.graph_of(work)  # The driver refuses to instantiate a fill of unmapped memory.
    assert held("weights") == 128 * MIB
    pagewell.pause()
    for launches in (1, 2):
        cu.call("cuGraphLaunch", graph, 0)
        assert held("weights") == 128 * MIB
        assert (values(added), values(set_)) == ({1 + launches, 1}, {7, 2})
        pagewell.pause()


@case
def a_touch_that_does_not_fit_fails_and_the_context_lives():
    pagewell.install(budget=128 * MIB)
    with pagewell.region("weights"):
        tensor = filled(96, 1)
    pagewell.pause()
    in_the_way = filled(96, 2)
    with printed() as lines:
        assert cu.launcher(1, tensor.data_ptr(), tensor.data_ptr())() == cu.OUT_OF_MEMORY
    assert "'weights'" in lines[0] and "still paused" in lines[0]
    assert values(in_the_way) == {2}
    del in_the_way
    assert values(tensor) == {1}


@case
def no_launch_is_lost_while_other_threads_pause_and_resume():
    with pagewell.region("weights"):
        counters = [filled(size, 0) for size in (0.01, 2, 3)]
    done, launches = threading.Event(), [0] * len(counters)

    def count(index):
        cu.start()
        launch = cu.launcher(1, counters[index].data_ptr(), counters[index].data_ptr(), stream=cu.new_stream())
        while not done.is_set() and launch() == 0:
            launches[index] += 1

    threads = [threading.Thread(target=count, args=(index,)) for index in range(len(counters))]
    for thread in threads:
        thread.start()
    for turn in range(30):
        pagewell.pause() if turn % 3 else pagewell.resume()
    assert all(thread.is_alive() for thread in threads)
    done.set()
    for thread in threads:
        thread.join()
    assert [cu.read(one.data_ptr()) for one in counters] == [{number % 256} for number in launches]


@case
def another_librarys_capture_survives_a_trim_and_refuses_a_pause():
    import torch

    with pagewell.region("weights"):
        kept = filled(1, 1)
    filled(128, 2)

    def work(stream):
        torch.cuda.empty_cache()
        pagewell.trim()
        with pytest.raises(RuntimeError, match="being captured"):
            pagewell.pause()
        cu.fill(kept.data_ptr(), 7, stream=stream)

    cu.call("cuGraphLaunch", cu.graph_of(work), 0)
    assert values(kept) == {7, 1}


@case
def a_block_from_inside_another_librarys_capture_stays_the_graphs():
    import torch

    result, streams = filled(1, 0), []

    def work(stream):
        streams.append(torch.cuda.ExternalStream(stream))
        with torch.cuda.stream(streams[0]):
            scratch = torch.empty(256 * MIB, dtype=torch.uint8, device="cuda")
        for address in range(scratch.data_ptr(), scratch.data_ptr() + scratch.nbytes, 32 * MIB):
            cu.fill(address, 5, stream=stream)
        cu.add(1, scratch.data_ptr(), result.data_ptr(), stream=stream)

    graph, later = cu.graph_of(work), []
    for _ in range(8):
        with torch.cuda.stream(streams[0]):
            filled(0.01, 0)
        later.append(filled(32, 9))
    cu.call("cuGraphLaunch", graph, 0)
    assert values(result) == {6, 0} and [values(one) for one in later] == [{9}] * 8


@case
def the_range_around_an_address_is_its_block():
    for tensor in (filled(0.25, 1), filled(0.25, 1), filled(100, 1)):
        assert cu.range_around(ends(tensor)[1]) == (tensor.data_ptr(), tensor.nbytes)
        assert cu.made("cuPointerGetAttribute", cu.RANGE_START, ends(tensor)[1]) == tensor.data_ptr()


@case
def code_that_tests_for_mapped_pages_can_walk_them():
    tensor, handle = filled(96, 1), c_void_p()
    cu.call("cuMemRetainAllocationHandle", byref(handle), tensor.data_ptr())
    cu.call("cuMemRelease", handle)
    address, pages = tensor.data_ptr(), 0
    while address < tensor.data_ptr() + tensor.nbytes:
        address, pages = sum(cu.range_around(address)), pages + 1
    assert pages == 3


@case
def an_error_names_the_libraries_beside_the_heap():
    import torch

    pagewell.install(budget=128 * MIB)
    cu.start()
    first, _second = cu.made("cuMemAlloc", 30 * MIB), cu.made("cuMemAlloc", 12 * MIB)
    with pytest.raises(torch.OutOfMemoryError, match=r"by library: .*ffi\S* 42.00 MiB"):
        filled(200, 0)
    cu.call("cuMemFree", first)
    with pytest.raises(torch.OutOfMemoryError, match=r"by library: .*ffi\S* 12.00 MiB"):
        filled(200, 0)
