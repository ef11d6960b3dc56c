"""From a snapshot to the holders of each device's memory."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from pagewell._explain import growth
from pagewell._explain.history import History, pair
from pagewell._explain.stacks import GRADIENTS, KINDS, OTHER, Frame, Place, Stack
from pagewell._explain.timeline import Timeline, draw
from pagewell._replay import Progress
from pagewell._replay.snapshot import recordings
from pagewell._replay.sources import Source

When = Literal["peak", "failure", "end"]

_MOST_FRAMES = 200
_MOST_REGIONS = 1000
_MOST_SERIES = 11


class Part(NamedTuple):
    """One line such as `trainer.train()` may hold nearly everything. The library's own lines then tell more."""

    via: Frame | None
    kind: str


_NO_PART = Part(None, OTHER)


@dataclass
class Holder:
    place: Place
    stack: Stack  # The one that holds most.
    bytes: int = 0
    blocks: int = 0
    largest_block: int = 0
    kinds: Counter[str] = field(default_factory=Counter)
    parts: Counter[Part] = field(default_factory=Counter)
    growth: float = 0  # Bytes a step.
    grown: int = 0  # What the growth has come to.
    growing_part: Part = _NO_PART  # The one that has grown most.
    lengthens: bool = False
    freed_in: int | None = None  # The step in which what it had piled up went.

    @property
    def kind(self) -> str:
        return self.kinds.most_common(1)[0][0] if self.kinds else self.stack.kind

    def figures(self) -> dict[str, Any]:
        return {
            "file": self.place.file,
            "line": self.place.line,
            "function": self.stack.function,
            "name": str(self.place),
            "bytes": self.bytes,
            "blocks": self.blocks,
            "largest_block_bytes": self.largest_block,
            "kind": self.kind,
            "kinds": dict(self.kinds.most_common()),
            "growth_bytes_per_step": round(self.growth),
            "parts": [
                {"via": via and via._asdict(), "kind": kind, "bytes": size}
                for (via, kind), size in self.parts.most_common()
            ],
            "stack": [frame._asdict() for frame in self.stack.frames[:_MOST_FRAMES]],
        }


class Failed(NamedTuple):
    """The last request that ran out of memory."""

    place: Place
    requested: int
    live: int


class Region(NamedTuple):
    tag: str
    live_bytes: int
    paused: bool


@dataclass
class Explanation:
    snapshot: str
    device: int
    device_name: str
    when: When
    step: int
    steps: int
    events: int
    live_bytes: int
    peak_live_bytes: int
    reserved_bytes: int | None  # At the end, by an allocator that is not pagewell.
    holders: list[Holder]  # The largest first.
    growing: list[Holder]  # The fastest first.
    failed: Failed | None
    trains: bool
    regions: list[Region]
    warnings: list[str]
    thinned: bool
    timeline: Timeline | None

    @property
    def kinds(self) -> dict[str, int]:
        return {kind: sum(holder.kinds[kind] for holder in self.holders) for kind in KINDS}


def explain(
    source: Source, progress: Progress = lambda stage, done: None, *, when: When = "peak", with_timeline: bool = False
) -> list[Explanation]:
    explanations = []
    for device, recording in recordings(source.data, source.size).items():
        history = pair(device, recording, progress)
        peak = history.totals.index(max(history.totals))
        failure = history.failures[-1] if history.failures else None
        moment = {"peak": peak, "end": history.end, "failure": failure.moment if failure else history.end}[when]
        holders = _holders_at(history, moment)
        growing = _add_growth(history, holders, [peak, history.end])
        ranked = sorted((one for one in holders.values() if one.blocks), key=lambda one: (-one.bytes, str(one.place)))
        drawn = dict.fromkeys(one.place for one in [*ranked[: _MOST_SERIES - 3], *growing, *ranked])
        explanations.append(
            Explanation(
                snapshot=source.name,
                device=device,
                device_name=recording.name or f"device {device}",
                when=when,
                step=history.step_at(moment),
                steps=history.step_at(history.end),
                events=history.end,
                live_bytes=history.totals[moment],
                peak_live_bytes=history.totals[peak],
                reserved_bytes=None if recording.name else recording.reserved,
                holders=ranked,
                growing=growing,
                failed=failure
                and Failed(history.stacks[failure.stack].place, failure.requested, history.totals[failure.moment]),
                trains=any(stack.kind == GRADIENTS for stack in history.stacks),
                regions=_regions(source.data, device),
                warnings=history.warnings + _caveats(history),
                thinned=recording.dropped_blocks > 0,
                timeline=draw(history, list(drawn)[:_MOST_SERIES], peak) if with_timeline else None,
            )
        )
    return explanations


def _holders_at(history: History, moment: int) -> dict[Place, Holder]:
    holders: dict[Place, Holder] = {}
    by_stack: Counter[int] = Counter()
    for block in history.live_at(moment):
        number, size = history.stack_numbers[block], history.sizes[block]
        stack = history.stacks[number]
        holder = holders.get(stack.place) or holders.setdefault(stack.place, Holder(stack.place, stack))
        holder.bytes += size
        holder.blocks += 1
        holder.largest_block = max(holder.largest_block, size)
        kind = history.kind_of(block)
        holder.kinds[kind] += size
        holder.parts[Part(stack.via, kind)] += size
        by_stack[number] += size
    for number, _ in reversed(by_stack.most_common()):
        holders[history.stacks[number].place].stack = history.stacks[number]
    return holders


def _add_growth(history: History, holders: dict[Place, Holder], moments: list[int]) -> list[Holder]:
    for number, found in sorted(growth.find(history, moments).items(), key=lambda item: item[1].bytes):
        stack = history.stacks[number]
        holder = holders.setdefault(stack.place, Holder(stack.place, stack))
        holder.growth += found.bytes_per_step
        holder.grown += found.bytes
        holder.growing_part = Part(stack.via, found.kind)
        holder.lengthens, holder.freed_in = found.lengthens, found.freed_in
    return sorted((holder for holder in holders.values() if holder.growth), key=lambda holder: -holder.growth)


def _regions(data: object, device: int) -> list[Region]:
    """A snapshot that was taken on pagewell has them among its annotations."""
    notes = data.get("external_annotations") if isinstance(data, dict) else None
    regions: list[Region] = []
    for note in notes if isinstance(notes, list) else []:
        match note:
            case {"name": "pagewell.region", "device": int(owner), "tag": str(tag), "live_bytes": str(live)}:
                if owner == device and len(live) < 20 and live.isdecimal() and len(regions) < _MOST_REGIONS:
                    regions.append(Region(tag[:200], int(live), note.get("stage") == "PAUSED"))
    return sorted(regions, key=lambda region: -region.live_bytes)


def _caveats(history: History) -> list[str]:
    if not any(stack.frames for stack in history.stacks):
        return [
            "The snapshot has no Python stacks, so no line is known. Record it with `pagewell run --explain`, or call "
            "torch.cuda.memory._record_memory_history() early in the program, and leave `context` as it is."
        ]
    if history.end <= 1:
        return ["There is next to no history, so this is the moment of the snapshot, and may not be the peak."]
    return []
