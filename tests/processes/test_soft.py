from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import multivariate_normal
from scipy import optimize, special, stats

from numpyro_sb import processes

KEY = jax.random.key(2)
MEAN, COVARIANCE = np.array([1.0, -0.5]), np.array([[0.5, 0.2], [0.2, 0.4]])
START = np.array([0.3, 0.2])
PROBLEM = {"start": START, "sigma": 0.8, "horizon": 1.5}
BETAS = [0, 0.1, 1, 10, np.inf]


def compute_geometric_mixture(target, free, beta):
    """Mean, covariance and log normaliser of πᵃp¹⁻ᵃ for two frozen SciPy Gaussians."""
    a = 1 if beta == np.inf else beta / (1 + beta)
    first, second = a * np.linalg.inv(target.cov), (1 - a) * np.linalg.inv(free.cov)
    covariance = np.linalg.inv(first + second)
    mean = covariance @ (first @ target.mean + second @ free.mean)
    log_mixed = a * target.logpdf(mean) + (1 - a) * free.logpdf(mean)
    return mean, covariance, log_mixed - stats.multivariate_normal(mean, covariance).logpdf(mean)


def assert_weighted_mean(paths, values, expected):
    weights = np.asarray(paths.weights)
    errors = np.reshape(values - np.asarray(expected)[None], (len(weights), -1))
    assert np.all(np.abs(weights @ errors) < 4 * np.sqrt(weights**2 @ errors**2))


def assert_gaussian(paths, values, mean, covariance, log_normalizer):
    centred = np.asarray(values) - mean
    assert_weighted_mean(paths, np.asarray(values), mean)
    assert_weighted_mean(paths, centred[:, :, None] * centred[:, None, :], covariance)
    weights = np.exp(paths.log_weight - log_normalizer)
    assert abs(weights.mean() - 1) <= 4 * stats.sem(weights) + 1e-12


@jax.jit
def simulate_gaussian_paths(beta):
    def log_target(y):
        return multivariate_normal.logpdf(y, MEAN, COVARIANCE)

    drift = processes.soft_drift(KEY, log_target, beta=beta, num_draws=32, **PROBLEM)
    log_f = processes.follmer_potential(log_target, beta=beta, **PROBLEM)
    times = jnp.linspace(0, 1.5, 31)
    return processes.simulate(
        KEY, drift, START, times, sigma=0.8, log_potential=log_f, num_paths=3000
    )


@pytest.mark.parametrize("beta", BETAS)
def test_from_a_point_the_end_is_the_geometric_mixture(beta):
    target = stats.multivariate_normal(MEAN, COVARIANCE)
    free = stats.multivariate_normal(START, 0.96 * np.eye(2))
    mean, covariance, log_c = compute_geometric_mixture(target, free, beta)
    paths = simulate_gaussian_paths(float(beta))
    assert_gaussian(paths, paths.end, mean, covariance, log_c)
    assert paths.ess > 1500

    exact = processes.soft_gaussian(MEAN, COVARIANCE, beta=beta, **PROBLEM)
    np.testing.assert_allclose(exact.mean, mean)
    np.testing.assert_allclose(exact.covariance, covariance, atol=1e-12)
    np.testing.assert_allclose(exact.drift(START, 0), (mean - START) / 1.5, atol=1e-12)
    if beta < np.inf:
        cost = processes.soft_cost(log_c, beta)
    else:
        cost = -target.entropy() - free.logpdf(MEAN) + np.trace(COVARIANCE) / (2 * 0.96)
    np.testing.assert_allclose(exact.cost, cost, atol=1e-12)


@pytest.mark.parametrize("beta", [0.1, 1, 10])
def test_general_start_matches_direct_minimisation(beta):
    starts, start_weights = np.array([-1.0, 0.2, 1.5]), np.array([0.2, 0.5, 0.3])
    grid = np.linspace(-5, 5, 21)
    log_kernel = stats.norm.logpdf(grid[None], starts[:, None], 0.8 * 1.5**0.5) + np.log(0.5)

    def log_target(y):
        return -jnp.abs(y - 1) * 2

    log_masses = special.log_softmax(log_target(grid))

    @jax.jit
    @jax.value_and_grad
    def objective(logits):
        log_moves = jax.nn.log_softmax(log_kernel + logits.reshape(3, -1))
        joint = start_weights[:, None] * jnp.exp(log_moves)
        end = joint.sum(0)
        return jnp.sum(joint * (log_moves - log_kernel)) + beta * end @ (jnp.log(end) - log_masses)

    options = {"gtol": 1e-10}
    best = optimize.minimize(objective, np.zeros(63), jac=True, method="BFGS", options=options)
    moves = special.softmax(log_kernel + best.x.reshape(3, -1), axis=1)
    problem = {"beta": beta, "sigma": 0.8, "horizon": 1.5, "tolerance": 1e-10}
    solution = processes.soft_drift_from_law(
        starts, log_target, grid, 0.5, start_weights=start_weights, **problem
    )
    np.testing.assert_allclose(solution.cost, best.fun, atol=1e-7)
    np.testing.assert_allclose(solution.end_probabilities, start_weights @ moves, atol=1e-6)
    drift = solution.drift(starts[:, None], 0)[:, 0]
    np.testing.assert_allclose(drift, (moves @ grid - starts) / 1.5, atol=1e-5)


@pytest.mark.parametrize("beta", BETAS)
@pytest.mark.slow
def test_general_start_at_one_point_is_the_closed_form_even_in_the_tails(beta, float32):
    grid = np.linspace(-15, 15, 301)
    solution = processes.soft_drift_from_law(
        [0.5], lambda y: -2 * (y - 2) ** 2, grid, 0.1, beta=beta
    )
    exact = processes.soft_gaussian([2], 0.25, beta=beta, start=0.5)
    x = np.array([[0.0], [-12.0 if beta > 1 else -8.0]])
    np.testing.assert_allclose(solution.drift(x, 0.5), exact.drift(x, 0.5), rtol=1e-4, atol=1e-4)
    np.testing.assert_allclose(solution.cost, exact.cost, atol=1e-4)


def test_quadrant_masses_of_the_soft_mixture():
    corners = np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]])
    axis = np.arange(-1.95, 2, 0.1)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)

    def log_mixture(weights, means, sd):
        logs = stats.norm.logpdf(grid[:, None], means, sd).sum(-1)
        return special.logsumexp(logs, b=weights, axis=1)

    log_objective = log_mixture([0.5, 0.5], [[1.2, 0.8], [-1.5, -0.5]], 0.5)
    log_end = (10 * log_objective + log_mixture([0.1, 0.2, 0.3, 0.4], corners, 0.05)) / 11
    drift = processes.point_drift(grid, log_end - stats.norm.logpdf(grid).sum(1))
    ends = processes.simulate(KEY, drift, [0, 0], np.linspace(0, 1, 41), num_paths=2000).end
    actual = np.bincount(np.argmax(np.asarray(ends) @ corners.T, axis=1), minlength=4) / 2000
    masses = np.array([0.628, 0.012, 0.0035, 0.356])
    assert np.all(np.abs(actual - masses) < 4 * np.sqrt(masses * (1 - masses) / 2000))


def test_general_start_refuses_to_return_an_unfinished_solve():
    grid = np.linspace(-5, 5, 21)
    with pytest.raises(processes.ConvergenceError, match="max_iterations"):
        processes.soft_drift_from_law([-1, 0, 1], jnp.cos, grid, 0.5, beta=9, max_iterations=2)
    # Under jit such a solve leaves a potential of NaN.
    drift = jax.jit(lambda g: processes.point_drift(grid, g)([0.0], 0.5))(grid * np.nan)
    assert np.isnan(drift).all()


def test_joint_target_gives_the_geometric_mixture_and_a_drift_with_memory():
    times = np.array([0.5, 1.0, 2.0])
    covariance = 0.2 * np.array([[1, 0.3, 0.7], [0.3, 1.5, 0.3], [0.7, 0.3, 2]])
    target = stats.multivariate_normal([0.8, 0.0, 1.0], covariance)
    free = stats.multivariate_normal(np.full(3, 0.2), 0.64 * np.minimum.outer(times, times))
    mean, mixed, log_c = compute_geometric_mixture(target, free, 3.0)

    def log_target(y):
        return multivariate_normal.logpdf(y[:, 0], target.mean, covariance)

    paths = processes.simulate_joint(
        KEY, log_target, times, 0.2, beta=3, sigma=0.8, num_paths=2000, num_draws=64
    )
    assert_gaussian(paths, paths.positions[..., 0], mean, mixed, log_c)
    assert paths.ess > 1000

    # Just after the second time, the drift is the expected last step over the time left.
    log_f = processes.joint_potential(log_target, times, beta=3, start=0.2, sigma=0.8)

    @jax.jit
    @jax.vmap
    def drifts(key):
        drift = processes.joint_drift(key, log_f, times, sigma=0.8, num_draws=2048)
        return [drift([0.1], 1.0, [[first], [0.1], [np.nan]]).drift[0] for first in (0.0, 1.0)]

    for first, actual in zip((0.0, 1.0), drifts(jax.random.split(KEY, 30)), strict=True):
        last = mean[2] + mixed[2, :2] @ np.linalg.solve(mixed[:2, :2], [first, 0.1] - mean[:2])
        assert abs(actual.mean() - (last - 0.1)) < 4 * stats.sem(actual) < 0.02


@jax.jit
def simulate_cauchy_paths(beta):
    def log_cauchy(y):
        return -jnp.log(jnp.pi * (1 + y**2))

    log_f = processes.follmer_potential(log_cauchy, beta=beta)
    drift = processes.monte_carlo_drift(KEY, log_f, num_draws=64)
    times = jnp.linspace(0, 1, 51)
    starts = jnp.zeros((2000, 1)).at[0].set(100.0)  # At 100, f is e⁵⁰⁰⁰.
    return processes.simulate(KEY, drift, starts, times, log_potential=log_f)


@pytest.mark.parametrize("beta", [20, 50, 100, np.inf])
def test_cauchy_target_loses_no_path_to_overflow(beta, float32):
    paths = simulate_cauchy_paths(float(beta))
    assert np.isfinite(paths.positions).all()
    assert np.isfinite(paths.log_weight).all()
    a = 1 / (1 + 1 / beta)
    grid = np.linspace(-3, 3, 6001)
    mass = np.trapezoid(stats.cauchy.pdf(grid) ** a * stats.norm.pdf(grid) ** (1 - a), grid)
    inside = np.exp(paths.log_weight[1:]) * (np.abs(paths.end[1:, 0]) < 3)
    assert abs(inside.mean() - mass) < 4 * stats.sem(inside)


def test_monte_carlo_drift_matches_quadrature_far_into_cauchy_tails(float32):
    """From these points, the end is 5 to 100 heat-kernel widths away."""
    start, grid = 7.0, np.linspace(-300, 300, 60_001)
    log_f = processes.follmer_potential(lambda y: -jnp.log1p((y - start) ** 2), start=start)

    @jax.jit
    @partial(jax.vmap, in_axes=(0, None, None))
    def estimate(key, x, t):
        return processes.monte_carlo_drift(key, log_f).evaluate(start + x, t)

    for x, t in [(1.0, 0.01), (2.0, 0.1), (-10.0, 0.5)]:
        log_terms = grid**2 / 2 - np.log1p(grid**2) - (grid - x) ** 2 / (2 * (1 - t))
        log_h = special.logsumexp(log_terms) + np.log(0.01) - np.log(1 - t) / 2
        drift = (special.softmax(log_terms) @ grid - x) / (1 - t)
        values = jax.device_get(estimate(jax.random.split(KEY, 200), x, t))
        h = np.exp(values.log_h - log_h)
        assert abs(h.mean() - 1) < 4 * stats.sem(h) < 0.1
        assert (
            abs(values.drift.mean() - drift) < 4 * stats.sem(values.drift[:, 0]) + abs(drift) / 100
        )


@pytest.mark.slow
@pytest.mark.parametrize("dim", [1, 3])
def test_weighted_paths_have_the_tail_mass_of_a_cauchy_target(dim, float32):
    log_f = processes.follmer_potential(lambda y: -(dim + 1) / 2 * jnp.log1p(jnp.sum(y**2)))
    drift, times = processes.monte_carlo_drift(KEY, log_f), np.linspace(0, 1, 201) ** 3
    paths = processes.simulate(
        KEY, drift, np.zeros(dim), times, log_potential=log_f, num_paths=4000
    )
    assert_weighted_mean(paths, np.abs(paths.end[:, :1]) > 3, [2 * stats.cauchy.sf(3)])
    assert paths.ess > 500


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: processes.soft_drift(KEY, jnp.sum, beta=-1), "beta must be"),
        (lambda: processes.soft_cost(0.0, np.inf), "beta must be finite"),
        (lambda: processes.soft_gaussian([], 1.0, beta=1), "mean must be a number or"),
        (lambda: processes.joint_potential(jnp.sum, [1, 2])([0, 0]), r"shape \(2, d\)"),
        (lambda: processes.joint_potential(jnp.sum, [0, 1]), "positive and distinct"),
        (lambda: processes.soft_drift_from_law([[0, 0]], jnp.sum, [0], 1, beta=1), "dimension"),
        (lambda: processes.soft_drift_from_law([0], jnp.log, [-1], 1, beta=1), "finite at some"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
