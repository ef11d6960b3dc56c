"""What holds for examples/colocate.py on any device. The calling process must not have used CUDA."""

import contextlib
import dataclasses
import multiprocessing
import os
import re
import signal
import sys
import threading
from functools import partial
from pathlib import Path

import forking
import pytest
import torch
from actors import Actor

import pagewell
from pagewell._core import ledger, size_text

sys.path.append(str(Path(__file__).parents[2] / "examples"))
import colocate

TIMEOUT = {"cpu": 600, "cuda": 120}
ROUNDS = 10
LEAST_NEED = {"cpu": 1.5, "cuda": 1.2}  # Of the budget. The benchmark checks the GPU's full size.

# Far smaller than the example's own, since other tests share the GPU.
colocate.SETUPS["cuda"] = dataclasses.replace(
    colocate.SETUPS["cuda"], budget="3GiB", layers=8, hidden=1024, vocabulary=2000, batch=8, tokens=4, context=6144
)


def job(function, device):
    def apart():
        os.environ["PAGEWELL_STATE_DIR"] = os.path.abspath("state")
        torch.set_num_threads(1)
        return function(device)

    return forking.Job(apart, TIMEOUT[device])


def results(outcome):
    outcome.result()
    return re.findall(r"^round .*", outcome.output, re.MULTILINE)


def budget_of(device):
    return size_text.parse(colocate.SETUPS[device].budget.encode(), "the budget")


@contextlib.contextmanager
def held_together():
    """Gives a list that fills with what all processes hold."""
    seen, done = [], threading.Event()

    def watch():
        while not done.wait(0.005):
            seen.append(sum(entry["held"] for _, entries in ledger.read().values() for entry in entries))

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        yield seen
    finally:
        done.set()
        watcher.join()


def unpaused(device):
    colocate.main(["--device", device, "--no-pause"])


def paused(device):
    def launcher():
        yield colocate.main(["--device", device])

    actor = Actor(launcher)
    with held_together() as seen:
        actor()
    return max(seen)


def in_pid_namespaces(device):
    def side(role):
        colocate.ROLES[role](colocate.SETUPS[device], "socket")
        yield os.getpid()

    pagewell.install(device, budget=budget_of(device))
    sides = [Actor(partial(side, role), own_pids=True) for role in colocate.ROLES]
    for one in sides:
        one.start()
    return [one.result() for one in sides]


# Who dies, and during whose turn. Each is killed once at work and once paused, a round after the death before.
DEATHS = [("server", "server"), ("server", "trainer"), ("trainer", "server"), ("trainer", "trainer")]


def with_deaths(device):
    turns = [turn for death in DEATHS for turn in ((None, "server"), (None, "trainer"), death)]

    def deadly(step, role):
        def take_turn(*arguments, **options):
            Path(role).write_text(str(os.getpid()))
            done = len(list(Path().glob("turn-*")))
            if done < len(turns) and turns[done][1] == role:
                Path(f"turn-{done}").touch()
                if victim := turns[done][0]:
                    os.kill(int(Path(victim).read_text()), signal.SIGKILL)
            return step(*arguments, **options)

        return take_turn

    colocate.learn = deadly(colocate.learn, "trainer")
    colocate.Sampler.sample = deadly(colocate.Sampler.sample, "server")
    colocate.main(["--device", device])


def killed_at_the_end(device):
    def serve_and_die(setup, address):
        colocate.serve(setup, address)
        os.kill(os.getpid(), signal.SIGKILL)

    colocate.ROLES["server"] = serve_and_die
    colocate.LAST_WORDS = 1
    colocate.main(["--device", device, "--rounds", "1"])
    return multiprocessing.active_children()


def check_killed_at_the_end(outcome, expected, device):
    assert results(outcome) == expected[:1] and outcome.value == []


def on_a_file(device):
    Path("notes").write_text("kept")
    with pytest.raises(OSError, match="in use"):
        colocate.main(["--device", device, "--role", "server", "--socket", "notes"])
    return Path("notes").read_text()


def check_on_a_file(outcome, expected, device):
    assert outcome.result() == "kept"


def check_paused(outcome, expected, device):
    assert results(outcome) == expected and len({line.split(":")[1] for line in expected}) == ROUNDS
    needs = re.search(r"trainer needed (\d+) MiB and the server (\d+) MiB", outcome.output).groups()
    assert sum(map(int, needs)) * colocate.MIB >= LEAST_NEED[device] * budget_of(device)
    assert budget_of(device) / 2 < outcome.value <= budget_of(device)


def check_in_pid_namespaces(outcome, expected, device):
    assert results(outcome) == expected and outcome.value == [1, 1]


def check_with_deaths(outcome, expected, device):
    lines = results(outcome)
    started = re.findall(r"the (\w+) is pid", outcome.output)
    assert started == [*colocate.ROLES, *(victim for victim, _ in DEATHS)]
    # A new server changes nothing, and a new trainer starts again.
    assert lines[-ROUNDS:] == expected and len(lines) > ROUNDS and set(lines) == set(expected)
