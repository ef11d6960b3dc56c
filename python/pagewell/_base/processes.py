"""Finds the processes of a command: all of them, those that load PyTorch without pagewell, and those that outlive it.

Nothing of ours runs in a process started by `python -S` or with an emptied environment, so only a look from outside
can tell. Importing PyTorch takes several times as long as the pause between looks.
"""

import contextlib
import ctypes
import os
import signal
from pathlib import Path

_PR_SET_PDEATHSIG = 1
_prctl = ctypes.CDLL(None).prctl  # Before any fork, after which the loader may be locked.


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))


def _read(pid: int, name: str) -> bytes:
    try:
        return Path(f"/proc/{pid}/{name}").read_bytes()
    except OSError:  # It has ended, or is another user's.
        return b""


def _status(pid: int) -> list[bytes]:
    """The fields of `stat` that follow the name: the state, the parent and so on."""
    return _read(pid, "stat").rpartition(b")")[2].split()


def _parent(pid: int) -> int:
    fields = _status(pid)
    return int(fields[1]) if fields else 0


def pids() -> set[int]:
    return {int(name) for name in os.listdir("/proc") if name.isdigit()}


def run_folder_prefix(pid: int) -> str:
    """The start of the name of a `run`'s folder, which its command's processes have in their environment."""
    return f"pagewell-run-{pid}-"


def marked_with(text: bytes, candidates: set[int]) -> set[int]:
    """Those that were started with `text` in their environment."""
    return {pid for pid in candidates if text in _read(pid, "environ")}


def names_of(candidates: set[int]) -> dict[int, str]:
    """Leaves out those that have ended, whether or not they have been reaped."""
    living = (pid for pid in sorted(candidates) if _status(pid)[:1] not in ([], [b"Z"], [b"X"]))
    return {pid: _read(pid, "comm").decode(errors="replace").removesuffix("\n") for pid in living}


def _runs_pytorch(maps: bytes) -> bool:
    """Linkers and debuggers map the library too, but only as data."""
    return any(b" r-xp " in line for line in maps.splitlines() if b"/libtorch_python.so" in line)


def _lacks_heap(maps: bytes) -> bool:
    return _runs_pytorch(maps) and b"/libpagewell.so" not in maps


class Family:
    """A process and its descendants. One that has been seen stays a member after its parent ends."""

    def __init__(self, root: int) -> None:
        self._members = [root]  # Each comes after its parent.
        self._seen = {root}
        self._settled: set[int] = set()  # Not read again: the maps of a process on a GPU are long.

    def find_escaped(self) -> list[int]:
        """The members newly found with PyTorch loaded and pagewell not."""
        self._refresh()
        escaped = []
        for pid in set(self._members) - self._settled:
            maps = _read(pid, "maps")
            if _lacks_heap(maps):
                if _lacks_heap(_read(pid, "maps")):  # The first reading is cut short if the process ends during it.
                    escaped.append(pid)
                    self._settled.add(pid)
            elif _runs_pytorch(maps):
                self._settled.add(pid)
        return escaped

    def members(self) -> set[int]:
        self._refresh()
        return set(self._members)

    def terminate(self) -> None:
        """Parents go first: one that saw its child end would carry on with its next step."""
        self._refresh()
        for pid in self._members:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGTERM)

    def _refresh(self) -> None:
        alive = pids()
        parents = {pid: _parent(pid) for pid in alive - self._seen}
        self._seen = alive
        self._members = [pid for pid in self._members if pid in alive]
        self._settled &= alive
        while born := {pid for pid, parent in parents.items() if parent in self._members} - set(self._members):
            self._members += born
