"""The `pagewell` program, and `python -m pagewell`."""

import re
import sys
from pathlib import Path
from typing import Any

_WITH_A_VALUE = ("--report", "--budget", "--replace", "--name", "--large-blocks", "--slice")


def _rejoin_budget(words: list[str]) -> list[str]:
    """`--budget 20 gb` arrives as three words. A number that short is no budget alone, so the unit is no command."""
    for at, word in enumerate(words[1:], 1):
        size = " ".join(words[at + 1 : at + 3])
        if word == "--budget" and re.fullmatch(r"(?i)\d{1,6}(\.\d+)? ([kmgt]i?b?|%)", size):
            return [*words[: at + 1], size, *words[at + 3 :]]
        is_option = word.startswith("-") or words[at - 1] in _WITH_A_VALUE
        if word == "--" or (words[0] == "run" and not is_option):  # The rest is the user's command.
            break
    return words


def main() -> None:
    words = _rejoin_budget(sys.argv[1:])
    # Importing typer would take most of what `run` may add to a start-up, so its plain forms go round it.
    # Every other form, mistakes included, means the same and is typer's to parse.
    report = None
    options: dict[str, Any] = {"replace": []}
    rest = words[1:] if words[:1] == ["run"] else []
    while True:
        match rest:
            case ["--report", file, *rest]:
                report = Path(file)
            case ["--budget" | "--name" | "--large-blocks" as option, text, *rest]:
                options[option[2:].replace("-", "_")] = text
            case ["--spill" | "--explain" | "--gate" | "--all-memory" | "--take-turns" as option, *rest]:
                options[option[2:].replace("-", "_")] = True
            case ["--no-gate", *rest]:
                options["gate"] = False
            case ["--replace", names, *rest]:
                options["replace"].append(names)
            case ["--", program, *arguments]:
                from pagewell._run.launch import run
                from pagewell._run.options import Options

                run([program, *arguments], Options(**options), report)
            case _:
                from pagewell._cli import app

                app(words, prog_name="pagewell")
                return


if __name__ == "__main__":
    main()
