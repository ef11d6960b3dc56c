"""`pagewell top`: who holds each device."""

import contextlib
import io
import json
import sys
import time
from typing import Any

from rich.console import Console, Group, RenderableType
from rich.live import Live
from rich.segment import SegmentLines
from rich.table import Table
from rich.text import Text

from pagewell._base.text import printable, size_text
from pagewell._monitor import usage

_REFRESH_SECONDS = 1
_DEVICE_FIGURES = {"total": "total", "held": "held", "committed": "held or reserved", "outside": "outside"}
_FACTS = {"user": "", "rank": "rank ", "slurm_job": "job ", "pod": "pod "}


def main(as_json: bool) -> None:
    snapshot = usage.snapshot()
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # In any locale, rich cuts a cell short with an ellipsis.
    console = Console()
    if as_json:
        print(json.dumps(snapshot, indent=2))
    elif not console.is_terminal or console.is_dumb_terminal:
        Console(width=200).print(render(snapshot, console.encoding))
    else:
        live = Live(
            _fitted(render(snapshot, console.encoding), console), console=console, screen=True, auto_refresh=False
        )
        with contextlib.suppress(KeyboardInterrupt), live:
            while True:
                live.refresh()
                time.sleep(_REFRESH_SECONDS)
                live.update(_fitted(render(usage.snapshot(), console.encoding), console))


def render(snapshot: dict[str, Any], encoding: str) -> Group:
    parts: list[RenderableType] = []
    for device in snapshot["devices"]:
        title = " ".join(filter(None, [device["name"], device["id"]]))
        figures = ", ".join(f"{label} {_size(device[f'{key}_bytes'])}" for key, label in _DEVICE_FIGURES.items())
        if device["orphaned_bytes"]:
            figures += f", orphaned {size_text(device['orphaned_bytes'])}"
        listed = device["processes"], device["unmanaged_processes"]
        body = _table(*listed, encoding) if any(listed) else Text("No pagewell process.", "dim")
        parts += [Text(printable(title, encoding), "bold"), Text(figures), body, Text()]
    return Group(*parts[:-1])


def _fitted(view: RenderableType, console: Console) -> RenderableType:
    """A terminal that is too short would hide processes without a word."""
    lines = console.render_lines(view, pad=False)
    if len(lines) <= console.height:
        return view
    shown = lines[: console.height - 1]
    notice = Text(f"{len(lines) - len(shown)} more lines: see `pagewell top | less`", "reverse", no_wrap=True)
    return Group(SegmentLines(shown, new_lines=True), notice)


def _table(processes: list[dict[str, Any]], unmanaged: list[dict[str, Any]], encoding: str) -> Table:
    rare = [
        column for column in ("paged_out", "spilled", "orphaned") if any(one[f"{column}_bytes"] for one in processes)
    ]
    columns = ["live", "held", "paused", *rare, "outside"]
    table = Table(box=None, pad_edge=False, padding=(0, 0, 0, 1))
    pid_width = max(len(str(one["pid"])) for one in processes + unmanaged)
    table.add_column("pid", justify="right", no_wrap=True, min_width=pid_width)
    table.add_column("name", overflow="fold")
    for column in ["budget", *columns]:
        table.add_column(column.replace("_", " "), justify="right", no_wrap=True)
    up_to_outside = [""] * len(columns)
    for process in processes:
        budget = size_text(process["budget_bytes"]) if process["budget_bytes"] else "-"
        figures = [_size(process[f"{column}_bytes"]) for column in columns]
        table.add_row(str(process["pid"]), _label(process, _notes(process), encoding), budget, *figures)
        for tag, region in process["regions"].items():
            figures = [size_text(region[f"{column}_bytes"]) for column in columns[:3]]
            table.add_row("", Text(f"  {printable(tag, encoding)}"), "", *figures, style="cyan")
        for library, size in sorted(process["libraries"].items(), key=lambda item: -item[1]):
            table.add_row("", Text(f"  {printable(library, encoding)}"), *up_to_outside, size_text(size), style="dim")
    for process in unmanaged:
        note = "may be one of the above" if process["may_be_managed"] else "unmanaged"
        label = _label(process, [note], encoding)
        table.add_row(str(process["pid"]), label, *up_to_outside, _size(process["used_bytes"]))
    return table


def _notes(process: dict[str, Any]) -> list[str]:
    errors = process["counters"]["out_of_memory_errors"]
    notes = {
        "other container": process["other_container"] and not process["pod"],
        "shared budget": process["shares_budget_with"],
        "takes turns": process["takes_turns"],
        "waiting" if process["waiting"] else process["state"]: process["waiting"] or process["state"],
        f"out of memory {errors} times" if errors > 1 else "out of memory once": errors,
    }
    return [note for note, applies in notes.items() if applies]


def _label(process: dict[str, Any], notes: list[str], encoding: str) -> Text:
    facts = [f"{prefix}{process[key]}" for key, prefix in _FACTS.items() if process[key] is not None] + notes
    details = printable(f" ({', '.join(facts)})", encoding) if facts else ""
    return Text.assemble(printable(process["name"] or "unknown", encoding), (details, "dim"))


def _size(size: int | None) -> str:
    return "unknown" if size is None else size_text(size)
