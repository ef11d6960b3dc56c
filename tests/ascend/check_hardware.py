"""Checks pagewell under the real torch_npu, on the first visible NPU. `make npu-check` runs it.

With the argument `cpu`, it makes the same checks on CPU tensors.
"""

import sys

import torch

import pagewell

MIB = 1 << 20
DEVICE = sys.argv[1] if sys.argv[1:] else "npu"


def filled(mib, value):
    return torch.full((mib * MIB // 4,), value, dtype=torch.int32, device=DEVICE)


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def pages_move_under_queued_work():
    """Each block is larger than the last, so it takes pages that unfinished copies still read."""
    copies = []
    for value in range(12):
        copies.append(filled(40 + 12 * value, value)[-1024:].clone())
        if value % 4 == 3:
            pagewell.trim()
    assert all(holds(copy, value) for value, copy in enumerate(copies))


def recorded_streams_keep_blocks():
    runtime = torch.get_device_module(DEVICE)
    side, copies = runtime.Stream(), []
    for value in range(12):
        source = filled(48, value)
        side.wait_stream(runtime.current_stream())
        with runtime.stream(side):
            copies.append(source.clone()[-1024:].clone())
        if DEVICE != "cpu":
            source.record_stream(side)
        del source
        filled(48, -1)
    runtime.synchronize()
    assert all(holds(copy, value) for value, copy in enumerate(copies))


def regions_pause_and_resume():
    for keep in ("host", "disk", None):
        tag = f"kept in {keep}"
        with pagewell.region(tag, keep=keep):
            tensor = filled(96, 7)
        held = pagewell.stats(DEVICE).held_bytes
        pagewell.pause(tag)
        assert pagewell.stats(DEVICE).held_bytes <= held - 96 * MIB
        pagewell.resume(tag)
        assert holds(tensor, 7 if keep else 0)


def statistics_agree():
    tensor = filled(64, 1)
    stats = pagewell.stats(DEVICE)
    assert stats.held_bytes >= stats.live_bytes >= tensor.nbytes
    if DEVICE != "cpu":
        assert torch.npu.memory_reserved() == stats.held_bytes
        assert torch.npu.memory_stats()["requested_bytes.all.current"] == stats.live_bytes


pagewell.install(DEVICE)
for check in (pages_move_under_queued_work, recorded_streams_keep_blocks, regions_pause_and_resume, statistics_agree):
    check()
    print("passed ", check.__name__, flush=True)
