"""Expert parallelism on one GPU: eight ranks as threads, and two as processes. The bodies are the CPU tests' own."""

import dataclasses
import os
from functools import partial

import allocators
import ep_masks as masks
import ep_methods as methods
import ep_scenarios as scenarios
import pytest
import torch
from ep_threads import Ranks
from gpu_support import occupy
from watching import eventually

from pagewell import ep
from pagewell.ep import _verify
from pagewell.ep._verify import reference
from pagewell.ep._verify.compare import same
from pagewell.ep._verify.problem import problem_for

GPU = torch.device("cuda", 0)


def in_threads(body, ranks=8):
    os.environ["PAGEWELL_EP_TIMEOUT"] = "30"
    team = Ranks(ranks, GPU)
    team.each(lambda group: body(group, GPU), team.groups)
    torch.cuda.synchronize()


def in_processes(body, allocator, nodes):
    def prepare(rank):
        # NCCL refuses two ranks on one GPU unless they seem to be on two hosts. They talk over loopback only.
        os.environ.update(NCCL_HOSTID=f"ep-{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_DEBUG="WARN")
        os.environ.update(NCCL_IB_DISABLE="1", NCCL_NET_PLUGIN="none", NCCL_RAS_ENABLE="0")
        allocators.use(allocator)
        torch.cuda.set_device(GPU)

    def run(group):
        body(group, GPU)
        torch.cuda.synchronize()

    scenarios.in_processes(2, run, nodes, prepare=prepare, timeout=100)


@pytest.mark.bare
@pytest.mark.lengthy
@pytest.mark.parametrize("first", range(5))
def test_a_fifth_of_every_mode_with_eight_ranks(first):
    def body(group, device):
        for front_end in _verify.FRONT_ENDS:
            front_end(group, device, scenarios.SIZE, every=5, first=first)

    allocators.use("pagewell" if first % 2 else "native")
    in_threads(body)


@pytest.mark.bare
@pytest.mark.lengthy
@pytest.mark.parametrize("name", list(_verify.SIZES))
def test_other_sizes_and_buffers_with_eight_ranks(name):
    allocators.use("pagewell" if name in ("wide", "narrow") else "native")
    in_threads(partial(_verify.one_size, name=name, every=23 if name == "usual" else 5))


@pytest.mark.lengthy
def test_scenarios_with_three_ranks():
    def body(group, device):
        for scenario in scenarios.ANYWHERE:
            scenario(group, device)
        scenarios.faults_in_calls_that_do_not_wait_are_reported(group, device)

    in_threads(body, 3)


@pytest.mark.bare
@pytest.mark.lengthy
def test_late_ranks_leave_the_context_alive():
    team = Ranks(3, GPU)
    team.each(lambda group: scenarios.round_trip(*scenarios.elastic(group, GPU)), team.groups)
    team.each(lambda group: scenarios.a_late_rank_is_named(group, GPU), team.groups)


@pytest.mark.bare
@pytest.mark.lengthy
def test_a_late_stream_writes_into_no_new_tensor():
    """Rank 0 gives up on rank 2. Rank 1 began to wait later, so it sees rank 2 come, and sends to rank 0."""

    def body(group):
        buffer, problem = scenarios.elastic(group, GPU, num_gpu_timeout_secs=1)
        handle = scenarios.round_trip(buffer, problem)[1]
        occupy((0, 0.7, 1.35)[group.rank()])
        shape = buffer.dispatch(problem.x, handle=handle)[0].shape
        return buffer, [torch.full(shape, 7, dtype=torch.bfloat16, device=GPU) for _ in range(20)]

    team = Ranks(3, GPU)
    team.each(lambda group: scenarios.round_trip(*scenarios.elastic(group, GPU)), team.groups)
    buffers, newer = zip(*team.each(body, team.groups), strict=True)
    assert all(tensor.eq(7).all() for own in newer for tensor in own)
    with pytest.raises(RuntimeError, match=r"rank 0 gave up waiting for .*rank 2"):
        buffers[0].check()


@pytest.mark.lengthy
@pytest.mark.parametrize("scenario", masks.SCENARIOS)
def test_masked_ranks_spoil_nothing(scenario):
    in_threads(scenario, 3)


@pytest.mark.parametrize("previous", [False, True])
def test_a_graph_reuses_the_outputs_of_asynchronous_calls_only_if_asked(previous):
    buffer, problem = scenarios.elastic(ep.local_groups(1)[0], GPU)
    wanted = problem.laid_out(problem.all["x"], False)
    inputs = [problem.x * 2**power for power in range(4)]
    scenarios.round_trip(buffer, problem)
    for avoids in (False, True):
        os.environ["EP_AVOID_RECORD_STREAM"] = str(int(avoids))
        graph, addresses, copies = torch.cuda.CUDAGraph(), set(), []
        with torch.cuda.graph(graph):
            early = buffer.capture() if previous else None
            for x in inputs:
                rows, *rest, event = buffer.dispatch(
                    x,
                    problem.ids,
                    num_experts=problem.experts,
                    do_cpu_sync=False,
                    previous_event=early,
                    async_with_compute_stream=True,
                    allocate_on_comm_stream=True,
                )
                event.current_stream_wait()
                torch.cuda._sleep(10**7)  # The next call must not overtake the copy.
                copies.append(rows.clone())
                addresses.add(rows.data_ptr())
                del rows, rest, event
        assert (len(addresses) < len(inputs)) == avoids
        graph.replay()
        for power, copy in enumerate(copies):
            same("recv_x", copy[: len(wanted)], wanted * 2**power)
    del os.environ["EP_AVOID_RECORD_STREAM"]


class Replayed:
    """One rank's calls of one size, on tensors that can be filled again."""

    def __init__(self, group, buffers, size):
        self.group, self.size = group, size
        self.elastic, self.low_latency = buffers
        self.problem = problem = problem_for(group, GPU, size)
        self.x, self.ids, self.weights = problem.x.clone(), problem.ids.clone(), problem.weights.clone()

    def refill(self, seed):
        self.problem = problem = problem_for(self.group, GPU, dataclasses.replace(self.size, seed=seed))
        torch._foreach_copy_([self.x, self.ids, self.weights], [problem.x, problem.ids, problem.weights])

    def run(self):
        sizes = self.size.most, self.problem.experts
        self.rows, _, _, handle, event = self.elastic.dispatch(
            self.x, self.ids, None, None, *sizes[::-1], do_cpu_sync=False, async_with_compute_stream=True
        )
        event.current_stream_wait()
        self.total = self.elastic.combine(self.rows, handle)[0]
        # An odd number of calls, so that replays alternate between the halves of the staging.
        for _ in range(2):
            rows, _, handle, _, _ = self.low_latency.low_latency_dispatch(self.x, self.ids, *sizes, use_fp8=False)
        apart = isinstance(self.group, torch.distributed.ProcessGroup)
        self.weighted, event, _ = self.low_latency.low_latency_combine(
            rows, self.ids, self.weights, handle, async_finish=apart
        )
        with event:
            assert bool(event.extra_tensors) == (apart and torch.cuda.is_current_stream_capturing())

    def check(self):
        problem = self.problem
        wanted = problem.laid_out(problem.all["x"], False)
        same("recv_x", self.rows[: len(wanted)], wanted)
        terms = problem.x[:, None].expand(-1, self.size.topk, -1)
        holders = reference.last_of_each(problem.ids // self.size.local)
        same("the sum", self.total, reference.final_sum(terms, holders, []))
        same("the weighted sum", self.weighted, reference.weighted_sum(terms, problem.ids >= 0, problem.weights))


def buffers_for(group):
    return scenarios.elastic(group, GPU)[0], _verify.low_latency.new_buffer(group, GPU, scenarios.SIZE)


def pause_and_resume(buffers):
    for buffer in buffers:
        buffer.pause()
    for buffer in reversed(buffers):
        buffer.resume()


SIZES = scenarios.SIZE, dataclasses.replace(scenarios.SIZE, most=7)


@pytest.mark.lengthy
def test_graphs_of_different_sizes_share_a_buffer_and_survive_a_pause():
    os.environ["PAGEWELL_EP_TIMEOUT"] = "30"
    team = Ranks(8, GPU)
    buffers = team.each(buffers_for, team.groups)
    calls = [team.each(partial(Replayed, size=size), team.groups, buffers) for size in SIZES]
    team.each(Replayed.run, calls[0])
    graphs = [team.capture(Replayed.run, own)[0] for own in calls]
    for seed, which in enumerate((0, 1, 1, 0, 1)):
        if seed == 3:
            team.each(pause_and_resume, buffers)
        team.each(partial(Replayed.refill, seed=seed), calls[which])
        graphs[which].replay()
        team.each(Replayed.check, calls[which])


def graphs_replay(group, device):
    buffers = buffers_for(group)
    calls, graphs = [Replayed(group, buffers, size) for size in SIZES], [torch.cuda.CUDAGraph() for _ in SIZES]
    for own, graph in zip(calls, graphs, strict=True):
        own.run()
        with torch.cuda.graph(graph, capture_error_mode="thread_local"):
            own.run()
    for seed, which in enumerate((0, 1, 1, 0)):
        if seed == 2:
            pause_and_resume(buffers)
        calls[which].refill(seed)
        graphs[which].replay()
        calls[which].check()


def another_stream_may_still_read_a_dropped_output(group, device):
    buffer, problem = scenarios.elastic(group, device)
    rows, handle = scenarios.round_trip(buffer, problem)
    assert scenarios.region_of(rows)
    zeroes, side = torch.zeros_like(problem.x), torch.cuda.Stream()
    occupy(0)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        copy = rows.clone()
        occupy(0.5)
        copy.copy_(rows)
    rows.record_stream(side)
    del rows
    buffer.dispatch(zeroes, handle=handle)
    side.synchronize()
    same("the copy", copy, problem.laid_out(problem.all["x"], False))


class Layers:
    """Round trips that drop each `recv_x`, through a buffer with room for one."""

    def __init__(self, group, device):
        self.buffer, self.problem = scenarios.with_room_for_one(group, device)
        self.wanted = self.problem.laid_out(self.problem.all["x"], False)
        self.direct = []

    def dispatch(self, factor):
        problem = self.problem
        rows, _, _, self.handle, event = self.buffer.dispatch(
            problem.x * factor,
            problem.ids,
            num_experts=problem.experts,
            do_cpu_sync=False,
            previous_event=self.buffer.capture(),
            async_with_compute_stream=True,
            allocate_on_comm_stream=True,
        )
        event.current_stream_wait()
        self.direct.append(scenarios.is_direct(rows))
        return rows

    def layer(self, factor):
        rows = self.dispatch(factor)
        return factor, rows.clone(), self.buffer.combine(rows, self.handle)[0]

    def capture(self, step, pool=None):
        self.direct, graph = [], torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, pool, capture_error_mode="thread_local"):
            results = step()
        return graph, results

    def check(self, factor, copy, total=None):
        same("recv_x", copy[: len(self.wanted)], self.wanted * factor)
        if total is not None:
            terms = (self.problem.x * factor)[:, None].expand(-1, scenarios.SIZE.topk, -1)
            holders = reference.last_of_each(self.problem.ids // scenarios.SIZE.local)
            same("the sum", total, reference.final_sum(terms, holders, []))


def graphs_get_direct_rows_and_share_them_only_within_a_pool(group, device):
    layers = Layers(group, device)
    layers.check(*layers.layer(1))
    first, results = layers.capture(lambda: [layers.layer(factor) for factor in (1, 2, 4)])
    assert layers.direct == [True] * 3
    apart, staged = layers.capture(lambda: layers.dispatch(8))
    assert layers.direct == [False]
    eager = scenarios.round_trip(layers.buffer, layers.problem)[0]
    assert not scenarios.is_direct(eager)
    related, kept = layers.capture(lambda: layers.dispatch(16), first.pool())
    assert layers.direct == [True]

    for graph in (apart, first, related):
        graph.replay()
    pause_and_resume([layers.buffer])
    for result in (*results, (8, staged), (16, kept), (1, eager)):
        layers.check(*result)
    first.replay()
    layers.check(*results[1])

    del first, related, graph, kept
    eventually(lambda: scenarios.is_direct(layers.buffer.empty(1, 8)))


def a_graph_reuses_no_rows_that_another_stream_may_still_read(group, device):
    layers, side = Layers(group, device), torch.cuda.Stream()
    layers.layer(1)

    def step():
        rows = layers.dispatch(1)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            torch.cuda._sleep(10**8)
            copy = rows.clone()
        del rows
        beside = layers.layer(2)
        torch.cuda.current_stream().wait_stream(side)
        return (1, copy), beside, layers.layer(4)

    graph, results = layers.capture(step)
    assert layers.direct == [True, False, True]
    graph.replay()
    for result in results:
        layers.check(*result)


@pytest.mark.bare
@pytest.mark.lengthy
@pytest.mark.parametrize("backend", ["native", "expandable", "pagewell"])
def test_rows_between_processes_are_direct(backend):
    def body(group, device):
        scenarios.a_direct_output_can_be_resized(group, device)
        graphs_get_direct_rows_and_share_them_only_within_a_pool(group, device)
        a_graph_reuses_no_rows_that_another_stream_may_still_read(group, device)

    in_processes(body, backend, 1)


@pytest.mark.bare
def test_fp8_rounds_every_bf16_value_as_pytorch_does():
    scenarios.fp8_rounds_every_bf16_value_as_pytorch_does(GPU)


@pytest.mark.bare
@pytest.mark.lengthy
@pytest.mark.parametrize("direct", [None, 0], ids=["direct", "staged"])
def test_more_rows_than_warps(direct):
    size = dataclasses.replace(_verify.SIZES["wide"], most=300)

    def body(group, device):
        problem = problem_for(group, device, size)
        buffer = ep.ElasticBuffer(group, 2**25, 0, size.most, device=device, num_direct_bytes=direct)
        for sms in (1, 3, 1000):
            rows, _, _, handle, _ = buffer.dispatch(problem.x, problem.ids, num_experts=problem.experts, num_sms=sms)
            same("recv_x", rows, problem.laid_out(problem.all["x"], False))
            answers = problem.laid_out(problem.all["answers"], False, by_column=True)
            same("the sum", buffer.combine(answers, handle)[0], problem.combined(False, True, True, 0))

    in_threads(body, 2)


@pytest.mark.lengthy
def test_the_next_results_may_be_written_while_a_zero_copy_combine_waits():
    def body(group, device):
        size, buffer = scenarios.SIZE, _verify.low_latency.new_buffer(group, device, scenarios.SIZE)
        problem = problem_for(group, device, size)
        rows, _, handle, _, _ = buffer.low_latency_dispatch(
            problem.x, problem.ids, size.most, problem.experts, use_fp8=False
        )
        for _ in range(2):  # Loading a kernel may wait for the device.
            results = buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
            occupy(0.2 * group.rank())
            total, event, _ = buffer.low_latency_combine(
                results, problem.ids, problem.weights, handle, zero_copy=True, async_finish=True
            )
            buffer.get_next_low_latency_combine_buffer(handle).fill_(torch.nan)
            event.current_stream_wait()
        terms = problem.x[:, None].expand(-1, size.topk, -1)
        same("the sum", total, reference.weighted_sum(terms, problem.ids >= 0, problem.weights))

    in_threads(body, 2)


def filled_new_tensors_do_not_race(group, device):
    torch.use_deterministic_algorithms(True, warn_only=True)
    _verify.elastic.check(group, device, scenarios.SIZE, every=47)
    torch.use_deterministic_algorithms(False)


@pytest.mark.bare
@pytest.mark.lengthy
@pytest.mark.parametrize("allocator", ["native", "pagewell"])
@pytest.mark.parametrize("nodes", [1, 2], ids=["shared_pages", "nccl"])
def test_two_processes(allocator, nodes):
    """They take turns on the GPU, so every meeting costs a time slice."""

    def body(group, device):
        if allocator == "native":
            _verify.one_size(group, device, "usual", every=37)
        else:
            for scenario in (*scenarios.ANYWHERE, filled_new_tensors_do_not_race):
                scenario(group, device)
        if nodes == 1 and allocator == "native":
            scenarios.outputs_are_lent_and_never_overwritten(group, device)
            another_stream_may_still_read_a_dropped_output(group, device)
            scenarios.a_failed_buffer_lends_nothing(group, device)
        graphs_replay(group, device)

    in_processes(body, allocator, nodes)


@pytest.mark.bare
@pytest.mark.lengthy
@pytest.mark.parametrize("ranks", ["threads", "shared_pages", "nccl"])
def test_pipeline_all_gather_engram_logfmt_and_epilogues(ranks):
    def body(group, device):
        _verify.other_methods(group, device, every=7)
        for scenario in methods.ANYWHERE:
            scenario(group, device)

    if ranks == "threads":
        in_threads(body, 4)
    else:
        in_processes(body, "pagewell", 1 if ranks == "shared_pages" else 2)


@pytest.mark.bare
@pytest.mark.lengthy
def test_check_names_a_late_rank_on_another_node():
    def body(group, device):
        warm, problem = scenarios.elastic(group, device)
        buffer = scenarios.elastic(group, device, num_gpu_timeout_secs=0.5)[0]
        arguments = {"topk_idx": problem.ids, "num_experts": problem.experts, "do_cpu_sync": False}
        warm.dispatch(problem.x, **arguments)  # Loading a kernel may wait for the device, and NCCL connects.
        warm.dispatch(problem.x, **arguments)
        torch.cuda.synchronize()
        if group.rank() == 0:
            rows = buffer.dispatch(problem.x, **arguments)[0]
            with pytest.raises(RuntimeError, match="rank 0 gave up waiting for rank 1, on another node"):
                eventually(buffer.check)
        scenarios.meet(group)
        if group.rank() == 1:
            rows = buffer.dispatch(problem.x, **arguments)[0]
        wanted = problem.laid_out(problem.all["x"], False)
        same("recv_x", rows[: len(wanted)], wanted)

    in_processes(body, "native", 2)
