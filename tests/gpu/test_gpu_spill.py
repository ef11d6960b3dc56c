"""Spilling on a GPU: the cases that hold on any device, then graphs and streams."""

import pytest
import torch
from gpu_support import all_hold, filled, holds, occupy
from spill_cases import CASES, intact, numbered, spilled, start

import pagewell

pytestmark = pytest.mark.pagewell_only


@pytest.mark.parametrize("name", CASES)
def test_on_the_gpu(name):
    CASES[name]("cuda")


def test_a_graphs_pool_never_spills():
    unit = start("cuda")
    tensors = numbered(6, "cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        tensors[0].add_(0)
        with pytest.raises(torch.OutOfMemoryError):
            filled(3 * unit, 1)
    assert pagewell.stats().peak_spilled_bytes == 0 and intact(tensors)


def test_a_graph_uses_a_tensor_before_and_after_it_is_unspilled():
    unit = start("cuda")
    graphs = [torch.cuda.CUDAGraph() for _ in range(2)]
    with torch.cuda.graph(graphs[0]):  # The first capture allocates the state that all graphs share.
        filled(512, 0)
    others = numbered(8, "cuda")
    before = spilled()
    counter = filled(unit, 0)
    assert spilled() >= before + unit // 2
    with torch.cuda.graph(graphs[1]):
        counter += 1
    graphs[1].replay()
    others.clear()
    assert pagewell.unspill() == 0
    graphs[1].replay()
    assert holds(counter, 2)


def test_host_pages_cross_streams_in_order():
    unit = start("cuda")
    others = numbered(7, "cuda")
    copies = [filled(unit // 8, 0) for _ in range(6)]
    for value, copy in enumerate(copies):
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.default_stream())
        with torch.cuda.stream(stream):
            spike = filled(2 * unit, value)
            occupy(0.05)
            copy.copy_(spike[-len(copy) :]).sub_(value)
            del spike
    torch.cuda.synchronize()
    assert pagewell.stats().peak_spilled_bytes >= unit and all_hold(copies, 0) and intact(others)
