"""The signatures of `top` and `metrics`. Every start of `pagewell` imports them, so the work is imported late."""

import contextlib
from collections.abc import Iterator
from typing import Annotated

import typer


def top(as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, and end.")] = False) -> None:
    """Show who holds each device: processes, budgets and regions. Ctrl-C ends it."""
    from pagewell import _top

    with _explaining():
        _top.main(as_json)


def metrics(
    port: Annotated[
        int | None, typer.Option(metavar="N", min=0, max=65535, help="Serve them on 127.0.0.1. 0 picks a free port.")
    ] = None,
) -> None:
    """Print what `top` shows in Prometheus's format, or serve it."""
    from pagewell import _metrics

    with _explaining():
        _metrics.main(port)


@contextlib.contextmanager
def _explaining() -> Iterator[None]:
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        typer.echo(f"pagewell: {error}", err=True)
        raise typer.Exit(1) from None
