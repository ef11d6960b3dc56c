"""`pagewell doctor`, on the double of the NVIDIA driver and on environments that are wrong in one way each."""

import ctypes
import json
import os
import resource
import subprocess
import sys

import cuda_double
import pytest
from isolation import with_torch
from typer.testing import CliRunner

import pagewell
from pagewell import _cli, _layer
from pagewell._devices import presence
from pagewell._doctor import devices, nccl, settings, system, trial
from pagewell._layer import compile_command

FEATURES = ["virtual_memory", "descriptor_export", "fabric_handles", "host_pages"]


@pytest.fixture(scope="module")
def libcuda():
    return cuda_double.libcuda()


def probed(libcuda, fault="", needed=True):
    """The findings by device and check. A child makes them, so that this process never loads the double."""

    def step():
        os.environ.pop("CUDA_VISIBLE_DEVICES", None)
        os.environ["DOUBLE_FAULT"] = fault
        trial.SECONDS = 10 if fault == "hang" else 120
        ctypes.CDLL(libcuda)
        return devices.examine(needed)

    findings, trouble = trial.Trial(step, patience=5).finish()
    assert trouble is None
    return {(finding.details.get("device"), finding.check): finding for finding in findings}


def doctor(*options):
    """The exit status, and the findings by check."""
    result = CliRunner().invoke(_cli.app, ["doctor", "--json", *options], catch_exceptions=False)
    report = json.loads(result.stdout[result.stdout.index("{\n") :])  # Some versions mix stderr in.
    assert report["healthy"] == (result.exit_code == 0)
    assert all(check["remedy"] for check in report["checks"] if check["status"] != "ok")
    return result.exit_code, {check["check"]: check for check in report["checks"]}


def without_gpu(cache=None):
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if cache:
        os.environ["PAGEWELL_CACHE_DIR"] = str(cache)


def with_gpu_files(folder):
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)
    sys.modules["torch"].version.cuda = "13.0"
    (folder / "nvidia0").touch()
    presence.DEVICES = folder


def test_every_feature_is_tried_on_every_device(libcuda):
    findings = probed(libcuda)
    assert list(findings) == [(None, "driver")] + [(f"cuda:{n}", name) for n in (0, 1) for name in ["gpu", *FEATURES]]
    assert findings[None, "driver"].details == {"cuda_version": "13.1"}
    assert findings["cuda:1", "gpu"].details["uuid"] == "GPU-a1a1a1a1-a1a1-a1a1-a1a1-a1a1a1a1a1a1"
    assert findings["cuda:1", "gpu"].details["total_bytes"] == 1 << 30
    assert all(one.status == "ok" and one.details.get("works", True) for one in findings.values())


@pytest.mark.parametrize(
    ("fault", "feature", "status", "words"),
    [
        ("fabric", "fabric_handles", "ok", "create a page (CUDA_ERROR_NOT_PERMITTED"),
        ("host", "host_pages", "warning", "create a page (CUDA_ERROR_NOT_SUPPORTED"),
        ("other_page", "descriptor_export", "warning", "did not hold"),
        ("crash", "descriptor_export", "warning", "crashed"),
        ("hang", "descriptor_export", "warning", "no answer within 10 s"),
    ],
)
def test_an_advertised_feature_that_fails_is_found_and_the_rest_are_still_tried(libcuda, fault, feature, status, words):
    findings = probed(libcuda, fault)
    assert [name for name in FEATURES if not findings["cuda:0", name].details["works"]] == [feature]
    finding = findings["cuda:0", feature]
    assert finding.status == status and words in finding.summary and finding.remedy


@pytest.mark.parametrize("fault", ["", "fabric", "host", "other_page"])
@cuda_double.on_driver
def test_the_probes_leave_nothing_allocated(fault):
    os.environ["DOUBLE_FAULT"] = fault
    probe, refusals = pagewell._core.probe, 0
    for feature in probe.Feature:
        try:
            probe.try_feature(0, feature)
        except (RuntimeError, OSError):
            refusals += 1
        assert cuda_double.count("allocations") == 0
    assert refusals == bool(fault)


def test_no_virtual_memory_fails_only_where_the_heap_would_use_the_gpu(libcuda):
    assert probed(libcuda, "create")["cuda:0", "virtual_memory"].status == "failure"
    assert probed(libcuda, "create", needed=False)["cuda:0", "virtual_memory"].status == "warning"


def test_a_full_gpu_or_a_driver_that_does_not_start_is_a_warning(libcuda):
    findings = probed(libcuda, "full")
    assert findings["cuda:1", "context"].status == "warning" and ("cuda:1", "virtual_memory") not in findings
    assert findings["cuda:0", "virtual_memory"].details["works"]
    (driver,) = probed(libcuda, "start").values()
    assert driver.status == "warning" and "SYSTEM_DRIVER_MISMATCH" in driver.summary


def test_no_import_of_ours_nor_the_choice_of_device_starts_the_driver(libcuda, tmp_path):
    program = """
import importlib.util, os, pathlib, pkgutil, sys
import pagewell.accelerator
assert "torch" not in sys.modules
import torch
torch.version.cuda = "13.0"
torch._C._cuda_getDeviceCount = torch._C._cuda_init = lambda: os._exit(9)
for module in pkgutil.walk_packages(pagewell.__path__, "pagewell."):
    if "._" not in module.name and importlib.util.find_spec(module.name).origin.endswith(".py"):
        importlib.import_module(module.name)
        print(module.name)
from pagewell import _install
_install.presence.DEVICES = pathlib.Path(sys.argv[1])
assert _install.default_kind() == "cuda"
_install.check("cuda")
assert not os.path.exists(os.environ["DOUBLE_LOG"])
pagewell._core.probe.cuda_version()
assert os.path.exists(os.environ["DOUBLE_LOG"])
"""
    (tmp_path / "nvidia0").touch()
    variables = {"LD_LIBRARY_PATH": libcuda.parent, "DOUBLE_LOG": tmp_path / "log", "CUDA_VISIBLE_DEVICES": "0"}
    result = subprocess.run(
        [sys.executable, "-c", program, tmp_path], env=os.environ | variables, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "pagewell.accelerator.npu" in result.stdout


@with_torch
def test_a_machine_with_no_gpu_is_healthy_and_a_cached_layer_needs_no_compiler():
    without_gpu()
    assert trial.Trial(lambda: [pagewell.install()], patience=5).finish()[1] is None
    os.environ["CXX"] = "no-such-compiler"
    status, checks = doctor()
    assert status == 0
    assert checks["heap"]["details"] == {"kind": "cpu", "tried": True}
    assert checks["cache"]["details"]["built"] and checks["compiler"]["details"]["command"] is None
    assert {"driver", "pytorch", "cuda_home", "nccl", "allocator_settings", "state_folder"} <= set(checks)
    assert {"descriptors", "locked_memory"} <= set(checks)
    assert not pagewell._core.devices()  # All of it happened in children.


@with_torch
def test_a_cold_cache_is_healthy_and_stays_cold(tmp_path):
    without_gpu(tmp_path / "cache")
    status, checks = doctor()
    assert status == 0 and not checks["cache"]["details"]["built"] and checks["compiler"]["details"]["version"]
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CXX", "no-such-compiler", "Install g++"),
        ("CXX", "false", "C++20"),
        ("PAGEWELL_CACHE_DIR", "/dev/null/cache", "PAGEWELL_CACHE_DIR"),
        ("SLIME_ACCELERATOR", "musa", "Run without pagewell"),
    ],
)
@with_torch
def test_it_fails_where_installing_fails(tmp_path, variable, value, words):
    without_gpu(tmp_path)
    os.environ[variable] = value
    status, checks = doctor()
    assert status == 1 and [words in one["remedy"] for one in checks.values() if one["status"] == "failure"] == [True]
    with pytest.raises(RuntimeError):
        pagewell.install()


@with_torch
def test_a_pytorch_against_which_the_layer_does_not_compile_fails(tmp_path):
    without_gpu(tmp_path / "cache")
    torch = sys.modules["torch"]
    torch.__version__, torch.version.cuda = "2.99.0", None
    (tmp_path / "torch/include").mkdir(parents=True)
    torch.__path__.insert(0, str(tmp_path / "torch"))
    status, checks = doctor("--build")
    assert status == 1 and "does not work with PyTorch 2.99.0" in checks["build"]["summary"]


@with_torch
def test_switching_caching_off_fails_only_on_a_gpu(tmp_path):
    without_gpu()
    os.environ["PYTORCH_NO_CUDA_MEMORY_CACHING"] = "1"
    assert doctor()[0] == 0
    with_gpu_files(tmp_path)
    status, checks = doctor()
    assert status == 1 and "PYTORCH_NO_CUDA_MEMORY_CACHING" in checks["heap"]["summary"]


@with_torch
def test_build_fills_the_cache_for_a_gpu_that_is_not_there_yet(tmp_path):
    without_gpu(tmp_path / "cache")
    sys.modules["torch"].version.cuda = "13.0"
    os.environ["CXX"] = "false"
    status, checks = doctor("--build")
    assert status == 1 and checks["build"]["details"] == {"kind": "cuda"}

    compiler = tmp_path / "c++"
    compiler.write_text('#!/bin/sh\nfor output; do :; done\n[ "$output" = --version ] || echo junk > "$output"\n')
    compiler.chmod(0o755)
    os.environ["CXX"] = str(compiler)
    (tmp_path / "torch_npu.py").touch()
    sys.path.append(str(tmp_path))
    status, checks = doctor("--build")
    assert status == 1 and "Delete" in checks["heap"]["remedy"]  # It loads what it built.
    compiler.unlink()
    build = compile_command.TorchBuild.of(sys.modules["torch"])
    assert [_layer.obtain(kind, build).read_text() for kind in ("cpu", "cuda")] == ["junk\n"] * 2
    assert len(list((tmp_path / "cache").glob("npu-*/*.so"))) == 1


@pytest.mark.parametrize(("source", "words"), [("import absent_thing", "absent_thing"), ("os.abort()", "crashed")])
def test_a_broken_pytorch_fails_and_the_report_for_people_is_plain_text(libcuda, tmp_path, source, words):
    (tmp_path / "torch.py").write_text(f"import os\nprint('noise')\n{source}")
    variables = {"PYTHONPATH": tmp_path, "LD_LIBRARY_PATH": libcuda.parent, "COLUMNS": "400"}
    result = subprocess.run(
        [sys.executable, "-m", "pagewell", "doctor"], env=os.environ | variables, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (1, "")
    (line,) = (line for line in result.stdout.splitlines() if line.startswith("failure"))
    assert words in line and "Remedy: " in result.stdout
    assert "Double \\x1b[2J, 1.00 GiB" in result.stdout and "\x1b" not in result.stdout


def test_no_pytorch_fails_only_a_build(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    status, checks = doctor()
    assert status == 0 and checks["pytorch"]["status"] == "warning"
    assert doctor("--build")[0] == 1


@pytest.fixture
def add_nccl(monkeypatch, tmp_path):
    """Only the libraries that a test adds can be found."""
    monkeypatch.setattr(nccl, "_SYSTEM_FOLDERS", ())
    monkeypatch.setattr(compile_command, "cuda_homes", dict)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path / "other"))

    def add(name, code):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        source = f"int ncclGetVersion(int* code) {{ *code = {code}; return 0; }}"
        subprocess.run(["cc", "-shared", "-fPIC", "-xc", "-", "-o", path], input=source.encode(), check=True)
        return path

    return add


def test_plugins_and_links_are_not_duplicates_of_nccl(add_nccl, tmp_path):
    own = add_nccl("nvidia/nccl/lib/libnccl.so.2", 22809)
    (tmp_path / "other").mkdir()
    for plugin in ("libnccl-net.so", "libnccl-net-ofi.so.0", "libnccl-tuner.so", "libnccl_static.a"):
        (tmp_path / "other" / plugin).touch()
    (tmp_path / "other/libnccl.so").symlink_to(own)
    (tmp_path / "other/libnccl.so.1").symlink_to("nowhere")
    (finding,) = nccl.examine("2.28.9", [str(own)])
    assert finding.status == "ok"
    assert finding.details["libraries"] == [{"path": str(own), "version": "2.28.9", "loaded": True}]


def test_duplicate_and_mismatched_nccl_are_told_apart(add_nccl, tmp_path):
    own, other = add_nccl("nvidia/nccl/lib/libnccl.so.2", 22809), add_nccl("other/libnccl.so.2.8.4", 2804)
    (duplicates,) = nccl.examine("2.28.9", [str(own)])
    assert duplicates.summary.startswith("Duplicates") and f"2.8.4 in {other}" in duplicates.summary
    own.unlink()
    (mismatch,) = nccl.examine("2.28.9", [str(other)])
    assert mismatch.summary.startswith("Mismatched: PyTorch was built for 2.28.9, and loads 2.8.4")
    other.write_text("not a library")
    for cuda in (12, 13):
        (tmp_path / f"nvidia_nccl_cu{cuda}-2.28.9.dist-info").mkdir()
    (wheels,) = nccl.examine(None, [])
    assert "write the same file" in wheels.summary and "Unknown version" in wheels.summary


@pytest.mark.parametrize(
    ("variables", "words"),
    [
        ({"PYTORCH_ALLOC_CONF": "per_process_memory_fraction:0.5, pinned_num_register_threads:8,"}, "No conflicts"),
        ({"PYTORCH_ALLOC_CONF": "roundup_power2_divisions:[256:1,>:2], backend:native"}, "divisions, backend, which"),
        ({"PYTORCH_ALLOC_CONF": "pinned_a:1", "PYTORCH_CUDA_ALLOC_CONF": "pinned_a:2"}, "reads only one"),
        ({"TORCH_NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK": "True"}, "switches it off"),
        ({"LD_PRELOAD": "/x/torch_memory_saver_hook_mode_preload.so"}, "hook on cudaMalloc"),
    ],
)
def test_allocator_settings(monkeypatch, variables, words):
    monkeypatch.setattr(os, "environ", variables)
    (finding,) = settings.examine()
    assert words in finding.summary and (finding.status == "ok") == (words == "No conflicts")


def test_the_cuda_home_is_found_from_files(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "Point CUDA_HOME" in system.cuda_home("12.8").remedy
    for name, text in {"include/cuda_runtime_api.h": "#define CUDART_VERSION  12080", "bin/nvcc": ""}.items():
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_text(text)
        (tmp_path / name).chmod(0o755)
    assert [system.cuda_home(cuda).status for cuda in ("12.6", None, "13.0")] == ["ok", "ok", "warning"]
    monkeypatch.setattr(os, "environ", {"PATH": str(tmp_path / "bin")})
    assert system.cuda_home("12.8").details == {"path": str(tmp_path), "major": 12}


def test_a_named_state_folder_that_is_unusable_fails(monkeypatch):
    monkeypatch.setenv("PAGEWELL_STATE_DIR", "/dev/null/state")
    (finding,) = system.folders()
    assert finding.status == "failure" and "/dev/null/state" in finding.summary


def test_a_damaged_ledger_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("PAGEWELL_STATE_DIR", str(tmp_path))
    (tmp_path / "ledger-GPU-1.v4").write_text("rubbish")
    _, finding = system.folders()
    assert (finding.check, finding.status) == ("ledger", "warning") and "ledger-GPU-1" in finding.summary


@pytest.mark.parametrize(
    ("budget", "status", "words"), [("lots", 1, "neither a size"), ("140%", 1, "whole device"), ("64MiB", 0, "64MiB")]
)
def test_a_budget_that_run_would_refuse_fails(monkeypatch, budget, status, words):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setenv("PAGEWELL_BUDGET", budget)
    found, checks = doctor()
    assert found == status and words in checks["budget"]["summary"]


def test_low_limits_are_warnings():
    def step():
        for kind, limit in {
            resource.RLIMIT_NOFILE: 256,
            resource.RLIMIT_MEMLOCK: 0,
            resource.RLIMIT_AS: 1 << 40,
        }.items():
            resource.setrlimit(kind, (limit, limit))
        return system.limits()

    findings, _ = trial.Trial(step).finish()
    assert [(one.check, one.status, one.details["limit"]) for one in findings] == [
        ("descriptors", "warning", 256),
        ("locked_memory", "warning", 0),
        ("addresses", "warning", 1 << 40),
    ]
