"""Real CPU tensors on the host heap."""

import ctypes
import itertools
import os
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from actors import in_a_fork
from isolation import with_torch

import pagewell

MIB = 1 << 20


def live():
    return pagewell.stats("cpu").live_bytes


def train():
    torch.manual_seed(0)
    layers = torch.nn.Conv2d(3, 8, 3), torch.nn.ReLU(), torch.nn.Flatten(), torch.nn.Linear(8 * 30 * 30, 4)
    model = torch.nn.Sequential(*layers)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    for _ in range(3):
        optimiser.zero_grad()
        model(torch.randn(16, 3, 32, 32)).square().mean().backward()
        optimiser.step()
    return [parameter.tolist() for parameter in model.parameters()]


@with_torch
def test_tensors_are_counted_aligned_and_given_back():
    pagewell.install("cpu")
    tensors = [torch.empty(size, dtype=torch.uint8) for size in (0, 1, 1000, 70 * MIB)]
    assert live() == 70 * MIB + 1001
    assert tensors[0].data_ptr() == 0
    assert all(tensor.data_ptr() % 64 == 0 for tensor in tensors)
    del tensors
    assert live() == 0
    assert pagewell.stats().idle_bytes == pagewell.stats().held_bytes >= 70 * MIB
    pagewell.trim()
    assert pagewell.stats().held_bytes == 0
    assert pagewell.stats().peak_held_bytes >= pagewell.stats().peak_live_bytes == 70 * MIB + 1001


@with_torch
def test_training_gives_the_same_weights_as_before_installing():
    expected = train()
    pagewell.install("cpu")
    assert train() == expected
    assert pagewell.stats().peak_live_bytes > 0


@with_torch
def test_tensors_from_before_installing_go_on_working():
    early, blocked = torch.arange(1000), torch.ones(4, 64, 8, 8).to_mkldnn()
    pagewell.install("cpu")
    del blocked  # oneDNN frees it through the new allocator.
    early.resize_(1_000_000)
    assert early[:1000].tolist() == list(range(1000))
    del early
    assert live() == 0


@with_torch
def test_resizing_and_lazy_clones_keep_the_contents():
    pagewell.install("cpu")
    tensor = torch.arange(1000)
    clone = tensor._lazy_clone()
    clone += 1
    tensor.resize_(5 * MIB)
    assert tensor[:1000].tolist() == list(range(1000))
    assert clone.tolist() == list(range(1, 1001))


@pytest.mark.parametrize("size", [1 << 46, (1 << 63) - 1])
@with_torch
def test_an_absurd_size_is_out_of_memory_in_the_words_that_libraries_match(size):
    pagewell.install("cpu")
    kept = torch.ones(100)
    before = pagewell.stats()
    with pytest.raises(torch.OutOfMemoryError, match=r"^DefaultCPUAllocator: can't allocate memory.*live"):
        torch.empty(size, dtype=torch.uint8)
    assert pagewell.stats() == before
    assert kept.sum() == 100


@with_torch
def test_the_profiler_sees_blocks():
    pagewell.install("cpu")
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        torch.empty(12345, dtype=torch.uint8)
    assert [event.nbytes() for event in profile.kineto_results.events() if event.name() == "[memory]"] == [
        12345,
        -12345,
    ]


@with_torch
def test_threads_never_share_a_byte():
    pagewell.install("cpu")
    torch.set_num_threads(1)

    def churn(seed):
        chance, kept = random.Random(seed), {}
        for step in range(400):
            slot = chance.randrange(12)
            if slot in kept:
                tensor, value = kept.pop(slot)
                assert tensor.min() == tensor.max() == value
            value = seed * 1000 + step
            kept[slot] = torch.full([int(2 ** chance.uniform(0, 20))], value, dtype=torch.int32), value
            if step % 100 == 0:
                pagewell.trim()

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(churn, range(4)))
    assert live() == 0


@with_torch
def test_a_fork_is_copy_on_write_both_ways():
    pagewell.install("cpu")
    tensors = [torch.full([size], 1, dtype=torch.uint8) for size in (100, 40 * MIB)]
    reader, writer = os.pipe()

    def child():
        os.read(reader, 1)
        unchanged = all(tensor.max() == 1 for tensor in tensors)
        for tensor in tensors:
            tensor.fill_(3)
        tensors.clear()
        pagewell.trim()
        return unchanged and torch.full([50 * MIB], 4, dtype=torch.uint8).min().item() == 4

    passed = in_a_fork(child)
    for tensor in tensors:
        tensor.fill_(2)
    os.write(writer, b"x")
    assert passed()
    assert all(tensor.min() == tensor.max() == 2 for tensor in tensors)


@with_torch
def test_forking_while_other_threads_allocate_leaves_the_child_a_working_heap():
    pagewell.install("cpu")
    stop = threading.Event()

    def allocate():
        for size in itertools.cycle([100, 3 * MIB, 70 * MIB]):
            if stop.is_set():
                return
            torch.empty(size, dtype=torch.uint8)
            pagewell.trim()  # It keeps the heap's lock for long, and without the GIL.

    with ThreadPoolExecutor(2) as threads:
        running = [threads.submit(allocate) for _ in range(2)]
        try:
            results = [in_a_fork(lambda: torch.ones(MIB).sum().item() == MIB)() for _ in range(15)]
        finally:
            stop.set()
    assert all(results)
    assert [future.exception() for future in running] == [None, None]


@with_torch
def test_forked_data_loader_workers_read_and_send_tensors():
    pagewell.install("cpu")
    data = torch.arange(64 * 4096).reshape(64, 4096)
    loader = torch.utils.data.DataLoader(data, batch_size=8, num_workers=2, multiprocessing_context="fork")
    for _ in range(2):
        assert torch.equal(torch.cat(list(loader)), data)


@with_torch
def test_share_memory_moves_a_tensor_out_of_the_heap_and_shares_it():
    pagewell.install("cpu")
    tensor = torch.ones(MIB).share_memory_()
    assert live() == 0
    assert in_a_fork(lambda: tensor.add_(1).min().item() == 2)()
    assert tensor.min() == tensor.max() == 2


@with_torch
def test_another_cpu_allocator_is_left_in_place():
    c10 = ctypes.CDLL("libc10.so")
    other = c10._ZN3c1028GetDefaultMobileCPUAllocatorEv
    other.restype = ctypes.c_void_p
    c10._ZN3c1015SetCPUAllocatorEPNS_9AllocatorEh(ctypes.c_void_p(other()), 0)
    with pytest.raises(RuntimeError, match="already replaced"):
        pagewell.install("cpu")
    assert torch.ones(10).sum() == 10
    assert pagewell.stats().peak_live_bytes == 0
