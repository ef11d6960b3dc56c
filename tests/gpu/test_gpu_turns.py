"""Real programs take turns beside a ballast, and are paused from outside."""

import importlib.util
import os
import re
import sys
import time
from pathlib import Path

import driver_calls as cu
import pytest
import torch
import vllm_rig
from allocators import GiB
from gpu_support import RUN, command, side_by_side

import pagewell
from pagewell._monitor import usage

pytestmark = [
    pytest.mark.bare,
    pytest.mark.engine,
    pytest.mark.skipif("TEST_THROUGH_THE_GATE" not in os.environ, reason="needs the gate"),
]

PROGRAMS = Path(__file__).with_name("programs")
SECONDS = float(os.environ.get("TEST_TURNS_SECONDS", "180"))


def programs(gibibytes):
    found = {
        name: [sys.executable, PROGRAMS / f"with_{name}.py", str(gibibytes)]
        for name in ("torch", "cupy", "jax", "vllm")
        if importlib.util.find_spec(name)
    }
    return found | {"ranks": [*found["torch"], "ranks"]}


def results(log):
    return re.findall(r"result (-?[0-9a-f]+)", log)


def rounds_of(name):
    return len(results(Path(f"{name}.log").read_text()))


def processes():
    return [one for device in usage.snapshot()["devices"] for one in device["processes"]]


def plain(commands):
    return {f"{name}-alone": ["env", "XLA_PYTHON_CLIENT_PREALLOCATE=false", *words] for name, words in commands.items()}


def check(logs, names):
    for name in names:
        assert set(results(logs[name])) == set(results(logs[f"{name}-alone"])), name


def test_a_process_with_a_context_of_its_own_is_not_paged_out():
    pagewell.install("cuda")
    torch.ones(1, device="cuda")
    context = cu.made("cuCtxCreate", 0, 0, 0, 0)
    with pytest.raises(RuntimeError, match="context of its own"):
        pagewell.pause()
    cu.call("cuCtxDestroy", context)
    pagewell.pause()


@pytest.mark.alone
def test_programs_that_need_three_times_the_room_get_the_results_of_running_alone():
    vllm_rig.write_small_model(Path("model"))
    commands = programs(3)
    logs = side_by_side(plain(commands))
    cu.start()
    cu.made("cuMemAlloc", cu.memory()[0] - (5 + len(commands)) * GiB)  # A gibibyte each is for contexts and NCCL.
    began, seen = [], []

    def end_in_time():
        if not began and all(map(rounds_of, commands)):
            began.append(time.monotonic())
        if began and not seen and time.monotonic() > began[0] + SECONDS:
            seen.extend(processes())
            Path("end").touch()

    prefix = ["env", "UNTIL_FILE=end", *RUN, "--take-turns", "--slice", "0.1"]
    logs |= side_by_side(
        {name: [*prefix, "--name", name, "--", *words] for name, words in commands.items()}, end_in_time
    )
    for one in seen:
        print(one["name"], rounds_of(one["name"]), "rounds", one["peak_held_bytes"], one["held_bytes"], one["counters"])
    check(logs, commands)
    assert min(one["counters"]["switches"] for one in seen) >= SECONDS / 10
    assert not any("in host memory" in log for log in logs.values())


@pytest.mark.parametrize(
    ("name", "options"),
    [("ranks", []), ("ranks", ["--keep=disk"]), ("torch", ["--release"])],
    ids=["host", "disk", "release"],
)
def test_a_pause_from_outside_changes_no_result(name, options):
    commands = {name: programs(1)[name]}
    pauses = []

    def pause_after_each_round():
        if len(pauses) == 2:
            Path("end").touch()
        elif rounds_of(name) > max(pauses, default=0):
            pids = [str(one["pid"]) for one in processes()]
            paused = command("pause", *options, *pids)
            print(paused.stdout, paused.stderr)
            assert paused.returncode == 0 and not any(one["held_bytes"] for one in processes())
            pauses.append(rounds_of(name))
            resumed = command("resume", *pids)
            assert resumed.returncode == 0, resumed.stderr

    ours = {name: ["env", "UNTIL_FILE=end", *RUN, "--", *commands[name]]}
    check(side_by_side(plain(commands) | ours, pause_after_each_round), commands)
