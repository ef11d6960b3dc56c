"""Runs a command so that signals, job control, descriptors and the exit status behave as if it ran alone."""

import contextlib
import errno
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

from pagewell._base.processes import die_with_parent

_SIGNALS = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
_JOB_STOPS = {signal.SIGTSTP, signal.SIGTTIN, signal.SIGTTOU}

# Inherits a mask that blocks every signal. Asked for one, it names the sender if that signal is pending.
_WITNESS = """
import _signal, os
while number := os.read(0, 1):
    info = _signal.sigtimedwait(number, 0)
    os.write(1, b"%d" % info.si_pid if info else b"-")
"""


class _Witness:
    """Tells a signal sent to our whole process group, which the command has had too, from one sent to us alone.

    The kernel does not say which it was, so an idle member of the group is asked whether it got the same one. Linux
    signals a group's newest member first, so the witness has it before we do.
    """

    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _WITNESS],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )

    def saw(self, info: signal.struct_siginfo) -> bool:
        assert self._process.stdin is not None and self._process.stdout is not None
        if info.si_signo == signal.SIGCONT:  # It may have been stopped with us, and could not answer.
            self._process.send_signal(signal.SIGCONT)
            return False
        try:
            self._process.stdin.write(bytes([info.si_signo]))
        except BrokenPipeError:
            return False
        return self._process.stdout.read(32) == b"%d" % info.si_pid

    def close(self) -> None:
        with self._process:
            self._process.kill()


class Child:
    """The command. It stays in our process group, so that it owns the terminal whenever the shell's job does."""

    def __init__(self, command: list[str], environment: dict[str, str]) -> None:
        """Raises OSError if the command cannot start. Signals stay blocked afterwards, and `wait` handles them."""
        parent = os.getpid()
        if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
            signal.signal(signal.SIGINT, signal.SIG_DFL)
        on_child = signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If it is ignored, the status is thrown away.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)

        def prepare() -> None:
            # SIGKILL is the one way to end us that cannot be passed on.
            die_with_parent()
            if os.getppid() != parent:
                os._exit(1)
            signal.signal(signal.SIGCHLD, on_child)
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

        def spawn(arguments: list[str]) -> subprocess.Popen[bytes]:
            return subprocess.Popen(arguments, env=environment, close_fds=False, preexec_fn=prepare)  # noqa: PLW1509

        try:
            self._process = spawn(command)
        except OSError as error:
            if error.errno != errno.ENOEXEC:
                raise
            self._process = spawn(["/bin/sh", "-c", 'exec "$@"', "sh", *command])  # A script with no #! line.
        self.pid = self._process.pid
        self._witness = _Witness()
        self._asked_to_stop = False
        _release_inherited_descriptors()

    def wait(self, seconds: float) -> int | None:
        """Waits for one signal, at most so long. Once the command has ended, gives its status (-N for signal N)."""
        info = signal.sigtimedwait(_SIGNALS, seconds)
        # Some Pythons return stale fields when we are stopped and continued past the time-out.
        if info is not None and info.si_signo in _SIGNALS - {signal.SIGCHLD} and info.si_pid != os.getpid():
            self._pass_on(info)
        status = self._reap()
        if status is None:
            return None
        if os.WIFSTOPPED(status):
            # The shell sees only us. But a bare SIGSTOP is undone by a SIGCONT to the command, which would not wake us.
            if os.WSTOPSIG(status) in _JOB_STOPS:
                _raise(os.WSTOPSIG(status))
            elif self._asked_to_stop:
                _raise(signal.SIGTSTP)
            return None
        self._witness.close()
        self._process.returncode = os.waitstatus_to_exitcode(status)
        return self._process.returncode

    def _reap(self) -> int | None:
        """Collects every child, since a container's first process inherits all orphans. Gives the command's news."""
        news = None
        with contextlib.suppress(ChildProcessError):  # None is left.
            while (found := os.waitpid(-1, os.WNOHANG | os.WUNTRACED))[0]:
                if found[0] == self.pid:
                    news = found[1]
        return news

    def _pass_on(self, info: signal.struct_siginfo) -> None:
        if info.si_signo in (signal.SIGTSTP, signal.SIGCONT):
            self._asked_to_stop = info.si_signo == signal.SIGTSTP
        if not self._witness.saw(info) or os.getpgid(self.pid) != os.getpgrp():
            with contextlib.suppress(PermissionError):  # It has become another user.
                os.kill(self.pid, info.si_signo)


def _release_inherited_descriptors() -> None:
    """So that the far end of a pipe notices when the command closes it. The summary still needs stderr."""
    with open(os.devnull, "r+b") as null:
        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with contextlib.suppress(OSError):  # The listing's own descriptor has closed.
                if descriptor != 2 and os.get_inheritable(descriptor):
                    os.dup2(null.fileno(), descriptor)


def _raise(number: int) -> None:
    """Has the signal take its default action on us."""
    if number != signal.SIGKILL:
        signal.signal(number, signal.SIG_DFL)
    signal.raise_signal(number)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {number})
    signal.pthread_sigmask(signal.SIG_BLOCK, {number})


def exit_as(status: int) -> NoReturn:
    """Ends as the command did. A shell abandons a script on Ctrl-C only if its child died of the signal."""
    if status >= 0:
        sys.exit(status)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Our core dump would replace the command's.
    _raise(-status)
    sys.exit(128 - status)  # A container's first process cannot kill itself.
