"""Finds the stacks whose memory grows with every step."""

from collections import Counter, defaultdict
from itertools import pairwise
from typing import NamedTuple

from pagewell._explain.history import History

_LEAST_STEPS_KEPT = 3  # A step's results often live on into the next, and a prefetched batch into the one after.
_LEAST_STEPS_LENGTHENED = 6  # Batches of random lengths seldom rise so evenly for so long.
_MOST_UNEVEN = 4


class Growth(NamedTuple):
    bytes_per_step: float
    bytes: int  # That it has come to.
    kind: str
    lengthens: bool  # A tensor is replaced by a longer one. Otherwise blocks pile up.
    freed_in: int | None = None  # The step in which most of the pile went, if the program then ran on.


def find(history: History, moments: list[int]) -> dict[int, Growth]:
    """By stack: what was growing in the steps that led up to any of `moments`."""
    starts = history.step_starts
    ends = {step: starts[following] for step, following in pairwise(starts)}
    outliving = defaultdict(list)  # Their own steps.
    for block, (step, died) in enumerate(zip(history.steps, history.died, strict=True)):
        if step in ends and died > ends[step]:
            outliving[history.stack_numbers[block]].append(block)
    found: dict[int, Growth] = {}
    for step in sorted({history.step_at(moment) for moment in moments} - {0}):
        for stack, blocks in outliving.items():
            growth = _piling_up(history, blocks, step) or _lengthening(history, blocks, step)
            if growth and (stack not in found or growth.bytes > found[stack].bytes):
                found[stack] = growth
    return found


def _piling_up(history: History, blocks: list[int], step: int) -> Growth | None:
    start = history.step_starts[step]
    kept = [block for block in blocks if history.born[block] < start < history.died[block]]
    births = sorted({history.steps[block] for block in kept})
    if len(births) < _LEAST_STEPS_KEPT:
        return None
    interval = (births[-1] - births[0]) / (len(births) - 1)
    if step - births[-1] > 2 * interval:
        return None  # It has stopped.
    size = sum(history.sizes[block] for block in kept)
    # A queue of fixed length lets go of as much as it takes.
    let_go = sum(
        history.sizes[block]
        for block in blocks
        if history.born[kept[0]] < history.died[block] <= start
        and history.died[block] > history.step_starts.get(history.steps[block] + 2, 0)
    )
    if 2 * let_go > size:
        return None
    last = sorted(history.died[block] for block in kept)[len(kept) // 2]
    freed_in = history.step_at(last) if last < history.step_starts[max(history.step_starts)] else None
    return Growth(size / len(births) / interval, size, history.kind_of(kept[-1]), False, freed_in)


def _lengthening(history: History, blocks: list[int], step: int) -> Growth | None:
    by_step: Counter[int] = Counter()
    for block in blocks:
        if step - _LEAST_STEPS_LENGTHENED <= history.steps[block] < step:
            by_step[history.steps[block]] += history.sizes[block]
    sizes = [by_step[one] for one in sorted(by_step)]
    rises = [after - before for before, after in pairwise(sizes)]
    if len(sizes) < _LEAST_STEPS_LENGTHENED or min(rises) <= 0 or max(rises) > _MOST_UNEVEN * min(rises):
        return None
    return Growth(sum(rises) / len(rises), sizes[-1], history.kind_of(blocks[-1]), lengthens=True)
