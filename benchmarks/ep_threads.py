"""Expert-parallel ranks as threads of one process, each with a stream of its own."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import torch

from pagewell import ep


class Ranks:
    def __init__(self, count: int, device: torch.device) -> None:
        self.groups = ep.local_groups(count)
        self.streams = [torch.cuda.Stream(device) for _ in range(count)]
        cores = sorted(os.sched_getaffinity(0))
        core = cores[os.getpid() % len(cores)]  # Processes that start together take different ones.
        self._threads = [ThreadPoolExecutor(1, initializer=_enter, initargs=(stream, core)) for stream in self.streams]

    def each(self, function: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
        """Like `map`, a rank to a thread. Their streams follow the current one, which then follows them."""
        for stream in self.streams:
            stream.wait_stream(torch.cuda.current_stream())
        futures = [thread.submit(function, *own) for thread, *own in zip(self._threads, *arguments, strict=True)]
        for future in as_completed(futures):
            future.result()  # The first failure is the cause, and leaves the other ranks waiting.
        for stream in self.streams:
            torch.cuda.current_stream().wait_stream(stream)
        return [future.result() for future in futures]

    def capture(self, function: Callable[..., Any], *arguments: list[Any]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        """One graph, with a branch for each rank."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            results = self.each(function, *arguments)
        return graph, results


def _enter(stream: torch.cuda.Stream, core: int) -> None:
    # The interpreter's lock and the driver's let one thread run at a time. Passing them between cores is far dearer.
    os.sched_setaffinity(0, {core})
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    torch.set_num_threads(1)
    torch.cuda.set_stream(stream)
