"""`pagewell run` in front of programs that have no PyTorch, and beside NVIDIA's tools."""

import importlib.util
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from allocators import GiB
from gpu_support import RUN, side_by_side

pytestmark = [pytest.mark.bare, pytest.mark.lengthy]

PROGRAMS = Path(__file__).with_name("programs")


def need(tool):
    return shutil.which(tool) or pytest.skip(f"needs {tool}")


def program(name):
    if name == "static_runtime":
        build = [need("nvcc"), "-arch=native", "-cudart=static", "-o", name, PROGRAMS / f"{name}.cu"]
        subprocess.run(build, check=True)
        return [f"./{name}"]
    if importlib.util.find_spec(name) is None:
        pytest.skip(f"needs {name}")
    return [sys.executable, PROGRAMS / f"with_{name}.py"]


def figure(name, log):
    return int(re.search(rf"^{name} (\d+)$", log, re.MULTILINE)[1])


@pytest.mark.parametrize("name", ["cupy", "jax", "static_runtime"])
def test_a_budget_holds_and_what_passes_it_spills(name):
    command = [*program(name), "1"]
    ours = [*RUN, "--all-memory", "--budget"]
    logs = side_by_side(
        {
            "plain": ["env", "XLA_PYTHON_CLIENT_PREALLOCATE=false", *command],
            "roomy": [*ours, "6GiB", "--report", "roomy.json", "--", *command],
            "spills": [*ours, "768MiB", "--spill", "--report", "spills.json", "--", *command],
        }
    )
    assert len({figure("result", log) for log in logs.values()}) == 1
    assert name == "jax" or figure("total", logs["roomy"]) == 6 * GiB
    roomy, spills = (json.loads(Path(f"{case}.json").read_text()) for case in ("roomy", "spills"))
    assert roomy["peak_live_bytes"] >= GiB and roomy["peak_spilled_bytes"] == 0
    assert spills["peak_held_bytes"] <= 0.75 * GiB and spills["peak_spilled_bytes"] >= 0.25 * GiB

    refused = subprocess.run([*ours, "768MiB", "--", *command], capture_output=True, text=True)
    assert refused.returncode != 0 and "raise the budget" in refused.stderr


TOUCHES = """
import ctypes, torch, pagewell
with pagewell.region("weights"):
    weights = torch.ones(2**20, device="cuda")
pagewell.pause()
if not (gated := hasattr(ctypes.CDLL("libcuda.so.1"), "pagewell_gate")):
    pagewell.resume()
print("sum", (weights + 1).sum().item(), gated)
"""


@pytest.mark.parametrize("outermost", ["pagewell", "the tool"])
@pytest.mark.parametrize(
    ("tool", "options", "sign"),
    [
        ("compute-sanitizer", ["--target-processes", "all"], "ERROR SUMMARY: 0 errors"),
        (
            "ncu",
            ["--target-processes", "all", "--clock-control", "none", "--metrics", "launch__grid_size"],
            "grid_size",
        ),
    ],
    ids=["compute-sanitizer", "ncu"],
)
def test_it_works_beside_nvidias_tools(tool, options, sign, outermost):
    wrappers = [[*RUN, "--gate", "--"], [need(tool), *options]]
    first, second = wrappers if outermost == "pagewell" else reversed(wrappers)
    log = side_by_side({"both": [*first, *second, sys.executable, "-c", TOUCHES]})["both"]
    # ncu gives a program the driver's own file, so the heap works as it does with no gate.
    assert f"sum 2097152.0 {tool != 'ncu'}" in log and sign in log, log[-3000:]
