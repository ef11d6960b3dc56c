"""Where the installed binaries are, and where pagewell keeps what it makes."""

import os
from pathlib import Path

from pagewell import _core

PACKAGE = Path(_core.__file__).parent


def cache() -> Path:
    if named := os.environ.get("PAGEWELL_CACHE_DIR"):
        return Path(os.path.expanduser(named)).absolute()
    return Path(os.path.expanduser(os.environ.get("XDG_CACHE_HOME") or "~/.cache"), "pagewell").absolute()
