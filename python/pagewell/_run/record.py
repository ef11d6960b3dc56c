"""Inside each process of `pagewell run`: keeps the process's figures in a file that `run` reads at the end.

A signal can end a process with no chance to write, so a thread samples the figures as it goes. Only that thread reads
the heap: if the heap's lock is stuck behind a hung device, the process can still exit.
"""

import _thread
import atexit
import contextlib
import json
import os
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from pagewell import _core
from pagewell._core import explain

_SAMPLE_SECONDS = 0.1
_FEWEST_SAMPLES = 10  # A few say nothing of most steps.
_LAST_SAMPLE_SECONDS = 20.0  # Only a heap that is stuck takes so long, however busy the machine.

Figures = dict[str, dict[str, int]]  # By device.


class _SpillShare:
    """Of the samples between which a heap allocated, those in which anything was in host memory."""

    def __init__(self) -> None:
        self._last = {"allocations": 0, "ever_spilled_bytes": 0}
        self._working = self._spilling = 0

    def percent(self, stats: dict[str, int]) -> int:
        if stats["allocations"] != self._last["allocations"]:
            self._working += 1
            self._spilling += bool(
                stats["spilled_bytes"] or stats["ever_spilled_bytes"] != self._last["ever_spilled_bytes"]
            )
        self._last = stats
        return 100 * self._spilling // max(self._working, _FEWEST_SAMPLES)


def _read_figures(shares: defaultdict[tuple[str, int], _SpillShare]) -> Figures:
    figures = {}
    for kind, index in _core.devices():
        stats = _core.stats(kind, index)
        figures[kind if kind == "cpu" else f"{kind}:{index}"] = {
            "peak_live_bytes": stats["highest_live_bytes"],
            "peak_held_bytes": stats["highest_held_bytes"],
            "peak_spilled_bytes": stats["peak_spilled_bytes"],
            "spilling_percent": shares[kind, index].percent(stats),
            "driver_calls": stats["driver_calls"],
            "oom_events": explain.out_of_memory_count(kind, index),
        }
    return figures


def _without_inherited(figures: Figures, inherited: Figures) -> Figures:
    """A forked child starts with its parent's counts. They are its own only once it passes them."""
    own = {}
    for device, now in figures.items():
        before = inherited.get(device)
        if before is None:
            own[device] = now
        elif now["peak_live_bytes"] > before["peak_live_bytes"] or now["oom_events"] > before["oom_events"]:
            own[device] = now | {count: now[count] - before[count] for count in ("driver_calls", "oom_events")}
    return own


class _Recorder:
    def __init__(self, folders: list[str], inherited: Figures | None) -> None:
        self._pid = os.getpid()
        self._folders = folders
        self._inherited = inherited
        self._name = f"{self._pid}-{os.urandom(4).hex()}"  # Pids recur.
        self._written: object = None
        # Bare locks and a bare thread: the program does not see them in `threading`, or wait for them at exit.
        self._running = _thread.allocate_lock()
        self._sampling = _thread.allocate_lock()
        self._running.acquire()
        self._sampling.acquire()
        if inherited is None:
            self._write({}, complete=False)
        _thread.start_new_thread(self._sample, ())

    def finish(self) -> None:
        if self._pid == os.getpid() and self._running.locked():
            self._running.release()
            self._sampling.acquire(timeout=_LAST_SAMPLE_SECONDS)

    def _sample(self) -> None:
        finished = False
        shares: defaultdict[tuple[str, int], _SpillShare] = defaultdict(_SpillShare)
        while not finished:
            finished = self._running.acquire(timeout=_SAMPLE_SECONDS)
            figures = _without_inherited(_read_figures(shares), self._inherited or {})
            if figures or self._inherited is None:
                self._write(figures, complete=finished)
        self._sampling.release()

    def _write(self, figures: Figures, *, complete: bool) -> None:
        record = {"pid": self._pid, "complete": complete, "devices": figures}
        if record == self._written:
            return
        self._written = record
        for folder in self._folders:
            with contextlib.suppress(OSError):  # This process may outlive `run`.
                draft = Path(folder, f"{self._name}.draft")
                draft.write_text(json.dumps(record))
                draft.replace(draft.with_suffix(".json"))


_recorder: _Recorder | None = None
_real_exit = os._exit
_last_words: list[Callable[[], None]] = []


def start(folders: list[str]) -> None:
    """Records this process and every child that it forks."""
    global _recorder
    if _recorder is not None or not folders:
        return
    _recorder = _Recorder(folders, None)

    def restart() -> None:
        global _recorder
        _recorder = _Recorder(folders, _read_figures(defaultdict(_SpillShare)))

    os.register_at_fork(after_in_child=restart)
    atexit.register(_finish)
    os._exit = _exit  # How multiprocessing ends its children, skipping atexit.


def at_exit(function: Callable[[], None]) -> None:
    """Unlike `atexit`, this covers `os._exit` too."""
    _last_words.append(function)


def _finish() -> None:
    assert _recorder is not None
    _recorder.finish()
    for function in _last_words:
        function()


def _exit(status: int) -> NoReturn:
    try:
        _finish()
    finally:
        _real_exit(status)
