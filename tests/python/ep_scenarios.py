"""What the expert-parallel tests do on every device. Each scenario is collective, and takes a group and a device."""

import dataclasses
import multiprocessing
import os
import tempfile
import traceback
from multiprocessing.connection import wait
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from watching import eventually

import pagewell
from pagewell import _core, ep
from pagewell.ep import _verify
from pagewell.ep._verify import reference
from pagewell.ep._verify.compare import same
from pagewell.ep._verify.problem import problem_for

SIZE = _verify.SIZES["usual"]


def in_processes(ranks, body, nodes=1, backend="gloo", prepare=None, timeout=280):
    """Forks a process for each rank, which calls `body(group)`. The first failure ends them all."""
    context = multiprocessing.get_context("fork")
    all_done, busy = os.pipe()

    def live(rank, folder):
        try:
            torch.set_num_threads(1)
            os.environ.update(PAGEWELL_EP_NODE=str(rank * nodes // ranks), GLOO_SOCKET_IFNAME="lo")
            if prepare:
                prepare(rank)
            dist.init_process_group(backend, Path(folder, "store").as_uri(), rank=rank, world_size=ranks)
            body(dist.group.WORLD)
            os.close(busy)
            os.read(all_done, 1)  # Gloo takes a rank that leaves before the others for a failure.
        except BaseException:
            Path(folder, f"{rank}.failure").write_text(f"rank {rank}: {traceback.format_exc()[-3500:]}")
            os._exit(1)
        os._exit(0)

    with tempfile.TemporaryDirectory() as folder:
        processes = [context.Process(target=live, args=(rank, folder)) for rank in range(ranks)]
        for process in processes:
            process.start()
        os.close(busy)
        os.close(all_done)
        try:
            running = {process.sentinel: process for process in processes}
            while running:
                ended = wait(running, timeout)
                assert ended, "timed out"
                for process in map(running.pop, ended):
                    process.join()
                    failures = sorted(Path(folder).glob("*.failure"), key=lambda path: path.stat().st_mtime_ns)
                    assert process.exitcode == 0, failures[0].read_text() if failures else f"status {process.exitcode}"
        finally:
            for process in processes:
                process.kill()


def meet(group):
    """On the host, and with no part of the buffer."""
    if isinstance(group, dist.ProcessGroup):
        dist.all_gather_object([None] * group.size(), None, group)
    else:
        group._gather(None)


def finish(device):
    if device.type == "cuda":
        torch.cuda.current_stream().synchronize()


def elastic(group, device, **options):
    sizes = {"num_max_tokens_per_rank": SIZE.most, "hidden": SIZE.hidden, "num_topk": SIZE.topk}
    return ep.ElasticBuffer(group, **sizes, **options, device=device), problem_for(group, device, SIZE)


def round_trip(buffer, problem):
    rows, _, _, handle, _ = buffer.dispatch(problem.x, problem.ids, num_experts=problem.experts)
    same("recv_x", rows, problem.laid_out(problem.all["x"], False))
    answers = problem.laid_out(problem.all["answers"], False, by_column=True)
    same("the sum", buffer.combine(answers, handle)[0], problem.combined(False, True, True, 0))
    return rows, handle


def region_of(tensor):
    region = _core.region.region_at(tensor.data_ptr())
    return region and region.tag


def held_bytes(device):
    return pagewell.stats(device).held_bytes


def shrinks_to(size, device):
    """A buffer waits only briefly for its peers to unmap it."""

    def small_enough():
        pagewell.trim()
        return held_bytes(device) <= size

    eventually(small_enough)


def bad_input_is_named_on_every_rank_and_loses_nothing(group, device):
    buffer, problem = elastic(group, device)
    last = group.size() - 1
    guilty = group.rank() == last
    for row, message in (
        ([problem.experts], f"selects expert {problem.experts}. Use 0 to {problem.experts - 1}"),
        ([-2], "selects expert -2"),
        ([2**32 + 1], "selects expert 4294967297"),
        ([3, 1, 3], "selects expert 3 twice"),
    ):
        ids = problem.ids.clone()
        if guilty:
            ids[5] = torch.tensor(row + [-1] * (SIZE.topk - len(row)))
        with pytest.raises(RuntimeError, match=f"token 5 of rank {last} {message}"):
            buffer.dispatch(problem.x, ids, num_experts=problem.experts)
    usual = {"x": problem.x, "topk_idx": problem.ids, "num_experts": problem.experts}
    for change, subject in (
        ({"x": problem.x.view(torch.uint8)[:, : SIZE.hidden].contiguous()}, "the bytes in a row"),
        ({"num_experts": 2 * problem.experts}, "num_experts"),
        ({"num_max_tokens_per_rank": 99}, "num_max_tokens_per_rank"),
        ({"expert_alignment": 8}, "expert_alignment"),
        ({"topk_weights": problem.weights}, "whether there are topk_weights"),
    ):
        with pytest.raises(RuntimeError, match=f"the ranks disagree on {subject}: .*rank {last} has"):
            buffer.dispatch(**(usual | change if guilty else usual))
    with pytest.raises(AssertionError, match=rf"rank {group.rank()} has \d+ tokens, and the most tokens a rank is 3"):
        buffer.dispatch(**usual, num_max_tokens_per_rank=3)
    round_trip(buffer, problem)


def faults_in_calls_that_do_not_wait_are_reported(group, device):
    """The CPU raises at once. A GPU marks the results, and raises from then on."""
    buffer, problem = elastic(group, device)
    (rows, first), (_, second) = round_trip(buffer, problem), round_trip(buffer, problem)
    with pytest.raises(RuntimeError, match="disagree on the dispatch that made the handle"):  # noqa: PT012
        total = buffer.combine(rows, second if group.rank() else first)[0]
        assert total.isnan().all()
        buffer.check()
    buffer.pause()
    buffer.resume()
    round_trip(buffer, problem)

    legacy = ep.Buffer(group, 2**20, device=device)
    ids = torch.where(torch.arange(SIZE.topk, device=device) == 0, 0, -1).expand_as(problem.ids).contiguous()
    per_expert = legacy.get_dispatch_layout(ids, problem.experts)[2]
    arguments = {"topk_idx": ids, "topk_weights": problem.weights, "num_worst_tokens": SIZE.most}
    with pytest.raises(RuntimeError, match=r"rank 0 would receive \d+ tokens, and num_worst_tokens is 20"):  # noqa: PT012
        assert (legacy.dispatch(problem.x, num_tokens_per_expert=per_expert, **arguments)[1] == -1).all()
        legacy.check()


def nobody_sends_anything(group, device):
    nothing = dataclasses.replace(SIZE, most=1, fewer=1)
    buffer, problem = elastic(group, device)
    for x, ids in ((problem.x[:0], problem.ids[:0]), (problem.x, torch.full_like(problem.ids, -1))):
        for expanded in (False, True):
            rows, _, _, handle, _ = buffer.dispatch(x, ids, num_experts=problem.experts, do_expand=expanded)
            assert rows.shape == (0, SIZE.hidden) and handle.num_recv_tokens_per_expert_list == [0] * SIZE.local
            same("the sum", buffer.combine(rows, handle, bias=x)[0], x + 0)
    legacy = ep.Buffer(group, 2**20, device=device)
    layout = legacy.get_dispatch_layout(problem.ids[:0], problem.experts)
    rows, _, _, counts, handle, _ = legacy.dispatch(problem.x[:0], None, layout[0], layout[1], layout[3], layout[2])
    assert counts == [0] * SIZE.local and legacy.combine(rows, handle)[0].shape == (0, SIZE.hidden)
    _verify.low_latency.check(group, device, nothing, every=11)


def odd_tensors_are_taken(group, device):
    """Narrow ids, and rows that start off a 16-byte boundary."""

    def shifted(tensor):
        return torch.cat([tensor.new_zeros(1), tensor.flatten()])[1:].view(tensor.shape)

    buffer, problem = elastic(group, device)
    rows, ids, _, handle, _ = buffer.dispatch(shifted(problem.x), problem.ids.int(), num_experts=problem.experts)
    same("recv_x", rows, problem.laid_out(problem.all["x"], False))
    same("recv_topk_idx", ids.cpu(), problem.arrivals(1).local_ids.int())
    expanded = buffer.dispatch(problem.x, handle=handle, do_expand=True)[0]
    same("the other layout", expanded, problem.laid_out(problem.all["x"], True))
    answers = shifted(problem.laid_out(problem.all["answers"], False, by_column=True))
    total = buffer.combine(answers, handle, bias=shifted(problem.biases[0]))[0]
    same("the sum", total, problem.combined(False, True, True, 1))


def outputs_are_lent_and_never_overwritten(group, device):
    """For ranks in several processes."""
    buffer, problem = elastic(group, device, num_direct_bytes=40_000, explicitly_destroy=True)
    before = held_bytes(device)
    arguments = {"topk_idx": problem.ids, "num_experts": problem.experts}
    kept = [buffer.dispatch(problem.x * 2**power, **arguments)[0] for power in range(6)]
    assert region_of(kept[0]).startswith("pagewell.ep.") and region_of(kept[-1]) is None

    address, view = kept[0].data_ptr(), kept.pop(0)[1:]
    assert buffer.dispatch(problem.x, **arguments)[0].data_ptr() != address
    del view
    for _ in range(2):  # The first may come before the device has shown that the memory is free.
        kept[:0] = [None]
        kept[0] = buffer.dispatch(problem.x, **arguments)[0]
        finish(device)
    del kept[0 if kept[1].data_ptr() == address else 1]
    assert kept[0].data_ptr() == address

    buffer.pause()
    buffer.resume()
    buffer.destroy()
    for power, rows in enumerate(kept):
        same("an old output", rows, problem.laid_out(problem.all["x"] * 2**power, False))
    meet(group)
    del kept, rows
    shrinks_to(before - buffer.num_bytes, device)


def fp8_rounds_every_bf16_value_as_pytorch_does(device):
    values = torch.arange(2**16).to(torch.int16).view(torch.bfloat16)
    values = torch.nn.functional.pad(values[values.abs() <= 448], (0, 127))
    x = torch.nn.functional.pad(values[: len(values) // 127 * 127].view(-1, 127), (0, 1), value=448)
    buffer = ep.Buffer(ep.local_groups(1)[0], 0, 2**20, low_latency_mode=True, device=device)
    ids = torch.zeros(len(x), 1, dtype=torch.int64, device=device)
    data, _ = buffer.low_latency_dispatch(x.to(device), ids, len(x), 1)[0]
    same("the data", data[0].cpu(), x.to(torch.float8_e4m3fn))


def is_direct(tensor):
    return (region_of(tensor) or "").startswith("pagewell.ep.")


def with_room_for_one(group, device):
    """Its direct bytes hold one `recv_x` of the worst case."""
    return elastic(group, device, num_direct_bytes=group.size() * SIZE.most * SIZE.hidden * 2 + 511)


def a_direct_output_can_be_resized(group, device):
    """For ranks in several processes."""
    buffer, problem = with_room_for_one(group, device)
    wanted = problem.laid_out(problem.all["x"], False)

    def dispatch():
        finish(device)
        buffer.empty(0, 8)  # It notices what has come back.
        finish(device)
        rows, _, _, _, event = buffer.dispatch(
            problem.x,
            problem.ids,
            num_experts=problem.experts,
            previous_event=buffer.capture(),
            async_with_compute_stream=True,
            allocate_on_comm_stream=True,
        )
        event.current_stream_wait()
        assert is_direct(rows)
        same("recv_x", rows, wanted)
        return rows

    freed = dispatch()
    freed.untyped_storage().resize_(0)  # As Megatron-Core does.
    grown = dispatch()
    grown.untyped_storage().resize_(2 * grown.nbytes)
    assert not is_direct(grown)
    dispatch().zero_()
    same("the moved rows", grown, wanted)
    freed.untyped_storage().resize_(freed.nbytes)
    assert not is_direct(freed.zero_())


def a_failed_buffer_lends_nothing(group, device):
    """For ranks in several processes. One that was given up may yet write to where an output was."""
    buffer, problem = elastic(group, device, num_gpu_timeout_secs=0.1)
    assert region_of(buffer.empty(1, 8))
    if group.rank() == 0:
        with pytest.raises(RuntimeError, match="gave up waiting"):
            round_trip(buffer, problem)
        assert region_of(buffer.empty(1, 8)) is None
    meet(group)


def pausing_frees_the_memory_and_keeps_the_handles(group, device):
    buffer, problem = elastic(group, device, num_bytes=2**26)
    _, handle = round_trip(buffer, problem)
    tag = buffer._channels[0].exchange.tag
    held = lambda: _core.region.stats(device.type, device.index or 0)[tag][2]  # noqa: E731
    assert held() >= 2**26
    with pytest.raises(RuntimeError, match="expert-parallel buffer"):
        pagewell.pause(tag)
    pagewell.pause()
    assert held() >= 2**26
    pagewell.resume()
    for _ in range(2):
        buffer.pause()
        assert held() == 0
    with pytest.raises(RuntimeError, match="paused"):
        buffer.dispatch(problem.x, handle=handle)
    buffer.resume()
    assert held() >= 2**26
    same("recv_x", buffer.dispatch(problem.x, handle=handle)[0], problem.laid_out(problem.all["x"], False))
    round_trip(buffer, problem)


def hooks_may_be_late_or_forgotten(group, device):
    problem = problem_for(group, device, SIZE)
    buffer = _verify.low_latency.new_buffer(group, device, SIZE)
    arguments = problem.ids, SIZE.most, problem.experts
    options = {"use_fp8": False, "return_recv_hook": True}
    calls = [buffer.low_latency_dispatch(problem.x * 2**power, *arguments, **options) for power in range(4)]
    for power, (rows, counts, _, _, hook) in reversed(list(enumerate(calls))):
        hook()
        real = torch.arange(rows.shape[1], device=device) < counts[:, None]
        same("recv_x", rows[real], problem.laid_out(problem.all["x"] * 2**power, True))

    # The combine's columns need not be the dispatch's.
    rows[real] = problem.laid_out(problem.all["answers"], True, by_column=True)
    ids, weights = problem.ids.flip(1), problem.weights.flip(1)
    ids[:, 0] = -1
    terms = problem.all["answers"][problem.own].flip(1).to(device)
    wanted = reference.weighted_sum(terms, ids >= 0, weights)
    same("the sum", buffer.low_latency_combine(rows, ids, weights, calls[0][2])[0], wanted)


def a_low_latency_combine_leaves_its_input_free(group, device):
    """The sums may overwrite it, and so may the caller before a hook."""
    problem, buffer = problem_for(group, device, SIZE), _verify.low_latency.new_buffer(group, device, SIZE)
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        problem.x, problem.ids, SIZE.most, problem.experts, use_fp8=False
    )
    terms = problem.x[:, None].expand(-1, SIZE.topk, -1)
    wanted = reference.weighted_sum(terms, problem.ids >= 0, problem.weights)
    for expert in range(SIZE.local):
        answers = rows.clone()
        out = answers[expert, group.rank() :][: len(wanted)]
        buffer.low_latency_combine(answers, problem.ids, problem.weights, handle, out=out)
        same("the sum inside the input", out, wanted)
    total, _, hook = buffer.low_latency_combine(rows, problem.ids, problem.weights, handle, return_recv_hook=True)
    rows.fill_(torch.nan)
    hook()
    same("the sum after a hook", total, wanted)


def a_late_rank_is_named(group, device):
    buffer, problem = elastic(group, device, num_gpu_timeout_secs=0.3)
    last = group.size() - 1
    if group.rank() != last:
        for _ in range(2):
            with pytest.raises(RuntimeError, match=f"gave up waiting for (rank ., )*rank {last}, which may be dead"):
                round_trip(buffer, problem)
    meet(group)
    if group.rank() == last:
        with pytest.raises(RuntimeError, match=f"rank {last} came after rank 0 had stopped waiting"):
            round_trip(buffer, problem)
    assert problem.x.float().sum().isfinite()  # The device still works.
    meet(group)


ANYWHERE = (
    bad_input_is_named_on_every_rank_and_loses_nothing,
    nobody_sends_anything,
    odd_tensors_are_taken,
    pausing_frees_the_memory_and_keeps_the_handles,
    hooks_may_be_late_or_forgotten,
    a_low_latency_combine_leaves_its_input_free,
)
IN_ONE_NODE = (faults_in_calls_that_do_not_wait_are_reported, a_late_rank_is_named)
