"""Views of the tables that say where one dispatch's rows went."""

from __future__ import annotations

from torch import Tensor

from pagewell._core.ep import Routing
from pagewell.ep._group import Members


def table(routing: Routing, address: int, *shape: int, pitch: int = 0) -> Tensor:
    """`address` is one of `routing.dispatch`'s. `pitch` is for rows that are longer than the shape's."""
    for memory in routing.memory:
        if 0 <= (offset := address - memory.data_ptr()) < memory.nbytes:
            break
    return memory.as_strided(shape, (pitch or shape[-1], 1)[-len(shape) :], offset // 4)


def metadata(routing: Routing) -> Tensor:
    return table(routing, routing.dispatch.metadata, routing.rows, routing.topk + 2)


def sent_so_far(routing: Routing, members: Members) -> Tensor:
    """For each rank, the tokens that it and the lower ones send to each of this node's. See steps/tables.h."""
    bins = members.peers + routing.experts // members.nodes
    return table(routing, routing.dispatch.starts + 4 * bins, members.size, members.peers, pitch=bins)
