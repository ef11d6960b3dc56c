"""`pagewell run --replace` and `--budget`."""

import os
import subprocess
import sys

import pytest

from pagewell._run.replace import REPLACEMENTS

RUN = [sys.executable, "-m", "pagewell", "run"]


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


def test_the_rest_of_an_installed_package_works_and_gets_ours(run, tmp_path):
    for name, text in {
        "slime/__init__.py": "real = True",
        "slime/utils/__init__.py": "",
        "slime/utils/accelerator/__init__.py": "raise SystemExit('the original ran')",
        "slime/utils/other.py": "from . import accelerator",
        "torch_memory_saver.py": "real = True",
    }.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    program = """
import slime.utils.other, torch_memory_saver
print(slime.real, slime.utils.other.accelerator.__name__, torch_memory_saver.real)
"""
    assert run("--replace=slime.utils.accelerator", program=program).stdout == "True pagewell.accelerator True\n"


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
    assert run("--replace", "torch_memory_saver", program=program).stdout == "1000.0 1000.0\n"


def test_nested_runs_add_their_names(run):
    program = "from importlib.util import find_spec as f\nprint(f('torch_memory_saver').origin, f('mooncake').name)"
    inner = [*RUN, "--replace", "mooncake.allocator"]
    result = run("--replace", "torch_memory_saver", "--", *inner, program=program)
    assert result.stdout == "pagewell.memory_saver mooncake\n"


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
    options = ["--budget", "1GiB", "--replace", "torch_memory_saver", "--report", os.devnull]
    command = [sys.executable, "-X", "importtime", *RUN[1:], *options, "--", "true"]
    imports = subprocess.run(command, capture_output=True, text=True, timeout=600, check=True).stderr
    assert "pagewell._run" in imports and "typer" not in imports
