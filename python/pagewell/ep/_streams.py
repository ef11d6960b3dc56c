"""Which stream a call runs on, and how the caller's stream gets its results."""

from __future__ import annotations

import torch
from torch import Tensor

from pagewell._core import ep as native
from pagewell.ep import _environment
from pagewell.ep._checks import require
from pagewell.ep.utils.event import EventHandle, EventOverlap, _current_stream

Previous = EventHandle | EventOverlap | None

_MOST_SMS = 2**16


def handle_of(event: Previous) -> EventHandle | None:
    require(isinstance(event, Previous), "a previous event comes from the buffer's capture(), or from another call.")
    return event.event if isinstance(event, EventOverlap) else event


class Side:
    """A buffer's own stream. The CPU has none."""

    def __init__(self, device: torch.device) -> None:
        self.index = device.index
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None  # type: ignore[no-untyped-call]
        # Streams of the present capture that were given outputs with no record. The allocator lets the next call reuse
        # those as soon as they are dropped, so each call first waits for these streams.
        self.readers: list[torch.cuda.Stream] = []

    def current(self) -> int:
        """The handle of the device's current stream. Making a `torch.cuda.Stream` of it takes many times as long."""
        return 0 if self.stream is None else torch._C._cuda_getCurrentRawStream(self.index)


def _capturing(stream: torch.cuda.Stream) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


class Work:
    """The context of one call.

    A call that follows the current stream, and that the current stream follows, simply runs on it. Any other runs on
    the side stream, which is current inside the block. So whatever fills a new tensor is ordered before the kernels.
    """

    _stream: torch.cuda.Stream | None = None  # The side stream, if the call runs on it.

    def __init__(
        self,
        side: Side,
        sms: int,
        previous: Previous = None,
        asynchronous: bool = False,
        epilogue: Previous = None,
        lean: bool = False,
    ) -> None:
        """A capture never reuses a tensor that is recorded on a second stream. There a `lean` call records nothing, and
        its event keeps the tensors alive.
        """
        if sms < 0:
            raise AssertionError(f"num_sms is {sms}. Use 0 to leave the choice to the buffer.")
        self.event = EventOverlap()
        self.tensors: list[Tensor | None] = []  # All that the call reads or returns.
        self._asynchronous = asynchronous
        first = None if previous is None else handle_of(previous)
        last = None if epilogue is None else handle_of(epilogue)
        if side.stream is not None and (asynchronous or first is not None):
            self._side, self._stream, self._lean = side, side.stream, lean
            self._previous = None if first is None else first._event
        self.queue = native.Queue(
            side.current() if self._stream is None else self._stream.cuda_stream,
            sms if sms < _MOST_SMS else _MOST_SMS,
            0 if last is None or last._event is None else last._event.cuda_event,
        )

    def __enter__(self) -> Work:
        stream = self._stream
        if stream is None:
            return self
        side = self._side
        self._outer = _current_stream()  # It may be another device's.
        self._caller = self._outer if self._outer.device_index == side.index else torch.cuda.current_stream(side.index)
        if self._previous is None:
            stream.wait_stream(self._caller)
        else:
            stream.wait_event(self._previous)

        capturing = torch.cuda.is_current_stream_capturing()
        side.readers = [reader for reader in side.readers if _capturing(reader)] if capturing else []
        for reader in side.readers:
            stream.wait_stream(reader)
        self._lean = capturing and (self._lean or _environment.avoids_record_stream())
        if self._lean and self._caller not in side.readers:
            side.readers.append(self._caller)
        torch.cuda.set_stream(stream)
        return self

    def __exit__(self, kind: type[BaseException] | None, error: object, traceback: object) -> None:
        stream = self._stream
        if self._asynchronous:
            self.event.event = EventHandle()
        if stream is None:
            return
        torch.cuda.set_stream(self._caller)
        if self._outer is not self._caller:
            torch.cuda.set_stream(self._outer)
        tensors = [tensor for tensor in self.tensors if tensor is not None]
        if self._lean:
            self.event.extra_tensors = tensors
        else:
            for tensor in tensors:
                tensor.record_stream(stream)
                tensor.record_stream(self._caller)
        if kind is not None or not self._asynchronous:
            self._caller.wait_stream(stream)
