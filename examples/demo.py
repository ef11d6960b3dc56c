"""Trains the same small model with and without pagewell, and compares memory, time and losses.

With a GPU it then has two programs take turns.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table

Figures = dict[str, Any]

PAGEWELL = sys.executable, "-m", "pagewell"
SNAPSHOT = Path(__file__).resolve().parents[1] / "benchmarks/traces/generate.pickle.gz"


def train(steps: int, *launcher: str) -> Figures:
    command = [*launcher, sys.executable, str(Path(__file__).with_name("demo_train.py")), "--steps", str(steps)]
    result = subprocess.run(command, stdout=subprocess.PIPE)
    if result.returncode != 0:
        sys.exit(f"Training failed with status {result.returncode}; its error is above.")
    figures: Figures = json.loads(result.stdout.splitlines()[-1])
    return figures


def train_on_heap(steps: int) -> Figures:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "report.json")
        figures = train(steps, *PAGEWELL, "run", "--report", str(path), "--")
        report = json.loads(path.read_text())
    return figures | {"live": report["peak_live_bytes"], "held": report["peak_held_bytes"]}


def comparison(native: Figures, ours: Figures) -> Table:
    steps = len(native["losses"])
    table = Table(title=f"Llama, {native['parameters'] / 1e6:.0f}M parameters, {steps} steps on {native['device']}")
    table.add_column()
    table.add_column("PyTorch", justify="right")
    table.add_column("pagewell", justify="right")
    memory = {
        "live": "Peak live in tensors",
        "held": "Peak held for tensors",
        "resident": "Peak resident, whole process",
    }
    for key, label in memory.items():
        if key in ours:
            table.add_row(label, *(f"{run[key] / 2**20:,.0f} MiB" if key in run else "-" for run in (native, ours)))
    table.add_row("Time after the first step", *(f"{run['seconds']:.2f} s" for run in (native, ours)))
    table.add_row("Loss", *(f"{run['losses'][0]:.4f} to {run['losses'][-1]:.4f}" for run in (native, ours)))
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=16, help="of training, in each run")
    steps = parser.parse_args().steps
    if steps < 2:
        parser.error("--steps must be at least 2, since the first step is not timed")

    console = Console(highlight=False, markup=False)
    console.print("Training on PyTorch's allocator...")
    native = train(steps)
    console.print("Training under `pagewell run`...")
    ours = train_on_heap(steps)

    console.print(comparison(native, ours))
    if native["losses"] != ours["losses"]:
        sys.exit(f"The losses differ:\n{native['losses']}\n{ours['losses']}")
    console.print(f"All {steps} losses are identical. The times are from one run each.")
    if "resident" in native:
        console.print(
            "\nOn a CPU, PyTorch uses malloc, which keeps no count of tensors and returns large blocks at once, so "
            "there is little to save. pagewell saves what PyTorch's GPU allocator caches. Here is `pagewell replay` "
            "of text generation that was recorded on a GPU:\n"
        )
        subprocess.run([*PAGEWELL, "replay", SNAPSHOT], check=True)
    else:
        console.print()
        subprocess.run([sys.executable, Path(__file__).with_name("demo_turns.py")], check=True)


if __name__ == "__main__":
    main()
