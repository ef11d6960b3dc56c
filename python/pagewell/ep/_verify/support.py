"""What the checks of all front ends do alike."""

from typing import Any

import torch
from torch import Tensor

from pagewell import ep
from pagewell.ep._verify.compare import equal
from pagewell.ep._verify.problem import Problem


def join_event(event: ep.EventOverlap, asynchronous: bool) -> None:
    equal("whether there is an event", event.event is not None, asynchronous)
    if asynchronous:
        event.current_stream_wait()


def as_pair(rows: Any) -> tuple[Tensor, Tensor | None]:
    return rows if isinstance(rows, tuple) else (rows, None)


def inputs_of(problem: Problem, fp8: bool) -> tuple[Any, tuple[Tensor, Tensor | None]]:
    """This rank's `x`, with strided scales, and all ranks' rows and scales."""
    if not fp8:
        return problem.x, (problem.all["x"], None)
    data, scales = problem.quantised(False, False)
    strided = scales[problem.own].t().contiguous().to(problem.device).t()
    return (data[problem.own].to(problem.device), strided), (data, scales)


def fill(target: Tensor, rows: Tensor) -> Tensor:
    """What lies past the rows must not matter."""
    target.fill_(torch.nan)[: len(rows)] = rows
    return target
