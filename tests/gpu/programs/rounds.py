"""Each program here computes one result from all of its memory, and prints it."""

import os
import sys


def gibibytes():
    return int(sys.argv[1])


def repeat(compute, agree=bool):
    """Once, or with UNTIL_FILE until that exists. Ranks `agree` on when it does."""
    while True:
        print("result", compute(), flush=True)
        if agree(os.path.exists(os.environ.get("UNTIL_FILE", "/"))):
            return
