"""Offers tensors to other processes by name, and marks their updates."""

from __future__ import annotations

import contextlib
import os
import struct
import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from pagewell._base import arguments
from pagewell._core import share as _share

if TYPE_CHECKING:
    import torch

    from pagewell._api.share_owners import Owners

# What each open offer keeps alive, whether or not the program keeps the `Offer`.
_kept: dict[int, list[torch.UntypedStorage]] = {}
_owners: dict[int, Owners] = {}
_checking: dict[int, threading.Thread] = {}  # By pid, since a forked child needs a thread of its own.
os.register_at_fork(after_in_child=_kept.clear)
os.register_at_fork(after_in_child=_owners.clear)
os.register_at_fork(after_in_child=_checking.clear)

_QUESTION = struct.Struct("8sQ")


class Offer:
    """What `publish` returns. It stands until `close`, the end of a `with` block, or the end of the process."""

    def __init__(self, name: str, number: int) -> None:
        self.name = name
        self.version = 1
        """That of the latest update to be completed."""
        self._number = number
        self._updater: int | None = None

    @contextlib.contextmanager
    def update(self, *, timeout: float = 60) -> Iterator[int]:
        """Write to the tensors in this block, which yields their new version. No receiver's `read` overlaps it.

        It first waits for the readings to end, and raises TimeoutError after `timeout` seconds, with nothing changed.
        Its end waits for queued GPU work. If the block raises, or the process dies in it, every `read` raises until
        another update is completed.
        """
        if self._updater == threading.get_ident():
            raise RuntimeError(f"this thread is already updating {self.name!r}, and would wait for itself. Enter once.")
        update = _share.begin_update(self._number, arguments.seconds(timeout))
        try:
            self._updater = threading.get_ident()
            yield update.version
            if objection := _objection(self._number):
                raise RuntimeError(f"cannot complete the update of {self.name!r}: {objection}.")
            self._updater = None
            update.complete()
            self.version = update.version
        finally:
            if self._updater == threading.get_ident():
                self._updater = None
            update.abandon()

    def close(self) -> None:
        """Free the name and let go of the tensors. Attached processes keep theirs. It is harmless to repeat."""
        _share.withdraw(self._number)
        _owners.pop(self._number, None)
        _kept.pop(self._number, None)

    def __repr__(self) -> str:
        return f"<pagewell.Offer {self.name!r}>"

    def __enter__(self) -> Offer:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


def publish(name: str, tensors: Mapping[str, torch.Tensor], *, writable: bool = False) -> Offer:
    """Offer tensors of the heap to this user's other processes, once the work queued on their devices has finished.

    Sharing is by page, so a receiver also maps their neighbours. A region of their own has none. CPU tensors move to
    shared memory, as by `share_memory_()`: their address may change, and no other thread may use them meanwhile.
    Of a DTensor, as in FSDP2's `state_dict()`, it offers this rank's shard and says where that belongs.

    Raises ValueError or TypeError for a tensor that cannot be shared, and RuntimeError if the name is taken.
    """
    from pagewell._api import share_tensors  # Here, since it imports PyTorch.

    arguments.text("the name of an offer", name)
    writable = arguments.flag("writable", writable)
    note, storages, owners = share_tensors.describe(tensors)
    _start_checking()  # First, since whether a storage must move depends on whether there are other threads.
    for one in storages.values():
        # PyTorch marks a storage as not resizable once NumPy has its address.
        if one.device.type == "cpu" and one.resizable():
            _share.make_publishable(one.data_ptr(), one.nbytes(), one.resize_)
    buffers = [(one.device.type, one.device.index or 0, one.data_ptr(), one.nbytes()) for one in storages.values()]
    try:
        number = _share.publish(name, buffers, note, writable)
    except ValueError:
        for key, (kind, index, address, _) in zip(storages, buffers, strict=True):
            if not _share.in_heap(kind, index, address):
                raise ValueError(
                    f"cannot publish {name!r}: the tensor {key!r} is not in pagewell's heap. "
                    f"Call pagewell.install({kind!r}) first, and then make or clone it. One on a mapped file, as "
                    "from_pretrained gives on the CPU, on a NumPy array or from deepcopy must be cloned."
                ) from None
        raise
    _kept[number] = list(storages.values())
    _owners[number] = owners
    return Offer(name, number)


def _start_checking() -> None:
    thread = threading.Thread(target=_answer_checks, args=(_share.check_socket(),), name="pagewell-offers", daemon=True)
    if _checking.setdefault(os.getpid(), thread) is thread:
        thread.start()


def _answer_checks(socket: int) -> None:
    """Tells the server, before each attach, whether the offer is still up to date."""
    while True:
        question, offer = _QUESTION.unpack(os.read(socket, _QUESTION.size))
        os.write(socket, question + _objection(offer).encode(errors="replace"))


def _objection(offer: int) -> str:
    owners = _owners.get(offer)
    if owners is None or (key := owners.replaced()) is None:
        return ""
    return (
        f"its publisher has replaced the tensor {key[:200]!a} since, as model.to() or parameter.data = ... does, "
        "and the offer has the old values. Close the offer and publish again"
    )
