import os
from pathlib import Path

from hypothesis import settings

# The same examples on every run, and no verdict that depends on the machine's load.
settings.register_profile("repeatable", derandomize=True, deadline=None)
settings.load_profile("repeatable")

# Compiled PyTorch layers last between runs, and stay out of the developer's own cache.
os.environ.setdefault("PAGEWELL_CACHE_DIR", str(Path(__file__).parents[2] / "build" / "layers"))
