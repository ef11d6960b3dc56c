"""Every case of `Buffer`'s low-latency mode."""

import itertools
from typing import Any

import torch

from pagewell import ep
from pagewell.ep._verify.compare import bits, equal, naming, same
from pagewell.ep._verify.problem import Problem, Size, problem_for
from pagewell.ep._verify.support import as_pair, join_event


def new_buffer(group: Any, device: torch.device, size: Size, **options: Any) -> ep.Buffer:
    ranks = group.size()
    room = ep.Buffer.get_low_latency_rdma_size_hint(size.most, size.hidden, ranks, size.local * ranks)
    return ep.Buffer(group, 0, room, low_latency_mode=True, **options, device=device)


def check(group: Any, device: torch.device, size: Size, every: int = 1, first: int = 0) -> None:
    problem = problem_for(group, device, size)
    buffer = new_buffer(group, device, size, explicitly_destroy=True)
    formats = "BF16", "FP8", "rounded", "UE8M0"
    for case in list(itertools.product(formats, ("plain", "hook", "async"), (False, True)))[first::every]:
        with naming(f"rank {group.rank()}", size, f"(format, return, zero copy) {case}"):
            check_case(buffer, problem, *case)
    buffer.destroy()


def check_case(buffer: ep.Buffer, problem: Problem, form: str, returns: str, zero_copy: bool) -> None:
    def join(event: ep.EventOverlap, hook: Any) -> None:
        join_event(event, returns == "async")
        equal("whether there is a hook", hook is not None, returns == "hook")
        if hook is not None:
            hook()

    size, arrivals = problem.size, problem.arrivals(1)
    rows = problem.ranks * size.most
    real = (torch.arange(rows) < torch.tensor(arrivals.counts)[:, None]).to(problem.device)
    rounded, packed = form in ("rounded", "UE8M0"), form == "UE8M0"
    how: dict[str, Any] = {"async_finish": returns == "async", "return_recv_hook": returns == "hook"}
    statistics = torch.ones(size.local, dtype=torch.int32, device=problem.device)
    got, counts, handle, event, hook = buffer.low_latency_dispatch(
        problem.x, problem.ids, size.most, problem.experts, statistics, None, form != "BF16", rounded, packed, **how
    )
    join(event, hook)
    equal("recv_count", counts.tolist(), arrivals.counts)
    same("the statistics", statistics, counts + 1)
    sent = (problem.all["x"], None) if form == "BF16" else problem.quantised(rounded, packed)
    for name, mine, theirs in zip(("recv_x", "the scales"), as_pair(got), sent, strict=True):
        wanted = None if theirs is None else problem.laid_out(theirs, True)
        same(name, None if mine is None else bits(mine)[real].view(mine.dtype), wanted)
    if (scales := as_pair(got)[1]) is not None:
        equal("whether the scales are transposed", scales.transpose(1, 2).is_contiguous(), True)
    same("src_info", handle[0][real], problem.laid_out(problem.indices.int(), True))
    chosen = arrivals.local_ids[:, :, None] == torch.arange(size.local)
    by_source = torch.zeros(problem.ranks, size.local, dtype=torch.int64)
    by_source = by_source.index_add(0, problem.source_ranks[arrivals.tokens], chosen.sum(1)).t()
    same("layout_range", handle[1].cpu(), (by_source.cumsum(1) - by_source) << 32 | by_source)
    equal("the rest of the handle", handle[2:], (size.most, size.hidden, problem.experts))

    answers = problem.x.new_empty(size.local, rows, size.hidden)
    target = buffer.get_next_low_latency_combine_buffer(handle) if zero_copy else answers
    target.fill_(torch.nan)[real] = problem.laid_out(problem.all["answers"], True, by_column=True)
    out = torch.empty_like(problem.x) if zero_copy else None
    total, event, hook = buffer.low_latency_combine(
        answers, problem.ids, problem.weights, handle, zero_copy=zero_copy, out=out, **how
    )
    join(event, hook)
    equal("whether the sum is in out", total is out, zero_copy)
    same("the sum", total, problem.weighted())
