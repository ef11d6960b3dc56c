"""Recorded history, and the tools that read it."""

import json
import pickle
import random
from pathlib import Path

import pytest
import torch
from allocators import MiB
from gpu_support import block, cap, command, occupy, stat
from snapshot_checks import rewind
from torch.cuda import _memory_viz


def make_history():
    """Returns the tensors that are still live."""
    draw = random.Random(0)
    streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensors = [block(1000), block(40 * MiB)]
    for step in range(300):
        with torch.cuda.stream(draw.choice(streams)):
            tensors.append(block(int(2 ** draw.uniform(0, 27.5))))
        if draw.random() < 0.2:
            tensors[-1].record_stream(draw.choice(streams))
        if len(tensors) > 20:
            del tensors[draw.randrange(len(tensors))]
        if step == 100:
            del pool
        if step == 200:
            torch.cuda.empty_cache()
    with torch.cuda.stream(streams[1]):
        occupy(0.2)
    block(3 * MiB).record_stream(streams[1])
    return tensors


def test_snapshots_suit_the_viewer_and_replay():
    torch.cuda.memory._record_memory_history(stacks="python")
    tensors = make_history()
    snapshot, stats = torch.cuda.memory._snapshot(), torch.cuda.memory_stats()
    segments, trace = snapshot["segments"], snapshot["device_traces"][0]

    assert sum(segment["total_size"] for segment in segments) == stats["reserved_bytes.all.current"]
    assert sum(segment["allocated_size"] for segment in segments) == stats["allocated_bytes.all.current"]
    owned = [part for segment in segments for part in segment["blocks"] if part["state"] == "active_allocated"]
    assert {part["address"]: part["requested_size"] for part in owned} == {t.data_ptr(): t.nbytes for t in tensors}
    for entry in owned + [event for event in trace if event["action"] == "alloc"]:
        assert "make_history" in [frame["name"] for frame in entry["frames"]]
    assert 0 < trace[-1]["time_us"] - trace[0]["time_us"] < 60e6

    start = rewind(snapshot)
    assert (start.blocks, start.segments) == ({}, set())
    assert start.peak_live == stats["requested_bytes.all.peak"]
    assert start.peak_held == stats["reserved_bytes.all.peak"]

    assert f"segments: {len(segments)}\n" in _memory_viz.segsum(snapshot)
    assert f"{len(trace)} entries" in _memory_viz.trace(snapshot)
    for flame in (_memory_viz.segments, _memory_viz.memory):
        # The default formatter would download a script.
        lines = flame(snapshot, format_flamegraph=str.splitlines)
        assert sum(int(line.split()[-1]) for line in lines) == stats["reserved_bytes.all.current"]
    assert "Active Memory Timeline" in _memory_viz.trace_plot(snapshot)
    assert "Allocator State History" in _memory_viz.segment_plot(snapshot)

    Path("snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    replayed = command("replay", "snapshot.pickle", "--json")
    assert replayed.returncode == 0, replayed.stderr
    report = json.loads(replayed.stdout)
    assert (report["peak_live_bytes"], report["recorded_peak_reserved_bytes"]) == (start.peak_live, start.peak_held)


def test_history_that_starts_late_and_meets_a_limit():
    cap(512 * MiB)
    tensors = [block(100 * MiB) for _ in range(4)]
    older = {tensor.data_ptr(): tensor.nbytes for tensor in tensors}
    held = stat("reserved_bytes.all.current")
    torch.cuda.memory._record_memory_history(context=None, stacks="python")
    del tensors[:3]
    with torch.cuda.stream(torch.cuda.Stream()):
        tensors.append(block(300 * MiB))
    with pytest.raises(torch.OutOfMemoryError):
        block(300 * MiB)

    start = rewind(torch.cuda.memory._snapshot())
    assert (start.blocks, start.held) == (older, held)


def test_history_options():
    def record(**options):
        torch.cuda.memory._record_memory_history(None)
        torch.cuda.memory._record_memory_history(stacks="python", **options)
        for size in range(1, 11):
            block(size)
        return trace()

    def trace():
        return [event for event in torch.cuda.memory._snapshot()["device_traces"][0] if event["action"] != "snapshot"]

    resident = block(512)
    assert not torch._C._cuda_isHistoryEnabled()
    life = ("alloc", "free_requested", "free_completed")
    last = [(event["action"], event["size"]) for event in record(max_entries=7)]
    assert last == [("free_completed", 8)] + [(action, size) for size in (9, 10) for action in life]
    assert torch._C._cuda_isHistoryEnabled()

    assert {event["action"] for event in record(context="alloc") if event.get("frames")} >= {"alloc"}
    assert [event.get("frames", []) for event in record(context=None)] == [[]] * 30
    assert {event["action"] for event in record(skip_actions=["free_requested"])} == {"alloc", "free_completed"}
    torch.cuda.memory._set_memory_metadata("step 3")
    assert {event["user_metadata"] for event in record()} == {"step 3"}

    torch.cuda.memory._record_memory_history(None)
    del resident
    assert trace() == []
