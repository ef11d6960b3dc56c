"""`pagewell metrics`: what `top` shows, in Prometheus's format."""

import codecs
import contextlib
import errno
import signal
import sys
from collections.abc import Iterator
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest, start_http_server
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from pagewell._base.text import printable
from pagewell._monitor import usage

_LOOPBACK = "127.0.0.1"
_USUAL_PORT = 9410  # Not 9400, which NVIDIA's own exporter has on most clusters.

# Prometheus and its Kubernetes discovery give `job` and `pod` to the exporter itself.
_IDENTITY_LABELS = {"name": "name", "user": "user", "rank": "rank", "slurm_job": "slurm_job", "pod": "kubernetes_pod"}

_GAUGES = {
    "device": {
        "total_bytes": "The device's memory. Absent if unknown.",
        "held_bytes": "Held by the heaps of all pagewell processes.",
        "committed_bytes": "Held or reserved by pagewell processes.",
        "orphaned_bytes": "Of publishers that have ended, and still mapped by their receivers.",
        "outside_bytes": "In use outside every heap. Absent if unknown.",
    },
    "process": {
        "budget_bytes": "The cap and the reservation. Absent if there is none.",
        "live_bytes": "In blocks that are in use, paused ones too.",
        "held_bytes": "Taken from the device.",
        "idle_bytes": "Held in pages with no block.",
        "paused_bytes": "What paused regions need back.",
        "paged_out_bytes": "What the process needs back before it can run.",
        "spilled_bytes": "In host pages that stand in for the device's.",
        "orphaned_bytes": "What it still maps of publishers that have ended.",
        "outside_bytes": "In use outside the process's heap. Absent if unknown.",
        "peak_live_bytes": "The most that has been live since the process began.",
        "peak_held_bytes": "The most that has been held since the process began.",
        "peak_spilled_bytes": "The most that has been spilled since the process began.",
        "waiting": "1 while the process waits to resume.",
    },
    "region": {
        "live_bytes": "In the tag's blocks, paused or not.",
        "held_bytes": "In the pages under the tag's blocks.",
        "paused_bytes": "What resuming the tag needs.",
    },
    "library": {"used_bytes": "What the library took from the driver itself."},
    "unmanaged_process": {"used_bytes": "NVML's figure for a process that is not in the ledger."},
}

_COUNTERS = {
    "out_of_memory_errors": "Allocations that were refused",
    "pauses": "Pauses that succeeded",
    "resumes": "Resumes that succeeded",
    "pause_seconds": "The time that pauses took",
    "resume_seconds": "The time that resumes took, without their waits for room",
    "moved_out_bytes": "Pages that pauses and switches took from under blocks",
    "moved_in_bytes": "Pages that resumes, switches and unspills put back",
    "switches": "Returns after being paged out for another program",
    "wait_seconds": "The time spent waiting for a turn, with the paging in",
}
_COUNTED = {"device": "in all processes, those that have ended too", "process": "since the process began"}


def _rows(snapshot: dict[str, Any]) -> Iterator[tuple[str, dict[str, str], dict[str, Any]]]:
    for device in snapshot["devices"]:
        yield "device", {"device": device["id"]}, device
        for process in device["processes"]:
            labels = _labels(device, process) | {"pid_namespace": str(process["pid_namespace"])}
            yield "process", labels, process
            for tag, region in process["regions"].items():
                yield "region", labels | {"tag": tag}, region
            for library, size in process["libraries"].items():
                yield "library", labels | {"library": library}, {"used_bytes": size}
        for process in device["unmanaged_processes"]:
            if not process["may_be_managed"]:  # Or a sum would count it twice.
                yield "unmanaged_process", _labels(device, process), process


def _labels(device: dict[str, Any], process: dict[str, Any]) -> dict[str, str]:
    known = {label: str(process[key]) for key, label in _IDENTITY_LABELS.items() if process[key] is not None}
    return {"device": device["id"], "pid": str(process["pid"]), **known}


def _harmless(labels: dict[str, str], encoding: str) -> dict[str, str]:
    """Backslashes are doubled first, or two tags could get one label and Prometheus would drop the series."""
    return {key: printable(value.replace("\\", "\\\\"), encoding) for key, value in labels.items()}


class _Ledgers(Collector):
    def __init__(self, encoding: str) -> None:
        self._encoding = encoding

    def collect(self) -> Iterator[Metric]:
        rows = [
            (level, _harmless(labels, self._encoding), figures) for level, labels, figures in _rows(usage.snapshot())
        ]
        for level, gauges in _GAUGES.items():
            for key, meaning in gauges.items():
                family = GaugeMetricFamily(f"pagewell_{level}_{key}", meaning)
                for its_level, labels, figures in rows:
                    if its_level == level and figures[key] is not None:
                        family.add_sample(family.name, labels, figures[key])
                yield family
        for level, extent in _COUNTED.items():
            for key, meaning in _COUNTERS.items():
                counter = CounterMetricFamily(f"pagewell_{level}_{key}", f"{meaning}, {extent}.")
                for its_level, labels, figures in rows:
                    if its_level == level:
                        counter.add_sample(f"{counter.name}_total", labels, figures["counters"][key])
                yield counter


def main(host: str | None, port: int | None) -> None:
    serving = host is not None or port is not None
    registry = CollectorRegistry()
    # The format is UTF-8, some of whose bytes are controls to a terminal that expects another encoding.
    foreign_terminal = not serving and sys.stdout.isatty() and codecs.lookup(sys.stdout.encoding).name != "utf-8"
    registry.register(_Ledgers("ascii" if foreign_terminal else "utf-8"))
    first = generate_latest(registry)  # So that a server, too, fails at once on a ledger that it cannot read.
    if serving:
        _serve(registry, _LOOPBACK if host is None else host, _USUAL_PORT if port is None else port)
    else:
        sys.stdout.buffer.write(first)


def _serve(registry: CollectorRegistry, host: str, port: int) -> None:
    host = host.removeprefix("[").removesuffix("]")
    if not host:  # As from a variable that is not set. To a socket it would mean every address.
        raise OSError("--host is empty. Give it one of this machine's addresses, or 0.0.0.0 for them all.")
    shown = f"[{host}]" if ":" in host else host
    try:
        server, thread = start_http_server(port, host, registry)
    except (OSError, UnicodeError) as error:
        if isinstance(error, OSError) and error.errno in (errno.EADDRINUSE, errno.EACCES):
            raise OSError(f"cannot listen on {shown}:{port}: {error.strerror}. Give --port another.") from None
        reason = error.strerror if isinstance(error, OSError) else "it is not a host's name"
        raise OSError(
            f"cannot listen on '{host}': {reason}. Give --host one of this machine's addresses, with no port, "
            "or 0.0.0.0 for them all."
        ) from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # A container's first process would ignore it.
    with contextlib.suppress(KeyboardInterrupt):
        print(f"Serving http://{shown}:{server.server_port}/metrics", flush=True)
        thread.join()
