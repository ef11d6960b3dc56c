"""Two model servers that do not fit one GPU together, first as they are and then with `pagewell run --take-turns`."""

import argparse
import contextlib
import json
import subprocess
import sys
import threading
import time
from pathlib import Path
from typing import Any

from pagewell._devices import presence
from pagewell._monitor import usage

GIB = 2**30
PAGEWELL = [sys.executable, "-m", "pagewell"]
NAMES = "chat", "code"


class Model:
    """A demo_model.py, under `pagewell run` if there are `options` for that."""

    def __init__(self, *options: str) -> None:
        command = [sys.executable, str(Path(__file__).with_name("demo_model.py"))]
        self.process = subprocess.Popen(
            [*PAGEWELL, "run", *options, "--", *command] if options else command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def start(self, name: str, argument: float) -> None:
        print(name, argument, file=self.process.stdin, flush=True)

    def result(self) -> Any:
        assert self.process.stdout and self.process.stderr
        if line := self.process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(self.process.stderr.read().strip().splitlines()[-1])

    def __call__(self, name: str, argument: float) -> Any:
        self.start(name, argument)
        return self.result()

    def timed(self, name: str, argument: float) -> tuple[Any, float]:
        start = time.monotonic()
        return self(name, argument), time.monotonic() - start

    def close(self) -> None:
        if self.process.returncode is None:
            self.process.communicate()


def sample(samples: list[tuple[float, dict[str, int]]], done: threading.Event) -> None:
    while not done.wait(0.02):
        listed = [one for device in usage.snapshot()["devices"] for one in device["processes"]]
        samples.append((time.monotonic(), {one["name"]: one["held_bytes"] for one in listed}))


def draw(
    path: Path, samples: list[tuple[float, dict[str, int]]], requests: list[tuple[float, str]], room: float
) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes, zero = figure.subplots(), samples[0][0]
    layers = [[held.get(name, 0) / GIB for _, held in samples] for name in NAMES]
    axes.stackplot([moment - zero for moment, _ in samples], *layers, labels=NAMES, colors=["#4477aa", "#ee9944"])
    axes.axhline(room, color="black", linestyle="--", linewidth=1, label="room on the GPU")
    for moment, name in requests:
        axes.annotate(
            f"request\nto {name}",
            (moment - zero, room),
            (0, 14),
            textcoords="offset points",
            ha="center",
            fontsize=8,
            arrowprops={"arrowstyle": "->"},
        )
    axes.set(xlabel="seconds", ylabel="GiB on the GPU", xlim=(0, samples[-1][0] - zero), ylim=(0, 1.4 * room))
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path, dpi=120)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gibibytes", type=float, default=4, help="of each model")
    parser.add_argument("--plot", type=Path, help="where to draw the turns")
    args = parser.parse_args(arguments)
    if not presence.has_gpu():
        parser.error("it needs an NVIDIA GPU. demo.py runs without one")
    room = args.gibibytes + 0.5
    with contextlib.ExitStack() as stack:
        first, second = (stack.enter_context(contextlib.closing(Model())) for _ in range(2))
        servers = {
            name: stack.enter_context(contextlib.closing(Model("--take-turns", "--name", name))) for name in NAMES
        }
        ballast = stack.enter_context(contextlib.closing(Model()))
        for model in (first, second, *servers.values()):
            model("answer", 1)  # The contexts take their memory now.
        ballast("fill_all_but", room)
        print(f"Two servers of {args.gibibytes:g} GiB, on a GPU with {room:g} GiB free.\n")
        first("load", args.gibibytes)
        expected = first("answer", 1)
        try:
            second("load", args.gibibytes)
        except RuntimeError as error:
            print(f"Without pagewell the second dies: {str(error).partition('. ')[0]}.\n")
        first.close()
        ballast("fill_all_but", room)

        print("With `pagewell run --take-turns`:")
        for server in servers.values():
            server("load", args.gibibytes)
        for server in servers.values():
            server("answer", 1)
        samples, requests, done = [], [], threading.Event()
        sampler = threading.Thread(target=sample, args=(samples, done), daemon=True)
        sampler.start()
        for name in NAMES * 2:
            time.sleep(1)
            requests.append((time.monotonic(), name))
            answer, seconds = servers[name].timed("answer", 1)
            if answer != expected:
                raise SystemExit(f"{name} answered {answer}, and {expected} without pagewell.")
            print(f"  {name} gives the same answer, after {seconds:.2f} s")
        time.sleep(1)
        done.set()
        sampler.join()
        print()
        print(subprocess.check_output([*PAGEWELL, "top"], text=True))
    if args.plot:
        draw(args.plot, samples, requests, room)


if __name__ == "__main__":
    main()
