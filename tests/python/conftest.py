import os
import signal
import sys
import tempfile
from pathlib import Path

from hypothesis import settings

ROOT = Path(__file__).parents[2]
sys.path.append(str(ROOT / "benchmarks"))

# The same examples on every run, and no verdict that depends on the machine's load.
settings.register_profile("repeatable", derandomize=True, deadline=None)
settings.load_profile("repeatable")

# A shell starts background jobs with SIGINT ignored, which the tests' children would inherit.
if signal.getsignal(signal.SIGINT) is signal.SIG_IGN:
    signal.signal(signal.SIGINT, signal.default_int_handler)

# Compiled PyTorch layers last between runs, and stay out of the developer's own cache.
os.environ.setdefault("PAGEWELL_CACHE_DIR", str(ROOT / "build" / "layers"))

# The tests' processes meet neither the developer's own nor another pytest worker's.
_state = tempfile.TemporaryDirectory(prefix="pagewell-state-", ignore_cleanup_errors=True)
os.environ["PAGEWELL_STATE_DIR"] = _state.name
os.environ.pop("PAGEWELL_BUDGET", None)


def pytest_unconfigure():
    _state.cleanup()
