import re
import subprocess
import sys
from pathlib import Path

SOAK = Path(__file__).parents[1] / "soak.py"


def test_a_short_soak_uses_every_feature_and_finds_no_wrong_byte():
    command = [sys.executable, SOAK, "--device", "cpu", "--seconds", "3"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stdout + result.stderr
    done = set(re.findall(r"^ *[1-9][\d,]*  (.*)", result.stdout, re.MULTILINE))
    assert done >= {"bytes checked", "bytes spilled at the peak", "exchange", "free", "pause", "publish", "resume"}
