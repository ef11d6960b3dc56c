"""Expert parallelism between real processes, on CPU tensors. The steps are the ones that NVRTC compiles for GPUs."""

import gc
import json
import multiprocessing
import os
import re
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest
from isolation import with_torch
from watching import eventually

import pagewell

ROOT = Path(__file__).parents[2]


def load():
    """PyTorch stays out of pytest's own process."""
    global dist, ep, masks, problem_for, same, scenarios, torch, verify, CPU
    import ep_masks as masks
    import ep_scenarios as scenarios
    import torch
    import torch.distributed as dist

    from pagewell import ep
    from pagewell.ep import _verify as verify
    from pagewell.ep._verify.compare import same
    from pagewell.ep._verify.problem import problem_for

    CPU = torch.device("cpu")


def alone():
    return ep.local_groups(1)[0]


@pytest.mark.parametrize(("ranks", "nodes", "every"), [(2, 1, 13), (4, 1, 47), (8, 1, 47), (4, 2, 23), (3, 3, 47)])
@with_torch
def test_every_mode_matches_the_reference(ranks, nodes, every):
    load()

    def body(group):
        assert ep.get_physical_domain_size(group) == (nodes, ranks // nodes)
        for front_end in verify.FRONT_ENDS if nodes < 3 else ():
            front_end(group, CPU, scenarios.SIZE)
        for name in verify.SIZES:  # Other sizes, and other kinds of buffer, in a sample of the modes.
            verify.one_size(group, CPU, name, every)

    scenarios.in_processes(ranks, body, nodes)


@pytest.mark.parametrize(("ranks", "nodes"), [(3, 1), (4, 2)])
@with_torch
def test_scenarios(ranks, nodes):
    load()

    def body(group):
        for scenario in scenarios.ANYWHERE + (scenarios.IN_ONE_NODE if nodes == 1 else ()):
            scenario(group, CPU)

    scenarios.in_processes(ranks, body, nodes)


@with_torch
def test_outputs_are_lent_and_never_overwritten():
    load()

    def body(group):
        scenarios.outputs_are_lent_and_never_overwritten(group, CPU)
        scenarios.a_direct_output_can_be_resized(group, CPU)
        scenarios.a_failed_buffer_lends_nothing(group, CPU)

    scenarios.in_processes(2, body)


@with_torch
def test_rows_are_staged_where_there_is_no_compiler(tmp_path):
    load()
    os.environ.update(CXX=str(tmp_path / "none"), PAGEWELL_CACHE_DIR=str(tmp_path))

    def body(group):
        with pytest.warns(UserWarning, match="stages all rows.*cannot find the compiler"):
            buffer, problem = scenarios.elastic(group, CPU)
        assert not scenarios.is_direct(scenarios.round_trip(buffer, problem)[0])

    scenarios.in_processes(2, body)


@with_torch
def test_masked_ranks_spoil_nothing():
    load()
    scenarios.in_processes(3, lambda group: [scenario(group, CPU) for scenario in masks.SCENARIOS])


@with_torch
def test_a_handle_outlives_its_buffer():
    """Frameworks replace a buffer that has become too small, even between a forward pass and its backward."""
    load()

    def body(group):
        buffer, problem = scenarios.elastic(group, CPU)
        handle = scenarios.round_trip(buffer, problem)[1]
        buffer = ep.ElasticBuffer(group, 2**22, device=CPU)
        wanted = problem.laid_out(problem.all["x"], False)
        same("recv_x", buffer.dispatch(problem.x, handle=handle)[0], wanted)
        answers = problem.laid_out(problem.all["answers"], False, by_column=True)
        same("the sum", buffer.combine(answers, handle)[0], problem.combined(False, True, True, 0))

        buffer = ep.Buffer(group, 2**20, device=CPU)
        counts = buffer.get_dispatch_layout(problem.ids, problem.experts)[2]
        routes = {"topk_idx": problem.ids, "topk_weights": problem.weights, "num_tokens_per_expert": counts}
        handle = buffer.dispatch(problem.x, **routes)[4]
        total = buffer.combine(answers, handle)[0]
        buffer = ep.Buffer(group, 2**15, device=CPU)
        same("recv_x", buffer.dispatch(problem.x, handle)[0], wanted)
        same("the sum", buffer.combine(answers, list(handle))[0], total)
        _, _, _, sources, in_rank, _ = handle
        same("recv_src_idx", sources, problem.laid_out(problem.indices.int(), False))
        same("is_token_in_rank", in_rank, buffer.get_dispatch_layout(problem.ids, problem.experts)[3])

    scenarios.in_processes(2, body)


@with_torch
def test_wiping_a_shrinking_buffer_brings_the_ranks_back_in_step():
    load()

    def body(group):
        problem, size = problem_for(group, CPU, scenarios.SIZE), scenarios.SIZE
        buffer = verify.low_latency.new_buffer(group, CPU, size, enable_shrink=True)
        if group.rank() == 0:
            buffer.low_latency_update_mask_buffer(1, True)
            for _ in range(3):
                buffer.low_latency_dispatch(problem.x, problem.ids, size.most, problem.experts, return_recv_hook=True)
        scenarios.meet(group)
        assert buffer.get_local_buffer_tensor(torch.int64, use_rdma_buffer=True).data_ptr() % 256 == 0
        buffer.get_local_buffer_tensor(torch.int8, use_rdma_buffer=True).zero_()
        buffer.low_latency_clean_mask_buffer()
        scenarios.meet(group)
        for zero_copy in (False, True):
            verify.low_latency.check_case(buffer, problem, "BF16", "plain", zero_copy)

    scenarios.in_processes(2, body)


@with_torch
def test_the_low_latency_hint_is_enough_with_one_expert_a_rank():
    load()

    def body(group):
        for hidden in (8, 136, 552, 560, 2048):
            verify.low_latency.check(group, CPU, verify.Size(most=16, hidden=hidden, topk=4, local=1), every=7)

    scenarios.in_processes(4, body)


@with_torch
def test_ranks_may_be_threads():
    load()

    def body(group):
        verify.one_size(group, CPU, "usual", 29)
        for scenario in scenarios.ANYWHERE:
            scenario(group, CPU)

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(body, ep.local_groups(3)))


@pytest.mark.parametrize("nodes", [1, 2])
@with_torch
def test_a_dead_rank_is_named(nodes):
    load()
    ready = multiprocessing.Event()

    def body(group):
        buffer, problem = scenarios.elastic(group, CPU, num_gpu_timeout_secs=1, explicitly_destroy=True)
        if group.rank() == 1:
            eventually(ready.is_set)
            os._exit(0)
        ready.set()
        with pytest.raises(RuntimeError, match="rank 0 gave up waiting for rank 1"):
            scenarios.round_trip(buffer, problem)
        buffer.destroy()
        scenarios.shrinks_to(0, CPU)

    scenarios.in_processes(2, body, nodes)


@with_torch
def test_making_a_buffer_fails_on_every_rank_or_none():
    load()

    def body(group):
        with pytest.raises(RuntimeError, match="disagree on the buffer: rank 1 has 4194304 bytes"):
            ep.ElasticBuffer(group, 2**21 << group.rank(), device=CPU)
        with pytest.raises(MemoryError if group.rank() else RuntimeError, match="budget"):
            ep.ElasticBuffer(group, 2**27, device=CPU)
        scenarios.round_trip(*scenarios.elastic(group, CPU))

    def prepare(rank):
        if rank:
            pagewell.install("cpu", budget="100MiB")

    scenarios.in_processes(2, body, prepare=prepare)


@with_torch
def test_top_shows_the_buffer():
    load()
    buffer = ep.ElasticBuffer(alone(), 2**23, device=CPU)
    shown = subprocess.run([sys.executable, "-m", "pagewell", "top", "--json"], capture_output=True, check=True).stdout
    (own,) = (
        one for device in json.loads(shown)["devices"] for one in device["processes"] if one["pid"] == os.getpid()
    )
    assert own["held_bytes"] >= buffer.num_bytes and "pagewell.ep.0" in str(own["regions"])


@with_torch
def test_uneven_machines_are_cut_into_equal_nodes_and_mpi_will_do():
    load()

    class Communicator:
        def Get_rank(self):
            return dist.get_rank()

        def Get_size(self):
            return dist.get_world_size()

        def allgather(self, value):
            values = [None] * self.Get_size()
            dist.all_gather_object(values, value)
            return values

    def body(group):
        buffer = ep.Buffer(None, 2**20, comm=Communicator(), device=CPU)
        problem = problem_for(group, CPU, scenarios.SIZE)
        verify.normal.check_case(buffer, problem, False, "top-k", 1, False, False)
        os.environ["PAGEWELL_EP_NODE"] = "aab"[group.rank()]
        uneven = dist.new_group()
        assert ep.get_physical_domain_size(uneven) == (3, 1) and ep.get_logical_domain_size(uneven, False) == (1, 3)

    scenarios.in_processes(3, body)


@with_torch
def test_the_size_hints_are_the_published_ones():
    load()
    assert ep.ElasticBuffer.get_buffer_size_hint(ep.local_groups(8)[0], 4096, 7168, 8) == 473_956_352
    assert ep.Buffer.get_low_latency_rdma_size_hint(128, 7168, 8, 256) == 1_908_410_496
    config = ep.Buffer.get_dispatch_config(8)
    assert config.get_nvl_buffer_size_hint(14336, 8) == 10 * 8 * 256 * (14336 + 2056)
    assert config.get_rdma_buffer_size_hint(14336, 8) == 0 < config.get_rdma_buffer_size_hint(14336, 16)


@with_torch
def test_fp8_rounds_every_bf16_value_as_pytorch_does():
    load()
    scenarios.fp8_rounds_every_bf16_value_as_pytorch_does(CPU)


@with_torch
def test_a_forks_features_are_refused_by_name_unless_they_are_off():
    load()
    buffer = ep.Buffer(alone(), 0, 2**20, low_latency_mode=True, use_fabric=True, device=CPU)
    x, ids, weights = torch.ones(4, 128, dtype=torch.bfloat16), torch.zeros(4, 1, dtype=torch.int64), torch.ones(4, 1)
    dispatch = partial(buffer.low_latency_dispatch, x, ids, 4, 1, use_fp8=False)
    rows, counts, handle, _, _ = dispatch(use_nvfp4=False, x_global_scale=None)
    combine = partial(buffer.low_latency_combine, rows, ids, weights, handle)
    for call, error, message in (
        (lambda: dispatch(use_nvfp4=True), NotImplementedError, "NVFP4 dispatch, which `use_nvfp4`"),
        (lambda: dispatch(x_global_scale=weights), NotImplementedError, "NVFP4 dispatch, which `x_global_scale`"),
        (lambda: combine(overlap=True, src_signals=counts), NotImplementedError, "single-batch overlap"),
        (lambda: combine(use_nvfp4=False), TypeError, "unexpected keyword argument 'use_nvfp4'"),
        (lambda: buffer.low_latency_dispatch_fp4, AttributeError, "does not offer FP4 dispatch"),
    ):
        with pytest.raises(error, match=message):
            call()
    same("the sum", combine(overlap=False, packed_recv_count=counts, block_m=64)[0], x)


@with_torch
def test_wrong_arguments_are_explained():
    load()
    group = alone()
    buffer, problem = scenarios.elastic(group, CPU)
    other = scenarios.elastic(group, CPU, allow_multiple_reduction=False)[0]
    legacy = ep.Buffer(group, 128, 256, low_latency_mode=True, device=CPU)
    x, ids, weights = problem.x, problem.ids, problem.weights
    rows, handle = scenarios.round_trip(buffer, problem)
    expanded = other.dispatch(x, ids, weights, num_experts=6, do_expand=True)
    counts = legacy.get_dispatch_layout(ids, 6)[2]

    def dispatch(**changes):
        return buffer.dispatch(**{"x": x, "topk_idx": ids, "num_experts": 6} | changes)

    for call, message in (
        (lambda: dispatch(x=x.tolist()), "x must be a tensor, not list"),
        (lambda: dispatch(x=x.to("meta")), "x is on meta, and the buffer is on cpu"),
        (lambda: dispatch(x=x[:, :8]), "x must be contiguous"),
        (lambda: dispatch(x=x[:, :12].clone()), "hidden size is 12"),
        (lambda: dispatch(x=(x, weights[1:])), r"scales must have the shape \[20, any\], not \[19, 6\]"),
        (lambda: dispatch(topk_idx=ids.short()), "must be torch.int64 or torch.int32"),
        (lambda: dispatch(topk_idx=ids.repeat(1, 6)), "36 columns"),
        (lambda: dispatch(topk_weights=weights.half()), "must be torch.float32"),
        (lambda: dispatch(num_experts=None), "needs num_experts"),
        (lambda: dispatch(num_experts=4096), "up to 2048"),
        (lambda: dispatch(num_max_tokens_per_rank=2**40), "over 2"),
        (lambda: dispatch(num_max_tokens_per_rank=2**70), "over 2"),
        (lambda: dispatch(num_max_tokens_per_rank=0), "must be positive"),
        (lambda: dispatch(num_experts=2**64 + 6), f"num_experts is {2**64 + 6}"),
        (lambda: dispatch(topk_idx=None), "topk_idx must be a tensor, not NoneType"),
        (lambda: dispatch(x=x[0, 0]), r"shape \[any, any\], not \[\]"),
        (lambda: dispatch(x=(x, weights[:, :1].expand(-1, 2**32))), "4294967296 columns"),
        (lambda: dispatch(expert_alignment=0), "expert_alignment is 0"),
        (lambda: dispatch(cumulative_local_expert_recv_stats=ids[0, :5].int()), r"shape \[6\]"),
        (lambda: dispatch(do_zero_padding=True), "do_expand=True"),
        (lambda: dispatch(num_qps=999), "129 are allocated"),
        (lambda: dispatch(previous_event=buffer.capture()), "needs allocate_on_comm_stream"),
        (lambda: dispatch(handle=handle), "Leave topk_idx out"),
        (lambda: buffer.dispatch(x, handle=handle, do_cpu_sync=True), "no counts to wait for"),
        (lambda: buffer.dispatch(x, handle=handle, expert_alignment=2), "the handle's is 1"),
        (lambda: buffer.combine(rows[1:], handle), "x must have the shape"),
        (lambda: buffer.combine(rows, handle, bias=x[1:]), "bias must have the shape"),
        (lambda: buffer.combine(rows, handle, bias=(x, x, x)), "one tensor, or a pair"),
        (lambda: buffer.combine(rows, None), "not from a buffer"),
        (lambda: scenarios.elastic(alone(), CPU)[0].combine(rows, handle), "not from a buffer of this class and group"),
        (lambda: other.combine(expanded[0], expanded[3], expanded[2]), "need allow_multiple_reduction"),
        (buffer.destroy, "explicitly_destroy=True"),
        (lambda: ep.ElasticBuffer(group, 1000), "multiples of 2 MiB"),
        (lambda: ep.ElasticBuffer(group), "Give both, or give num_bytes"),
        (lambda: ep.ElasticBuffer(group, 2**21, num_gpu_timeout_secs=0), "positive number of seconds"),
        (lambda: legacy.dispatch(x, topk_idx=ids), "come together"),
        (lambda: legacy.get_dispatch_layout(ids, 6, allocate_on_comm_stream=True), "needs a previous_event"),
        (lambda: legacy.low_latency_dispatch(x, ids, 20, 6, use_ue8m0=True), "needs round_scale"),
        (lambda: legacy.low_latency_dispatch(x, ids, 19, 6), "has 20 tokens"),
        (lambda: legacy.low_latency_combine(x, ids, weights, (1, 2, 3, 4, 5)), "not from a buffer"),
        (lambda: legacy.low_latency_update_mask_buffer(0, True), "enable_shrink=True"),
        (lambda: ep.Config(20, 8, 8), "smaller than the receive chunk"),
        (lambda: ep.Buffer.set_num_sms(3), "even"),
    ):
        with pytest.raises(AssertionError, match=message):
            call()
    with pytest.raises(RuntimeError, match="has 128 B for staging, and this call needs"):
        legacy.dispatch(x, num_tokens_per_expert=counts, topk_idx=ids, topk_weights=weights)
    with pytest.raises(RuntimeError, match="has 128 B for staging, and this call needs"):
        legacy.low_latency_dispatch(x, ids, 20, 6)
    with pytest.raises(ValueError, match="needs a group"):
        ep.Buffer(None)
    scenarios.round_trip(buffer, problem)


@with_torch
def test_calls_keep_no_reference_to_their_tensors():
    load()
    buffer, problem = scenarios.elastic(alone(), CPU)
    legacy = ep.Buffer(alone(), 0, 2**22, low_latency_mode=True, device=CPU)

    def calls():
        x, ids, weights = problem.x.clone(), problem.ids.clone(), problem.weights.clone()
        (rows, scales), got_ids, got_weights, handle, _ = buffer.dispatch((x, weights), ids, weights, num_experts=6)
        again = buffer.dispatch(x, handle=handle)[:2]
        sums = buffer.combine(rows, handle, got_weights, (x, x))[:2]
        blocks, counts, low, _, _ = legacy.low_latency_dispatch(x, ids, 20, 6)
        out = legacy.low_latency_combine(blocks[0].bfloat16(), ids, weights, low)[0]
        with pytest.raises(AssertionError):
            buffer.dispatch(x, ids, weights, num_experts=0)
        made = rows, scales, got_ids, got_weights, handle.dst_buffer_slot_idx, *again, *sums, *blocks, counts, out
        return [weakref.ref(tensor) for tensor in (x, ids, weights, *made, *low[:2])]

    gc.disable()
    assert [index for index, tensor in enumerate(calls()) if tensor() is not None] == []


@pytest.mark.parametrize("call", ["low-latency dispatch", "low-latency combine", "dispatch", "combine"])
@with_torch
def test_a_buffer_whose_call_is_half_done_is_collected_with_the_graph_that_holds_it(call):
    load()

    class Holding(torch.autograd.Function):
        @staticmethod
        def forward(context, x, buffer):
            context.buffer = buffer
            return x.clone()

    def abandon():
        x, ids = torch.ones(4, 128, dtype=torch.bfloat16), torch.tensor([[0, 1]] * 4)
        deferred = {"defer_epilogue": True, "async_with_compute_stream": True}
        if call.startswith("low-latency"):
            buffer = ep.Buffer(alone(), 0, 2**22, low_latency_mode=True, device=CPU)
            dispatch = partial(buffer.low_latency_dispatch, topk_idx=ids, num_max_dispatch_tokens_per_rank=4)
            dispatch = partial(dispatch, num_experts=2, use_fp8=False)
            rows, _, handle, _, _ = dispatch(x)
            combine = partial(buffer.low_latency_combine, topk_idx=ids, topk_weights=torch.ones(4, 2), handle=handle)
            deferred = {"return_recv_hook": True}
        else:
            buffer = ep.EPBuffer(alone(), num_bytes=2**21, device=CPU)
            dispatch = partial(buffer.dispatch, topk_idx=ids, num_experts=2, num_max_tokens_per_rank=4)
            rows, _, _, handle, _ = dispatch(x)
            combine = partial(buffer.combine, handle=handle, bias=x)
        step, given = (dispatch, x) if call.endswith("dispatch") else (combine, rows)
        step(Holding.apply(given.clone().requires_grad_(), buffer), **deferred)
        return weakref.ref(buffer)

    dropped = abandon()
    gc.collect()
    assert dropped() is None


@with_torch
def test_received_rows_and_ids_are_plain_tensors_that_can_be_resized():
    load()
    buffer, problem = scenarios.elastic(alone(), CPU)

    class Special(torch.Tensor):
        pass

    for kind in (torch.Tensor, Special):
        x, ids = problem.x.as_subclass(kind), problem.ids.as_subclass(kind)
        for got in buffer.dispatch(x, ids, num_experts=6)[:2]:
            assert type(got) is torch.Tensor and got.untyped_storage().nbytes() == got.nbytes
            got.untyped_storage().resize_(0)


@with_torch
def test_a_buffer_is_freed_however_it_ends():
    load()
    buffer = ep.Buffer(alone(), 2**20, 2**20, low_latency_mode=True, explicitly_destroy=True, device=CPU)
    assert buffer.get_local_buffer_tensor(torch.int32, (2, 3), 4, use_rdma_buffer=True).shape == (2, 3)
    assert len(buffer.get_local_buffer_tensor(torch.int32, offset=4)) == 2**18 - 4
    buffer.destroy()
    buffer.destroy()
    with pytest.raises(RuntimeError, match="destroyed"):
        buffer.empty(1, 8)
    ep.ElasticBuffer(alone(), 2**21, device=CPU).pause()
    with pytest.warns(UserWarning, match="without destroy"):
        ep.ElasticBuffer(alone(), 2**21, explicitly_destroy=True, device=CPU)
    assert scenarios.held_bytes(CPU) == 0


@with_torch
def test_events_run_their_hook_once_and_can_be_released():
    load()
    ran = []
    event = ep.Buffer.capture()
    event.register_hook_after_wait(lambda: ran.append(1))
    with event:
        assert not ran
    with event(release_handle=True):
        assert ran == [1]
    with event:
        assert ran == [1] and event.event is None
    with pytest.raises(AssertionError, match="no event"):
        event.current_stream_wait()


@with_torch
def test_a_transfer_is_overdue_only_once_it_has_been_under_way_for_the_timeout():
    load()
    now, done = [0], set()
    ep._watch.time = SimpleNamespace(monotonic=lambda: now[0])
    watch = ep._watch.Watch(10)
    for first in (0, 2):
        watch.add(*(SimpleNamespace(query=partial(done.__contains__, event)) for event in (first, first + 1)))
    for time, finished, overdue in ((99, 0, 0), (100, 1, 0), (111, 1, 1), (112, 3, 0), (123, 3, 1), (999, 4, 0)):
        now[0] = time
        done.update(range(finished))
        assert watch.overdue() == overdue


@with_torch
def test_kernels_compile_once_and_a_damaged_cache_heals(tmp_path):
    load()
    if torch.version.cuda is None:
        return  # Only CUDA builds bring NVRTC.
    os.environ["EP_JIT_CACHE_DIR"] = str(tmp_path)
    toolchain = ep._environment.toolchain()
    for program in ((32, 8, True, 80), (8, 14336, False, 90)):
        size = pagewell._core.ep.compile(toolchain, *program)
    (hopper,) = tmp_path.glob("*/*sm90*")
    code, inode = hopper.read_bytes(), hopper.stat().st_ino
    assert code.startswith(b"\x7fELF") and b"pagewell_ep_reduce" in code
    assert pagewell._core.ep.compile(toolchain, 8, 14336, False, 90) == size and hopper.stat().st_ino == inode
    hopper.write_bytes(code[:999])
    assert 999 < pagewell._core.ep.compile(toolchain, 8, 14336, False, 90) < hopper.stat().st_size
    with pytest.raises(RuntimeError, match=r"cannot compile .* for sm_1"):
        pagewell._core.ep.compile(toolchain, 8, 14336, False, 1)


def output_of(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_it_stands_in_for_deep_ep():
    program = (
        "import deep_ep, torch, pagewell.ep; from deep_ep.utils import EventHandle, EventOverlap;"
        "from deep_ep.buffers.legacy import Buffer; from deep_ep.buffers.elastic import ElasticBuffer, EPHandle;"
        "from deep_ep.utils import event; import deep_ep.buffer, deep_ep.utils.envs, deep_ep._C;"
        "assert Buffer is deep_ep.Buffer is deep_ep.buffer.Buffer and event.EventHandle is EventHandle;"
        "assert ElasticBuffer is deep_ep.ElasticBuffer and deep_ep._C.Config is deep_ep.Config;"
        "from deep_ep.buffers.ep import EPBuffer; assert EPBuffer is deep_ep.EPBuffer;"
        "deep_ep.check_nccl_so(); deep_ep.init_jit();"
        "print(deep_ep is pagewell.ep, EventOverlap is deep_ep.EventOverlap, deep_ep.__version__, deep_ep.topk_idx_t,"
        "torch.cuda.is_initialized())"
    )
    output = output_of("-m", "pagewell", "run", "--replace", "deep_ep", "--", sys.executable, "-c", program)
    assert output.split() == ["True", "True", "2.1.0", "torch.int64", "False"]


def test_the_example_matches_one_rank_and_learns():
    losses = [float(loss) for loss in re.findall(r"loss (\S+) on 2 ranks", output_of(ROOT / "examples/moe.py"))]
    assert len(losses) == 10 and losses == sorted(losses, reverse=True) and losses[-1] < losses[0] - 1


def test_the_command_checks_and_times():
    output = output_of("-m", "pagewell.ep", "--cpu", "--quick", "--tokens", "2")
    assert output.count("Exact in every mode") == 5 and "Right in every case" in output and output.count(" us") == 5
