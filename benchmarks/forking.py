"""Runs functions in forked children, for the benchmarks and the GPU tests.

A process chooses its allocator once, and importing PyTorch takes seconds. So one parent imports everything and never
touches CUDA, and each case gets a child of its own.
"""

import contextlib
import faulthandler
import os
import pickle
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from pagewell._base.processes import die_with_parent


@dataclass(frozen=True)
class Job:
    function: Callable[[], Any]
    timeout: int  # Seconds.
    weight: float = 1  # Its share of `run_all`'s capacity. A job heavier than that runs alone.


@dataclass(frozen=True)
class Outcome:
    value: Any
    error: str | None  # A traceback, or how the child died.
    output: str
    seconds: float

    def result(self) -> Any:
        if self.error:
            raise RuntimeError(f"a child process failed:\n{self.error}\n{self.output}")
        return self.value


class _Child:
    """Runs a job in an empty folder, as the leader of a process group."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self.folder = tempfile.TemporaryDirectory(prefix="pagewell-", ignore_cleanup_errors=True)
        self.log = Path(self.folder.name, ".log")
        self.answer = Path(self.folder.name, ".answer")
        self.log.touch()
        self.started = time.monotonic()
        sys.stdout.flush()
        sys.stderr.flush()
        self.pid = os.fork()
        if self.pid == 0:
            self._live()
        os.setpgid(self.pid, self.pid)

    def _live(self) -> NoReturn:
        try:
            os.setpgid(0, 0)
            # Or a killed run would leave its cases on the GPU, to spoil the next one.
            die_with_parent()
            os.chdir(self.folder.name)
            sys.stdout = sys.stderr = log = self.log.open("a", buffering=1)
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
            faulthandler.enable(log)
            # The alarm prints every thread's stack and then kills, even if the child hangs holding the GIL.
            faulthandler.unregister(signal.SIGALRM)
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            faulthandler.register(signal.SIGALRM, log, chain=True)
            signal.alarm(self.job.timeout)
            try:
                answer = pickle.dumps((self.job.function(), None))
            except BaseException:
                answer = pickle.dumps((None, traceback.format_exc()))
            self.answer.write_bytes(answer)
            log.flush()
            os._exit(0)
        finally:
            os._exit(1)

    def has_ended(self) -> bool:
        # It stays a zombie, so that no other process can take its number before `collect` kills the group.
        return os.waitid(os.P_PID, self.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT) is not None

    def collect(self) -> Outcome:
        """Ends the child and whatever it left running."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        status = os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])
        with self.folder:
            if status == 0 and self.answer.exists():
                value, error = pickle.loads(self.answer.read_bytes())
            elif status == -signal.SIGALRM:
                value, error = None, f"timed out after {self.job.timeout} s"
            elif status < 0:
                value, error = None, f"killed by {signal.Signals(-status).name}"
            else:
                value, error = None, f"exited early with status {status}"
            return Outcome(value, error, self.log.read_text(errors="replace"), time.monotonic() - self.started)


def run_all(jobs: Mapping[Hashable, Job], capacity: float) -> Iterator[tuple[Any, Outcome]]:
    """Starts each job, in order, once there is room, and yields outcomes as they come. Closing it kills the rest."""
    waiting = dict(jobs)
    running: dict[Hashable, _Child] = {}
    try:
        while waiting or running:
            for key, job in list(waiting.items()):
                if not running or job.weight + sum(child.job.weight for child in running.values()) <= capacity:
                    running[key] = _Child(waiting.pop(key))
            while not (ended := [key for key, child in running.items() if child.has_ended()]):
                time.sleep(0.02)
            for key in ended:
                yield key, running.pop(key).collect()
    finally:
        for child in running.values():
            child.collect()


def run(function: Callable[[], Any], timeout: int) -> Outcome:
    [(_, outcome)] = run_all({None: Job(function, timeout)}, capacity=1)
    return outcome
