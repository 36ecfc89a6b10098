import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import multivariate_normal
from scipy import stats

from numpyro_sb import processes
from numpyro_sb.numerics.heat import compute_weighted_mean, estimate_heat

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(0)
WEIGHTS = np.array([0.3, 0.7])
MEANS = np.array([[1.0, -0.5], [-0.5, 0.8]])
COVARIANCES = np.array([[[0.5, 0.2], [0.2, 0.4]], [[0.3, -0.1], [-0.1, 0.6]]])
PROBLEM = {"start": np.array([0.3, -0.2]), "sigma": 0.8, "horizon": 2.0}
X, T = jnp.array([0.2, 0.1]), 0.7


def log_mixture(y):
    logs = jax.vmap(multivariate_normal.logpdf, (None, 0, 0))(y, MEANS, COVARIANCES)
    return jax.nn.logsumexp(logs + np.log(WEIGHTS))


def make_exact_drift():
    return processes.mixture_drift(WEIGHTS, MEANS, COVARIANCES, **PROBLEM)


def estimate_drifts(num_repeats, **options):
    log_f = processes.follmer_potential(log_mixture, **PROBLEM)

    def estimate(key):
        drift = processes.monte_carlo_drift(key, log_f, sigma=0.8, horizon=2.0, **options)
        return drift.evaluate(X, T)

    return jax.device_get(jax.jit(jax.vmap(estimate))(jax.random.split(KEY, num_repeats)))


@given(st.lists(st.floats(-30, 30), min_size=5, max_size=5), st.floats(-1e4, 1e4))
def test_weighted_mean_is_a_softmax_mean_at_any_offset(logs, offset):
    values = np.arange(10.0).reshape(5, 2)
    weights = np.exp(logs)
    result = jax.jit(compute_weighted_mean)(np.array(logs) + offset, values)
    np.testing.assert_allclose(result.mean, weights @ values / weights.sum(), atol=1e-9)
    np.testing.assert_allclose(result.log_total - offset, np.log(weights.sum()), atol=1e-9)
    np.testing.assert_allclose(result.ess, weights.sum() ** 2 / (weights**2).sum(), rtol=1e-9)


def test_mixture_drift_matches_quadrature_of_its_definition():
    axis = np.linspace(-7, 7, 141)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    density = sum(
        w * stats.multivariate_normal(m, c).pdf(grid)
        for w, m, c in zip(WEIGHTS, MEANS, COVARIANCES, strict=True)
    )
    mass = 0.01 * density / stats.multivariate_normal(PROBLEM["start"], 0.64 * 2).pdf(grid)
    on_grid = processes.point_drift(grid, np.log(mass), sigma=0.8, horizon=2.0)
    for t in (0.0, T, 1.8):
        terms = mass * stats.multivariate_normal(np.array(X), 0.64 * (2 - t)).pdf(grid)
        for drift in (make_exact_drift(), on_grid):
            value = jax.jit(drift.evaluate)(X, t)
            expected = (terms @ grid / terms.sum() - X) / (2 - t)
            np.testing.assert_allclose(value.drift, expected, atol=1e-8)
            np.testing.assert_allclose(value.log_h, np.log(terms.sum()), atol=1e-8)


def test_potentials_take_lists():
    log_f = processes.follmer_potential(jnp.sum, beta=0)
    assert log_f([1, 2]) == processes.joint_potential(jnp.sum, [1.0], beta=0)([[1, 2]]) == 0


def test_at_the_horizon_the_drift_is_the_potentials_gradient():
    log_f = processes.follmer_potential(log_mixture, **PROBLEM)
    expected = 0.64 * jax.jit(jax.grad(log_f))(X)
    np.testing.assert_allclose(jax.jit(make_exact_drift())(X, 2.0), expected, rtol=1e-10)


@pytest.mark.parametrize("form", ["stein", "gradient"])
def test_monte_carlo_error_falls_as_the_root_of_the_draws(form):
    exact = jax.jit(make_exact_drift().evaluate)(X, T)
    few, many = (estimate_drifts(800, num_draws=m, form=form) for m in (64, 256))
    errors = [np.sqrt(np.mean((run.drift - exact.drift) ** 2)) for run in (few, many)]
    # Each root mean square of 800 repeats has a relative error of at most 1/√1600.
    assert abs(np.log(errors[0] / errors[1] / 2)) < 4 * np.sqrt(2 / 1600)
    h = np.exp(few.log_h - exact.log_h)
    assert abs(h.mean() - 1) < 4 * stats.sem(h)


@pytest.mark.slow
def test_antithetic_draws_cut_the_error_near_the_horizon():
    def score(key):
        return estimate_heat(key, jnp.sum, X, 0.01).score

    # In theory the error is √3 / √128, and independent draws would give 100 / √256.
    assert np.std(jax.jit(jax.vmap(score))(jax.random.split(KEY, 100))) < 100 / 16 / 20


def test_inner_ess_over_several_blocks_matches_the_lognormal_formula():
    def estimate(slope):
        return estimate_heat(KEY, lambda y: slope * y[0], X, 1.0, num_draws=20_001)

    flat, tilted = (jax.jit(estimate)(slope) for slope in (0.0, 0.5))
    np.testing.assert_allclose([flat.ess, flat.log_h], [20_002, 0], atol=1e-7)
    # The mean squared weight has relative sd √(e − 1) per draw.
    np.testing.assert_allclose(tilted.ess / 20_002, np.exp(-0.25), rtol=4 * 1.32 / 100)


@pytest.mark.parametrize("form", ["stein", "gradient"])
def test_drift_is_finite_at_the_horizon_and_where_the_density_is_zero(form, float32):
    def log_f(y):
        return jnp.log(y[0] - 50.0)

    drift = processes.monte_carlo_drift(KEY, log_f, form=form, num_draws=600)
    evaluate = jax.jit(drift.evaluate)
    for t in (0.0, 1 - 1e-7, 1.0):
        value = evaluate(jnp.array([[-5000.0], [50.0], [60.0]]), t)
        assert value.drift.dtype == np.float32
        assert np.isfinite(value.drift).all()
        assert (value.drift[0, 0], value.ess[0], value.log_h[0]) == (0, 0, -np.inf)
        assert value.drift[1, 0] > 0


def test_mixture_drift_in_other_units_far_from_the_origin(float32):
    scale, shift = 1e3, 1e6
    moved = processes.mixture_drift(
        WEIGHTS.tolist(),
        shift + scale * MEANS,
        scale**2 * COVARIANCES,
        start=shift + scale * PROBLEM["start"],
        sigma=0.8 * scale,
        horizon=2,
    )
    x = np.array([0.2, 0.1])
    actual = jax.jit(moved)(shift + scale * x, T) / scale
    np.testing.assert_allclose(actual, jax.jit(make_exact_drift())(x, T), atol=1e-4)


def test_mixture_drift_with_coordinates_in_very_different_units(float32):
    units = np.array([1e3, 1e-3, 1])
    covariance = np.array([[1, 0.5, 0.3], [0.5, 1, 0.2], [0.3, 0.2, 1]]) * np.outer(units, units)
    drift = processes.mixture_drift([1], [[0, 0, 0]], [covariance])
    np.testing.assert_allclose(drift(units, 1), units - np.linalg.solve(covariance, units), 1e-4)


@pytest.mark.slow
def test_memory_is_bounded_for_many_paths_and_draws():
    def run(key):
        drift = processes.monte_carlo_drift(key, log_mixture, num_draws=10**6)
        times = jnp.linspace(0, 1, 1001)
        return processes.simulate(key, drift, X, times, num_paths=10**5, keep_paths=False)

    assert jax.jit(run).lower(KEY).compile().memory_analysis().temp_size_in_bytes < 2**25


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: processes.monte_carlo_drift(KEY, jnp.sum, sigma=0), "sigma must be"),
        (lambda: processes.monte_carlo_drift(KEY, jnp.sum, form="x")(X, 0), "form must be"),
        (lambda: processes.monte_carlo_drift(KEY, jnp.sum, num_draws=0)(X, 0), "num_draws"),
        (lambda: processes.monte_carlo_drift(KEY, jnp.sin)(X, 0), "one number"),
        (lambda: processes.follmer_potential(jnp.sum, beta=np.nan), "beta must be"),
        (lambda: processes.follmer_potential(jnp.sum, start=[0, 0, 0])(X), "start has shape"),
        (lambda: processes.mixture_drift([1, -1], MEANS, [1, 1]), "must not be negative"),
        (lambda: processes.mixture_drift([1], [[0, 0]], [[[1, 2], [2, 1]]]), "positive definite"),
        (lambda: make_exact_drift()([0.0], 0.0), "dimension 2"),
        (lambda: make_exact_drift()(X, 2.5), "t must lie between 0 and the horizon, 2"),
        (lambda: processes.monte_carlo_drift(KEY, jnp.sum)([np.nan], 0), "x must be finite"),
        (lambda: processes.point_drift([[1.0]], [-np.inf]), "finite at some of the points"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
