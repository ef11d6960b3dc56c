"""examples/colocate.py, on the CPU."""

import importlib

import pytest
from actors import pid_namespaces_work
from isolation import new_parent


def run(case):
    """In the parent that has imported transformers, which takes seconds."""
    cases = importlib.import_module("colocate_cases")
    [(_, outcome)] = cases.forking.run_all({case: cases.job(getattr(cases, case), "cpu")}, 1)
    return cases.results(outcome) if case == "unpaused" else outcome


def check(case, expected):
    getattr(importlib.import_module("colocate_cases"), f"check_{case}")(run(case), expected, "cpu")


@pytest.fixture(scope="module")
def passes():
    with new_parent() as parent:
        expected = parent.submit(run, "unpaused").result()
        yield lambda case: parent.submit(check, case, expected).result()


def test_the_results_are_those_of_a_run_with_no_pausing_and_the_budget_holds(passes):
    passes("paused")


@pytest.mark.skipif(not pid_namespaces_work(), reason="`unshare` is not permitted")
def test_each_side_may_have_a_pid_namespace_of_its_own(passes):
    passes("in_pid_namespaces")


def test_either_side_may_be_killed_at_work_or_paused_and_rejoins(passes):
    passes("with_deaths")


def test_the_run_ends_though_a_side_is_killed_after_the_last_round(passes):
    passes("killed_at_the_end")


def test_a_file_named_as_the_socket_is_left_alone(passes):
    passes("on_a_file")
