"""The command line. Each command loads its own code late, so that none pays for the others."""

from pathlib import Path
from typing import Annotated

import typer

from pagewell._doctor.command import doctor
from pagewell._replay.command import replay
from pagewell._top_commands import metrics, top

app = typer.Typer(
    help="A compact heap for accelerator memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


# Options end at the command's name, so that the command's own options need no `--` before them.
@app.command(context_settings={"allow_interspersed_args": False})
def run(
    command: Annotated[list[str], typer.Argument(metavar="-- COMMAND...", help="The program and its arguments.")],
    report: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Write the peaks here as JSON.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="The command's cap and reservation on a device: 20GiB, 40%.")
    ] = None,
    spill: Annotated[
        bool, typer.Option("--spill", help="Use host memory for what passes the budget or the device's memory.")
    ] = False,
    replace: Annotated[
        list[str] | None, typer.Option(metavar="NAME,...", help="Have these imports give pagewell's modules.")
    ] = None,
) -> None:
    """Run a command with every PyTorch process in it on the heap."""
    from pagewell import _run

    _run.run(command, report, replace or [], budget, spill=spill)


app.command()(replay)
app.command()(top)
app.command()(metrics)
app.command()(doctor)
