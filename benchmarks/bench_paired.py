"""One workload's step time over PyTorch's, as exactly as a short time allows.

Two processes start once, and each runs the program again and again from an empty cache. They take turns a step at a
time if the device holds both, and otherwise a run at a time.
"""

import contextlib
import gc
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import bench_streams
import torch
from bench_fixed_loop import COUNTERS
from bench_workloads import Run, counters, fit_together, measure, run_in_turns
from report import Report
from turns import ratio_of_totals

from pagewell._devices import nvml


def measure_repeatedly(
    workload: str,
    allocator: str,
    steps: int,
    repeats: int,
    *,
    by_step: bool,
    turn: Callable[[int], contextlib.AbstractContextManager[Any]],
) -> list[Run]:
    step_turn, run_turn = (turn, contextlib.nullcontext) if by_step else (contextlib.nullcontext, turn)
    runs = []
    for repeat in range(1, repeats + 1):  # Turn 0 would be taken by both at once.
        with run_turn(repeat):
            runs.append(measure(workload, allocator, steps, turn=step_turn))
            gc.collect()
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()
    return runs


def step_times(workload: str, allocator: str, repeats: int, *, players: int, turn: Any) -> list[float]:
    """For one of several processes on the first GPU. The shortest workload is repeated more."""
    [gpu, *_] = nvml.gpus()
    by_step = fit_together(workload, gpu.total, players)
    runs = measure_repeatedly(
        workload, allocator, 12, repeats * (4 if workload == "sft" else 1), by_step=by_step, turn=turn
    )
    return [step["seconds"] for run in runs for step in run["steps"][1:]]


def describe(runs: list[Run]) -> str:
    return "ms a step: " + ", ".join(f"{run['step_seconds'] * 1000:.2f}" for run in runs)


def section(report: Report, workloads: list[str], model_steps: int, repeats: int, device_bytes: int) -> None:
    for workload in workloads:
        steps = bench_streams.STEPS.get(workload, model_steps)
        by_step = fit_together(workload, device_bytes)
        cases = {
            allocator: partial(measure_repeatedly, workload, allocator, steps, repeats, by_step=by_step)
            for allocator in ("pagewell", "native")
        }
        if not (runs := run_in_turns(report, f"{workload} paired", cases, 60 + 5 * model_steps * repeats, describe)):
            continue
        ratio, error = ratio_of_totals(*([run["step_seconds"] for run in runs[allocator]] for allocator in cases))
        means = {name: statistics.mean(run[name] for run in runs["pagewell"]) for name in COUNTERS}
        figure = f"{ratio:.3f} x, a {'step' if by_step else 'run'} each in turn, with a standard error of {error:.3f}"
        most = 1.02 if workload in bench_streams.STEPS else 1.01
        report.target(
            f"{workload} paired", f"<= {most} x native", f"{figure}; a step: {counters(means)}", ratio <= most
        )
