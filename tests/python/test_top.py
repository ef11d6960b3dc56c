"""`top`, `metrics`, and what NVML adds to the ledger. NVML is a double here."""

import contextlib
import json
import os
import pwd
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from children import Terminal, child
from monitor_support import ON_THE_HEAP, MiB, as_on_the_host, fetch, ledger_writer, nvml_with, run_out_of_memory
from prometheus_client.parser import text_string_to_metric_families
from rich.console import Console
from watching import PATIENCE, eventually

from pagewell._devices import nvml
from pagewell._monitor import metrics, processes, top, usage

USER = pwd.getpwuid(os.getuid()).pw_name
TAG = 'a "tag"\x1b[31m [red]é\n'
SHOWN_TAG = r'a "tag"\x1b[31m [red]é\n'

# It uses the C interface, so that no test here waits for PyTorch.
HOLDER = f"""
{ON_THE_HEAP}
from pagewell._monitor import usage
assert library.pagewell_set_budget(cpu, b"64MiB") == 0
for tag in ({TAG!r}, "asleep"):
    library.pagewell_enter_region(tag.encode(), 0, 0)
    assert allocate(3 << 20)
_core.region.pause(["asleep"], None)
while usage.snapshot()["devices"][-1]["processes"][0]["regions"].get("asleep", {{}}).get("paused_bytes", 0) == 0:
    time.sleep(0.01)
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture(scope="module")
def holder(tmp_path_factory):
    with mock.patch.dict(os.environ, PAGEWELL_STATE_DIR=str(tmp_path_factory.mktemp("state"))):
        with child([sys.executable, "-c", HOLDER], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
            assert process.stdout.readline() == b"\n"
            yield process.pid
        assert process.returncode == 0


def start(*arguments, **options):
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True} | options
    return child([sys.executable, "-m", "pagewell", *arguments], **options)


def run(*arguments, **options):
    command = [sys.executable, "-m", "pagewell", *arguments]
    return subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, **options)


def output(*arguments):
    result = run(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout


def test_json_has_every_process_and_region(holder):
    device = json.loads(output("top", "--json"))["devices"][-1]
    assert device["id"].startswith("CPU-") and (device["held_bytes"], device["committed_bytes"]) == (4 * MiB, 60 * MiB)
    [process] = device["processes"]
    figures = {"pid": holder, "budget_bytes": 64 * MiB, "live_bytes": 6 * MiB, "held_bytes": 4 * MiB}
    assert process.items() >= (figures | {"paused_bytes": 4 * MiB, "spilled_bytes": 0, "outside_bytes": None}).items()
    assert process["regions"] == {
        TAG: {"live_bytes": 3 * MiB, "held_bytes": 4 * MiB, "paused_bytes": 0},
        "asleep": {"live_bytes": 3 * MiB, "held_bytes": 0, "paused_bytes": 4 * MiB},
    }


def test_in_a_pipe_it_prints_once_and_tags_stay_text(holder):
    text = output("top")
    row = next(line for line in text.splitlines() if line.lstrip().startswith(str(holder)))
    assert " ".join(row.split()).endswith(") 64.00 MiB 6.00 MiB 4.00 MiB 4.00 MiB unknown")
    assert SHOWN_TAG in text and "\x1b" not in text and "spilled" not in text


@pytest.mark.parametrize(("height", "last"), [("200", b"asleep"), ("4", b"more lines")])
def test_in_a_terminal_it_refreshes_until_interrupted_and_says_what_does_not_fit(holder, height, last):
    environment = os.environ | {"TERM": "xterm", "LINES": height}
    with Terminal() as terminal, start("top", stdout=terminal.device, env=environment) as process:
        eventually(lambda: terminal.shown.count(last) >= 3)
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)
    assert b"\x1b[?1049l" in terminal.shown  # The shell has its screen back.


def samples(text):
    families = text_string_to_metric_families(text)
    return {(one.name, one.labels.get("tag")): one.value for family in families for one in family.samples}


def test_metrics_are_printed_or_served_on_loopback(holder):
    with start("metrics", "--port", "0") as server:
        address = server.stdout.readline().split()[-1]
        assert address.startswith("http://127.0.0.1:")
        served = fetch(address)
        second = run("metrics", "--port", address.split(":")[2].split("/")[0])
        assert "Give --port another" in second.stderr and second.returncode == 1
        server.send_signal(signal.SIGINT)
    assert server.returncode == 0
    for found in (samples(served), samples(output("metrics"))):
        assert found["pagewell_process_budget_bytes", None] == 64 * MiB
        assert found["pagewell_region_live_bytes", SHOWN_TAG] == 3 * MiB
        assert ("pagewell_process_outside_bytes", None) not in found
        assert found["pagewell_process_pauses_total", None] == 1
        assert found["pagewell_process_peak_held_bytes", None] == 8 * MiB


@pytest.mark.parametrize(("host", "shown"), [("localhost", "localhost"), ("::1", "[::1]"), ("[::1]", "[::1]")])
def test_metrics_are_served_where_host_says_until_terminated(holder, host, shown):
    if ":" in host:
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            pytest.skip("it needs IPv6 on loopback")
    with start("metrics", "--host", host, "--port", "0") as server:
        address = server.stdout.readline().split()[-1]
        assert address.startswith(f"http://{shown}:") and f'pid="{holder}"' in fetch(address)
        server.terminate()
    assert server.returncode == 0


@pytest.mark.parametrize("host", ["two..dots", ""])
def test_a_host_that_is_no_address_is_explained(host):
    result = run("metrics", "--host", host)
    assert result.returncode == 1 and "one of this machine's addresses" in result.stderr


def test_a_host_alone_serves_on_the_usual_port():
    with mock.patch.object(metrics, "start_http_server", side_effect=OSError(99, "not here")) as listen:
        with pytest.raises(OSError, match=r"cannot listen on 'node': not here\. Give --host"):
            metrics.main("node", None)
        assert listen.call_args.args[:2] == (9410, "node")


@pytest.mark.parametrize("command", ["top", "metrics"])
def test_tags_are_harmless_on_a_terminal_that_knows_only_ascii(holder, command):
    ascii_locale = {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0", "TERM": "dumb"}
    with Terminal() as terminal, start(command, stdout=terminal.device, env=os.environ | ascii_locale) as process:
        assert (process.communicate(timeout=PATIENCE)[1], process.returncode) == ("", 0)
        eventually(lambda: b"xe9" in terminal.shown)
    assert terminal.shown.isascii() and b"\x1b" not in terminal.shown


def test_a_tag_and_its_escaped_form_are_different_series():
    labels = [metrics._harmless({"tag": tag}, "utf-8")["tag"] for tag in ("\x1b\u202e", r"\x1b\u202e")]
    assert labels == [r"\x1b\u202e", r"\\x1b\\u202e"]


def test_a_stopped_process_is_still_shown(holder):
    os.kill(holder, signal.SIGSTOP)
    try:
        assert "asleep" in output("top") and 'tag="asleep"' in output("metrics")
    finally:
        os.kill(holder, signal.SIGCONT)


@pytest.mark.parametrize("command", ["top", "metrics"])
def test_an_unreadable_ledger_is_explained(tmp_path, command):
    (tmp_path / "ledger-GPU-1.v4").write_bytes(b"rubbish")
    result = run(command, env=os.environ | {"PAGEWELL_STATE_DIR": str(tmp_path)})
    errors = result.stderr
    assert result.returncode == 1 and "damaged" in errors and "ledger-GPU-1" in errors and "Traceback" not in errors


def test_looking_creates_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("PAGEWELL_STATE_DIR", str(tmp_path / "missing"))
    assert not any(device["processes"] for device in usage.snapshot()["devices"])
    assert not any(tmp_path.iterdir())


@pytest.fixture
def alone(tmp_path, monkeypatch):
    """A state folder of the test's own, and none of the variables of whatever launched the tests."""
    monkeypatch.setenv("PAGEWELL_STATE_DIR", str(tmp_path / "state"))
    for name in os.environ:
        if name.startswith(("SLURM_", "KUBERNETES_", "OMPI_", "PMI_")) or name in ("RANK", "POD_NAME", "PAGEWELL_NAME"):
            monkeypatch.delenv(name)


def table():
    console = Console(width=200)
    with console.capture() as captured:
        console.print(top.render(usage.snapshot(), "utf-8"))
    return [" ".join(line.split()) for line in captured.get().splitlines()]


def printed_metrics(capsysbinary):
    metrics.main(None, None)
    return capsysbinary.readouterr().out.decode()


def figures_after(steps):
    """The CPU's, once the steward has published what the steps did."""
    program = f"""{ON_THE_HEAP}
import json, pagewell
from pagewell._monitor import usage
{steps}
assert allocate(1)
while not any(one["live_bytes"] % 2 for one in usage.snapshot()["devices"][-1]["processes"]):
    time.sleep(0.01)
print(json.dumps(usage.snapshot()["devices"][-1]))
"""
    return json.loads(subprocess.check_output([sys.executable, "-c", program], timeout=PATIENCE))


def test_moves_errors_and_peaks_are_counted(alone):
    device = figures_after("""
assert library.pagewell_set_budget(cpu, b"16MiB") == 0
library.pagewell_enter_region(b"weights", 0, 0)
assert allocate(6 << 20)
library.pagewell_leave_region()
assert not allocate(20 << 20)
for _ in range(2):
    _core.region.pause(["weights"], None)
    _core.region.pause(["weights"], None)  # It moves nothing.
    pagewell.resume("weights")
_core.region.pause(["weights"], None)
assert allocate(14 << 20)
try:
    pagewell.resume("weights")
except Exception as error:
    assert "budget" in str(error)
library.pagewell_free(cpu, pointer)
pagewell.trim()
""")
    [process] = device["processes"]
    counters = process["counters"]
    assert (
        counters == device["counters"] and counters.keys() == usage._NOTHING_COUNTED.keys() == metrics._COUNTERS.keys()
    )
    assert counters.pop("pause_seconds") > 0 and counters.pop("resume_seconds") > 0
    moved = {"moved_out_bytes": 18 * MiB, "moved_in_bytes": 12 * MiB}
    assert counters == {"out_of_memory_errors": 1, "pauses": 3, "resumes": 2, "switches": 0, "wait_seconds": 0} | moved
    assert (process["peak_live_bytes"], process["peak_held_bytes"]) == (20 * MiB, 14 * MiB)
    assert process["held_bytes"] == 2 * MiB


def test_an_unspill_counts_as_moving_in(alone):
    [process] = figures_after("""
assert library.pagewell_set_budget(cpu, b"8MiB") == 0
_core.spill.enable("cpu")
assert allocate(8 << 20)
first = ctypes.c_void_p(pointer.value)
assert allocate(4 << 20)
library.pagewell_free(cpu, first)
assert pagewell.unspill() == 0
""")["processes"]
    assert (process["peak_spilled_bytes"], process["spilled_bytes"]) == (4 * MiB, 0)
    assert (process["counters"]["moved_in_bytes"], process["counters"]["resumes"]) == (4 * MiB, 0)


def test_a_forked_child_counts_for_itself(alone):
    device = figures_after("""
assert library.pagewell_set_budget(cpu, b"8MiB") == 0
assert not allocate(20 << 20)
if os.fork() == 0:
    os._exit(allocate(20 << 20))
os.wait()
""")
    assert [one["counters"]["out_of_memory_errors"] for one in (device, *device["processes"])] == [2, 1]


def test_an_error_that_ends_its_process_still_counts_for_the_device(alone):
    for count in (1, 2):
        run_out_of_memory()
        device = usage.snapshot()["devices"][-1]
        assert (device["processes"], device["counters"]["out_of_memory_errors"]) == ([], count)


def test_a_device_that_nvml_does_not_list_stays_only_if_it_has_counted_anything(alone):
    def listed():
        return [
            (one["total_bytes"], one["counters"]["pauses"])
            for one in usage.snapshot()["devices"]
            if one["id"] == "GPU-a"
        ]

    with ledger_writer():
        assert listed() == [(990 * MiB, 0)]
    assert listed() == []
    with ledger_writer() as writer:
        writer.stdin.write(b"\n")
    assert listed() == [(None, 1)] and "total unknown, held 0 B, held or reserved 0 B, outside unknown" in table()


SHOWS_ITSELF = f"""{ON_THE_HEAP}
import multiprocessing, subprocess
def show():
    os.environ.setdefault("RANK", "5")
    assert allocate(1)
    from pagewell._monitor import usage
    while not any(one["live_bytes"] for one in usage.snapshot()["devices"][-1]["processes"]):
        time.sleep(0.01)
    for command in (["top"], ["top", "--json"], ["metrics"]):
        subprocess.run([sys.executable, "-m", "pagewell", *command], check=True)
if __name__ == "__main__":
    if "spawn" in sys.argv:
        worker = multiprocessing.get_context("spawn").Process(target=show)
        worker.start()
        worker.join()
    else:
        show()
"""


@pytest.mark.parametrize(
    ("options", "command", "variables", "shown"),
    [
        ([], ["-X", "hunter2", "fit.py"], {"SLURM_JOB_ID": "77", "RANK": "0"}, "fit.py ({}, rank 0, job 77)"),
        ([], ["fit.py", "spawn"], {"POD_NAME": "train-0"}, "fit.py ({}, rank 5, pod train-0)"),
        (["--name", "[red]\x1bé"], ["-m", "fit"], {"RANK": "5"}, r"[red]\x1bé ({}, rank 5)"),
    ],
)
def test_a_process_is_shown_by_name_and_never_with_arguments(alone, tmp_path, options, command, variables, shown):
    (tmp_path / "fit.py").write_text(SHOWS_ITSELF)
    words = ["run", *options, "--", sys.executable, *command, "--token", "hunter2"]
    result = run(*words, cwd=tmp_path, env=os.environ | variables)
    assert result.returncode == 0 and shown.format(USER) in result.stdout, result.stdout + result.stderr
    assert "hunter2" not in result.stdout and "\x1b" not in result.stdout
    assert not any(b"hunter2" in path.read_bytes() for path in (tmp_path / "state").glob("ledger-*"))


@pytest.mark.parametrize("name", ["", "é" * 101])
def test_a_name_of_the_wrong_length_is_refused(name):
    result = run("run", "--name", name, "--", "true")
    assert result.returncode == 2 and "--name takes 1 to 200 bytes" in result.stderr


def test_a_neighbours_error_has_the_name(alone):
    program = """
import monitor_support
from pagewell._devices import budgets
with monitor_support.nvml_with([]):
    budgets.for_command("90%")
"""
    with ledger_writer(env=os.environ | {"PAGEWELL_NAME": "the-rollout-server"}) as writer:
        options = {"cwd": os.path.dirname(__file__), "env": os.environ | {"CUDA_VISIBLE_DEVICES": "0"}}
        errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, **options).stderr
    assert f"pid {writer.pid} ('the-rollout-server') holds 100.00 MiB" in errors


def test_other_libraries_are_shown_by_name(alone, capsysbinary):
    with ledger_writer(), nvml_with([]):
        [process] = usage.snapshot()["devices"][0]["processes"]
        lines, text = table(), printed_metrics(capsysbinary)
    assert process["libraries"] == {"libnccl.so.2": 200 * MiB, "lib\x1b[31m\\xff.so": 30 * MiB}
    assert lines[5:7] == ["libnccl.so.2 200.00 MiB", r"lib\x1b[31m\xff.so 30.00 MiB"]
    [family] = (one for one in text_string_to_metric_families(text) if one.name == "pagewell_library_used_bytes")
    found = {one.labels["library"]: one.value for one in family.samples}
    assert found == {"libnccl.so.2": 200 * MiB, r"lib\x1b[31m\\xff.so": 30 * MiB}


@pytest.mark.parametrize(("used", "outside"), [(600 * MiB, 500 * MiB), (0, None), (None, None)])
def test_memory_outside_the_heap_is_nvmls_or_unknown(alone, used, outside):
    with ledger_writer() as writer, nvml_with([(writer.pid, used)]):
        device = usage.snapshot()["devices"][0]
    assert (device["outside_bytes"], device["processes"][0]["outside_bytes"]) == (600 * MiB, outside)
    assert device["unmanaged_processes"] == []


@contextlib.contextmanager
def stranger(folder, first="pass"):
    """A process without pagewell."""
    (folder / "serve.py").write_text(f"import ctypes, sys; {first}; print(flush=True); sys.stdin.read()")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": os.environ | {"SLURM_JOB_ID": "12"}}
    with child([sys.executable, folder / "serve.py", "--token", "hunter2"], **pipes) as process:
        assert process.stdout.readline() == b"\n"
        yield process.pid


def test_gpu_processes_without_pagewell_are_listed(alone, tmp_path, capsysbinary):
    with stranger(tmp_path) as pid, as_on_the_host(), nvml_with([(pid, 50 * MiB)], graphics=[(os.getpid(), None)]):
        listed = {one["pid"]: one for one in usage.snapshot()["devices"][0]["unmanaged_processes"]}
        lines, text = table(), printed_metrics(capsysbinary)
    who = {"name": "serve.py", "user": USER, "rank": None, "slurm_job": "12", "pod": None}
    assert listed[pid] == {"pid": pid, **who, "used_bytes": 50 * MiB, "may_be_managed": False}
    assert listed[os.getpid()]["used_bytes"] is None
    assert f"{pid} serve.py ({USER}, job 12, unmanaged) 50.00 MiB" in lines
    assert samples(text)["pagewell_unmanaged_process_used_bytes", None] == 50 * MiB and "hunter2" not in text


def test_in_a_container_the_hosts_pid_is_not_taken_for_a_process_that_has_no_cuda(alone, tmp_path, capsysbinary):
    (tmp_path / "libcuda.so.1").write_bytes(b"mapped")
    maps_cuda = f"import mmap; f = open({str(tmp_path / 'libcuda.so.1')!r}, 'r+b'); m = mmap.mmap(f.fileno(), 0)"

    def listed():
        return [(one["name"], one["may_be_managed"]) for one in usage.snapshot()["devices"][0]["unmanaged_processes"]]

    with mock.patch.object(processes, "_HOSTS_NAMESPACE", -1):
        with stranger(tmp_path) as pid, nvml_with([(pid, 400 * MiB)]):
            assert listed() == [(None, False)]
            with ledger_writer():  # NVML may mean this one, so the metrics must not have it twice.
                assert listed() == [(None, True)] and f"{pid} unknown (may be one of the above) 400.00 MiB" in table()
                assert ("pagewell_unmanaged_process_used_bytes", None) not in samples(printed_metrics(capsysbinary))
        with stranger(tmp_path, maps_cuda) as pid, nvml_with([(pid, 400 * MiB)]), ledger_writer():
            assert listed() == [("serve.py", False)]


def test_a_process_that_only_keeps_a_reservation_casts_no_doubt_on_strangers(alone):
    idle = {"pid": 1, "pid_namespace": 1, "peak_held": 0}
    for entry, doubtful in [(idle, False), (idle | {"peak_held": MiB}, True)]:
        [row] = processes.sort_out({2**31: MiB}, [entry]).unmanaged
        assert row["may_be_managed"] == doubtful


def test_a_process_on_a_mig_instance_is_not_listed_again_under_its_gpu(alone):
    with ledger_writer() as writer, as_on_the_host():
        with nvml_with([(writer.pid, 400 * MiB), (os.getpid(), MiB)], partitioned=True):
            parent, _cpu, instance = usage.snapshot()["devices"]
        assert [one["pid"] for one in parent["unmanaged_processes"]] == [os.getpid()]
        assert [one["pid"] for one in instance["processes"]] == [writer.pid]


def test_from_the_host_a_process_in_a_container_is_listed_once(alone):
    container = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--kill-child"]
    if subprocess.run([*container, "true"], capture_output=True).returncode != 0:
        pytest.skip("it needs to make a pid namespace")
    with ledger_writer(*container) as outer, as_on_the_host():
        pid = int(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text())
        with nvml_with([(pid, 600 * MiB)]):
            device = usage.snapshot()["devices"][0]
            [process] = device["processes"]
            assert (process["pid"], process["other_container"], process["outside_bytes"]) == (1, True, 500 * MiB)
            assert device["unmanaged_processes"] == []

            # Linux does not tell which namespace another user's process is in.
            here = processes.pid_namespace()
            with mock.patch.object(processes, "pid_namespace", lambda pid="self": here if pid == "self" else 0):
                [row] = usage.snapshot()["devices"][0]["unmanaged_processes"]
            assert (row["name"], row["may_be_managed"]) == ("writer", True)


def test_a_budget_on_the_only_gpu_is_reserved_before_cuda_starts(tmp_path):
    program = """
import pagewell, test_top
with test_top.nvml_with([]):
    pagewell._devices.budgets.reserve("cuda", None, b"50%")
    assert pagewell._monitor.usage.snapshot()["devices"][0]["processes"][0]["budget_bytes"] == 495 << 20
    assert pagewell._core.devices() == []
    with test_top.pytest.raises(MemoryError, match="does not fit device GPU-a"):
        pagewell._devices.budgets.for_command("51%")
    with test_top.pytest.raises(ValueError, match="last visible GPU is cuda:0"):
        pagewell._devices.budgets.reserve("cuda", 1, b"50%")
    pagewell._devices.budgets.withdraw("cuda")
    pagewell._devices.budgets.for_command("100%")
"""
    environment = os.environ | {"PAGEWELL_STATE_DIR": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0"}
    subprocess.run([sys.executable, "-c", program], env=environment, cwd=os.path.dirname(__file__), check=True)


def gpus(*names, partitioned=False):
    uuids = ["GPU-8932f9", "GPU-89aa00", "GPU-77cc11"]
    return [nvml.Gpu(uuid, name, 1, 0, partitioned, {}) for uuid, name in zip(uuids, names, strict=False)]


@pytest.mark.parametrize(
    ("setting", "expected"),
    [
        (None, [0, 1, 2]),
        ("", []),
        ("-1", []),
        ("2,1", [2, 1]),
        ("0,2,-1,1", [0, 2]),
        ("0,9,0", [0]),
        ("1gpu2, 2x", [1, 2]),
        ("0,1,0", []),
        ("0,,1", [0]),
        ("GPU-77,GPU-893", [2, 0]),
        ("GPU-77,GPU-89,GPU-893", [2]),
        ("GPU-77,GPU-77c", []),
        ("GPU-77,0", [2]),
        ("1,GPU-77", [1]),
        ("GPU-ff", []),
        ("MIG-1234", None),
    ],
)
def test_visible_devices_are_read_as_the_driver_reads_them(setting, expected):
    found = gpus("H100", "H100", "H100")
    environment = {"CUDA_MPS_PIPE_DIRECTORY": "/proc"} | ({} if setting is None else {"CUDA_VISIBLE_DEVICES": setting})
    assert nvml.visible(found, environment) == (expected and [found[index] for index in expected])


def test_an_order_that_only_the_driver_knows_is_not_guessed(tmp_path):
    unlike, alike, mps = gpus("H100", "T4"), gpus("T4", "T4"), {"CUDA_MPS_PIPE_DIRECTORY": str(tmp_path)}
    assert nvml.visible(unlike, mps | {"CUDA_VISIBLE_DEVICES": "1"}) is None
    assert nvml.visible(unlike, mps | {"CUDA_DEVICE_ORDER": "PCI_BUS_ID"}) == unlike
    assert nvml.visible(unlike, mps | {"CUDA_VISIBLE_DEVICES": "GPU-89a"}) == unlike[1:]
    assert nvml.visible(gpus("H100", partitioned=True), mps) is None
    (tmp_path / "control").touch()
    assert nvml.visible(alike, mps) is None
