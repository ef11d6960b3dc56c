"""Runs each test of this folder in a forked child, several at a time.

A test runs twice, on PyTorch's own allocator (`native`) and on `pagewell`, so a failure of both blames the test.
`-k "not native"` halves the work. A test may take `allocator` and its own parameters as arguments, but no fixture. Its
working folder and its state folder are empty and its own. Test modules must not use CUDA on import.
"""

import importlib
import inspect
import math
import os
import sys
import warnings
from functools import cache, partial
from pathlib import Path

import pytest

from pagewell import _gate as gate

HERE = Path(__file__).parent
sys.path += [str(HERE.parents[1] / "benchmarks"), str(HERE.parent / "python")]
pytest.register_assert_rewrite("gpu_support", "snapshot_checks")
pytest.register_assert_rewrite(*(path.stem for path in HERE.parent.glob("python/*_cases.py")))

if "TEST_THROUGH_THE_GATE" in os.environ:  # Before PyTorch, which loads the driver.
    gate.load()
    os.environ["LD_LIBRARY_PATH"] = gate.search_path(True)

import allocators  # noqa: E402
import forking  # noqa: E402
import torch  # noqa: E402

MARKS = {
    "pagewell_only": "checks something that PyTorch's own allocator does not promise",
    "bare": "runs once, and chooses allocators itself",
    "alone": "has the GPU to itself",
    "lengthy": "starts first and has a longer timeout",
    "engine": "starts several whole programs, and may take minutes",
    "two_gpus": "is skipped with fewer",
}
SLOTS = max(2, min(14, len(os.sched_getaffinity(0)) - 2))
BYTES_A_SLOT = 4 * allocators.GiB

find_gpu = cache(allocators.find_gpu)


def pytest_configure(config):
    for name, meaning in MARKS.items():
        config.addinivalue_line("markers", f"{name}: a GPU test that {meaning}")


def pytest_generate_tests(metafunc):
    if not metafunc.definition.get_closest_marker("bare"):
        only = metafunc.definition.get_closest_marker("pagewell_only")
        metafunc.parametrize("allocator", ["pagewell"] if only else ["native", "pagewell"])


@pytest.fixture(autouse=True)
def allocator():
    """Only gives `pytest_generate_tests` a name to fill in every test."""


def pytest_collection_modifyitems(items):
    for item in filter(is_ours, items):
        if not find_gpu():
            item.add_marker(pytest.mark.skip(reason="needs a GPU"))
        elif item.get_closest_marker("two_gpus") and find_gpu()["count"] < 2:
            item.add_marker(pytest.mark.skip(reason="needs two GPUs"))


def is_ours(item):
    return HERE in item.path.parents


def run_case(item):
    """Runs in the child. Returns the reason for skipping, if the test gave one."""
    warnings.resetwarnings()
    os.environ["PAGEWELL_STATE_DIR"] = os.path.abspath("state")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    chosen = parameters.get("allocator")
    if chosen:
        allocators.use(chosen)
    try:
        item.obj(**{name: parameters[name] for name in inspect.signature(item.obj).parameters})
    except pytest.skip.Exception as skipped:
        return skipped.msg
    if chosen:
        torch.cuda.synchronize()  # A kernel's fault shows only now.
        allocators.confirm(chosen)
    return None


def job_for(item):
    marked = item.get_closest_marker
    return forking.Job(
        partial(run_case, item),
        timeout=480 if marked("engine") else 120 if marked("lengthy") else 45,
        weight=math.inf if marked("alone") else 2 if marked("engine") else 1,
    )


@pytest.fixture(scope="session", autouse=True)
def outcome_of(request):
    """Runs every selected test ahead of pytest, which then asks for the outcomes in its own order."""
    if hasattr(request.config, "workerinput"):
        pytest.fail("the GPU tests share out the device themselves: run them without -n", pytrace=False)
    allocators.build_layer()
    # Optimizers import the first. Each takes seconds, and neither touches CUDA, as `torch._inductor.compile_fx` would.
    importlib.import_module("torch._dynamo")
    importlib.import_module("torch.distributed.fsdp")

    items = [item for item in request.session.items if is_ours(item) and not item.get_closest_marker("skip")]
    items.sort(key=lambda item: (job_for(item).weight == math.inf, -job_for(item).timeout))
    slots = min(SLOTS, find_gpu()["bytes"] // BYTES_A_SLOT)
    arriving = forking.run_all({item: job_for(item) for item in items}, slots)
    arrived = {}

    def wait_for(item):
        while item not in arrived:
            arrived.update([next(arriving)])
        return arrived[item]

    yield wait_for
    arriving.close()


def pytest_pyfunc_call(pyfuncitem):
    outcome = pyfuncitem.funcargs["outcome_of"](pyfuncitem)
    pyfuncitem.user_properties.append(("seconds", outcome.seconds))
    print(outcome.output, end="")
    if outcome.error:
        pytest.fail(outcome.error, pytrace=False)
    if outcome.value:
        pytest.skip(outcome.value)
    return True


def pytest_terminal_summary(terminalreporter):
    """`--durations` would show how long pytest waited, not how long a child ran."""
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    times = [(dict(getattr(report, "user_properties", ())).get("seconds", 0), report.nodeid) for report in reports]
    for seconds, name in sorted(times, reverse=True)[:5]:
        if seconds:
            terminalreporter.write_line(f"{seconds:5.1f} s  {name}")
