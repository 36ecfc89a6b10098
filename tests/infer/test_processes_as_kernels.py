"""The Euler sampler, the soft-constrained kernel, and paths."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS, assert_distribution, assert_mean, run_mcmc
from scipy import special, stats

import numpyro_sb as sb

MEAN, SD = 2.0, 0.5
START, SIGMA, HORIZON = -1.0, 1.5, 0.6
COUNTS = np.array([3, 5, 4, 6, 2])


def normal():
    numpyro.sample("x", dist.Normal(MEAN, SD))
    numpyro.factor("constant", 0.7)


def counts(y):
    numpyro.sample("y", dist.Poisson(numpyro.sample("rate", dist.Gamma(2.0, 1.0))), obs=y)


def euler(model, **options):
    return run_mcmc(
        None, kernel=sb.SchrodingerFollmer(model, method="euler", **options), num_samples=2000
    )


@pytest.mark.slow
def test_euler_on_the_fitted_start_weighs_modes():
    def model():
        parts = dist.Normal(jnp.array([-20.0, 30.0]), jnp.array([0.5, 1.0]))
        numpyro.sample(
            "x", dist.MixtureSameFamily(dist.Categorical(jnp.array([0.25, 0.75])), parts)
        )

    x = euler(model, num_steps=4, num_draws=8).get_samples()["x"]
    assert_mean(x < 0, 0.25)
    assert_distribution(x[x > 0], stats.norm(30, 1))


def test_path_weights_correct_a_coarse_euler_sampler_and_without_them_it_is_flagged():
    coarse = {"start": "standard", "num_steps": 3, "num_draws": 16}
    assert_distribution(euler(normal, **coarse).get_samples()["x"], stats.norm(MEAN, SD))
    biased = euler(normal, corrected=False, **coarse)
    with pytest.raises(AssertionError):
        assert_distribution(biased.get_samples()["x"], stats.norm(MEAN, SD))
    assert "not corrected" in str(sb.diagnose(biased))


def geometric_mixture(beta):
    """The law of N(MEAN, SD²)ᵃ N(START, σ²T)¹⁻ᵃ, and the optimal cost."""
    slack, variance = 1 / (1 + beta), SIGMA**2 * HORIZON
    precision = (1 - slack) / SD**2 + slack / variance
    law = stats.norm(
        ((1 - slack) * MEAN / SD**2 + slack * START / variance) / precision, precision**-0.5
    )
    if not slack:
        return law, (
            SD**2 / variance + (MEAN - START) ** 2 / variance - 1 - np.log(SD**2 / variance)
        ) / 2
    log_c = (
        (1 - slack) * stats.norm(MEAN, SD).logpdf(0)
        + slack * stats.norm(START, variance**0.5).logpdf(0)
        - law.logpdf(0)
    )
    return law, -log_c / slack


@pytest.mark.parametrize("beta", [0.0, 1.0, 10.0, np.inf])
def test_the_end_is_the_geometric_mixture_at_the_stated_cost(beta):
    kernel = sb.SoftSchrodingerBridge(
        normal, beta=beta, start={"x": START}, sigma=SIGMA, horizon=HORIZON
    )
    mcmc, (law, cost) = run_mcmc(None, kernel=kernel, num_samples=4000), geometric_mixture(beta)
    assert_distribution(mcmc.get_samples()["x"], law)
    found = kernel.optimal_cost(jax.random.key(1), mcmc)
    assert abs(found.value - cost) <= SIGMAS * found.standard_error + 1e-12 < 0.2
    if beta == 1:
        assert not sb.log_evidence(mcmc).is_evidence
        times = np.array([0, 0.15, HORIZON])
        x = sb.paths(jax.random.key(2), mcmc, times)["x"]
        np.testing.assert_allclose(
            x[:, [0, 2]], np.column_stack([np.full(4000, START), mcmc.get_samples()["x"]])
        )
        spread = np.sqrt(law.var() / 16 + SIGMA**2 * 0.15 * 0.75)
        assert_distribution(x[:, 1], stats.norm(0.75 * START + 0.25 * law.mean(), spread))


def assert_target(kernel, args, log_density):
    """What a kernel of one coordinate samples is `log_density`, up to a constant."""
    grid = np.linspace(-2, 3, 64)
    value, gradient = kernel.trace_target((args, {})).density.compute_values_and_gradients(
        grid[None]
    )
    assert np.ptp(value - log_density(grid)) < 1e-9
    slope = (log_density(grid + 1e-5) - log_density(grid - 1e-5)) / 2e-5
    np.testing.assert_allclose(gradient[0], slope, atol=1e-6)


def test_a_small_beta_gives_the_geometric_mixture():
    kernel = sb.SoftSchrodingerBridge(normal, beta=0.1, start=START, sigma=SIGMA, horizon=HORIZON)
    assert_target(kernel, (), geometric_mixture(0.1)[0].logpdf)


@pytest.mark.parametrize("arguments", [((COUNTS,), {}), ((), {"y": COUNTS})])
@pytest.mark.parametrize("reference", [partial(counts, y=0 * COUNTS), partial(counts, 0 * COUNTS)])
def test_a_reference_keeps_the_data_that_partial_binds(reference, arguments):
    density = (
        sb.SoftSchrodingerBridge(counts, beta=1.0, reference=reference)
        .trace_target(arguments)
        .density
    )
    grid, expected = np.linspace(-2, 3, 8), stats.gamma(2 + COUNTS.sum() / 2, scale=1 / 6)
    assert np.ptp(density.compute_values(grid[None]) - expected.logpdf(np.exp(grid)) - grid) < 1e-9


def other_counts(y):
    numpyro.sample("rate", dist.Gamma(6.0, 3.0))


@pytest.mark.parametrize(
    ("reference", "shape", "rate"),
    [
        ("prior", 2.0, 1.0),
        (other_counts, 6.0, 3.0),
        ({"rate": dist.Gamma(6.0, 3.0)}, 6.0, 3.0),
        (lambda values: 5 * jnp.log(values["rate"]) - 3 * values["rate"], 6.0, 3.0),
    ],
)
def test_references_on_a_constrained_site(reference, shape, rate):
    kernel = sb.SoftSchrodingerBridge(counts, beta=1 / 3, reference=reference)
    law = stats.gamma(0.25 * (2 + COUNTS.sum()) + 0.75 * shape, scale=1 / (0.25 * 6 + 0.75 * rate))
    assert_target(kernel, (COUNTS,), lambda x: law.logpdf(np.exp(x)) + x)
    if reference is other_counts:
        draws = run_mcmc(None, COUNTS, kernel=kernel).get_samples()["rate"]
        assert_distribution(draws, law)
        assert_mean(np.log(draws), special.digamma(law.args[0]) + np.log(law.kwds["scale"]))
