"""What pagewell.ep takes from its surroundings: variables, NVRTC and the cache of kernels."""

import functools
import hashlib
import math
import os
import re
import shutil
from pathlib import Path

import torch

from pagewell import _folders, _layer
from pagewell._core import ep as native
from pagewell.ep._checks import require

topk_idx_t = torch.int32 if os.environ.get("EP_NUM_TOPK_IDX_BITS") == "32" else torch.int64

_LONGEST_TIMEOUT = 1e9  # Seconds. Twice this still fits in 64 bits of nanoseconds.


def timeout(seconds: float) -> float:
    """PAGEWELL_EP_TIMEOUT overrides every buffer's own, since `Buffer` takes none."""
    value = os.environ.get("PAGEWELL_EP_TIMEOUT") or seconds
    try:
        seconds = float(value)
    except ValueError:
        seconds = math.nan
    require(seconds > 0, f"a timeout, like PAGEWELL_EP_TIMEOUT, is a positive number of seconds, not {value!r}.")
    return min(seconds, _LONGEST_TIMEOUT)


def direct_bytes(asked: int | None, staging: int) -> int:
    if asked is not None:
        require(asked >= 0, f"num_direct_bytes is {asked}. Use 0 or more.")
        return asked
    switch = os.environ.get("PAGEWELL_EP_DIRECT") or "1"
    require(switch in ("0", "1"), f"PAGEWELL_EP_DIRECT is {switch!r}. Use 0 or 1.")
    return staging * int(switch)


def _is_set(name: str) -> bool:
    return bool(os.environ.get(name, "").strip("0 "))


def avoids_record_stream() -> bool:
    return _is_set("EP_AVOID_RECORD_STREAM")


@functools.cache
def toolchain() -> native.Toolchain:
    digest = hashlib.sha256()
    for path in sorted((_layer.SOURCES / "ep" / "steps").glob("*.h")):
        digest.update(path.read_bytes())
    cache = Path(os.environ.get("EP_JIT_CACHE_DIR") or _folders.cache()).expanduser().absolute()
    # PyTorch has loaded the library already, so its name is enough.
    library = f"libnvrtc.so.{(torch.version.cuda or '13').partition('.')[0]}"
    return native.Toolchain(library, _layer.SOURCES, cache / f"ep-{digest.hexdigest()[:16]}")


def init_jit() -> None:
    """Fix the folder in which kernels are cached. The first buffer does it otherwise."""
    toolchain()


def check_nccl_so() -> None:
    """Fail if the process has loaded two copies of NCCL. Any one version will do: nothing here is linked to it."""
    if _is_set("EP_SUPPRESS_NCCL_CHECK"):
        return
    copies = set(re.findall(r"/.*/libnccl\.so[.0-9]*$", Path("/proc/self/maps").read_text(errors="replace"), re.M))
    require(len(copies) < 2, f"several copies of NCCL are loaded: {', '.join(sorted(copies))}. Keep one.")


@functools.cache
def find_cuda_home() -> str:
    """The folder of a CUDA toolkit, for callers that want one. pagewell does not."""
    if named := os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH"):
        return named
    if nvcc := shutil.which("nvcc"):
        return str(Path(nvcc).parent.parent)
    require(os.path.exists("/usr/local/cuda"), "there is no CUDA toolkit to be found. Name one in CUDA_HOME.")
    return "/usr/local/cuda"
