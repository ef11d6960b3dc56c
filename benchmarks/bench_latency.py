"""One warm free and allocation through `c10::Allocator`."""

import ctypes
import os
import shlex
import subprocess
import tempfile
from collections import defaultdict
from functools import partial
from pathlib import Path
from typing import Any

import allocators
import forking
import torch
from report import Report

FEW, MANY = 4_096, 40_960  # Live blocks. The second take about 34 GiB.
ITERATIONS = 100_000
WARM_ROUNDS = 3
ROUNDS = 8


def compile_timer(folder: Path) -> Path:
    library, root = folder / "torch_latency.so", Path(torch.__file__).parent
    compiler = [*shlex.split(os.environ.get("CXX", "g++")), "-std=c++20", "-O2", "-shared", "-fPIC"]
    against_torch = ["-isystem", f"{root}/include", f"-L{root}/lib", "-lc10"]
    subprocess.run(
        [*compiler, Path(__file__).with_name("torch_latency.cpp"), *against_torch, "-o", library], check=True
    )
    return library


def time_rounds(library: Path, live_blocks: int, *, cuda: bool) -> dict[str, Any]:
    calls = []
    after_round = ctypes.CFUNCTYPE(None)(lambda: calls.append(allocators.heap_stats()["driver_calls"]))
    times = (ctypes.c_double * (WARM_ROUNDS + ROUNDS))()
    timer = ctypes.CDLL(str(library)).time_rounds
    timer.restype = ctypes.c_bool
    if not timer(cuda, live_blocks, ITERATIONS, len(times), times, after_round):
        raise RuntimeError(f"could not keep {live_blocks} blocks live")
    return {
        "ns": min(times[WARM_ROUNDS:]),  # Other programs on the host share its cache, and only add time.
        "rounds": times[:],
        "driver_calls_per_1000": (calls[-1] - calls[WARM_ROUNDS - 1]) * 1000 / (ROUNDS * ITERATIONS),
    }


def measure(library: Path, allocator: str) -> dict[int, dict[str, Any]]:
    allocators.use(allocator)
    torch.empty(1, device="cuda")
    figures = {live_blocks: time_rounds(library, live_blocks, cuda=True) for live_blocks in (FEW, MANY)}
    allocators.confirm(allocator)
    return figures


def describe(figures: dict[int, dict[str, Any]]) -> str:
    return "; ".join(
        f"{live:,} live: {one['ns']:.0f} ns, {one['driver_calls_per_1000']:.2f} driver calls in 1,000"
        for live, one in figures.items()
    )


def section(report: Report, chosen: list[str], repeats: int) -> None:
    runs = defaultdict(list)
    with tempfile.TemporaryDirectory() as folder:
        built = forking.run(partial(compile_timer, Path(folder)), timeout=120)
        library = built.result()
        for allocator in chosen * repeats:
            outcome = forking.run(partial(measure, library, allocator), timeout=60)
            if figures := report.case(f"latency {allocator}", outcome, describe):
                runs[allocator].append(figures)

    few, many = (
        {allocator: min(run[live]["ns"] for run in found) for allocator, found in runs.items()} for live in (FEW, MANY)
    )
    for live, times in ((FEW, few), (MANY, many)):
        report.note(f"latency, {live:,} live", ", ".join(f"{name} {ns:.0f} ns" for name, ns in times.items()))
    if "pagewell" in runs and "native" in runs:
        speed = few["native"] / few["pagewell"]
        report.target("latency", ">= 4 x as fast as native", f"{speed:.2f} x", speed >= 4)
    if "pagewell" in runs:
        growth = many["pagewell"] / few["pagewell"]
        report.target("latency, 10 x the blocks", "<= 2 x", f"{growth:.2f} x", growth <= 2)
