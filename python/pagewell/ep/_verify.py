"""Every mode of every front end, against the reference. Each function is collective, and raises at a difference."""

import contextlib
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from pagewell import ep
from pagewell.ep._checks import up
from pagewell.ep._problem import Problem, Size, bits, equal, same

# The first runs the whole matrix, and the others a sample of it.
SIZES = {
    "usual": Size(most=20, hidden=264, topk=6, local=6),
    "wide": Size(most=24, hidden=7168, topk=8, local=8, fewer=3),
    "long": Size(most=300, hidden=264, topk=6, local=7, fewer=37),
    "narrow": Size(most=9, hidden=8, topk=32, local=33, fewer=9),
    "single": Size(most=5, hidden=8, topk=1, local=1, fewer=0),
}
# Whether the call is asynchronous, has a previous event, and allocates on the buffer's stream.
STREAM_MODES = [(a, p, c) for a in (False, True) for p, c in ((False, False), (False, True), (True, True))]


@contextlib.contextmanager
def naming(*parts: object) -> Iterator[None]:
    try:
        yield
    except AssertionError as error:
        raise AssertionError(f"{', '.join(map(str, parts))}: {error}") from error


def problem_for(group: Any, device: torch.device, size: Size) -> Problem:
    return Problem(size, group.rank(), *ep.get_physical_domain_size(group), device)


def _join(event: ep.EventOverlap, asynchronous: bool) -> None:
    equal("whether there is an event", event.event is not None, asynchronous)
    if asynchronous:
        event.current_stream_wait()


def _pair(rows: Any) -> tuple[Tensor, Tensor | None]:
    return rows if isinstance(rows, tuple) else (rows, None)


def _inputs(problem: Problem, fp8: bool) -> tuple[Any, tuple[Tensor, Tensor | None]]:
    """This rank's `x`, with strided scales, and all ranks' rows and scales."""
    if not fp8:
        return problem.x, (problem.all["x"], None)
    data, scales = problem.quantised(False, False)
    strided = scales[problem.own].t().contiguous().to(problem.device).t()
    return (data[problem.own].to(problem.device), strided), (data, scales)


def _fill(target: Tensor, rows: Tensor) -> Tensor:
    """What lies past the rows must not matter."""
    target.fill_(torch.nan)[: len(rows)] = rows
    return target


@dataclasses.dataclass
class _Layout:
    """What a dispatch must give. `real` lists the rows that are no padding."""

    x: Tensor
    scales: Tensor | None
    ids: Tensor | None
    weights: Tensor
    real: Tensor
    answers: Tensor
    tables: dict[str, Tensor]


class _Elastic:
    def __init__(self, buffer: ep.ElasticBuffer, problem: Problem) -> None:
        self.buffer, self.problem = buffer, problem
        self.layout = functools.cache(self._layout)
        self.combined = functools.cache(problem.combined)

    def _layout(self, fp8: bool, expanded: bool, alignment: int) -> _Layout:
        problem, size = self.problem, self.problem.size
        arrivals, (x, scales) = problem.arrivals(alignment), _inputs(problem, fp8)[1]
        lay = functools.partial(problem.laid_out, expanded=expanded, alignment=alignment)
        ranks, counts = problem.source_ranks[arrivals.tokens], torch.tensor(arrivals.counts)
        groups = self.buffer.num_scaleup_ranks
        sources = [ranks * size.most + problem.indices[arrivals.tokens], ranks * size.topk + arrivals.last_columns]
        rows = arrivals.expanded_rows if expanded else torch.full_like(arrivals.expanded_rows, -1)
        ends = (
            torch.tensor(arrivals.starts) + counts if expanded else torch.tensor([*arrivals.starts[1:], arrivals.size])
        )
        tables = {
            "num_unaligned_recv_tokens_per_expert": counts,
            "psum_num_recv_tokens_per_scaleup_rank": torch.bincount(ranks % groups, minlength=groups).cumsum(0),
            "psum_num_recv_tokens_per_expert": ends,
            "recv_src_metadata": torch.cat([torch.stack(sources, 1), rows], 1),
        }
        return _Layout(
            lay(x),
            None if scales is None else lay(scales),
            None if expanded else arrivals.local_ids.to(problem.device),
            lay(problem.all["weights"], by_column=expanded),
            lay(torch.ones(len(x), dtype=torch.uint8)).nonzero()[:, 0],
            lay(problem.all["answers"], by_column=True),
            {name: table.int().to(problem.device) for name, table in tables.items()},
        )

    def run(self, fp8: bool, alignment: int, biases: int, synced: bool, copied: bool, mode: tuple[bool, ...]) -> None:
        problem, size, x = self.problem, self.problem.size, _inputs(self.problem, fp8)[0]
        statistics = torch.ones(size.local, dtype=torch.int32, device=problem.device)
        for expanded in (False, True):
            wanted = self.layout(fp8, expanded, alignment)
            first = self.buffer.dispatch(
                x,
                problem.ids,
                problem.weights,
                statistics,
                problem.experts,
                size.most,
                alignment,
                do_handle_copy=copied,
                do_cpu_sync=synced,
                do_expand=expanded,
                use_tma_aligned_col_major_sf=copied,
                **self._streams(mode),
            )
            _join(first[4], mode[0])
            handle = first[3]
            again = self.buffer.dispatch(
                x,
                topk_weights=problem.weights if copied else None,
                cumulative_local_expert_recv_stats=statistics,
                handle=handle,
                do_expand=expanded,
                do_zero_padding=expanded,
                **self._streams(mode),
            )
            _join(again[4], mode[0])
            equal("the cached handle", again[3] is handle, True)
            equal("whether topk_idx is copied", handle.topk_idx is not problem.ids, copied)
            with naming("expanded" if expanded else "compact"):
                self._check_handle(handle, wanted, synced)
                self._check_rows(first, wanted, wanted.real, weighted=True, column_major=copied)
                with naming("cached"):
                    self._check_rows(again, wanted, slice(len(wanted.x)), weighted=copied, column_major=False)
                received = first[2]
                del first, again  # Makes room for the results.
                self._check_combine(handle, wanted, received, biases, direct=copied, mode=mode)
        same("the statistics", statistics, 1 + 2 * wanted.tables["num_unaligned_recv_tokens_per_expert"])

    def _streams(self, mode: tuple[bool, ...]) -> dict[str, Any]:
        asynchronous, previous, on_comm_stream = mode
        return {
            "async_with_compute_stream": asynchronous,
            "previous_event": self.buffer.capture() if previous else None,
            "previous_event_before_epilogue": self.buffer.capture() if previous else None,
            "allocate_on_comm_stream": on_comm_stream,
        }

    def _check_handle(self, handle: ep.EPHandle, wanted: _Layout, synced: bool) -> None:
        problem, size, alignment = self.problem, self.problem.size, handle.expert_alignment
        arrivals, most = problem.arrivals(alignment), problem.ranks * size.most
        worst = up(most * min(size.topk, size.local) + (alignment - 1) * size.local, alignment)
        sizes = (len(arrivals.tokens), arrivals.size) if synced else (most, worst)
        equal("the handle's rows", (handle.num_recv_tokens, handle.num_expanded_tokens), sizes)
        counts = [up(count, alignment) for count in arrivals.counts] if synced else []
        equal("the list of counts", handle.num_recv_tokens_per_expert_list, counts)
        same("topk_idx", handle.topk_idx, problem.ids)
        for name, table in wanted.tables.items():
            same(name, getattr(handle, name)[: len(table)], table)

    def _check_rows(self, got: Any, wanted: _Layout, real: Tensor | slice, weighted: bool, column_major: bool) -> None:
        x, scales = _pair(got[0])
        ids, weights, handle = got[1:4]
        rows = handle.num_expanded_tokens if handle.do_expand else handle.num_recv_tokens
        equal("recv_x", (len(x), x.dtype), (rows, wanted.x.dtype))
        same("recv_x", bits(x)[real], bits(wanted.x)[real])
        same("the weights", None if weights is None else weights[real], wanted.weights[real] if weighted else None)
        same(
            "the scales",
            scales if scales is None else scales[real],
            None if wanted.scales is None else wanted.scales[real],
        )
        if scales is not None:
            equal("the scales' strides", scales.stride(), (1, up(rows, 4)) if column_major else (scales.shape[1], 1))
        tail = (0, 0, 0, rows - len(wanted.x))
        same("recv_topk_idx", ids, None if wanted.ids is None else torch.nn.functional.pad(wanted.ids, tail, value=-1))

    def _check_combine(
        self, handle: ep.EPHandle, wanted: _Layout, received: Any, biases: int, direct: bool, mode: tuple[bool, ...]
    ) -> None:
        buffer, problem = self.buffer, self.problem
        shape = len(received), problem.size.hidden
        answers = _fill(buffer.empty(*shape) if direct else problem.x.new_empty(shape), wanted.answers)
        multiple = buffer.allow_multiple_reduction
        weights = received if multiple or not handle.do_expand else None
        total, returned, event = buffer.combine(answers, handle, weights, problem.bias(biases), **self._streams(mode))
        _join(event, mode[0])
        same("the sum", total, self.combined(handle.do_expand, multiple, multiple and buffer.allow_hybrid_mode, biases))
        same("the returned weights", returned, None if weights is None else problem.weights * (problem.ids >= 0))


def elastic(group: Any, device: torch.device, size: Size, every: int = 1, first: int = 0, **options: Any) -> None:
    """Takes one in `every` of the 288 cases. `options` go to the buffer."""
    sizes: dict[str, Any] = {"num_max_tokens_per_rank": size.most, "hidden": size.hidden, "num_topk": size.topk}
    buffer = ep.ElasticBuffer(group, **sizes, **options, explicitly_destroy=True, device=device)
    checker = _Elastic(buffer, problem_for(group, device, size))
    switch = False, True
    for case in list(itertools.product(switch, (1, 128), range(3), switch, switch, STREAM_MODES))[first::every]:
        with naming(f"rank {group.rank()}", size, options, f"(FP8, alignment, biases, sync, copy, streams) {case}"):
            checker.run(*case)
    buffer.barrier(with_cpu_sync=True)
    buffer.destroy()


def normal(
    group: Any, device: torch.device, size: Size, every: int = 1, first: int = 0, rows: int = 0, **options: Any
) -> None:
    """With `rows`, the buffer has room for only about that many of each rank's."""
    problem = problem_for(group, device, size)
    room = up((rows or size.most) * problem.ranks * (2 * size.hidden + 16 * size.topk + size.hidden // 16), 128)
    buffer = ep.Buffer(group, room, **options, explicitly_destroy=True, device=device)
    switch = False, True
    for case in list(itertools.product(switch, ("top-k", "plain", "worst"), range(3), switch, switch))[first::every]:
        with naming(f"rank {group.rank()}", size, f"(FP8, kind, biases, async, previous) {case}"):
            _check_normal(buffer, problem, *case)
    buffer.destroy()


def _check_normal(
    buffer: ep.Buffer, problem: Problem, fp8: bool, kind: str, biases: int, asynchronous: bool, previous: bool
) -> None:
    def streams() -> dict[str, Any]:
        event = buffer.capture() if previous else None
        return {
            "previous_event": event,
            "async_finish": asynchronous,
            "allocate_on_comm_stream": previous and asynchronous,
        }

    size, arrivals = problem.size, problem.arrivals(1)
    per_rank, per_node, per_expert, in_rank, event = buffer.get_dispatch_layout(
        problem.ids, problem.experts, **streams()
    )
    _join(event, asynchronous)
    goes = (problem.all["ids"][:, :, None] // size.local == torch.arange(problem.ranks)).any(1)
    own = goes[problem.own].to(problem.device)
    same("is_token_in_rank", in_rank, own)
    same("num_tokens_per_rank", per_rank, own.sum(0).int())
    by_node = torch.unflatten(own, 1, (problem.nodes, -1)).any(2).sum(0).int()
    same("num_tokens_per_rdma_rank", per_node, by_node if problem.nodes > 1 else None)
    choices = problem.all["ids"][problem.own].flatten() + 1
    same("num_tokens_per_expert", per_expert.cpu(), torch.bincount(choices, minlength=problem.experts + 1)[1:].int())

    mine, everyone = _inputs(problem, fp8)
    topk = (None, None) if kind == "plain" else (problem.ids, problem.weights)
    worst = problem.ranks * size.most if kind == "worst" else 0
    first, ids, weights, counts, handle, event = buffer.dispatch(
        mine, None, per_rank, per_node, in_rank, per_expert, topk[0], topk[1], 4, worst, **streams()
    )
    _join(event, asynchronous)
    again, *rest, event = buffer.dispatch(mine, handle, **streams())
    _join(event, asynchronous)
    equal("the rest of a cached dispatch", rest, [None] * 4)
    count = len(arrivals.tokens)
    for got, sent in zip(_pair(first) + _pair(again), everyone * 2, strict=True):
        same("recv_x", None if got is None else got[:count], None if sent is None else problem.laid_out(sent, False))
    equal("the rows", len(_pair(first)[0]), worst or count)
    equal("the list of counts", counts, [] if worst else [up(count, 4) for count in arrivals.counts])
    assert handle is not None
    if problem.nodes == 1:
        prefix = [goes[problem.source_ranks <= rank].sum(0) for rank in range(problem.ranks)]
        same("the handle's prefix sums", handle[0].cpu(), torch.stack(prefix).int())
    local_ids = torch.nn.functional.pad(arrivals.local_ids, (0, 0, 0, (worst or count) - count), value=-1)
    same("recv_topk_idx", ids, None if kind == "plain" else local_ids.to(problem.device))
    zeroed = (problem.all["weights"][arrivals.tokens] * (arrivals.local_ids >= 0)).to(problem.device)
    same("the weights", None if weights is None else weights[:count], None if kind == "plain" else zeroed)

    shape = worst or count, size.hidden
    del first, again
    answers = buffer.empty(*shape) if previous else problem.x.new_empty(shape)
    _fill(answers, problem.laid_out(problem.all["answers"], False, by_column=True))
    sent = None if weights is None else torch.full_like(weights, problem.rank + 1)
    total, returned, event = buffer.combine(answers, handle, sent, problem.bias(biases), **streams())
    _join(event, asynchronous)
    same("the sum", total, problem.combined(False, True, True, biases, legacy=True))
    added = (own * torch.arange(1, problem.ranks + 1, device=problem.device)).sum(1, keepdim=True).float()
    same("the added weights", returned, None if weights is None else added.expand_as(problem.weights))


def low_latency_buffer(group: Any, device: torch.device, size: Size, **options: Any) -> ep.Buffer:
    ranks = group.size()
    room = ep.Buffer.get_low_latency_rdma_size_hint(size.most, size.hidden, ranks, size.local * ranks)
    return ep.Buffer(group, 0, room, low_latency_mode=True, **options, device=device)


def low_latency(group: Any, device: torch.device, size: Size, every: int = 1, first: int = 0) -> None:
    problem = problem_for(group, device, size)
    buffer = low_latency_buffer(group, device, size, explicitly_destroy=True)
    formats = "BF16", "FP8", "rounded", "UE8M0"
    for case in list(itertools.product(formats, ("plain", "hook", "async"), (False, True)))[first::every]:
        with naming(f"rank {group.rank()}", size, f"(format, return, zero copy) {case}"):
            _check_low_latency(buffer, problem, *case)
    buffer.destroy()


def _check_low_latency(buffer: ep.Buffer, problem: Problem, form: str, returns: str, zero_copy: bool) -> None:
    def join(event: ep.EventOverlap, hook: Any) -> None:
        _join(event, returns == "async")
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
    for name, mine, theirs in zip(("recv_x", "the scales"), _pair(got), sent, strict=True):
        wanted = None if theirs is None else problem.laid_out(theirs, True)
        same(name, None if mine is None else bits(mine)[real].view(mine.dtype), wanted)
    if (scales := _pair(got)[1]) is not None:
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


def one_size(group: Any, device: torch.device, name: str, every: int = 1) -> None:
    """`every` thins the cases out. It must share no factor with 6."""
    size = SIZES[name]
    sample = every * (1 if name == "usual" else 23)
    elastic(group, device, size, sample)
    elastic(group, device, size, max(sample, 11), num_direct_bytes=0, allow_multiple_reduction=False)
    elastic(group, device, size, max(sample, 11), num_bytes=2**21, allow_hybrid_mode=False)
    elastic(group, device, size, max(sample, 29), allow_multiple_reduction=False, prefer_overlap_with_compute=False)
    elastic(group, device, size, max(sample, 29), num_bytes=2**21, num_direct_bytes=0)
    sample = every * (1 if name == "usual" else 7)
    normal(group, device, size, sample)
    normal(group, device, size, max(sample, 7), rows=size.most // 3 + 1, num_direct_bytes=0)
    normal(group, device, size, max(sample, 11), rows=size.most // 2 + 1, num_direct_bytes=2**22)
    low_latency(group, device, size, every * (1 if name == "usual" else 5))
