"""One rank's window, and its links to the others."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell.ep import _direct
from pagewell.ep._checks import require
from pagewell.ep._environment import toolchain
from pagewell.ep._group import Members
from pagewell.ep._rail import Rail
from pagewell.ep._streams import Work


class Channel:
    """Making it is collective."""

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
        purpose: native.Purpose = native.Purpose.experts,
        railed: bool = True,
    ) -> None:
        self._exchange: native.Exchange | None = None
        self.members, self.device, self.legacy = members, device, legacy
        self._spare = spare
        self._exposed: dict[int, list[Tensor | None]] = {}  # What peers may still reach, by ticket.
        self._all_exposed = [self._exposed]  # Ranks that are threads hold each other's, since any may be the last.
        self.paused = False
        self._alone = members.in_process or members.peers == 1
        self._has_tickets = members.in_process and members.peers > 1
        lends = direct > 0 and not self._alone and _direct.filler() != 0
        self.lender = _direct.empty if lends else None

        def open_exchange() -> tuple[int, str]:
            kind = members.group, members.rank, members.size, device, legacy
            self.endpoint = native.Endpoint(kind, device, members.rank, members.peers, members.nodes, legacy)
            self._exchange = native.Exchange(
                device.type,
                device.index or 0,
                members.peer,
                members.peers,
                members.node,
                members.nodes,
                staging=staging,
                spare=spare,
                lendable=direct if lends else 0,
                anywhere=direct > 0 and self._alone,
                masks_late=masks_late,
                timeout=timeouts[0],
                host_timeout=timeouts[1],
                toolchain=toolchain(),
                purpose=purpose,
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
            self.rail = Rail(members, device, timeouts[0]) if railed and members.nodes > 1 else None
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
        return self._exchange or self.exchange

    def close(self) -> None:
        """It needs no peer: the pages last until the others have unmapped them."""
        exchange, self._exchange = self._exchange, None
        if exchange is not None:
            exchange.close()
        self._exposed, self._all_exposed = {}, []

    def pause(self) -> None:
        if self.paused:
            return
        self.paused = True
        try:
            self.members.together(self.exchange.disconnect)
            self._exposed.clear()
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
            peers = [exchange]
            if members.in_process:
                peers, self._all_exposed = members.gather(exchange), members.gather(self._exposed)
            members.together(lambda: exchange.connect_in_process(peers))
        else:
            first = members.node * members.peers
            tokens = members.together(exchange.token)[first : first + members.peers]
            members.together(lambda: exchange.connect(tokens))

    def check(self) -> None:
        self._drop_concluded()
        self.exchange.check()
        if self.rail is not None:
            self.rail.check()

    def run(self, step: Callable[[native.Call, native.Queue], None], call: native.Call, work: Work) -> None:
        """Runs the exchange's dispatch or combine, and keeps the tensors that a stalled peer may still reach."""
        try:
            step(call, work.queue)
        finally:
            if self._has_tickets:
                self._exposed.setdefault(self.exchange.last_ticket, work.tensors)
                self._drop_concluded()

    def _drop_concluded(self) -> None:
        concluded = self.exchange.concluded
        while self._exposed and (oldest := next(iter(self._exposed))) <= concluded:
            del self._exposed[oldest]

    def barrier(self, queue: native.Queue) -> None:
        self.ready().barrier(queue)
        if self.rail is not None:
            self.rail.barrier()

    def empty(self, rows: int, hidden: int, dtype: torch.dtype) -> Tensor:
        """In the window if peers need that and it has room."""
        if self.lender is not None:
            return self.lender(self.ready(), self.device, rows, hidden, dtype, False)
        return torch.empty(rows, hidden, dtype=dtype, device=self.device)

    def spare(self, size: int) -> Tensor:
        """Bytes of the window that no call uses of itself."""
        memory = self.ready().memory()[0]
        spare = memory[len(memory) - self._spare :]
        require(size <= len(spare), f"the buffer can spare {len(spare)} bytes, not {size}. Size it with its size hint.")
        return spare[:size]
