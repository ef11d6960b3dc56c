"""The core under all front ends: it takes a `Dispatch` or a `Combine` through its steps, and through the nodes."""

from __future__ import annotations

import functools
from collections.abc import Callable

import torch
from torch import Tensor

from pagewell._core.ep import Combine, Dispatch
from pagewell.ep._channel import Channel
from pagewell.ep._rail import Crossing, Rail
from pagewell.ep._streams import Work

Rows = Tensor | tuple[Tensor, Tensor]


def load(channel: Channel, call: Dispatch, work: Work) -> None:
    """Gives a dispatch its inputs, and a new routing its tables. A synced dispatch sends its counts."""
    rail = channel.rail
    call.load(channel.ready(), work, None if rail is None else _cross(channel, rail, call, work))


@torch.no_grad()
def _cross(channel: Channel, rail: Rail, call: Dispatch, work: Work) -> tuple[Tensor | None, ...]:
    """Gives the lanes of the rows, scales, weights, ids and origins."""
    routing, origins = call.routing, None
    work.tensors += call.cargo
    x, scales, weights, ids = call.cargo
    call.measure()
    if ids is None:
        rail.agree(channel.exchange, call.shape, work.queue)
    else:
        routing.crossing = rail.plan(channel.exchange, call.shape, work.queue, ids)
        call.tokens = routing.crossing.lanes.width
        ids = ids.long()  # Another node's may be of the other width.
        if routing.crossing.tables is not None:
            origins = torch.arange(len(ids), dtype=torch.int32, device=channel.device)[:, None]
    data = x.detach().reshape(-1).view(torch.uint8).view(len(x), call.shape.row_bytes)
    ids, rows, scales, weights, origins = rail.forward(routing.crossing, [ids, data, scales, weights, origins])
    if ids is not None and channel.legacy:
        routing.crossing.forwarded_ids = ids
    return rows, scales, weights, None if ids is None else ids.to(routing.id_dtype), origins


def deliver(
    channel: Channel, call: Dispatch, work: Work, with_ids: bool, column_major: bool = False
) -> tuple[Rows, Tensor | None, Tensor | None]:
    """The rest of a dispatch. Returns the rows, ids and weights. A synced dispatch waits here for its counts."""
    exchange = channel.ready()
    got = call.make_outputs(exchange, work, channel.lender, with_ids, column_major)
    channel.run(exchange.dispatch, call, work)
    return got


def combine(
    channel: Channel, call: Combine, work: Work, defers: bool = False
) -> tuple[Tensor, Tensor | None, Callable[[Work], None] | None]:
    """Returns the sums, their weights, and with `defers` what is left to do once the biases are ready."""
    exchange = channel.ready()
    out, weights = call.load(work)
    if channel.rail is not None:
        homeward = Homeward(channel, channel.rail, call, work, out, weights)
        channel.run(exchange.combine, call, work)
        homeward.cross()
        if defers:
            return out, weights, homeward.add
        homeward.add(work)
    elif defers:
        exchange.start_combine(call, work.queue)
        return out, weights, functools.partial(_finish_combine, channel, call)
    else:
        call.give_biases(call, work)
        channel.run(exchange.combine, call, work)
    return out, weights, None


def _finish_combine(channel: Channel, call: Combine, work: Work) -> None:
    call.give_biases(call, work)
    channel.ready().finish_combine(call, work.queue)


class Homeward:
    """What follows a node's own combine, if there are several: its sums go to their tokens' nodes, which add them."""

    def __init__(
        self,
        channel: Channel,
        rail: Rail,
        call: Combine,
        work: Work,
        out: Tensor,
        out_weights: Tensor | None,
        ids: Tensor | None = None,
    ) -> None:
        """Has a loaded combine write the node's sums in place of its outputs. A low-latency one has `ids`."""
        self._channel, self._rail, self._call = channel, rail, call
        self._out_weights, self._ids = out_weights, ids
        self._crossing: Crossing = call.routing.crossing
        self._total = call.split_total()
        rail.agree(channel.exchange, call.shape, work.queue)
        lanes, topk = (channel.members.nodes, self._crossing.lanes.width), call.routing.topk
        # The rows, and any weights. Once they have crossed, those that came back.
        self._sums = [out.new_empty(*lanes, out.shape[1] * (topk if call.shape.separate else 1))]
        call.out = self._sums[0]
        if out_weights is not None:
            self._sums.append(out_weights.new_empty(*lanes, topk))
            call.out_weights = self._sums[1]

    def cross(self) -> None:
        self._sums = self._rail.backward(self._crossing, self._sums)

    def add(self, work: Work) -> None:
        exchange, lanes, total, shape = self._channel.ready(), self._crossing.lanes, self._total, self._call.shape
        total.terms = terms = torch.empty_like(self._crossing.ids, dtype=torch.int32)
        ids, id_bytes = (0, 0) if self._ids is None else (self._ids.data_ptr(), self._ids.itemsize)
        lanes.list_terms(exchange, shape, ids, id_bytes, terms.data_ptr(), work.queue)
        total.x, total.tokens, total.shape.row_bytes = self._sums[0], len(terms), shape.row_bytes
        self._call.give_biases(total, work)
        exchange.total(total, work.queue)
        if self._out_weights is not None:
            lanes.add_weights(exchange, self._sums[1].data_ptr(), self._out_weights.data_ptr(), work.queue)

    def conclude(self, work: Work) -> None:
        self.cross()
        self.add(work)
