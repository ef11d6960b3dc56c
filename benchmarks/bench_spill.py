"""Programs that do not fit their budget, through the gate. Exits with 1 if a target is missed or a case fails."""

import argparse
import gc
import gzip
import pickle
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pagewell
from pagewell import _gate as gate

if "--no-gate" not in sys.argv:
    gate.load()  # Before PyTorch, which loads the driver.

import allocators
import bench_workloads
import forking
import models
import torch
from allocators import GiB, MiB
from report import Report

SECTIONS = "spike", "models", "sft", "moe", "generate"
MOST_OVER_UNCAPPED = {0.9: 1.10, 0.75: 1.35, 0.5: None}
LINK = 52e9  # Bytes a second, either way.


def timed(step: Callable[[], object]) -> float:
    start = time.perf_counter()
    step()
    torch.cuda.synchronize()
    return time.perf_counter() - start


def steps_after_a_spike(budget: int | None) -> list[float]:
    """The optimizer's state is made while a large tensor is alive, which is then freed."""
    pagewell.install("cuda", budget=budget, spill=budget is not None)
    model = torch.nn.Sequential(*(torch.nn.Linear(4096, 4096, device="cuda") for _ in range(12)))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    batch = torch.randn(128, 4096, device="cuda")

    def step() -> None:
        model(batch).sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    spike = torch.ones(4 * GiB, dtype=torch.uint8, device="cuda")
    step()
    step()
    del spike
    torch.cuda.synchronize()
    return [timed(step) for _ in range(12)]


def spike(report: Report) -> None:
    describe = lambda times: ", ".join(f"{1000 * one:.1f}" for one in times) + " ms"  # noqa: E731
    free, capped = (
        report.case(f"after a spike, {name}", forking.run(partial(steps_after_a_spike, budget), 120), describe)
        for name, budget in (("uncapped", None), ("capped", 5 * GiB))
    )
    if free and capped:
        slow = [number for number, one in enumerate(capped, 1) if one > 1.1 * statistics.median(free)]
        last = max(slow, default=0)
        report.target("after a spike", "full speed within 3 steps", f"the last slow one is number {last}", last <= 3)


def random_weight() -> torch.Tensor:
    """Each column adds up to exactly 1."""
    weight = torch.empty(8192, 8192, dtype=torch.bfloat16, device="cuda")
    upper, lower = weight.chunk(2)
    lower.copy_(upper.bernoulli_()).neg_().add_(1)
    return weight.mul_(2**-12)


def passes_in_turn(budget: int | None, seconds: float, turns: int) -> list[int]:
    pagewell.install("cuda", budget=budget, spill=budget is not None)
    both = [[random_weight() for _ in range(120)] for _ in "ab"]
    counts = []
    for turn in range(-1, turns):  # The first brings no other model's pages back.
        end, count = time.perf_counter() + (seconds if turn >= 0 else 0.5), 0
        while time.perf_counter() < end:
            state = torch.ones(16, 8192, dtype=torch.bfloat16, device="cuda")
            for weight in both[turn % 2]:
                state = state @ weight
            if state.float().mean().item() != 1:
                raise RuntimeError("a model's result is wrong")
            count += 1
        counts.append(count)
    return counts[1:]


def two_models(report: Report, turns: int) -> None:
    free = report.case("two models, uncapped", forking.run(partial(passes_in_turn, None, 5, 1), 120), str)
    capped = report.case("two models, capped", forking.run(partial(passes_in_turn, 20 * GiB, 5, turns), 300), str)
    if free and capped:
        share = statistics.mean(capped) / statistics.mean(free)
        report.target("two models of 15 GiB in 20 GiB", ">= 88%", f"{share:.1%} of uncapped", share >= 0.88)


def run_workload(name: str, budget: int | None, runs: int) -> list[list[dict[str, float]]]:
    """Each run has 12 steps, and leaves out the first. Later runs find the host pages made."""
    pagewell.install("cuda", budget=budget, spill=budget is not None)
    done = []
    for _ in range(runs):
        torch.manual_seed(0)
        program, steps = getattr(models, name)(), []
        for _ in range(12):
            torch.cuda.reset_peak_memory_stats()
            seconds = timed(partial(next, program))
            live = torch.cuda.memory_stats()["requested_bytes.all.peak"]
            steps.append({"seconds": seconds, "live": live, **allocators.heap_stats()})
        done.append(steps)
        del program
        gc.collect()
    return done


def total(steps: list[dict[str, float]]) -> float:
    return sum(step["seconds"] for step in steps[1:])


def describe_runs(runs: list[list[dict[str, float]]]) -> str:
    last = runs[-1][-1]
    times = " and ".join(f"{total(steps):.2f}" for steps in runs)
    peak, ever = last["peak_spilled_bytes"] / GiB, last["ever_spilled_bytes"] / GiB
    return f"{times} s; {peak:.2f} GiB spilled at the peak, and {ever:.1f} GiB in all"


def workload(report: Report, name: str, shares: list[float], runs: int) -> None:
    def measure(label: str, budget: int | None) -> Any:
        return report.case(label, forking.run(partial(run_workload, name, budget, runs), 200 * runs), describe_runs)

    if not (free := measure(f"{name}, uncapped", None)):
        return
    for share in shares:
        label, budget = f"{name} in {share} x live", int(share * max(step["live"] for step in free[0]))
        if not (capped := measure(label, budget)):
            continue
        first, *later = (total(ours) / total(theirs) for ours, theirs in zip(capped, free, strict=True))
        # What a step has beyond the budget must cross the link twice, which at best hides behind its work.
        floor = sum(max(step["seconds"], 2 * (step["live"] - budget) / LINK) for step in free[0][1:]) / total(free[0])
        figure = f"{first:.2f} x" + "".join(f", then {one:.2f} x" for one in later) + f"; the floor is {floor:.2f} x"
        most = MOST_OVER_UNCAPPED[share]
        report.target(label, f"<= {most} x" if most else "finishes", figure, not most or max([first, *later]) <= most)


def play(path: Path) -> dict[str, int]:
    """Makes and checks the tensors of a snapshot, under a limit and with no spill."""
    [events] = [trace for trace in pickle.loads(gzip.decompress(path.read_bytes()))["device_traces"] if trace]
    events = [event for event in events if event["action"] in ("alloc", "free_completed")]
    live = peak = 0
    for event in events:
        live += event["size"] if event["action"] == "alloc" else -event["size"]
        peak = max(peak, live)
    pagewell.install("cuda", budget=int(1.15 * peak) + 128 * MiB)
    streams = {number: torch.cuda.Stream() for number in {event["stream"] for event in events}}
    wrong = {number: torch.zeros((), dtype=torch.bool, device="cuda") for number in streams}
    torch.cuda.synchronize()
    tensors = {}

    def check(address: int) -> None:
        tensor, value, number = tensors.pop(address)
        with torch.cuda.stream(streams[number]):
            least, most = torch.aminmax(tensor)
            wrong[number] |= (least != value) | (most != value)

    for index, event in enumerate(events):
        if event["action"] == "alloc":
            with torch.cuda.stream(streams[event["stream"]]):
                tensor = torch.full([event["size"]], index % 251, dtype=torch.uint8, device="cuda")
            tensors[event["addr"]] = tensor, index % 251, event["stream"]
            del tensor
        else:
            check(event["addr"])
    for address in list(tensors):
        check(address)
    torch.cuda.synchronize()
    if any(wrong.values()):
        raise RuntimeError("a tensor has changed")
    return {"live": peak, "held": allocators.heap_stats()["peak_held_bytes"]}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=SECTIONS, nargs="*", default=SECTIONS)
    parser.add_argument("--shares", type=float, nargs="+", choices=MOST_OVER_UNCAPPED, default=list(MOST_OVER_UNCAPPED))
    parser.add_argument("--runs", type=int, default=2, help="of each workload, in one process")
    parser.add_argument("--turns", type=int, default=4, help="of the two models")
    parser.add_argument("--snapshots", type=Path, nargs="+", default=[], help="to play in 1.15 x live + 128 MiB")
    parser.add_argument("--no-gate", action="store_true", help="so that the newest block spills, and stays")
    parser.add_argument("--output", type=Path, default=Path("build/bench/spill.json"))
    options = parser.parse_args()
    report = Report(options.output, {"gpu": allocators.find_gpu(), "torch": str(torch.__version__)})
    allocators.build_layer()
    for path in options.snapshots:
        if run := report.case(path.name, forking.run(partial(play, path.absolute()), 120), str):
            report.target(path.name, "finishes", f"held {run['held'] / run['live']:.3f} x live", True)
    if "spike" in options.only:
        spike(report)
    if "models" in options.only:
        two_models(report, options.turns)
    for name in [name for name in options.only if name in bench_workloads.DEVICE_GIB]:
        bench_workloads.import_models()
        workload(report, name, options.shares, options.runs)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
