"""Measures pagewell against its targets, beside PyTorch's default allocator and its expandable segments.

Exits with 1 if a target is missed or a case fails.
"""

import argparse
import subprocess
import sys
import traceback
from collections.abc import Callable
from functools import partial
from pathlib import Path

import allocators
import bench_fixed_loop
import bench_latency
import bench_paired
import bench_share
import bench_streams
import bench_workloads
import forking
import torch
from report import Report

GPU_SECTIONS = (
    "latency",
    "fixed",
    "workloads",
    "paired",
    "streams",
    "requests",
    "deterministic",
    "spill",
    "pause",
    "share",
    "ep",
    "ep_host",
    "colocate",
    "gate",
    "vllm",
    "turns",
)
SECTIONS = (*GPU_SECTIONS, "ledger", "startup", "replay", "explain")
WORKLOADS = (*bench_workloads.DEVICE_GIB, *bench_streams.STEPS)


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    for flag, choices, meaning in (
        ("--sections", SECTIONS, "what to measure; paired runs only if it is named"),
        ("--workloads", WORKLOADS, "programs of models.py and stream_models.py"),
        ("--allocators", bench_workloads.CASES, "capped has 1.02 x live"),
    ):
        default = [choice for choice in choices if choice != "paired"]
        parser.add_argument(flag, nargs="+", choices=choices, default=default, help=meaning)
    parser.add_argument("--repeats", type=int, default=3, help="interleaved runs of each timed case")
    parser.add_argument("--steps", type=int, default=12, help="of each program of models.py; the first is not timed")
    parser.add_argument("--deterministic-steps", type=int, help="if not the same as --steps")
    parser.add_argument("--json", type=Path, default=Path("build/bench.json"), help="where every figure goes")
    args = parser.parse_args(argv)
    if args.deterministic_steps is None:
        args.deterministic_steps = args.steps
    if args.repeats < 1 or min(args.steps, args.deterministic_steps) < 2:
        parser.error("it takes at least 1 repeat and 2 steps")
    if set(bench_workloads.SHARE_OF_LIVE) & set(args.allocators) and "pagewell" not in args.allocators:
        parser.error("limits come from an uncapped run: add pagewell to --allocators")
    return args


def script_section(report: Report, name: str) -> None:
    """Runs a benchmark that also stands alone, and so prints a table and verdicts of its own."""
    status = subprocess.run([sys.executable, Path(__file__).with_name(f"bench_{name}.py")]).returncode
    report.target(name, "its own", "in its table above", status == 0)


def main(argv: list[str] | None = None) -> int:
    args = parse(argv)
    gpu = allocators.find_gpu()
    report = Report(args.json, {"gpu": gpu, "torch": str(torch.__version__)})
    chosen = [name for name in SECTIONS if name in args.sections and (gpu or name not in GPU_SECTIONS)]
    print(f"PyTorch {torch.__version__}, {gpu['name'] if gpu else 'no GPU'}", flush=True)
    if left_out := [name for name in args.sections if name not in chosen]:
        report.note("not measured", f"{', '.join(left_out)}: there is no GPU")
    if set(chosen) & set(GPU_SECTIONS):
        allocators.build_layer()
    one_stream = [name for name in args.workloads if name in bench_workloads.DEVICE_GIB]
    if one_stream and {"workloads", "paired", "deterministic"} & set(chosen):
        bench_workloads.import_models()

    uncapped = [name for name in args.allocators if name not in bench_workloads.SHARE_OF_LIVE]
    sections: dict[str, Callable[[], None]] = {
        "latency": partial(bench_latency.section, report, uncapped, args.repeats),
        "fixed": partial(bench_fixed_loop.section, report),
        "workloads": lambda: bench_workloads.timed_section(
            report, one_stream, args.allocators, args.steps, args.repeats, gpu["bytes"]
        ),
        "paired": lambda: bench_paired.section(report, args.workloads, args.steps, args.repeats, gpu["bytes"]),
        "streams": partial(bench_streams.section, report, [name for name in args.workloads if name not in one_stream]),
        "deterministic": lambda: bench_workloads.deterministic_section(
            report, one_stream, args.deterministic_steps, gpu["bytes"]
        ),
        "share": lambda: bench_share.section(report, gpu["bytes"]),
    }
    for name in chosen:
        try:
            sections.get(name, partial(script_section, report, name))()
        except Exception:
            report.case(name, forking.Outcome(None, traceback.format_exc(), output="", seconds=0), str)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
