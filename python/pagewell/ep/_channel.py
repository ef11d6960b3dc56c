"""The core under all three front ends: it makes the tensors of a call, and takes it through the nodes."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell.ep import _checks, _rail
from pagewell.ep._checks import require, up
from pagewell.ep._environment import toolchain
from pagewell.ep._group import Members
from pagewell.ep._streams import Work

Verb = native.Verb
Rows = Tensor | tuple[Tensor, Tensor]

_MOST_ROWS = 2**30
_MOST_ALIGNMENT = 2**16


@dataclasses.dataclass
class Cargo:
    """What travels with each row."""

    x: Tensor
    scales: Tensor | None
    weights: Tensor | None
    ids: Tensor | None

    @staticmethod
    def checked(device: torch.device, x: object, ids: object, weights: object, routing: Routing | None) -> Cargo:
        """With `routing` there are no ids."""
        data, scales = x if isinstance(x, tuple | list) and len(x) == 2 else (x, None)
        data = _checks.rows("x", data, device, (), (None if routing is None else routing.tokens, None))
        if scales is not None:
            scales = _checks.tensor("x's scales", scales, device, _checks.SCALE_DTYPES, (len(data), None), strided=True)
        if routing is None:
            ids = _checks.tensor("topk_idx", ids, device, _checks.ID_DTYPES, (len(data), None))
            shape = len(data), ids.shape[1]
        else:
            require(ids is None, "a dispatch with a handle follows the handle's routing. Leave topk_idx out.")
            ids, shape = None, (len(data), routing.topk)
        return Cargo(data, scales, _checks.optional("topk_weights", weights, device, (torch.float32,), shape), ids)

    def rows(self) -> Rows:
        return self.x if self.scales is None else (self.x, self.scales)

    def tensors(self) -> list[Tensor | None]:
        return [self.x, self.scales, self.weights, self.ids]


class Routing:
    """Where one dispatch's rows went: all that a handle needs to send them again, or back."""

    def __init__(
        self, channel: Channel, ids: Tensor, experts: int, max_tokens: int, alignment: int = 1, max_rows: int = 0
    ) -> None:
        """`max_rows` is zero if the dispatch is synced. So is `max_tokens` if it is also a legacy one."""
        ranks = channel.members.size
        self.tokens, self.topk = ids.shape
        if not 0 < experts <= native.MOST_EXPERTS or experts % ranks:
            raise AssertionError(f"num_experts is {experts}. Use a multiple of the {ranks} ranks, up to 2048.")
        if not 0 < self.topk <= native.MOST_TOPK:
            raise AssertionError(f"topk_idx has {self.topk} columns. Use 1 to {native.MOST_TOPK}.")
        if not 0 < alignment <= _MOST_ALIGNMENT:
            raise AssertionError(f"expert_alignment is {alignment}. Use 1 to {_MOST_ALIGNMENT}.")
        if max_tokens and self.tokens > max_tokens:
            limit = "num_worst_tokens" if channel.legacy else "the most tokens a rank"
            raise AssertionError(
                f"rank {channel.members.rank} has {self.tokens} tokens, and {limit} is {max_tokens}. "
                "Raise that on every rank, or send fewer."
            )
        require(ranks * max(max_tokens, self.tokens) * self.topk <= _MOST_ROWS, "ranks * tokens * top-k is over 2^30.")
        self.kind = channel.kind
        self.experts, self.max_tokens, self.alignment, self.max_rows = experts, max_tokens, alignment, max_rows
        self.id_dtype = ids.dtype
        self.lane_tokens = self.tokens
        self.crossing: _rail.Crossing | None = None
        local = experts // ranks
        self.rows = max_rows
        self.expanded_rows = up(max_rows * min(self.topk, local) + (alignment - 1) * local, alignment)
        self.counts: list[int] = []  # For each local expert, aligned, if synced.
        self.choices: Tensor
        self.starts: Tensor
        self.held: Tensor

    def call(self, verb: Verb, expanded: bool) -> native.Call:
        call = native.Call()
        shape = call.shape
        shape.verb, shape.expanded = verb, int(expanded)
        shape.experts, shape.topk, shape.alignment = self.experts, self.topk, self.alignment
        shape.max_tokens, shape.max_rows = self.max_tokens, self.max_rows
        call.id_bytes = self.id_dtype.itemsize
        return call

    def attach(self, call: native.Call, work: Work) -> None:
        call.tokens, call.rows = self.lane_tokens, self.rows
        call.choices, call.starts, call.held = self.choices, self.starts, self.held
        work.tensors += [self.choices, self.starts, self.held]
        if self.crossing is not None:
            work.tensors += [self.crossing.ids, self.crossing.picks, self.crossing.positions]


class Channel:
    """One rank's window, and its links to the others. Making it is collective."""

    def __init__(
        self,
        members: Members,
        device: torch.device,
        staging: int,
        direct: int,
        timeouts: tuple[float, float],
        legacy: bool = False,
        masks_late: bool = False,
        spare: int = 0,
    ) -> None:
        self._exchange: native.Exchange | None = None
        self.kind = members.group, members.rank, members.size, device, legacy  # A handle serves all such buffers.
        self.members, self.device, self.legacy = members, device, legacy
        self._spare = spare
        self.paused = False
        self._alone = members.in_process or members.peers == 1
        self._lends = direct > 0 and not self._alone

        def open_exchange() -> tuple[int, str]:
            self._exchange = native.Exchange(
                device.type,
                device.index or 0,
                members.peer,
                members.peers,
                members.node,
                members.nodes,
                staging=staging,
                spare=spare,
                lendable=direct if self._lends else 0,
                anywhere=direct > 0 and self._alone,
                masks_late=masks_late,
                timeout=timeouts[0],
                host_timeout=timeouts[1],
                toolchain=toolchain(),
            )
            return staging, str(device) if members.in_process else device.type

        try:
            made = members.together(open_exchange)
            for rank, theirs in enumerate(made):
                if theirs != made[0]:
                    raise RuntimeError(
                        f"the ranks disagree on the buffer: rank {rank} has {theirs[0]} bytes on {theirs[1]}, "
                        f"and rank 0 has {made[0][0]} on {made[0][1]}. Give every rank the same arguments."
                    )
            self._connect()
            self._rail = _rail.Rail(members, device, timeouts[0]) if members.nodes > 1 else None
        except BaseException:
            self.close()
            raise

    def __del__(self) -> None:
        self.close()

    @property
    def exchange(self) -> native.Exchange:
        if self._exchange is None:
            raise RuntimeError("the buffer has been destroyed. Make a new one.")
        return self._exchange

    def ready(self) -> native.Exchange:
        """Comes before anything that touches the window or another node."""
        if self.paused:
            raise RuntimeError("the buffer is paused. Call resume() on every rank.")
        return self.exchange

    def close(self) -> None:
        """It needs no peer: the pages last until the others have unmapped them."""
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()

    def pause(self) -> None:
        if self.paused:
            return
        self.paused = True
        try:
            self.members.together(self.exchange.disconnect)
            self.members.together(self.exchange.pause)
        except Exception:
            self.resume()
            raise

    def resume(self) -> None:
        if self.paused:
            self.members.together(self.exchange.resume)
            self._connect()
            self.paused = False

    def _connect(self) -> None:
        members, exchange = self.members, self.exchange
        if self._alone:
            peers = members.gather(exchange) if members.in_process else [exchange]
            members.together(lambda: exchange.connect_in_process(peers))
        else:
            first = members.node * members.peers
            tokens = members.together(exchange.token)[first : first + members.peers]
            members.together(lambda: exchange.connect(tokens))

    def barrier(self, work: Work) -> None:
        self.ready().barrier(work.queue)
        if self._rail is not None:
            self._rail.barrier()

    def own(self, routing: object) -> Routing:
        if not isinstance(routing, Routing) or routing.kind != self.kind:
            raise AssertionError("the handle is not from a buffer of this class and group. Pass the dispatch's own.")
        return routing

    def empty(self, rows: int, hidden: int, dtype: torch.dtype, direct: bool = True) -> Tensor:
        """In the window if peers need that and it has room. A graph outlives its tensors, so it gets none there."""
        if direct and self._lends and not (self.device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
            lent = self.ready().lend(rows, hidden * dtype.itemsize)
            if lent is not None:
                return lent.view(dtype)
        return torch.empty(rows, hidden, dtype=dtype, device=self.device)

    def spare(self, size: int) -> Tensor:
        """Bytes of the window that no call uses of itself."""
        memory = self.ready().memory()[0]
        spare = memory[len(memory) - self._spare :]
        require(size <= len(spare), f"the buffer can spare {len(spare)} bytes, not {size}. Size it with its size hint.")
        return spare[:size]

    def ints(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=torch.int32, device=self.device)

    def load(self, call: native.Call, work: Work, routing: Routing, cargo: Cargo) -> None:
        """Gives the call its inputs and its routing. A synced dispatch waits here for its counts."""
        exchange, members, shape = self.ready(), self.members, call.shape
        work.tensors += cargo.tensors()
        x, scales, weights, ids, origins = _checks.aligned(cargo.x), cargo.scales, cargo.weights, cargo.ids, None
        shape.row_bytes = x.shape[1] * x.element_size()
        shape.scales = 0 if scales is None else scales.shape[1]
        shape.weighted, shape.legacy = int(weights is not None), int(self.legacy)
        if self._rail is not None:
            x, scales, weights, ids, origins = self._cross(self._rail, call, work, routing, cargo)
        work.tensors += [x, scales, weights, ids, origins]
        call.x, call.scales, call.weights, call.ids, call.origins = x, scales, weights, ids, origins
        if scales is not None:
            call.scale_row_stride, call.scale_column_stride = scales.stride()

        if cargo.ids is not None:
            call.tokens = routing.lane_tokens
            call.choices = routing.choices = self.ints(call.choices_size(members.peers, members.nodes))
            call.starts = routing.starts = self.ints(members.size + 2, members.peers + routing.experts // members.nodes)
            if shape.verb == Verb.synced_dispatch:
                counts = exchange.route(call, work.queue)
                shape.max_tokens = routing.max_tokens = routing.max_tokens or counts.max_tokens
                routing.counts = [up(count, routing.alignment) for count in counts.experts]
                routing.rows, routing.expanded_rows = counts.received, sum(routing.counts)
            routing.held = self.ints(routing.rows, routing.topk + 2)
        routing.attach(call, work)
        if cargo.ids is None:
            call.held = None  # It is filled already.

    @torch.no_grad()
    def _cross(
        self, rail: _rail.Rail, call: native.Call, work: Work, routing: Routing, cargo: Cargo
    ) -> tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]:
        ids, origins = cargo.ids, None
        if ids is None:
            rail.agree(self.exchange, call, work.queue)
        else:
            routing.crossing = rail.plan(self.exchange, call, work.queue, ids)
            routing.lane_tokens = routing.crossing.width
            ids = ids.long()  # Another node's may be of the other width.
            if routing.crossing.picks is not None:
                origins = torch.arange(len(ids), dtype=torch.int32, device=self.device)[:, None]
        assert routing.crossing is not None
        data = cargo.x.detach().reshape(-1).view(torch.uint8).view(len(cargo.x), call.shape.row_bytes)
        sending = [ids, data, cargo.scales, cargo.weights, origins]
        ids, x, scales, weights, origins = rail.forward(routing.crossing, sending)
        assert x is not None
        return x, scales, weights, None if ids is None else ids.to(routing.id_dtype), origins

    def dispatch(
        self,
        call: native.Call,
        work: Work,
        routing: Routing,
        cargo: Cargo,
        *,
        direct: bool,
        with_ids: bool,
        column_major: bool = False,
    ) -> Cargo:
        """Follows `load`. Returns what arrives."""
        expanded = call.shape.expanded
        rows = routing.expanded_rows if expanded else routing.rows
        got = Cargo(self.empty(rows, cargo.x.shape[1], cargo.x.dtype, direct), None, None, None)
        if cargo.scales is not None:
            count = cargo.scales.shape[1]
            call.scale_block = max(up(rows, 4), 1) if column_major else 1
            strides = (1, up(rows, 4)) if column_major else (count, 1)
            # Readers of the column-major form may load whole groups of four rows.
            got.scales = cargo.scales.new_empty(up(rows, 4) * count).as_strided((rows, count), strides)
        if cargo.weights is not None:
            got.weights = cargo.weights.new_empty((rows,) if expanded else (rows, routing.topk))
        if with_ids:
            got.ids = torch.empty(rows, routing.topk, dtype=routing.id_dtype, device=self.device)
        call.out, call.out_scales, call.out_weights, call.out_ids = got.x, got.scales, got.weights, got.ids
        work.tensors += got.tensors()
        self.exchange.dispatch(call, work.queue)
        return got

    def combine(
        self, call: native.Call, work: Work, routing: Routing, x: object, weights: object, bias: object
    ) -> tuple[Tensor, Tensor | None]:
        rows = routing.expanded_rows if call.shape.expanded else routing.rows
        x = _checks.rows("x", x, self.device, (torch.bfloat16,), (rows, None))
        shape = (rows,) if call.shape.expanded else (rows, routing.topk)
        weights = _checks.optional("topk_weights", weights, self.device, (torch.float32,), shape)
        pair = bias if isinstance(bias, tuple | list) else (bias, None)
        require(len(pair) == 2, "bias is one tensor, or a pair.")
        size = routing.tokens, x.shape[1]
        biases = [_checks.optional("bias", part, self.device, (torch.bfloat16,), size) for part in pair]

        out = x.new_empty(size)
        out_weights = None if weights is None else weights.new_empty(routing.tokens, routing.topk)
        call.weights, call.shape.weighted = weights, int(weights is not None)
        work.tensors += [weights, out_weights]
        conclude = self.load_returns(call, work, routing, x, out, out_weights, biases=biases)
        self.exchange.combine(call, work.queue)
        conclude()
        return out, out_weights

    def load_returns(
        self,
        call: native.Call,
        work: Work,
        routing: Routing,
        x: Tensor,
        out: Tensor,
        out_weights: Tensor | None = None,
        biases: list[Tensor | None] | None = None,
        weighting: tuple[Tensor, Tensor] | None = None,
    ) -> Callable[[], None]:
        """Readies a combine into `out`. `weighting` is the ids and factors of a low-latency one.

        Returns the step that follows the node's own combine.
        """
        exchange, shape = self.ready(), call.shape
        shape.row_bytes, shape.legacy = 2 * x.shape[-1], int(self.legacy)
        routing.attach(call, work)
        biases = biases or [None, None]
        ids, factors = weighting or (None, None)
        work.tensors += [x, out, ids, factors, *biases]
        call.x = x = _checks.aligned(x)

        last = call if self._rail is None else routing.call(shape.verb, False)  # The one that fills `out`.
        last.first_bias, last.second_bias = biases = [
            part if part is None else _checks.aligned(part) for part in biases
        ]
        last.out = out
        work.tensors += [x, *biases]
        if ids is not None:
            last.ids, last.id_bytes, last.weights = ids, ids.element_size(), factors
        rail, crossing = self._rail, routing.crossing
        if rail is None or crossing is None:
            shape.separate = 0
            call.out_weights = out_weights
            return lambda: None

        rail.agree(exchange, call, work.queue)
        lanes = self.members.nodes, crossing.width
        sums = [x.new_empty(*lanes, x.shape[-1] * (routing.topk if shape.separate else 1))]
        call.out = sums[0]
        if out_weights is not None:
            sums.append(out_weights.new_empty(*lanes, routing.topk))
            call.out_weights = sums[1]

        def conclude() -> None:
            returned = rail.backward(crossing, sums)
            last.terms = terms = _rail.terms_of(crossing, shape, self.members.size, returned[0].shape[1], ids)
            last.x, last.tokens, last.shape.row_bytes = returned[0], len(terms), shape.row_bytes
            exchange.total(last, work.queue)
            if out_weights is not None:
                out_weights.copy_(_rail.add_weights(crossing, returned[1]))

        return conclude
