import os
import re
import subprocess
import sys
from pathlib import Path

DEMO = Path(__file__).parents[2] / "examples/demo.py"


def test_demo_trains_twice_with_the_same_losses():
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    command = [sys.executable, DEMO, "--steps", "3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900, env=on_cpu)
    assert result.returncode == 0, result.stderr
    assert "All 3 losses are identical" in result.stdout
    live, held = (
        int(re.search(rf"Peak {kind}.*?([\d,]+) MiB\W*$", result.stdout, re.MULTILINE)[1].replace(",", ""))
        for kind in ("live", "held")
    )
    assert 0 < live <= held <= 1.02 * live + 128
    assert "Held by pagewell" in result.stdout
