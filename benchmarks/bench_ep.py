"""Times dispatch and combine with eight ranks in one process on one GPU, beside a copy and plain PyTorch.

Figures are the time for all eight, divided by eight. No link between GPUs takes part. *Direct* means that rows are
written into the output and read from the input where they lie. *Staged* means that they pass through the buffer, as
they do between processes in a combine of a tensor that is not the buffer's.
"""

import argparse
import gc
import os
import statistics
import sys
from collections import Counter
from collections.abc import Callable
from functools import partial

import torch
from ep_threads import Ranks

from pagewell import ep
from pagewell.ep._workload import HIDDEN, TOPK, Workload

RANKS = 8
DEFAULT_SMS = 24
MiB = 2**20
CALLS = 8  # In each timed stretch.

Timed = dict[str, Callable[[], object]]


def measure(cases: Timed, rounds: int) -> dict[str, float]:
    """Median microseconds a rank and call, with the cases interleaved."""
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, stretch in cases.items():
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            torch.cuda.synchronize()
            start.record()
            stretch()
            end.record()
            end.synchronize()
            times[name].append(start.elapsed_time(end) * 1e3 / CALLS / RANKS)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def repeated(step: Callable[..., object]) -> Callable[..., None]:
    def stretch(*arguments: object) -> None:
        for _ in range(CALLS):
            step(*arguments)

    return stretch


def in_graph(ranks: Ranks, step: Callable[..., object], *arguments: list) -> Callable[[], None]:
    return ranks.capture(repeated(step), *arguments)[0].replay


def plain_cases(works: list[Workload]) -> Timed:
    """Each rank's share, with no exchange."""
    local = works[0].experts // RANKS

    def dispatch(work: Workload) -> tuple[torch.Tensor, torch.Tensor]:
        goes = torch.zeros(RANKS, work.tokens, dtype=torch.bool, device="cuda").scatter_(0, work.ids.t() // local, True)
        tokens = goes.nonzero()[:, 1]
        return tokens, work.x.index_select(0, tokens)

    def combine(tokens: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
        return torch.zeros(works[0].x.shape, device="cuda").index_add_(0, tokens, rows.float()).bfloat16()

    def dispatch_all() -> None:
        for work in works:
            dispatch(work)

    def combine_all() -> None:
        for pair in sent:
            combine(*pair)

    sent = [dispatch(work) for work in works]
    return {"dispatch, plain PyTorch": repeated(dispatch_all), "combine, plain PyTorch": repeated(combine_all)}


def our_cases(ranks: Ranks, works: list[Workload], direct: bool, limits: list[int]) -> tuple[Timed, int]:
    """Also returns the rows that must move: each token once, and once for each rank that it goes to."""
    path = "direct" if direct else "staged"
    buffers = ranks.each(lambda work: work.elastic_buffer(direct), works)
    rows, handles = zip(*ranks.each(Workload.dispatch, works, buffers), strict=True)

    def combine(buffer, x, handle, **options):
        return buffer.combine(x, handle, **options)[0]

    for work, total in zip(works, ranks.each(combine, buffers, rows, handles), strict=True):
        copies = (work.ids[:, :, None] * RANKS // work.experts == torch.arange(RANKS, device="cuda")).any(1).sum(1)
        assert torch.equal(total, (work.x.float() * copies[:, None]).bfloat16())

    cases: Timed = {}
    for sms in limits:
        how = f"{path}, graph" + (f", {sms} SMs a rank" if sms else "")
        unsynced = partial(Workload.dispatch, do_cpu_sync=False, num_sms=sms)
        cases[f"dispatch, {how}"] = in_graph(ranks, unsynced, works, buffers)
        cases[f"combine, {how}"] = in_graph(ranks, partial(combine, num_sms=sms), buffers, rows, handles)
    for how, synced in (("no CPU sync", False), ("CPU sync", True)):
        dispatch = repeated(partial(Workload.dispatch, do_cpu_sync=synced))
        cases[f"dispatch, {path}, eager, {how}"] = partial(ranks.each, dispatch, works, buffers)
    cases[f"combine, {path}, eager"] = partial(ranks.each, repeated(combine), buffers, rows, handles)
    return cases, sum(len(work.x) for work in works) + sum(map(len, rows))


def show_kernels(cases: Timed) -> None:
    """Kernels of different ranks overlap, so their times add up to more than the whole."""
    for name, stretch in cases.items():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
            stretch()
            torch.cuda.synchronize()
        spent: Counter[str] = Counter()
        for event in profile.events():
            if event.name.startswith("pagewell_ep_"):
                spent[event.name.removeprefix("pagewell_ep_")] += event.device_time / CALLS / RANKS
        print(f"  {name}: " + ", ".join(f"{kernel} {took:.1f}" for kernel, took in spent.items()), flush=True)


def verdict(name: str, figure: str, met: bool) -> bool:
    print(f"{'met' if met else 'MISSED':7}{name}: {figure}", flush=True)
    return met


def throughput(ranks: Ranks, args: argparse.Namespace) -> bool:
    works = ranks.each(lambda group: Workload(group, torch.device("cuda", 0), 4096), ranks.groups)
    cases, moved = our_cases(ranks, works, True, [0, DEFAULT_SMS, DEFAULT_SMS // RANKS])
    cases |= our_cases(ranks, works, False, [0, DEFAULT_SMS])[0]
    source = torch.randn(moved // 2, HIDDEN, device="cuda", dtype=torch.bfloat16)
    cases |= {"copy of the same bytes": repeated(partial(torch.empty_like(source).copy_, source)), **plain_cases(works)}
    took = measure(cases, args.rounds)
    copy = took["copy of the same bytes"]
    rate = source.nbytes * 2 / RANKS / copy / 1e6
    print(f"4,096 tokens a rank, BF16: {moved // RANKS} rows a rank, copied at {rate:.2f} TB/s")
    for name in sorted(took):
        print(f"  {name:44}{took[name]:8.1f} us a rank {copy / took[name]:6.0%} of the copy")
    if args.kernels:
        show_kernels({name: stretch for name, stretch in cases.items() if name.endswith("graph")})

    ours = {verb: took[f"{verb}, direct, graph"] for verb in ("dispatch", "combine")}
    met = []
    for which, suffix, target in (("default", f", {DEFAULT_SMS} SMs a rank", 0.85), ("all", "", 0.92)):
        for verb in ours:
            share = copy / took[f"{verb}, direct, graph{suffix}"]
            met.append(verdict(f"{verb}, {which} SMs, >= {target:.0%} of the copy", f"{share:.1%}", share >= target))
    gain = sum(took[f"{verb}, plain PyTorch"] for verb in ours) / sum(ours.values())
    return verdict("both >= 6 x plain PyTorch", f"{gain:.1f} x", gain >= 6) and all(met)


def latency(ranks: Ranks, args: argparse.Namespace) -> bool:
    works = ranks.each(lambda group: Workload(group, torch.device("cuda", 0), 128), ranks.groups)
    arguments = works, ranks.each(Workload.low_latency_buffer, works), ranks.each(Workload.low_latency_answers, works)
    ranks.each(Workload.low_latency, *arguments)
    ours = {"FP8 dispatch and BF16 combine, staged, graph": in_graph(ranks, Workload.low_latency, *arguments)}
    took = measure(ours | plain_cases(works), 3 * args.rounds)
    print("128 tokens a rank, low-latency mode")
    for name, us in took.items():
        print(f"  {name:44}{us:8.1f} us a rank")
    if args.kernels:
        show_kernels(ours)
    for buffer in arguments[1]:
        buffer.check()
    (us,) = (took[name] for name in ours)
    return verdict("low latency <= 25 us a rank", f"{us:.1f} us", us <= 25)


def copy_of(size: int, source: str = "cuda") -> Callable[[], None]:
    """That many bytes for each rank."""
    data = torch.randint(256, (RANKS * size,), dtype=torch.uint8, device="cuda")
    origin = data.clone() if source == "cuda" else torch.empty_like(data, device="cpu", pin_memory=True)
    return repeated(partial(data.copy_, origin, non_blocking=True))


def other_methods(ranks: Ranks, args: argparse.Namespace) -> None:
    """Each is beside a copy that reads and writes as much as the caller's tensors hold. They have no target."""
    sent, gathered, entries, width = 128 * MiB, 48 * MiB, 2**15, 512
    data = torch.randn(sent // 2, device="cuda", dtype=torch.bfloat16)
    indices = torch.randint(RANKS * entries, (entries // 8, 8), dtype=torch.int32, device="cuda")
    table = data[: entries * width].view(entries, width)

    def new_buffer(group):
        buffer = ep.ElasticBuffer(group, 2 * MiB + table.nbytes, table.nbytes)
        buffer.pp_set_config(sent, 1)
        buffer.agrs_set_config(RANKS * gathered, 1)
        buffer.engram_write(table)
        return buffer

    def pipeline(buffer, own):
        buffer.pp_send(own, (buffer.rank_idx + 1) % RANKS)
        buffer.pp_recv(own, (buffer.rank_idx - 1) % RANKS)

    def all_gather(buffer, own):
        with buffer.agrs_new_session():
            buffer.all_gather(own[: gathered // 2])[1]()

    def engram(buffer, own):
        buffer.engram_fetch(indices)()

    def combine(work, buffer, answers, handle, logfmt):
        buffer.low_latency_combine(answers, work.ids, work.weights, handle, use_logfmt=logfmt)

    buffers, tensors = ranks.each(new_buffer, ranks.groups), [data.clone() for _ in range(RANKS)]
    eager = {step: partial(ranks.each, repeated(step), buffers, tensors) for step in (pipeline, all_gather, engram)}
    eager[all_gather]()
    cases = {
        "pp_send and pp_recv": (eager[pipeline], sent, copy_of(sent)),
        "all_gather": (
            in_graph(ranks, all_gather, buffers, tensors),
            RANKS * gathered,
            copy_of((RANKS + 1) * gathered // 2),
        ),
        "engram_fetch": (eager[engram], table.nbytes, copy_of(table.nbytes, "cpu")),
    }
    works = ranks.each(lambda group: Workload(group, torch.device("cuda", 0), 128), ranks.groups)
    small = ranks.each(Workload.low_latency_buffer, works)
    answers = [work.low_latency_answers() / 8 for work in works]  # LogFMT encodes only magnitudes under 1.
    handles = ranks.each(
        lambda w, buffer: buffer.low_latency_dispatch(w.x, w.ids, w.tokens, w.experts)[2], works, small
    )
    row_bytes = works[0].x.nbytes
    for name, logfmt in (("low_latency_combine, LogFMT", True), ("low_latency_combine, BF16", False)):
        arguments = works, small, answers, handles, [logfmt] * RANKS
        ranks.each(combine, *arguments)
        cases[name] = in_graph(ranks, combine, *arguments), TOPK * row_bytes, copy_of((TOPK + 1) * row_bytes // 2)

    print("Other methods. GB/s counts the bytes that a rank gets.")
    for name, (stretch, size, copy) in cases.items():
        us, floor = measure({name: stretch, "copy": copy}, args.rounds).values()
        print(
            f"  {name:30}{us:8.1f} us a rank {size / us / 1e3:7.0f} GB/s {floor / us:6.0%} of a copy's {floor:.1f} us"
        )
    for buffer in (*buffers, *small):
        buffer.check()


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7, help="interleaved runs of each case")
    parser.add_argument("--kernels", action="store_true", help="also show each kernel's time")
    args = parser.parse_args(argv)
    if not torch.cuda.is_available():
        print("Expert parallelism is not measured: there is no GPU.")
        return 0
    os.environ.setdefault("PAGEWELL_EP_TIMEOUT", "20")
    print(f"{torch.cuda.get_device_name()}, {RANKS} ranks in one process, hidden {HIDDEN}, top 8 of 256", flush=True)
    ranks = Ranks(RANKS, torch.device("cuda", 0))
    met = []
    for section in (throughput, latency):
        met.append(section(ranks, args))
        gc.collect()
        torch.cuda.empty_cache()
    other_methods(ranks, args)
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
