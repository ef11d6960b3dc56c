"""Memory and speed of the programs in stream_models.py, on each allocator."""

from functools import partial

from allocators import GiB, MiB
from bench_workloads import Run, compare, measure, run_in_turns, summary
from report import Report

STEPS = {"fsdp": 100, "serving": 36}  # About seven seconds of each.
TIMEOUT = 90


def section(report: Report, workloads: list[str]) -> None:
    for workload in workloads:
        case = partial(measure, workload)
        first = {name: partial(case, name, STEPS[workload]) for name in ("pagewell", "native")}
        if not (runs := run_in_turns(report, workload, first, TIMEOUT)):
            continue
        cap = 1.05 * runs["pagewell"]["live"] + 128 * MiB
        second = {
            "expandable": partial(case, "expandable", STEPS[workload]),
            "capped": partial(case, "pagewell", STEPS[workload], f"--cap={cap / GiB}"),
        }
        runs |= run_in_turns(report, workload, second, TIMEOUT)
        judge_time(report, workload, runs, 1.02)
        if workload == "serving":  # Attention's backward pass sums in no fixed order, so the losses of `fsdp` vary.
            judge_results(report, workload, runs)
        if "capped" in runs:
            ours, theirs, capped = (runs[name]["held"] / GiB for name in ("pagewell", "expandable", "capped"))
            figure = f"{ours:.2f} GiB against {theirs:.2f}"
            report.target(f"{workload} held", "<= expandable segments", figure, ours <= theirs)
            figure = f"held {capped:.2f} GiB of {cap / GiB:.2f}"
            report.target(f"{workload} under a cap", "finishes in 1.05 x live + 128 MiB", figure, capped <= cap / GiB)


def judge_time(report: Report, workload: str, runs: dict[str, Run], most: float) -> None:
    for case, run in runs.items():
        report.note(f"{workload} {case}", summary(run, run["step_seconds"]))
    ratio, figure = compare([runs["pagewell"]], [runs["native"]], in_turns=True)
    report.target(f"{workload} step time", f"<= {most} x native", figure, ratio <= most)


def judge_results(report: Report, workload: str, runs: dict[str, Run]) -> None:
    by_step = list(zip(*(run["steps"] for run in runs.values()), strict=True))
    same = sum(len({step["result"] for step in steps}) == 1 for steps in by_step)
    report.target(f"{workload} results", "identical to native", f"{same} of {len(by_step)} steps", same == len(by_step))
