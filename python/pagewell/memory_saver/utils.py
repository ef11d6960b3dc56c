"""Where callers find the library that they put in LD_PRELOAD. Ours is empty, and they need not."""

from pathlib import Path

from pagewell import _core


def get_binary_path_from_package(stem: str) -> Path:
    path = Path(_core.__file__).with_name(f"{stem}.abi3.so")
    if not path.is_file():
        raise RuntimeError(f"expected exactly one .so for {stem!r}. pagewell has torch_memory_saver_hook_mode_preload.")
    return path
