"""vLLM's sleep on pagewell beside its own, for an 8B model with 20 GiB of KV cache. Exits with 1 if a target is missed.

The gate has to be loaded before PyTorch, so only the children import that.
"""

import argparse
import collections
import importlib.util
import multiprocessing
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import forking
import vllm_rig
from report import Report
from turns import Turns, ratio_of_totals

import pagewell

TIMEOUT = 400
GENERATIONS, SLEEPS, UPDATES = 8, 4, 3
TOKENS = 32

_fork = multiprocessing.get_context("fork")
_peer_sleeps, _finished = _fork.Event(), _fork.Event()
_update_wanted, _updated = _fork.Semaphore(0), _fork.Semaphore(0)


def seconds(action: Callable[[], Any]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def trainer() -> None:
    pagewell.install("cuda", gate=True)
    import torch

    _peer_sleeps.wait(TIMEOUT)
    shapes = vllm_rig.shapes(**vllm_rig.LLAMA_8B)
    weights = {name: torch.empty(shape, dtype=torch.bfloat16, device="cuda") for name, shape in shapes.items()}
    offer = pagewell.publish("policy", weights)
    for _ in range(UPDATES):
        _update_wanted.acquire(timeout=TIMEOUT)
        with offer.update():
            for tensor in weights.values():
                tensor.normal_(mean=float(tensor.ndim == 1), std=0.02)
        _updated.release()
    _finished.wait(TIMEOUT)


def update(llm: Any) -> None:
    llm.collective_rpc("start_weight_update")
    llm.collective_rpc("update_weights", args=({},))
    llm.collective_rpc("finish_weight_update")


def engine(ours: bool, turn: Any) -> dict[str, list[Any]]:
    more: dict[str, Any] = {"load_format": "dummy", "kv_cache_memory_bytes": 20 << 30, "enable_sleep_mode": True}
    if ours:
        pagewell.install("cuda", gate=True)
        more["weight_transfer_config"] = {"backend": "pagewell"}
    vllm_rig.write_config(Path("model"), **vllm_rig.LLAMA_8B)
    found: dict[str, list[Any]] = collections.defaultdict(list)
    with turn(0):
        llm = vllm_rig.start(Path("model"), "graphs", **more)
        found["digest"].append(vllm_rig.digest(llm, TOKENS))
    for number in range(1, 1 + GENERATIONS):
        with turn(number):
            found["generate"].append(seconds(lambda: vllm_rig.digest(llm, TOKENS)))
    for number in range(SLEEPS):
        with turn(1 + GENERATIONS + number):
            found["sleep"].append(seconds(lambda: llm.sleep(1)))
            found["wake"].append(seconds(llm.wake_up))
            found["digest"].append(vllm_rig.digest(llm, TOKENS))
    for number, tag in enumerate(("weights", "kv_cache") * 2):
        with turn(1 + GENERATIONS + SLEEPS + number):
            if tag == "weights":
                llm.sleep(1)
            found[f"wake {tag}"].append(seconds(partial(llm.wake_up, [tag])))
    print(found, flush=True)  # A later failure shows it.
    if not ours:
        llm.sleep(2)
        _peer_sleeps.set()
        _finished.wait(TIMEOUT)  # Its exit would slow the updates.
        return found
    for _ in range(UPDATES):
        _update_wanted.release()
        _updated.acquire(timeout=TIMEOUT)
        digests = set()
        for way in ("in_place", "reload"):
            llm.collective_rpc(
                "init_weight_transfer_engine", args=({"names": ["policy"], "in_place": way == "in_place"},)
            )
            found["attach"].append(seconds(lambda: update(llm)))
            found[way].append(seconds(lambda: update(llm)))
            digests.add(vllm_rig.digest(llm, 4))
        found["updated"] += digests
    _finished.set()
    return found


def judge(report: Report, ours: dict[str, list[Any]], own: dict[str, list[Any]]) -> None:
    for name, most, figure in (
        ("first sleep", 0.7, lambda found: found["sleep"][0]),
        ("later sleeps", 0.05, lambda found: statistics.median(found["sleep"][1:])),
        ("wake", 0.36, lambda found: statistics.median(found["wake"])),
    ):
        report.target(
            name, f"<= {most} s", f"{figure(ours):.3f} s, and vLLM's own {figure(own):.3f} s", figure(ours) <= most
        )
    for name in ("wake weights", "wake kv_cache"):
        report.note(name, f"{min(ours[name]):.3f} s, and vLLM's own {min(own[name]):.3f} s")
    for name, way in (("new weights", "reload"), ("new weights, in place", "in_place")):
        report.target(name, "<= 0.05 s", f"{statistics.median(ours[way]):.3f} s", statistics.median(ours[way]) <= 0.05)
    report.note("new weights, in place, with the attaching", f"{statistics.median(ours['attach'][::2]):.3f} s")
    arrived = len(set(ours["updated"])) == len(ours["updated"]) == UPDATES
    report.target("each version's tokens", "new, and the same both ways", str(arrived), arrived)
    ratio, error = ratio_of_totals(own["generate"], ours["generate"])
    report.target("tokens a second", ">= 0.99 x", f"{ratio:.3f} x, with a standard error of {error:.3f}", ratio >= 0.99)
    same = set(ours["digest"]) == {own["digest"][0]}
    report.target("tokens and log-probabilities", "the same", "the same" if same else "different", same)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("build/bench/vllm.json"))
    report = Report(parser.parse_args().output, {})
    if importlib.util.find_spec("vllm") is None:
        print("vLLM is not installed, so nothing was measured. tests/slim_vllm builds a small one.")
        return 0
    turns = Turns(2, TIMEOUT)
    jobs = {
        "pagewell": forking.Job(partial(engine, True, partial(turns.take, 0)), TIMEOUT),
        "vLLM's own": forking.Job(partial(engine, False, partial(turns.take, 1)), TIMEOUT),
        "trainer": forking.Job(trainer, TIMEOUT),
    }
    found = {}
    for name, outcome in forking.run_all(jobs, len(jobs)):
        found[name] = report.case(name, outcome, lambda _: "done")
        if outcome.error:
            break  # The others wait for it.
    else:
        judge(report, found["pagewell"], found["vLLM's own"])
    return 0 if report.finish() else 1


if __name__ == "__main__":
    sys.exit(main())
