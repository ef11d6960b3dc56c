"""What the ledgers and NVML say together: the object that `pagewell top --json` prints."""

from typing import Any

from pagewell._core import ledger
from pagewell._devices import nvml
from pagewell._monitor import processes

_NOTHING_COUNTED: dict[str, float] = {
    "out_of_memory_errors": 0,
    "pauses": 0,
    "resumes": 0,
    "pause_seconds": 0.0,
    "resume_seconds": 0.0,
    "moved_out_bytes": 0,
    "moved_in_bytes": 0,
    "switches": 0,
    "wait_seconds": 0.0,
}


def snapshot() -> dict[str, Any]:
    """Raises OSError if a ledger cannot be read."""
    ledgers = ledger.read()
    host_uuid, host_total, host_used = ledger.host()
    counters = ledger.counters()
    gpus: dict[str, nvml.Gpu | None] = {gpu.uuid: gpu for gpu in nvml.gpus() or []}
    gpus[host_uuid] = nvml.Gpu(host_uuid, "cpu", host_total, host_used, partitioned=False, processes={})
    # NVML lists the processes of a MIG instance under its GPU, and the ledger under the instance.
    on_instances = [entry for uuid, (_, entries) in ledgers.items() if uuid not in gpus for entry in entries]
    for uuid, (_, entries) in ledgers.items():
        # The error that ended a MIG instance's last process must still be seen. A cgroup's device goes with its job.
        if entries or (any(counters.get(uuid, {}).values()) and not uuid.startswith("CPU-")):
            gpus.setdefault(uuid, None)
    devices = []
    for uuid, gpu in gpus.items():
        committed, entries = ledgers.get(uuid, (0, []))
        listing = processes.sort_out(gpu.processes if gpu else {}, on_instances if gpu and gpu.partitioned else entries)
        devices.append(_device(uuid, gpu, committed, entries, counters.get(uuid, _NOTHING_COUNTED), listing))
    return {"devices": devices}


def _device(
    uuid: str,
    gpu: nvml.Gpu | None,
    committed: int,
    entries: "list[ledger.Entry]",
    counters: dict[str, float],
    listing: processes.Listing,
) -> dict[str, Any]:
    held = sum(entry["held"] for entry in entries)
    orphaned = _union_size([orphan for entry in entries for orphan in entry["orphans"]])
    return {
        "id": uuid,
        "name": gpu and gpu.name,
        "total_bytes": entries[0]["total"] if entries else gpu and gpu.total,
        "held_bytes": held,
        "committed_bytes": committed,
        "orphaned_bytes": orphaned,
        "outside_bytes": _outside(gpu.used if gpu else None, held + orphaned),
        "counters": dict(counters),
        "processes": [
            _process(entry, entries, listing.managed.get(processes.place_in_ledger(entry)))
            for entry in sorted(entries, key=lambda entry: entry["pid"])
        ],
        "unmanaged_processes": listing.unmanaged,
    }


def _process(entry: "ledger.Entry", entries: "list[ledger.Entry]", used: int | None) -> dict[str, Any]:
    return {
        "pid": entry["pid"],
        "pid_namespace": entry["pid_namespace"],
        "other_container": entry["pid_namespace"] != processes.pid_namespace(),
        **processes.identity(entry["info"]),
        "budget_bytes": entry["cap" if entry["takes_turns"] else "reserved"] or None,
        "shares_budget_with": sorted(
            one["pid"] for one in entries if one is not entry and one["group"] == entry["group"]
        ),
        "live_bytes": entry["live"],
        "held_bytes": entry["held"],
        "idle_bytes": entry["idle"],
        "paused_bytes": entry["paused"],
        "paged_out_bytes": entry["paged_out"],
        "spilled_bytes": entry["spilled"],
        "orphaned_bytes": _union_size(entry["orphans"]),
        "outside_bytes": _outside(used, entry["held"]),
        "peak_live_bytes": entry["peak_live"],
        "peak_held_bytes": entry["peak_held"],
        "peak_spilled_bytes": entry["peak_spilled"],
        "waiting": entry["ticket"] != 0,
        "state": None if entry["activity"] == "unknown" else entry["activity"],
        "takes_turns": entry["takes_turns"],
        "counters": entry["counters"],
        "libraries": entry["libraries"],
        "regions": {
            tag: {"live_bytes": live, "held_bytes": held, "paused_bytes": paused}
            for tag, (live, held, paused) in entry["regions"].items()
        },
    }


def _union_size(ranges: list[tuple[int, int, int]]) -> int:
    """Memory that several receivers map counts once."""
    total = 0
    reached: dict[int, int] = {}
    for owner, start, end in sorted(ranges):
        total += max(end - max(start, reached.get(owner, 0)), 0)
        reached[owner] = max(end, reached.get(owner, 0))
    return total


def _outside(used: int | None, held: int) -> int | None:
    """A figure that leaves no room for a context is not a true one."""
    return used - held if used is not None and used > held else None
