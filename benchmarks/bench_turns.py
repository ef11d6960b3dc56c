"""Two programs of 15 GiB take turns in room for one, beside NVIDIA's suspension. Exits with 1 if a target is missed."""

import argparse
import contextlib
import itertools
import random
import statistics
import sys
import time
from pathlib import Path

from report import Report
from turns import ratio_of_totals

from pagewell._core import turns
from pagewell._monitor import usage

sys.path.append(str(Path(__file__).parents[1] / "examples"))
from demo_turns import Model

GIBIBYTES = 15


def step_seconds(model: Model, seconds: float) -> float:
    ends = model("train", seconds)
    return (ends[-1] - ends[0]) / (len(ends) - 1)


def moved_in() -> int:
    return sum(device["counters"]["moved_in_bytes"] for device in usage.snapshot()["devices"])


def when_all_fit(report: Report, ours: Model, plain: Model) -> float:
    pairs = [(step_seconds(ours, 0.4), step_seconds(plain, 0.4)) for _ in range(7)][1:]
    ratio, error = ratio_of_totals(*zip(*pairs, strict=True))
    report.target("when all fit", "<= 1.01 x", f"{ratio:.3f} x, with a standard error of {error:.3f}", ratio <= 1.01)
    return statistics.mean(theirs for _, theirs in pairs)


def suspension_seconds(plain: Model) -> float:
    """A switch is one process's checkpoint and the other's restore."""
    start = time.monotonic()
    turns.release_contexts(plain.process.pid)
    turns.restore_contexts(plain.process.pid)
    return time.monotonic() - start


def servers(report: Report, both: list[Model], nvidias: float) -> None:
    delays, before = [], 0
    for number, model in enumerate(both * 6):
        time.sleep(0.3)
        before = moved_in() if number == 2 else before
        delays.append(model.timed("answer", 1)[1] - model.timed("answer", 1)[1])
    delay, each = statistics.median(delays[2:]), (moved_in() - before) / (len(delays) - 2) / 2**30
    report.note("servers, every delay", ", ".join(f"{one:.3f}" for one in delays) + f" s; {each:.2f} GiB a switch")
    report.target("servers, added delay", "<= 0.40 s", f"{delay:.3f} s", delay <= 0.4)
    report.target(
        "servers, beside NVIDIA's", ">= 20 x", f"{nvidias / delay:.1f} x ({nvidias:.1f} s)", nvidias >= 20 * delay
    )


def trainers(report: Report, both: list[Model], step: float, seconds: float) -> None:
    for model in both:
        model("train", 0.1)
    for model in both:
        model.start("train", seconds)
    steps = sorted((end, number) for number, model in enumerate(both) for end in model.result())
    # The first step of each turn. Each program's last one comes after its time is up.
    firsts = [index for index in range(1, len(steps) - 1) if steps[index][1] != steps[index - 1][1]]
    gaps = [steps[index][0] - steps[index - 1][0] - step for index in firsts]
    slices = [steps[later][0] - steps[earlier][0] for earlier, later in itertools.pairwise(firsts)]
    report.note("trainers, every switch", ", ".join(f"{gap:.3f}" for gap in gaps) + " s")
    report.note("trainers, every turn", ", ".join(f"{one:.1f}" for one in slices) + " s")
    report.target(
        "trainers, one switch", "<= 0.50 s", f"{statistics.median(gaps):.3f} s", statistics.median(gaps) <= 0.5
    )
    share = (firsts[-1] - firsts[0]) * step / sum(slices)
    report.target("trainers, work done", ">= 92%", f"{share:.1%}", share >= 0.92)


def requests(report: Report, server: Model, trainer: Model, seconds: float) -> None:
    draw, waits = random.Random(0), []
    trainer("answer", 1)
    trainer.start("train", seconds)
    end = time.monotonic() + seconds - 2
    while time.monotonic() < end:
        time.sleep(draw.uniform(0.3, 1.5))
        waits.append(server.timed("answer", 1)[1])
    trainer.result()
    worst = statistics.quantiles(waits, n=100, method="inclusive")[-1]
    figure = f"{worst:.2f} s at the 99th percentile of {len(waits)}, and {statistics.median(waits):.2f} s at the median"
    report.target("a request beside a trainer", "<= 2 s", figure, worst <= 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="of the two trainers, and of the requests")
    parser.add_argument("--output", type=Path, default=Path("build/bench/turns.json"))
    options = parser.parse_args()
    report = Report(options.output, {})
    with contextlib.ExitStack() as stack:
        ballast, plain, *both = (
            stack.enter_context(contextlib.closing(Model(*option))) for option in ([], [], *[["--take-turns"]] * 2)
        )
        for model in (plain, both[0]):
            model("load", GIBIBYTES)
        both[1]("answer", 1)
        step = when_all_fit(report, both[0], plain)
        nvidias = suspension_seconds(plain)
        plain.close()
        ballast("fill_all_but", 0.5)
        report.note("the second's loading", f"{both[1].timed('load', GIBIBYTES)[1]:.2f} s")
        servers(report, both, nvidias)
        trainers(report, both, step, options.seconds)
        requests(report, *both, options.seconds)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
