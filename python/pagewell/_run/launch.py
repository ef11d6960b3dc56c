"""Starts the command with the boot folder on its path, watches it, and reports."""

import contextlib
import json
import os
import shutil
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NoReturn

from pagewell._base.processes import Family, marked_with, names_of, pids, run_folder_prefix
from pagewell._base.text import printable
from pagewell._run.child import Child, exit_as
from pagewell._run.options import Options, prepend
from pagewell._run.report import gather, summary

# The statuses of env, timeout and the shells.
_FAILED = 125
_NOT_EXECUTABLE = 126
_NOT_FOUND = 127
_USAGE = 2

_LOOK_SECONDS = 0.2
_GRACE_SECONDS = 2.0  # For a process that could not install the heap to end by itself.
_HELPER_SECONDS = 1.0  # For helpers that end when their parent does, such as multiprocessing's resource tracker.

_ESCAPED = (
    "it loaded PyTorch without the heap. Its Python skipped pagewell's start-up hook: it ran with -S, -E or -I, or "
    "its environment was replaced. Drop the flag, or pass on PYTHONPATH and the PAGEWELL_RUN_* variables."
)


class _RunError(Exception):
    def __init__(self, message: str, status: int = _FAILED) -> None:
        super().__init__(message)
        self.status = status


class _ReportFile:
    """Opened before the command starts, so that a bad path costs no run and a change of folder does not matter."""

    def __init__(self, path: Path) -> None:
        self._path = path.absolute()
        self._existed = os.path.lexists(path)
        try:
            self._file = path.open("a")
        except OSError as error:
            raise self._error(error) from None

    def abandon(self) -> None:
        if not self._existed:
            self._path.unlink(missing_ok=True)

    def clear(self) -> None:
        if self._path.parent in (Path("/dev"), Path("/dev/fd"), Path("/proc/self/fd")):
            return  # The shell has chosen whether that stream appends.
        with contextlib.suppress(OSError):  # A pipe or a terminal.
            self._file.truncate(0)

    def write(self, report: dict[str, Any]) -> None:
        try:
            if os.fstat(self._file.fileno()).st_nlink == 0:  # The command has emptied its output folder.
                self._path.parent.mkdir(parents=True, exist_ok=True)
                self._file = self._path.open("w")
            with self._file:
                self._file.write(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise self._error(error) from None

    def _error(self, error: OSError) -> _RunError:
        return _RunError(f"cannot write the report to '{self._path}': {error.strerror}. Give --report another path.")


def run(command: list[str], options: Options, report_path: Path | None) -> NoReturn:
    try:
        status = _run(command, _settings(options), _ReportFile(report_path) if report_path else None)
    except _RunError as error:
        _say(str(error))
        status = error.status
    exit_as(status)


def _settings(options: Options) -> dict[str, str]:
    try:
        return options.variables()
    except ValueError as error:
        raise _RunError(str(error), _USAGE) from None
    except (MemoryError, OSError, RuntimeError) as error:
        raise _RunError(str(error)) from None


def _run(command: list[str], settings: dict[str, str], report_file: _ReportFile | None) -> int:
    with tempfile.TemporaryDirectory(prefix=run_folder_prefix(os.getpid()), ignore_cleanup_errors=True) as name:
        folder = Path(name)
        earlier = pids()
        try:
            child = Child(command, _environment(folder) | settings)
        except OSError as error:
            if report_file:
                report_file.abandon()
            raise _start_error(command[0], error) from None
        if report_file:
            report_file.clear()
        family = Family(child.pid)
        status, failures = _supervise(child, family, folder)
        running = _outliving(family, folder, earlier)
        report = gather(folder, failures, status, running)
    for line in summary(report, ends_the_rest=os.getpid() == 1):
        _say(line)
    if report_file:
        report_file.write(report)
    return _FAILED if failures else status


def _environment(folder: Path) -> dict[str, str]:
    """How the command's processes find us. `_boot/sitecustomize.py` acts on it."""
    boot = str(Path(__file__).absolute().parents[1] / "_boot")
    return os.environ | {
        "PYTHONPATH": prepend(boot, "PYTHONPATH", os.pathsep),
        "PAGEWELL_RUN_BOOT": boot,
        "PAGEWELL_RUN_FOLDERS": prepend(str(folder), "PAGEWELL_RUN_FOLDERS", "\n"),
    }


def _start_error(program: str, error: OSError) -> _RunError:
    if program and not isinstance(error, FileNotFoundError):
        remedy = "Name a program, as in `pagewell run -- python train.py`, or make the file executable."
        return _RunError(f"cannot execute '{program}': {error.strerror}. {remedy}", _NOT_EXECUTABLE)
    if shutil.which(program):
        remedy = "Check its #! line, and that its lines do not end in CR LF."
        return _RunError(f"cannot execute '{program}': its interpreter was not found. {remedy}", _NOT_FOUND)
    remedy = "Give the program and each argument as separate words, as in `pagewell run -- python train.py`."
    return _RunError(f"command not found: '{program}'. {remedy}", _NOT_FOUND)


def _supervise(child: Child, family: Family, folder: Path) -> tuple[int, list[str]]:
    """Waits for the command, and ends it if any of its processes could not have the heap.

    Left alone, a launcher might restart that process for ever, or work for hours towards a certain failure.
    """
    escaped: list[int] = []
    deadline = None
    while (status := child.wait(_LOOK_SECONDS)) is None:
        if newly_escaped := family.find_escaped():
            escaped += newly_escaped
            family.terminate()
        elif deadline is None and any(folder.glob("*.failure")):
            deadline = time.monotonic() + _GRACE_SECONDS
        elif deadline is not None and time.monotonic() > deadline:
            family.terminate()
            deadline = float("inf")
    failures = [
        f"pid {path.stem} could not install the heap: {path.read_text('utf-8', 'replace')}"
        for path in sorted(folder.glob("*.failure"))
    ]
    return status, failures + [f"pid {pid} was stopped: {_ESCAPED}" for pid in escaped]


def _outliving(family: Family, folder: Path, earlier: set[int]) -> dict[int, str]:
    """The names of the command's processes that go on without it, by pid.

    A daemon may leave the family between two looks, but it keeps the environment, which names our folder.
    """
    deadline = time.monotonic() + _HELPER_SECONDS
    while True:
        running = names_of(family.members() | marked_with(os.fsencode(folder), pids() - earlier))
        if not running or time.monotonic() > deadline:
            return running
        time.sleep(0.02)


def _say(message: str) -> None:
    # Names and reasons come from the user's files: a terminal must not obey them.
    text = "\n".join(map(printable, message.split("\n")))
    if sys.stderr is not None:
        with contextlib.suppress(OSError):  # A closed stderr must not change the status.
            os.write(2, os.fsencode(f"pagewell: {text}\n"))
