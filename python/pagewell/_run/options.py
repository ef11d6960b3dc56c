"""The options of `pagewell run`, and the variables that carry them to the command's processes."""

import os
from collections.abc import Sequence
from typing import NamedTuple

from pagewell import _gate as gate
from pagewell._base.errors import InstallError
from pagewell._core import ledger
from pagewell._devices import budgets
from pagewell._run.large_blocks import for_command as large_blocks_for_command
from pagewell._run.replace import replacements

_LONGEST_NAME = 200

# By default JAX maps one slab by itself, past the heap. This allocator takes each array from CUDA's default pool.
_JAX_DEFAULTS = {"XLA_PYTHON_CLIENT_ALLOCATOR": "cuda_async", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class Options(NamedTuple):
    replace: Sequence[str] = ()
    budget: str | None = None
    spill: bool = False
    large_blocks: str | None = None
    name: str | None = None
    explain: bool = False
    gate: bool | None = None  # With None, the command has the gate if it can be put in place.
    all_memory: bool = False
    take_turns: bool = False
    slice_seconds: float | None = None

    def variables(self) -> dict[str, str]:
        """ValueError for an option that makes no sense."""
        variables = (
            large_blocks_for_command(self.large_blocks, self.spill) | self._name() | self._gate() | self._turns()
        )
        variables["PAGEWELL_RUN_REPLACE"] = prepend(" ".join(replacements(self.replace)), "PAGEWELL_RUN_REPLACE", " ")
        if self.spill:
            variables["PAGEWELL_RUN_SPILL"] = "1"
        if self.explain:  # The snapshots' folder is fixed now, since the command may change its own.
            variables["PAGEWELL_RUN_EXPLAIN"] = os.path.abspath(os.environ.get("PAGEWELL_EXPLAIN_DIR", ""))
        return variables | budgets.for_command(self.budget, reserves=not self.take_turns)

    def _name(self) -> dict[str, str]:
        if self.name is None:
            return {}
        if not 0 < (length := len(os.fsencode(self.name))) <= _LONGEST_NAME:
            raise ValueError(f"--name takes 1 to {_LONGEST_NAME} bytes, and this one has {length}.")
        return {"PAGEWELL_NAME": self.name}

    def _gate(self) -> dict[str, str]:
        all_memory = self.all_memory or self.take_turns
        if self.gate is False and all_memory:
            raise ValueError(f"{'--take-turns' if self.take_turns else '--all-memory'} needs the gate. Drop --no-gate.")
        try:
            path = gate.search_path(self.gate is not False)
        except InstallError:
            if self.gate or all_memory:
                raise
            return {}
        variables = {} if path == os.environ.get("LD_LIBRARY_PATH", "") else {"LD_LIBRARY_PATH": path}
        if all_memory:
            variables["PAGEWELL_RUN_ALL_MEMORY"] = "1"
            variables |= {name: os.environ.get(name, value) for name, value in _JAX_DEFAULTS.items()}
        return variables

    def _turns(self) -> dict[str, str]:
        if limit := os.environ.get("PAGEWELL_SWAP_LIMIT"):
            ledger.check_budget(os.fsencode(limit), "PAGEWELL_SWAP_LIMIT")
        if self.slice_seconds is not None and not (self.take_turns and 0.001 <= self.slice_seconds <= 86_400):
            raise ValueError("--slice goes with --take-turns, and takes seconds, from 0.001 to 86400.")
        if not self.take_turns:
            return {}
        return {
            "PAGEWELL_RUN_TURNS": str(int.from_bytes(os.urandom(8), "little") | 1),
            "PAGEWELL_RUN_SLICE": str(round((self.slice_seconds or 0) * 1e6)),
        }


def prepend(value: str, variable: str, separator: str) -> str:
    return separator.join(filter(None, [value, os.environ.get(variable)]))
