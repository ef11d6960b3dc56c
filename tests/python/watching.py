"""Looks at this process, and waits for what other threads and processes do in their own time."""

import contextlib
import os
import resource
import time
from pathlib import Path

PATIENCE = 240  # Seconds. Only a failing test waits this long.


def eventually(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def despite_stalls(step, refusal):
    """pagewell waits 2 s for a neighbour, which a busy machine may hold up for longer. A quicker refusal stands."""

    def done():
        start = time.monotonic()
        try:
            step()
        except refusal:
            if time.monotonic() - start < 2:
                raise
            return False
        return True

    eventually(done)


def descriptors():
    return len(os.listdir("/proc/self/fd"))


def files_open_in(folder):
    found = []
    for link in Path("/proc/self/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):  # The listing's own descriptor.
            if os.readlink(link).startswith(f"{folder}/"):
                found.append(link)
    return found


def resident():
    """Leaves out the pages of files, which the kernel drops when other programs need the room."""
    _, pages, of_files, *_ = map(int, Path("/proc/self/statm").read_text().split())
    return (pages - of_files) * resource.getpagesize()
