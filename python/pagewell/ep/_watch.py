"""Notices a transfer between nodes that the host does not wait for, and that does not end."""

import time
from collections import deque
from typing import Protocol


class Event(Protocol):
    def query(self) -> bool: ...


class Watch:
    def __init__(self, timeout: float) -> None:
        self._timeout = timeout
        self._transfers: deque[tuple[Event, Event]] = deque()
        self._since: float | None = None  # When the oldest was first seen under way. Work ahead of it does not count.

    def add(self, before: Event, after: Event) -> None:
        self._transfers.append((before, after))

    def overdue(self) -> bool:
        """It never waits."""
        transfers = self._transfers
        while transfers and transfers[0][1].query():
            transfers.popleft()
            self._since = None
        if self._since is None and transfers and transfers[0][0].query():
            self._since = time.monotonic()
        return self._since is not None and time.monotonic() - self._since > self._timeout
