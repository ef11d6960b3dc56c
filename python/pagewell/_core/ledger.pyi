from collections.abc import Sequence
from typing import TypeAlias, TypedDict

_Gpu: TypeAlias = tuple[int, str, int]  # Its index, UUID and total.

class ProcessInfo(TypedDict):
    """A text that is not known is empty."""

    name: str
    uid: int | None
    rank: int | None
    slurm_job: str
    pod: str

class Entry(TypedDict):
    info: ProcessInfo
    counters: dict[str, float]
    pid: int
    pid_namespace: int
    group: int
    ticket: int
    total: int
    reserved: int
    held: int
    cap: int
    paused: int
    paged_out: int
    activity: str
    takes_turns: bool
    live: int
    spilled: int
    idle: int
    peak_live: int
    peak_held: int
    peak_spilled: int
    libraries: dict[str, int]
    regions: dict[str, tuple[int, int, int]]  # Live, held and paused.
    orphans: list[tuple[int, int, int]]  # What it maps of owners that have ended: the owner, a start and an end.

def check_budget(budget: bytes, what: str = "the budget") -> None: ...
def check_fit(budget: bytes, gpu: _Gpu | None) -> None:
    """On the host if there is no `gpu`. It leaves nothing reserved."""

def reserve(kind: str, index: int | None, budget: bytes | None, gpu: _Gpu | None) -> None: ...
def withdraw(kind: str) -> None: ...
def available(kind: str, index: int) -> int: ...
def within_budget(kind: str, index: int, free: int, total: int) -> tuple[int, int]: ...
def uuid(kind: str, index: int) -> str:
    """Opens the device."""

def host() -> tuple[str, int, int]:
    """The UUID, the total and the bytes in use."""

def read() -> dict[str, tuple[int, list[Entry]]]:
    """By UUID, the bytes that are held or reserved, and the living processes."""

def counters() -> dict[str, dict[str, float]]:
    """By UUID, what all processes have counted, those that have ended too."""

def process_info(pid: int) -> ProcessInfo:
    """From /proc, for a process that is in no ledger."""

class StartupLock:
    def acquire(self, uuids: Sequence[str], timeout: float) -> None: ...
    def release(self) -> None: ...
