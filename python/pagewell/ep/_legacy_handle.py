"""The tuple that `Buffer.dispatch` returns, as DeepEP lays it out. docs/expert-parallel.md lists its entries.

DeepEP splits a rank's tokens among channels, and several entries have a column for each. Here there is one channel.
"""

from __future__ import annotations

import torch
from torch import Tensor

from pagewell._core.ep import Routing
from pagewell.ep._channel import Channel
from pagewell.ep._checks import PAIRS
from pagewell.ep._group import Members
from pagewell.ep._routing import metadata, sent_so_far, table

Handle = tuple[Tensor, ...]

_ROUTING = "_pagewell_routing"


def make(members: Members, routing: Routing, in_rank: Tensor) -> Handle:
    """Call it on the dispatch's stream, after the dispatch. `in_rank` says which tokens go to each rank."""
    sources = metadata(routing)
    if members.nodes == 1:
        sent, places = _queued(in_rank)
        handle = (sent_so_far(routing, members), sent, torch.zeros_like(sent), _dense(sources[:, 0]), in_rank, places)
    else:
        handle = _across_nodes(members, routing, in_rank, sources)  # type: ignore[assignment]
    # An entry carries the routing, so that a list or another tuple of the same entries serves as well.
    setattr(handle[1], _ROUTING, routing)
    return handle


def routing_of(channel: Channel, handle: object) -> Routing:
    carrier = handle[1] if isinstance(handle, PAIRS) and len(handle) > 1 else None
    return channel.endpoint.checked_routing(getattr(carrier, _ROUTING, None))


def chooses(ids: Tensor, experts: int) -> Tensor:
    """For each token, whether it chooses each expert. Ids out of range choose none, and `dispatch` reports them."""
    columns = ids.clamp(-1, experts).long() + 1
    return ids.new_zeros(len(ids), experts + 2, dtype=torch.bool).scatter_(1, columns, True)[:, 1:-1]


def grouped(goes: Tensor, groups: int) -> Tensor:
    """From experts to ranks, or from ranks to nodes."""
    return torch.unflatten(goes, 1, (groups, -1)).any(2)


def _across_nodes(members: Members, routing: Routing, in_rank: Tensor, sources: Tensor) -> Handle:
    crossing = routing.crossing
    assert crossing is not None and crossing.forwarded_ids is not None
    to_nodes, node_places = _queued(grouped(in_rank, members.nodes))
    # What each node's rank has handed to this one, to be passed on to the ranks of this node.
    onward = grouped(chooses(crossing.forwarded_ids, routing.experts), members.size)
    onward = onward[:, members.node * members.peers :][:, : members.peers]
    lanes = torch.unflatten(onward, 0, (members.nodes, crossing.lanes.width))
    from_nodes = lanes.any(2).sum(1, dtype=torch.int32)
    peer_places = [_queued(lane[:count])[1] for lane, count in zip(lanes, crossing.lanes.received, strict=True)]
    ends = table(routing, routing.dispatch.rank_sums, members.size)
    return (
        in_rank,
        to_nodes,
        in_rank.sum(0, dtype=torch.int32)[:, None],
        from_nodes[:, None],
        from_nodes.cumsum(0, dtype=torch.int32),
        torch.nn.functional.pad(ends[:-1], (1, 0))[:, None],
        ends,
        _dense(sources[:, :2]).view(torch.uint8),
        node_places,
        torch.cat(peer_places),
    )


def _queued(goes: Tensor) -> tuple[Tensor, Tensor]:
    """Gives each column's count of tokens, and each token's place among them or -1."""
    counted = goes.t().cumsum(1, dtype=torch.int32)  # A GPU scans a long last dimension far faster than a first one.
    totals = _dense(counted[:, -1:]) if len(goes) else counted.new_zeros(len(counted), 1)
    return totals, (goes * counted.t()).sub_(1).contiguous()


def _dense(view: Tensor) -> Tensor:
    return view.clone(memory_format=torch.contiguous_format)
