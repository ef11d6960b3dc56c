"""Turns one device's recording into the arrays that src/replay/player.h plays.

A snapshot holds the state at the end and the newest events. A block is older than those events if it is freed in them,
or live at the end, with no allocation before. The reserve at the start is the final one less every change.
"""

from array import array
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from pagewell._replay import Progress, ReplayError
from pagewell._replay.snapshot import GENERAL, HANDLES, MAX_SIZE, SIZES, Malformed, PoolId, Recording, integer, pool_id

MAX_STREAMS = 1024
MAX_POOLS = 4096

ALLOCATE, FREE, RESERVE, RELEASE_POOL, MARK = range(5)  # replay::Step::Kind
_BATCH = 1 << 15


class Failure(NamedTuple):
    """An `oom` event."""

    requested: int
    device_free: int


@dataclass
class Script:
    # Rows of 64-bit integers, laid out as replay::Block and replay::Step.
    blocks: "array[int]" = field(default_factory=lambda: array("q"))
    steps: "array[int]" = field(default_factory=lambda: array("q"))
    older_blocks: int = 0  # The first steps allocate them.
    older_bytes: int = 0
    reserved: int = 0  # Before the first step.
    streams: int = 0
    pools: int = 0
    failures: list[Failure] = field(default_factory=list)  # One for each MARK step.
    warnings: list[str] = field(default_factory=list)


def write_script(device: int, recording: Recording, progress: Progress) -> Script:
    writer = _Writer(recording)
    events = recording.events
    try:
        for start in range(0, len(events), _BATCH):
            progress("Checking", start / len(events))
            writer.add_events(start, events[start : start + _BATCH])
        return writer.finish()
    except Malformed as error:
        raise ReplayError(
            f"device {device}: event {writer.index:,} {error}. The snapshot is damaged: dump it again."
        ) from None


class _Numbering(dict[Any, int]):
    """Numbers its keys from zero as they come."""

    def __init__(self, what: str, limit: int) -> None:
        self._what = what
        self._limit = limit

    def __missing__(self, key: Any) -> int:
        if len(self) == self._limit:
            raise ReplayError(f"a device has more {self._what} than the limit of {self._limit:,}. Record fewer steps.")
        self[key] = number = len(self)
        return number


class _Writer:
    def __init__(self, recording: Recording) -> None:
        self.index = 0  # Of the event in hand.
        self._recording = recording
        self._script = Script()
        self._streams = _Numbering("streams", MAX_STREAMS)
        self._pools = _Numbering("memory pools", MAX_POOLS)
        self._pools[GENERAL] = 0
        self._lasting_pools = {GENERAL, *(segment.pool for segment in recording.pool_segments)}
        self._pool_at = _pool_finder(recording)
        self._free = _freeing_action(recording)
        self._at: dict[int, int | None] = {}  # The live block at each address seen so far.
        self._older: dict[int, int] = {}  # By address.
        self._workspaces: set[int] = set()
        self._reserved = self._least_reserved = 0  # Relative to the start.
        self._allocations = self._frees = self._lost_allocations = self._lost_frees = 0

    def add_events(self, start: int, events: list[Any]) -> None:
        """The loop that sets the command's speed, so the usual cases are written out in it."""
        at, free, streams, steps, blocks = self._at, self._free, self._streams, self._script.steps, self._script.blocks
        for index, event in enumerate(events, start):
            self.index = index
            action = event.get("action") if type(event) is dict else None
            if action == "alloc" or action == free:
                address, size, stream = event.get("addr"), event.get("size"), event.get("stream", 0)
                if not (
                    type(address) is type(size) is type(stream) is int
                    and 0 <= size <= MAX_SIZE
                    and 0 <= address | stream < 1 << 64
                ):
                    address, size = integer(event, "addr", HANDLES), integer(event, "size", SIZES)
                    stream = integer(event, "stream", HANDLES, default=0)
                block = at.get(address)
                if action == "alloc":
                    if block is not None:
                        self._lost_frees += 1
                        steps.fromlist([FREE, block])
                    at[address] = block = len(blocks) // 3
                    pool = self._pool(event, address) if self._pool_at or "pool_id" in event else 0
                    blocks.fromlist([size, streams[stream], pool])
                    steps.fromlist([ALLOCATE, block])
                    self._allocations += 1
                    continue
                self._frees += 1
                if block is None:
                    if address in at:
                        self._lost_allocations += 1
                        continue
                    block = self._older[address] = self._add_block(size, stream, self._pool(event, address))
                at[address] = None
                steps.fromlist([FREE, block])
            elif action != "free_requested":
                self._add_rare_event(action, event)

    def _add_rare_event(self, action: object, event: Any) -> None:
        script = self._script
        if not isinstance(action, str):
            raise Malformed("is not a dict with an 'action'")
        if action in ("segment_alloc", "segment_map"):
            self._reserve(integer(event, "size", SIZES))
        elif action in ("segment_free", "segment_unmap"):
            self._reserve(-integer(event, "size", SIZES))
            # PyTorch returns a private pool's segments only after its last user has gone.
            if (pool := pool_id(event, "pool_id")) not in self._lasting_pools:
                script.steps.fromlist([RELEASE_POOL, self._pools[pool]])
        elif action == "oom":  # What failed may well be absurd.
            script.failures.append(Failure(integer(event, "size", HANDLES), integer(event, "device_free", HANDLES, 0)))
            script.steps.fromlist([MARK, 0])
        elif action == "workspace_snapshot":  # torch_npu: allocated in the trace, yet inactive in the segments.
            self._workspaces.add(integer(event, "addr", HANDLES))

    def _reserve(self, change: int) -> None:
        self._reserved += change
        self._least_reserved = min(self._least_reserved, self._reserved)
        self._script.steps.fromlist([RESERVE, change])

    def _pool(self, event: dict[str, Any], address: int) -> int:
        if "pool_id" in event or not self._pool_at:
            return self._pools[pool_id(event, "pool_id")]
        return self._pools[self._pool_at(address, self.index)]

    def _add_block(self, size: int, stream: int, pool: int) -> int:
        self._script.blocks.fromlist([size, self._streams[stream], pool])
        return len(self._script.blocks) // 3 - 1

    def finish(self) -> Script:
        script, final = self._script, self._recording.blocks
        for address, last in final.items():
            if self._at.get(address) is None:
                block = self._add_block(last.size, last.stream, self._pools[last.pool])
                if address not in self._at:
                    self._older[address] = block
                else:
                    self._lost_allocations += 1
                    script.steps.fromlist([ALLOCATE, block])
        left = (address for address, block in self._at.items() if block is not None)
        self._lost_frees += sum(address not in final and address not in self._workspaces for address in left)
        self._judge_gaps()

        older = [block for _, block in sorted(self._older.items())]
        script.steps[:0] = array("q", [word for block in older for word in (ALLOCATE, block)])
        script.older_blocks = len(older)
        script.older_bytes = sum(script.blocks[3 * block] for block in older)
        script.reserved = self._recording.reserved - self._reserved
        if script.reserved + self._least_reserved < 0:
            script.reserved = -self._least_reserved
            script.warnings.append("Segment events are missing (skip_actions?), so the recorded peak may be too high.")
        script.streams, script.pools = len(self._streams), len(self._pools) - 1
        return script

    def _judge_gaps(self) -> None:
        for lost, seen, what, remedy in (
            (self._lost_frees, self._frees, "frees", "'free_completed'"),
            (self._lost_allocations, self._allocations, "allocations", "'alloc'"),
        ):
            if lost and not seen:
                raise ReplayError(
                    f"the trace leaves out all {what}, so no block's lifetime is known. "
                    f"Record it again without {remedy} in skip_actions."
                )
            if lost:
                self._script.warnings.append(f"The trace lacks {lost:,} of its {what}, so the figures are estimates.")


def _freeing_action(recording: Recording) -> str:
    """A block lives until `free_completed`, unless skip_actions left only `free_requested`."""
    requested = False
    for event in recording.events:
        action = event.get("action") if isinstance(event, dict) else None
        if action == "free_completed":
            return "free_completed"
        if action == "free_requested" and not requested:
            address = event.get("addr")
            last = recording.blocks.get(address) if type(address) is int else None
            requested = not (last and last.pending)
    return "free_requested" if requested else "free_completed"


def _pool_finder(recording: Recording) -> Callable[[int, int], PoolId] | None:
    """The pool of an address at an event's index, for versions whose events name none. None if there are no pools."""
    segments = sorted(recording.pool_segments)
    if not segments:
        return None
    starts = [segment.address for segment in segments]
    born = dict.fromkeys(starts, -1)  # Before its segment was made, an address belonged to some other.
    for index, event in enumerate(recording.events):
        match event:
            case {"action": "segment_alloc" | "segment_map", "addr": int(address)} if address in born:
                born[address] = index

    def find(address: int, index: int) -> PoolId:
        segment = segments[bisect_right(starts, address) - 1]
        inside = segment.address <= address < segment.address + segment.size
        return segment.pool if inside and index > born[segment.address] else GENERAL

    return find
