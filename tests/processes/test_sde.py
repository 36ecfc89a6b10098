import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

from numpyro_sb import processes

KEY = jax.random.key(1)
CORNERS = np.array([[2.0, 2.0], [-2.0, 2.0], [2.0, -2.0], [-2.0, -2.0]])
MASSES = np.array([0.1, 0.2, 0.3, 0.4])


def assert_mean(values, expected):
    values = np.asarray(values, float)
    assert np.all(np.abs(values.mean(0) - expected) < 4 * stats.sem(values))


def test_euler_has_weak_order_one():
    drift = processes.mixture_drift([1.0], [[1.0]], [0.25])

    def compute_variance_error(num_steps):
        times = np.linspace(0, 1, num_steps + 1)
        # The drift is linear with slope −3 / (4 − 3t), so the chain's moments follow exactly.
        variance = 0.0
        for t in times[:-1]:
            variance = (1 - 3 / (4 - 3 * t) / num_steps) ** 2 * variance + 1 / num_steps
        end = processes.simulate(KEY, drift, [0], times, num_paths=100_000, keep_paths=False).end
        assert_mean(end, 1)
        assert_mean((end - 1) ** 2, variance)
        return variance - 0.25

    assert round(np.log2(compute_variance_error(16) / compute_variance_error(32)), 1) == 1


def test_mean_weight_is_the_normaliser_with_a_poor_drift_and_few_steps():
    log_f = processes.follmer_potential(
        lambda y: -jnp.sum((y - 1) ** 2), start=0.5, sigma=1.5, horizon=0.6
    )
    paths = processes.simulate(
        KEY,
        lambda x, t: jnp.cos(3 * x) - t,
        [0.5, 0.5],
        [0, 0.1, 0.45, 0.6],
        sigma=1.5,
        log_potential=log_f,
        num_paths=50_000,
    )
    weights = np.exp(paths.log_weight)
    assert_mean(weights, np.pi)
    assert_mean(weights[:, None] * paths.end, np.pi)
    np.testing.assert_allclose(paths.log_normalizer, np.log(weights.mean()))
    np.testing.assert_array_equal(paths.positions[:, -1], paths.end)
    with pytest.raises(AssertionError):
        assert_mean(np.exp(jax.vmap(log_f)(paths.end)), np.pi)  # Without Girsanov's factor.


def test_constant_drift_has_constant_weights_and_the_kl_as_its_cost(float32):
    log_f = processes.follmer_potential(
        lambda y: jax.scipy.stats.norm.logpdf(y, 3, 2).sum(), sigma=1, horizon=4
    )
    drift = processes.mixture_drift([1], [3], [4], horizon=4)
    paths = processes.simulate(KEY, drift, 0, [0, 1, 4], log_potential=log_f, num_paths=301)
    np.testing.assert_allclose(paths.log_weight, np.zeros(301), atol=1e-5)
    np.testing.assert_allclose(paths.cost, 9 / 8, rtol=1e-5)
    assert len(np.unique(paths.end)) == 301


def test_four_gaussians_from_a_point():
    drift = processes.mixture_drift(MASSES, CORNERS, np.full(4, 0.2), start=[0.5, 0])
    times = np.linspace(0, 1, 201)
    ends = processes.simulate(KEY, drift, [0.5, 0], times, num_paths=4000, keep_paths=False).end
    nearest = np.argmax(ends @ CORNERS.T, axis=1)
    assert_mean(np.eye(4)[nearest], MASSES)
    assert_mean((ends - CORNERS[nearest]) ** 2, 0.2)


def test_denoising_diffusion_is_the_bridge_whose_potential_is_the_target():
    rng = np.random.default_rng(0)
    noisy = np.where(rng.random(2000) < 0.3, -2, 2) + rng.normal(0, np.sqrt(0.25 + 4.5), 2000)

    def log_target(y):
        return jnp.logaddexp(np.log(0.3) - 2 * (y + 2) ** 2, np.log(0.7) - 2 * (y - 2) ** 2)

    def run_ks_test(log_potential):
        drift = processes.monte_carlo_drift(KEY, log_potential, sigma=1.5, horizon=2, num_draws=64)
        times = 2 * (1 - np.linspace(1, 0, 81) ** 2)
        ends = processes.simulate(KEY, drift, noisy[:, None], times, sigma=1.5).end[:, 0]
        return stats.kstest(
            ends, lambda y: 0.3 * stats.norm.cdf(y, -2, 0.5) + 0.7 * stats.norm.cdf(y, 2, 0.5)
        )

    assert run_ks_test(log_target).pvalue > 1e-3
    assert run_ks_test(processes.follmer_potential(log_target, sigma=1.5, horizon=2)).pvalue < 1e-6


def test_brownian_bridge_has_the_exact_mean_and_covariance():
    times = np.array([0, 0.3, 1.1, 1.9, 2, 2])
    ends = jnp.full((20_000, 1), 3.0)
    paths = processes.brownian_bridge(KEY, 1, ends, times, sigma=0.7, horizon=2)[..., 0]
    np.testing.assert_array_equal(paths[:, [0, 4, 5]], np.tile([1, 3, 3], (20_000, 1)))
    inner, centred = times[1:4], (paths - 1 - times[None])[:, 1:4]
    assert_mean(centred, 0)
    covariance = 0.49 * (np.minimum.outer(inner, inner) - np.outer(inner, inner) / 2)
    assert_mean(centred[:, :, None] * centred[:, None, :], covariance)


def test_everything_may_be_traced():
    def log_normalizer(mean, sigma, horizon, beta):
        problem = {"start": mean - 1, "sigma": sigma, "horizon": horizon, "beta": beta}
        log_f = processes.follmer_potential(
            lambda y: jax.scipy.stats.norm.logpdf(y, mean, sigma * horizon**0.5).sum(), **problem
        )
        drift = processes.monte_carlo_drift(
            KEY, log_f, sigma=sigma, horizon=horizon, form="gradient", num_draws=2
        )
        times = jnp.linspace(0, horizon, 4)
        paths = processes.simulate(KEY, drift, mean - 1, times, sigma=sigma, log_potential=log_f)
        return paths.log_normalizer

    actual = jax.jit(jax.vmap(log_normalizer))(*jnp.array([[0, 5], [1, 2], [2, 3], [1, jnp.inf]]))
    np.testing.assert_allclose(actual, [-1 / 16, 0], atol=1e-12)


def simulate_one_step(**options):
    return processes.simulate(KEY, lambda x, t: x, [0, 0], [0, 1], **options)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: processes.simulate(KEY, lambda x, t: x, [0], [0, 1, 0.5]), "increasing"),
        (lambda: processes.simulate(KEY, lambda x, t: x, [np.nan], [0, 1]), "start must be finite"),
        (lambda: processes.simulate(KEY, lambda x, t: t, [0, 0], [0, 1]), "drift returned shape"),
        (lambda: processes.brownian_bridge(KEY, 0, 1, [0, 2]), "horizon"),
        (lambda: processes.brownian_bridge(KEY, [0, 0], [1, 1, 1], [0, 1]), "start and end must"),
        (lambda: processes.simulate(KEY, processes.point_drift([1], [0]), 0, [0, 2]), "horizon"),
        (lambda: simulate_one_step(sigma=lambda t: jnp.log(t)), r"sigma\(t\) must be finite"),
        (
            lambda: simulate_one_step(diffusion=lambda x, t: jnp.ones(3)),
            "must return a number, or shape",
        ),
        (
            lambda: simulate_one_step(reference_drift=lambda x, t: x[:, None]),
            "reference_drift must return",
        ),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()


@pytest.mark.parametrize("factor", [np.array([2.0, 0.5]), np.array([[2.0, 0.0], [1.0, 0.5]])])
def test_noise_that_depends_on_the_state(factor):
    """One step from (1, 1), where the noise is 0.3 × 3 × factor. The weights undo the drift."""
    paths = processes.simulate(
        jax.random.key(0),
        lambda x, t: jnp.array([0.5, 0.4]),
        [1.0, 1.0],
        [0.0, 1.0],
        sigma=0.3,
        diffusion=lambda x, t: 3 * x[0] * factor,
        num_paths=40_000,
    )
    root = 0.9 * (factor if factor.ndim == 2 else np.diag(factor))
    np.testing.assert_allclose(np.cov(paths.end.T), root @ root.T, rtol=0.04, atol=0.02)
    np.testing.assert_allclose(paths.weights @ paths.end, [1, 1], atol=0.06)
    np.testing.assert_allclose(paths.cost, np.sum(np.linalg.solve(root, [0.5, 0.4]) ** 2) / 2)
