"""Collects the benchmarks' figures, and sets each beside its target."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import forking


class Report:
    """Prints and saves as it goes, so that a run cut short loses nothing."""

    def __init__(self, path: Path, machine: dict[str, Any]) -> None:
        self.path = path
        self.cases: list[dict[str, Any]] = []
        self.targets: list[dict[str, str]] = []
        self.machine = machine
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save()

    def case(self, name: str, outcome: forking.Outcome, describe: Callable[[Any], str]) -> Any:
        """Returns the case's figures, or None if it failed."""
        self.cases.append({"name": name, **vars(outcome)})
        if outcome.error:
            print(f"{name}: FAILED\n{outcome.output[-2000:]}{outcome.error}", flush=True)
            self._row(name, "finishes", outcome.error.strip().splitlines()[-1][:80], "FAILED")
        else:
            print(f"{name} [{outcome.seconds:.0f} s]: {describe(outcome.value)}", flush=True)
            self._save()
        return outcome.value

    def target(self, name: str, target: str, figure: str, met: bool) -> None:
        self._row(name, target, figure, "met" if met else "MISSED")

    def note(self, name: str, figure: str) -> None:
        """A figure with no target."""
        self._row(name, "", figure, "")

    def finish(self) -> bool:
        """Prints the table, and says whether every case finished and every target was met."""
        widths = [max((len(row[key]) for row in self.targets), default=0) for key in ("name", "target")]
        print()
        for row in self.targets:
            print(f"{row['verdict']:<7}{row['name']:<{widths[0]}}  {row['target']:<{widths[1]}}  {row['figure']}")
        print(f"Every figure is in {self.path}.")
        return all(row["verdict"] in ("met", "") for row in self.targets)

    def _row(self, name: str, target: str, figure: str, verdict: str) -> None:
        self.targets.append({"name": name, "target": target, "figure": figure, "verdict": verdict})
        self._save()

    def _save(self) -> None:
        self.path.write_text(json.dumps({"machine": self.machine, "targets": self.targets, "cases": self.cases}))
