"""Single precision on a GPU, whose matrix products are rounded to 10 bits unless told otherwise."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS, assert_distribution, assert_evidence, run_mcmc
from jax.scipy.stats import norm
from scipy import stats

import numpyro_sb as sb

pytestmark = [
    pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU"),
    pytest.mark.usefixtures("float32"),
]


def test_whitening_and_the_model_stay_exact_on_a_narrow_ridge():
    rng = np.random.default_rng(0)
    design = rng.normal(size=(2000, 1)) + 0.003 * rng.normal(size=(2000, 16))
    y = design @ rng.normal(size=16) + 0.1 * rng.normal(size=2000)
    root = np.linalg.cholesky(design.T @ design / 0.01 + np.eye(16))
    mean = np.linalg.solve(root @ root.T, design.T @ y / 0.01)

    def log_density(x):
        return norm.logpdf(x).sum() + norm.logpdf(y, design @ x, 0.1).sum()

    result = sb.sample(jax.random.key(0), log_density, jnp.zeros(16), num_samples=2**17)
    whitened = (np.asarray(result.get_samples(), float) - mean) @ root
    for column in whitened.T:
        assert_distribution(column, stats.norm())
    assert_evidence(
        result, stats.multivariate_normal(cov=design @ design.T + 0.01 * np.eye(2000)).logpdf(y)
    )


def test_a_funnel_with_many_walkers():
    def log_density(x):
        return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum()

    result = sb.sample(jax.random.key(0), log_density, jnp.zeros(10), num_samples=2**17)
    assert_distribution(result.get_samples()[:, 0], stats.norm(0, 3))


def normal():
    numpyro.sample("x", dist.Normal(2.0, 1.0))


@pytest.mark.parametrize(
    ("kernel", "mean"),
    [
        (sb.SchrodingerFollmer(normal, method="euler"), 2),
        (sb.SoftSchrodingerBridge(normal, beta=1.0), 1),
    ],
    ids=["euler", "soft"],
)
def test_the_other_kernels(kernel, mean):
    assert_distribution(run_mcmc(None, kernel=kernel).get_samples()["x"], stats.norm(mean))


def test_the_monte_carlo_drift():
    """Towards N(1, I) the drift is 1 everywhere, and log h(0, 0) is 0."""
    potential = sb.processes.follmer_potential(lambda x: norm.logpdf(x, 1.0).sum())
    found = sb.processes.monte_carlo_drift(jax.random.key(0), potential, num_draws=2**16).evaluate(
        jnp.zeros(2), 0.0
    )
    assert np.all(np.abs(found.drift - 1) < SIGMAS * np.sqrt(2 / found.ess))
    assert abs(found.log_h) < SIGMAS / np.sqrt(found.ess)
