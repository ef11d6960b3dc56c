"""The `pagewell` program, and `python -m pagewell`."""

import sys
from pathlib import Path


def main() -> None:
    # Importing typer would take most of what `run` may add to a start-up, so its plain forms go round it.
    # Every other form, mistakes included, means the same and is typer's to parse.
    report, budget, spill, replace = None, None, False, []
    rest = sys.argv[2:] if sys.argv[1:2] == ["run"] else []
    while True:
        match rest:
            case ["--report", file, *rest]:
                report = Path(file)
            case ["--budget", text, *rest]:
                budget = text
            case ["--spill", *rest]:
                spill = True
            case ["--replace", names, *rest]:
                replace.append(names)
            case ["--", program, *arguments]:
                from pagewell._run.launch import run

                run([program, *arguments], report, replace, budget, spill)
            case _:
                from pagewell._cli import app

                app(prog_name="pagewell")
                return


if __name__ == "__main__":
    main()
