"""Compiles the PyTorch layer on first use, and keeps it.

PyTorch's C++ interface changes with every minor version, so no one binary can serve them all. The cache has a folder
for each PyTorch build and state of our sources, and in it a library for each compiler.
"""

import contextlib
import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from pagewell._base.errors import InstallError
from pagewell._folders import PACKAGE, cache
from pagewell._layer import compile_command
from pagewell._layer.compile_command import TorchBuild
from pagewell._layer.releases import mismatch

SOURCES = PACKAGE / "_src"

_SHOWN_OUTPUT = 4000  # Characters. The first errors are the ones that matter.
_COMPILER_REMEDY = "It needs a C++20 compiler, such as g++ 12 or newer; CXX names one."
# An error at a line of source. A compiler that is killed, or that cannot write its output, fails in other words.
_ERROR_IN_SOURCE = re.compile(
    r"^.+:[0-9]+:[0-9]+: (error: |fatal error: .*(No such file|file not found))", re.MULTILINE
)


def obtain(kind: str, build: TorchBuild) -> Path:
    """The layer for a kind of device. Finding a cached one starts no process and writes nothing."""
    layer = locate(kind, build)
    with _explaining(layer):
        if not layer.exists():
            _build_once(layer, _require_compiler(build), kind, build)
    return layer


def locate(kind: str, build: TorchBuild) -> Path:
    """Where the layer is, or will be once it is built."""
    folder = cache() / f"{kind}-{_build_key(build)}"
    # An image may hold a layer and no compiler.
    if find_compiler() is None and (cached := sorted(folder.glob("*.so"))):
        return cached[0]
    return folder / f"{_compiler_key(_require_compiler(build))}.so"


def rehearse(kind: str, build: TorchBuild) -> None:
    """Raises what `obtain` would for a fault in the compiler, the headers or the cache, in a second or so."""
    layer = locate(kind, build)
    compile_command.compile_arguments(kind, build, SOURCES)
    with _explaining(layer):
        existing = next(folder for folder in layer.parents if folder.exists())
        with tempfile.TemporaryDirectory(prefix=".pagewell-", dir=existing) as scratch:
            _try_compiler(_require_compiler(build), Path(scratch))


def _try_compiler(compiler: list[str], scratch: Path) -> None:
    """Raises if the compiler cannot build a small library that includes nothing of PyTorch's."""
    source = scratch / "trial.cpp"
    source.write_text('#include "base/units.h"\n#include <span>\nstd::span<int> numbers;\n')
    command = [*compiler, *compile_command.FLAGS, "-I", str(SOURCES), str(source)]
    if report := _compile(command, source.with_suffix(".so")):
        raise _compiler_fault(report)


@contextlib.contextmanager
def _explaining(layer: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InstallError(
            f"pagewell cannot build its PyTorch layer in {layer.parent}: {error.strerror}.",
            "Set PAGEWELL_CACHE_DIR to a folder that you can write to.",
        ) from None


def _compiler_command() -> str:
    """A program's path, spaces and all, or else a command line such as `ccache g++`."""
    return os.environ.get("CXX", "").strip() or "c++"


def find_compiler() -> list[str] | None:
    command = _compiler_command()
    try:
        program, *arguments = [command] if shutil.which(command) else shlex.split(command)
    except ValueError as error:
        raise InstallError(f"pagewell cannot read CXX={command!r}: {error}.", "Correct CXX, or unset it.") from None
    found = shutil.which(program)
    return [found, *arguments] if found else None


def _require_compiler(build: TorchBuild) -> list[str]:
    if compiler := find_compiler():
        return compiler
    raise InstallError(
        f"pagewell compiles a small layer for PyTorch {build.version} once, and cannot find the compiler "
        f"{_compiler_command()!r}.",
        "Install g++ 12 or newer, name a compiler in CXX, or set PAGEWELL_CACHE_DIR to a folder that "
        "`pagewell doctor --build` has filled on a machine that has one.",
    )


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _build_key(build: TorchBuild) -> str:
    files = sorted(path for path in SOURCES.rglob("*") if path.suffix in (".h", ".cpp"))
    sources = [(str(path.relative_to(SOURCES)), hashlib.sha256(path.read_bytes()).digest()) for path in files]
    # Machines that share a home folder may differ in processor and in C library.
    system = platform.machine(), os.confstr("CS_GNU_LIBC_VERSION")
    return _digest(build.version, build.commit, build.cuda, system, compile_command.FLAGS, sources)


def _compiler_key(compiler: list[str]) -> str:
    """Asking a compiler for its version would start a process, so its file stands for it."""
    program = Path(compiler[0]).resolve()
    status = program.stat()
    return _digest(str(program), status.st_size, int(status.st_mtime), compiler[1:])


def _build_once(layer: Path, compiler: list[str], kind: str, build: TorchBuild) -> None:
    arguments = compile_command.compile_arguments(kind, build, SOURCES)
    arguments += compile_command.link_arguments(kind, build, PACKAGE / "lib")
    layer.parent.mkdir(parents=True, exist_ok=True)
    with open(layer.parent / "lock", "a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # It ends with its process, however that ends.
        if layer.exists():
            return
        for abandoned in layer.parent.glob("building-*"):
            shutil.rmtree(abandoned, ignore_errors=True)
        print(f"pagewell: compiling the {kind} layer for PyTorch {build.version}, once", file=sys.stderr, flush=True)
        # A folder for each attempt: the compiler of a killed one may still be writing.
        with tempfile.TemporaryDirectory(prefix="building-", dir=layer.parent) as scratch:
            output = Path(scratch, "layer.so")
            if report := _compile([*compiler, *arguments], output):
                if not _ERROR_IN_SOURCE.search(report):
                    raise _compiler_fault(report)
                _try_compiler(compiler, Path(scratch))  # If the compiler is sound, PyTorch's headers are the cause.
                raise mismatch(build, f"the layer does not compile against its headers {report}")
            with open(output, "rb") as file:
                os.fsync(file.fileno())
            output.replace(layer)


def _compiler_fault(report: str) -> InstallError:
    return InstallError(f"pagewell cannot compile its PyTorch layer {report}", _COMPILER_REMEDY)


def _compile(command: list[str], output: Path) -> str | None:
    """Returns None if it worked, or else the exit status, the command and the compiler's words."""
    command = [*command, "-o", str(output)]
    try:
        result = subprocess.run(
            command,
            env={**os.environ, "TMPDIR": str(output.parent), "LC_ALL": "C"},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
    except OSError as error:
        raise InstallError(
            f"pagewell cannot start the compiler {command[0]}: {error.strerror}.", _COMPILER_REMEDY
        ) from None
    if result.returncode == 0 and output.exists():
        return None
    return f"(exit status {result.returncode}).\n{shlex.join(command)}\n{result.stdout[:_SHOWN_OUTPUT]}"
