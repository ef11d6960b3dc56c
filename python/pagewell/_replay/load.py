"""From a file to the plain data in it. A pickle can run code, so only data is ever built."""

import gzip
import io
import os
import pickle
import zlib
from collections import deque
from pathlib import Path
from typing import Any, NoReturn

from pagewell._core import replay
from pagewell._replay import Progress, ReplayError

MAX_BYTES = 4 << 30
MAX_EXPANSION = 300  # Real snapshots expand 10 to 50 times; gzip can reach 1,000.
_ANY_EXPANSION_BYTES = 64 << 20
_CHUNK = 1 << 20

HOW_TO_RECORD = (
    "Call torch.cuda.memory._record_memory_history() early in the program and "
    "torch.cuda.memory._dump_snapshot(FILE) at its end."
)
TOO_LONG = "Record fewer steps, or pass max_entries or context=None to _record_memory_history."

_LOOKALIKES = {
    (b"PK\x03\x04",): "a zip archive, as torch.save writes",
    (b"{", b"["): "JSON, such as a profiler's trace",
    (b"<",): "HTML or XML, such as a saved web page",
    (b"version https://git-lfs",): "a Git LFS pointer (run `git lfs pull`)",
    (b"\x1f\x8b",): "gzip inside gzip (unpack it once)",
    (b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"): "compressed, but not with gzip (unpack it first)",
}


def load(path: Path, progress: Progress) -> tuple[object, int]:
    """The file's data, and the length of its pickle."""
    try:
        with path.open("rb") as file:
            chunks = _read_screened(file, progress)
    except EOFError:
        raise ReplayError("the file is truncated. Copy or dump it again.") from None
    except (gzip.BadGzipFile, zlib.error) as error:
        raise ReplayError(f"its gzip data is damaged ({error}). Copy or dump it again.") from None
    except OSError as error:
        raise ReplayError(f"cannot read it: {error.strerror}.") from None
    source = _Chunks(chunks, progress)
    try:
        return _DataUnpickler(io.BufferedReader(source, _CHUNK)).load(), source.size
    except (pickle.UnpicklingError, AttributeError, IndexError, TypeError, ValueError, OverflowError):
        raise ReplayError("its pickle is damaged. Copy or dump it again.") from None


def _read_screened(file: io.BufferedReader, progress: Progress) -> deque[bytes]:
    """The whole pickle. Screening all of it before any is unpickled makes refusals quick and small."""
    stored = os.fstat(file.fileno()).st_size  # Zero for a pipe.
    stream = gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file
    screen = replay.PickleScreen()
    chunks: deque[bytes] = deque()
    size = 0
    complete = False
    while chunk := stream.read(_CHUNK):  # To the very end, where gzip keeps its checksum.
        if not size:
            _check_start(chunk)
        size += len(chunk)
        _check_size(size, stored)
        try:
            complete = screen.feed(chunk)
        except ValueError as error:
            raise ReplayError(str(error)) from None
        chunks.append(chunk)
        progress("Reading", file.tell() / stored if stored else 0)
    if not size:
        raise ReplayError(f"the file is empty. {HOW_TO_RECORD}")
    if not complete:
        raise EOFError
    return chunks


def _check_start(start: bytes) -> None:
    if start.startswith(pickle.PROTO):
        return
    start = start.removeprefix(b"\xef\xbb\xbf").lstrip()
    kinds = (kind for marks, kind in _LOOKALIKES.items() if start.startswith(marks))
    kind = next(kinds, "not a pickle of protocol 2 or later")
    raise ReplayError(f"not a PyTorch memory snapshot: it is {kind}. {HOW_TO_RECORD}")


def _check_size(size: int, stored: int) -> None:
    if max(size, stored) > MAX_BYTES:
        raise ReplayError(f"it is larger than the limit of {MAX_BYTES >> 30} GiB, unpacked. {TOO_LONG}")
    if stored and size > max(_ANY_EXPANSION_BYTES, MAX_EXPANSION * stored):
        raise ReplayError(
            f"its gzip data expands past the limit of {MAX_EXPANSION} times. If you trust it, unpack it first."
        )


class _DataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        """A second lock: the screen has already refused every opcode that leads here."""
        raise pickle.UnpicklingError


class _Chunks(io.RawIOBase):
    """Gives the unpickler its bytes from Python, which lets progress show and Ctrl-C in."""

    def __init__(self, chunks: deque[bytes], progress: Progress) -> None:
        self.size = sum(map(len, chunks))
        self._chunks = chunks
        self._progress = progress
        self._given = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        chunk = self._chunks.popleft() if self._chunks else b""
        count = min(len(chunk), len(buffer))
        buffer[:count] = chunk[:count]
        if count < len(chunk):
            self._chunks.appendleft(chunk[count:])
        self._given += count
        self._progress("Loading", self._given / self.size)
        return count
