"""Regions: tagged memory that can leave the device and return to the same addresses."""

import contextlib
import itertools
import os
import warnings
from collections.abc import Callable, Iterator
from typing import Literal

from pagewell import _devices
from pagewell._base import arguments
from pagewell._core import region as _regions
from pagewell._core import turns

KEEP = {"host": _regions.Keep.host, "disk": _regions.Keep.disk, None: _regions.Keep.nothing}

_any_entered = False


@contextlib.contextmanager
def region(
    tag: str | None,
    keep: Literal["host", "disk"] | None = "host",
    retain: bool = False,
    *,
    memory: Literal["paged", "transferable", "plain"] = "paged",
) -> Iterator[None]:
    """Put what the block allocates under `tag`. Blocks nest, and the tag None means no region.

    `keep` says where the contents wait during a pause: None discards them, and they return zeroed. With `retain` the
    backup stays after a resume, so that the next pause copies only the pages that changed.

    `memory` is for foreign consumers: "transferable" gives each block one physical handle, for network cards and other
    nodes, and "plain" is cudaMalloc memory, for processes without pagewell. Such regions cannot be paused.

    Unless it discards, it also covers the threads and tasks that are started in the block, until the block ends. On a
    GPU autograd runs the backward pass on threads of its own. It calls `install()` if nothing has yet.
    """
    global _any_entered
    if not isinstance(keep, str | None) or keep not in KEEP:
        raise ValueError(
            f"keep={keep!r} is not a place for a region's contents. Use 'host', 'disk', or None to discard."
        )
    if not isinstance(memory, str) or memory not in _regions.Memory.__members__:
        raise ValueError(f"memory={memory!r} is not a kind of memory. Use 'paged', 'transferable' or 'plain'.")
    if tag is None and memory != "paged":
        raise ValueError(f"memory={memory!r} needs a region, and the tag None means none. Give it a tag.")
    chosen, retain = None, arguments.flag("retain", retain)
    if tag is not None:
        checked(tag)
        prepare()
        chosen = _regions.enter(tag, KEEP[keep], retain, _regions.Memory[memory])
        _any_entered = True
    from pagewell._api import scopes  # Here, so that `import pagewell` does not pay for it.

    with scopes.entered(chosen):
        yield


def pause(*tags: str, discard: bool = False) -> None:
    """Give the memory of these tags, or of all, back to every device, until `resume`.

    Using a paused CPU tensor brings it back. So does using a GPU tensor with the gate, and without it that is a fault.

    It waits for queued GPU work. If it raises, even on Ctrl-C, nothing is paused. MemoryError or OSError means no
    room for the backup.

    With `discard` it saves nothing this once, and drops retained backups. The tensors come back zeroed.

    In a process that has made no region, it pages all GPU memory out, until `resume` or the next GPU call.
    """
    if not tags and not _any_entered and not _regions.tags():
        return _pause_process(arguments.flag("discard", discard))
    discards = {"": _regions.Discard()} if arguments.flag("discard", discard) else {}
    move(_regions.pause, _tags(tags), None, discards)


def _pause_process(discard: bool) -> None:
    if turns.can_page_out() and not discard:
        turns.pause([os.getpid()], until_used=True)
        return
    remedy = "" if discard else ", or start the program with `pagewell run` to have all of its GPU memory paged out"
    warnings.warn(
        f"pagewell.pause() freed nothing, since no region has been made. Allocate inside pagewell.region(){remedy}.",
        stacklevel=3,
    )


def resume(*tags: str, timeout: float | None = None) -> None:
    """Put memory back at the same addresses for these tags, or for all, with the contents that they keep.

    If it raises, nothing is resumed: MemoryError means that they do not fit, and OSError that a backup is unreadable.

    With a `timeout` it waits that many seconds, in turn, for other processes to return the share that the pause lent.
    Then it raises TimeoutError, or RuntimeError at once if they wait for this one.
    """
    seconds = None if timeout is None else arguments.seconds(timeout)
    if not tags and turns.is_paused_until_used():
        turns.resume([os.getpid()], seconds or 0)
    move(_regions.resume, _tags(tags), None, seconds)


def move(function: Callable[..., None], *values: object) -> None:
    """Call the native pause or resume so that a signal that comes too late to undo it is handled after the return.

    Python runs signal handlers after each call of a C function, and their exception would seem to be the pause's own.
    It does not run them after unpacking, so the callers must make no further call.
    """
    (_,) = itertools.starmap(function, [values])


def checked(tag: object) -> str:
    return arguments.text("a tag", tag)


def _tags(tags: tuple[object, ...]) -> list[str]:
    remedy = "Give each tag as an argument of its own, or none for all. A resume's timeout goes in timeout=."
    return [arguments.text("a tag", tag, remedy) for tag in tags]


def prepare() -> None:
    """Readies the process for regions."""
    if not _devices.installed:  # On PyTorch's own allocator a region would stay empty, and a pause would free nothing.
        from pagewell._install import install

        install()
        _devices.on_gpu_without_heap(_warn_of_gpu_without_heap)


def _warn_of_gpu_without_heap() -> None:
    warnings.warn(
        "pagewell saw no GPU when regions were first used, so GPU tensors are in no region and a pause will not "
        "free them. Call pagewell.install('cuda') once the GPU is visible, before using it.",
        stacklevel=1,
    )
