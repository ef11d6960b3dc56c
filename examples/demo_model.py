"""A model that serves or trains as its input says, and knows nothing of pagewell.

Each line names a function and its argument, and is answered with one line of JSON.
"""

import json
import sys
import time

import torch

WIDTH = 8192  # So a layer has 128 MiB.
weights: list[torch.Tensor] = []
ballast: list[torch.Tensor] = []


def load(gibibytes: float) -> None:
    for _ in range(int(gibibytes * 8)):
        weights.append(torch.empty(WIDTH, WIDTH, dtype=torch.bfloat16, device="cuda").normal_(std=WIDTH**-0.5))


def fill_all_but(gibibytes: float) -> None:
    """Makes the GPU a smaller one."""
    size = torch.cuda.mem_get_info()[0] - int(gibibytes * 2**30)
    ballast.append(torch.empty(max(size, 0), dtype=torch.uint8, device="cuda"))


def answer(rows: float, learn: bool = False) -> float:
    state = torch.ones(int(rows), WIDTH, dtype=torch.bfloat16, device="cuda")
    for weight in weights:
        state = torch.sin(2 * state @ weight)
        if learn:
            weight.add_(state[0], alpha=1e-3)
    return state.float().sum().item()


def train(seconds: float) -> list[float]:
    """Changes every weight at every step, and returns the time at which each ended."""
    ends = [time.monotonic()]
    while ends[-1] < ends[0] + seconds:
        answer(512, learn=True)
        ends.append(time.monotonic())
    return ends[1:]


if __name__ == "__main__":
    torch.manual_seed(0)
    functions = {function.__name__: function for function in (load, fill_all_but, answer, train)}
    for line in sys.stdin:
        name, argument = line.split()
        print(json.dumps(functions[name](float(argument))), flush=True)
