"""Times the host's side of eager expert-parallel calls, with two ranks that are processes on one GPU.

The two take turns on the device, but none of these calls waits for it. Exits with 1 if a target is missed.
"""

import argparse
import os
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import allocators
import forking
import torch
import torch.distributed as dist
from report import Report

from pagewell import ep
from pagewell.ep._workload import HIDDEN, TOPK, Workload

RANKS = 2
TOKENS = 16
CALLS = 8  # In each timed stretch.
MOST_US = 25


def calls_of(work: Workload) -> dict[str, Callable[[], object]]:
    # With room for a whole stretch, every dispatch is direct.
    buffer = ep.ElasticBuffer(
        work.group, num_max_tokens_per_rank=TOKENS, hidden=HIDDEN, num_topk=TOPK, num_direct_bytes=64 * allocators.MiB
    )
    rows, handle = work.dispatch(buffer)
    answers = rows.clone()
    aside = {"previous_event": buffer.capture(), "async_with_compute_stream": True, "allocate_on_comm_stream": True}
    dispatch = partial(buffer.dispatch, work.x, work.ids, work.weights, num_experts=work.experts, do_cpu_sync=False)

    small, results = work.low_latency_buffer(), work.low_latency_answers()
    low_latency = partial(small.low_latency_dispatch, work.x, work.ids, TOKENS, work.experts)
    return {
        "dispatch": dispatch,
        "combine": partial(buffer.combine, answers, handle),
        "dispatch on the comm stream": partial(dispatch, **aside),
        "combine on the comm stream": partial(buffer.combine, answers, handle, **aside),
        "low-latency dispatch": low_latency,
        "low-latency combine": partial(small.low_latency_combine, results, work.ids, work.weights, low_latency()[2]),
    }


def time_rank(rank: int, meeting: str, allocator: str, rounds: int) -> dict[str, float]:
    """The fastest stretch, in microseconds a call. That includes dropping the outputs."""
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    allocators.use(allocator)
    dist.init_process_group("gloo", meeting, rank=rank, world_size=RANKS)
    calls = calls_of(Workload(dist.group.WORLD, torch.device("cuda", 0), TOKENS))
    took = {
        name: min(timeit.repeat(call, torch.cuda.synchronize, number=CALLS, repeat=rounds)) / CALLS * 1e6
        for name, call in calls.items()
    }
    torch.cuda.synchronize()
    dist.barrier()
    return took


def describe(took: dict[str, float]) -> str:
    return ", ".join(f"{name} {us:.0f} us" for name, us in took.items())


def section(report: Report, allocator: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        meeting = Path(folder, "store").as_uri()
        jobs = {rank: forking.Job(partial(time_rank, rank, meeting, allocator, rounds), 120) for rank in range(RANKS)}
        outcomes = dict(forking.run_all(jobs, RANKS))
    ranks = [report.case(f"{allocator}, rank {rank}", outcomes[rank], describe) for rank in range(RANKS)]
    for name in ranks[0] if all(ranks) else ():
        us = max(took[name] for took in ranks)
        report.target(f"{name}, {allocator}", f"<= {MOST_US} us", f"{us:.1f} us", us <= MOST_US)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=12, help="stretches of each call")
    parser.add_argument("--output", type=Path, default=Path("build/bench/ep_host.json"))
    options = parser.parse_args()
    report = Report(options.output, {"gpu": allocators.find_gpu(), "torch": str(torch.__version__)})
    allocators.build_layer()
    for allocator in ("native", "pagewell"):
        section(report, allocator, options.rounds)
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
