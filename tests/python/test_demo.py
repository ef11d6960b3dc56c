import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/demo.py"


def test_demo_trains_twice_with_the_same_losses():
    result = subprocess.run([sys.executable, DEMO, "--steps", "3"], capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert "All 3 losses are identical" in result.stdout
    live, held = (
        int(re.search(rf"Peak {kind}.*?([\d,]+) MiB\W*$", result.stdout, re.MULTILINE)[1].replace(",", ""))
        for kind in ("live", "held")
    )
    assert 0 < live <= held <= 1.02 * live + 128
