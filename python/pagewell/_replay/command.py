"""The command's signature. Every start of `pagewell` imports this module, so the work is imported late."""

from pathlib import Path
from typing import Annotated

import typer


def replay(
    snapshot: Annotated[
        Path,
        typer.Argument(metavar="SNAPSHOT", readable=False, help="From torch.cuda.memory._dump_snapshot; may be gzip."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the table.")] = False,
    plot: Annotated[
        Path | None, typer.Option(metavar="FILE", readable=False, help="Draw memory over the trace (PNG, SVG or PDF).")
    ] = None,
    device: Annotated[
        int | None, typer.Option(metavar="N", help="Replay this device alone. By default, all, the largest first.")
    ] = None,
    budget: Annotated[
        str | None, typer.Option(metavar="SIZE", help="Show how much would spill past this budget, such as 20GiB.")
    ] = None,
) -> None:
    """Show what pagewell would hold for a PyTorch memory snapshot. Needs no GPU."""
    from pagewell._replay import console

    raise typer.Exit(console.main(snapshot, as_json, plot, device, budget))
