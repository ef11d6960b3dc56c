"""What DeepEP 2's `ElasticBuffer` and `EPBuffer` share. They differ in their arguments, and in their other methods."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from pagewell._core.ep import Combine, Dispatch, Routing, Verb
from pagewell.ep import _checks, _environment, _transfer
from pagewell.ep._base import Base
from pagewell.ep._channel import Channel
from pagewell.ep._checks import require, up
from pagewell.ep._epilogue import Epilogue, Rest
from pagewell.ep._group import Members, device_for
from pagewell.ep._handle import EPHandle
from pagewell.ep._streams import Previous, Side, Work
from pagewell.ep._transfer import Rows
from pagewell.ep.utils.event import EventHandle, EventOverlap

PAGE = 2**21

_OVERLAPPING_SMS = 24
_CPU_SMS = 64  # Only reported.
_SYNCED, _UNSYNCED = Verb.synced_dispatch, Verb.dispatch


def get_num_allocation_alignment() -> int:
    """What a buffer's size must be a multiple of."""
    return PAGE


@functools.cache
def _shared_side(device: torch.device, local_rank: int) -> Side:
    return Side(device)


class Dispatcher(Base):
    """The first of its channels is for dispatch and combine."""

    _epilogue: Epilogue | None = None

    def _open(
        self,
        group: Any,
        num_bytes: int | None,
        num_cpu_bytes: int,
        *,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int,
        use_fp8_dispatch: bool,
        deterministic: bool,
        allow_hybrid_mode: bool,
        allow_multiple_reduction: bool,
        prefer_overlap_with_compute: bool,
        num_allocated_qps: int,
        timeouts: tuple[float, float],
        explicitly_destroy: bool,
        device: str | torch.device | None,
        num_direct_bytes: int | None,
    ) -> None:
        members = Members(group)
        if num_bytes is None:
            require(num_cpu_bytes == 0, "num_cpu_bytes is a part of num_bytes, so give both.")
            sizes = num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
            num_bytes = self.get_buffer_size_hint(group, *sizes, allow_hybrid_mode, allow_multiple_reduction)
        require(
            0 <= num_cpu_bytes < num_bytes and num_bytes % PAGE == num_cpu_bytes % PAGE == 0,
            f"num_bytes is {num_bytes} and num_cpu_bytes {num_cpu_bytes}. Use multiples of 2 MiB, the first larger.",
        )
        self.group = group
        self.rank_idx, self.num_ranks = members.rank, members.size
        self.num_bytes = num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.explicitly_destroy = explicitly_destroy
        self.num_allocated_qps = num_allocated_qps or (129 if allow_hybrid_mode else 17)
        self.num_rdma_ranks, self.num_nvlink_ranks = members.nodes, members.peers
        self.num_scaleup_ranks = members.peers if allow_hybrid_mode else members.size
        self.num_scaleout_ranks = members.size // self.num_scaleup_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(members.rank, self.num_scaleup_ranks)

        self._device = device_for(device)
        self._side = _shared_side(self._device, members.rank if members.in_process else 0)
        self._sms = _CPU_SMS
        if self._device.type == "cuda":
            self._sms = torch.cuda.get_device_properties(self._device).multi_processor_count // 2 * 2
        staging = num_bytes - num_cpu_bytes
        direct = _environment.direct_bytes(num_direct_bytes, staging)
        self._timeouts = _environment.timeout(timeouts[0]), _environment.timeout(timeouts[1])
        self._channels = (Channel(members, self._device, staging, direct, self._timeouts),)

    @staticmethod
    def get_buffer_size_hint(
        group: Any,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """Bytes for such calls to take one round each. A smaller buffer works too, in several."""
        require(
            num_max_tokens_per_rank > 0 and hidden > 0,
            "sizing a buffer takes num_max_tokens_per_rank and hidden. Give both, or give num_bytes.",
        )
        members = Members(group)
        topk = num_topk or 32
        data = up(hidden, 32) + up(4 * -(-hidden // 32), 32) if use_fp8_dispatch else up(2 * hidden, 32)
        dispatched = members.size * (data + up(12 * topk + 4, 32))
        terms = members.nodes * (min(members.peers, topk) if allow_multiple_reduction else topk)
        combined = terms * (up(2 * hidden, 32) + up(8 * topk, 32))
        return up(num_max_tokens_per_rank * max(dispatched, combined), PAGE)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self,
        num_experts: int,
        num_topk: int,
        num_scaleout_topk: int = 0,
        rdma_gbs: float = 0,
        nvlink_gbs: float = 0,
        sm_read_gbs: float = 200,
        sm_write_gbs: float = 50,
    ) -> int:
        """What `num_sms=0` means. It depends only on `prefer_overlap_with_compute` and the device."""
        return self._default_sms()

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Later work on the current stream waits until every rank's has got here."""
        channel = self._idle()
        self._synchronise(with_cpu_sync)
        channel.barrier(Work(self._side, 0).queue)
        self._synchronise(with_cpu_sync)

    def _dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None,
        topk_weights: Tensor | None,
        statistics: Tensor | None,
        sizes: tuple[int | None, int | None, int | None],
        handle: EPHandle | None,
        *,
        sms: int,
        qps: int,
        previous: Previous,
        before_epilogue: Previous,
        asynchronous: bool,
        on_comm_stream: bool,
        copies_ids: bool,
        synced: bool | None,
        expands: bool,
        zeroes_padding: bool,
        column_major: bool,
        defers: bool,
    ) -> Any:
        """`sizes` are the experts, the most tokens a rank and the alignment. With `defers` it gives only the event."""
        channel = self._idle()
        if handle is None:
            experts, max_tokens, alignment = sizes
            max_tokens = self.num_max_tokens_per_rank if max_tokens is None else max_tokens
            synced = synced is None or synced
            verb = _SYNCED if synced else _UNSYNCED
            call = Dispatch(channel.endpoint, verb, x, topk_idx, topk_weights, experts, max_tokens, alignment, expands)
            routing = call.routing
            sms = sms or self.get_theoretical_num_sms(routing.experts, routing.topk)
        else:
            routing = channel.endpoint.checked_routing(getattr(handle, "_routing", None))
            call = Dispatch(routing, x, topk_idx, topk_weights, expands)
            _check_cached(routing, *sizes, synced)
            sms = sms or handle.num_sms
        if zeroes_padding:
            require(expands, "only the expanded layout has padding to zero. Pass do_expand=True.")
            call.zero_padding = True
        if statistics is not None:
            _checks.statistics(statistics, self._device, routing.local_experts)

        with self._work(sms, qps, previous, before_epilogue, asynchronous, on_comm_stream, defers) as work:
            if handle is None:
                call.rank_groups = self.num_scaleup_ranks
                if statistics is not None:
                    call.statistics = statistics
                    work.tensors.append(statistics)
                if copies_ids and channel.rail is None:
                    call.keeps_ids, topk_idx = True, None
                elif copies_ids and topk_idx is not None:  # The kernels see only the ids that have crossed.
                    topk_idx = topk_idx.clone()
                    work.tensors.append(topk_idx)
                handle = EPHandle(routing, bool(expands), sms, topk_idx)
            _transfer.load(channel, call, work)
            got = None if defers and synced else _transfer.deliver(channel, call, work, not expands, column_major)
        if got is None:  # The rows need not wait for what the caller queues meanwhile.
            rest = functools.partial(_deliver_late, channel, call, handle, column_major)
            return self._defer(work, sms, work.event.event, rest)
        return _after_wait(work.event, *got, handle) if defers else (*got, handle, work.event)

    def _combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None,
        bias: object,
        *,
        sms: int,
        qps: int,
        previous: Previous,
        before_epilogue: Previous,
        asynchronous: bool,
        on_comm_stream: bool,
        defers: bool,
    ) -> Any:
        """With `defers` it returns only the event."""
        channel = self._idle()
        routing = channel.endpoint.checked_routing(getattr(handle, "_routing", None))
        per_choice = handle.do_expand and not self.allow_multiple_reduction
        if per_choice and topk_weights is not None:
            raise AssertionError("expanded topk_weights need allow_multiple_reduction=True.")
        separate = not (self.allow_hybrid_mode and self.allow_multiple_reduction)
        call = Combine(routing, x, topk_weights, bias, handle.do_expand, per_choice, separate)
        sms = sms or handle.num_sms
        with self._work(sms, qps, previous, before_epilogue, asynchronous, on_comm_stream, defers) as work:
            out, weights, finish = _transfer.combine(channel, call, work, defers and bias is not None)
        if finish is None:
            return _after_wait(work.event, out, weights) if defers else (out, weights, work.event)
        # What the caller queues meanwhile may write the biases.
        return self._defer(work, sms, None, functools.partial(_finish_late, finish, out, weights))

    def _defer(self, first: Work, sms: int, previous: Previous, rest: Rest) -> EventOverlap:
        side, tensors = self._side, first.tensors

        def new_work() -> Work:
            work = Work(side, sms, previous, asynchronous=True)
            work.tensors += tensors
            return work

        self._epilogue = Epilogue(new_work, rest)
        first.event.register_hook_after_wait(self._epilogue)
        return first.event

    def _complete(self) -> None:
        epilogue, self._epilogue = self._epilogue, None
        if epilogue is not None:
            epilogue.run()

    def _idle(self) -> Channel:
        """The channel of dispatch and combine, with no call half done."""
        channel = self._live()[0]
        if self._epilogue is not None:
            self._complete()
        return channel

    def _agree(self, subject: str, values: tuple[object, ...]) -> Members:
        """Waits until every rank's device is idle, and has the ranks compare their values."""
        self.barrier(with_cpu_sync=True)
        members = self._channels[0].members
        everyones = members.gather(values)
        for rank, theirs in enumerate(everyones):
            if theirs != everyones[0]:
                raise RuntimeError(
                    f"the ranks disagree on {subject}: rank {rank} has {theirs} and rank 0 has {everyones[0]}. "
                    "Give every rank the same."
                )
        return members

    def _remove(self, channel: Channel | None) -> None:
        if channel is not None:
            self._channels = tuple(kept for kept in self._channels if kept is not channel)
            channel.close()

    def _default_sms(self) -> int:
        return min(self._sms, _OVERLAPPING_SMS) if self.prefer_overlap_with_compute else self._sms

    def _check_qps(self, qps: int) -> None:
        if qps > self.num_allocated_qps:
            raise AssertionError(f"num_qps is {qps}, and {self.num_allocated_qps} are allocated.")

    def _work(
        self,
        sms: int,
        qps: int,
        previous: Previous,
        epilogue: Previous,
        asynchronous: bool,
        on_comm_stream: bool,
        defers: bool,
    ) -> Work:
        if qps:
            self._check_qps(qps)
        if previous is not None and not on_comm_stream:
            raise AssertionError("previous_event needs allocate_on_comm_stream=True.")
        if defers and not asynchronous:
            raise AssertionError("defer_epilogue needs async_with_compute_stream=True.")
        return Work(self._side, sms, previous, asynchronous, epilogue)

    def _synchronise(self, wanted: bool) -> None:
        if wanted and self._device.type == "cuda":
            torch.cuda.synchronize(self._device)
            self.check()


def _check_cached(
    routing: Routing, experts: int | None, max_tokens: int | None, alignment: int | None, synced: bool | None
) -> None:
    require(not synced, "a dispatch with a handle has no counts to wait for. Leave do_cpu_sync out.")
    for name, given, kept in (
        ("num_experts", experts, routing.experts),
        ("num_max_tokens_per_rank", max_tokens, routing.max_tokens),
        ("expert_alignment", alignment, routing.alignment),
    ):
        if given not in (None, kept):
            raise AssertionError(f"{name} is {given}, and the handle's is {kept}. Leave it out.")


def _deliver_late(
    channel: Channel, call: Dispatch, handle: EPHandle, column_major: bool, work: Work
) -> tuple[Any, ...]:
    return *_transfer.deliver(channel, call, work, not handle.do_expand, column_major), handle


def _finish_late(finish: Callable[[Work], None], out: Tensor, weights: Tensor | None, work: Work) -> tuple[Any, ...]:
    finish(work)
    return out, weights


def _after_wait(event: EventOverlap, *results: object) -> EventOverlap:
    event.register_hook_after_wait(lambda: results)
    return event
