"""What `pagewell run` says at the end: the JSON report and the summary, from the files its processes left."""

import json
from pathlib import Path
from typing import Any

from pagewell._base.text import size_text

_SUMMARY_ROWS = 8
_NAMED_PROCESSES = 4


def gather(folder: Path, failures: list[str], status: int, running: dict[int, str]) -> dict[str, Any]:
    """The largest heap's figures on top, and one entry for each other process and device beside them."""
    records = [json.loads(path.read_bytes()) for path in folder.glob("*.json")]
    with_pytorch = {record["pid"] for record in records}
    through_the_gate = [json.loads(path.read_bytes()) for path in folder.glob("*.gate")]
    records += [record for record in through_the_gate if record["pid"] not in with_pytorch]
    heaps = [
        {"spilling_percent": None, **figures, "pid": record["pid"], "device": device, "complete": record["complete"]}
        for record in records
        for device, figures in record["devices"].items()
    ]
    heaps.sort(key=lambda heap: (-heap["peak_held_bytes"], -heap["peak_live_bytes"], heap["pid"], heap["device"]))
    unused = {
        "peak_live_bytes": 0,
        "peak_held_bytes": 0,
        "peak_spilled_bytes": 0,
        "spilling_percent": None,
        "driver_calls": 0,
        "oom_events": 0,
        "pid": None,
        "device": None,
        "complete": not running and all(record["complete"] for record in records),
    }
    return {
        **(heaps[0] if heaps else unused),
        "others": heaps[1:],
        "out_of_memory": any(heap["oom_events"] for heap in heaps),
        "installed": bool(records),
        "failures": failures,
        "status": status,
        "running": [{"pid": pid, "name": name} for pid, name in running.items()],
    }


def summary(report: dict[str, Any], *, ends_the_rest: bool) -> list[str]:
    """`ends_the_rest` is for a container's first process, whose exit makes Linux kill all others."""
    heaps = [report, *report["others"]] if report["device"] else []
    running = {process["pid"] for process in report["running"]}
    lines = [_describe(heap, heap["pid"] in running) for heap in heaps[:_SUMMARY_ROWS]]
    if len(heaps) > _SUMMARY_ROWS:
        lines.append(f"and {len(heaps) - _SUMMARY_ROWS} smaller heaps, which --report lists")
    if (percent := max((heap["spilling_percent"] or 0 for heap in heaps), default=0)) > 50:
        lines.append(
            f"tensors were in host memory for {percent}% of the working time, which is slow. Try a smaller batch, "
            "and put any search for one under `pagewell.no_spill()`"
        )
    if failures := report["failures"]:
        more = f" ({len(failures) - 1} more failed)" if len(failures) > 1 else ""
        lines.append(f"failed: {failures[0]}{more}")
    elif not heaps:
        lines.append(_why_no_figures(report))
    if running:
        lines.append(_describe_running(report["running"], ends_the_rest))
    return lines


def _why_no_figures(report: dict[str, Any]) -> str:
    status = report["status"]
    ending = "ended" if status < 0 else f"failed with status {status}"
    if report["running"] and status == 0:
        return "no tensor has been seen on the heap so far"
    if not report["installed"] and status == 0:
        return "the command never imported PyTorch, so the heap was not used"
    if not report["installed"]:
        return f"the command {ending} before the heap was installed"
    if not report["complete"]:
        return "the heap was installed, but its use is unknown: a process ended abruptly before a sample showed any"
    if status != 0:
        return f"the heap was installed, but the command {ending} before it put a tensor there"
    return "the heap was installed, but no tensor was seen on it"


def _describe_running(running: list[dict[str, Any]], ends_the_rest: bool) -> str:
    listed = ", ".join(f"pid {process['pid']} ({process['name']})" for process in running[:_NAMED_PROCESSES])
    more = f" and {len(running) - _NAMED_PROCESSES} more" if len(running) > _NAMED_PROCESSES else ""
    if ends_the_rest:
        outlook = "They end now, since `run` is the container's first process. Have the command wait for them."
    else:
        outlook = "They and their children still get the heap when they import PyTorch. `pagewell top` shows them."
    return f"the command left processes running: {listed}{more}. {outlook}"


def _describe(heap: dict[str, Any], running: bool) -> str:
    live, held = heap["peak_live_bytes"], heap["peak_held_bytes"]
    ratio = f" ({held / live:.2f}x)" if live >= 2**27 else ""  # Below a few pages it only shows the page size.
    spilled = f", peak spilled {size_text(heap['peak_spilled_bytes'])}" if heap["peak_spilled_bytes"] else ""
    failures = {0: "", 1: ", out of memory once"}.get(
        heap["oom_events"], f", out of memory {heap['oom_events']:,} times"
    )
    reason = "it is still running" if running else "it did not exit normally"
    caveat = "" if heap["complete"] else f" (last sample: {reason})"
    return (
        f"pid {heap['pid']} on {heap['device']}: peak live {size_text(live)}, peak held {size_text(held)}{ratio}"
        f"{spilled}, {heap['driver_calls']:,} driver calls{failures}{caveat}"
    )
