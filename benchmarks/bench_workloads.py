"""Memory, speed and results of the programs in models.py, on each allocator."""

import importlib
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import allocators
import forking
import models
import torch
from allocators import GiB, MiB
from bench_fixed_loop import COUNTERS
from report import Report

# The first run may fill the driver's cache of compiled kernels for the rest, so pagewell takes that handicap. It also
# finds the live bytes that "capped" needs.
CASES = ("pagewell", "native", "capped", "expandable")

# What a process takes of the device at 12 steps, generously, for deciding which untimed runs may overlap.
DEVICE_GIB = {
    "sft": {"native": 64, "pagewell": 44},
    "moe": {"native": 40, "pagewell": 29},
    "generate": {"native": 42, "pagewell": 27},
}

Run = dict[str, Any]


def import_models() -> None:
    for name in ("auto.modeling_auto", "llama.modeling_llama", "qwen3_moe.modeling_qwen3_moe"):
        importlib.import_module(f"transformers.models.{name}")


def measure(workload: str, allocator: str, steps: int, *options: str) -> Run:
    """Runs the program through its own `main`, reading the clock and the counters around each step."""
    seen = []

    def watched() -> Iterator[float]:
        start = time.perf_counter()
        for result in getattr(models, workload)():
            seen.append({"result": result, "seconds": time.perf_counter() - start, **allocators.heap_stats()})
            yield result
            start = time.perf_counter()

    allocators.use(allocator)
    models.main(watched, argv=["watched", f"--steps={steps}", *options])
    if len(seen) < steps:
        raise RuntimeError(f"out of memory in step {len(seen) + 1}")
    allocators.confirm(allocator)
    stats = torch.cuda.memory_stats()
    return {
        "steps": seen,
        "step_seconds": statistics.mean(step["seconds"] for step in seen[1:]),
        "live": stats["requested_bytes.all.peak"],
        "held": stats["reserved_bytes.all.peak"],
        "retries": stats["num_alloc_retries"],
        **{name: (seen[-1][name] - seen[0][name]) / (steps - 1) for name in COUNTERS},
    }


def counters(run: Run) -> str:
    return ", ".join(f"{run[name]:.1f} {name.replace('_', ' ')}" for name in COUNTERS)


def describe(run: Run) -> str:
    text = f"{run['step_seconds'] * 1000:.2f} ms a step, {run['live'] / GiB:.2f} GiB live"
    text += f", held {run['held'] / run['live']:.4f} x, {run['retries']} retries"
    return f"{text}; a step: {counters(run)}" if run["steps"][0]["driver_calls"] else text


def timed_section(report: Report, workloads: list[str], chosen: list[str], steps: int, repeats: int) -> None:
    order = [case for case in CASES if case in chosen]
    for workload in workloads:
        runs: dict[str, list[Run]] = defaultdict(list)
        for repeat in range(repeats):
            for case in order[::-1] if repeat % 2 else order:
                if case != "capped":
                    function = partial(measure, workload, case, steps)
                elif runs.get("pagewell"):
                    cap = 1.02 * runs["pagewell"][0]["live"] / GiB
                    function = partial(measure, workload, "pagewell", steps, f"--cap={cap}")
                else:
                    continue
                if run := report.case(f"{workload} {case}", forking.run(function, timeout=60 + 5 * steps), describe):
                    runs[case].append(run)
        judge(report, workload, runs)


def judge(report: Report, workload: str, runs: dict[str, list[Run]]) -> None:
    seconds = {case: statistics.median(run["step_seconds"] for run in found) for case, found in runs.items()}
    worst = {case: max(found, key=lambda run: run["held"] / run["live"]) for case, found in runs.items()}
    for case, run in worst.items():
        report.note(f"{workload} {case}", f"{seconds[case] * 1000:.2f} ms, held {run['held'] / run['live']:.3f} x live")
    if "pagewell" not in runs:
        return
    ours = worst["pagewell"]
    report.note(f"{workload} per step", counters(ours))
    over, allowed = (ours["held"] - ours["live"]) / MiB, 0.02 * ours["live"] / MiB + 128
    report.target(
        f"{workload} held", "<= 1.02 x live + 128 MiB", f"{over:.0f} MiB over, of {allowed:.0f}", over <= allowed
    )
    if "native" in runs:
        ratio = seconds["pagewell"] / seconds["native"]
        report.target(f"{workload} step time", "<= 1.02 x native", f"{ratio:.3f} x", ratio <= 1.02)
    if "capped" in runs:
        ratio = seconds["capped"] / seconds["pagewell"]
        report.target(f"{workload} under a cap", "<= 1.05 x uncapped", f"{ratio:.3f} x", ratio <= 1.05)


def deterministic_section(report: Report, workloads: list[str], steps: int, device_bytes: int) -> None:
    jobs = {
        (workload, allocator): forking.Job(
            partial(measure, workload, allocator, steps, "--deterministic"), timeout=60 + 15 * steps, weight=gib
        )
        for workload in workloads
        for allocator, gib in DEVICE_GIB[workload].items()
    }
    results: dict[str, dict[str, list[float]]] = defaultdict(dict)
    for (workload, allocator), outcome in forking.run_all(jobs, device_bytes / GiB if steps <= 12 else 0):
        name = f"{workload} deterministic"
        if run := report.case(f"{name} {allocator}", outcome, lambda run: f"ends on {run['steps'][-1]['result']!r}"):
            found = results[workload]
            found[allocator] = [step["result"] for step in run["steps"]]
            if len(found) == 2:
                same = sum(ours == theirs for ours, theirs in zip(*found.values(), strict=True))
                report.target(name, "identical to native", f"{same} of {steps} steps", same == steps)
