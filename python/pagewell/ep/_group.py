"""Who the ranks are, and which of them share a node."""

from __future__ import annotations

import math
import os
import threading
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pagewell._core import state_folder
from pagewell.ep import _environment
from pagewell.ep._checks import require

Value = TypeVar("Value")

_LEAST_PATIENCE = 30  # Seconds. Making a buffer takes time, however short the timeout of its calls.


class LocalGroup:
    """One rank of a group whose ranks are threads of this process."""

    def __init__(self, rank: int, posts: list[list[Any]], changed: threading.Condition) -> None:
        self._rank = rank
        self._posts = posts  # For each rank, what it has posted and each other rank has yet to take.
        self._changed = changed

    def rank(self) -> int:
        return self._rank

    def size(self) -> int:
        return len(self._posts)

    def _gather(self, value: Value) -> list[Value]:
        inboxes = self._posts[self._rank]
        with self._changed:
            for theirs in self._posts:
                theirs[self._rank].append(value)
            self._changed.notify_all()
            if not self._changed.wait_for(lambda: all(inboxes), max(_environment.timeout(300), _LEAST_PATIENCE)):
                late = ", ".join(f"rank {rank}" for rank, inbox in enumerate(inboxes) if not inbox)
                raise RuntimeError(f"rank {self._rank} gave up waiting for {late}. Give each rank its own thread.")
            return [inbox.pop(0) for inbox in inboxes]


def local_groups(num_ranks: int) -> list[LocalGroup]:
    """Groups for ranks that share this process and one device. Each rank makes its calls from a thread of its own."""
    require(num_ranks > 0, f"num_ranks is {num_ranks}. A group has at least one.")
    posts: list[list[Any]] = [[[] for _ in range(num_ranks)] for _ in range(num_ranks)]
    changed = threading.Condition()
    return [LocalGroup(rank, posts, changed) for rank in range(num_ranks)]


_peers_of: weakref.WeakKeyDictionary[dist.ProcessGroup, int] = weakref.WeakKeyDictionary()


class Members:
    """The ranks of a process group, a local group or an mpi4py communicator. Making it may be collective."""

    def __init__(self, group: Any, comm: Any = None) -> None:
        if group is None and comm is None:
            raise ValueError("a buffer needs a group, or an mpi4py communicator as comm.")
        self.group = group
        self._comm = comm
        self.rank: int = comm.Get_rank() if group is None else group.rank()
        self.size: int = comm.Get_size() if group is None else group.size()
        self.in_process = isinstance(group, LocalGroup)
        if self.in_process:
            self.peers: int = self.size
        elif group is None:
            self.peers = self._count_peers()
        else:
            self.peers = _peers_of[group] = _peers_of.get(group) or self._count_peers()
        self.nodes = self.size // self.peers
        self.node: int = self.rank // self.peers
        self.peer: int = self.rank % self.peers

    def gather(self, value: Value) -> list[Value]:
        values: list[Any] = [None] * self.size
        if self.in_process:
            values = self.group._gather(value)
        elif self.group is None:
            values = self._comm.allgather(value)
        else:
            dist.all_gather_object(values, value, self.group)
        return values

    def together(self, step: Callable[[], Value]) -> list[Value]:
        """Runs `step` on every rank, and gathers the results. If it raises on one, something is raised on all."""
        try:
            result = step()
        except Exception as error:
            self.gather((None, str(error) or repr(error)))
            raise
        outcomes = self.gather((result, None))
        for rank, (_, failure) in enumerate(outcomes):
            if failure is not None:
                raise RuntimeError(f"rank {rank} failed: {failure}")
        return [value for value, _ in outcomes]

    def _count_peers(self) -> int:
        """Nodes must be equal runs of ranks. Where machines are not, each is cut into smaller nodes that are."""
        names = self.together(_node_name)
        return math.gcd(self.size, *(rank for rank in range(1, self.size) if names[rank] != names[rank - 1]))


def _node_name() -> tuple[object, ...]:
    """Processes can map each other's memory if they see one state folder."""
    folder = state_folder.prepare().stat()
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return boot, folder.st_dev, folder.st_ino, os.environ.get("PAGEWELL_EP_NODE")


def get_physical_domain_size(group: Any) -> tuple[int, int]:
    """The number of nodes, and of ranks in each. The first call for a group is collective."""
    members = Members(group)
    return members.nodes, members.peers


def get_logical_domain_size(group: Any, allow_hybrid_mode: bool = True) -> tuple[int, int]:
    return get_physical_domain_size(group) if allow_hybrid_mode else (1, group.size())


def device_for(device: str | torch.device | None) -> torch.device:
    chosen = torch.device(device if device is not None else "cuda" if torch.cuda.is_available() else "cpu")
    require(chosen.type in ("cpu", "cuda"), f"pagewell.ep has no kernels for {chosen}. Use 'cuda' or 'cpu'.")
    if chosen.type == "cpu":
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)
