"""The `pagewell` program, and `python -m pagewell`."""

import sys
from pathlib import Path


def main() -> None:
    # Importing typer would take most of what `run` may add to a start-up, so its two plain forms go round it.
    # Every other form, mistakes included, means the same and is typer's to parse.
    match sys.argv[1:]:
        case ["run", "--", program, *arguments]:
            report = None
        case ["run", "--report", file, "--", program, *arguments]:
            report = Path(file)
        case _:
            from pagewell._cli import app

            app(prog_name="pagewell")
            return
    from pagewell._run import run

    run([program, *arguments], report)


if __name__ == "__main__":
    main()
