import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, spatial, stats

from numpyro_sb import bridges

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(4)
RNG = np.random.default_rng(4)
SIZE = 40
SOURCE = RNG.normal(size=(SIZE, 2))
TARGET = RNG.normal(size=(SIZE, 2)) * [0.5, 1.5] + [2, 0]
WEIGHTS = {"source_weights": RNG.dirichlet(np.ones(SIZE)), "target_weights": np.arange(SIZE) % 4}
ORNSTEIN_UHLENBECK = bridges.OrnsteinUhlenbeck([0.8, 0.2], [1.0, 0.0])


def solve(source=SOURCE, target=TARGET, **options):
    return bridges.sinkhorn(source, target, **{"sigma": 0.7, "tolerance": 1e-10} | options)


def test_on_quadrature_nodes_it_is_the_gaussian_bridge():
    nodes, weights = np.polynomial.hermite_e.hermegauss(20)
    nodes = np.stack(np.meshgrid(nodes, nodes), -1).reshape(-1, 2)
    weights = np.outer(weights, weights).ravel()
    roots, mean = np.array([[[1, 0], [0.6, 0.7]], [[0.6, 0], [-0.4, 0.8]]]), np.array([2.0, 1.0])
    source, target = nodes @ roots[0].T, mean + nodes @ roots[1].T
    problem = {"sigma": lambda t: 1 + t / 2, "horizon": 1.5, "reference": ORNSTEIN_UHLENBECK}
    actual = solve(source, target, source_weights=weights, target_weights=weights, **problem)
    exact = bridges.gaussian([0, 0], roots[0] @ roots[0].T, mean, roots[1] @ roots[1].T, **problem)
    cross = source.T @ np.asarray(actual.coupling()) @ (target - mean)
    np.testing.assert_allclose(cross, exact.cross_covariance, atol=1e-7)
    x = np.array([[0.3, 0.9], [1.5, -0.2]])
    np.testing.assert_allclose(actual.drift(x, 0.7), exact.drift(x, 0.7), atol=1e-5)
    np.testing.assert_allclose(
        actual.backward_drift(x, 0.7), exact.backward_drift(x, 0.7), atol=1e-4
    )


def test_weights_below_the_range_of_float32_are_normalised_first(float32):
    tiny = {name: 1e-60 * weights for name, weights in WEIGHTS.items()}
    actual, expected = (bridges.sinkhorn(SOURCE, TARGET, **w).coupling() for w in (tiny, WEIGHTS))
    np.testing.assert_allclose(actual, expected, atol=1e-7)


def test_small_sigma_is_the_optimal_assignment(float32):
    _, best = optimize.linear_sum_assignment(spatial.distance.cdist(SOURCE, TARGET, "sqeuclidean"))
    bridge = bridges.sinkhorn(SOURCE, TARGET, sigma=1e-4)
    np.testing.assert_allclose(bridge.coupling(), np.eye(SIZE)[best] / SIZE, atol=1e-3)
    ends = bridge.simulate(KEY, SOURCE, np.linspace(0, 1, 1001), keep_paths=False).end
    assert ends.dtype == np.float32
    np.testing.assert_array_equal(spatial.KDTree(TARGET).query(ends)[1], best)
    slope = jax.jit(jax.jacrev(bridge.drift))(jnp.array(TARGET[0]), 0.75)
    np.testing.assert_allclose(slope, -4 * np.eye(2), atol=1e-3)


@pytest.mark.parametrize(("scale", "shift"), [(1e-4, 0), (1, 1e3), (1e4, -1e6)])
@pytest.mark.parametrize("sigma", [0.7, 1e-3])
def test_float32_in_any_units_meets_both_marginals(scale, shift, sigma, float32):
    source, target = scale * SOURCE + shift, scale * TARGET - shift
    bridge = bridges.sinkhorn(source, target, sigma=scale * sigma, **WEIGHTS)
    a, b = (weights / weights.sum() for weights in WEIGHTS.values())
    for direction, margin in ((bridge, b), (bridge.reverse(), a)):
        assert np.abs(np.sum(direction.coupling(), axis=0) - margin).sum() < 1.1e-3


@given(st.integers(0, 10**6), st.floats(-3, 1), st.sampled_from(["normal", "standard_cauchy"]))
def test_any_samples_give_a_coupling_with_their_weights(seed, log_sigma, distribution):
    rng = np.random.default_rng(seed)
    source, target = getattr(rng, distribution)(size=(2, SIZE, 2))
    a, b = rng.dirichlet(np.full(SIZE, 0.5), 2)
    bridge = bridges.sinkhorn(
        source, target, sigma=10**log_sigma, source_weights=a, target_weights=b
    )
    coupling = np.asarray(bridge.coupling())
    np.testing.assert_allclose(coupling.sum(1), a, rtol=1e-9)
    assert np.abs(coupling.sum(0) - b).sum() == pytest.approx(
        float(bridge.marginal_error), abs=1e-5
    )
    assert bridge.marginal_error <= 1e-3


def test_the_marginal_is_the_product_of_the_potentials_in_both_directions():
    bridge, x, t = solve(horizon=2, **WEIGHTS), np.array([0.7, -0.4]), 0.5
    centres = 0.75 * SOURCE[:, None] + 0.25 * TARGET[None]
    density = np.sum(bridge.coupling() * stats.norm.pdf(x, centres, 0.7 * 0.375**0.5).prod(-1))
    np.testing.assert_allclose(sum(bridge.log_potentials(x, t)), np.log(density), atol=1e-8)
    np.testing.assert_allclose(sum(bridge.reverse().log_potentials(x, 1.5)), np.log(density))
    forward, backward = jax.jit(jax.jacfwd(bridge.log_potentials))(x, t)
    np.testing.assert_allclose(bridge.drift(x, t), 0.49 * forward)
    np.testing.assert_allclose(bridge.backward_drift(x, t), 0.49 * backward)
    assert np.isfinite(bridge.drift(x, 2)).all()


def test_transport_paths_and_the_drift_all_draw_from_the_coupling():
    bridge, starts = solve(), np.tile(SOURCE[0], (3000, 1))
    expected = 3000 * SIZE * np.asarray(bridge.coupling())[0]
    ends = bridge.transport(KEY, starts)
    np.testing.assert_array_equal(bridge.paths(KEY, starts, [0.5, 1])[:, -1], ends)
    stepped = bridge.simulate(KEY, starts, 1 - np.linspace(1, 0, 101) ** 2, keep_paths=False).end
    for draws in (ends, stepped):
        counts = np.bincount(spatial.KDTree(TARGET).query(draws)[1], minlength=SIZE)
        assert np.all(np.abs(counts - expected) < 4 * np.sqrt(expected) + 2)


@pytest.mark.slow
def test_fifty_thousand_points_never_form_the_matrix():
    points = jax.ShapeDtypeStruct((50_000, 2), float)

    def transport_sample(x, y):
        return bridges.sinkhorn(x, y).transport(KEY, x)

    memory = jax.jit(transport_sample).lower(points, points).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2**28
    huge = jax.eval_shape(bridges.sinkhorn, points, points)
    with pytest.raises(ValueError, match="above the limit"):
        huge.coupling()


def test_an_unfinished_solve_raises_or_under_jit_gives_nan():
    with pytest.raises(bridges.ConvergenceError, match="max_iterations"):
        solve(max_iterations=3)
    batch = jax.jit(jax.vmap(lambda s: solve(sigma=s, max_iterations=8)))(jnp.array([0.01, 30]))
    assert batch.converged.tolist() == [False, True]
    outputs = jax.jit(jax.vmap(lambda b: (b.transport(KEY, SOURCE), b.drift(SOURCE, 0.5))))(batch)
    for output in outputs:
        assert np.isnan(output[0]).all()
        assert np.isfinite(output[1]).all()


def test_dicts_frames_lists_and_integers_match_arrays():
    source, target = np.round(3 * SOURCE), np.round(3 * TARGET)
    expected = np.asarray(solve(source, target).drift(source, 0.3))
    lists = source.astype(int).tolist(), target.astype(int)
    np.testing.assert_array_equal(solve(*lists).drift(lists[0], 0.3), expected)

    frames = [pd.DataFrame(points, columns=["a", "b"]) for points in (source, target)]
    swapped = [frame[["b", "a"]] for frame in frames]
    np.testing.assert_array_equal(solve(frames[0], swapped[1]).drift(swapped[0], 0.3), expected)

    twins = [pd.DataFrame(points, columns=["a", "a"]) for points in (source, target)]
    np.testing.assert_array_equal(solve(*twins).drift(twins[0], 0.3), expected)
    with pytest.raises(ValueError, match=r"target has labels \['a', 'a'\], not \['a', 'b'\]"):
        solve(frames[0], twins[1])

    dicts = [{"b": p[:, 1].reshape(-1, 1, 1), "a": pd.Series(p[:, 0])} for p in (source, target)]
    drift = solve(*dicts).drift(dicts[0], 0.3)
    np.testing.assert_array_equal(drift["a"], expected[:, 0])
    np.testing.assert_array_equal(drift["b"], expected[:, 1].reshape(-1, 1, 1))
    assert solve(*dicts).paths(KEY, dicts[0], [0, 0.5, 1])["b"].shape == (SIZE, 3, 1, 1)


@pytest.mark.parametrize(
    ("source", "target", "options", "message"),
    [
        (SOURCE, np.zeros((5, 3)), {}, "dimensions do not match"),
        (SOURCE[:, 0], TARGET, {}, "dimensions do not match"),
        (SOURCE, [], {}, "target is empty"),
        ({}, TARGET, {}, "source is empty"),
        (SOURCE, [[0, np.nan]], {}, "target must be finite"),
        (SOURCE, [[0, 1], [2]], {}, "rectangular"),
        (SOURCE, [["a", "b"]], {}, "real numbers"),
        ({"a": [0]}, {"a": [0], "y": [0]}, {}, r"holds sites \['a', 'y'\]"),
        ({"a": [0], "b": [0, 1]}, {"a": [0], "b": [0]}, {}, "number of draws"),
        (SOURCE, TARGET, {"source_weights": -np.ones(SIZE)}, "must not be negative"),
        (SOURCE, TARGET, {"target_weights": np.zeros(SIZE)}, "all be zero"),
        (SOURCE, TARGET, {"target_weights": [1, 2]}, "must have shape"),
        (SOURCE, TARGET, {"sigma": 0}, "sigma must be"),
    ],
)
def test_bad_input_names_its_cause(source, target, options, message):
    with pytest.raises(ValueError, match=message):
        bridges.sinkhorn(source, target, **options)
