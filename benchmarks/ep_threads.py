"""Expert-parallel ranks as threads of one process, each with a stream of its own if they are on the GPU."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from pagewell import ep


class Ranks:
    def __init__(self, count: int, device: torch.device) -> None:
        self.groups = ep.local_groups(count)
        self.streams = [torch.cuda.Stream(device) if device.type == "cuda" else None for _ in range(count)]
        self._threads = [ThreadPoolExecutor(1, initializer=_enter, initargs=(stream,)) for stream in self.streams]

    def each(self, function: Callable[..., Any], *arguments: list[Any]) -> list[Any]:
        """Like `map`, a rank to a thread. Their streams follow the current one, which then follows them."""
        streams = [stream for stream in self.streams if stream is not None]
        for stream in streams:
            stream.wait_stream(torch.cuda.current_stream())
        futures = [thread.submit(function, *own) for thread, *own in zip(self._threads, *arguments, strict=True)]
        errors = [error for future in futures if (error := future.exception())]
        if errors:  # One rank's failure makes the others give up waiting.
            raise min(errors, key=lambda error: "gave up" in str(error))
        for stream in streams:
            torch.cuda.current_stream().wait_stream(stream)
        return [future.result() for future in futures]

    def capture(self, function: Callable[..., Any], *arguments: list[Any]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
        """One graph, with a branch for each rank."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, capture_error_mode="relaxed"):
            results = self.each(function, *arguments)
        return graph, results


def _enter(stream: torch.cuda.Stream | None) -> None:
    torch.set_num_threads(1)
    if stream is not None:
        torch.cuda.set_stream(stream)
