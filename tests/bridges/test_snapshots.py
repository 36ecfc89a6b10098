from functools import partial

import jax
import numpy as np
import pandas as pd
import pytest
from scipy import stats

from numpyro_sb import bridges

pytestmark = pytest.mark.usefixtures("fast_compilation")

KEY = jax.random.key(7)
NODES, NODE_WEIGHTS = np.polynomial.hermite_e.hermegauss(24)
MEANS, SCALES, TIMES = [0.0, 2.0, 1.0], [1.0, 0.6, 0.8], 1.7e9 + np.array([0, 1, 3])
SNAPSHOTS = [mean + scale * NODES for mean, scale in zip(MEANS, SCALES, strict=True)]


@pytest.fixture(scope="module")
def process():
    solver = partial(bridges.sinkhorn, tolerance=1e-10)
    return bridges.interpolate_snapshots(
        SNAPSHOTS, times=TIMES, weights=[NODE_WEIGHTS] * 3, solver=solver
    )


def test_sigma_of_the_solver_is_not_overridden_by_the_default():
    process = bridges.interpolate_snapshots(SNAPSHOTS, solver=partial(bridges.sinkhorn, sigma=3.0))
    assert [bridge.reference.sigma for bridge in process.bridges] == [3, 3]


def compute_cross_covariance(index):
    """Cov(X, Y) of the Gaussian bridge over one interval, at σ = 1."""
    duration = TIMES[index + 1] - TIMES[index]
    return (np.hypot(2 * SCALES[index] * SCALES[index + 1], duration) - duration) / 2


def test_paths_have_the_moments_of_the_gaussian_markov_chain(process):
    starts = np.random.default_rng(0).choice(NODES, 8000, p=NODE_WEIGHTS / NODE_WEIGHTS.sum())
    paths = np.asarray(process.paths(KEY, starts, TIMES[0] + np.array([0, 1, 2, 3])))
    np.testing.assert_array_equal(paths[:, 0], starts)
    np.testing.assert_array_equal(paths[:, 3], process.transport(KEY, starts))
    assert np.isin(paths[:, 1], SNAPSHOTS[1]).all()
    first, second = map(compute_cross_covariance, (0, 1))
    centred = paths - [0, 2, 1.5, 1]
    products = centred[:, [1, 2, 3, 0, 1, 0]] * centred[:, [1, 2, 3, 1, 3, 3]]
    middle_variance = (0.36 + 0.64 + 2 * second) / 4 + 0.5
    expected = [0.36, middle_variance, 0.64, first, second, first * second / 0.36]
    for values, mean in ((centred, 0), (products, expected)):
        assert np.all(np.abs(values.mean(0) - mean) < 4 * stats.sem(values))


def test_drift_at_a_snapshot_points_to_the_conditional_mean_of_the_next(process):
    x = np.array([0.5, 1.5])
    for index, duration in enumerate(np.diff(TIMES)):
        cross, (start, end) = compute_cross_covariance(index), MEANS[index : index + 2]
        forward = (end + cross / SCALES[index] ** 2 * (x - start) - x) / duration
        backward = (start + cross / SCALES[index + 1] ** 2 * (x - end) - x) / duration
        np.testing.assert_allclose(process.drift(x, TIMES[index]), forward, atol=1e-6)
        np.testing.assert_allclose(process.backward_drift(x, TIMES[index + 1]), backward, atol=1e-6)
    np.testing.assert_allclose(process.reverse().drift(x, TIMES[0]), backward, atol=1e-6)
    np.testing.assert_allclose(process.select(1).drift(x, TIMES[1]), forward, atol=1e-6)
    traced = jax.jit(bridges.SnapshotProcess.drift)(process, x, TIMES[1])
    np.testing.assert_allclose(traced, forward, atol=1e-6)


def test_solver_gets_aligned_columns_and_functions_on_the_snapshots_clock():
    calls = []
    frame = pd.DataFrame({"a": [1.0], "b": [2.0]})
    bridges.interpolate_snapshots(
        [frame, frame[["b", "a"]], frame],
        times=[2, 3, 7],
        sigma=lambda t: t,
        reference=lambda x, t: x * t,
        solver=lambda *samples, **options: calls.append((samples, options)),
    )
    (source, _), options = calls[1]
    pd.testing.assert_frame_equal(source, frame)
    assert (options["horizon"], options["sigma"](1), options["reference"](2, 1)) == (4, 4, 8)


@pytest.mark.parametrize(
    ("snapshots", "options", "message"),
    [
        (SNAPSHOTS[:1], {}, "at least 2 samples; got 1"),
        ({"day 1": NODES}, {}, "must be a list of samples"),
        (SNAPSHOTS, {"times": [0, 1]}, "3 distinct numbers"),
        (SNAPSHOTS, {"times": [0, 1, 1]}, "3 distinct numbers"),
        (SNAPSHOTS, {"times": [0, 2, 1]}, "increasing order"),
        (SNAPSHOTS, {"weights": [None]}, "each of 3 snapshots; got 1"),
        (SNAPSHOTS, {"weights": [None, [1], None]}, r"weights\[1\] must have shape"),
        ([NODES, NODES, [np.nan]], {}, r"snapshots\[2\] must be finite"),
    ],
)
def test_bad_input_names_its_cause(snapshots, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        bridges.interpolate_snapshots(snapshots, **options)


def test_times_outside_the_snapshots_are_refused(process):
    with pytest.raises(ValueError, match="t must lie between the first and last snapshots"):
        process.drift(0.0, TIMES[-1] + 1)
    with pytest.raises(ValueError, match="first=2 must come before last=1"):
        process.select(2, 1)
