"""Runs each test in a process of its own, since an installed allocator stays for good.

Importing PyTorch takes seconds, so one parent imports it and forks a child for each test.
"""

import functools
import importlib
import multiprocessing
import traceback
from concurrent.futures import ProcessPoolExecutor

import pytest

TIMEOUT = 300  # A child may have to compile the layer.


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
            if failure := parent().submit(_fork, test.__module__, test.__name__, arguments).result():
                pytest.fail(failure, pytrace=False)

        return run

    return decorate


def _fork(module, name, arguments):
    test = getattr(importlib.import_module(module), name).__wrapped__
    context = multiprocessing.get_context("fork")
    receiver, sender = context.Pipe(duplex=False)

    def child():
        multiprocessing.set_start_method("fork", force=True)
        try:
            test(**arguments)
        except BaseException:
            sender.send(traceback.format_exc()[-8000:])  # It has to fit in the pipe.

    process = context.Process(target=child)
    process.start()
    process.join(TIMEOUT)
    status = process.exitcode
    process.kill()
    if receiver.poll():
        return receiver.recv()
    return None if status == 0 else "timed out" if status is None else f"exit status {status}"


with_torch = isolated(lambda: new_parent(importlib.import_module, "torch"))
