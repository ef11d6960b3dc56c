"""The command line. Each command loads its own code late, so that none pays for the others."""

import contextlib
import enum
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from pagewell._base.text import printable
from pagewell._run.replace import REPLACEMENTS

app = typer.Typer(
    help="A compact heap for accelerator memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _show_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"pagewell {version('pagewell')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    pass


def _device_number(text: str) -> int:
    try:
        return int(text.removeprefix("cuda:").removeprefix("npu:"))
    except ValueError:
        raise typer.BadParameter(f"{text!r} is not a device. Give its number, as in 0 or cuda:0.") from None


# Options end at the command's name, so that the command's own options need no `--` before them.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="COMMAND", hidden=True)],
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Write the peaks here as JSON.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The command's cap and reservation on a device: 20GiB, 40%.")
    ] = None,
    spill: Annotated[
        bool, typer.Option("--spill", help="Use host memory for what passes the budget or the device's memory.")
    ] = False,
    large_blocks: Annotated[
        str | None,
        typer.Option(metavar="KIND", help="Memory that transfer engines can register: plain or transferable."),
    ] = None,
    gate: Annotated[
        bool | None,
        typer.Option(
            "--gate/--no-gate", show_default=False, help="Insist on the gate in front of the driver, or leave it out."
        ),
    ] = None,
    all_memory: Annotated[
        bool, typer.Option("--all-memory", help="Serve cudaMalloc too, for any CUDA program.")
    ] = False,
    take_turns: Annotated[
        bool,
        typer.Option(
            "--take-turns", help="Share the GPU with programs that do not fit beside it. Implies --all-memory."
        ),
    ] = False,
    slice_seconds: Annotated[
        float | None,
        typer.Option("--slice", metavar="SECONDS", help="A busy turn's length. By default, 16 times that of a switch."),
    ] = None,
    name: Annotated[
        str | None,
        typer.Option("--name", metavar="NAME", help="What `top` and `metrics` call the command's processes."),
    ] = None,
    replace: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NAME,...", help=f"Have these imports give pagewell's modules: {', '.join(REPLACEMENTS)}."
        ),
    ] = None,
    explain: Annotated[
        bool, typer.Option("--explain", help="Say which lines hold the memory: at an error, on SIGUSR1 and at exit.")
    ] = False,
) -> None:
    """Run a command with every PyTorch process in it on the heap.

    For example: pagewell run --budget 40% -- python train.py
    """
    from pagewell._run import launch
    from pagewell._run.options import Options

    options = Options(
        replace=replace or [],
        budget=budget,
        spill=spill,
        large_blocks=large_blocks,
        name=name,
        explain=explain,
        gate=gate,
        all_memory=all_memory,
        take_turns=take_turns,
        slice_seconds=slice_seconds,
    )
    launch.run(command, options, report)


_Pids = Annotated[
    list[int], typer.Argument(metavar="PID...", min=1, help="Processes, or `run`s for all of their commands.")
]


class _Keep(enum.Enum):
    host = "host"
    disk = "disk"


@app.command()
def pause(
    pids: _Pids,
    keep: Annotated[_Keep, typer.Option(help="Where the contents wait.")] = _Keep.host,
    release: Annotated[bool, typer.Option("--release", help="Give up the CUDA context too.")] = False,
) -> None:
    """Move processes' GPU memory out. Their CPU threads run on, and their GPU calls wait for `resume`."""
    from pagewell import _outside

    raise typer.Exit(_outside.pause(pids, keep is _Keep.disk, release))


@app.command()
def resume(
    pids: _Pids,
    timeout: Annotated[float, typer.Option(metavar="SECONDS", help="How long to wait for room.")] = 0,
) -> None:
    """Bring paused processes' GPU memory back."""
    from pagewell import _outside

    if not timeout >= 0:
        raise typer.BadParameter("Give seconds, from zero to inf.", param_hint="--timeout")
    raise typer.Exit(_outside.resume(pids, timeout))


_Snapshots = Annotated[
    list[Path],
    typer.Argument(metavar="SNAPSHOT...", readable=False, help="Pickles, JSON, zip, the viewer's HTML, or folders."),
]


@app.command()
def explain(
    snapshots: _Snapshots,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")] = False,
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Write a page with a chart and a table.")
    ] = None,
) -> None:
    """Say which lines hold the memory in PyTorch memory snapshots. Needs no GPU."""
    from pagewell._explain import console

    raise typer.Exit(console.main(snapshots, as_json, html))


@app.command()
def replay(
    snapshots: _Snapshots,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")] = False,
    plot: Annotated[
        Path | None,
        typer.Option(metavar="FILE", readable=False, help="Draw memory over the trace (PNG, JPEG, SVG or PDF)."),
    ] = None,
    device: Annotated[
        int | None,
        typer.Option(
            metavar="N", parser=_device_number, help="Replay this device alone. By default, all, the largest first."
        ),
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Show how much would spill past this budget, such as 20GiB.")
    ] = None,
) -> None:
    """Show what pagewell would hold for a PyTorch memory snapshot. Needs no GPU."""
    from pagewell._replay import console

    raise typer.Exit(console.main(snapshots, as_json, plot, device, budget))


@app.command()
def top(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and end.")] = False) -> None:
    """Show who holds each device: processes, budgets and regions. Ctrl-C ends it."""
    from pagewell._monitor import top

    with _explaining_os_errors():
        top.main(as_json)


@app.command()
def metrics(
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Serve them on this port. 0 picks a free one.")
    ] = None,
    host: Annotated[
        str | None,
        typer.Option(metavar="ADDRESS", help="Serve them here, and not on 127.0.0.1. The port defaults to 9410."),
    ] = None,
) -> None:
    """Print what `top` shows in Prometheus's format, or serve it."""
    from pagewell._monitor import metrics

    with _explaining_os_errors():
        metrics.main(host, port)


@app.command()
def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the list.")] = False,
    build: Annotated[bool, typer.Option("--build", help="Compile the PyTorch layers now. Needs no GPU.")] = False,
) -> None:
    """Check this machine, and say how to mend each problem. Fails only where `run` would."""
    from pagewell._doctor import console

    raise typer.Exit(console.main(as_json, build))


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        typer.echo(printable(f"pagewell: {error}"), err=True)
        raise typer.Exit(1) from None
