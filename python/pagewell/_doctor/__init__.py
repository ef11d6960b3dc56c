"""`pagewell doctor`: what works on this machine, what does not, and what to do about it."""

import dataclasses
from typing import Any, Literal

Status = Literal["ok", "warning", "failure"]


@dataclasses.dataclass(frozen=True)
class Finding:
    check: str
    status: Status
    """A failure only where `pagewell run` would fail."""
    summary: str
    remedy: str | None
    details: dict[str, Any]


def ok(check: str, summary: str, **details: Any) -> Finding:
    return Finding(check, "ok", summary, None, details)


def warning(check: str, summary: str, remedy: str, **details: Any) -> Finding:
    return Finding(check, "warning", summary, remedy, details)


def failure(check: str, summary: str, remedy: str, **details: Any) -> Finding:
    return Finding(check, "failure", summary, remedy, details)
