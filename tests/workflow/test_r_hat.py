"""The limit on R-hat passes right runs of any size, and flags wrong ones."""

import numpy as np
import pytest
from scipy.signal import lfilter

from numpyro_sb.workflow.statistics import compute_r_hat_limit, compute_statistic


def draw_converged_chains(chains, draws, coordinates):
    """Standard normal AR(1) series in which every other draw is effective."""
    noise = np.random.default_rng(0).normal(size=(chains, draws + 20, coordinates))
    return lfilter([np.sqrt(8 / 9)], [1, -1 / 3], noise, axis=1)[:, 20:]


@pytest.mark.parametrize("shape", [(1, 1000, 1500), (4, 100, 500)])
def test_chance_among_many_coordinates_is_allowed_for(shape):
    largest = compute_statistic("rhat", draw_converged_chains(*shape)).max()
    assert 1.02 < largest < compute_r_hat_limit(*shape)


@pytest.mark.parametrize(
    ("chains", "perturb"),
    [
        (4, lambda x: x + 0.5),
        (4, lambda x: 2 * x),
        (1, lambda x: x + np.linspace(0, 1.5, 1000)[:, None]),
        (1, lambda x: x + 0.8 * (np.arange(1000) > 500)[:, None]),
    ],
    ids=["a chain apart", "a chain too wide", "drift", "a jump"],
)
def test_one_wrong_coordinate_among_ten_thousand_is_flagged(chains, perturb):
    draws = draw_converged_chains(chains, 1000, 10)
    draws[0] = perturb(draws[0])
    assert np.median(compute_statistic("rhat", draws)) > compute_r_hat_limit(chains, 1000, 10_000)


def test_a_long_run_is_held_to_the_usual_limit():
    assert 1.01 < compute_r_hat_limit(4, 100_000, 10_000) < 1.011
