"""A stream for each request, through the gate. Exits with 1 if a target is missed or a case fails."""

import argparse
import sys
from functools import partial
from pathlib import Path

from pagewell import _gate as gate

if "--no-gate" not in sys.argv:
    gate.load()  # Before PyTorch, which loads the driver.

import allocators
import torch
from bench_streams import TIMEOUT, judge_results, judge_time
from bench_workloads import measure, run_in_turns
from report import Report

STEPS = 30
CAP = "--cap=24"  # An allocator that strands each dead stream's memory must not starve the other process.


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-gate", action="store_true", help="so that the heap sees no stream's end")
    parser.add_argument("--output", type=Path, default=Path("build/bench/requests.json"))
    report = Report(parser.parse_args().output, {"gpu": allocators.find_gpu(), "torch": str(torch.__version__)})
    allocators.build_layer()
    cases = {name: partial(measure, "requests", name, STEPS, CAP) for name in ("pagewell", "native")}
    if runs := run_in_turns(report, "requests", cases, TIMEOUT):
        judge_time(report, "requests", runs, 1.5)
        judge_results(report, "requests", runs)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
