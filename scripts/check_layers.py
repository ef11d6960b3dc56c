"""Checks that includes and imports point down the layers, with no import cycle. Usage: check_layers.py [ROOT]"""

import ast
import re
import sys
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

# Top first. Folders in one row may not include each other.
CPP_LAYERS = [
    ["python/bindings"],
    ["src/frontend/torch"],
    ["src/frontend/capi", "src/frontend/gate", "src/frontend/npu"],
    ["src/frontend"],
    ["src/runtime"],
    ["src/ep", "src/turns"],
    ["src/share", "src/ledger"],
    ["src/replay"],
    ["src/heap"],
    ["src/move"],
    ["src/pages"],
    ["src/place"],
    ["src/driver"],
    ["src/gate"],
    ["src/base"],
]
CPP_DEPTH = {folder: depth for depth, row in enumerate(CPP_LAYERS) for folder in row}
CPP_SUFFIXES = {".c", ".cc", ".cpp", ".cu", ".cuh", ".h", ".hpp", ".inc"}
INCLUDE = re.compile(r'\s*#\s*include\s*["<]([^">]+)[">]')

# Other people's headers, and the only layers that may include them.
FOREIGN_HEADERS = [
    ("PyTorch", re.compile(r"(torch|c10|ATen|caffe2)/"), {"src/frontend/torch"}),
    ("Python", re.compile(r"Python\.h|(nanobind|pybind11)/"), {"python/bindings", "src/frontend/torch"}),
    (
        "a vendor's driver",
        re.compile(r"(cuda\w*|nvml|nvrtc)\.h|acl/"),
        {"src/driver", "src/frontend/torch", "src/gate"},
    ),
]

# The packages and modules directly under `pagewell`, top first. Those in one row may not import each other.
PYTHON_LAYERS = [
    ["__main__"],
    ["_boot", "_cli"],
    ["_explain"],
    ["_doctor", "_monitor", "_outside", "_replay", "_run"],
    ["_engines", "accelerator", "allocator", "ep", "gpu_memory", "memory_saver"],
    ["__init__"],
    ["_api"],
    ["_install"],
    ["_devices", "_gate", "_layer"],
    ["_folders"],
    ["_base", "_core"],
]
PYTHON_DEPTH = {package: depth for depth, row in enumerate(PYTHON_LAYERS) for package in row}
WORKS_WITHOUT_PYTORCH = {"__main__", "_base", "_cli", "_explain", "_monitor", "_outside", "_replay", "_run"}
OUTSIDE_THE_PACKAGE = {"benchmarks", "examples", "scripts", "tests"}


def cpp_layer(root: Path, path: Path) -> str:
    parts = path.relative_to(root).parts
    folder = "/".join(parts[: 3 if parts[:2] == ("src", "frontend") and len(parts) > 3 else 2])
    return "src/frontend/capi" if folder == "include/pagewell" else folder


def include_problem(root: Path, path: Path, name: str) -> str | None:
    layer = cpp_layer(root, path)
    candidates = [(folder / name).resolve() for folder in (path.parent, root / "src", root / "include", root)]
    target = next((file for file in candidates if file.is_file() and file.is_relative_to(root)), None)
    if target is None:
        for owner, pattern, allowed in FOREIGN_HEADERS:
            if pattern.match(name) and layer not in allowed:
                return f"only {' and '.join(sorted(allowed))} may include {owner} ({name})"
        return None
    other = cpp_layer(root, target)
    if path.is_relative_to(root / "include") and not target.is_relative_to(root / "include"):
        return f"a public header may not include {name}, which is not installed"
    if other == "src/frontend/torch" and layer != other:
        return f"{name} is compiled on the user's machine, so only src/frontend/torch may include it"
    if other != layer and CPP_DEPTH.get(other, -1) <= CPP_DEPTH[layer]:
        return f"{layer} may not include {name}: {other} is not below it"
    return None


def check_cpp(root: Path, path: Path) -> Iterator[tuple[int, str]]:
    if cpp_layer(root, path) not in CPP_DEPTH:
        yield 1, "its folder is in no layer; add it to CPP_LAYERS"
        return
    for number, line in enumerate(path.read_text(encoding="utf-8").splitlines(), 1):
        if (match := INCLUDE.match(line)) and (problem := include_problem(root, path, match[1])):
            yield number, problem


def imports(path: Path, package: str) -> Iterator[tuple[int, str]]:
    for node in ast.walk(ast.parse(path.read_bytes(), path)):
        if isinstance(node, ast.Import):
            yield from ((node.lineno, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            origin = resolve_name("." * node.level + (node.module or ""), package)
            yield from ((node.lineno, f"{origin}.{alias.name}") for alias in node.names)


def package_of(root: Path, path: Path) -> str:
    return ".".join(path.relative_to(root / "python").parts[:-1])


def check_python(root: Path, path: Path) -> Iterator[tuple[int, str]]:
    layer = path.relative_to(root / "python").with_suffix("").parts[1]
    if layer not in PYTHON_DEPTH:
        yield 1, "it is in no layer; add it to PYTHON_LAYERS"
        return
    for number, name in imports(path, package_of(root, path)):
        top, below = [*name.split("."), ""][:2]
        if top == "pagewell":
            other = below if below in PYTHON_DEPTH else "__init__"  # A name that is no module comes from there.
            if other != layer and PYTHON_DEPTH[other] <= PYTHON_DEPTH[layer]:
                yield number, f"{layer} may not import {name}: {other} is not below it"
        elif top in OUTSIDE_THE_PACKAGE:
            yield number, f"the package may not import {name}, which is not installed"
        elif top == "torch" and layer in WORKS_WITHOUT_PYTORCH:
            yield number, f"{layer} must work without PyTorch"


def files_needed(root: Path, importer: Path, name: str) -> Iterator[Path]:
    """The module that `name` is or comes from, and each package on the way there that `importer` is not inside."""
    parts = name.split(".")
    stems = [root.joinpath("python", *parts[:count]) for count in range(1, len(parts) + 1)]
    files = [file for stem in stems for file in (stem / "__init__.py", stem.with_suffix(".py")) if file.is_file()]
    if parts[:2] != ["pagewell", "_core"]:  # The extension has no Python source, and imports none.
        yield from (file for file in files if file == files[-1] or not importer.is_relative_to(file.parent))


def import_cycle(root: Path) -> Iterator[str]:
    """Imports inside functions and under TYPE_CHECKING count too."""
    lines = {
        path: {
            file: line
            for line, name in imports(path, package_of(root, path))
            for file in files_needed(root, path, name)
        }
        for path in sorted((root / "python").rglob("*.py"))
    }
    try:
        TopologicalSorter(lines).prepare()
    except CycleError as error:
        cycle = error.args[1][::-1]
        names = [str(path.relative_to(root)) for path in cycle]
        yield f"{names[0]}:{lines[cycle[0]][cycle[1]]}: imports form a cycle: {' -> '.join(names)}"


def problems(root: Path) -> Iterator[str]:
    for folder in ("include", "python", "src"):
        for path in sorted((root / folder).rglob("*")):
            if path.suffix in CPP_SUFFIXES or path.suffix == ".py":
                check = check_python if path.suffix == ".py" else check_cpp
                yield from (f"{path.relative_to(root)}:{line}: {problem}" for line, problem in check(root, path))
    yield from import_cycle(root)


if __name__ == "__main__":
    root = Path(sys.argv[1] if sys.argv[1:] else Path(__file__).parent.parent).resolve()
    sys.exit("\n".join(problems(root)) or None)
