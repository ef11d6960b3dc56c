"""Budgets, and the calls by which processes that share a device size themselves and take turns."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING

from pagewell import _arguments, _devices
from pagewell._core import ledger, state_folder

if TYPE_CHECKING:
    import torch

    from pagewell._device_nvml import Gpu

_locked: set[tuple[int, str]] = set()  # The thread and the UUID of each start-up lock that this process holds.
os.register_at_fork(after_in_child=_locked.clear)


def available_bytes(device: str | int | torch.device | None = None) -> int:
    """How much more this process may allocate on a device, within its budget and beside its neighbours' shares.

    It is a promise only within a budget. It initialises the device, since the context takes memory too.
    """
    return ledger.available(*_locate(device))


@contextlib.contextmanager
def startup_lock(*devices: str | int | torch.device, timeout: float = 3600) -> Iterator[None]:
    """Let one process at a time into the block, for these devices or the current one. It is not re-entrant.

    Raises TimeoutError, naming the holder, after `timeout` seconds, and RuntimeError if this thread is the holder.
    """
    places = [_locate(device) for device in devices or [None]]
    gpus = _visible_gpus() if any(kind == "cuda" for kind, _ in places) else None

    def uuid(kind: str, index: int) -> str:
        if kind == "cpu":
            return ledger.host()[0]
        return gpus[index].uuid if kind == "cuda" and gpus and index < len(gpus) else ledger.uuid(kind, index)

    uuids = [uuid(*place) for place in places]
    mine = {(threading.get_ident(), one) for one in uuids}
    if mine & _locked:
        raise RuntimeError("this thread already holds the start-up lock, and would wait for itself. Take it once.")
    lock = ledger.StartupLock()
    lock.acquire(uuids, _arguments.seconds(timeout))
    _locked.update(mine)
    try:
        yield
    finally:
        _locked.difference_update(mine)
        lock.release()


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
    if kind == "cuda" and wanted and (gpus := _visible_gpus()):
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


def for_command(budget: str | None) -> dict[str, str]:
    """The variables that make a command's processes share one budget. Refuses now one that surely does not fit."""
    _check_folder()
    text = _from_environment() if budget is None else checked(budget)
    shared = os.fsencode(os.environ.get("PAGEWELL_RUN_BUDGET", "").partition(" ")[2])  # By an outer `run`.
    if text is None or (budget is None and text == shared):
        return {}
    budget = text.decode()
    gpus = _visible_gpus()
    if gpus and len(gpus) == 1:
        ledger.check_fit(text, _facts(gpus, 0))
    elif not any(name.startswith(("nvidia", "davinci", "dxg")) for name in os.listdir("/dev")):
        ledger.check_fit(text, None)
    return {"PAGEWELL_BUDGET": budget, "PAGEWELL_RUN_BUDGET": f"{int.from_bytes(os.urandom(8), 'little')} {budget}"}


def _visible_gpus() -> list[Gpu] | None:
    from pagewell import _device_nvml  # Here, so that `import pagewell` does not pay for it.

    return _device_nvml.visible(_device_nvml.gpus())


def _facts(gpus: list[Gpu], index: int) -> tuple[int, str, int]:
    return index, gpus[index].uuid, gpus[index].total


def _locate(device: str | int | torch.device | None) -> tuple[str, int]:
    if device is None and not _devices.installed:
        from pagewell import _install

        device = _install.default_kind()
    return _devices.locate(device)
