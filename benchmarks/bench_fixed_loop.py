"""Driver calls in a warm training loop whose shapes never change."""

import allocators
import forking
import torch
from report import Report
from torch import nn

WARM_STEPS = 5
STEPS = 10
COUNTERS = ("driver_calls", "pages_mapped", "event_calls", "host_waits")


def count_warm_calls() -> dict[str, float]:
    """The heap's counters, per step. The blocks range from a few bytes to many pages."""
    with torch.device("cuda"):
        layers = [nn.TransformerEncoderLayer(512, 8, batch_first=True) for _ in range(4)]
        model = nn.Sequential(nn.Embedding(16000, 512), *layers, nn.Linear(512, 16000))
    optimizer = torch.optim.AdamW(model.parameters())
    readings = []
    for _ in range(WARM_STEPS + STEPS):
        ids = torch.randint(16000, (16, 256), device="cuda")
        nn.functional.cross_entropy(model(ids).flatten(0, 1), ids.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        readings.append(allocators.heap_stats())
    print("Driver calls by the end of each step:", *(reading["driver_calls"] for reading in readings))
    return {name: (readings[-1][name] - readings[WARM_STEPS - 1][name]) / STEPS for name in COUNTERS}


def section(report: Report) -> None:
    def case() -> dict[str, float]:
        allocators.use("pagewell")
        calls = count_warm_calls()
        allocators.confirm("pagewell")
        return calls

    if calls := report.case("fixed shapes", forking.run(case, timeout=90), str):
        figure = f"{calls['driver_calls']:g} a step after {WARM_STEPS} steps"
        report.target("fixed shapes", "no driver calls", figure, calls["driver_calls"] == 0)
