"""The CUDA side of sharing and the transfer allocators, on the double: real processes and memory, but no kernel."""

import ctypes
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import pytest
from actors import Actor
from cuda_double import MIB, block, count, double, on_double, stalled
from test_cuda_double import enter_context
from watching import PATIENCE, descriptors, despite_stalls, eventually

import pagewell
from pagewell import allocator
from pagewell.allocator import BarexAllocator, MemoryBackend, NVLinkAllocator

SIZES = (0.25, 1, 3, 100)  # MiB.


def marked(mib, value, device="cuda"):
    tensor = block(mib, device)
    for end in ends(tensor):
        end.value = value
    return tensor


def ends(tensor):
    return [ctypes.c_uint8.from_address(tensor.data_ptr() + offset) for offset in (0, tensor.nbytes - 1)]


def marks(tensors):
    return [{end.value for end in ends(tensor)} for tensor in tensors]


def nothing_is_left():
    import torch

    torch.cuda.ipc_collect()
    torch.cuda.empty_cache()
    return count("allocations") == 0


@pytest.mark.parametrize("memory", ["paged", "transferable", "plain"])
@on_double
def test_attaching_exports_each_page_once_and_finds_the_device_by_its_uuid(memory):
    def send():
        with pagewell.region("weights", memory=memory):
            tensors = {str(index): marked(mib, index, "cuda:1") for index, mib in enumerate(SIZES * 2)}
        pieces = pagewell._core.stats("cuda", 1)["pages_mapped"]
        with pagewell.publish("policy", tensors):
            assert (count("waits"), count("allocations_without_rdma")) == (1, 0)
            yield
            assert count("exports") == {"paged": pieces, "transferable": len(tensors), "plain": 0}[memory]
            yield
        del tensors
        assert not nothing_is_left()
        yield
        eventually(nothing_is_left)
        yield

    def receive():
        os.environ["DOUBLE_FIRST_GPU"] = "1"
        tensors = list(pagewell.attach("policy", timeout=60).values())
        assert {str(tensor.device) for tensor in tensors} == {"cuda:0"}
        yield
        assert marks(tensors) == [{index} for index in range(8)] and count("waits") == 0
        del tensors
        assert (count("waits"), count("allocations")) == (1, 0)
        yield

    def without_the_gpu():
        os.environ["DOUBLE_FIRST_GPU"] = "2"
        with pytest.raises(RuntimeError, match=r"GPU-a1a1a1a1.*cannot see"):
            pagewell.attach("policy", timeout=60)
        yield

    sender, reader = Actor(send, "cuda"), Actor(receive, "cuda")
    for actor in (sender, reader, sender, Actor(without_the_gpu), sender, reader, sender):
        actor()


@on_double
def test_background_threads_stop_before_the_context_shuts_down():
    def allocate_and_exit():
        double.double_before_shutdown(double.abort_unless_threads_have_stopped)
        pagewell.install("cuda")
        marked(1, 1)
        ctypes.CDLL(None).exit(7)

    process = multiprocessing.Process(target=allocate_and_exit)
    process.start()
    process.join(PATIENCE)
    assert process.exitcode == 7


@on_double
def test_a_drop_during_a_capture_waits_and_a_death_ends_the_lease():
    import torch

    def send():
        with pagewell.region("weights", keep=None):
            pagewell.publish("policy", {"x": marked(1, 1)})
        yield
        with pytest.raises(RuntimeError, match="mapped by"):
            pagewell.pause()
        yield
        pagewell.pause()
        assert not [path for path in Path("/proc/self/fd").iterdir() if "memfd:device" in os.path.realpath(path)]
        yield

    def receive():
        tensors = pagewell.attach("policy", timeout=60)
        with torch.cuda.graph(torch.cuda.CUDAGraph()):
            before = count("waits"), count("allocations")
            tensors.clear()
            assert (count("waits"), count("allocations")) == before
        yield
        tensors = pagewell.attach("policy", timeout=60)
        assert count("allocations") == before[1]  # One mapping went, and one came.
        yield
        ends(tensors["x"])[0].value = 2

    sender, reader = Actor(send, "cuda"), Actor(receive, "cuda")
    for actor in (sender, reader, sender, reader):
        actor()
    reader.start()
    assert reader.wait() == -signal.SIGSEGV
    sender()


@pytest.mark.parametrize(
    ("memory", "heap"), [("paged", "cuda"), ("transferable", "cuda"), ("plain", "cuda"), ("plain", None)]
)
@on_double
def test_reduced_tensors_reach_another_process(memory, heap):
    def send():
        with pagewell.region("weights", memory=memory):
            tensors = [marked(mib, index) for index, mib in enumerate(SIZES)]
        yield bytes(ForkingPickler.dumps([*tensors, tensors[-1][5:]]))
        assert marks(tensors[:1]) == [{0, 7}]
        del tensors
        assert not nothing_is_left()
        yield
        eventually(nothing_is_left)
        yield

    def receive():
        *tensors, view = pickle.loads((yield))
        assert marks(tensors) == [{index} for index in range(len(SIZES))]
        assert view.untyped_storage() is tensors[-1].untyped_storage()
        ends(tensors[0])[0].value = 7
        yield
        del tensors, view
        eventually(lambda: count("allocations") == 0)
        yield

    sender, reader = Actor(send, "cuda"), Actor(receive, heap)
    reader()
    reader(sender())
    for actor in (sender, reader, sender):
        actor()


@on_double
def test_a_stream_of_tensors_reuses_mappings_and_leaves_nothing():
    def send():
        ForkingPickler.dumps(marked(1, 0))  # It stays on its way, and so holds PyTorch's counters open.
        before = descriptors()
        for index in range(200):
            yield bytes(ForkingPickler.dumps(marked(0.25, index)))
        exports = count("exports")
        eventually(lambda: descriptors() <= before)
        yield exports

    def receive():
        block(1)  # Opening the heap opens files.
        before = descriptors()
        for index in range(200):
            assert marks([pickle.loads((yield))]) == [{index}]
        yield
        assert count("waits") == 200  # One as each tensor goes, and none to unmap.
        eventually(lambda: descriptors() <= before)
        yield count("imports")

    sender, reader = Actor(send, "cuda"), Actor(receive, "cuda")
    reader()
    stalls = 0  # A dropped mapping lingers for 100 ms, so a slow step may have to make its own.
    for _ in range(200):
        start = time.monotonic()
        reader(sender())
        stalls += time.monotonic() - start > 0.02
    assert max(reader(), sender()) < 100 + stalls


@on_double
def test_a_pause_outwaits_a_mapping_that_lingers_and_refuses_one_in_use():
    def send():
        with pagewell.region("weights", keep=None):
            tensors = [marked(0.25, index) for index in range(2)]
        yield [bytes(ForkingPickler.dumps(tensor)) for tensor in tensors]
        with pytest.raises(RuntimeError, match="mapped by pid"):
            pagewell.pause()
        yield
        despite_stalls(pagewell.pause, RuntimeError)
        assert pagewell.stats().held_bytes == 0
        yield

    def receive():
        first, second = yield
        pickle.loads(first)
        kept = pickle.loads(second)  # It takes the lingering mapping over, for longer than that would last.
        yield
        assert marks([kept]) == [{1}]
        del kept
        yield

    sender, reader = Actor(send, "cuda"), Actor(receive, "cuda")
    reader()
    reader(sender())
    for actor in (sender, reader, sender):
        actor()


@on_double
def test_a_stopped_receiver_does_not_hold_up_the_sender():
    def send():
        tensor = marked(0.25, 1)
        yield bytes(ForkingPickler.dumps(tensor))
        del tensor
        start = time.monotonic()
        pagewell.trim()
        yield time.monotonic() - start

    def receive():
        pickle.loads((yield))
        os.kill(os.getpid(), signal.SIGSTOP)
        yield

    sender, reader = Actor(send, "cuda"), Actor(receive, "cuda")
    reader()
    reader.start(sender())
    os.waitpid(reader.pid, os.WUNTRACED)
    assert sender() < 2  # All that a running receiver gets.
    reader.kill()


SECRET = 0xAB


def page_under(tensor):
    return ctypes.string_at(tensor.data_ptr() & -(2 * MIB), 2 * MIB)


def tensors_on_a_secrets_page(tag):
    """Their sizes leave padding, and there is a hole between them."""
    with pagewell.region("secret"):
        for secret in [block(1), block(1)]:
            ctypes.memset(secret.data_ptr(), SECRET, MIB)
    del secret
    with pagewell.region(tag):
        tensors = [block(size / MIB) for size in (4, 5000, 700)][::2]
    for tensor in tensors:
        ctypes.memset(tensor.data_ptr(), 1, tensor.nbytes)
    assert page_under(tensors[0]).count(SECRET) == 2 * MIB - 704
    return tensors


@pytest.mark.parametrize("by_name", [True, False])
@on_double
def test_a_receiver_sees_nothing_of_another_regions_freed_tensors(by_name):
    def send():
        for _ in range(2):  # The second time, the page has been shared before.
            tensors = tensors_on_a_secrets_page("policy")
            with pagewell.publish("policy", {"x": tensors[0]} if by_name else {}):
                yield None if by_name else bytes(ForkingPickler.dumps(tensors[0]))
            del tensors
            eventually(lambda: torch.cuda.ipc_collect() or pagewell.stats().live_bytes == 0)

    def receive():
        while True:
            message = yield
            page = page_under(pagewell.attach("policy", timeout=60)["x"] if by_name else pickle.loads(message))
            assert (page.count(1), page.count(0)) == (704, 2 * MIB - 704)

    import torch

    sender, reader = Actor(send, "cuda"), Actor(receive, "cuda")
    reader()
    for _ in range(2):
        reader(sender())


@on_double
def test_sending_neither_zeroes_what_a_stream_may_still_read_nor_waits_for_it_for_ever():
    pagewell.install("cuda")
    tensors = tensors_on_a_secrets_page("policy")
    enter_context()
    with stalled(None):
        ForkingPickler.dumps(tensors[0])
        assert page_under(tensors[0]).count(SECRET) == 2 * MIB - 704
    ForkingPickler.dumps(tensors[1])
    assert page_under(tensors[0]).count(SECRET) == 0


@pytest.mark.parametrize("sizes", [(96, 5, 0.004), (5,)])
@on_double
def test_a_weight_sync_holds_two_chunks_at_most_and_nothing_at_the_end(sizes):
    import torch

    def receive():
        values = None
        while True:
            values = marks(pickle.loads((yield values)))

    def send():
        reader = Actor(receive, "cuda")
        reader()
        pagewell.install("cuda")
        for number in range(12):
            chunk = [marked(mib, number) for mib in sizes]
            size = sum(tensor.nbytes for tensor in chunk)
            assert reader(bytes(ForkingPickler.dumps(chunk))) == [{number}] * len(sizes)
            del chunk
            torch.cuda.ipc_collect()
        torch.cuda.empty_cache()
        assert torch.cuda.memory_reserved() == 0
        assert torch.cuda.max_memory_allocated() <= 2 * size
        yield

    Actor(send)()


@on_double
def test_handles_that_cannot_be_opened_say_why():
    from torch.multiprocessing.reductions import reduce_tensor

    def send():
        yield reduce_tensor(marked(1, 1))

    def receive(*cases):
        for changed, words in cases:
            with pytest.raises(RuntimeError, match=words):
                rebuild(*arguments[:7], changed, *arguments[8:])
        yield

    sender = Actor(send, "cuda")
    rebuild, arguments = sender()
    handle = arguments[7]
    Actor(partial(receive, (handle, "future version of torch")))()
    guessed = handle[:72] + bytes(8) + handle[80:]
    spoilt = (handle[:-1], "truncated"), (b"\2e" + bytes(99), "expandable"), (guessed, "freed, resized or moved")
    Actor(partial(receive, *spoilt), "cuda")()
    sender.kill()
    Actor(partial(receive, (handle, "its owner has ended")), "cuda")()


@pytest.mark.parametrize(("installed", "fabric"), [(True, False), (False, True)])
@on_double
def test_the_nvlink_allocator_serves_a_pool_with_or_without_the_heap(installed, fabric, tmp_path):
    import torch

    os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT), 2)
    if installed:
        pagewell.install()
    if not fabric:
        os.environ["DOUBLE_FAULT"] = "fabric"
    assert NVLinkAllocator.detect_mem_backend() == MemoryBackend(fabric)
    chosen = NVLinkAllocator.get_allocator("cuda")
    assert chosen is NVLinkAllocator.get_allocator("cuda") is not NVLinkAllocator.get_allocator(torch.device("cuda:0"))
    torch.cuda.init()
    pool = torch.cuda.MemPool(chosen.allocator())
    with torch.cuda.use_mem_pool(pool):
        tensors = [marked(1, 1), marked(100, 2)]
    assert marks(tensors) == [{1}, {2}]
    assert torch.cuda.memory_reserved() == 102 * MIB
    assert count("fabric_allocations") == (3 if fabric else 0)
    del tensors, pool
    assert nothing_is_left() and count("waits") >= 2
    assert (tmp_path / "errors").read_text().count("cannot create fabric handles") == (0 if fabric else 1)


@pytest.mark.parametrize(
    "names",
    [
        "mc_nvlink_malloc mc_nvlink_free mc_probe_fabric_support",
        "mc_allocator_malloc mc_allocator_free mc_allocator_probe",
    ],
)
@on_double
def test_the_nvlink_librarys_symbols(names, tmp_path):
    os.environ["DOUBLE_FAULT"] = "fabric"
    os.dup2(os.open(tmp_path / "errors", os.O_WRONLY | os.O_CREAT), 2)
    allocate, free, probe = (getattr(ctypes.CDLL(NVLinkAllocator._get_so_path()), name) for name in names.split())
    allocate.restype, allocate.argtypes = ctypes.c_void_p, (ctypes.c_ssize_t, ctypes.c_int, ctypes.c_void_p)
    free.argtypes = ctypes.c_void_p, *allocate.argtypes
    assert (probe(0), probe(2)) == (0, 2)
    address = allocate(0, 1, None)
    ctypes.memset(address, 1, 2 * MIB)
    assert address % (2 * MIB) == 0
    assert [allocate(size, device, None) for size, device in ((-1, 0), (1 << 40, 0), (1, 2))] == [None] * 3
    for pointer in (None, address, address):
        free(pointer, 0, -1, None)
    assert count("allocations") == 0
    errors = (tmp_path / "errors").read_text()
    assert (errors.count("allocating transferable memory failed"), errors.count("was freed already")) == (3, 1)


BAREX = """
static char* next = (char*)(1L << 40);
long segments;
void* u2mm_alloc_wrapperSUFFIX(long size, int device, void* stream) { ++segments; return (next += size) - size; }
void u2mm_free_wrapperSUFFIX(void* pointer, long size, int device, void* stream) { --segments; }
"""


@pytest.mark.parametrize(("suffix", "folder"), [("", "system"), ("_with_stream", "mooncake")])
@on_double
def test_the_barex_allocator_loads_a_double_of_the_vendors_library(suffix, folder, tmp_path):
    import torch

    if suffix:
        pagewell.install()
    allocator._SYSTEM_FOLDERS = (str(tmp_path / "system"),)
    (tmp_path / folder).mkdir()
    (tmp_path / folder / "__init__.py").write_text("raise RuntimeError('it must not be imported')")
    sys.path.append(str(tmp_path))
    with pytest.raises(ImportError, match=r"BarexAllocator requires libaccl_barex\.so"):
        BarexAllocator.get_allocator("cuda")
    library = tmp_path / folder / "libaccl_barex.so"
    library.write_text("not a library")
    with pytest.raises(OSError, match="libaccl_barex"):
        BarexAllocator.get_allocator("cuda")
    source = BAREX.replace("SUFFIX", suffix)
    subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", library], input=source, text=True, check=True)
    torch.cuda.init()
    pool = torch.cuda.MemPool(BarexAllocator.get_allocator("cuda").allocator())
    segments = ctypes.c_long.in_dll(ctypes.CDLL(str(library)), "segments")
    with torch.cuda.use_mem_pool(pool):
        assert block(100).data_ptr() == 1 << 40
    assert segments.value == 1 and not NVLinkAllocator._instances
    del pool
    assert segments.value == 0


def test_run_replaces_mooncakes_module_and_probing_never_raises():
    program = "from mooncake.allocator import NVLinkAllocator as A; print(A.__module__, A.detect_mem_backend().name)"
    command = [sys.executable, "-m", "pagewell", "run", "--replace", "mooncake.allocator", "--"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    output = subprocess.check_output([*command, sys.executable, "-c", program], env=environment, text=True)
    assert output == "pagewell.allocator UNKNOWN\n"
