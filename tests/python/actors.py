"""Real processes that a test drives step by step, and a relay that stands between two of them."""

import ctypes
import faulthandler
import multiprocessing
import os
import select
import signal
import socket
import subprocess
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from watching import PATIENCE

import pagewell

NEW_MOUNTS, NEW_USERS, NEW_PIDS = 0x20000, 0x10000000, 0x20000000
libc = ctypes.CDLL(None, use_errno=True)
_pipes = []  # An actor ends when its pipe closes, which is when the test's process does.


class Actor:
    """Runs the generator `body` in a forked child, up to its next `yield` at each call.

    The child makes the heap its allocator for `install`, if given. The test's own process must not have used CUDA.
    """

    def __init__(self, body, install=None, *, own_pids=False):
        self.pipe, theirs = multiprocessing.Pipe()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self.pipe.close()
                _die_with_parent()
                faulthandler.disable()  # Some are meant to crash.
                sys.modules["torch"].set_num_threads(1)
                if own_pids:
                    _enter_pid_namespace()
                if install:
                    pagewell.install(install)
                _act(body(), theirs)
            except BaseException:
                theirs.send((None, traceback.format_exc()))
            finally:
                os._exit(0)
        theirs.close()
        _pipes.append(self.pipe)

    def __call__(self, value=None):
        self.start(value)
        return self.result()

    def start(self, value=None):
        self.pipe.send(value)

    def result(self):
        assert self.pipe.poll(PATIENCE), "the process did not finish its step"
        value, failure = self.pipe.recv()
        assert failure is None, failure
        return value

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)
        self.wait()

    def wait(self):
        return os.waitstatus_to_exitcode(os.waitpid(self.pid, 0)[1])

    def stop(self):
        os.kill(self.pid, signal.SIGSTOP)
        os.waitpid(self.pid, os.WUNTRACED)

    def go_on(self):
        os.kill(self.pid, signal.SIGCONT)


def _act(steps, pipe):
    while True:
        value = pipe.recv()
        try:
            pipe.send((steps.send(value), None))
        except StopIteration as end:
            pipe.send((end.value, None))
            pipe.recv()  # What it has published stays.


def in_a_fork(work):
    """Starts `work` in a child, and returns a function that waits for what it returns."""

    def body():
        yield work()

    actor = Actor(body)
    actor.start()

    def result():
        value = actor.result()
        actor.kill()
        return value

    return result


def in_thread(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def _die_with_parent():
    set_death_signal = 1
    libc.prctl(set_death_signal, signal.SIGKILL)


def pid_namespaces_work():
    user = [] if os.geteuid() == 0 else ["--user", "--map-current-user", "--keep-caps"]
    try:
        return subprocess.run(["unshare", *user, "--pid", "--fork", "--mount-proc", "true"]).returncode == 0
    except FileNotFoundError:
        return False


def _enter_pid_namespace():
    user, group = os.geteuid(), os.getegid()
    assert libc.unshare(NEW_PIDS | NEW_MOUNTS | (NEW_USERS if user else 0)) == 0
    if user:
        for name, text in (("setgroups", "deny"), ("uid_map", f"{user} {user} 1"), ("gid_map", f"{group} {group} 1")):
            Path("/proc/self", name).write_text(text)
    if child := os.fork():
        os.waitpid(child, 0)
        os._exit(0)
    _die_with_parent()
    recursive_and_private = 0x4000 | 0x40000
    assert libc.mount(None, b"/", None, ctypes.c_ulong(recursive_and_private), None) == 0
    assert libc.mount(b"proc", b"/proc", b"proc", ctypes.c_ulong(0), None) == 0


def state_folder():
    return Path(os.environ["PAGEWELL_STATE_DIR"])


def connect(path):
    peer = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    peer.settimeout(PATIENCE)
    peer.connect(str(path))
    return peer


class Relay:
    """Takes the place of the only offer's socket, for one connection."""

    def __enter__(self):
        [offer] = state_folder().glob("offer-*")
        self.path = offer.resolve()
        self.real = self.path.rename(self.path.with_name("relayed"))
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.settimeout(PATIENCE)
        self.listener.bind(str(self.path))
        self.listener.listen()
        self.ends = []
        return self

    def __exit__(self, *exception):
        for one in (self.listener, *self.ends):
            one.close()
        self.real.rename(self.path)

    def forward(self, packets, to_publisher=bytes, to_receiver=bytes):
        """Passes on that many packets, or all until one side hangs up. The two functions may change them."""
        self.ends = self.ends or [self.listener.accept()[0], connect(self.real)]
        for _ in range(packets):
            source = select.select(self.ends, [], [], PATIENCE)[0][0]
            index = self.ends.index(source)
            try:
                data, passed, _, _ = socket.recv_fds(source, 1 << 16, 64)
                if not data:
                    return
                socket.send_fds(self.ends[1 - index], [(to_publisher, to_receiver)[index](data)], passed)
            except ConnectionError:
                continue  # What the other side said last may still be unread.
            for number in passed:
                os.close(number)
