"""The handle of `ElasticBuffer` and `EPBuffer`."""

from __future__ import annotations

from functools import cached_property

from torch import Tensor

from pagewell._core.ep import Routing
from pagewell.ep._routing import metadata, table


class EPHandle:
    """Describes one dispatch. It stays valid across other calls.

    Its attributes are made when they are first read, since most callers read few. The tables are views of one
    allocation.
    """

    token_metadata_at_forward = channel_linked_list = None

    def __init__(self, routing: Routing, do_expand: bool, num_sms: int, topk_idx: Tensor | None) -> None:
        """With no `topk_idx`, the routing has a copy."""
        self._routing = routing
        self.do_expand, self.num_sms = do_expand, num_sms
        if topk_idx is not None:
            self.topk_idx = topk_idx

    @cached_property
    def num_experts(self) -> int:
        return self._routing.experts

    @cached_property
    def expert_alignment(self) -> int:
        return self._routing.alignment

    @cached_property
    def num_max_tokens_per_rank(self) -> int:
        return self._routing.max_tokens

    @cached_property
    def num_recv_tokens(self) -> int:
        return self._routing.rows

    @cached_property
    def num_expanded_tokens(self) -> int:
        return self._routing.expanded_rows

    @cached_property
    def num_recv_tokens_per_expert_list(self) -> list[int]:
        return self._routing.counts

    @cached_property
    def dst_buffer_slot_idx(self) -> Tensor:
        return self._routing.memory[0]

    @cached_property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return table(self._routing, self._routing.dispatch.expert_counts, self._routing.local_experts)

    @cached_property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        return table(self._routing, self._routing.dispatch.rank_sums, self._routing.dispatch.rank_groups)

    @cached_property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        return table(self._routing, self._routing.dispatch.expert_sums, self._routing.local_experts)

    @cached_property
    def recv_src_metadata(self) -> Tensor:
        return metadata(self._routing)

    @cached_property
    def topk_idx(self) -> Tensor:
        routing = self._routing
        words = routing.topk * routing.id_dtype.itemsize // 4
        return table(routing, routing.dispatch.kept_ids, routing.tokens, words).view(routing.id_dtype)
