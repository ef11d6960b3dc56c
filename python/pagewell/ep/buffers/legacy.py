"""DeepEP's first buffer, and its normal mode."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell._core.ep import Combine, Dispatch, Verb
from pagewell.ep import _checks, _environment, _legacy_handle, _transfer
from pagewell.ep._channel import Channel
from pagewell.ep._checks import require, up
from pagewell.ep._config import Config
from pagewell.ep._group import Members, device_for
from pagewell.ep._legacy_handle import Handle, chooses, grouped
from pagewell.ep._low_latency import LowLatency
from pagewell.ep._streams import Previous, Side, Work, handle_of
from pagewell.ep._transfer import Rows
from pagewell.ep.utils.event import EventHandle, EventOverlap

_TIMEOUTS = 100, 300  # Seconds, for a peer and for the device.


class Buffer(LowLatency):
    """Sends tokens to their experts' ranks and sums the results back. docs/expert-parallel.md has the layouts."""

    num_sms = 20

    def __init__(
        self,
        group: Any,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        *,
        use_fabric: bool = False,
        device: str | torch.device | None = None,
        num_direct_bytes: int | None = None,
    ) -> None:
        require(
            min(num_nvl_bytes, num_rdma_bytes) >= 0 and num_nvl_bytes % 128 == num_rdma_bytes % 128 == 0,
            f"num_nvl_bytes is {num_nvl_bytes} and num_rdma_bytes {num_rdma_bytes}. Use multiples of 128.",
        )
        members = self._members = Members(group, comm)
        self.group = comm if group is None else group
        self.rank, self.group_size = members.rank, members.size
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode = low_latency_mode
        self.explicitly_destroy = explicitly_destroy
        self.enable_shrink = enable_shrink

        self._device = device_for(device)
        self._side = Side(self._device)
        timeouts = _environment.timeout(_TIMEOUTS[0]), _environment.timeout(_TIMEOUTS[1])
        channels = []
        if num_nvl_bytes or not low_latency_mode:
            direct = _environment.direct_bytes(num_direct_bytes, num_nvl_bytes)
            channels.append(Channel(members, self._device, num_nvl_bytes, direct, timeouts, legacy=True))
        if low_latency_mode:
            spare = up(num_rdma_bytes // 4, 128)  # For zero copy.
            shrinks = enable_shrink and members.nodes == 1
            channels.append(
                Channel(members, self._device, num_rdma_bytes - spare, 0, timeouts, masks_late=shrinks, spare=spare)
            )
        self._channels = tuple(channels)

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        require(new_num_sms > 0 and new_num_sms % 2 == 0, f"new_num_sms is {new_num_sms}. Use a positive even number.")
        Buffer.num_sms = new_num_sms

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Every feature is there, on any GPU: kernels are compiled for the one at hand."""
        return True

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_local_buffer_tensor(
        self, dtype: torch.dtype, size: torch.Size | None = None, offset: int = 0, use_rdma_buffer: bool = False
    ) -> Tensor:
        """A view of this rank's buffer. `offset` counts elements."""
        channel = self._low_latency() if use_rdma_buffer else self._normal()
        self._complete()  # The caller may wipe what a hook has yet to read.
        length = self.num_rdma_bytes if use_rdma_buffer else self.num_nvl_bytes
        whole = channel.ready().memory()[0, :length].view(dtype)[offset:]
        if size is None:
            return whole
        count = torch.Size(size).numel()
        require(count <= len(whole), f"the buffer has {len(whole)} elements from that offset, not {count}.")
        return whole[:count].view(size)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        """Returns this rank's tokens for each rank, node and expert, whether each goes to each rank, and the event."""
        ranks, nodes = self.group_size, self._members.nodes
        ids = _checks.tensor("topk_idx", topk_idx, self._device, _checks.ID_DTYPES, (None, None))
        require(num_experts > 0 and num_experts % ranks == 0, f"{ranks} ranks cannot share {num_experts} experts.")
        with self._normal_work(None, previous_event, async_finish, allocate_on_comm_stream) as work:
            chosen = chooses(ids, num_experts)
            in_rank = grouped(chosen, ranks)
            per_rank, per_expert = in_rank.sum(0, dtype=torch.int32), chosen.sum(0, dtype=torch.int32)
            per_node = grouped(in_rank, nodes).sum(0, dtype=torch.int32) if nodes > 1 else None
            work.tensors += [ids, per_rank, per_node, per_expert, in_rank]
        return per_rank, per_node, per_expert, in_rank, work.event

    def dispatch(
        self,
        x: Rows,
        handle: Handle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Rows, Tensor | None, Tensor | None, list[int] | None, Handle | None, EventOverlap]:
        """Returns `recv_x`, `recv_topk_idx`, `recv_topk_weights`, each local expert's count, handle and event."""
        channel = self._normal()
        require((topk_idx is None) == (topk_weights is None), "topk_idx and topk_weights come together, or not at all.")
        require(num_worst_tokens >= 0 and expert_alignment > 0, "num_worst_tokens or expert_alignment is too small.")
        with self._normal_work(config, previous_event, async_finish, allocate_on_comm_stream) as work:
            if handle is not None:
                call = Dispatch(_legacy_handle.routing_of(channel, handle), x, topk_idx, None, False)
                _transfer.load(channel, call, work)
                return _transfer.deliver(channel, call, work, with_ids=False)[0], None, None, None, None, work.event

            per_expert = _checks.tensor("num_tokens_per_expert", num_tokens_per_expert, self._device, (), (None,))
            require(topk_idx is not None or not num_worst_tokens, "num_worst_tokens needs topk_idx and topk_weights.")
            work.tensors += [per_expert, is_token_in_rank]
            ids = self._ranks_as_ids(is_token_in_rank) if topk_idx is None else topk_idx
            experts = self.group_size if topk_idx is None else per_expert.shape[0]
            verb = Verb.dispatch if num_worst_tokens else Verb.synced_dispatch
            call = Dispatch(channel.endpoint, verb, x, ids, topk_weights, experts, num_worst_tokens, 1, False)
            routing, with_ids = call.routing, topk_idx is not None
            shape = routing.tokens, self.group_size
            in_rank = _checks.optional("is_token_in_rank", is_token_in_rank, self._device, (torch.bool,), shape)
            call.rank_groups = self.group_size  # Asks for the tables that describe the rows' sources.
            _transfer.load(channel, call, work)
            got = _transfer.deliver(channel, call, work, with_ids)
            in_rank = grouped(chooses(ids, experts), self.group_size) if in_rank is None else in_rank
            handle = _legacy_handle.make(self._members, routing, in_rank)
            work.tensors += handle
            counts = routing.counts if with_ids else self._expert_counts(per_expert)
        counts = counts if expert_alignment == 1 else [up(count, expert_alignment) for count in counts]
        return *got, counts, handle, work.event

    def combine(
        self,
        x: Tensor,
        handle: Handle,
        topk_weights: Tensor | None = None,
        bias: Tensor | tuple[Tensor | None, Tensor | None] | None = None,
        config: Config | None = None,
        previous_event: Previous = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        """Returns each token's sum, the sum of its weights, and the event. The weights multiply nothing."""
        channel = self._normal()
        call = Combine(_legacy_handle.routing_of(channel, handle), x, topk_weights, bias, False, False, False)
        with self._normal_work(config, previous_event, async_finish, allocate_on_comm_stream) as work:
            out, weights, _ = _transfer.combine(channel, call, work)
        return out, weights, work.event

    def _normal(self) -> Channel:
        require(self.num_nvl_bytes, "normal mode needs a buffer made with num_nvl_bytes. Config gives a size hint.")
        return self._live()[0]

    def _normal_work(self, config: Config | None, previous: Previous, asynchronous: bool, on_comm_stream: bool) -> Work:
        require(
            not on_comm_stream or (asynchronous and handle_of(previous) is not None),
            "allocate_on_comm_stream needs a previous_event and async_finish=True.",
        )
        return Work(self._side, (config or Buffer).num_sms, previous, asynchronous)

    def _ranks_as_ids(self, is_token_in_rank: object) -> Tensor:
        """Without top-k, each rank stands for one expert."""
        ranks = self.group_size
        in_rank = _checks.tensor("is_token_in_rank", is_token_in_rank, self._device, (torch.bool,), (None, ranks))
        ids = torch.where(in_rank, torch.arange(ranks, device=self._device), -1)
        if ranks <= native.MOST_TOPK:
            return ids
        require((in_rank.sum(1) <= native.MOST_TOPK).all(), f"a token may go to at most {native.MOST_TOPK} ranks.")
        return ids.topk(native.MOST_TOPK).values

    def _expert_counts(self, per_expert: Tensor) -> list[int]:
        local = len(per_expert) // self.group_size
        own = slice(self.rank * local, (self.rank + 1) * local)
        return [
            sum(counts) for counts in zip(*(row[own] for row in self._members.gather(per_expert.tolist())), strict=True)
        ]
