"""`pagewell explain` on snapshots that PyTorch could have written: its figures, its text and its page."""

import copy
import gzip
import html
import json
import pickle
import re
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from test_replay_command import BAD, places, refused

from pagewell._cli import app
from pagewell._explain.analysis import explain
from pagewell._explain.figures import figures
from pagewell._replay import ReplayError
from pagewell._replay.sources import Source

MIB = 1 << 20
SITE = "/venv/lib/python3.12/site-packages"


def frame(file, line, name):
    return {"filename": file, "line": line, "name": name}


def at(line, *inner, file="/home/me/train.py"):
    return [*inner, frame(file, line, "main"), frame(file, 99, "<module>")]


def in_model(line):
    call = frame(f"{SITE}/torch/nn/modules/module.py", 1, "_call_impl")
    return frame("??", 0, "at::empty"), frame(f"{SITE}/transformers/modeling_llama.py", line, "forward"), call


LINEAR = frame(f"{SITE}/torch/nn/modules/linear.py", 1, "__init__")
BACKWARD = frame(f"{SITE}/torch/autograd/__init__.py", 1, "backward")
ADAM = frame(f"{SITE}/torch/optim/adam.py", 1, "_init_group")


class Program:
    def __init__(self):
        self.events, self.live = [], {}

    def make(self, size, frames):
        address = (len(self.events) + 1) << 32
        self.live[address] = {"addr": address, "size": size, "stream": 0, "frames": frames}
        self.events.append({"action": "alloc", **self.live[address]})
        return address

    def free(self, *addresses):
        for address in addresses:
            block = self.live.pop(address) | {"frames": at(98)}
            self.events += [{"action": "free_requested", **block}, {"action": "free_completed", **block}]

    def snapshot(self):
        segments = [
            {"address": address, "total_size": one["size"], "blocks": [{**one, "state": "active_allocated"}]}
            for address, one in self.live.items()
        ]
        return {"segments": segments, "device_traces": [self.events]}


def training(steps=6, leak=3 * MIB, file="/home/me/train.py"):
    """As on a GPU, the backward pass has no Python frames after its first gradient."""
    program = Program()
    program.make(10 * MIB, at(1, LINEAR))
    for step in range(steps):
        activations = [program.make(2 * MIB, at(2, *in_model(line))) for line in (10, 20, 20, 20, 20, 20)]
        if leak:
            program.make(leak, at(3, file=file))
        program.free(program.make(4, at(4, BACKWARD)))
        gradient = program.make(10 * MIB, [])
        program.free(*activations)
        if not step:
            program.make(20 * MIB, at(5, ADAM))
        program.free(program.make(MIB, at(5, ADAM)), gradient)
    return program


def explained(snapshot):
    return figures(explain(Source("", snapshot, 1 << 30))[0])


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(files, *options):
        for name, content in files.items():
            if content is not None:
                Path(name).write_bytes(content if isinstance(content, bytes) else pickle.dumps(content))
        with pytest.raises(SystemExit) as stop:
            app(["explain", *files, *options])
        return stop.value.code, *capsys.readouterr()

    return run


def test_holders_are_the_users_lines_at_the_peak_largest_first(command):
    report = json.loads(command({"s": training().snapshot()}, "--json")[1])
    assert [(one["line"], one["bytes"] // MIB, one["blocks"], one["kind"]) for one in report["holders"]] == [
        (5, 20, 1, "optimizer_state"),
        (3, 18, 6, "other"),
        (2, 12, 6, "activations"),
        (1, 10, 1, "parameters"),
        (4, 10, 1, "gradients"),
    ]
    assert {one["file"] for one in report["holders"]} == {"/home/me/train.py"}
    assert [(part["via"]["line"], part["bytes"]) for part in report["holders"][2]["parts"]] == [
        (20, 10 * MIB),
        (10, 2 * MIB),
    ]
    assert (report["peak_live_bytes"], report["steps"], report["peak_step"]) == (70 * MIB, 6, 6)
    assert [(one["line"], one["bytes_per_step"]) for one in report["growing"]] == [(3, 3 * MIB)]


def test_the_text_names_growth_failure_and_remedy(command):
    program = training()
    program.events.append({"action": "oom", "size": 500 * MIB, "device_free": 0, "frames": at(7)})
    status, out, err = command({"s": program.snapshot()})
    assert (status, err) == (0, "")
    assert "s, device 0: 70.00 MiB live at the peak, in step 6 of 6" in out
    assert "Grows with every step: /home/me/train.py:3, by 3.00 MiB a step." in out
    assert "Out of memory at /home/me/train.py:7, which asked for 500.00 MiB with 48.00 MiB live." in out
    assert "Remedy: What /home/me/train.py:3 makes is kept" in out


def test_results_that_are_collected_and_then_dropped_are_no_leak():
    program = Program()
    for _ in range(3):
        results = []
        for _ in range(8):
            program.free(*[program.make(MIB // 4, at(2, *in_model(line))) for line in (10, 20)])
            results.append(program.make(MIB, at(2, *in_model(30))))
        program.free(*results)
    assert "and is then freed" in explained(program.snapshot())["remedies"][0]


def test_without_a_leak_the_remedy_fits_the_largest_kind():
    program = training(leak=0)
    for _ in range(20):
        program.make(2 * MIB, at(8, *in_model(30 + len(program.events))))
    report = explained(program.snapshot())
    assert report["growing"] == [] and report["remedies"][0].startswith("Activations hold 57%. Use a smaller batch")


@pytest.mark.parametrize("first_event", [0, 3, 4])
def test_the_layers_of_a_model_are_not_steps(first_event):
    snapshot = training(leak=0).snapshot()
    del snapshot["device_traces"][0][:first_event]
    assert explained(snapshot)["growing"] == []


def test_a_loop_with_no_model_has_steps_too():
    program = Program()
    for _ in range(5):
        program.free(program.make(8 * MIB, at(1)))
        program.make(MIB, at(2))
    assert [(one["line"], one["bytes_per_step"]) for one in explained(program.snapshot())["growing"]] == [(2, MIB)]


def test_blocks_older_than_the_trace_are_not_blamed_on_the_line_that_frees_them():
    program = Program()
    freed, _ = program.make(9 * MIB, at(1)), program.make(MIB, at(2))
    program.events.clear()
    program.free(freed)
    holders = explained(program.snapshot())["holders"]
    assert [(one["name"], one["bytes"]) for one in holders] == [
        ("(older than the recording)", 9 * MIB),
        ("/home/me/train.py:2", MIB),
    ]


@pytest.mark.parametrize(
    ("files", "owner"),
    [
        ([f"{SITE}/torch/x.py", f"{SITE}/vllm/worker.py", f"{SITE}/vllm/main.py", "/venv/bin/vllm"], 1),
        ([r"C:\Users\me\anaconda3\envs\x\Lib\copy.py", r"C:\me\train.py"], 1),
        (["/tmp/torchinductor_me/ab/c.py", "/src/pytorch/torch/nn/x.py", "/usr/lib/python3.11/copy.py", "<stdin>"], 3),
        (["CUDACachingAllocator.cpp", "", "/tmp/ipykernel_1/2.py"], 2),
        ([f"{SITE}/torch/nn/x.py", "/home/me/torch/train.py"], 1),
        (["torch/nn/x.py", "model.py", "train.py"], 1),
    ],
)
def test_which_frame_is_the_users(files, owner):
    program = Program()
    program.make(MIB, [frame(file, 1, "f") for file in files])
    assert explained(program.snapshot())["holders"][0]["file"] == files[owner]


def test_a_snapshot_without_stacks_says_how_to_get_them(command):
    status, out, _ = command({str(Path(__file__).parents[2] / "benchmarks/traces/sft.pickle.gz"): None})
    assert status == 0 and "38.31 GiB live at the peak" in out
    assert "has no Python stacks" in out and "`pagewell replay` shows" in out


def test_ranks_stand_side_by_side(command):
    ranks = {f"rank{rank}.pickle": training(leak=9 * MIB * (rank == 2)).snapshot() for rank in (1, 2, 10)}
    command(ranks)
    out = command({".": None})[1]
    assert re.search(r"rank1\.pickle.*rank2\.pickle.*rank10\.pickle", out)
    assert re.search(r"- +54\.00 MiB +- +/home/me/train\.py:3", out)
    report = json.loads(command({".": None}, "--json")[1])
    assert [one["snapshot"] for one in (report, *report["others"])] == ["rank2.pickle", "rank1.pickle", "rank10.pickle"]


def test_it_needs_no_pytorch_or_numpy(tmp_path):
    hide = "import sys; sys.modules.update(torch=None, numpy=None); import pagewell._cli as c; c.app()"
    words = [sys.executable, "-c", hide, "explain", "/dev/stdin", "--html", tmp_path / "page.html"]
    done = subprocess.run(words, input=pickle.dumps(training().snapshot()), capture_output=True, check=True)
    assert b"70.00 MiB live" in done.stdout and (tmp_path / "page.html").exists()


@pytest.mark.parametrize("case", ["missing", "cut", "class", "other dict", "event is no dict", "negative size"])
def test_bad_input_gets_its_reason(command, case):
    content, reason = BAD[case]
    refused(command({"s": content}), reason)


def test_a_tar_archive_is_called_one(command):
    status, _, error = command({"ranks.tar.gz": gzip.compress(tarfile.TarInfo("rank0.pickle").tobuf())})
    assert status != 0 and "Unpack it" in error


def test_any_wrong_value():
    data = copy.deepcopy(training(steps=1).snapshot())
    data["device_traces"][0] = [*data["device_traces"][0][:2], {"action": "oom", "size": 1, "frames": at(1)}]
    data["device_traces"][0][0] |= {"pagewell_step": 1, "pagewell_kind": "parameters", "time_us": 1}
    data["pagewell"] = [{"device": 0, "name": "cpu", "dropped_blocks": 1}]
    data["external_annotations"] = [{"name": "pagewell.region", "device": 0, "tag": "t", "live_bytes": "1"}]
    for holder, key in list(places(data)):
        right = holder[key]
        for wrong in (None, True, -1, 1 << 999, 0.5, "\udcff", b"x", [[]], {}):
            holder[key] = wrong
            try:
                outcome = json.dumps(list(map(figures, explain(Source("", data, 1 << 20), with_timeline=True))))
            except ReplayError as error:
                outcome = str(error)
            assert outcome.endswith(("]", ".")), (key, wrong)
        holder[key] = right


@pytest.mark.parametrize(("path", "reason"), [("no/page.html", "folder that exists"), ("s", "overwrite")])
def test_a_bad_path_for_the_page_is_refused_first(command, path, reason):
    content = pickle.dumps(training().snapshot())
    refused(command({"s": content}, "--html", path), reason)
    assert Path("s").read_bytes() == content


MARKUP = "</script><img src=x onerror=alert(1)><a href='x'>%{y}$data\x1b.py"
SHOWN = MARKUP.replace("\x1b", "\\x1b")

# It uses the page as a reader would, and leaves what it saw in the title.
READER = """<script>
const lines = () => [...document.querySelectorAll("#holders summary")].map((one) => one.childNodes[1].data);
const texts = (selector) => [...document.querySelectorAll(selector)].map((one) => one.textContent);
addEventListener("load", () => setTimeout(() => {
  const seen = {first: lines(), legend: texts(".legendtext"), peak: texts(".annotation-text"),
                regions: texts("#regions"), areas: texts(".scatterlayer .js-fill").length,
                ranks: texts("#ranks th"), injected: texts("img, a").length};
  document.querySelector("#holders button").click();
  seen.sorted = lines();
  search.value = "ADAM";
  search.dispatchEvent(new Event("input"));
  seen.found = lines();
  choice.selectedIndex = 0;
  choice.dispatchEvent(new Event("change"));
  seen.other = texts("#headline");
  document.title = JSON.stringify(seen);
}, 500));
</script>"""


def test_a_name_stays_text_in_a_terminal(command):
    out = command({"[red]\x1b": training(file=MARKUP).snapshot()})[1]
    assert "[red]\\x1b, device 0" in out and SHOWN in out and "\x1b" not in out


CHROMIUM = shutil.which("chromium-headless-shell") or shutil.which("chromium")


@pytest.mark.skipif(not CHROMIUM, reason="it needs Chromium")
def test_the_page_in_a_browser(command):
    leaking = training(file=MARKUP).snapshot()
    leaking["external_annotations"] = [{"name": "pagewell.region", "device": 0, "tag": MARKUP, "live_bytes": "5"}]
    assert command({"<b>a": training(leak=0).snapshot(), "b": leaking}, "--html", "page.html")[0] == 0
    Path("read.html").write_text(Path("page.html").read_text("utf-8") + READER, "utf-8")
    offline = "--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"
    options = "--headless", "--no-sandbox", "--user-data-dir=profile", "--window-size=1200,900", *offline
    done = subprocess.run(
        [CHROMIUM, *options, "--virtual-time-budget=10000", "--dump-dom", Path("read.html").absolute().as_uri()],
        capture_output=True,
        timeout=300,
    )
    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", done.stdout.decode())[1]))
    train = "/home/me/train.py:{}".format
    assert seen["first"] == [train(5), f"{SHOWN}:3", train(2), train(1), train(4)]
    assert seen["sorted"] == [train(1), train(2), train(4), train(5), f"{SHOWN}:3"]
    assert seen["found"] == [train(5)]
    assert f"…{SHOWN[-37:]}:3" in seen["legend"] and len(seen["legend"]) == seen["areas"] == 5
    assert (seen["peak"], seen["injected"]) == (["peak: 70.00 MiB"], 0)
    assert seen["regions"] == [f"Regions: '{SHOWN}' 5 B"]
    assert seen["ranks"] == ["Line", "<b>a, device 0", "b, device 0"]
    assert seen["other"][0].startswith("52.00 MiB live")
