"""Real processes under `pagewell run`, on one small device of the driver's double."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
from pathlib import Path

from cuda_double import libcuda
from watching import PATIENCE

from pagewell._monitor import usage

PAGEWELL = [sys.executable, "-m", "pagewell"]
DEVICE_MIB = 288


class Program:
    """A turns_program.py. Calling it with an expression gives the value."""

    def __init__(self, machine, options, environment, prefix=()):
        self.log = machine.folder / f"{len(machine.programs)}.log"
        command = [*prefix, sys.executable, "-u", Path(__file__).with_name("turns_program.py")]
        with self.log.open("w") as log:
            self.run = subprocess.Popen(
                command if options is None else [*PAGEWELL, "run", *options, "--", *command],
                env=machine.environment | environment,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
                start_new_session=True,
            )
        machine.programs.append(self)
        self.pid = self.result()

    def start(self, expression):
        self.run.stdin.write(f"{expression}\n".encode())

    def answers(self, seconds):
        return bool(select.select([self.run.stdout], [], [], seconds)[0])

    def result(self):
        line = self.run.stdout.readline() if self.answers(PATIENCE) else b""
        assert line, f"no answer: {self.printed()}"
        return json.loads(line)

    def __call__(self, expression):
        self.start(expression)
        return self.result()

    def printed(self):
        return self.log.read_text()

    def top(self):
        listed = [one for device in usage.snapshot()["devices"] for one in device["processes"]]
        return next(one for one in listed if one["pid"] == self.pid)

    def counted(self, name):
        return self.top()["counters"][name]


class Machine:
    def __init__(self, folder):
        self.folder = folder
        self.programs = []
        self.environment = {name: value for name, value in os.environ.items() if name != "CUDA_VISIBLE_DEVICES"} | {
            "LD_LIBRARY_PATH": str(libcuda().parent),
            "DOUBLE_MACHINE": str(folder / "machine"),
            "DOUBLE_MEMORY_MIB": str(DEVICE_MIB),
            "PAGEWELL_BACKUP_DIR": str(folder),
        }

    def start(self, mib, options=("--take-turns",), prefix=(), **environment):
        program = Program(self, options, environment, prefix)
        assert program(f"take({mib})"), program.printed()
        return program

    def pagewell(self, *arguments, status=0, **environment):
        words = [*PAGEWELL, *map(str, arguments)]
        result = subprocess.run(words, env=self.environment | environment, capture_output=True, text=True)
        assert result.returncode == status, result.stderr
        return result.stdout + result.stderr

    def close(self):
        for program in self.programs:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(program.run.pid, signal.SIGKILL)
            with program.run:
                pass  # That closes its pipes and waits for it.


@contextlib.contextmanager
def machine_in(folder, monkeypatch):
    monkeypatch.setenv("PAGEWELL_STATE_DIR", str(folder / "state"))
    with contextlib.closing(Machine(folder)) as machine:
        yield machine
