"""Checks a budget, and reserves it in the ledger of a device."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

from pagewell._core import ledger, state_folder

if TYPE_CHECKING:
    from pagewell._devices.nvml import Gpu


def checked(budget: object) -> bytes:
    if isinstance(budget, bool) or not isinstance(budget, str | int | float):
        raise TypeError(
            f"a budget is text such as '20GiB' or '40%', or a number of bytes, not {type(budget).__name__}."
        )
    text = str(budget).encode(errors="backslashreplace")
    ledger.check_budget(text)
    return text


def _from_environment() -> bytes | None:
    try:
        return checked(budget) if (budget := os.environ.get("PAGEWELL_BUDGET")) else None
    except ValueError as error:
        raise ValueError(f"PAGEWELL_BUDGET: {error}") from None


def reserve(kind: str, index: int | None, budget: bytes | None) -> None:
    """Reserves at once if it is known which device the program will use. With no budget, PAGEWELL_BUDGET counts."""
    _check_folder()
    gpu = None
    wanted = budget or _from_environment()
    if kind == "cuda" and wanted and (gpus := visible_gpus()):
        if index is not None and index >= len(gpus):
            raise ValueError(f"cuda:{index} cannot have a budget: the last visible GPU is cuda:{len(gpus) - 1}.")
        if index is not None or len(gpus) == 1:
            gpu = _facts(gpus, index or 0)
    ledger.reserve(kind, index, budget, gpu)


def withdraw(kind: str) -> None:
    ledger.withdraw(kind)


def _check_folder() -> None:
    """A folder that was named on purpose has to work. Without a budget, the default one need not."""
    if name := os.environ.get("PAGEWELL_STATE_DIR"):
        folder = state_folder.prepare()
        if not os.path.isabs(name):  # A child, or this process after a `chdir`, would start a second ledger.
            os.environ["PAGEWELL_STATE_DIR"] = str(folder)


def for_command(budget: str | None, *, reserves: bool = True) -> dict[str, str]:
    """The variables that make a command's processes share one budget. Refuses now one that surely does not fit."""
    _check_folder()
    text = _from_environment() if budget is None else checked(budget)
    shared = os.fsencode(os.environ.get("PAGEWELL_RUN_BUDGET", "").partition(" ")[2])  # By an outer `run`.
    if text is None or (budget is None and text == shared):
        return {}
    budget = text.decode()
    if reserves and (gpus := visible_gpus()) and len(gpus) == 1:
        ledger.check_fit(text, _facts(gpus, 0))
    elif reserves and not any(name.startswith(("nvidia", "davinci", "dxg")) for name in os.listdir("/dev")):
        ledger.check_fit(text, None)
    return {"PAGEWELL_BUDGET": budget, "PAGEWELL_RUN_BUDGET": f"{int.from_bytes(os.urandom(8), 'little')} {budget}"}


def visible_gpus() -> list[Gpu] | None:
    from pagewell._devices import nvml  # Here, so that `import pagewell` does not pay for it.

    return nvml.visible(nvml.gpus())


def _facts(gpus: list[Gpu], index: int) -> tuple[int, str, int]:
    return index, gpus[index].uuid, gpus[index].total
