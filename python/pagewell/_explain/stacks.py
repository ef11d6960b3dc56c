"""What a call stack tells: whose line made a block, and what the block is for."""

import re
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, NamedTuple

PARAMETERS, GRADIENTS, OPTIMIZER_STATE, ACTIVATIONS, OTHER = KINDS = (
    "parameters",
    "gradients",
    "optimizer_state",
    "activations",
    "other",
)

_LONGEST_TEXT = 1000

_PYTHON = re.compile(r"\.pyw?$|^<.*>$")  # A snapshot may have C++ frames too.
# A user's own folder may be called torch too.
_PYTORCH = re.compile(
    r"(-packages|/pytorch|link-tree)/torch/|/torchinductor_|/torch_compile_cache/|^<eval_with_key>"
    r"|/torch/(_[a-z]\w*|amp|autograd|cuda|distributed|functional|nn|optim|serialization|storage)(/|\.py$)|/torch/utils/"
)
_LIBRARY = re.compile(
    r"/(site|dist)-packages/|/lib(64)?/python[0-9.]+t?/|/(envs/[^/]+|Python[0-9]+|\w*conda3?)/[Ll]ib/|^<frozen "
    r"|/src/transformers/|/transformers_modules/|/python/pagewell/"
)
_OPTIMIZER = re.compile(r"/optim(izers?)?/")
_MODEL_BUILDERS = {"from_pretrained", "from_config", "_from_config", "load_state_dict"}


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def brief(self) -> str:
        name = self.file.replace("\\", "/").rpartition("/")[2]
        return f"{name}:{self.line} in {self.function}"


class Place(NamedTuple):
    """A holder's name. Where no line is known, `file` is None and `why` says what is."""

    file: str | None
    line: int | None
    why: str = ""

    def __str__(self) -> str:
        return f"({self.why})" if self.file is None else f"{self.file}:{self.line}"


OLDER = Place(None, None, "older than the recording")
_NO_STACK = Place(None, None, "no stack")
_BACKWARD = Place(None, None, "backward pass")


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # Those of Python, the innermost first.
    place: Place
    function: str | None
    via: Frame | None  # The line inside a library that made the block on that place's behalf.
    kind: str
    calls_backward: bool = False


class Stacks:
    """Numbers the distinct stacks of a snapshot. Zero is for blocks that are older than the recording."""

    def __init__(self) -> None:
        self.all = [Stack((), OLDER, None, None, OTHER)]
        # A snapshot shares its lists and its frames, and outlives this object, so their identities are a shortcut.
        self._by_list: dict[int, int] = {}
        self._by_frames: dict[tuple[int, ...], int] = {}
        self._frames: dict[int, Frame | None] = {}
        self._by_value: dict[tuple[Frame | None, ...], int] = {}

    def number(self, frames: object) -> int:
        if type(frames) is not list:
            return self._of_value(())
        number = self._by_list.get(id(frames))
        if number is None:
            identities = tuple(map(id, frames))
            number = self._by_frames.get(identities)
            if number is None:
                number = self._by_frames[identities] = self._of_value(tuple(map(self._frame, frames)))
            self._by_list[id(frames)] = number
        return number

    def _frame(self, entry: Any) -> Frame | None:
        if id(entry) not in self._frames:
            self._frames[id(entry)] = _checked(entry)
        return self._frames[id(entry)]

    def _of_value(self, frames: tuple[Frame | None, ...]) -> int:
        number = self._by_value.setdefault(frames, len(self.all))
        if number == len(self.all):
            self.all.append(_describe([frame for frame in frames if frame]))
        return number


def _checked(entry: Any) -> Frame | None:
    match entry:
        case {"filename": str(file), "line": int(line), "name": str(function)} if 0 <= line < 1 << 31:
            return Frame(file[-_LONGEST_TEXT:], int(line), function[:_LONGEST_TEXT])
    return None


def _describe(all_frames: Sequence[Frame]) -> Stack:
    frames = tuple(frame for frame in all_frames if _owner(frame.file) or frame.function == "<module>")
    if not frames:
        if any("autograd::Engine" in frame.function for frame in all_frames):
            return Stack((), _BACKWARD, None, None, GRADIENTS)
        return Stack((), _NO_STACK, None, None, OTHER)
    owners = [_owner(frame.file) for frame in frames]
    # A program that is itself installed, such as a server, has no line of the user's.
    at = next((owners.index(owner) for owner in ("user", "library") if owner in owners), 0)
    via = frames[owners.index("library")] if "library" in owners[:at] else None
    kind = next(filter(None, map(_kind, frames)), OTHER)
    own = frames[at]
    return Stack(frames, Place(own.file, own.line), own.function, via, kind, any(map(_calls_backward, frames)))


@lru_cache(4096)
def _owner(file: str) -> str | None:
    """None for what is not a Python file."""
    path = "/" + file.replace("\\", "/") if not file.startswith("<") else file
    if not _PYTHON.search(file):
        return None
    return "pytorch" if _PYTORCH.search(path) else "library" if _LIBRARY.search(path) else "user"


def _calls_backward(frame: Frame) -> bool:
    return frame.function in ("backward", "grad") and frame.file.replace("\\", "/").endswith("autograd/__init__.py")


@lru_cache(1 << 16)
def _kind(frame: Frame) -> str | None:
    """The innermost frame that tells decides, since an optimizer may call a closure that runs the model."""
    path = frame.file.replace("\\", "/")
    if _calls_backward(frame) or frame.function == "backward":
        return GRADIENTS
    if frame.function in ("forward", "_call_impl"):
        return ACTIVATIONS
    if _OPTIMIZER.search(path) and _owner(frame.file) != "user":
        return OPTIMIZER_STATE
    if frame.function in _MODEL_BUILDERS or ("/torch/nn/modules/" in path and frame.function in ("__init__", "_apply")):
        return PARAMETERS
    return None
