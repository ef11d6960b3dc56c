"""`pagewell run --replace` and `--budget`."""

import ast
import os
import subprocess
import sys
from pathlib import Path

import pytest

from pagewell import gpu_memory
from pagewell._run.replace import REPLACEMENTS

RUN = [sys.executable, "-m", "pagewell", "run"]
RELEASES = ["sglang-omni==0.1.9", "torch-memory-saver==0.0.10"]


@pytest.fixture
def run(tmp_path):
    def run(*options, program, status=0, **variables):
        (tmp_path / "program.py").write_text(program)
        result = subprocess.run(
            [*RUN, *options, "--", sys.executable, "program.py"],
            capture_output=True,
            text=True,
            timeout=600,
            cwd=tmp_path,
            env=os.environ | {"CUDA_VISIBLE_DEVICES": ""} | variables,
        )
        assert result.returncode == status, result.stderr
        return result

    return run


def test_every_name_resolves_with_no_package_around_it(run):
    program = f"""
import sys
from importlib.util import find_spec
assert all(find_spec(theirs).origin == ours for theirs, ours in {REPLACEMENTS}.items())
assert "pagewell" not in sys.modules
import slime.utils.accelerator.base, pagewell.accelerator.base
assert slime.utils.accelerator is pagewell.accelerator
assert sys.modules["slime.utils.accelerator.base"] is pagewell.accelerator.base
assert pagewell.accelerator.base.__spec__.name == "pagewell.accelerator.base"
assert find_spec("slime.utils.other") is find_spec("slime.utils.accelerator.other") is None
"""
    first, *others = REPLACEMENTS
    run("--replace", first.replace("_", "-"), "--replace", ", ".join(others), program=program)


def write_files(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_rest_of_an_installed_package_works_and_gets_ours(run, tmp_path):
    files = {
        "slime/__init__.py": "real = True",
        "slime/utils/__init__.py": "",
        "slime/utils/accelerator/__init__.py": "raise SystemExit('the original ran')",
        "slime/utils/other.py": "from . import accelerator",
        "deep_ep.py": "real = True",
    }
    write_files(tmp_path, files)
    program = """
import slime.utils.other, deep_ep
assert not hasattr(slime.utils.accelerator, "absent")
print(slime.real, slime.utils.other.accelerator.__name__, deep_ep.real)
"""
    assert run("--replace=slime.utils.accelerator", program=program).stdout == "True pagewell.accelerator True\n"


def test_what_ours_lacks_comes_from_the_original_and_calls_ours(run, tmp_path):
    original = "from .base import Accelerator\ndef get_accelerator(): ...\ndef newer(): return get_accelerator"
    files = {
        "slime/utils/accelerator/__init__.py": original,
        "slime/utils/accelerator/base.py": "class Accelerator: ...\nLIMIT = 3",
        "slime/utils/accelerator/xpu/__init__.py": "from .kind import Accelerator",
        "slime/utils/accelerator/xpu/kind.py": "from ..base import Accelerator",
    }
    write_files(tmp_path, files)
    program = """
import pagewell.accelerator as ours
from slime.utils.accelerator import newer, xpu
from slime.utils.accelerator.base import LIMIT
assert newer() is ours.get_accelerator and xpu.Accelerator is ours.Accelerator and LIMIT == 3
"""
    run("--replace=slime.utils.accelerator", program=program)


def test_only_the_helpers_of_an_original_with_kernels_may_run(run, tmp_path):
    never = "raise SystemExit('the original ran')\nHybridEPBuffer = None"
    files = {
        "deep_ep/__init__.py": never,
        "deep_ep/hybrid_ep_buffer.py": never,
        "deep_ep/_C.py": never,
        "deep_ep/utils/__init__.py": "",
        "deep_ep/utils/envs.py": "import deep_ep._C\ndef get_global_seed(): return 7",
        "deep_ep/utils/refs.py": "from .envs import get_global_seed",
    }
    write_files(tmp_path, files)
    program = """
import deep_ep, importlib.util
from deep_ep.utils import refs
print(refs.get_global_seed(), hasattr(deep_ep, "HybridEPBuffer"), importlib.util.find_spec("deep_ep.hybrid_ep_buffer"))
"""
    assert run("--replace=deep_ep", program=program).stdout == "7 False None\n"


@pytest.fixture(scope="module")
def released():
    """A folder with the released packages, without their dependencies. It is kept between runs."""
    folder = Path(__file__).parents[2] / "build/released" / "+".join(RELEASES)
    if not folder.exists():
        draft = folder.with_name(f"draft-{os.getpid()}")
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--only-binary=:all:"]
        result = subprocess.run([*pip, "--target", draft, *RELEASES], capture_output=True, text=True, timeout=600)
        if result.returncode != 0:
            pytest.skip(f"pip could not fetch the released packages: {result.stderr[-300:]}")
        draft.rename(folder)
    return folder


def test_ours_has_every_name_that_released_sglang_omni_imports(released):
    sources = (
        text for path in released.glob("sglang_omni/**/*.py") if "gpu_memory" in (text := path.read_text("utf-8"))
    )
    imports = (node for text in sources for node in ast.walk(ast.parse(text)) if isinstance(node, ast.ImportFrom))
    names = {alias.name for node in imports if (node.module or "").endswith(".gpu_memory") for alias in node.names}
    assert "narrow_visible_devices" in names and names <= set(gpu_memory.__all__)


def test_released_sglang_omni_imports(run, released):
    program = """
import pagewell.gpu_memory as ours
from sglang_omni.diagnostics import gpu
from sglang_omni.utils import cpu, gpu_compat, gpu_memory
assert gpu_memory is ours and gpu.shutdown_nvml is cpu.shutdown_nvml is gpu_compat.shutdown_nvml is ours.shutdown_nvml
print(gpu_memory.logger.name)  # Only the original has it.
"""
    result = run("--replace", "sglang_omni.utils.gpu_memory", program=program, PYTHONPATH=str(released))
    assert result.stdout == "sglang_omni.utils.gpu_memory\n"


def test_released_torch_memory_saver_is_replaced_unasked(run, released):
    program = """
import importlib.util, pathlib, torch, torch_memory_saver, pagewell.memory_saver as ours
from torch_memory_saver.entrypoint import TorchMemorySaver
from torch_memory_saver.hooks.mode_preload import configure_subprocess
from torch_memory_saver.testing_utils import get_device
from torch_memory_saver.utils import change_env
assert torch_memory_saver is ours and TorchMemorySaver is ours.TorchMemorySaver
assert configure_subprocess is ours.configure_subprocess
assert importlib.util.find_spec("torch_memory_saver.binary_wrapper") is None
assert "torch_memory_saver" not in pathlib.Path("/proc/self/maps").read_text()
print(get_device())
"""
    assert run(program=program, PYTHONPATH=str(released)).stdout == "cuda\n"


def test_a_program_written_for_torch_memory_saver_runs_unmodified(run, tmp_path):
    (tmp_path / "trainer.py").write_text("""
import torch
weights = torch.ones(1000)  # Before the import, as the variable promises.
from torch_memory_saver import torch_memory_saver
torch_memory_saver.pause()
saved = torch_memory_saver.get_cpu_backup(weights)
torch_memory_saver.resume()
print(saved.sum().item(), weights.sum().item())
""")
    program = """
import os, subprocess, sys, torch_memory_saver
from torch_memory_saver.utils import get_binary_path_from_package
library = str(get_binary_path_from_package("torch_memory_saver_hook_mode_preload"))
assert os.path.dirname(library) == os.path.dirname(os.path.dirname(torch_memory_saver.__file__))
variables = {"LD_PRELOAD": library, "TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_CPU_BACKUP": "1"}
subprocess.run([sys.executable, "trainer.py"], env=os.environ | variables, check=True)
"""
    assert run(program=program).stdout == "1000.0 1000.0\n"


def test_nested_runs_add_their_names(run):
    program = "from importlib.util import find_spec as f\nprint(f('deep_ep').origin, f('mooncake').name)"
    inner = [*RUN, "--replace", "mooncake.allocator"]
    result = run("--replace", "deep_ep", "--", *inner, program=program)
    assert result.stdout == "pagewell.ep mooncake\n"


@pytest.mark.parametrize("names", ["numpy", "", "torch_memory_saver,slime"])
def test_an_unknown_name_starts_nothing_and_lists_the_known(run, tmp_path, names):
    result = run("--report", "report.json", "--replace", names, program="print('ran')", status=2)
    assert result.stdout == "" and "Use torch_memory_saver, mooncake.allocator" in result.stderr
    assert not (tmp_path / "report.json").exists()


@pytest.mark.parametrize("options", [["--budget", "20 GiB"], ["--budget=20 GiB"], ["--budget", "20", "GiB"]])
def test_the_budget_reaches_the_command(run, options):
    assert run(*options, program="import os\nprint(os.environ['PAGEWELL_BUDGET'])").stdout == "20 GiB\n"


@pytest.mark.parametrize("options", [["--"], [], ["--spill"], ["--budget", "64", "mb"], ["--budget", "1", "%", "--"]])
def test_the_commands_own_budget_arrives_as_typed(options):
    command = [*RUN, *options, "printf", "%s,", "--budget", "20", "gb"]
    assert subprocess.run(command, capture_output=True, text=True, timeout=600).stdout == "--budget,20,gb,"


def test_the_plain_forms_of_the_options_do_not_load_typer():
    options = ["--budget", "1GiB", "--replace", "torch_memory_saver", "--report", os.devnull, "--no-gate"]
    command = [sys.executable, "-X", "importtime", *RUN[1:], *options, "--", "true"]
    imports = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stderr
    assert "pagewell._run" in imports and "typer" not in imports
    assert "pagewell._layer" not in imports
