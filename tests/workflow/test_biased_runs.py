"""`diagnose` flags runs that were biased on purpose, as in `examples/benchmarks/biased_runs.py`."""

import importlib
from pathlib import Path

import pytest

import numpyro_sb as sb

pytestmark = pytest.mark.filterwarnings("ignore::numpyro_sb.SamplingWarning")


@pytest.fixture(scope="module")
def benchmark():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[2] / "examples" / "benchmarks")
        return importlib.import_module("biased_runs")


@pytest.fixture(scope="module")
def target(benchmark):
    """It has tails, two modes and a funnel, so all cases share one warm-up."""
    return benchmark.TARGETS["two_funnels"]


@pytest.fixture(scope="module")
def state(benchmark, target):
    return benchmark.warm_up_chain(target, seed=0)


@pytest.fixture(scope="module")
def unaltered_run(benchmark, target, state):
    return benchmark.resume_chain(target, state, 0, benchmark.DRAW_COUNT)


def test_unaltered_run_is_right_and_not_flagged(benchmark, target, unaltered_run):
    assert benchmark.measure_error(target, unaltered_run) < benchmark.MAX_STANDARD_ERRORS
    assert sb.diagnose(unaltered_run).problems == []


@pytest.mark.parametrize(
    ("alteration", "severity", "expected_problem"),
    [
        ("narrow_components", 1.0, "stuck"),
        ("remove_mode", 0.0, "missed modes or tails"),
        ("lengthen_step", 0.8, "walkers disagree"),
    ],
)
def test_biased_run_is_flagged(
    benchmark, target, state, unaltered_run, alteration, severity, expected_problem
):
    alter = getattr(benchmark, alteration)
    altered = benchmark.alter_state(state, unaltered_run, alter, severity, seed=1)
    run = benchmark.resume_chain(target, altered, 1, benchmark.DRAW_COUNT)
    assert benchmark.measure_error(target, run) > benchmark.MAX_STANDARD_ERRORS
    diagnosis = sb.diagnose(run)
    assert any(expected_problem in problem for problem in diagnosis.problems), diagnosis
