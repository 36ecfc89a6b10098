"""`cross_validate` agrees with the held-out densities of Gaussian models."""

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS
from hypothesis import given, strategies
from scipy import stats
from workflow.conjugate import (
    DESIGN,
    Y,
    compute_covariance,
    compute_held_out_densities,
    regression,
    run_nuts,
)

import numpyro_sb as sb
from numpyro_sb.workflow.row_effects import LatentSite, find_row_effects

KEY = jax.random.key(1)
ROWS = np.arange(len(Y))
# A row's log likelihood has a standard deviation of at most 0.7 here, over 1,000 draws.
ROW_TOLERANCE = SIGMAS * 0.7 / 1000**0.5


def test_leave_one_out_is_exact_and_serves_arviz(line, level):
    results = {"line": sb.cross_validate(KEY, line), "level": sb.cross_validate(KEY, level)}
    for result, design in zip(results.values(), (DESIGN, DESIGN * [0, 1]), strict=True):
        expected = compute_held_out_densities(compute_covariance(design), Y, ROWS)
        np.testing.assert_allclose(result.elpd_i, expected, atol=ROW_TOLERANCE)
    actual, expected = results["line"], az.loo(sb.to_arviz(line), pointwise=True)
    np.testing.assert_allclose(
        [actual.elpd, actual.se, actual.p], [expected.elpd, expected.se, expected.p], atol=0.01
    )
    assert actual.elpd_i.dims == ("row",)
    assert set(az.compare(results).index) == {"line", "level"}


def test_rows_that_importance_sampling_fails_on_are_refitted():
    """The first row alone fixes the slope, and the last moves the level by 8 deviations."""
    design, y = DESIGN * [0.1, 1], Y + 40 * (ROWS == 24)
    design[0, 0] = 8
    result = sb.cross_validate(KEY, run_nuts(regression, design, y))
    assert np.all(result.influence_pareto_k[[0, 24]] > 0.7)
    assert np.all(result.pareto_k <= result.good_k)
    assert not result.warning
    expected = compute_held_out_densities(compute_covariance(design), y, ROWS)
    # Bridge sampling and a ratio of evidences both have errors under 0.06.
    np.testing.assert_allclose(result.elpd_i[[0, 24]], expected[[0, 24]], atol=SIGMAS * 0.06)


def test_groups_and_folds_are_left_out_together(line):
    covariance, groups = compute_covariance(DESIGN), np.array([*"abc"])[ROWS // 9]
    result = sb.cross_validate(KEY, line, groups=groups)
    assert (result.kind, result.n_folds) == ("loo_kfold", 3)
    expected = compute_held_out_densities(covariance, Y, groups)
    np.testing.assert_allclose(result.elpd_i, expected, atol=ROW_TOLERANCE)
    # The two smaller groups must share one of two folds.
    groups = np.digitize(ROWS, [13, 19])
    result = sb.cross_validate(KEY, line, groups={"y": groups}, folds=2)
    expected = compute_held_out_densities(covariance, Y, groups > 0)
    np.testing.assert_allclose(result.elpd_i, expected, atol=2 * ROW_TOLERANCE)


@pytest.mark.usefixtures("fast_compilation")
def test_one_effect_per_row_is_integrated_out(float32):
    y = np.exp(np.random.default_rng(0).normal(0.5, 1, 40))
    is_observed = np.arange(40) != 3

    def model():
        mean = numpyro.sample("mean", dist.Normal())
        effects = numpyro.sample("effect", dist.LogNormal(mean).expand([40]).to_event(1))
        reversed_rows = dist.LogNormal(jax.numpy.log(effects[::-1]), 0.1)
        numpyro.sample("y", reversed_rows.mask(is_observed), obs=y)

    result, y = sb.cross_validate(KEY, run_nuts(model)), y[is_observed]
    assert np.mean(result.influence_pareto_k > 0.7) > 0.5
    assert np.all((result.pareto_k != 0) & (result.pareto_k < 0.7))
    assert list(result.elpd_i["row"][2:4]) == ["y[2]", "y[4]"]
    expected = compute_held_out_densities(1.01 * np.eye(39) + 1, np.log(y), np.arange(39))
    np.testing.assert_allclose(result.elpd_i, expected - np.log(y), atol=ROW_TOLERANCE)


@pytest.mark.usefixtures("fast_compilation")
def test_a_scalar_factor_is_not_scored_as_a_row_by_default():
    """The penalty halves the prior's variance."""

    def model():
        mean = numpyro.sample("mean", dist.Normal())
        numpyro.factor("penalty", -(mean**2) / 2)
        numpyro.sample("y", dist.Normal(mean), obs=Y[:20])
        numpyro.factor("rest", dist.Normal(mean).log_prob(Y[20:]))

    with pytest.warns(UserWarning, match=r"rows of \['y', 'rest'\] are scored") as caught:
        result = sb.cross_validate(KEY, run_nuts(model))
    assert caught.pop(UserWarning).filename == __file__
    expected = compute_held_out_densities(np.eye(25) + 0.5, Y, ROWS)
    np.testing.assert_allclose(result.elpd_i, expected, atol=ROW_TOLERANCE)


@given(strategies.integers(0, 2**32), strategies.integers(1, 2), strategies.floats(0.02, 3))
def test_exactly_the_effects_of_one_row_are_found_and_integrated(seed, width, noise):
    rng = np.random.default_rng(seed)
    owners, y = rng.integers(9, size=8), rng.normal(size=(8, width))

    def compute_terms(points):
        effects = points[:, 1:].reshape(-1, 9, width)
        rows = stats.norm.logpdf(y, points[:, :1, None] + effects[:, owners], noise).sum(-1)
        return np.hstack([rows, stats.norm.logpdf(points[:, 1:])])

    points = rng.normal(size=(16, 1 + 9 * width))
    indices = np.arange(9 * width).reshape(9, width)
    site = LatentSite(1 + indices, 8 + indices)
    effects = find_row_effects(compute_terms, points, [site], np.arange(8), 1e-16)
    expected_rows = np.flatnonzero(np.bincount(owners)[owners] == 1)
    np.testing.assert_array_equal(effects.rows, expected_rows)
    expected = stats.norm.logpdf(y, points[:, :1, None], np.hypot(1, noise)).sum(-1)
    errors = effects.estimate_log_likelihoods(points, rng) - expected[:, expected_rows]
    assert abs(errors).max() < 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": 26}, "folds must be an integer from 2 to 25; got 26"),
        ({"groups": [1, 2]}, r"`groups` has shape \(2,\), but the site 'y'"),
        ({"groups": np.zeros(25)}, "at least 2 distinct labels"),
        ({"groups": {"x": ROWS}}, "no labels for the site 'y'"),
        ({"sites": "fit/weights"}, r"no observed sites \['fit/weights'\]"),
        ({"num_samples": 10}, "num_samples"),
    ],
)
def test_invalid_arguments_are_named(line, options, message):
    with pytest.raises(ValueError, match=message):
        sb.cross_validate(KEY, line, **options)
