"""Child processes that cannot hang a test or outlive it."""

import contextlib
import os
import pty
import subprocess
import threading
from pathlib import Path

from watching import PATIENCE


def state(pid):
    """As `ps` shows it. A process that is gone counts as a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


@contextlib.contextmanager
def child(command, **options):
    """As `with Popen(...)`, which would wait for ever. This kills the child if the block fails or it does not end."""
    with subprocess.Popen(command, **options) as process:
        try:
            yield process
            if process.stdin:
                process.stdin.close()
            process.wait(PATIENCE)
        finally:
            process.kill()


class Terminal:
    """A pseudo-terminal to give children as `device`. It is read all the time, since a full one blocks its writers."""

    def __init__(self):
        self._ours, self.device = pty.openpty()
        self.shown = b""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):  # The last writer has closed it.
            while more := os.read(self._ours, 65536):
                self.shown += more

    def type(self, keys):
        os.write(self._ours, keys.encode())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        """Afterwards `shown` is complete."""
        os.close(self.device)
        self._reader.join(PATIENCE)
        assert not self._reader.is_alive(), "a process still has the terminal open"
        os.close(self._ours)
