"""The events through which an asynchronous call is joined."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from pagewell.ep._checks import require

__all__ = ["EventHandle", "EventOverlap"]


def _current_stream() -> torch.cuda.Stream:
    """What `torch.cuda.current_stream()` gives, in a fraction of its time."""
    return _stream_named(*torch._C._cuda_getCurrentStream(-1))


@functools.lru_cache(maxsize=1024)
def _stream_named(identity: int, index: int, kind: int) -> torch.cuda.Stream:
    return torch.cuda.Stream(stream_id=identity, device_index=index, device_type=kind)  # type: ignore[no-untyped-call]


class EventHandle:
    """Stands for the work queued on the current stream so far. Before CUDA is in use, that is none."""

    def __init__(self) -> None:
        in_use = torch.cuda.is_initialized()  # type: ignore[no-untyped-call]
        self._event = _current_stream().record_event() if in_use else None

    def current_stream_wait(self) -> None:
        if self._event is not None:
            _current_stream().wait_event(self._event)


class EventOverlap:
    """An event or None, and tensors to keep alive. Leaving a `with` block on it waits for the event."""

    _hook: Callable[[], object] | None = None
    _release_on_exit = False

    def __init__(self, event: EventHandle | None = None, extra_tensors: Sequence[torch.Tensor] | None = None) -> None:
        self.event = event
        self.extra_tensors = extra_tensors

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns what the hook does, which for a call with `defer_epilogue` is that call's results."""
        if self.event is None:
            raise AssertionError("there is no event to wait for: the call was not asynchronous, or it was released.")
        self.event.current_stream_wait()
        hook, self._hook = self._hook, None
        result = None if hook is None else hook()
        if release_handle:
            self.event = None
        return result

    def wait(self) -> Any:
        return self.current_stream_wait()

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        require(self._hook is None, "an event takes one hook at a time. Wait on it before registering another.")
        self._hook = hook_after_wait

    def __call__(self, release_handle: bool = False) -> EventOverlap:
        self._release_on_exit = release_handle
        return self

    def __enter__(self) -> EventOverlap:
        return self

    def __exit__(self, *exception: object) -> None:
        release, self._release_on_exit = self._release_on_exit, False
        if self.event is not None:
            self.current_stream_wait(release)
