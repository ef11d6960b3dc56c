"""Runs each test in a process of its own, since an installed allocator stays for good.

Importing PyTorch takes seconds, so one parent imports it and forks a child for each test. The child has an empty
working folder, an empty state folder and a time limit, and whatever it starts ends with it.
"""

import functools
import importlib
import multiprocessing
import os
import tempfile
from concurrent.futures import ProcessPoolExecutor

import forking
import pytest

TIMEOUT = 600  # A child may have to compile the layer.


def new_parent(*initializer):
    """A fresh interpreter. It first calls `initializer[0]`, if given, with the rest as arguments."""
    function, *arguments = initializer or [None]
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), function, tuple(arguments))


def isolated(start_parent):
    """Returns a decorator for tests. The first of them to run calls `start_parent`, which returns a `new_parent`."""
    parent = functools.cache(start_parent)

    def decorate(test):
        @functools.wraps(test)
        def run(**arguments):
            outcome = parent().submit(_fork, test.__module__, test.__name__, arguments).result()
            print(outcome.output, end="")
            if outcome.error:
                pytest.fail(outcome.error, pytrace=False)

        return run

    return decorate


def _fork(module, name, arguments):
    test = getattr(importlib.import_module(module), name).__wrapped__

    def child():
        os.environ["PAGEWELL_STATE_DIR"] = state
        multiprocessing.set_start_method("fork", force=True)
        test(**arguments)

    with tempfile.TemporaryDirectory(prefix="pagewell-state-", ignore_cleanup_errors=True) as state:
        return forking.run(child, TIMEOUT)


with_torch = isolated(lambda: new_parent(importlib.import_module, "torch"))
