"""The modules that `pagewell run --replace` can stand in for. `_boot/sitecustomize.py` does the replacing."""

from collections.abc import Sequence

REPLACEMENTS = {
    "torch_memory_saver": "pagewell.memory_saver",
    "mooncake.allocator": "pagewell.allocator",
    "sglang_omni.utils.gpu_memory": "pagewell.gpu_memory",
    "slime.utils.accelerator": "pagewell.accelerator",
    "deep_ep": "pagewell.ep",
}


def replacements(values: Sequence[str]) -> list[str]:
    """Gives `theirs=ours` for each name in `values`, which may be lists with commas. Raises ValueError."""
    chosen = []
    for name in (name.strip() for value in values for name in value.split(",")):
        module = name.replace("-", "_")  # As pip spells it.
        if module not in REPLACEMENTS:
            raise ValueError(f"--replace has nothing for {name!r}. Use {', '.join(REPLACEMENTS)}.")
        chosen.append(f"{module}={REPLACEMENTS[module]}")
    return chosen
