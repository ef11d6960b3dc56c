"""Statistics, giving memory back, limits and running out."""

import pytest
import torch
from allocators import GiB, MiB, heap_stats
from gpu_support import block, cap, filled, holds, occupy, stat

import pagewell


def test_statistics_summary_and_resets(allocator):
    assert block(0).data_ptr() == 0
    small, large = block(1000), block(20 * MiB)
    assert small.data_ptr() % 512 == large.data_ptr() % 512 == 0
    both = 20 * MiB + 1024
    expected = {
        "allocation.all.current": 2,
        "allocation.small_pool.current": 1,
        "active.large_pool.current": 1,
        "allocated_bytes.all.current": both,
        "allocated_bytes.small_pool.current": 1024,
        "allocated_bytes.large_pool.current": 20 * MiB,
        "active_bytes.all.current": both,
        "requested_bytes.all.current": 20 * MiB + 1000,
        "num_alloc_retries": 0,
        "num_ooms": 0,
    }
    assert {name: stat(name) for name in expected} == expected
    assert both <= torch.cuda.memory_reserved() <= 34 * MiB
    assert torch.accelerator.memory_allocated() == both
    assert "Allocated memory      |  20481 KiB |  20481 KiB |  20481 KiB |      0 B" in torch.cuda.memory_summary()
    if allocator == "pagewell":
        assert pagewell.stats().live_bytes == 20 * MiB + 1000
        assert pagewell.stats().held_bytes == torch.cuda.memory_reserved()

    del large
    torch.cuda.empty_cache()
    assert (torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated()) == (1024, both)
    assert torch.cuda.max_memory_reserved() > torch.cuda.memory_reserved()
    torch.cuda.reset_peak_memory_stats()
    assert torch.cuda.max_memory_allocated() == 1024
    assert torch.cuda.max_memory_reserved() == torch.cuda.memory_reserved() == 2 * MiB

    assert (stat("allocated_bytes.all.allocated"), stat("allocated_bytes.all.freed")) == (both, 20 * MiB)
    torch.cuda.reset_accumulated_memory_stats()
    assert (stat("allocated_bytes.all.allocated"), stat("allocated_bytes.all.freed")) == (0, 0)
    assert torch.cuda.memory_allocated() == 1024


@pytest.mark.lengthy
def test_the_profiler_sees_allocations_and_frees():
    resident = block(512)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        block(20 * MiB)
    del resident
    events = [event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]"]
    cuda = torch.autograd.DeviceType.CUDA
    assert [event.nbytes() for event in events if event.device_type() == cuda] == [20 * MiB, -20 * MiB]


def test_raw_allocations():
    class Foreign:
        def __init__(self, address):
            self.__cuda_array_interface__ = {"shape": (MiB,), "typestr": "<i4", "data": (address, False), "version": 2}

    for stream in (None, torch.cuda.Stream()):
        address = torch.cuda.caching_allocator_alloc(4 * MiB, stream=stream)
        assert torch.cuda.memory_allocated() == 4 * MiB
        with torch.cuda.stream(stream):
            assert holds(torch.as_tensor(Foreign(address), device="cuda").fill_(5), 5)
        torch.cuda.caching_allocator_delete(address)
        assert torch.cuda.memory_allocated() == 0
    with pytest.raises(RuntimeError):
        torch.cuda.caching_allocator_delete(address)
    assert torch.cuda.caching_allocator_alloc(0) == 0


@pytest.mark.alone
def test_empty_cache_gives_memory_to_the_driver(allocator):
    kept = filled(MiB, 3)
    for release in [torch.cuda.empty_cache] + [pagewell.trim] * (allocator == "pagewell"):
        block(2 * GiB)
        before = torch.cuda.mem_get_info()[0]
        release()
        assert torch.cuda.mem_get_info()[0] - before >= 2 * GiB - 32 * MiB
        assert torch.cuda.memory_reserved() == 2 * MiB
    assert holds(kept, 3)
    del kept
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0


def test_empty_cache_under_queued_kernels():
    result = filled(256 * MiB, 0)
    torch.add(result, 1, out=result)
    torch.cuda.synchronize()
    for value, stream in enumerate((torch.cuda.current_stream(), torch.cuda.Stream()), start=10):
        with torch.cuda.stream(stream):
            source = filled(256 * MiB, value)
            occupy(1)
            torch.add(source, 100, out=result)
        del source
        assert not stream.query()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() <= 290 * MiB
        filled(256 * MiB, -1)
        torch.cuda.synchronize()
        assert holds(result, value + 100)


def test_memory_fraction():
    assert torch.cuda.get_per_process_memory_fraction() == 1
    cap(512 * MiB)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(512 * MiB / torch.cuda.mem_get_info()[1])
    first = block(400 * MiB)
    with pytest.raises(torch.OutOfMemoryError):
        block(200 * MiB)
    del first
    second = filled(448 * MiB, 1)
    assert torch.cuda.max_memory_reserved() <= 512 * MiB
    torch.cuda.set_per_process_memory_fraction(1.0)
    assert holds(filled(GiB, 2), 2)
    assert holds(second, 1)


def test_out_of_memory_explains_itself_and_tells_observers(allocator):
    cap(512 * MiB)
    torch.cuda.memory._record_memory_history(stacks="python")
    seen = []
    # Observers commonly take a snapshot, so they must run without the allocator's lock.
    torch._C._cuda_attach_out_of_memory_observer(lambda *facts: seen.append((facts, torch.cuda.memory._snapshot())))
    kept = filled(128 * MiB, 7)
    block(128 * MiB)
    before, segments = heap_stats(), torch.cuda.memory_snapshot()

    with pytest.raises(torch.OutOfMemoryError, match=r"CUDA out of memory\..* 1\.50 GiB") as failure:
        block(1536 * MiB)
    print(failure.value)

    [((device, size, _, device_free), snapshot)] = seen
    assert (device, size) == (0, 1536 * MiB)
    assert 0 < device_free < torch.cuda.mem_get_info()[1]
    assert [event["size"] for event in snapshot["device_traces"][0] if event["action"] == "oom"] == [1536 * MiB]
    assert stat("num_ooms") == 1
    if allocator == "pagewell":
        assert [word for word in ("live", "idle", "pinned", "limit") if word not in str(failure.value)] == []
        for name in ("live_bytes", "held_bytes", "idle_bytes", "peak_held_bytes"):
            assert heap_stats()[name] == before[name]
        assert torch.cuda.memory_snapshot() == segments

    for absurd in (2**50, 2**62):
        with pytest.raises(torch.OutOfMemoryError):
            block(absurd)
    assert holds(kept, 7)
    assert holds(filled(256 * MiB, 8), 8)


@pytest.mark.alone
def test_exhausting_the_device():
    assert holds(filled(GiB, 1), 1)
    torch.cuda.empty_cache()
    free = torch.cuda.mem_get_info()[0]
    tensors = [filled(GiB, value) for value in range(free // GiB - 2)]

    held = torch.cuda.memory_reserved()
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        block(8 * GiB)
    assert torch.cuda.memory_reserved() == held

    # No hole that this leaves is large enough by itself.
    del tensors[1::2]
    large = filled((len(tensors) - 1) * GiB, -1)
    assert torch.cuda.memory_reserved() <= held + 64 * MiB
    assert all(holds(part, -1) for part in large.split(GiB // 4))
    assert all(holds(tensor, 2 * index) for index, tensor in enumerate(tensors))
