"""`pagewell pause` and `resume`, and `pagewell.pause()` with no regions."""

import os
import random
import signal
import socket
import subprocess
import sys

import driver_calls as cu
import pytest
from cuda_double import MIB, block, needs_cuda_13, on_double, on_gate
from turns_support import PAGEWELL, machine_in
from watching import eventually

import pagewell
from pagewell._core import turns

pytestmark = needs_cuda_13

PLAIN = ["--all-memory"]


@pytest.fixture
def machine(tmp_path, monkeypatch):
    with machine_in(tmp_path, monkeypatch) as made:
        yield made


@pytest.mark.parametrize("keep", ["host", "disk"])
def test_gpu_calls_wait_and_cpu_threads_run_on(machine, keep):
    program = machine.start(130, PLAIN)
    held = program.top()["held_bytes"]
    assert f"pid {program.pid} is paused" in machine.pagewell("pause", program.run.pid, "--keep", keep)
    eventually(lambda: program.top()["state"] == "paused")
    assert [program.top()[f"{key}_bytes"] for key in ("held", "paged_out", "paused")] == [0, held, 0]
    files = [link for link in os.scandir(f"/proc/{program.pid}/fd") if str(machine.folder / "#") in os.readlink(link)]
    assert len(files) == (keep == "disk")
    assert program("forks()")
    program.start("intact()")
    machine.pagewell("pause", program.pid)
    assert not program.answers(0.2)
    assert "runs again" in machine.pagewell("resume", program.pid)
    assert program.result() and (program.counted("pauses"), program.counted("resumes")) == (1, 1)
    assert "is not paused" in machine.pagewell("resume", program.run.pid)


def test_a_pause_lends_the_budget_and_a_resume_waits_for_room(machine):
    first = machine.start(160, [*PLAIN, "--budget", "192MiB"])
    machine.pagewell("pause", first.pid)
    second = machine.start(192, PLAIN)
    refusal = machine.pagewell("resume", first.pid, status=1)
    assert "still paused" in refusal and f"pid {second.pid}" in refusal
    assert "still paused" in machine.pagewell("resume", first.pid, "--timeout", 0.2, status=1)
    assert first.top()["held_bytes"] == 0
    waiting = subprocess.Popen([*PAGEWELL, "resume", str(first.pid), "--timeout", "inf"], env=machine.environment)
    eventually(lambda: first.top()["state"] == "waiting")
    second("drop()")
    assert waiting.wait(120) == 0 and first("intact()")
    assert not second("take(128)")


def test_if_one_cannot_be_resumed_none_is(machine):
    both = machine.start(96, PLAIN), machine.start(96, PLAIN)
    machine.pagewell("pause", *(one.pid for one in both))
    machine.start(128, PLAIN)
    both[0].start("intact()")
    assert "still paused" in machine.pagewell("resume", *(one.pid for one in both), "--timeout", 0.5, status=1)
    eventually(lambda: [one.top()["held_bytes"] for one in both] == [0, 0])
    assert not both[0].answers(0)


def test_a_programs_own_pause_does_not_end_an_operators(machine):
    program = machine.start(32, PLAIN)
    machine.pagewell("pause", program.pid)
    program.start("__import__('pagewell').pause() or intact()")
    assert not program.answers(2)
    machine.pagewell("resume", program.pid)
    assert program.result()


def test_release_gives_up_the_context_where_the_driver_will(machine):
    program = machine.start(32, PLAIN)
    state = machine.folder / f"machine.{program.pid}"
    assert "released its context" in machine.pagewell("pause", "--release", program.pid) and state.read_text() == "2"
    machine.pagewell("resume", program.pid)
    assert state.read_text() == "0" and program("intact()")
    refusal = machine.pagewell("pause", "--release", program.pid, status=1, DOUBLE_FAULT="checkpoint")
    assert "keeps its context" in refusal and state.read_text() == "0"
    machine.pagewell("resume", program.pid)
    assert program("intact()")


def test_if_one_cannot_be_paused_none_is(machine):
    fine, broken = machine.start(32, PLAIN), machine.start(32, PLAIN, PAGEWELL_BACKUP_DIR="/proc/none")
    assert "backup file" in machine.pagewell("pause", "--keep", "disk", fine.pid, broken.pid, status=1)
    assert fine("intact()") and broken("intact()")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL, signal.SIGSTOP], ids=lambda number: number.name)
def test_a_pause_that_is_cut_short_holds_nothing_back(machine, number):
    program = machine.start(32, PLAIN)
    program("hang()")
    pausing = subprocess.Popen([*PAGEWELL, "pause", str(program.pid)], env=machine.environment)

    def held_back():
        program.start("step()")
        return not (program.answers(0.5) and program.result() is None)

    eventually(held_back)
    pausing.send_signal(number)
    assert program.result() is None
    program("unhang()")
    assert program("intact()")
    pausing.kill()
    pausing.wait()


def test_it_says_what_cannot_be_paused(machine):
    assert "there is no pid" in machine.pagewell("pause", 2**31 - 1, status=1)
    assert "--all-memory" in machine.pagewell("pause", machine.start(16, []).run.pid, status=1)
    stopped = machine.start(16, PLAIN)
    os.kill(stopped.pid, signal.SIGSTOP)
    assert "Continue it first" in machine.pagewell("pause", stopped.pid, status=1)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs to become another user")
def test_another_user_is_refused(machine):
    program = machine.start(16, PLAIN)
    script = f"import os; from pagewell._core import turns; os.setuid(65534); turns.pause([{program.pid}])"
    assert "another user's" in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    assert program("intact()")


def test_nonsense_on_the_socket_harms_nothing(machine):
    program, draw = machine.start(16, PLAIN), random.Random(0)
    name = f"\0pagewell-{os.stat('/proc/self/ns/pid').st_ino}-{program.pid}".ljust(108, "\0")
    for _ in range(60):
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as peer:
            peer.connect(name)
            sound = b"pagewell/1\0\0" + bytes([draw.randrange(7), 0, draw.randrange(2), 0]) + draw.randbytes(8)
            peer.send(draw.choice([sound, sound[: draw.randrange(1, 24)], draw.randbytes(draw.randrange(1, 3000))]))
            assert peer.recv(4096).startswith(b"pagewell/1")
    machine.pagewell("resume", program.pid)
    assert program("intact()")


def device_use():
    free, total = cu.memory()
    return total - free


@on_gate
def test_with_no_regions_the_process_pages_itself_out_until_it_resumes_or_works():
    pagewell.install("cuda")
    cu.start()
    tensor = block(100)
    cu.fill(tensor.data_ptr(), 7)
    for come_back in (pagewell.resume, lambda: cu.fill(tensor.data_ptr() + 64, 1)):
        pagewell.pause()
        pagewell.trim()
        assert device_use() == 0
        come_back()
        assert device_use() >= 100 * MIB and cu.read(tensor.data_ptr()) == {7}
    with pytest.warns(UserWarning, match="freed nothing"):
        pagewell.pause(discard=True)


@pytest.mark.skipif("TEST_THROUGH_THE_GATE" in os.environ, reason="needs a process with no gate")
@on_double
def test_without_the_gate_that_is_a_warning():
    pagewell.install("cuda")
    with pytest.warns(UserWarning, match="pagewell run"):
        pagewell.pause()


@on_gate
def test_paused_regions_stay_paused_and_shared_pages_stay():
    pagewell.install("cuda")
    cu.start()
    with pagewell.region("asleep"):
        asleep = block(64)
    shared, own = block(2), block(128)
    for value, tensor in enumerate((asleep, shared, own), 1):
        cu.fill(tensor.data_ptr(), value)
    pagewell.pause("asleep")
    with pagewell.publish("shared", {"tensor": shared}):
        _received, before = pagewell.attach("shared"), device_use()
        [paged] = turns.pause([os.getpid()])
        assert device_use() == paged.resident_bytes == 2 * MIB
        turns.resume([os.getpid()], 0)
    assert device_use() == before and pagewell.stats().regions["asleep"].paused
    assert [cu.read(tensor.data_ptr()) for tensor in (asleep, shared, own)] == [{1}, {2}, {3}]
