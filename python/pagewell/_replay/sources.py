"""Finds the snapshots in what the user names: files, folders, gzip, zip archives and the archives of `torch.save`."""

import contextlib
import gc
import gzip
import io
import os
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Generic, NamedTuple, TypeVar

from pagewell._replay import Progress, ReplayError
from pagewell._replay.load import CHUNK, HOW_TO_RECORD, TOO_LONG, TRUNCATED, decode

MAX_BYTES = 4 << 30
MAX_EXPANSION = 300  # Real snapshots expand 10 to 50 times; gzip and zip can reach 1,000.
MAX_FILES = 4096  # In one folder or archive.
_ANY_EXPANSION_BYTES = 64 << 20
_MAX_NESTING = 2  # An archive of what torch.save wrote.
_ZIP = b"PK\x03\x04"

# In a folder or an archive, only files with such names are tried.
_ENDINGS = ("pickle", "pkl", "json", "html", "htm", "pt", "pth", "zip")
_CANDIDATE = re.compile(rf"(?i)\.({'|'.join(_ENDINGS)})(\.gz)?$|(snap|memory)[^/.]*$")

Result = TypeVar("Result")


class Source(NamedTuple):
    name: str  # Its path, which goes on inside an archive.
    data: object
    size: int  # Of its pickle or JSON.


def read_each(
    paths: Sequence[Path],
    use: Callable[[Source], Result],
    progress: Progress = lambda stage, done: None,
    skip: Callable[[ReplayError], None] = lambda error: None,
) -> list[Result]:
    """What `use` makes of each snapshot. Only one is in memory at a time.

    A named file has to be good. One among several in a folder or an archive is given to `skip` if it is not.
    """
    collecting = gc.isenabled()
    gc.disable()  # Or it walks the millions of loaded containers again and again.
    try:
        reader = _Reader(use, progress, skip)
        return [result for path in paths for result in reader.path(path)]
    finally:
        if collecting:
            gc.enable()


def short_names(names: list[str]) -> dict[str, str]:
    """Each name without the folders that all of them have in common."""
    shared = len(os.path.commonprefix([name.split("/")[:-1] for name in names]))  # noqa: RUF071
    return {name: "/".join(name.split("/")[shared:]) for name in names}


class _Allowance:
    """How much one file on disk may come to, over all its members."""

    def __init__(self, stored: int) -> None:
        self.stored = stored  # Zero for a pipe.
        self._unpacked = 0

    def chunks(self, stream: io.BufferedIOBase, advance: Callable[[], None]) -> Iterator[bytes]:
        size = 0
        while chunk := stream.read(CHUNK):  # To the very end, where gzip and zip check their sums.
            size += len(chunk)
            self._unpacked += len(chunk)
            _check_size(size)
            if self.stored and self._unpacked > max(_ANY_EXPANSION_BYTES, MAX_EXPANSION * self.stored):
                raise ReplayError(
                    f"it expands past the limit of {MAX_EXPANSION} times. If you trust it, unpack it first."
                )
            advance()
            yield chunk


@dataclass
class _Reader(Generic[Result]):
    use: Callable[[Source], Result]
    progress: Progress
    skip: Callable[[ReplayError], None]

    def path(self, path: Path) -> list[Result]:
        with _about(str(path)):
            if path.is_dir():
                return self._several(_files_under(path), lambda name: self.path(Path(name)))
            with path.open("rb") as file:
                allowance = _Allowance(os.fstat(file.fileno()).st_size)

                def advance() -> None:
                    self.progress("Reading", file.tell() / allowance.stored if allowance.stored else 0)

                if allowance.stored and file.peek(4).startswith(_ZIP):
                    return self._archive(str(path), file, allowance, advance, 1)
                _check_size(allowance.stored)
                return self._stream(str(path), file, allowance, advance, 0)

    def _stream(
        self,
        name: str,
        file: io.BufferedReader | zipfile.ZipExtFile,
        allowance: _Allowance,
        advance: Callable[[], None],
        depth: int,
    ) -> list[Result]:
        chunks = allowance.chunks(gzip.GzipFile(fileobj=file) if file.peek(1).startswith(b"\x1f") else file, advance)
        start = next(chunks, b"")
        if start[257:262] == b"ustar":
            raise ReplayError("it is a tar archive. Unpack it and name the folder, or pack the snapshots with zip.")
        if not start.startswith(_ZIP):
            return [self.use(Source(name, *decode(start, chunks, self.progress)))]
        archive = b"".join(chain([start], chunks))  # Its table of contents is at the end.
        allowance = allowance if allowance.stored else _Allowance(len(archive))
        return self._archive(name, io.BytesIO(archive), allowance, lambda: None, depth + 1)

    def _archive(
        self,
        name: str,
        file: io.BufferedReader | io.BytesIO,
        allowance: _Allowance,
        advance: Callable[[], None],
        depth: int,
    ) -> list[Result]:
        if depth > _MAX_NESTING:
            raise ReplayError(f"it nests archives deeper than the limit of {_MAX_NESTING}. Unpack it first.")
        with _zip_faults():
            archive = zipfile.ZipFile(file)
        members = [member for member in archive.namelist() if _is_candidate(member)]
        from_torch_save = len(members) == 1 and members[0].endswith("/data.pkl")

        def read(member: str) -> list[Result]:
            title = name if from_torch_save else f"{name}/{member}"
            with _about(title):
                # Python unpacks the other methods with no bound on their output.
                if archive.getinfo(member).compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                    raise ReplayError("it is compressed, but not with zip's usual method. Unpack it first.")
                with _zip_faults():
                    stream = archive.open(member)
                assert isinstance(stream, zipfile.ZipExtFile)
                return self._stream(title, stream, allowance, advance, depth)

        return self._several(members, read)

    def _several(self, names: list[str], read: Callable[[str], list[Result]]) -> list[Result]:
        if len(names) > MAX_FILES:
            raise ReplayError(f"it has more files than the limit of {MAX_FILES:,}. Name the ones that you want.")
        if not names:
            raise ReplayError(f"it has no file that ends in .{', .'.join(_ENDINGS)}. Name the snapshot itself.")
        if len(names) == 1:
            return read(names[0])
        results = []
        for name in sorted(names, key=_in_number_order):
            try:
                results += read(name)
            except ReplayError as error:
                self.skip(error)
        if not results:
            raise ReplayError(f"none of its files is a PyTorch memory snapshot that can be used. {HOW_TO_RECORD}")
        return results


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise ReplayError(f"it is larger than the limit of {MAX_BYTES >> 30} GiB, unpacked. {TOO_LONG}")


def _is_candidate(name: str) -> bool:
    return bool(_CANDIDATE.search(name)) and not os.path.basename(name).startswith(".")


def _files_under(folder: Path) -> list[str]:
    """Stops once there are too many. A pipe is left out, since opening it could block for ever."""
    files: list[str] = []
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not name.startswith(".")]
        files += filter(os.path.isfile, (os.path.join(parent, name) for name in names if _is_candidate(name)))
        if len(files) > MAX_FILES:
            break
    return files


def _in_number_order(name: str) -> str:
    """So that rank 2 comes before rank 10."""
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), name)


@contextlib.contextmanager
def _zip_faults() -> Iterator[None]:
    """What zipfile raises for headers that make no sense, and for encryption."""
    try:
        yield
    except (ValueError, OverflowError, RuntimeError) as error:
        raise zipfile.BadZipFile(error) from None


@contextlib.contextmanager
def _about(name: str) -> Iterator[None]:
    """Turns whatever can go wrong with one file into an error that names it."""
    try:
        yield
        return
    except ReplayError as error:
        error.subject = error.subject or name
        raise
    except EOFError:
        reason = TRUNCATED
    except (gzip.BadGzipFile, zlib.error) as error:
        reason = f"its gzip data is damaged ({error}). Copy or dump it again."
    except zipfile.BadZipFile as error:
        reason = f"its zip data is damaged, cut short or encrypted ({error}). Copy or save it again."
    except OSError as error:
        reason = f"cannot read it: {error.strerror}."
    except MemoryError:
        reason = f"this machine has too little memory to load it. {TOO_LONG}"
    failure = ReplayError(reason)
    failure.subject = name
    raise failure
