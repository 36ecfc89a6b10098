"""What the learned bridges must recover. Small runs share their shapes, to compile once."""

import warnings
from functools import cache

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import special, stats
from scipy.spatial.distance import cdist

from numpyro_sb import bridges
from numpyro_sb.bridges.learned.early_stopping import EarlyStopping
from numpyro_sb.bridges.learned.flow_paths import PATHS, interpolate_pair

pytestmark = [
    pytest.mark.usefixtures("float32"),
    pytest.mark.filterwarnings("error::numpyro_sb.bridges.FitWarning"),
]

KEY = jax.random.key(8)
SIZE, BATCH = 10_000, 4096
MEANS = np.array([[-1.0, 0.5], [1.5, -0.5]])
COVARIANCES = np.array([[[1.0, 0.6], [0.6, 0.8]], [[0.5, -0.4], [-0.4, 1.5]]])
ALTERNATING = {"num_updates": 1500, "num_rounds": 2, "num_steps": 16, "batch_size": 128}
ALTERNATING |= {"learning_rate": 5e-3}
SMALL = {
    "mixture": {"num_updates": 800, "num_components": 16},
    "dsbm": ALTERNATING,
    "dsb": ALTERNATING,
    "fbsde": ALTERNATING,
}
SLOW = pytest.mark.slow


def learn(source, target, method="mixture", size="small", **options):
    small = SMALL.get(method, {"num_updates": 1000}) if size == "small" else {}
    return bridges.learn(KEY, source, target, method=method, progress_bar=False, **small | options)


def draw_gaussians(size, seed=0):
    rng = np.random.default_rng(seed)
    return [
        rng.multivariate_normal(*distribution, size)
        for distribution in zip(MEANS, COVARIANCES, strict=True)
    ]


def transport(bridge, starts):
    batches = starts.reshape(-1, BATCH, starts.shape[-1])
    ends = [bridge.transport(jax.random.key(i), batch) for i, batch in enumerate(batches)]
    return np.concatenate(ends).reshape(starts.shape)


def compute_joint_error(starts, ends, exact):
    pairs, cross = np.hstack([starts, ends]), np.asarray(exact.cross_covariance)
    joint = np.block([[exact.source.covariance, cross], [cross.T, exact.target.covariance]])
    means = np.concatenate([exact.source.mean, exact.target.mean])
    return max(np.abs(pairs.mean(0) - means).max(), np.abs(np.cov(pairs.T) - joint).max())


def assert_gaussian_coupling(bridge, **problem):
    """Within 0.1, which is 3.5 standard errors of the largest variance, from both samples."""
    exact = bridges.gaussian(MEANS[0], COVARIANCES[0], MEANS[1], COVARIANCES[1], **problem)
    directions = ((bridge, exact), (bridge.reverse(), exact.reverse()))
    for starts, (actual, truth) in zip(draw_gaussians(3 * BATCH, seed=1), directions, strict=True):
        ends = transport(actual, starts)
        assert compute_joint_error(starts, ends, truth) < 0.1
        if actual is bridge:
            independent = compute_joint_error(starts, ends[::-1], truth)
    assert independent > 0.1


@pytest.mark.parametrize(
    ("variance", "size"),
    [(0.125, "small"), (6, "small"), *(pytest.param(v, "default", marks=SLOW) for v in (0.05, 10))],
)
@pytest.mark.parametrize("method", SMALL)
def test_recovers_the_gaussian_coupling(method, variance, size):
    problem = {"sigma": (variance / 2) ** 0.5, "horizon": 2.0}
    # Under a wide kernel, the few paths of a small run add as much error as the tolerance.
    options = {"batch_size": 384} if variance == 6 and method in ("dsb", "fbsde") else {}
    bridge = learn(*draw_gaussians(SIZE), method, size, **problem | options)
    assert_gaussian_coupling(bridge, **problem)


def compute_reference_drift(x, t):
    return -1.5 * (x - 0.5)


def compute_rising_sigma(t):
    return 1 + t


def assert_ornstein_uhlenbeck_coupling(bridge):
    assert_gaussian_coupling(
        bridge, sigma=compute_rising_sigma, reference=bridges.OrnsteinUhlenbeck(1.5, 0.5)
    )
    with pytest.raises(AssertionError):
        assert_gaussian_coupling(bridge, sigma=compute_rising_sigma)


@SLOW
@pytest.mark.parametrize("method", ["dsb", "fbsde"])
def test_reference_with_a_drift_and_a_varying_sigma(method):
    problem = {"sigma": compute_rising_sigma, "reference": compute_reference_drift}
    assert_ornstein_uhlenbeck_coupling(learn(*draw_gaussians(SIZE), method, "default", **problem))


class AffineNetwork(eqx.Module):
    """Affine in x, which is all that Gaussians need."""

    layers: eqx.nn.MLP

    def __call__(self, x, t):
        return self.layers(t[None]).reshape(2, 3) @ jnp.append(x, 1)


def make_custom_network(seed, activation=jnp.tanh):
    return AffineNetwork(eqx.nn.MLP(1, 6, 16, 2, activation, key=jax.random.key(seed)))


@SLOW
def test_a_drift_and_a_custom_network_train_and_are_saved(tmp_path):
    options = {
        "num_updates": 6000,
        "num_rounds": 4,
        "learning_rate": 0.02,
        "num_steps": 32,
        "sigma": compute_rising_sigma,
    }
    bridge = learn(
        *draw_gaussians(SIZE),
        "dsb",
        reference=compute_reference_drift,
        network=make_custom_network(0),
        **options,
    )
    bridge.save(file := tmp_path / "bridge.zip")
    assert_ornstein_uhlenbeck_coupling(
        bridges.load(file, reference=compute_reference_drift, network=make_custom_network(1))
    )


NODES = np.linspace(-5, 5, 401)
ROTATION = np.array([[0.8, 0.6], [-0.6, 0.8]])


def compute_end_probabilities(starts, t=0.0):
    """The end given Xₜ, along each turned axis, for a potential with two unequal kinked wells."""
    wells = np.abs(np.abs(NODES - 0.3) - 1.5) * np.where(NODES > 0.3, 4, 2.5)
    steps = NODES - (starts @ ROTATION.T)[..., None]
    return special.softmax(-wells - steps**2 / (2 * (1 - t)), axis=-1)


@cache
def draw_known_pairs(seed):
    rng = np.random.default_rng(seed)
    starts = rng.uniform(-2, 2, (3 * BATCH, 2)) @ ROTATION
    below = compute_end_probabilities(starts).cumsum(axis=-1)[..., :-1] < rng.random(
        (len(starts), 2, 1)
    )
    return starts, NODES[below.sum(axis=-1)] @ ROTATION


def compute_plan_error(starts, ends):
    """The Kolmogorov distance from uniform of each end's rank in its true conditional."""
    above = (ends @ ROTATION.T)[..., None] - NODES
    ranks = np.sum(compute_end_probabilities(starts) * np.clip(above / 0.025 + 0.5, 0, 1), axis=-1)
    quarters = np.digitize(starts @ ROTATION.T, [-1, 0, 1])
    return max(stats.kstest(ranks[quarters == q], "uniform").statistic for q in range(4))


@cache
def learn_known_plan(method, size="small"):
    is_ipf = method in ("dsb", "fbsde") and size == "small"
    longer = {"num_updates": 3000, "num_rounds": 4} if is_ipf else {}
    return learn(draw_known_pairs(0)[0], draw_known_pairs(1)[1], method, size, **longer)


@pytest.mark.parametrize("method", SMALL)
def test_recovers_a_known_plan_that_is_not_gaussian(method):
    """Exact draws score about 0.02 here; the rest is allowed for a short training."""
    bridge, (starts, ends) = learn_known_plan(method), draw_known_pairs(2)
    assert compute_plan_error(starts, transport(bridge, starts)) < 0.06
    assert compute_plan_error(transport(bridge.reverse(), ends), ends) < 0.06


def test_wrong_plans_fail_that_check():
    starts, ends = draw_known_pairs(2)
    moments = [part for end in (starts, ends) for part in (end.mean(axis=0), np.cov(end.T))]
    assert compute_plan_error(starts, ends) < 0.03
    assert compute_plan_error(starts, ends[::-1]) > 0.3
    assert compute_plan_error(starts, transport(bridges.gaussian(*moments), starts)) > 0.1


@SLOW
@pytest.mark.parametrize("method", ["mixture", "dsbm"])
def test_paths_follow_the_known_plan(method):
    bridge, (starts, ends) = (
        learn_known_plan(method),
        (part[:BATCH] for part in draw_known_pairs(2)),
    )
    times = np.array([0, 0.5, 0.501, 0.502, 1])
    paths = np.asarray(bridge.paths(KEY, starts, times))
    np.testing.assert_allclose(paths[:, 0], starts, atol=1e-5)
    np.testing.assert_allclose(paths[:, -1], bridge.transport(KEY, starts), atol=1e-4)
    middle = np.random.default_rng(0).normal((starts + ends) / 2, 0.5)
    assert stats.ks_2samp(paths[:, 1], middle).statistic.max() < 0.05
    np.testing.assert_allclose(np.diff(paths[:, 1:4], axis=1).var(), 0.001, rtol=0.06)


@pytest.mark.parametrize(
    "run",
    [
        ("mixture",),
        ("dsbm",),
        *(pytest.param((m, "default"), marks=SLOW) for m in ("dsb", "fbsde")),
    ],
    ids=lambda run: run[0],
)
def test_drift_follows_the_known_plan(run):
    """IPF finds a drift as the difference of two larger terms, and so less precisely: its fits
    score 0.05 to 0.06. The points add a standard error of about 0.001."""
    allowed = 0.07 if run[0] in ("dsb", "fbsde") else 0.05
    bridge, (starts, ends) = learn_known_plan(*run), (part[:BATCH] for part in draw_known_pairs(2))
    middle = np.random.default_rng(0).normal((starts + ends) / 2, 0.5)
    exact = (compute_end_probabilities(middle, 0.5) @ NODES @ ROTATION - middle) / 0.5
    assert np.mean((bridge.drift(middle, 0.5) - exact) ** 2) < allowed * np.mean(exact**2)
    with pytest.raises(TypeError, match="not its potentials"):
        bridge.log_potentials(starts, 0.5)


@settings(max_examples=3)
@given(st.integers(-4, 4), st.integers(-2, 2), st.floats(-50, 50))
def test_the_fit_does_not_depend_on_the_units(power, clock, shift):
    unit, horizon = 10.0**power, 4.0**clock
    source, target = draw_known_pairs(0)[0], draw_known_pairs(1)[1]
    sigma = unit / horizon**0.5
    bridge = learn(unit * (source + shift), unit * target, sigma=sigma, horizon=horizon)
    starts = draw_known_pairs(2)[0]
    assert compute_plan_error(starts, transport(bridge, unit * (starts + shift)) / unit) < 0.06


@pytest.mark.parametrize(
    ("method", "unit"),
    [
        ("mixture", 1e3),
        ("mixture", 1e-3),
        *(
            pytest.param(method, unit, marks=SLOW)
            for method in ("dsbm", "dsb", "flow")
            for unit in (1e3, 1e-3)
        ),
    ],
)
def test_the_default_sigma_suits_any_units(method, unit):
    source, target = unit * draw_known_pairs(0)[0], unit * draw_known_pairs(1)[1]
    bridge = learn(source, target, method, "small" if method == "mixture" else "default")
    actual = transport(bridge, unit * draw_known_pairs(2)[0])
    assert stats.ks_2samp(actual @ ROTATION.T, target @ ROTATION.T).statistic.max() < 0.06


def draw_with_column_scale(wide):
    units = np.array([wide, 1e-2])
    return (units * (draw_known_pairs(side)[side] @ ROTATION.T) for side in (0, 1))


@pytest.mark.parametrize("wide", [5e4, *(pytest.param(w, marks=SLOW) for w in (1e2, 1e3, 1e6))])
def test_a_narrow_column_keeps_its_modes_beside_a_far_wider_one(wide, tmp_path):
    """The bound is the 99.9% point of the distance between two exact samples, 0.025, plus 0.025
    for a short training. Of that, 0.011 is half the largest atom of the target, which lies on a
    grid. A Gaussian column, which is what losing the modes gives, scores 0.2."""
    source, target = draw_with_column_scale(wide)
    allowed = stats.kstwobign.isf(1e-3) * np.sqrt(2 / len(target)) + 0.025
    learn(source, target, num_updates=3000).save(tmp_path / "bridge.zip")
    actual = transport(bridges.load(tmp_path / "bridge.zip"), source)
    assert stats.ks_2samp(actual, target).statistic.max() < allowed
    blurred = np.random.default_rng(0).normal(target.mean(0), target.std(0), target.shape)
    assert stats.ks_2samp(blurred, target).statistic.min() > 3 * allowed


@pytest.mark.parametrize(
    "method", ["mixture", *(pytest.param(name, marks=SLOW) for name in ("dsbm", "dsb", "flow"))]
)
def test_a_constant_column_stays_constant(method):
    source, target = draw_known_pairs(0)[0], draw_known_pairs(1)[1] * [1, 0] + [0, 7]
    bridge = learn(source, target, method)
    actual = transport(bridge, source)
    np.testing.assert_allclose(actual[:, 1], 7, atol=1e-3)
    assert stats.ks_2samp(actual[:, 0], target[:, 0]).statistic < 0.04


@pytest.mark.parametrize("path", PATHS)
def test_flow_path_satisfies_the_continuity_equation(path):
    """For the marginal path from N(0, I) to three points, and the mean conditional velocity."""

    def compute_density_and_flux(x, t):
        ends, (a, b) = jnp.array([[1.0, 0.5], [-1.0, 0.0], [0.3, -2.0]]), PATHS[path](t)
        starts = (x - a * ends) / b
        densities = jnp.exp(-jnp.sum(starts**2, axis=1) / 2) / b**2
        return densities.sum(), densities @ interpolate_pair(path, starts, ends, t)[1]

    def compute_terms(x, t):
        (_, flux_slopes), (change, _) = zip(
            *jax.jacfwd(compute_density_and_flux, (0, 1))(x, t), strict=True
        )
        return change, jnp.trace(flux_slopes)

    with jax.enable_x64(True):
        points = np.random.default_rng(0).normal(size=(20, 2))
        change, outflow = jax.jit(jax.vmap(compute_terms))(points, np.linspace(0.02, 0.6, 20))
        assert np.abs(change).max() > 0.1
        np.testing.assert_allclose(change, -outflow, rtol=1e-8, atol=1e-12)
        (a0, b0), (a1, b1) = (PATHS[path](jnp.array(t)) for t in (0.0, 1.0))
        assert a0 / b0 <= 0.021
        np.testing.assert_allclose([a1, b1], [1, 0], atol=3e-3)


@pytest.mark.parametrize("path", ["ot", *(pytest.param(path, marks=SLOW) for path in ("ve", "vp"))])
@pytest.mark.parametrize(("bend", "allowed"), [(0, 0.05), (1, 0.15)])
def test_flow_learns_the_log_density(path, bend, allowed):
    """Bending a Gaussian keeps volumes, and so densities, but leaves the network work to do."""

    def bend_points(x):
        return x + bend * np.outer((x[:, 0] - MEANS[1, 0]) ** 2, [0, 1])

    target, held_out = bend_points(draw_gaussians(SIZE)[1]), draw_gaussians(BATCH, seed=1)[1]
    flow = learn(None, target, "flow", "small" if path == "ot" else "default", path=path)
    exact = stats.multivariate_normal(MEANS[1], COVARIANCES[1]).logpdf(held_out[:500])
    assert np.abs(flow.log_density(bend_points(held_out[:500])) - exact).mean() < allowed
    fitted = stats.multivariate_normal(target.mean(axis=0), np.cov(target.T))
    assert (np.abs(fitted.logpdf(bend_points(held_out[:500])) - exact).mean() > allowed) == bool(
        bend
    )
    assert stats.ks_2samp(np.asarray(flow.sample(KEY, BATCH)), target).statistic.max() < 0.05
    at_source = flow.log_density(held_out[:500], 0.0)
    np.testing.assert_allclose(at_source, stats.norm.logpdf(held_out[:500]).sum(1), atol=1e-3)


def compare_with_gaussian_fit(method, seed):
    """Energy distances from new target points, of a bridge and a Gaussian fitted to 300."""
    rng = np.random.default_rng(seed)
    source, target = (
        centres[rng.integers(3, size=BATCH)]
        + rng.laplace(size=(BATCH, 20)) * np.geomspace(1, 0.2, 20)
        for centres in 1.5 * rng.normal(size=(2, 3, 20))
    )
    with warnings.catch_warnings(action="ignore", category=bridges.FitWarning):
        bridge = learn(source[:300], target[:300], method, "default", sigma=0.5)
    gaussian = rng.multivariate_normal(target[:300].mean(0), np.cov(target[:300].T), 1000)
    y = target[-1000:]
    return [
        2 * cdist(x, y).mean() - cdist(x, x).mean() - cdist(y, y).mean()
        for x in (transport(bridge, source)[-1000:], gaussian)
    ]


def test_flows_on_300_points_carry_new_ones_better_than_a_gaussian_fit():
    """The mean is over data sets, as the clusters' sampled weights can add 0.05 to one of them."""
    flow, gaussian = np.mean([compare_with_gaussian_fit("flow", seed) for seed in range(3)], axis=0)
    assert flow < gaussian


@pytest.mark.parametrize(("training_slope", "best_update"), [(-1, 175), (1, None)])
def test_training_stops_for_overfitting_and_not_for_noise(training_slope, best_update):
    """The held-out loss is lowest at update 175. Noise would raise the training loss too."""
    rng = np.random.default_rng(0)

    def evaluate(update, is_held_out):
        return rng.normal(abs(update - 175) if is_held_out else training_slope * update, 1, 25)

    stopping = EarlyStopping(evaluate, 0, 1000)
    stops = [update for update in range(25, 1001, 25) if stopping.record(update, update)]
    assert (stopping.best_update if stops else None) == best_update


@SLOW
def test_flow_with_sinkhorn_pairs_is_near_optimal_transport():
    (source, target), starts = draw_gaussians(SIZE), draw_gaussians(BATCH, seed=1)[0]
    flow = learn(source, 5 * target, "flow", sigma=0.1, horizon=2.0, num_updates=600)
    best = bridges.gaussian(MEANS[0], COVARIANCES[0], 5 * MEANS[1], 25 * COVARIANCES[1], sigma=0.0)
    ends = np.asarray(flow.transport(KEY, starts))
    assert np.sqrt(np.mean((ends - best.transport(KEY, starts)) ** 2)) < 5 * 0.08
    np.testing.assert_allclose(flow.reverse().transport(KEY, ends), starts, atol=5e-3)
    # Its paths are straight, so the drift half way is the mean velocity.
    drift = flow.drift((starts + ends) / 2, 1.0)
    assert np.sqrt(np.mean((drift - (ends - starts) / 2) ** 2)) < 0.15
    np.testing.assert_allclose(flow.backward_drift((starts + ends) / 2, 1.0), -drift, atol=1e-4)
    with pytest.raises(ValueError, match="needs a Gaussian source"):
        flow.log_density(ends)


@pytest.mark.parametrize(
    ("options", "allowed"),
    [({"num_updates": 1600, "num_steps": 32}, 0.08), pytest.param({}, 0.05, marks=SLOW)],
)
def test_score_matched_bridge_is_the_exact_one(options, allowed):
    """One coordinate is Ornstein–Uhlenbeck, and ends 4.5 standard deviations from its mean. The
    other is geometric Brownian motion, whose bridge is the exponential of a Brownian bridge."""
    start, end, times = np.array([2.0, 1.0]), np.array([2.5, 3.0]), np.linspace(0.25, 1, 4)
    bridge = bridges.learn_conditioned(
        KEY,
        start,
        end,
        reference=lambda x, t: jnp.array([-2, 0.3]) * x,
        diffusion=lambda x, t: jnp.array([1, jnp.abs(x[1]) / 2]),
        progress_bar=False,
        **options,
    )

    def draw_linear_paths(first, last, rate):
        pinned = bridges.conditioned(first, last, reference=bridges.OrnsteinUhlenbeck(rate))
        return np.array(pinned.paths(KEY, np.tile(first, (2 * BATCH, 1)), times[:3]))

    def compute_distances(paths, others):
        return stats.ks_2samp(paths, others).statistic.max(axis=0)

    exact = draw_linear_paths([2.0, 0.0], [2.5, 2 * np.log(3)], [2.0, 0.0])
    exact[..., 1] = np.exp(exact[..., 1] / 2)
    directions = ((bridge, start, end, exact), (bridge.reverse(), end, start, exact[:, ::-1]))
    for actual, first, last, truth in directions:
        paths = np.asarray(actual.paths(KEY, np.tile(first, (BATCH, 1)), times))
        np.testing.assert_allclose(paths[:, -1] - last, 0, atol=1e-5)
        assert compute_distances(paths[:, :3], truth).max() < allowed
    assert compute_distances(draw_linear_paths(start, end, [0.0, 0.0]), exact).min() > 0.15


@SLOW
def test_an_end_out_of_reach_warns():
    with pytest.warns(bridges.FitWarning, match="end is so unlikely"):
        bridges.learn_conditioned(KEY, 0.0, 30.0, num_updates=50, progress_bar=False)


def test_a_poor_fit_warns_and_a_diverging_one_raises(capsys):
    source, target = draw_known_pairs(0)[0], draw_known_pairs(1)[1]
    with pytest.warns(bridges.FitWarning) as caught:
        bridge = learn(source, np.sign(target), num_components=1)
    assert "misses the target" in str(caught[0].message)
    assert bridge.marginal_error > 0.2
    with pytest.raises(
        bridges.TrainingError, match=r"not finite in the stage 'forward', at update"
    ):
        bridges.learn(KEY, source, target, learning_rate=1e6, **SMALL["mixture"])
    assert "/800" in capsys.readouterr().err
