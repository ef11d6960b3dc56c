"""What `import pagewell` takes, and what `pagewell run` adds to a start-up once the PyTorch layer is cached."""

import argparse
import statistics
import subprocess
import sys
import sysconfig
import time
from pathlib import Path

TARGET_SECONDS = 0.3
PROGRAMS = ("pass", "import torch")
# What is timed inside a new process, what comes before it, and the target in ms.
STEPS = (("import pagewell", "pass", 50), ("pagewell.install()", "import torch, pagewell", None))


def seconds(command: list[str]) -> float:
    start = time.perf_counter()
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - start


def milliseconds_inside(step: str, before: str) -> float:
    program = f"import time; {before}; start = time.perf_counter(); {step}; print(time.perf_counter() - start)"
    return 1000 * float(subprocess.check_output([sys.executable, "-c", program]))


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args(argv).rounds
    launcher = [str(Path(sysconfig.get_path("scripts"), "pagewell")), "run", "--"]

    met = True
    for step, before, target in STEPS:
        milliseconds_inside(step, before)  # Compiles what it needs, and warms the file cache.
        median = statistics.median(milliseconds_inside(step, before) for _ in range(rounds))
        verdict = f" Target: at most {target} ms, {'met' if median <= target else 'MISSED'}." if target else ""
        met &= not target or median <= target
        print(f"{step} takes {median:.1f} ms, the median of {rounds}.{verdict}", flush=True)

    print(f"Seconds from start to exit, medians of {rounds} interleaved pairs. Target: adds at most {TARGET_SECONDS}.")
    print(f"{'python -c':<14}{'alone':>8}{'under run':>11}{'added':>8}")
    for program in PROGRAMS:
        alone = [sys.executable, "-c", program]
        seconds(launcher + alone)  # Compiles the layer and warms the file cache.
        pairs = [(seconds(alone), seconds(launcher + alone)) for _ in range(rounds)]
        without, under = (statistics.median(column) for column in zip(*pairs, strict=True))
        added = statistics.median(second - first for first, second in pairs)
        verdict = "met" if added <= TARGET_SECONDS else "MISSED"
        met &= added <= TARGET_SECONDS
        print(f"{program:<14}{without:>8.3f}{under:>11.3f}{added:>8.3f}  {verdict}")
    return 0 if met else 1


if __name__ == "__main__":
    sys.exit(main())
