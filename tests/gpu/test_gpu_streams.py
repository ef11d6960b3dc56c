"""Memory that passes between streams and devices."""

import contextlib

import pytest
import torch
from allocators import GiB, MiB, heap_stats
from gpu_support import cap, extremes, filled, foreign_stream, holds, occupy, overlap, span, stat


def test_record_stream_keeps_a_block_until_the_stream_has_finished():
    size = 64 * MiB
    side = torch.cuda.Stream()
    source, result = filled(size, 7), filled(size, 0)
    others = [filled(size, 0) for _ in range(4)]
    torch.add(result, 1, out=result)
    others.clear()
    torch.cuda.synchronize()

    with torch.cuda.stream(side):
        occupy(2)
        torch.add(source, 1, out=result)
    source.record_stream(side)
    addresses = span(source)
    del source
    others = [filled(size, 9) for _ in range(4)]
    awaited = stat("active_bytes.all.current") - torch.cuda.memory_allocated()
    states = {part["address"]: part["state"] for segment in torch.cuda.memory_snapshot() for part in segment["blocks"]}
    assert not side.query(), "something waited for the stream"

    assert awaited == size
    assert states[addresses.start] == "active_pending_free"
    assert not any(overlap(addresses, span(other)) for other in others)
    torch.cuda.empty_cache()
    assert stat("active_bytes.all.current") == torch.cuda.memory_allocated() == 5 * size
    assert holds(result, 8)
    torch.empty(0, device="cuda").record_stream(side)


def test_memory_of_destroyed_streams_is_reused_after_their_work():
    cap(512 * MiB)
    found = torch.zeros(6, 2, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    for turn in range(6):
        with foreign_stream() as stream, torch.cuda.stream(stream):
            scratch = filled(192 * MiB, turn + 1)
            occupy(0.1)
            found[turn] = extremes(scratch)
            del scratch
        filled(384 * MiB, -1)
    torch.cuda.synchronize()
    assert found.tolist() == [[turn + 1] * 2 for turn in range(6)]
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 2 * MiB


def test_streams_that_each_serve_one_request_keep_their_bytes():
    """Some find the last request finished, and may have its addresses. Others find it still running."""
    found = torch.zeros(60, 2, dtype=torch.int32, device="cuda")
    torch.cuda.synchronize()
    with contextlib.ExitStack() as all_alive:  # So that no two have the same handle.
        for turn in range(len(found)):
            with torch.cuda.stream(all_alive.enter_context(foreign_stream())):
                scratch = filled((1 + turn % 7 * 12) * MiB, turn + 1)
                occupy(0.02)
                found[turn] = extremes(scratch)
                del scratch
            if turn % 3 == 0:
                torch.cuda.synchronize()
    torch.cuda.synchronize()
    assert found.tolist() == [[turn + 1] * 2 for turn in range(len(found))]


@pytest.mark.pagewell_only
def test_a_block_may_outlive_a_stream_recorded_on_it():
    source, result = filled(64 * MiB, 7), filled(64 * MiB, 0)
    torch.add(result, 1, out=result)
    torch.cuda.synchronize()
    with foreign_stream() as stream, torch.cuda.stream(stream):
        occupy(0.5)
        torch.add(source, 1, out=result)
        source.record_stream(stream)
    del source
    filled(64 * MiB, -1)
    torch.cuda.synchronize()
    assert holds(result, 8)
    torch.cuda.empty_cache()
    assert stat("active_bytes.all.current") == 64 * MiB


@pytest.mark.pagewell_only
@pytest.mark.parametrize("streams_are", ["finished", "busy"])
def test_no_stream_strands_memory(streams_are):
    """A finished stream gives up its pages at once. A busy one keeps them until a limit makes the heap wait."""
    enough = 1.02 * GiB + 128 * MiB
    if streams_are == "busy":
        cap(enough)
    streams = [torch.cuda.Stream() for _ in range(8)]
    found = []
    for turn, stream in enumerate(streams * 2):
        with torch.cuda.stream(stream):
            scratch = filled(GiB, turn)
            occupy(0.05)
            found.append(extremes(scratch))
            del scratch
        if streams_are == "finished":
            stream.synchronize()
    torch.cuda.synchronize()
    assert [pair.tolist() for pair in found] == [[turn, turn] for turn in range(16)]
    assert heap_stats()["peak_held_bytes"] <= enough
    # At the limit, each stream's first small page takes the room of a large one, which is then made again.
    made = 3 * GiB if streams_are == "busy" else 2 * GiB
    assert stat("reserved_bytes.all.allocated") < made, "pages were made anew rather than moved"
    assert streams_are == "busy" or heap_stats()["host_waits"] == 0


@pytest.mark.two_gpus
def test_peer_access_covers_present_and_future_memory():
    before = filled(64 * MiB, 1)
    assert holds(before.to("cuda:1"), 1)
    after = filled(256 * MiB, 2)
    assert holds(after.to("cuda:1"), 2)

    # A strided copy is a kernel on one device that writes the other's memory.
    there = torch.zeros(after.numel(), 2, dtype=torch.int32, device="cuda:1")
    there[:, 0] = after
    there[:, 1] = 3
    after.copy_(there[:, 1])
    assert holds(there[:, 0], 2)
    assert holds(after, 3)
    assert torch.cuda.memory_allocated(1) == there.nbytes

    after.record_stream(torch.cuda.Stream(1))
    del before, after, there
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved(0) == torch.cuda.memory_reserved(1) == 0
