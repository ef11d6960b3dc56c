"""Every mode of `ElasticBuffer`."""

import dataclasses
import functools
import itertools
from typing import Any

import torch
from torch import Tensor

from pagewell import ep
from pagewell.ep._checks import up
from pagewell.ep._verify.compare import bits, equal, naming, same
from pagewell.ep._verify.problem import Problem, Size, problem_for
from pagewell.ep._verify.support import as_pair, fill, inputs_of, join_event

# Whether the call is asynchronous, has a previous event, and allocates on the buffer's stream.
STREAM_MODES = [(a, p, c) for a in (False, True) for p, c in ((False, False), (False, True), (True, True))]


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
        arrivals, (x, scales) = problem.arrivals(alignment), inputs_of(problem, fp8)[1]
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
        problem, size, x = self.problem, self.problem.size, inputs_of(self.problem, fp8)[0]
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
            join_event(first[4], mode[0])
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
            join_event(again[4], mode[0])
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
        x, scales = as_pair(got[0])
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
        answers = fill(buffer.empty(*shape) if direct else problem.x.new_empty(shape), wanted.answers)
        multiple = buffer.allow_multiple_reduction
        weights = received if multiple or not handle.do_expand else None
        total, returned, event = buffer.combine(answers, handle, weights, problem.bias(biases), **self._streams(mode))
        join_event(event, mode[0])
        same("the sum", total, self.combined(handle.do_expand, multiple, multiple and buffer.allow_hybrid_mode, biases))
        same("the returned weights", returned, None if weights is None else problem.weights * (problem.ids >= 0))


def check(group: Any, device: torch.device, size: Size, every: int = 1, first: int = 0, **options: Any) -> None:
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
