"""Where one dispatch's rows went: all that a handle needs to send them again, or back."""

from __future__ import annotations

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell.ep._channel import Channel
from pagewell.ep._checks import require, up
from pagewell.ep._rail import Crossing

_MOST_ROWS = 2**30
_MOST_ALIGNMENT = 2**16


class Routing:
    crossing: Crossing | None = None

    def __init__(
        self,
        channel: Channel,
        verb: native.Verb,
        ids: Tensor,
        experts: int,
        max_tokens: int,
        max_rows: int,
        alignment: int = 1,
        expanded: bool = False,
    ) -> None:
        """`max_rows` is zero if the dispatch is synced. So is `max_tokens` if it is also a legacy one."""
        members = channel.members
        ranks = members.size
        tokens, topk = self.tokens, self.topk = ids.shape
        if not 0 < experts <= native.MOST_EXPERTS or experts % ranks:
            raise AssertionError(f"num_experts is {experts}. Use a multiple of the {ranks} ranks, up to 2048.")
        if not 0 < topk <= native.MOST_TOPK:
            raise AssertionError(f"topk_idx has {topk} columns. Use 1 to {native.MOST_TOPK}.")
        if not 0 < alignment <= _MOST_ALIGNMENT:
            raise AssertionError(f"expert_alignment is {alignment}. Use 1 to {_MOST_ALIGNMENT}.")
        if max_tokens and tokens > max_tokens:
            limit = "num_worst_tokens" if channel.legacy else "the most tokens a rank"
            raise AssertionError(
                f"rank {members.rank} has {tokens} tokens, and {limit} is {max_tokens}. "
                "Raise that on every rank, or send fewer."
            )
        require(ranks * (max_tokens or tokens) * topk <= _MOST_ROWS, "ranks * tokens * top-k is over 2^30.")
        self._members = members
        self.kind, self._device, self.id_dtype = channel.kind, channel.device, ids.dtype
        self.experts, self.max_tokens, self.alignment = experts, max_tokens, alignment
        local = self.local_experts = experts // ranks
        self.rows = max_rows
        self.expanded_rows = up(max_rows * min(topk, local) + (alignment - 1) * local, alignment)
        self.counts: list[int] = []  # For each local expert, aligned, if synced.
        self.memory: list[Tensor] = []  # It holds the tables that `dispatch` points to.
        shape = native.Shape(verb, experts, topk, max_rows, max_tokens, alignment, bool(expanded), channel.legacy)
        self.dispatch = native.Call(shape, tokens, self.id_dtype.itemsize, members.peers, members.nodes)

    @staticmethod
    def checked(channel: Channel, routing: object) -> Routing:
        if not isinstance(routing, Routing) or routing.kind != channel.kind:
            raise AssertionError("the handle is not from a buffer of this class and group. Pass the dispatch's own.")
        return routing

    def allocate(self, tables: native.Tables) -> None:
        memory = torch.empty(self.dispatch.place_tables(tables, 0), dtype=torch.int32, device=self._device)
        self.dispatch.place_tables(tables, memory.data_ptr())
        self.memory.append(memory)

    def learn(self, counts: native.Counts) -> None:
        """The sizes that a synced dispatch waited for."""
        self.counts = counts.experts if self.alignment == 1 else [up(n, self.alignment) for n in counts.experts]
        self.dispatch.shape.max_tokens = self.max_tokens = self.max_tokens or counts.max_tokens
        self.dispatch.rows = self.rows = counts.received
        self.expanded_rows = sum(self.counts)

    def table(self, address: int, *shape: int, pitch: int = 0) -> Tensor:
        """A view of one of `dispatch`'s tables. `pitch` is for rows that are longer than the shape's."""
        for memory in self.memory:
            if 0 <= (offset := address - memory.data_ptr()) < memory.nbytes:
                break
        return memory.as_strided(shape, (pitch or shape[-1], 1)[-len(shape) :], offset // 4)

    def sent_so_far(self) -> Tensor:
        """For each rank, the tokens that it and the lower ones send to each of this node's. See steps/tables.h."""
        members = self._members
        bins = members.peers + self.experts // members.nodes
        return self.table(self.dispatch.starts + 4 * bins, members.size, members.peers, pitch=bins)
