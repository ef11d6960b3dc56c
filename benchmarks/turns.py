"""Lets forked processes take turns a step at a time, so that a host whose speed drifts slows them all alike."""

import contextlib
import math
import multiprocessing
import statistics
from collections.abc import Iterator, Sequence


class Turns:
    """Made before the processes fork. Step 0 is not timed, so they all take it at once."""

    def __init__(self, players: int, timeout: float) -> None:
        self._players = players
        self._barrier = multiprocessing.get_context("fork").Barrier(players, timeout=timeout)

    @contextlib.contextmanager
    def take(self, player: int, step: int) -> Iterator[None]:
        """Raises BrokenBarrierError once another player has failed."""
        before = (player + step) % self._players if step else 0  # Each goes first as often as any other.
        try:
            for _ in range(before):
                self._barrier.wait()
            yield
            for _ in range(self._players - before):
                self._barrier.wait()
        except BaseException:
            self._barrier.abort()
            raise


def ratio_of_totals(ours: Sequence[float], theirs: Sequence[float]) -> tuple[float, float]:
    """Of times taken in pairs. Returns the ratio and its standard error."""
    ratio = sum(ours) / sum(theirs)
    residuals = [one - ratio * other for one, other in zip(ours, theirs, strict=True)]
    spread = statistics.stdev(residuals) if len(residuals) > 1 else math.nan
    return ratio, spread * math.sqrt(len(residuals)) / sum(theirs)
