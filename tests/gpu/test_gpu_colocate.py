"""examples/colocate.py with a smaller model."""

import importlib

import pytest


@pytest.mark.bare
@pytest.mark.lengthy
def test_every_way_of_running_it_gives_the_results_of_a_run_with_no_pausing():
    """They are one test, since importing transformers takes longer than any of them."""
    cases = importlib.import_module("colocate_cases")
    names = ["unpaused", "paused", "with_deaths"]
    if importlib.import_module("actors").pid_namespaces_work():
        names.append("in_pid_namespaces")
    outcomes = dict(
        cases.forking.run_all({name: cases.job(getattr(cases, name), "cuda") for name in names}, len(names))
    )
    for name, outcome in outcomes.items():
        print(f"{name} [{outcome.seconds:.0f} s]:\n{outcome.output}")
    expected = cases.results(outcomes.pop("unpaused"))
    for name, outcome in outcomes.items():
        getattr(cases, f"check_{name}")(outcome, expected, "cuda")
