"""Puts the gate in front of the NVIDIA driver. docs/gate.md describes it.

The loader finds both through a folder of links: the driver's names lead to the gate, and the name that the gate needs
leads to the driver.
"""

import contextlib
import ctypes
import hashlib
import os
import re
import subprocess
import sys
from pathlib import Path

from pagewell._base.errors import InstallError
from pagewell._folders import PACKAGE, cache

_DRIVER = "libcuda.so.1"
_NEXT = "libpagewell_next.so"
_GATE = PACKAGE / "lib/pagewell_gate.so"


def find_driver() -> Path | None:
    """The library that a program would load now, which may be a profiler's or a forward-compatible one."""
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} {_DRIVER}"
    traced = os.environ | {"LD_TRACE_LOADED_OBJECTS": "1", "LD_PRELOAD": preloaded}  # The loader lists and exits.
    listing = os.fsdecode(subprocess.run([sys.executable, "-V"], env=traced, capture_output=True).stdout)
    found = re.search(rf"^\t{re.escape(_DRIVER)} => (.+) \(0x[0-9a-f]+\)$", listing, re.MULTILINE)
    if found is None:
        return None
    path = Path(found[1]).absolute()
    return Path(os.readlink(path.with_name(_NEXT))) if _is_ours(path.parent) else path


def _is_ours(folder: Path) -> bool:
    return os.path.islink(folder / _NEXT)


def prepare() -> Path | None:
    """The folder of links. None with no driver, since CUDA must not look present then."""
    driver = find_driver()
    if driver is None:
        return None
    folder = cache() / f"gate-{hashlib.sha256(os.fsencode(f'{_GATE}:{driver}')).hexdigest()[:16]}"
    remedy = "Set PAGEWELL_CACHE_DIR to another folder."
    if re.search("[:;$]", str(folder)):
        raise InstallError(f"pagewell cannot put the gate in {folder}: LD_LIBRARY_PATH cannot hold that name.", remedy)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, target in ((_NEXT, driver), (_DRIVER, _GATE), ("libcuda.so", _GATE)):
            with contextlib.suppress(FileExistsError):
                (folder / name).symlink_to(target)
    except OSError as error:
        raise InstallError(f"pagewell cannot put the gate in {folder}: {error.strerror}.", remedy) from None
    return folder


def search_path(wanted: bool) -> str:
    """LD_LIBRARY_PATH for a command, with or without the gate."""
    present = os.environ.get("LD_LIBRARY_PATH")
    others = [entry for entry in present.split(":") if not _is_ours(Path(entry))] if present else []
    folder = prepare() if wanted else None
    return ":".join([str(folder), *others] if folder else others)


def load() -> None:
    """Gives this process the gate, which has to come before the driver."""
    try:
        loaded = ctypes.CDLL(_DRIVER, os.RTLD_NOLOAD)
    except OSError:
        if folder := prepare():
            ctypes.CDLL(str(folder / _DRIVER))
        return
    if not hasattr(loaded, "pagewell_gate"):
        raise InstallError(
            "pagewell cannot put the gate in front of the NVIDIA driver, which the process has loaded already.",
            "Call pagewell.install() before importing PyTorch, or use `pagewell run`.",
        )
