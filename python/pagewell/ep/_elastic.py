"""DeepEP 2's buffer."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import torch
from torch import Tensor

from pagewell.ep import _checks, _environment
from pagewell.ep._base import Base
from pagewell.ep._channel import Cargo, Channel, Routing, Rows, Verb
from pagewell.ep._checks import require, up
from pagewell.ep._group import Members, device_for
from pagewell.ep._streams import Previous, Work, new_stream
from pagewell.ep.utils import EventHandle, EventOverlap

_PAGE = 2**21
_OVERLAPPING_SMS = 24
_CPU_SMS = 64  # Only reported.


@dataclasses.dataclass(eq=False, repr=False)
class EPHandle:
    """Describes one dispatch. It stays valid across other calls."""

    do_expand: bool
    num_experts: int
    expert_alignment: int
    num_max_tokens_per_rank: int
    num_sms: int
    topk_idx: Tensor
    num_recv_tokens: int
    num_expanded_tokens: int
    num_recv_tokens_per_expert_list: list[int]
    num_unaligned_recv_tokens_per_expert: Tensor
    psum_num_recv_tokens_per_scaleup_rank: Tensor
    psum_num_recv_tokens_per_expert: Tensor
    recv_src_metadata: Tensor
    dst_buffer_slot_idx: Tensor
    _routing: Routing
    token_metadata_at_forward: None = None
    channel_linked_list: None = None


@functools.cache
def _shared_stream(device: torch.device, local_rank: int) -> torch.cuda.Stream | None:
    return new_stream(device)


class ElasticBuffer(Base):
    """Sends tokens to their experts' ranks and sums the results back. docs/expert-parallel.md has the layouts."""

    def __init__(
        self,
        group: Any,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: float = 300,
        num_gpu_timeout_secs: float = 100,
        explicitly_destroy: bool = False,
        *,
        device: str | torch.device | None = None,
        num_direct_bytes: int | None = None,
    ) -> None:
        members = Members(group)
        if num_bytes is None:
            require(num_cpu_bytes == 0, "num_cpu_bytes is a part of num_bytes, so give both.")
            sizes = num_max_tokens_per_rank, hidden, num_topk, use_fp8_dispatch
            num_bytes = self.get_buffer_size_hint(group, *sizes, allow_hybrid_mode, allow_multiple_reduction)
        require(
            0 <= num_cpu_bytes < num_bytes and num_bytes % _PAGE == num_cpu_bytes % _PAGE == 0,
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
        self._stream = _shared_stream(self._device, members.rank if members.in_process else 0)
        self._sms = _CPU_SMS
        if self._device.type == "cuda":
            self._sms = torch.cuda.get_device_properties(self._device).multi_processor_count // 2 * 2
        staging = num_bytes - num_cpu_bytes
        direct = _environment.direct_bytes(num_direct_bytes, staging)
        timeouts = _environment.timeout(num_gpu_timeout_secs), _environment.timeout(num_cpu_timeout_secs)
        self._channels = (Channel(members, self._device, staging, direct, timeouts),)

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
        return up(num_max_tokens_per_rank * max(dispatched, combined), _PAGE)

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
        return min(self._sms, _OVERLAPPING_SMS) if self.prefer_overlap_with_compute else self._sms

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        return min(16 * num_sms + 1 if self.allow_hybrid_mode else min(num_sms, 9), self.num_allocated_qps)

    def barrier(self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True) -> None:
        """Later work on the current stream waits until every rank's has got here."""
        (channel,) = self._live()
        self._synchronise(with_cpu_sync)
        channel.barrier(Work(self._stream, 0))
        self._synchronise(with_cpu_sync)

    def dispatch(
        self,
        x: Rows,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        """Returns `recv_x`, `recv_topk_idx`, `recv_topk_weights`, the handle and the event."""
        (channel,) = self._live()
        require(do_expand or not do_zero_padding, "only the expanded layout has padding to zero. Pass do_expand=True.")
        routing = None if handle is None else channel.own(getattr(handle, "_routing", None))
        cargo = Cargo.checked(self._device, x, topk_idx, topk_weights, routing)
        if routing is None:
            synced = do_cpu_sync is None or do_cpu_sync
            routing = self._new_routing(cargo, num_experts, num_max_tokens_per_rank, expert_alignment, synced)
            verb = Verb.synced_dispatch if synced else Verb.dispatch
        else:
            _check_cached(routing, num_experts, num_max_tokens_per_rank, expert_alignment, do_cpu_sync)
            verb = Verb.cached_dispatch
        local = routing.experts // self.num_ranks
        statistics = _checks.optional(
            "cumulative_local_expert_recv_stats",
            cumulative_local_expert_recv_stats,
            self._device,
            (torch.int32,),
            (local,),
        )
        sms = num_sms or (handle.num_sms if handle else self.get_theoretical_num_sms(routing.experts, routing.topk))
        call = routing.call(verb, do_expand)
        call.zero_padding = int(do_zero_padding)

        events = previous_event, previous_event_before_epilogue
        with self._work(sms, num_qps, *events, async_with_compute_stream, allocate_on_comm_stream) as work:
            if cargo.ids is None:
                channel.load(call, work, routing, cargo)
            else:
                call.statistics, call.rank_groups = statistics, self.num_scaleup_ranks
                call.expert_counts = counts = channel.ints(local)
                call.rank_sums = rank_sums = channel.ints(self.num_scaleup_ranks)
                call.expert_sums = expert_sums = channel.ints(local)
                ids = cargo.ids.clone() if do_handle_copy else cargo.ids
                channel.load(call, work, routing, cargo)
                call.metadata = metadata = channel.ints(routing.rows, routing.topk + 2)
                work.tensors += [statistics, counts, rank_sums, expert_sums, ids, metadata]
                handle = EPHandle(
                    bool(do_expand),
                    routing.experts,
                    routing.alignment,
                    routing.max_tokens,
                    sms,
                    ids,
                    routing.rows,
                    routing.expanded_rows,
                    routing.counts,
                    counts,
                    rank_sums,
                    expert_sums,
                    metadata,
                    routing.choices,
                    routing,
                )
            got = channel.dispatch(
                call,
                work,
                routing,
                cargo,
                direct=not allocate_on_comm_stream,
                with_ids=not do_expand,
                column_major=use_tma_aligned_col_major_sf,
            )
        assert handle is not None
        return got.rows(), got.ids, got.weights, handle, work.event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: Previous = None,
        previous_event_before_epilogue: Previous = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's sum, its weights, and the event. The weights multiply nothing."""
        (channel,) = self._live()
        routing = channel.own(getattr(handle, "_routing", None))
        per_choice = handle.do_expand and not self.allow_multiple_reduction
        require(not per_choice or topk_weights is None, "expanded topk_weights need allow_multiple_reduction=True.")
        call = routing.call(Verb.combine, handle.do_expand)
        call.shape.per_choice = int(per_choice)
        call.shape.separate = int(not (self.allow_hybrid_mode and self.allow_multiple_reduction))
        events = previous_event, previous_event_before_epilogue
        sms = num_sms or handle.num_sms
        with self._work(sms, num_qps, *events, async_with_compute_stream, allocate_on_comm_stream) as work:
            out, weights = channel.combine(call, work, routing, x, topk_weights, bias)
        return out, weights, work.event

    def _new_routing(
        self, cargo: Cargo, experts: int | None, max_tokens: int | None, alignment: int | None, synced: bool
    ) -> Routing:
        max_tokens = self.num_max_tokens_per_rank if max_tokens is None else max_tokens
        if experts is None or cargo.ids is None:
            raise AssertionError("a dispatch needs num_experts, or a handle.")
        require(max_tokens > 0, "num_max_tokens_per_rank must be positive. Give it to the buffer or to the call.")
        max_rows = 0 if synced else self.num_ranks * max_tokens
        return Routing(
            self._channels[0], cargo.ids, experts, max_tokens, 1 if alignment is None else alignment, max_rows
        )

    def _work(
        self, sms: int, qps: int, previous: Previous, epilogue: Previous, asynchronous: bool, on_comm_stream: bool
    ) -> Work:
        require(qps <= self.num_allocated_qps, f"num_qps is {qps}, and {self.num_allocated_qps} are allocated.")
        require(previous is None or on_comm_stream, "previous_event needs allocate_on_comm_stream=True.")
        return Work(self._stream, sms, previous, asynchronous, epilogue)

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
