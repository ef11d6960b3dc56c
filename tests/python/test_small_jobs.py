"""What small training jobs hold, beside PyTorch's allocator. The requests are recorded on the CPU."""

import json
from functools import partial

import forking
import pytest
from cuda_double import MIB, on_double

END_OF_STEP = 12345  # The size of a tensor that marks it.


def convolutions(nn):
    features = nn.Conv2d(1, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2)
    return nn.Sequential(*features, nn.Flatten(), nn.Linear(9216, 128), nn.Linear(128, 10))


def perceptron(nn):
    return nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(1024, 1024), nn.ReLU())))


def record(build, shape, path):
    """Addresses and sizes, which are negative where a block is freed."""
    import torch

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], profile_memory=True) as profile:
        model = build(torch.nn)
        optimizer = torch.optim.AdamW(model.parameters(), foreach=True)
        for _ in range(4):
            model(torch.randn(shape)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            torch.empty(END_OF_STEP, dtype=torch.uint8)
    profile.export_chrome_trace(str(path))
    events = [event for event in json.loads(path.read_text())["traceEvents"] if event.get("name") == "[memory]"]
    return [(event["args"]["Addr"], event["args"]["Bytes"]) for event in sorted(events, key=lambda event: event["ts"])]


def play(requests, ours):
    """The most bytes held, and our driver calls by the end of each step."""
    import torch

    import pagewell

    if ours:
        pagewell.install("cuda")
    tensors, calls = {}, []
    for address, size in requests:
        if size > 0:
            tensors[address] = torch.empty(size, dtype=torch.uint8, device="cuda")
        else:
            tensors.pop(address, None)
        if ours and size == END_OF_STEP:
            calls.append(pagewell.stats().driver_calls)
    return torch.cuda.max_memory_reserved(), calls


@on_double
@pytest.mark.parametrize(
    ("build", "shape"), [(convolutions, (128, 1, 28, 28)), (convolutions, (256, 1, 28, 28)), (perceptron, (1024, 1024))]
)
def test_a_small_job_holds_little_more_than_on_pytorch_and_settles(build, shape, tmp_path):
    requests = forking.run(partial(record, build, shape, tmp_path / "trace.json"), 240).result()
    theirs, _ = forking.run(partial(play, requests, ours=False), 240).result()
    ours, calls = forking.run(partial(play, requests, ours=True), 240).result()
    assert ours <= theirs + 32 * MIB
    assert calls[-1] == calls[-2]
