"""Which stream a call runs on, and how the caller's stream gets its results."""

from __future__ import annotations

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell.ep._checks import require
from pagewell.ep.utils import EventHandle, EventOverlap

Previous = EventHandle | EventOverlap | None


def new_stream(device: torch.device) -> torch.cuda.Stream | None:
    return torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]


def handle_of(event: Previous) -> EventHandle | None:
    require(isinstance(event, Previous), "a previous event comes from the buffer's capture(), or from another call.")
    return event.event if isinstance(event, EventOverlap) else event


class Work:
    """The context of one call.

    A call that follows the current stream, and that the current stream follows, simply runs on it. Any other runs on
    `side`, which is current inside the block. So whatever fills a new tensor is ordered before the kernels.
    """

    def __init__(
        self,
        side: torch.cuda.Stream | None,
        sms: int,
        previous: Previous = None,
        asynchronous: bool = False,
        epilogue: Previous = None,
        lean: bool = False,
    ) -> None:
        """A capture never reuses a tensor that is recorded on a second stream. There a `lean` call's event keeps its
        tensors alive instead, which is sound if every call on `side` first waits for the current stream.
        """
        require(sms >= 0, f"num_sms is {sms}. Use 0 to leave the choice to the buffer.")
        self.event = EventOverlap()
        self.tensors: list[Tensor | None] = []  # All that the call reads or returns.
        self._previous = handle_of(previous)
        self._asynchronous, self._lean = asynchronous, lean
        self._side = side if asynchronous or self._previous is not None else None
        self._caller = None if side is None else torch.cuda.current_stream(side.device)
        self.stream = self._caller if self._side is None else self._side
        last = handle_of(epilogue)
        event = 0 if last is None or last._event is None else last._event.cuda_event
        self.queue = native.Queue(0 if self.stream is None else self.stream.cuda_stream, min(sms, 2**16), event)

    def __enter__(self) -> Work:
        if self._side is not None and self._caller is not None:
            if self._previous is None or self._previous._event is None:
                self._side.wait_stream(self._caller)
            else:
                self._side.wait_event(self._previous._event)
            self._context = torch.cuda.stream(self._side)
            self._context.__enter__()  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if self._asynchronous:
            self.event.event = EventHandle()
        if self._side is None or self._caller is None:
            return
        self._context.__exit__(None, None, None)
        tensors = [tensor for tensor in self.tensors if tensor is not None]
        if self._lean and torch.cuda.is_current_stream_capturing():
            self.event.extra_tensors = tensors
        else:
            for tensor in tensors:
                tensor.record_stream(self._side)
                tensor.record_stream(self._caller)
        if kind is not None or not self._asynchronous:
            self._caller.wait_stream(self._side)
