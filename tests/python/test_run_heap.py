"""`pagewell run` puts every PyTorch process on the heap and reports it, or fails."""

import json
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import venv
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest
from watching import eventually

import pagewell
from pagewell._base import processes

MIB = 2**20
BOOT = Path(pagewell.__file__).with_name("_boot")

# Each process makes one tensor of a size that names it. Any GPU is hidden, so that forks work.
PRELUDE = """
import os, pathlib, signal, subprocess, sys, time
import multiprocessing as mp

def use(mib):
    import torch
    torch.empty(mib * 2**20, dtype=torch.uint8, device="cpu")

def use_and_die(mib, number=signal.SIGKILL):
    use(mib)
    folder, sample = pathlib.Path(os.environ["PAGEWELL_RUN_FOLDERS"]), f'"peak_live_bytes": {mib * 2**20}'
    while not any(sample in path.read_text() for path in folder.glob(f"{os.getpid()}-*.json")):
        time.sleep(0.01)
    os.kill(os.getpid(), number)
"""


@pytest.fixture
def run(tmp_path):
    def run(*command, program="", **environment):
        (tmp_path / "program.py").write_text(PRELUDE + program)
        result = subprocess.run(
            [sys.executable, "-m", "pagewell", "run", "--report", "report.json", "--", *map(str, command)],
            capture_output=True,
            text=True,
            timeout=600,
            cwd=tmp_path,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | environment,
        )
        return result, json.loads((tmp_path / "report.json").read_text())

    return run


@pytest.fixture
def bare_python(tmp_path):
    """An environment without pagewell, and with an empty module named torch, since the real one is never reached."""
    venv.create(tmp_path / "bare", symlinks=True)
    (site_packages,) = tmp_path.glob("bare/lib/*/site-packages")
    (site_packages / "torch.py").touch()
    return tmp_path / "bare/bin/python", site_packages


def peaks(report):
    return [heap["peak_live_bytes"] // MIB for heap in (report, *report["others"])]


def test_children_of_every_kind_are_reported_largest_first(run):
    program = """
if __name__ == "__main__":
    use(40)
    import torch
    assert type(torch.__loader__).__name__ == type(torch.__spec__.loader).__name__ == "SourceFileLoader"
    children = [
        mp.get_context("spawn").Process(target=use, args=[200]),
        mp.get_context("forkserver").Process(target=use, args=[10]),
        mp.get_context("fork").Process(target=use, args=[120]),
        mp.get_context("fork").Process(target=use_and_die, args=[80]),
        mp.get_context("fork").Process(target=use, args=[1]),  # Stays below the peak that it inherits.
    ]
    for child in children:
        child.start()
    for child in children:
        child.join()
    print([child.exitcode for child in children], children[0].pid)
    sys.exit(3)
"""
    result, report = run("sh", "-c", '"$0" program.py; exit $?', sys.executable, program=program)
    assert result.returncode == 3, result.stderr
    assert result.stdout == f"[0, 0, 0, -9, 0] {report['pid']}\n"
    assert peaks(report) == [200, 120, 80, 40, 10]
    assert [heap["complete"] for heap in (report, *report["others"])] == [True, True, False, True, True]
    assert report["device"] == "cpu" and report["peak_held_bytes"] >= 200 * MIB and report["driver_calls"] > 0
    assert f"pid {report['pid']} on cpu: peak live 200.00 MiB" in result.stderr
    assert result.stderr.count("last sample") == 1


def test_torchrun(run):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    result, report = run(*launcher, "--master-port=0", "program.py", program="use(50 + 50 * int(os.environ['RANK']))")
    assert result.returncode == 0, result.stderr
    assert peaks(report)[:2] == [100, 50]


def test_a_program_may_install_the_heap_itself(run):
    result, report = run(sys.executable, "program.py", program="import pagewell\npagewell.install()\nuse(7)")
    assert (result.returncode, peaks(report)) == (0, [7]), result.stderr


def test_no_compiler_fails_even_if_the_program_catches_import_errors(run, tmp_path):
    program = "try:\n    import torch\nexcept Exception:\n    pass\nprint('carried on')"
    cache = str(tmp_path / "cache")
    result, report = run(sys.executable, "program.py", program=program, PAGEWELL_CACHE_DIR=cache, CXX="none", PATH="")
    assert (result.returncode, result.stdout) == (125, "")
    assert result.stderr.count("cannot find the compiler") == 1 and "compiler" in report["failures"][0]


def test_failure_outlives_a_launcher_that_hides_it(run, bare_python):
    python, _ = bare_python
    result, report = run("sh", "-c", '"$0" -c "import torch" 2>/dev/null; exit 0', python)
    assert result.returncode == 125
    assert f"{python} cannot import pagewell" in result.stderr
    assert not report["installed"]


def test_failure_ends_a_launcher_that_would_wait_for_ever(run, bare_python):
    result, report = run("sh", "-c", 'sleep 1000 & "$0" -c "import torch"; wait; echo late', bare_python[0])
    assert (result.returncode, result.stdout, len(report["failures"])) == (125, "", 1)


def test_a_command_that_is_interrupted_while_the_layer_compiles_is_not_said_to_lack_pytorch(run, tmp_path):
    (tmp_path / "c++").write_text("#!/bin/sh\nkill -INT $PPID\n")
    (tmp_path / "c++").chmod(0o755)
    result, _ = run(sys.executable, "-c", "import torch", PAGEWELL_CACHE_DIR=tmp_path, CXX=tmp_path / "c++")
    assert result.returncode == -signal.SIGINT and "ended before the heap was installed" in result.stderr


def test_parents_are_ended_before_their_children(monkeypatch):
    parents, ended = {7: 1, 5: 7, 6: 1, 3: 5, 2: 3}, []  # The pids have wrapped round.
    monkeypatch.setattr(processes, "_parent", parents.get)
    listing = SimpleNamespace(listdir=lambda _: map(str, parents), kill=lambda pid, _: ended.append(pid))
    monkeypatch.setattr(processes, "os", listing)
    processes.Family(7).terminate()
    assert ended == [7, 5, 3, 2]


def test_another_environment_is_left_alone_unless_it_imports_torch(run, bare_python):
    result, _ = run(bare_python[0], "-c", "print('fine')")
    assert (result.returncode, result.stdout) == (0, "fine\n")


@pytest.mark.parametrize("launch", ['"$0" -I', '"$0" -E', 'PYTHONPATH=src "$0"', 'PYTHONPATH="src:$PYTHONPATH" "$0"'])
def test_the_pth_file_reaches_pythons_that_lose_pythonpath(run, bare_python, launch, tmp_path):
    python, site_packages = bare_python
    shutil.copy(BOOT / "pagewell_run.pth", site_packages)
    (tmp_path / "src").mkdir()
    (tmp_path / "src/sitecustomize.py").write_text("print('theirs', flush=True)")
    result, report = run("sh", "-c", f"{launch} -c 'import torch'", python)
    assert "cannot import pagewell" in report["failures"][0]  # The hook ran.
    assert result.stdout == ("theirs\n" if "src" in launch else "")


@pytest.mark.parametrize("launch", ['"$0" -S', 'env -i "$0"'])
def test_a_process_beyond_the_hook_is_stopped(run, launch):
    folders = [sysconfig.get_path("purelib"), str(Path(find_spec("torch").origin).parents[1])]
    program = f"sys.path += {folders}\nimport torch\ntime.sleep(300)\nprint('ran without the heap')"
    result, report = run("sh", "-c", f"{launch} program.py; exit 0", sys.executable, program=program)
    assert (result.returncode, result.stdout) == (125, "")
    assert "loaded PyTorch without the heap" in result.stderr and "was stopped" in report["failures"][0]


def test_a_tool_that_reads_pytorchs_library_is_left_alone(run):
    library = Path(find_spec("torch").origin).with_name("lib") / "libtorch_python.so"
    program = f"""
import mmap
with open({str(library)!r}) as file, mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, mmap.PROT_READ):  # As linkers do.
    time.sleep(1)
"""
    result, report = run(sys.executable, "program.py", program=program)
    assert (result.returncode, report["failures"]) == (0, [])


def test_a_gpu_that_was_hidden_at_the_import_is_not_used_without_the_heap(run):
    program = """
import pagewell, torch
torch._C._cuda_init = lambda: None  # As if the program had shown the GPU again.
torch.cuda._queued_calls[:] = [call for call in torch.cuda._queued_calls if "pagewell" in call[0].__module__]
pagewell._devices.installed.add("cuda")
torch.cuda.init()
print("fine with the heap", flush=True)
pagewell._devices.installed.remove("cuda")
torch.cuda._initialized = False
torch.cuda.init()
print("ran without the heap")
"""
    result, report = run(sys.executable, "program.py", program=program)
    assert (result.returncode, result.stdout) == (125, "fine with the heap\n"), result.stderr
    assert "CUDA_VISIBLE_DEVICES" in report["failures"][0]


def test_nested_runs_both_hear_of_a_failure(run, bare_python):
    inner = [sys.executable, "-m", "pagewell", "run", "--", bare_python[0], "-c", "import torch"]
    result, report = run(*inner)
    assert result.stderr.count("failed: pid") == 2 and len(report["failures"]) == 1


def test_a_process_that_dies_of_a_signal_keeps_its_last_sample(run):
    program = "use_and_die(9, signal.SIGTERM)"
    result, report = run(sys.executable, "program.py", program=program)
    assert (result.returncode, peaks(report), report["complete"]) == (-signal.SIGTERM, [9], False)


def test_a_crash_before_the_first_sample_is_not_called_an_unused_heap(run):
    # The sampling thread never gets the GIL between the tensor and the signal.
    program = "import ctypes, torch\nsys.setswitchinterval(1000)\nkept = torch.UntypedStorage(2**20)\n"
    result, report = run(sys.executable, "program.py", program=program + "ctypes.PyDLL(None).kill(os.getpid(), 9)")
    assert (result.returncode, report["status"], report["installed"], report["complete"]) == (-9, -9, True, False)
    assert "its use is unknown" in result.stderr or "last sample: it did not exit normally" in result.stderr


def test_a_worker_that_outlives_the_command_is_reported_as_running_and_keeps_the_heap(run, tmp_path):
    program = """
if os.fork() == 0:
    os.setsid()
    for stream in (1, 2):
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
    use(9)
    folder = pathlib.Path(os.environ["PAGEWELL_RUN_FOLDERS"])
    while not any(str(9 * 2**20) in path.read_text() for path in folder.glob("*.json")):
        time.sleep(0.01)
    pathlib.Path("sampled").touch()
    while folder.exists():
        time.sleep(0.01)
    use(20)
    import pagewell
    pathlib.Path(f"peak-{pagewell.stats().peak_live_bytes >> 20}").touch()
while not os.path.exists("sampled"):
    time.sleep(0.01)
"""
    result, report = run(sys.executable, "program.py", program=program)
    assert (peaks(report), [process["pid"] for process in report["running"]]) == ([9], [report["pid"]])
    assert "last sample: it is still running" in result.stderr
    eventually((tmp_path / "peak-20").exists)
