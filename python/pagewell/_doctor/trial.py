"""Runs a step in a child with a time limit: a sick driver or library may hang or crash whoever touches it."""

import contextlib
import faulthandler
import io
import os
import pickle
import resource
import signal
import sys
import time
from collections.abc import Callable, Iterable
from typing import Generic, NoReturn, TypeVar

from pagewell._base.processes import die_with_parent

SECONDS = 60.0

_SHOWN_OUTPUT = 600  # Bytes, from the end.

Result = TypeVar("Result")


class Trial(Generic[Result]):
    """Starts at once, so that several can run together. The doctor itself has no threads and starts no driver."""

    def __init__(self, step: Callable[[], Iterable[Result]], patience: float = 1) -> None:
        self._seconds = SECONDS * patience
        self._deadline = time.monotonic() + self._seconds
        # Files rather than pipes, which fill up, and which a child that cannot be killed would hold open.
        self._results = os.memfd_create("results")
        self._output = os.memfd_create("output")
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the status is thrown away.
        self._pid = os.fork()
        if self._pid == 0:
            self._work(step)

    def finish(self) -> tuple[list[Result], str | None]:
        """What the step yielded and, unless it reached its end, what stopped it."""
        status = self._wait()
        stream, output = io.BytesIO(_drain(self._results)), _drain(self._output)
        results = []
        with contextlib.suppress(EOFError, pickle.UnpicklingError):
            while True:
                results.append(pickle.load(stream))
        if status is None:
            return results, f"no answer within {self._seconds:g} s"
        words = output[-_SHOWN_OUTPUT:].decode(errors="replace").strip()
        if status < 0:
            return results, f"it crashed ({signal.strsignal(-status)}) {words}".strip()
        return results, (words or f"it exited with status {status}") if status else None

    def _wait(self) -> int | None:
        while not (ended := os.waitpid(self._pid, os.WNOHANG))[0]:
            if time.monotonic() > self._deadline:
                os.kill(self._pid, signal.SIGKILL)  # And no wait: it may be stuck in the kernel.
                return None
            time.sleep(0.01)
        return os.waitstatus_to_exitcode(ended[1])

    def _work(self, step: Callable[[], Iterable[Result]]) -> NoReturn:
        status = 1
        try:
            faulthandler.disable()
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            die_with_parent()
            os.dup2(self._output, 1)
            os.dup2(self._output, 2)
            sys.stdout = sys.stderr = io.StringIO()  # Python's warnings would crowd out the cause.
            for result in step():
                os.write(self._results, pickle.dumps(result))
            status = 0
        except BaseException as error:
            os.ftruncate(self._output, 0)
            os.pwrite(self._output, (str(error) or repr(error)).encode(errors="replace")[:_SHOWN_OUTPUT], 0)
        finally:
            os._exit(status)


def _drain(descriptor: int) -> bytes:
    with open(descriptor, "rb") as file:
        file.seek(0)
        return file.read()
