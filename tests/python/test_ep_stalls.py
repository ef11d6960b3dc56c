"""A rank that is a thread reaches into its peers' own tensors, and may stall there until after they have given up."""

import ctypes
import gc
import mmap
import signal
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
from isolation import with_torch
from watching import PATIENCE

import pagewell

libc = ctypes.CDLL(None)


def mapped(tensor):
    """A copy in pages of its own, which are unmapped when it is dropped, and a weak reference to them."""
    import torch

    pages = mmap.mmap(-1, tensor.nbytes)
    return torch.frombuffer(pages, dtype=tensor.dtype).view(tensor.shape).copy_(tensor), weakref.ref(pages)


class Trap:
    """The thread that first reads `tensor` stands still until `release` is set."""

    def __init__(self, tensor):
        self.tensor = mapped(tensor)[0]
        self.sprung, self.release = threading.Event(), threading.Event()
        self._handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(self._stall)
        libc.sysv_signal(signal.SIGSEGV, self._handler)  # For one fault: a second ends the process.
        self._protect(0)

    def _protect(self, access):
        assert libc.mprotect(ctypes.c_void_p(self.tensor.data_ptr()), self.tensor.nbytes, access) == 0

    def _stall(self, _):
        self.sprung.set()
        self.release.wait(PATIENCE)
        self._protect(mmap.PROT_READ)


class Pair:
    """Two ranks. Rank 0 is the caller, and rank 1 runs in `thread`."""

    def __init__(self):
        import ep_scenarios as scenarios
        import torch

        from pagewell import ep

        torch.set_num_threads(1)
        self.thread = ThreadPoolExecutor(1)
        groups = ep.local_groups(2)
        made = self.both(lambda rank: scenarios.elastic(groups[rank], torch.device("cpu"), num_gpu_timeout_secs=3))
        self.buffers, self.problems = map(list, zip(*made, strict=True))

    def both(self, call):
        theirs = self.thread.submit(call, 1)
        return call(0), theirs.result()

    def dispatch(self, rank, x=None):
        problem = self.problems[rank]
        return self.buffers[rank].dispatch(problem.x if x is None else x, problem.ids, num_experts=problem.experts)


@with_torch
def test_a_stalled_dispatch_writes_into_no_new_tensor():
    import torch

    pagewell.install("cpu")  # It soon reuses a freed block.
    pair = Pair()
    shape = pair.both(pair.dispatch)[0][0].shape
    trap = Trap(pair.problems[1].x)
    stalled = pair.thread.submit(pair.dispatch, 1, trap.tensor)
    with pytest.raises(RuntimeError, match="gave up waiting for rank 1"):
        pair.dispatch(0)
    assert trap.sprung.is_set()
    pair.buffers[0] = None
    gc.collect()
    newer = [torch.full(shape, 7, dtype=torch.bfloat16) for _ in range(500)]
    trap.release.set()
    with pytest.raises(RuntimeError, match="rank 1 came after rank 0 had stopped waiting"):
        stalled.result()
    assert all(tensor.eq(7).all() for tensor in newer)


@with_torch
def test_a_stalled_combine_keeps_its_peers_input_until_the_buffer_is_paused():
    import ep_scenarios as scenarios

    pair = Pair()
    ours, theirs = pair.both(pair.dispatch)
    answers, pages = mapped(ours[0])
    trap = Trap(pair.problems[1].x)
    stalled = pair.thread.submit(pair.buffers[1].combine, theirs[0], theirs[3], bias=trap.tensor)
    with pytest.raises(RuntimeError, match="gave up waiting for rank 1"):
        pair.buffers[0].combine(answers, ours[3])
    assert trap.sprung.is_set()
    del answers
    gc.collect()
    trap.release.set()
    with pytest.raises(RuntimeError, match="rank 1 came after rank 0 had stopped waiting"):
        stalled.result()
    assert pages() is not None

    pair.both(lambda rank: (pair.buffers[rank].pause(), pair.buffers[rank].resume()))
    assert pages() is None
    pair.both(lambda rank: scenarios.round_trip(pair.buffers[rank], pair.problems[rank]))


@with_torch
def test_a_stalled_combine_gives_nan_and_not_the_sums_of_a_reused_input():
    import torch

    pair = Pair()
    ours, theirs = pair.both(pair.dispatch)
    trap, outputs = Trap(pair.problems[1].x), []

    class Watched(torch.Tensor):
        """A call that raises returns nothing. On a GPU it would have returned its output already."""

        def new_empty(self, *size):
            outputs.append(torch.zeros(size, dtype=self.dtype))
            return outputs[-1]

    stalled = pair.thread.submit(pair.buffers[1].combine, theirs[0].as_subclass(Watched), theirs[3], bias=trap.tensor)
    with pytest.raises(RuntimeError, match="gave up waiting for rank 1"):
        pair.buffers[0].combine(ours[0], ours[3])
    assert trap.sprung.is_set()
    ours[0].fill_(7)
    trap.release.set()
    with pytest.raises(RuntimeError, match="rank 1 came after rank 0 had stopped waiting"):
        stalled.result()
    (output,) = outputs
    assert output.shape == pair.problems[1].x.shape
    assert output.isnan().all()


@with_torch
def test_a_call_that_went_well_lets_go_of_its_tensors_and_of_earlier_ones():
    pair = Pair()
    got = pair.both(pair.dispatch)
    answers, pages = mapped(got[0][0])
    inputs = [answers, got[1][0][:, :8].contiguous()]
    del answers

    def combine(rank):
        pair.buffers[rank].combine(inputs[rank], got[rank][3])

    def disagree(rank):
        with pytest.raises(RuntimeError, match="disagree on the bytes in a row"):
            combine(rank)

    pair.both(disagree)
    inputs[0], later_pages = mapped(got[0][0])
    inputs[1] = got[1][0]
    pair.both(combine)
    inputs.clear()
    gc.collect()
    assert (pages(), later_pages()) == (None, None)
