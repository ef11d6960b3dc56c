"""What the gate costs a start-up, a launch and a workload's step. Exits with 1 if a target is missed.

The gate has to be loaded before PyTorch, so only the children import that. The start-up needs a driver but no GPU.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import forking
from report import Report
from turns import Turns, ratio_of_totals

import pagewell
from pagewell import _gate as gate

SECTIONS = "startup", "launch", "steps"
LAUNCHES = 1_000
TIMEOUT = 600


def startup(report: Report, rounds: int) -> None:
    def seconds(option: list[str]) -> float:
        program = [sys.executable, "-c", "import ctypes; ctypes.CDLL('libcuda.so.1').cuInit(0)"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "pagewell", "run", *option, "--", *program], check=True, capture_output=True
        )
        return time.perf_counter() - start

    seconds(["--gate"])
    added = 1000 * statistics.median(seconds(["--gate"]) - seconds(["--no-gate"]) for _ in range(rounds))
    report.target("start-up", "<= 50 ms more", f"{added:.0f} ms more", added <= 50)


def launches(case: str, rounds: int, turn: Any) -> list[float]:
    pagewell.install("cuda", gate=case != "without")
    import torch

    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})  # Cores differ by more than the gate costs.
    with pagewell.region("weights"):
        _weights = [torch.empty(2**20, device="cuda") for _ in range(300)]
    if case == "paused":
        pagewell.pause()
    counter, seconds = torch.zeros(1, device="cuda"), []
    for number in range(rounds + 1):
        with turn(number):
            start = time.perf_counter()
            for _ in range(LAUNCHES):
                counter.add_(1)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    return seconds[1:]


def steps(workload: str, case: str, rounds: int, turn: Any) -> list[float]:
    if case == "with":
        gate.load()
    import bench_paired

    return bench_paired.step_times(workload, "pagewell" if case == "with" else "native", rounds, players=2, turn=turn)


def compare(
    report: Report, name: str, measure: Callable[..., list[float]], rounds: int, most: dict[str, float]
) -> None:
    """Sets each case of `most` beside the case "without"."""
    cases = ["without", *most]
    turns = Turns(len(cases), TIMEOUT)
    jobs = {
        case: forking.Job(partial(measure, case, rounds, partial(turns.take, player)), TIMEOUT)
        for player, case in enumerate(cases)
    }
    outcomes = dict(forking.run_all(jobs, len(jobs)))
    runs = {case: report.case(f"{name} {case}", outcomes[case], lambda times: f"{sum(times):.3f} s") for case in cases}
    for case in most if all(runs.values()) else ():
        ratio, error = ratio_of_totals(runs[case], runs["without"])
        figure = f"{ratio:.3f} x, with a standard error of {error:.3f}"
        report.target(f"{name}, {case}", f"<= {most[case]} x", figure, ratio <= most[case])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, action="append")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--output", type=Path, default=Path("build/bench/gate.json"))
    options = parser.parse_args()
    sections = options.only or SECTIONS
    report = Report(options.output, {"driver": str(gate.find_driver())})
    if "startup" in sections:
        startup(report, 5 * options.repeats)
    if "launch" in sections:
        compare(report, "a launch", launches, 60 * options.repeats, {"with": 1.02, "paused": 1.1})
    for workload in ("sft", "moe", "generate") if "steps" in sections else ():
        compare(report, workload, partial(steps, workload), options.repeats, {"with": 1.01})
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
