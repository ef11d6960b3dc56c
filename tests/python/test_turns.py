"""`pagewell run --take-turns`, on a device that holds one program of 160 MiB and not two."""

import os
import signal
import struct
import subprocess
import time

import pytest
from cuda_double import MIB, needs_cuda_13
from turns_support import DEVICE_MIB, PAGEWELL, Program, machine_in
from watching import eventually

pytestmark = needs_cuda_13

QUICK = ("--take-turns", "--slice", "0.05")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    with machine_in(tmp_path, monkeypatch) as made:
        yield made


def test_programs_that_fit_together_are_left_alone(machine):
    both = machine.start(96), machine.start(96)
    for program in both:
        program.start("work(0.5) > 0 and intact()")
    assert [program.result() for program in both] == [True, True]
    assert [program.counted("moved_out_bytes") for program in both] == [0, 0]


def test_the_longest_idle_gives_just_enough_and_its_next_call_brings_it_back(machine):
    oldest, recent = machine.start(128), machine.start(64)
    eventually(lambda: recent.top()["state"] == "idle")
    newcomer = machine.start(96)
    eventually(lambda: oldest.top()["state"] == "paged out" and oldest.top()["paged_out_bytes"])
    assert oldest.top()["paged_out_bytes"] <= 96 * MIB and recent.counted("moved_out_bytes") == 0
    assert "(root, takes turns, paged out)" in machine.pagewell("top").replace(oldest.top()["user"], "root")
    assert oldest("forks()") and oldest("cu.memory()")[0] > 64 * MIB  # Neither needs its pages.
    assert oldest.top()["state"] == "paged out"

    assert oldest("intact()") and recent("intact()") and newcomer("intact()")
    assert oldest.counted("switches") >= 1 and oldest.counted("wait_seconds") > 0
    assert "pagewell_process_switches_total{" in machine.pagewell("metrics")


def test_what_could_never_fit_fails_and_pages_nobody_out(machine):
    outsider, neighbour = machine.start(128, ["--all-memory"]), machine.start(32)
    asker = machine.start(0)
    assert asker(f"cu.status('cuMemAlloc', ctypes.byref(ctypes.c_uint64()), {DEVICE_MIB - 48} * MIB)") == 2
    assert "the device is full" in asker.printed()
    assert outsider.counted("moved_out_bytes") == neighbour.counted("moved_out_bytes") == 0


def test_a_budget_is_a_cap_and_another_programs_is_still_reserved(machine):
    both = [machine.start(160, ["--take-turns", "--budget", "192MiB"]) for _ in range(2)]
    assert not both[1]("take(64)") and "budget of 192" in both[1].printed()
    assert both[0]("intact()") and both[0].top()["budget_bytes"] == 192 * MIB
    for program in both:
        program.run.stdin.close()
        program.run.wait()
    machine.start(0, ["--all-memory", "--budget", "192MiB"])("take(1)")
    assert not machine.start(0)("take(128)")


def test_a_context_waits_for_room_too(machine):
    first = machine.start(0)
    assert not first(f"take({DEVICE_MIB})") and not first("take(15)")
    assert first("cu.memory()")[0] < 8 * MIB
    assert machine.start(16)("intact()") and first("intact()")


def test_a_context_waits_for_a_stopped_neighbour_and_a_process_with_only_that_follows_its_command(machine):
    first = machine.start(0)
    assert not first(f"take({DEVICE_MIB})") and not first("take(15)")
    os.kill(first.pid, signal.SIGSTOP)
    launcher = Program(machine, ["--take-turns"], {})
    eventually(lambda: "this one waits" in launcher.printed())
    os.kill(first.pid, signal.SIGCONT)
    worker = machine.start(160, None, **launcher("dict(os.environ)"))
    assert first("drop() or take(160)")
    assert first("intact()") and worker("intact()") and "in host memory" not in first.printed()


def test_one_that_cannot_fit_holds_nobody_up(machine):
    large = machine.start(192)
    machine.pagewell("pause", large.pid)
    machine.start(128, ["--all-memory"])
    resuming = subprocess.Popen([*PAGEWELL, "resume", str(large.pid), "--timeout", "inf"], env=machine.environment)
    eventually(lambda: large.top()["state"] == "waiting")
    busy = machine.start(0)
    assert busy("work(1) >= 0 and take(64)")
    resuming.kill()
    resuming.wait()


def test_each_notebook_of_one_server_takes_its_own_turns(machine):
    first = machine.start(160, JPY_SESSION_NAME="a.ipynb")
    second = machine.start(160, None, **first("dict(os.environ)") | {"JPY_SESSION_NAME": "b.ipynb"})
    assert first("intact()") and second("intact()")


def test_five_busy_programs_share_a_third_of_the_room(machine):
    programs = [machine.start(168, QUICK) for _ in range(5)]
    for program in programs:
        program.start("work(15)")
    assert min(program.result() for program in programs) > 0
    assert min(program.counted("switches") for program in programs) >= 2
    assert all(program("intact()") for program in programs)
    assert not any("pagewell" in program.printed() for program in programs)


def test_an_occasional_request_does_not_wait_out_a_slice(machine):
    server = machine.start(160)
    trainer = machine.start(160, ["--take-turns", "--slice", "3600"])
    trainer.start("work(3600)")
    # On a starved machine a longer request may be cut off as idle, and a slow switch makes a short rest not count.
    for rest in (1, 6):
        eventually(lambda: (trainer.top()["state"], server.top()["state"]) == ("running", "paged out"))
        time.sleep(rest)
        assert server("cu.read(min(blocks)) == {blocks[min(blocks)][1]}")
    os.kill(trainer.pid, signal.SIGKILL)
    assert server("intact()")


def test_contents_go_to_disk_when_the_host_is_short(machine):
    first = machine.start(160, PAGEWELL_SWAP_LIMIT="2MiB")
    assert first("forks()")
    second = machine.start(224)
    assert any(str(machine.folder / "#") in os.readlink(link) for link in os.scandir(f"/proc/{first.pid}/fd"))
    assert first("forks() and intact()") and second("intact()") and first("intact()")


def test_with_no_room_on_the_disk_either_the_waiter_borrows_host_pages(machine):
    full = machine.start(160, prefix=["prlimit", f"--fsize={64 * MIB}"], PAGEWELL_SWAP_LIMIT="2MiB")
    waiter = machine.start(224)
    assert "cannot page this process out" in full.printed() and "in host memory" in waiter.printed()
    assert full("intact()") and waiter("intact()")


def test_a_damaged_file_fails_the_programs_calls_and_gives_no_wrong_byte(machine):
    first = machine.start(160, PAGEWELL_SWAP_LIMIT="2MiB")
    second = machine.start(224)
    [file] = [link for link in os.scandir(f"/proc/{first.pid}/fd") if str(machine.folder / "#") in os.readlink(link)]
    with open(file, "r+b") as backup:
        backup.write(b"\0" * 4096)
    assert first("cu.status('cuMemsetD8Async', min(blocks), 1, 1, 0)") == 4
    assert "damaged" in first.printed() and second("intact()")


def test_work_that_never_ends_is_left_to_run_and_borrowed_pages_are_repaid(machine):
    stuck = machine.start(160)
    stuck("hang()")
    waiter = machine.start(160)
    assert stuck.counted("moved_out_bytes") == 0 and stuck("step()") is None
    eventually(lambda: waiter.top()["spilled_bytes"] > 0)
    stuck("unhang()")
    eventually(lambda: waiter("work(0.2)") >= 0 and waiter.top()["spilled_bytes"] == 0)
    assert waiter("intact()") and stuck("intact()")


def test_pages_that_a_library_has_taken_a_handle_of_stay(machine):
    first = machine.start(0)
    mapped = first("(block := cu.made('cuMemAllocAsync', 96 * MIB, 0))")
    first("take(64)")
    assert first(f"cu.status('cuPointerSetAttribute', ctypes.byref(ctypes.c_int(1)), 6, {mapped})") == 0
    assert not machine.start(0)("take(224)")
    assert first.top()["held_bytes"] >= 96 * MIB


def test_a_program_that_is_paged_out_can_end(machine):
    first = machine.start(160)
    machine.start(224)
    first.run.stdin.close()
    assert first.run.wait(60) == 0


def test_a_deleted_board_is_made_again(machine):
    first, second = machine.start(160), machine.start(160)
    (machine.folder / "state/turns.v1").unlink()
    eventually((machine.folder / "state/turns.v1").exists)
    assert first("intact()") and second("intact()")


def start_ranks(machine, more=("int", "int")):
    """The second rank joins the first one's command, as a launcher's child would."""
    first = machine.start(80, QUICK)
    second = machine.start(80, None, **first("dict(os.environ)"))
    shared = machine.folder / "collectives"
    shared.write_bytes(bytes(24))
    for rank, program in enumerate((first, second)):
        program.start(f"in_step_with_a_peer('{shared}', {rank}, {more[rank]})")

    def finish():
        with shared.open("r+b") as file:
            last = max(struct.unpack("3q", file.read())) + 10
            file.seek(16)
            file.write(struct.pack("q", last))
        assert first.result() == second.result() == last
        assert first("intact()") and second("intact()")

    return (first, second), finish


@pytest.mark.parametrize("more", [("int", "int"), ("slow_kernels", "slow_kernels"), ("grow", "int")], ids="-".join)
def test_ranks_move_together_between_their_collectives(machine, more):
    ranks, finish = start_ranks(machine, more)
    other = machine.start(224, QUICK)
    other.start("work(3600)")
    eventually(lambda: min(rank.counted("switches") for rank in ranks) >= 8)
    os.kill(other.pid, signal.SIGKILL)
    finish()
    assert not any("host memory" in program.printed() for program in (*ranks, other))


def test_ranks_pause_together_too(machine):
    ranks, finish = start_ranks(machine, ("slow_kernels", "slow_kernels"))
    for _ in range(3):
        assert machine.pagewell("pause", *(rank.pid for rank in ranks)).count("is paused") == 2
        machine.pagewell("resume", *(rank.pid for rank in ranks))
    finish()


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--take-turns", "--no-gate"], "Drop --no-gate"),
        (["--slice", "1"], "goes with --take-turns"),
        (["--take-turns", "--slice", "nan"], "takes seconds"),
    ],
)
def test_options_that_make_no_sense_are_refused(machine, options, words):
    assert words in machine.pagewell("run", *options, "--", "true", status=2)
