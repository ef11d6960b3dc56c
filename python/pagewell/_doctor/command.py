"""The command's signature. Every start of `pagewell` imports this module, so the work is imported late."""

from typing import Annotated

import typer


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object instead of the list.")] = False,
    build: Annotated[bool, typer.Option("--build", help="Compile the PyTorch layers now. Needs no GPU.")] = False,
) -> None:
    """Check this machine, and say how to mend each problem. Fails only where `run` would."""
    from pagewell._doctor import console

    raise typer.Exit(console.main(as_json, build))
