"""Warm starts on an expensive target, judged by the reference that they end with."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import SIGMAS, make_evaluator

from numpyro_sb.adaptation.adapt import adapt
from numpyro_sb.adaptation.reference import Reference
from numpyro_sb.adaptation.tuning import TunedSweep
from numpyro_sb.adaptation.warm_start import WarmStart
from numpyro_sb.mcmc.mixture import Mixture

DIM = 6


def fit(centre, second_log_mass=-np.inf, warm_start=None):
    """Skewed coordinates around `centre`, and a second mode like it around -3."""
    settings = np.array([centre, second_log_mass])

    def compute_log_density(x):
        offsets = 5 * (x - jnp.array([settings[0], -3.0])[:, None] * np.ones(DIM))
        terms = jnp.sum(offsets / 3 - jnp.exp(offsets / 30) * 10 - offsets**2 / 2, 1)
        return jax.nn.logsumexp(terms + jnp.array([0, settings[1]]))

    evaluator = make_evaluator(compute_log_density, DIM, microseconds=1000.0)
    pool = np.random.default_rng(0).normal(0, 4, (DIM, 256))
    parameters, walkers, _, report = adapt(evaluator, pool, 1000, 1e-16, warm_start)
    count = parameters.mixture.count
    mixture = Mixture(*jax.tree.map(lambda x: x[:count], parameters.mixture[:2]), count)
    reference = Reference(parameters.transport, mixture, report.mode_labels[:count])
    draws = evaluator.run_round(parameters._replace(mixture=mixture), walkers, 64)[1].position
    return WarmStart(reference, walkers, TunedSweep(parameters.schedule, 0.15)), report, draws


@pytest.fixture(scope="module")
def cold():
    return fit(3.0)


@pytest.mark.parametrize(("centre", "max_fraction"), [(3.3, 0.35), (40.0, 0.5)])
def test_a_posterior_that_has_moved_is_followed_in_a_fraction_of_the_evaluations(
    cold, centre, max_fraction
):
    _, report, draws = fit(centre, warm_start=cold[0])
    assert report.evaluation_count < max_fraction * cold[1].evaluation_count
    assert abs(draws.mean() - centre) < SIGMAS * 0.2 * (2 / draws.size) ** 0.5


def test_a_new_mode_is_found(cold):
    _, report, draws = fit(3.0, 0.0, cold[0])
    assert report.mode_count == 2
    assert abs((draws[0] > 0).mean() - 0.5) < SIGMAS * 0.5 * (2 / draws[0].size) ** 0.5
