"""Spilling CPU tensors, which go to memory that the budget does not count."""

import ctypes
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from isolation import with_torch
from spill_cases import CASES

import pagewell
from pagewell import _core
from pagewell._core import ledger


@pytest.mark.parametrize("name", CASES)
@with_torch
def test_on_the_cpu(name):
    torch.set_num_threads(1)
    CASES[name]("cpu")


@with_torch
def test_a_bad_limit_is_refused_with_nothing_installed_or_reserved():
    os.environ["PAGEWELL_SPILL_LIMIT"] = "plenty"
    with pytest.raises(ValueError, match="PAGEWELL_SPILL_LIMIT 'plenty' is neither"):
        pagewell.install("cpu", budget="64MiB", spill=True)
    torch.ones(100)
    assert pagewell.stats().peak_live_bytes == 0
    assert not any(entry["reserved"] for _, entries in ledger.read().values() for entry in entries)


@with_torch
def test_the_c_interface_spills():
    library = ctypes.CDLL(Path(_core.__file__).parent / "lib/libpagewell.so")
    cpu, invalid, left = ctypes.c_uint64(0), 1, ctypes.c_uint64()
    stats = (ctypes.c_uint64 * 10)(80)

    pagewell.install("cpu", budget="16MiB")
    assert library.pagewell_enable_spill(9) == library.pagewell_unspill(None) == invalid
    assert library.pagewell_enable_spill(0) == 0
    assert library.pagewell_begin_no_spill() == 0
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(20 << 20, dtype=torch.uint8)
    assert library.pagewell_end_no_spill() == 0 != library.pagewell_end_no_spill()
    tensors = [torch.empty(size << 20, dtype=torch.uint8) for size in (4, 20)]
    del tensors[0]
    assert (library.pagewell_unspill(ctypes.byref(left)), left.value) == (0, 4 << 20)
    assert (library.pagewell_get_stats(cpu, stats), stats[8:]) == (0, [4 << 20, 8 << 20])


@pytest.mark.parametrize(
    ("options", "spikes"), [(["--budget", "64MiB", "--spill"], 1), (["--spill", "--budget=64MiB"], 60)]
)
def test_run_spills_and_says_how_much_and_whether_most_steps_did(options, spikes, tmp_path):
    program = f"""import time, torch
for step in range(60):
    torch.empty((100 if step < {spikes} else 50) * 2**20, dtype=torch.uint8)
    time.sleep(0.03)"""
    result = subprocess.run(
        [sys.executable, "-m", "pagewell", "run", *options, "--report", "report", "--", sys.executable, "-c", program],
        capture_output=True,
        text=True,
        timeout=600,
        cwd=tmp_path,
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},
    )
    assert result.returncode == 0, result.stderr
    report = json.loads((tmp_path / "report").read_text())
    assert (report["peak_held_bytes"], report["peak_spilled_bytes"]) == (64 * 2**20, 36 * 2**20)
    assert "peak held 64.00 MiB, peak spilled 36.00 MiB" in result.stderr
    assert ("of the working time" in result.stderr) == (report["spilling_percent"] > 50) == (spikes > 1)
