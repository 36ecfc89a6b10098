import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import integrate, linalg, stats

from numpyro_sb import bridges

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(3)
MEAN0, COV0 = np.array([0.5, -1.0]), np.array([[1.0, 0.6], [0.6, 0.8]])
MEAN1, COV1 = np.array([2.0, 1.0]), np.array([[0.3, -0.2], [-0.2, 1.5]])
ENDS = (MEAN0, COV0, MEAN1, COV1)
RATE, CENTRE = np.array([0.8, 0.2]), np.array([1.0, 0.0])
ORNSTEIN_UHLENBECK = bridges.OrnsteinUhlenbeck(RATE, CENTRE)
REFERENCES = {
    "brownian": {"sigma": 0.8},
    "varying_ornstein_uhlenbeck": {"sigma": lambda t: 0.4 + t / 2, "reference": ORNSTEIN_UHLENBECK},
}


def assert_mean(values, expected):
    values = np.asarray(values)
    assert np.all(np.abs(values.mean(0) - expected) < 4 * stats.sem(values))


def assert_gaussian(values, mean, covariance):
    centred = np.asarray(values) - np.asarray(mean)
    assert_mean(centred, 0)
    assert_mean(centred[:, :, None] * centred[:, None, :], np.asarray(covariance))


def compute_cross_covariance(a, b, epsilon):
    root, identity = linalg.sqrtm(a), np.eye(len(a))
    inner = linalg.sqrtm(4 * root @ b @ root + epsilon**2 * identity)
    return (root @ inner @ np.linalg.inv(root) - epsilon * identity) / 2


@pytest.fixture(scope="module", params=REFERENCES)
def bridge(request):
    return bridges.gaussian(*ENDS, horizon=1.5, **REFERENCES[request.param])


@given(st.integers(0, 10**6), st.sampled_from([0.0, 0.01, 1.0, 7.0]))
def test_cross_covariance_matches_the_textbook_formula(seed, sigma):
    a, b = stats.wishart(4, np.eye(2)).rvs(2, random_state=seed)
    bridge = bridges.gaussian(MEAN0, a, MEAN1, b, sigma=sigma, horizon=1.5)
    expected = compute_cross_covariance(a, b, sigma**2 * 1.5)
    np.testing.assert_allclose(bridge.cross_covariance, expected, atol=1e-9)
    np.testing.assert_allclose(bridge.reverse().cross_covariance, expected.T, atol=1e-9)


def test_no_noise_gives_the_optimal_transport_map():
    bridge = bridges.gaussian(*ENDS, sigma=0, horizon=1.5)
    gain = np.asarray(bridge.gain)
    np.testing.assert_allclose(gain, gain.T)
    np.testing.assert_allclose(gain @ COV0 @ gain, COV1)
    x = np.array([1.0, 2.0])
    y = MEAN1 + gain @ (x - MEAN0)
    np.testing.assert_allclose(bridge.transport(KEY, x), y)
    np.testing.assert_allclose(bridge.drift((2 * x + y) / 3, 0.5), (y - x) / 1.5)
    with pytest.raises(ValueError, match="positive sigma"):
        bridge.log_potentials(x, 0.5)


def test_paths_have_the_marginals_and_so_has_the_reverse(bridge):
    times = [0.4, 1.1, 1.5]
    starts = np.random.default_rng(0).multivariate_normal(MEAN0, COV0, 8000)
    paths = np.asarray(bridge.paths(KEY, starts, times))
    assert_gaussian(paths[:, -1], MEAN1, COV1)
    for index, t in enumerate(times):
        assert_gaussian(paths[:, index], *bridge.marginal(t))
        for forward, back in zip(
            bridge.marginal(t), bridge.reverse().marginal(1.5 - t), strict=True
        ):
            np.testing.assert_allclose(forward, back, atol=1e-10)


def test_the_drift_reaches_the_coupling_at_the_static_cost(bridge):
    starts = np.random.default_rng(1).multivariate_normal(MEAN0, COV0, 4000)
    paths = bridge.simulate(KEY, starts, np.linspace(0, 1.5, 501), keep_paths=False)
    cross = np.asarray(bridge.cross_covariance)
    joint = np.block([[COV0, cross], [cross.T, COV1]])
    assert_gaussian(np.hstack([starts, paths.end]), np.concatenate([MEAN0, MEAN1]), joint)
    assert_mean(paths.cost, float(bridge.cost))


def test_potentials_solve_the_kolmogorov_equations_and_give_both_drifts():
    bridge = bridges.gaussian(*ENDS, sigma=0.8, horizon=1.5, reference=ORNSTEIN_UHLENBECK)
    axis = np.linspace(-9, 9, 121)
    grid = np.stack(np.meshgrid(axis, axis), -1).reshape(-1, 2)
    x, t = np.array([1.0, 0.3]), 0.6

    def log_transition(start, end, dt):
        sd = 0.8 * np.sqrt(-np.expm1(-2 * RATE * dt) / (2 * RATE))
        return stats.norm.logpdf(end, CENTRE + np.exp(-RATE * dt) * (start - CENTRE), sd).sum(-1)

    terms = (
        bridge.log_potentials(grid, 1.5)[0] + log_transition(x, grid, 1.5 - t),
        bridge.log_potentials(grid, 0.0)[1] + log_transition(grid, x, t),
    )
    expected = [np.log(0.15**2 * np.exp(term).sum()) for term in terms]
    np.testing.assert_allclose(bridge.log_potentials(x, t), expected, atol=1e-7)
    marginal = stats.multivariate_normal(*map(np.asarray, bridge.marginal(t)))
    np.testing.assert_allclose(sum(expected), marginal.logpdf(x), atol=1e-7)

    forward, backward = jax.jit(jax.jacfwd(bridge.log_potentials))(x, t)
    free = -RATE * (x - CENTRE)
    np.testing.assert_allclose(bridge.drift(x, t), free + 0.64 * forward)
    np.testing.assert_allclose(bridge.backward_drift(x, t), -free + 0.64 * backward)


@pytest.mark.parametrize("rate", [0.0, 1.3])
def test_conditioned_diffusion_with_varying_noise_is_exact(rate):
    def sigma(t):
        return 0.5 + t**2

    def variance(s, t):
        return integrate.quad(lambda u: sigma(u) ** 2 * np.exp(-2 * rate * (t - u)), s, t)[0]

    pull = bridges.OrnsteinUhlenbeck(rate, 0.5)
    bridge = bridges.conditioned(-1.0, 2.0, sigma=sigma, horizon=2, reference=pull)
    times = np.array([0.5, 1.4, 2.0])
    prior = np.array(
        [[variance(0, min(s, t)) * np.exp(-rate * abs(t - s)) for s in times] for t in times]
    )
    free, gain = 0.5 - 1.5 * np.exp(-rate * times), prior[:2, 2] / prior[2, 2]
    distribution = free[:2] + gain * (2 - free[2]), prior[:2, :2] - np.outer(gain, prior[2, :2])
    paths = bridge.paths(KEY, np.full(10_000, -1.0), times)
    assert np.all(paths[:, -1] == 2)
    assert_gaussian(paths[:, :2], *distribution)
    assert_gaussian(
        bridge.reverse().paths(KEY, np.full(10_000, 2.0), [0.6, 1.5, 2])[:, 1::-1], *distribution
    )

    t = 512.5 / 512  # The middle of a cell, on which sigma is held constant.
    decay = np.exp(-rate * (2 - t))
    score = decay * (2 - 0.5 - decay * (0.2 - 0.5)) / variance(t, 2)
    np.testing.assert_allclose(bridge.drift(0.2, t), 0.3 * rate + sigma(t) ** 2 * score, rtol=1e-5)


def test_pandas_moments_and_points_are_matched_by_label():
    names, x = ["a", "b"], np.array([1.0, 2.0])
    mean0, mean1, point = (pd.Series(vector, names) for vector in (MEAN0, MEAN1, x))
    cov0, cov1 = (pd.DataFrame(matrix, names, names) for matrix in (COV0, COV1))
    actual = bridges.gaussian(mean0, cov0.iloc[::-1], mean1.iloc[::-1], cov1.iloc[::-1, ::-1])
    expected = bridges.gaussian(*ENDS).drift(x, 0.5)
    for same in (x, pd.Series(x), point.iloc[::-1]):
        np.testing.assert_array_equal(actual.drift(same, 0.5), expected)
    np.testing.assert_array_equal(bridges.conditioned(mean0, point.iloc[::-1]).target.points, [x])


def test_swapped_key_and_points_are_refused():
    with pytest.raises(TypeError, match="key must be one JAX random key"):
        bridges.gaussian(*ENDS).transport(MEAN0, KEY)


def test_bridges_pass_through_jit_and_vmap():
    sigmas = jnp.array([0.0, 2.0])
    batch = jax.jit(jax.vmap(lambda sigma: bridges.gaussian(0, 1, 3, 4, sigma=sigma)))(sigmas)
    drifts = jax.jit(jax.vmap(lambda bridge: bridge.reverse().drift(7.0, 0.0)))(batch)
    crosses = (np.sqrt(16 + sigmas**4) - sigmas**2) / 2
    np.testing.assert_allclose(drifts, crosses - 7)


def test_float32_with_coordinates_in_very_different_units(float32):
    units = np.array([1e3, 1e-3])
    a, b = COV0 * np.outer(units, units), COV1 * np.outer(units, units)
    bridge = bridges.gaussian(100 * units, a, -100 * units, b, sigma=1e-3)
    starts = (100 + np.random.default_rng(2).multivariate_normal([0, 0], COV0, 8000)) * units
    ends = bridge.transport(KEY, starts)
    assert ends.dtype == np.float32
    assert_gaussian(np.asarray(ends) / units, [-100, -100], COV1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bridges.gaussian([0, 0], 1, [0, 0, 0], 1), "one dimension"),
        (lambda: bridges.gaussian([0, 0], [[1, 2], [2, 1]], [0, 0], 1), "cov0 is not positive"),
        (lambda: bridges.gaussian([0, 0], 1, [0, 0], np.ones((2, 2))), "cov1 is not positive"),
        (lambda: bridges.gaussian([0, 0], [[1, 0], [0.5, 1]], [0, 0], 1), "not symmetric"),
        (lambda: bridges.gaussian([0, 0], np.eye(3), [0, 0], 1), "cov0 has shape"),
        (lambda: bridges.gaussian(*ENDS, sigma=-1), "sigma must be"),
        (lambda: bridges.gaussian(*ENDS, sigma=lambda t: t - 0.5), r"sigma\(t\) must be"),
        (lambda: bridges.gaussian(0, 1, 0, 1, reference=ORNSTEIN_UHLENBECK), "rate has shape"),
        (lambda: bridges.gaussian(*ENDS).drift([0, 0], 1.5), "horizon"),
        (lambda: bridges.gaussian(*ENDS).drift([0, 0, 0], 0.5), "dimensions do not match"),
        (lambda: bridges.conditioned(0, [1, 2]), "dimensions do not match"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
