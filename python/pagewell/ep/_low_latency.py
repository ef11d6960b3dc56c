"""`Buffer`'s low-latency mode: calls that send without asking, and never wait on the host."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell._core.ep import Combine, Dispatch, Routing, Verb
from pagewell.ep import _checks, _transfer
from pagewell.ep._base import Base
from pagewell.ep._channel import Channel
from pagewell.ep._checks import require, up
from pagewell.ep._missing import FORKED_COMBINE, FORKED_DISPATCH, Missing, refuse_forked
from pagewell.ep._streams import Work
from pagewell.ep._transfer import Homeward, Rows
from pagewell.ep.utils.event import EventOverlap

Hook = Callable[[], None]

_LONGEST_RECORD = 4 * (2 + 3 * native.MOST_TOPK)  # Bytes beside a BF16 row. See src/ep/steps/layout.h.


class Handle(tuple[Tensor, Tensor, int, int, int]):
    """Each row's token, each source's `start << 32 | count`, the most tokens a rank, hidden, and experts."""

    routing: Routing


class _Receive:
    """The second half of a call with a hook. It runs once, on the stream of the first."""

    def __init__(self, channel: Channel, call: native.Call, work: Work, homeward: Homeward | None) -> None:
        self._pending: tuple[Channel, native.Call, Work, Homeward | None] | None = channel, call, work, homeward
        self._stream = torch.cuda.current_stream(channel.device.index) if channel.device.type == "cuda" else None

    def run(self) -> None:
        pending, self._pending = self._pending, None
        if pending is None:
            return
        channel, call, work, homeward = pending
        channel.ready().finish(call, work.queue)
        if homeward is not None:
            with torch.cuda.stream(self._stream):
                homeward.conclude(work)

    def __call__(self) -> None:
        self.run()
        stream = self._stream
        if stream is not None and (current := torch.cuda.current_stream(stream.device_index)) != stream:
            current.wait_stream(stream)


class LowLatency(Base):
    low_latency_mode: bool
    enable_shrink: bool
    group_size: int
    _device: torch.device
    _receive: _Receive | None = None

    low_latency_dispatch_fp4 = Missing("FP4 dispatch")
    low_latency_combine_low_precision = Missing("a combine in FP8 or FP4")

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        rows = 4 * num_experts * num_max_dispatch_tokens_per_rank
        usual = rows * (2 * hidden + hidden // 32) + 2 * up(4 * num_experts, 128)
        # Ids and weights outweigh narrow rows, and each rank's share is rounded down.
        least = num_ranks * (3 * num_max_dispatch_tokens_per_rank * (2 * hidden + _LONGEST_RECORD) + 512) + 512
        return max(usual, least) // 128 * 128 + 128

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        **forked: object,
    ) -> tuple[Rows, Tensor, Handle, EventOverlap, Hook | None]:
        """Returns `recv_x` as [local experts, ranks * most tokens, hidden], the counts, handle, event and hook."""
        refuse_forked("low_latency_dispatch", forked, FORKED_DISPATCH)
        channel, most = self._low_latency(), num_max_dispatch_tokens_per_rank
        require(not (use_fp8 and use_ue8m0) or round_scale, "use_ue8m0 needs round_scale=True.")
        require(0 < most * num_experts <= 2**30, "the most tokens a rank, times num_experts, must be from 1 to 2^30.")
        call = Dispatch(channel.endpoint, Verb.low_latency_dispatch, x, topk_idx, None, num_experts, most, 1, True)
        routing, statistics = call.routing, cumulative_local_expert_recv_stats
        if statistics is not None:
            call.statistics = _checks.statistics(statistics, self._device, routing.local_experts)

        with self._work(call, dispatch_wait_recv_cost_stats, async_finish, return_recv_hook) as work:
            work.tensors.append(statistics)
            if use_fp8:
                call.quantise(channel.exchange, work, bool(round_scale), bool(use_ue8m0))
            _transfer.load(channel, call, work)
            rows, counts, sources, ranges = call.make_low_latency_outputs(work)
            hook = self._send(call, work, return_recv_hook)
        handle = Handle((sources, ranges, most, x.shape[1], num_experts))
        handle.routing = routing
        return rows, counts, handle, work.event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: Any,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        **forked: object,
    ) -> tuple[Tensor, EventOverlap, Hook | None]:
        """Returns each token's weighted sum, the event and the hook."""
        refuse_forked("low_latency_combine", forked, FORKED_COMBINE)
        channel = self._low_latency()
        routing = channel.endpoint.checked_routing(getattr(handle, "routing", None))
        if zero_copy:
            x = self._spare_rows(handle)
        verb = Verb.logfmt_combine if use_logfmt else Verb.low_latency_combine
        call = Combine(routing, verb, x, topk_idx, topk_weights, out)

        with self._work(call, combine_wait_recv_cost_stats, async_finish, return_recv_hook) as work:
            channel.ready()
            out, rail = call.load(work)[0], channel.rail
            homeward = None if rail is None else Homeward(channel, rail, call, work, out, None, topk_idx)
            hook = self._send(call, work, return_recv_hook, homeward)
        return out, work.event, hook

    def get_next_low_latency_combine_buffer(self, handle: Any) -> Tensor:
        """The tensor that `zero_copy=True` combines. It is the buffer's own memory, the same for every call.

        DeepEP alternates between two, so its callers write the next while the last is being read. Here the current
        stream waits for the calls so far.
        """
        self._low_latency().ready().follow(self._side.current())
        return self._spare_rows(handle)

    def _spare_rows(self, handle: Any) -> Tensor:
        _, _, most, hidden, experts = handle
        spare = self._low_latency().spare(2 * experts * most * hidden)
        return spare.view(torch.bfloat16).view(experts // self.group_size, self.group_size * most, hidden)

    def clean_low_latency_buffer(self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int) -> None:
        """Nothing needs cleaning: the two modes share no memory, and no call relies on zeroes."""
        self._low_latency()

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        require(0 <= rank_to_mask < self.group_size, f"there is no rank {rank_to_mask} among {self.group_size}.")
        require(self.enable_shrink or not mask, "masking a rank needs a buffer made with enable_shrink=True.")
        self._masks()[rank_to_mask].fill_(int(mask))

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        _checks.tensor("mask_status", mask_status, self._device, (torch.int32,), (self.group_size,)).copy_(
            self._masks()
        )

    def low_latency_clean_mask_buffer(self) -> None:
        self._masks().zero_()

    def _low_latency(self) -> Channel:
        require(self.low_latency_mode, "this call needs a buffer made with low_latency_mode=True.")
        return self._live()[-1]

    def _masks(self) -> Tensor:
        channel = self._low_latency()
        require(channel.members.nodes == 1, "ranks can be masked only if all are on one node.")
        exchange = channel.ready()
        exchange.follow(self._side.current())  # All of a call's steps must see the same masks.
        return exchange.masks()[0].view(torch.int32)

    def _complete(self) -> None:
        """Runs a hook that is still due. Peers may reuse a half of the staging once this rank has sent again."""
        receive, self._receive = self._receive, None
        if receive is not None:
            receive.run()

    def _work(self, call: native.Call, waited: Tensor | None, asynchronous: bool, hooked: bool) -> Work:
        require(not (asynchronous and hooked), "return_recv_hook and async_finish exclude each other.")
        if waited is not None:
            call.waited = _checks.tensor(
                "the wait statistics", waited, self._device, (torch.int64,), (self.group_size,)
            )
        self._complete()
        work = Work(self._side, 0, asynchronous=asynchronous, lean=True)
        work.tensors.append(waited)
        return work

    def _send(self, call: native.Call, work: Work, hooked: bool, homeward: Homeward | None = None) -> Hook | None:
        channel = self._channels[-1]
        if hooked:
            channel.exchange.start(call, work.queue)
            self._receive = _Receive(channel, call, work, homeward)
            return self._receive
        channel.exchange.low_latency(call, work.queue)
        if homeward is not None:
            homeward.conclude(work)
        return None
