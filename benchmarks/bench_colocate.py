"""Times the switches of examples/colocate.py, beside the link and the same loop on torch-memory-saver, if installed.

A switch lasts from the start of one side's pause until the other side has resumed and, if it is the server, has the
trainer's weights. Exits with 1 if a target is missed or a case fails.
"""

import argparse
import contextlib
import dataclasses
import importlib
import importlib.util
import os
import pickle
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

import allocators
import bench_pause
import forking
import torch
from report import Report

import pagewell
from pagewell._core import size_text

sys.path.append(str(Path(__file__).parents[1] / "examples"))
import colocate

SETUP = colocate.SETUPS["cuda"]
OTHER = {"trainer": "server", "server": "trainer"}

Side = dict[str, Any]


class Peer:
    """What the example takes from pagewell, made of torch-memory-saver and PyTorch's own IPC."""

    def __init__(self) -> None:
        self.saver = importlib.import_module("torch_memory_saver").torch_memory_saver
        self.saver.hook_mode = "torch"  # It pauses by the same code as the default mode, and needs no LD_PRELOAD.
        self.paused = False
        torch.cuda.init()

    def region(self, tag: str, keep: str | None = "host", retain: bool = False) -> Any:
        if tag == "graph":  # This mode cannot pause a graph's pool, which is small.
            return contextlib.nullcontext()
        return self.saver.region(tag=tag, enable_cpu_backup=keep is not None)

    def pause(self) -> None:
        torch.cuda.synchronize()
        self.saver.pause()
        torch.cuda.empty_cache()  # The gradients' memory, which the other side needs.
        self.paused = True

    def resume(self, timeout: float) -> None:
        if self.paused:
            self.saver.resume()
        self.paused = False

    @contextlib.contextmanager
    def publish(self, name: str, tensors: dict[str, torch.Tensor]) -> Iterator[None]:
        torch.cuda.synchronize()
        Path(name).write_bytes(ForkingPickler.dumps(tensors))
        yield

    def attach(self, name: str, timeout: float) -> Any:
        return pickle.loads(Path(name).read_bytes())

    stats = staticmethod(pagewell.stats)


class Timed:
    """Stands in for `pagewell` in the example, and notes the clock, which all processes share."""

    def __init__(self, saver: Any) -> None:
        self.saver = saver
        self.saved = 0  # Bytes. Every step changes all of them, so each pause copies them.
        self.times: dict[str, list[float]] = {name: [] for name in ("pause", "paused", "resume", "resumed", "ready")}

    def __getattr__(self, name: str) -> Any:
        return getattr(self.saver, name)

    def note(self, name: str) -> None:
        if SETUP.device == "cuda":
            torch.cuda.synchronize()
        self.times[name].append(time.monotonic())

    def pause(self) -> None:
        self.note("pause")
        self.saver.pause()
        self.note("paused")

    def resume(self, timeout: float) -> None:
        self.note("resume")
        self.saver.resume(timeout=timeout)
        self.note("resumed")

    def before(self, work: Callable[..., Any]) -> Callable[..., Any]:
        def start(*arguments: Any, **options: Any) -> Any:
            self.note("ready")
            self.saved = sum(region.backup_bytes for region in pagewell.stats(SETUP.device).regions.values())
            return work(*arguments, **options)

        return start


def side(role: str, peer: bool, rounds: int, folder: str) -> Side:
    os.chdir(folder)
    colocate.pagewell = timed = Timed(Peer() if peer else pagewell)
    colocate.learn = timed.before(colocate.learn)
    colocate.Sampler.sample = timed.before(colocate.Sampler.sample)
    colocate.ROLES[role](dataclasses.replace(SETUP, rounds=rounds), "socket")
    return {**timed.times, "saved": timed.saved, "needed": pagewell.stats(SETUP.device).peak_live_bytes}


def loop(peer: bool, rounds: int) -> dict[str, Side]:
    if not peer:
        pagewell.install(SETUP.device, budget=SETUP.budget)
    jobs = {role: forking.Job(partial(side, role, peer, rounds, os.getcwd()), 40 + 8 * rounds) for role in OTHER}
    with contextlib.closing(forking.run_all(jobs, len(jobs))) as outcomes:
        return {role: outcome.result() | {"output": outcome.output} for role, outcome in outcomes}


def switches(sides: dict[str, Side], to: str) -> list[tuple[float, ...]]:
    """The seconds of each switch to that side: in all, pausing, resuming, and from then until it is ready.

    The first round is left out, since it makes the state and the backups. With more than two, so is the second.
    """
    waking, leaving = sides[to], sides[OTHER[to]]
    rows = []
    for turn in range(min(2, len(waking["ready"]) - 1), len(waking["ready"])):
        pause, paused = (leaving[name][turn - (to == "server")] for name in ("pause", "paused"))
        resume, resumed, ready = (waking[name][turn] for name in ("resume", "resumed", "ready"))
        rows.append((ready - pause, paused - pause, resumed - resume, ready - resumed))
    return rows


def seconds(sides: dict[str, Side], to: str) -> float:
    return statistics.median(row[0] for row in switches(sides, to))


def describe(sides: dict[str, Side]) -> str:
    lines = [
        f"to the {to}: {row[0]:.3f} s (pause {row[1]:.3f}, resume {row[2]:.3f}, then {row[3]:.3f})"
        for to in OTHER
        for row in switches(sides, to)
    ]
    return "\n  ".join(["", *lines, *sides["trainer"]["output"].splitlines()])


def judge(
    report: Report, ours: dict[str, Side], link: bench_pause.Figures | None, peer: dict[str, Side] | None
) -> None:
    share = sum(one["needed"] for one in ours.values()) / size_text.parse(SETUP.budget.encode(), "the budget")
    report.target("needed together, of the budget", ">= 1.5 x", f"{share:.2f} x {SETUP.budget}", share >= 1.5)
    for to, leaving in OTHER.items():
        taken = seconds(ours, to)
        if link:
            out, back = ours[leaving]["saved"] / 1e9, ours[to]["saved"] / 1e9
            least = out / max(link["out GB/s"]) + back / max(link["in GB/s"])
            figure = f"{taken / least:.2f} x: {taken:.3f} s for {out:.1f} GB out and {back:.1f} GB in"
            report.target(f"switch to the {to}, of the link's time", "<= 1.3 x", figure, taken <= 1.3 * least)
        if peer:
            gain = seconds(peer, to) / taken
            figure = f"{gain:.1f} x: {taken:.3f} s; peer {seconds(peer, to):.3f} s"
            report.target(f"switch to the {to}, faster than the peer", ">= 3 x", figure, gain >= 3)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.ArgumentDefaultsHelpFormatter)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--peer-rounds", type=int, default=2, help="each takes seconds; 0 for none")
    parser.add_argument("--json", type=Path, default=Path("build/bench_colocate.json"), help="where every figure goes")
    args = parser.parse_args(argv)
    if args.rounds < 3 or args.peer_rounds == 1 or args.peer_rounds < 0:
        parser.error("it takes at least 3 rounds, and 2 or none of the peer's")
    if not (gpu := allocators.find_gpu()):
        parser.error("it needs a GPU")

    report = Report(args.json, {"gpu": gpu, "torch": str(torch.__version__)})
    print(f"PyTorch {torch.__version__}, {gpu['name']}", flush=True)
    allocators.build_layer()
    link = report.case("link", forking.run(partial(bench_pause.link, args), timeout=60), bench_pause.describe)
    ours = report.case("pagewell", forking.run(partial(loop, False, args.rounds), timeout=600), describe)
    peer = None
    if importlib.util.find_spec("torch_memory_saver") is None:
        report.note("not measured", "the peer: pip install torch-memory-saver")
    elif args.peer_rounds:
        peer = report.case("peer", forking.run(partial(loop, True, args.peer_rounds), timeout=600), describe)
    if ours:
        judge(report, ours, link, peer)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
