"""Installing, forking and `pagewell run`."""

import ctypes
import json
import sys
from pathlib import Path

import pytest
import torch
from allocators import MiB, heap_stats
from gpu_support import command, filled, holds, in_children, libcuda
from torch.utils.data import DataLoader, TensorDataset

import pagewell

CUDA_ERROR_NOT_INITIALIZED = 3


@pytest.mark.bare
def test_installing_too_late_is_refused_and_harms_nothing():
    tensor = filled(MiB, 1)
    with pytest.raises(RuntimeError, match="before"):
        pagewell.install("cuda")
    assert holds(tensor, 1) and holds(filled(MiB, 2), 2)
    assert heap_stats()["highest_live_bytes"] == 0


@pytest.mark.bare
@pytest.mark.parametrize("device", [None, "cuda"])
def test_installing_leaves_cuda_uninitialised(device):
    def use_the_gpu():
        assert holds(filled(64 * MiB, 1), 1)
        pagewell.install(device)
        return pagewell.stats().peak_live_bytes

    pagewell.install(device)
    pagewell.trim()
    assert pagewell.stats().held_bytes == 0
    assert not torch.cuda.is_initialized()
    assert libcuda().cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == CUDA_ERROR_NOT_INITIALIZED
    assert in_children({"child": use_the_gpu}, timeout=30)["child"] >= 64 * MiB


def test_forked_data_loader_workers_with_pinned_memory():
    inherited = [filled(64 * MiB, 7)]
    data = torch.arange(64 * 1024).view(64, 1024)
    loader = DataLoader(
        TensorDataset(data),
        batch_size=8,
        num_workers=2,
        pin_memory=True,
        multiprocessing_context="fork",
        worker_init_fn=lambda _: inherited.clear(),  # As a worker's garbage collector might.
    )
    for _ in range(2):
        batches = []
        for (batch,) in loader:
            assert batch.is_pinned()
            batches.append(batch.cuda(non_blocking=True))
        assert torch.equal(torch.cat(batches).cpu(), data)
    assert holds(inherited[0], 7)


PROGRAM = """
import multiprocessing, sys
import torch

def fill(size):
    return torch.ones(size, dtype=torch.uint8, device="cuda")

def work():
    fill(512 << 20)

if __name__ == "__main__":
    child = multiprocessing.get_context("spawn").Process(target=work)
    child.start()

    # All of these are still alive when the interpreter exits.
    tensor, graph, pool = fill(256 << 20), torch.cuda.CUDAGraph(), torch.cuda.MemPool()
    tensor.record_stream(torch.cuda.Stream())
    with torch.cuda.graph(graph):
        captured = fill(1000)
    graph.replay()
    with torch.cuda.use_mem_pool(pool):
        pooled = fill(1000)

    child.join()
    import pagewell
    print(child.exitcode, captured.sum().item(), pagewell.stats("cuda").live_bytes >> 20)
    sys.exit(3)
"""


@pytest.mark.bare
@pytest.mark.lengthy
def test_run_serves_a_program_and_its_child():
    Path("program.py").write_text(PROGRAM)
    finished = command("run", "--report", "report.json", "--", sys.executable, "program.py")
    print(finished.stderr)
    assert (finished.returncode, finished.stdout) == (3, "0 1000 256\n")
    assert "pagewell" in finished.stderr
    report = json.loads(Path("report.json").read_text())
    assert report["peak_live_bytes"] == 512 * MiB
    assert 512 * MiB <= report["peak_held_bytes"] <= 640 * MiB
    assert report["driver_calls"] > 0
