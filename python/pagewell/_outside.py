"""`pagewell pause` and `pagewell resume`."""

import os
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial

from pagewell._base.processes import Family, marked_with, pids, run_folder_prefix
from pagewell._base.text import printable, size_text
from pagewell._core import ledger, turns
from pagewell._devices import nvml

_CONTEXT_BYTES = 768 << 20


def pause(named: Sequence[int], to_disk: bool, release: bool) -> int:
    def act() -> bool:
        paused = turns.pause([one.pid for one in _find(named)], to_disk, release)
        for one in paused:
            stays = f" {size_text(one.resident_bytes)} is shared or not paged, and stays." if one.resident_bytes else ""
            print(f"pid {one.pid} is paused, with {size_text(one.out_bytes)} paged out.{stays}")
        return all([_attempt("release", partial(_release, one.pid)) for one in paused if release])  # noqa: C419

    return 0 if _attempt("pause", act) else 1


def resume(named: Sequence[int], timeout: float) -> int:
    deadline = time.monotonic() + timeout

    def act() -> bool:
        found = _find(named)
        for one in found:
            if one.released and _may_lack_contexts(one.pid):
                _await_room_for_contexts(one.pid, deadline)
                turns.restore_contexts(one.pid)
        turns.resume([one.pid for one in found if one.paused], max(deadline - time.monotonic(), 0))
        for one in found:
            outcome = f"runs again, with {size_text(one.out_bytes)} paged in" if one.paused else "is not paused"
            print(f"pid {one.pid} {outcome}.")
        return True

    return 0 if _attempt("resume", act) else 1


def _attempt(verb: str, action: Callable[[], bool]) -> bool:
    try:
        return action()
    except (LookupError, MemoryError, OSError, RuntimeError) as error:
        print(printable(f"pagewell: cannot {verb}: {error}."), file=sys.stderr)
        return False


def _find(named: Sequence[int]) -> list[turns.Paged]:
    """A process that uses no GPU itself, such as `run` or a shell, stands for those that it has started."""
    found: dict[int, turns.Paged] = {}
    for pid in named:
        if pid not in (everyone := pids()):
            raise LookupError(f"there is no pid {pid}. `pagewell top` lists the processes")
        if not (its := _answering({pid})):
            its = _answering(Family(pid).members() | marked_with(os.fsencode(run_folder_prefix(pid)), everyone))
        if not its:
            raise LookupError(
                f"neither pid {pid} nor any process that it started has GPU memory behind pagewell's gate. Start the "
                "program with `pagewell run`, and with --all-memory unless it uses PyTorch. If it is in a container, "
                "run this command there. Only the program itself can pause CPU tensors"
            )
        found |= {one.pid: one for one in its}
    return list(found.values())


def _answering(candidates: set[int]) -> list[turns.Paged]:
    return [one for pid in sorted(candidates) if (one := turns.look(pid))]


def _release(pid: int) -> bool:
    try:
        turns.release_contexts(pid)
    except RuntimeError as error:
        raise RuntimeError(f"pid {pid}: {error}. It stays paused, and keeps its context") from None
    print(f"pid {pid} has released its context.")
    return True


def _may_lack_contexts(pid: int) -> bool:
    try:
        return turns.lacks_contexts(pid)
    except RuntimeError:  # A driver that cannot tell has released nothing.
        return False


def _await_room_for_contexts(pid: int, deadline: float) -> None:
    """The driver does not promise that a restore which fails can be tried again."""
    its = {uuid for uuid, (_, entries) in ledger.read().items() if any(entry["pid"] == pid for entry in entries)}
    while full := [
        gpu for gpu in nvml.gpus() or [] if gpu.uuid in its and gpu.total - (gpu.used or 0) < _CONTEXT_BYTES
    ]:
        if time.monotonic() >= deadline:
            raise MemoryError(
                f"pid {pid}: {full[0].uuid} has no room for its context. It is still paused. Pause or end a "
                "neighbour, or give a timeout to wait for room"
            )
        time.sleep(0.1)
