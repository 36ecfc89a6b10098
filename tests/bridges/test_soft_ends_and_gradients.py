"""Soft ends, custom costs and derivatives of `sinkhorn` and `ipf`."""

from contextlib import contextmanager

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial.distance import cdist

from numpyro_sb import bridges
from numpyro_sb.numerics import batching, devices
from numpyro_sb.numerics.float64_derivatives import run_in_float64

pytestmark = pytest.mark.usefixtures("fast_compilation")

RNG = np.random.default_rng(6)
SOURCE, TARGET = RNG.normal(size=(40, 2)), RNG.normal([1, 0], [0.5, 1.5], (40, 2))
A, B = RNG.dirichlet(np.full(40, 2.0), 2)
BETAS = [(np.inf, np.inf), (2.0, np.inf), (np.inf, 0.5), (3.0, 0.2), (0.0, 50.0)]
EXACT = {"sigma": 0.7, "tolerance": 1e-11}
EPSILON = 2 * 0.7**2


@contextmanager
def use_small_blocks():
    """Select the accelerator's code paths, with limits that tiny inputs exceed.

    Compiled programs are cached by shape, so each test that does so has shapes of its own.
    """
    with pytest.MonkeyPatch.context() as patch:
        profile = devices.DeviceProfile(8, 2**12, 8, 0, 0, 64)
        patch.setattr(devices, "get_device_profile", lambda: profile)
        yield


def solve(source=SOURCE, target=TARGET, a=A, b=B, betas=BETAS[0], **options):
    options |= {"source_weights": a, "target_weights": b}
    return bridges.sinkhorn(
        source, target, source_beta=betas[0], target_beta=betas[1], **EXACT | options
    )


def iterate_plain_sinkhorn(costs, a, b, betas, count=400):
    """The textbook iteration in log space: the coupling and its objective."""
    first, second = (1 / (1 + np.float64(beta) ** -1) if beta else 0 for beta in betas)
    log_a, log_b, g = np.log(a), np.log(b), np.zeros(len(b))
    for _ in range(count):
        f = -first * np.logaddexp.reduce(g + log_b - costs, axis=1)
        g = -second * np.logaddexp.reduce((f + log_a)[:, None] - costs, axis=0)
    coupling = special.softmax((f + log_a)[:, None] + g + log_b - costs)
    objective = coupling[coupling > 0] @ costs[coupling > 0]
    objective += stats.entropy(coupling.ravel(), np.outer(a, b).ravel())
    for axis, weights, beta in ((1, a, betas[0]), (0, b, betas[1])):
        objective += beta * stats.entropy(coupling.sum(axis), weights) if beta < np.inf else 0
    return coupling, objective


def assert_gradient(function, inputs, gradients, step=1e-5, rtol=1e-5):
    """Each input's gradient matches a central difference along a random relative direction."""
    rng = np.random.default_rng(0)
    for index, (value, gradient) in enumerate(zip(inputs, gradients, strict=True)):
        assert np.isfinite(gradient).all()
        direction = np.where(np.isfinite(value), value, 0) * rng.normal(size=np.shape(value))
        values = [
            float(function(*inputs[:index], value + change * direction, *inputs[index + 1 :]))
            for change in (step, -step)
        ]
        expected = (values[0] - values[1]) / (2 * step)
        np.testing.assert_allclose(
            np.sum(gradient * direction), expected, rtol, 1e-6, err_msg=index
        )


def test_coupling_cost_and_gradient_match_ott():
    from ott.geometry.geometry import Geometry
    from ott.solvers import linear

    costs = cdist(SOURCE, TARGET, "sqeuclidean")

    @jax.jit
    def solve_with_ott(costs):
        geometry = Geometry(costs, epsilon=EPSILON)
        # The entropy of ott's unbalanced problem is relative to 1, and ours to the weights.
        shifted = Geometry(costs - EPSILON * np.log(np.outer(A, B)), epsilon=EPSILON)
        hard = linear.solve(geometry, A, B, threshold=1e-11)
        soft = linear.solve(shifted, A, B, tau_a=3 / 4, tau_b=1 / 6, threshold=1e-11)
        return hard.matrix, hard.reg_ot_cost, soft.matrix

    coupling, cost, unbalanced = jax.device_get(solve_with_ott(costs))
    bridge = solve()
    np.testing.assert_allclose(bridge.coupling(), coupling, atol=1e-9)
    np.testing.assert_allclose(
        bridge.apply_barycentric_map(SOURCE), coupling @ TARGET / A[:, None], atol=1e-7
    )
    value, gradient = jax.value_and_grad(lambda x: solve(x).entropic_cost)(SOURCE)
    np.testing.assert_allclose(EPSILON * value, cost, rtol=1e-7)
    np.testing.assert_allclose(
        EPSILON * gradient, 2 * (A[:, None] * SOURCE - coupling @ TARGET), atol=1e-8
    )
    actual = solve(betas=(3, 0.2)).coupling()
    np.testing.assert_allclose(actual, unbalanced / unbalanced.sum(), atol=1e-9)


@pytest.mark.parametrize("betas", BETAS)
def test_soft_ends_match_the_plain_iteration(betas):
    bridge, costs = solve(betas=betas), cdist(SOURCE, TARGET, "sqeuclidean") / EPSILON
    coupling, objective = iterate_plain_sinkhorn(costs, A, B, betas)
    np.testing.assert_allclose(bridge.coupling(), coupling, atol=1e-10)
    np.testing.assert_allclose(bridge.reverse().coupling(), coupling.T, atol=1e-10)
    np.testing.assert_allclose(bridge.source_marginal, coupling.sum(1), atol=1e-10)
    np.testing.assert_allclose(bridge.target_marginal, coupling.sum(0), atol=1e-10)
    np.testing.assert_allclose(bridge.entropic_cost, objective, rtol=1e-9)


@pytest.mark.parametrize("distance", [30, 1e4])
def test_outliers_lose_their_mass_and_change_nothing_else(distance, float32):
    source, target = SOURCE.copy(), TARGET.copy()
    source[0], target[0] = (0, -distance), (distance, 0)
    bridge = solve(source, target, betas=(2, 2), tolerance=1e-4)
    costs = cdist(source[1:], target[1:], "sqeuclidean") / EPSILON
    expected = np.pad(iterate_plain_sinkhorn(costs, A[1:], B[1:], (2, 2))[0], (1, 0))
    assert np.abs(np.asarray(bridge.coupling()) - expected).sum() < 3e-4


@given(st.integers(0, 10**6), st.floats(-1.5, 1), st.floats(-2, 4), st.floats(-2, 4))
def test_any_soft_problem_meets_its_optimality_condition(seed, log_sigma, log_beta0, log_beta1):
    """The target's marginal is ∝ bᵃ free¹⁻ᵃ, also where its mass underflows."""
    source, target = np.random.default_rng(seed).standard_t(2, size=(2, 40, 2))
    betas, sigma = (10**log_beta0, 10**log_beta1), 10**log_sigma
    bridge = solve(source, target, betas=betas, sigma=sigma, tolerance=1e-6)
    coupling = np.asarray(bridge.coupling())
    assert np.abs(coupling.sum(0) - np.asarray(bridge.target_marginal)).sum() < 2e-6
    costs = cdist(source, target, "sqeuclidean") / (2 * sigma**2)
    f, g = (
        -beta * (np.asarray(log_marginal) - np.log(weights))
        for beta, weights, log_marginal in zip(
            betas, (A, B), bridge.solution.join()[2:], strict=True
        )
    )
    expected = special.softmax((f + np.log(A))[:, None] + g + np.log(B) - costs)
    assert np.abs(coupling - expected).sum() < 1e-5


@pytest.mark.parametrize("betas", BETAS)
def test_streamed_kernel_matches_the_stored_one(betas):
    """The first block of rows has no mass, and the last is padded."""
    inputs = (SOURCE[:37], TARGET[:21], A[:37] * (np.arange(37) > 8), B[:21], betas)
    stored = solve(*inputs, sigma=0.1)
    with use_small_blocks():
        streamed = solve(*inputs, sigma=0.1)
        assert np.abs(np.subtract(streamed.coupling(), stored.coupling())).sum() < 1e-9


def compute_loss(source, target, a, b, sigma, betas):
    """A loss that reads the potentials, both marginals and the objective."""
    return summarize_bridge(solve(source, target, a, b, betas, sigma=sigma))


@jax.jit
def summarize_bridge(bridge):
    barycentres = bridge.apply_barycentric_map(SOURCE[:3] + 0.5)
    marginals = jnp.concatenate([bridge.source_marginal, bridge.target_marginal])
    return jnp.sum(jnp.sin(barycentres)) + 10 * jnp.sum(marginals**2) + bridge.entropic_cost


def test_streamed_gradients_match_finite_differences():
    arrays = (
        SOURCE[:19],
        TARGET[:13],
        A[:19] * (np.arange(19) != 3),
        B[:13] * (np.arange(13) != 5),
    )
    with use_small_blocks():
        differentiate = jax.jit(jax.grad(compute_loss, range(6)))
        gradients = [differentiate(*arrays, 0.7, np.array(betas)) for betas in BETAS[:4]]
    for betas, gradient in zip(BETAS, gradients, strict=False):
        assert_gradient(compute_loss, (*arrays, 0.7, np.array(betas)), gradient)


@pytest.mark.slow
def test_float32_gradient_of_a_sharp_kernel_is_computed_in_float64():
    """Two tight clusters, far apart: float32 cannot resolve the logits within either."""
    shift = 1e3 * (np.arange(40) % 2)[:, None]
    source, target = np.float32(SOURCE + shift), np.float32(TARGET + shift)

    def compute_sum(x):
        bridge = bridges.sinkhorn(x, target, tolerance=1e-5)
        return jnp.sum(bridge.coupling() * np.float32(np.outer(A, B) * 1e3))

    expected = jax.grad(compute_sum)(np.float64(source))
    with jax.enable_x64(False):
        assert bridges.sinkhorn(source, target).uses_float64
        np.testing.assert_allclose(
            jax.grad(compute_sum)(source), expected, atol=1e-3 * np.abs(expected).max()
        )


@pytest.mark.slow
def test_float32_solve_under_jit_chooses_its_precision_at_run_time(float32):
    """With the clusters 10,000 apart, float32 alone does not converge."""

    @jax.jit
    @jax.value_and_grad
    def differentiate(x, y):
        return bridges.sinkhorn(x, y, tolerance=1e-4).entropic_cost

    for distance in (0, 1e4):
        x, y = (np.float32(p + distance * (np.arange(40) % 2)[:, None]) for p in (SOURCE, TARGET))
        with jax.enable_x64(True):
            exact = bridges.sinkhorn(x, y, tolerance=1e-7)
            cost, coupling = jax.device_get((exact.entropic_cost, exact.coupling()))
        value, gradient = differentiate(x, y)
        np.testing.assert_allclose(value, cost, rtol=1e-4)
        expected = np.sum(coupling[..., None] * (x[:, None] - y[None]), axis=1)
        np.testing.assert_allclose(gradient, expected, atol=1e-3 * np.abs(expected).max())


def test_forward_pass_of_a_gradient_does_not_linearize_the_solution():
    """That would store the kernel, and take passes over it that the cost does not need."""
    _, pull_back = jax.vjp(lambda x: solve(x).solution.join().row, SOURCE)
    assert max(np.size(leaf) for leaf in jax.tree.leaves(pull_back)) <= SOURCE.size


@pytest.mark.slow
def test_second_derivatives_of_the_cost_match_finite_differences():
    def compute_slope(x):
        return jax.jvp(lambda x: solve(x, betas=(2, np.inf)).entropic_cost, (x,), (TARGET,))[1]

    assert_gradient(compute_slope, (SOURCE,), [jax.grad(compute_slope)(SOURCE)])


def test_float64_scope_keeps_its_precision_under_every_transformation(float32):
    def compute_square(x):
        return run_in_float64(True, lambda y: (y + 1e5) ** 2 - 1e10 - 2e5 * y, x)

    x = np.float32([0.25, 3.0])
    for function, expected in [
        (compute_square, x**2),
        (jax.grad(compute_square), 2 * x),
        (jax.jacfwd(jax.grad(compute_square)), 2),
    ]:
        actual = jax.jit(jax.vmap(function))(x)
        assert actual.dtype == np.float32
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("cost", [None, lambda x, y: jnp.sum(jnp.abs(x - y))])
def test_gradient_memory_is_linear_in_the_points(cost, float32):
    """The matrix would take 37 GiB."""

    def compute_sum(x, y):
        bridge = bridges.sinkhorn(x, y, cost=cost, source_beta=5, max_iterations=10**6)
        divergence = bridges.compute_sinkhorn_divergence(x, y, cost=cost)
        return jnp.sum(bridge.apply_barycentric_map(x) ** 2) + divergence

    points = jax.ShapeDtypeStruct((100_000, 2), "float32")
    compiled = jax.jit(jax.grad(compute_sum, (0, 1))).lower(points, points).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**30


def test_ipf_gradients_match_finite_differences():
    table = RNG.random((3, 4)) * [[1, 1, 0, 1], [1, 1, 1, 1], [0, 1, 1, 1]]
    inputs = (table, np.array([2.0, 3.0, 5.0]), np.array([1.0, 4.0, 0.0, 5.0]))

    def compute_sum(table, rows, columns, betas):
        # Hard margins need equal totals.
        columns = columns * rows.sum() / columns.sum()
        fit = bridges.ipf(
            table, rows, columns, source_beta=betas[0], target_beta=betas[1], tolerance=1e-13
        )
        return (fit.coupling**2).sum() + fit.cost + fit.row_potential[0]

    differentiate = jax.jit(jax.grad(compute_sum, range(4)))
    for betas in map(np.array, BETAS[:4]):
        assert_gradient(compute_sum, (*inputs, betas), differentiate(*inputs, betas))


def test_custom_cost_with_forbidden_pairs_and_its_parameters_gradient():
    sites = [{"u": points[:, 0], "v": points[:, 1]} for points in (SOURCE, TARGET)]

    def solve_with_scale(scale):
        def compute_cost(x, y):
            distance = scale * jnp.abs(x["u"] - y["u"]) + jnp.maximum(x["v"] - y["v"], 0)
            return jnp.where(x["u"] > y["u"] + 1, jnp.inf, distance)

        return solve(*sites, betas=(5, np.inf), cost=compute_cost)

    gaps = SOURCE[:, None] - TARGET[None]
    costs = np.where(gaps[..., 0] > 1, np.inf, 2 * np.abs(gaps[..., 0]) + gaps[..., 1].clip(0))
    coupling, objective = iterate_plain_sinkhorn(costs / EPSILON, A, B, (5, np.inf))
    bridge = solve_with_scale(2.0)
    np.testing.assert_allclose(bridge.coupling(), coupling, atol=1e-10)
    np.testing.assert_allclose(bridge.reverse().coupling(), coupling.T, atol=1e-10)
    value, slope = jax.value_and_grad(lambda scale: solve_with_scale(scale).entropic_cost)(2.0)
    np.testing.assert_allclose(value, objective, rtol=1e-9)
    np.testing.assert_allclose(slope, np.sum(coupling * np.abs(gaps[..., 0])) / EPSILON, rtol=1e-8)
    with pytest.raises(TypeError, match="custom cost has no drift"):
        bridge.drift(sites[0], 0.5)


@pytest.mark.slow
def test_sharp_custom_cost_in_float32_matches_the_built_in_one(float32):
    metric = np.eye(2)
    options = {"sigma": 1e-3, "tolerance": 1e-3}
    custom = solve(cost=lambda x, y: (x - y) @ metric @ (x - y), **options)
    assert custom.uses_float64
    assert np.abs(np.subtract(custom.coupling(), solve(**options).coupling())).sum() < 1e-2


@given(st.integers(0, 10**6), st.floats(0.2, 3), st.sampled_from([0.5, 10, np.inf]))
def test_divergence_is_a_divergence_and_measures_a_translation(seed, sigma, beta):
    x, y = np.random.default_rng(seed).normal(size=(2, 40, 2))
    options = {"sigma": sigma, "source_weights": A, "target_weights": A, "tolerance": 1e-7}
    assert bridges.compute_sinkhorn_divergence(x, y, beta=beta, **options) > 0
    assert bridges.compute_sinkhorn_divergence(x, x, beta=beta, **options) == 0
    shifted = bridges.compute_sinkhorn_divergence(x, x + y[0], **options)
    np.testing.assert_allclose(shifted, y[0] @ y[0], atol=1e-8)


def test_divergence_passes_columns_to_the_cost_in_the_order_of_the_source():
    frame = pd.DataFrame(SOURCE, columns=["a", "b"])
    divergence = bridges.compute_sinkhorn_divergence(
        frame, frame[["b", "a"]], cost=lambda x, y: (x[0] - y[0]) ** 2
    )
    assert divergence == 0


def test_block_rows_follow_the_largest_intermediate_array(monkeypatch):
    monkeypatch.setattr(devices, "get_device_profile", lambda: devices.ACCELERATOR)
    points, centres = np.zeros((5, 4)), jnp.zeros((2**12, 4))
    compute_gaps = jax.jit(jax.vmap(lambda x: jnp.min(jnp.sum((x - centres) ** 2, axis=1))))
    assert batching.choose_block_rows(compute_gaps, points) == 2**26 // centres.size
    assert batching.choose_block_rows(jnp.sin, points) == devices.ACCELERATOR.max_block_rows


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"betas": (-1, 1)}, "source_beta must be between 0 and infinity; got -1"),
        ({"betas": (1, np.nan)}, "target_beta must be"),
        ({"cost": "euclidean"}, "cost must be a function"),
        ({"cost": lambda x, y: x - y}, r"cost\(x, y\) must be one number"),
        ({"cost": lambda x, y: jnp.log(x[0])}, "is NaN or -inf"),
        ({"cost": jnp.dot, "reference": bridges.OrnsteinUhlenbeck(1)}, "cost replaces"),
    ],
)
def test_bad_input_names_its_cause(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        solve(**options)


def test_reversing_a_soft_bridge_keeps_its_cost_and_so_its_gradient():
    reference = bridges.OrnsteinUhlenbeck(0.8, 0.5)
    bridge = bridges.sinkhorn(SOURCE, TARGET, reference=reference, target_beta=0.5, **EXACT)
    np.testing.assert_allclose(bridge.reverse().entropic_cost, bridge.entropic_cost, 1e-12)
