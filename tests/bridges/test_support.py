"""`learn(support=...)`. One Gaussian component needs no training, and is exact for log-normals."""

import warnings

import jax
import numpy as np
import pandas as pd
import pytest
from numpyro.distributions import constraints
from scipy import stats

from numpyro_sb import bridges
from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.learned.diagnostics import warn_if_out_of_range

pytestmark = pytest.mark.usefixtures("float32", "fast_compilation")

KEY = jax.random.key(9)
RNG = np.random.default_rng(9)
SIZE = 4096
LOGS = RNG.normal(size=(SIZE, 2)), RNG.normal([1, -1], [0.5, 0.8], (SIZE, 2))
SUPPORT = {
    "count": constraints.nonnegative_integer,
    "mixed": [
        constraints.nonnegative,
        constraints.open_interval(0.1, 0.7),
        constraints.less_than(3),
        None,
    ],
    "simplex": constraints.simplex,
    "switch": constraints.boolean,
}


def learn(source, target, support, **options):
    options = {"num_components": 1} if "method" not in options else options
    return bridges.learn(KEY, source, target, support=support, progress_bar=False, **options)


def draw_sites(rate):
    columns = [
        np.maximum(RNG.normal(rate / 2, size=SIZE), 0),
        0.1 + 0.6 * RNG.beta(rate, 1, SIZE),
        3 - RNG.gamma(rate, size=SIZE),
        RNG.normal(size=SIZE),
    ]
    return {
        "count": RNG.poisson(rate, SIZE),
        "mixed": np.stack(columns, axis=1),
        "simplex": RNG.dirichlet([rate, 1, 2], SIZE),
        "switch": RNG.random(SIZE) < rate / 4,
    }


def assert_in_support(points):
    for site, support in SUPPORT.items():
        values = np.asarray(points[site], np.float64)
        pairs = zip(support, values.T, strict=True) if site == "mixed" else [(support, values)]
        assert all(np.all(check(column)) for check, column in pairs if check is not None), site


@pytest.mark.filterwarnings("ignore:the trained bridge misses")
def test_every_point_of_every_path_satisfies_each_kind_of_constraint(tmp_path):
    source, target = draw_sites(1), draw_sites(2)
    learn(source, target, SUPPORT).save(tmp_path / "bridge.zip")
    bridge = bridges.load(tmp_path / "bridge.zip")
    for direction, starts in ((bridge, source), (bridge.reverse(), target)):
        paths = jax.device_get(direction.paths(KEY, starts, [0, 0.5, 1]))
        for index in (1, 2):
            assert_in_support({site: values[:, index] for site, values in paths.items()})
        np.testing.assert_array_equal(paths["count"][:, 0], starts["count"])
    # Mapping to unconstrained coordinates and back restores integers and values on a bound.
    points = bridge.layout.flatten(target, "target")
    restored = bridge._constrain_points(bridge.target_map.unconstrain_sample(RNG, points))
    for site, values in target.items():
        np.testing.assert_allclose(restored[site], values, atol=1e-5)
    np.testing.assert_array_equal(restored["mixed"][:, 0] == 0, target["mixed"][:, 0] == 0)
    with pytest.raises(ValueError, match="points of x0 are outside support.* in site 'count'"):
        bridge.transport(KEY, source | {"count": source["count"] + 0.5})


def test_log_normals_give_the_exponential_of_the_gaussian_bridge():
    frames = [pd.DataFrame(np.exp(logs), columns=["a", "b"]) for logs in LOGS]
    bridge = learn(*frames, dict.fromkeys("ba", constraints.positive))
    ends = np.log(bridge.transport(KEY, frames[0]))
    variances = np.array([0.25, 0.64])
    cross = (np.sqrt(4 * variances + 1) - 1) / 2
    products = LOGS[0] * (ends - [1, -1])
    # The training samples add as much error as the draws.
    assert np.all(np.abs(products.mean(0) - cross) < 4 * 2**0.5 * stats.sem(products))
    x = np.array([0.5, 2.0])
    expected = x * (np.asarray(bridge.unconstrained.drift(np.log(x), 0.3)) + 0.5)
    np.testing.assert_allclose(bridge.drift(x, 0.3), expected, rtol=1e-5)


def test_source_outside_the_support_is_taken_as_unconstrained():
    bridge = learn(LOGS[0], np.exp(LOGS[1]), constraints.positive)
    ends = np.log(bridge.transport(KEY, LOGS[0]))
    assert stats.ks_2samp(ends, LOGS[1]).pvalue.min() > 1e-4
    with pytest.raises(TypeError, match=r"Use bridge\.unconstrained\.drift"):
        bridge.drift([1.0, 1.0], 0.5)


@pytest.mark.slow
def test_flow_on_the_simplex_has_the_dirichlet_density():
    distribution = stats.dirichlet([3, 4, 5])
    target, points = distribution.rvs(10_000, RNG), distribution.rvs(500, RNG)
    flow = learn(None, target, constraints.simplex, method="flow", num_updates=2000)
    assert np.abs(flow.log_density(points) - distribution.logpdf(points.T)).mean() < 0.08
    assert flow.log_density([0.5, 0.7, -0.2]) == -np.inf
    assert constraints.simplex(flow.sample(KEY, SIZE)).all()


@pytest.mark.slow
@pytest.mark.parametrize("method", ["mixture", "dsbm", "dsb", "flow"])
def test_counts_keep_their_distribution(method):
    source, target = (RNG.negative_binomial(1.5, p, (SIZE, 2)) for p in (0.5, 0.2))
    bridge = learn(source, target, constraints.nonnegative_integer, method=method)
    ends = np.asarray(bridge.transport(KEY, source))
    assert constraints.nonnegative_integer(ends).all()
    assert stats.ks_2samp(ends, target).pvalue.min() > 1e-4


def test_negative_counts_warn_without_a_support():
    with pytest.warns(bridges.FitWarning) as caught:
        learn(LOGS[0], RNG.poisson([30, 2], (SIZE, 2)), None)
    assert any("below 0 in column 1" in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("distribution", "is_bounded"),
    [
        *(
            (d, True)
            for d in (stats.gamma(2), stats.beta(5, 1), stats.uniform(5), stats.poisson(6))
        ),
        *((d, False) for d in (stats.norm(), stats.norm(3.5), stats.t(3), stats.logistic(50))),
    ],
)
def test_range_check_flags_a_blurred_bound_and_no_exact_draws(distribution, is_bounded):
    rng, layout, is_checked = np.random.default_rng(0), PointLayout(((),)), np.ones(1, bool)
    for size in (300, 10_000):
        target, exact = (distribution.rvs((count, 1), random_state=rng) for count in (size, SIZE))
        with warnings.catch_warnings(action="error"):
            warn_if_out_of_range(exact, target, is_checked, layout)
        if is_bounded:
            with pytest.warns(bridges.FitWarning, match="Pass support="):
                warn_if_out_of_range(
                    rng.normal(exact, target.std() / 2), target, is_checked, layout
                )


@pytest.mark.parametrize(
    ("support", "message"),
    [
        ("positive", "support must be a NumPyro constraint"),
        (constraints.positive, "points of target are outside support; point 0 has -"),
        ([constraints.real], r"lists 1 constraints, but a point has shape \(2,\)"),
        ({"a": constraints.real}, r"support names \['a'\], but the data have only \[0, 1\]"),
        (constraints.interval(1, 0), "is empty"),
        (constraints.interval(np.zeros(3), 1), "do not fit shape"),
        (constraints.sphere, "has no bijection"),
        (constraints.corr_matrix, "constrains square matrices"),
        ([constraints.simplex, None], "is not an interval"),
    ],
)
def test_bad_support_names_its_cause(support, message):
    with pytest.raises((TypeError, ValueError), match=message):
        learn(np.abs(LOGS[0]), -np.abs(LOGS[1]), support)
