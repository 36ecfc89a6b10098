"""`assess_sensitivity` follows the power posteriors of conjugate models."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS, assert_distribution
from scipy import special, stats
from workflow.conjugate import DESIGN, Y, run_nuts

import numpyro_sb as sb

KEY = jax.random.key(1)


def test_powers_of_the_likelihood_compile_once(line, caplog):
    result = sb.assess_sensitivity(KEY, line, powers=[4, 0, 0.3, 1])
    assert list(result.table.index) == list(result.draws) == [0, 0.3, 1, 4]
    for power, row in result.table.iterrows():
        precision = np.eye(2) + power * DESIGN.T @ DESIGN
        mean = np.linalg.solve(precision, power * DESIGN.T @ Y)
        exact = stats.multivariate_normal(mean, np.linalg.inv(precision))
        slope = stats.norm(mean[0], exact.cov[0, 0] ** 0.5)
        assert_distribution(result.draws[power]["fit/weights"][:, 0], slope)
        expected = power * stats.norm.logpdf(Y).sum() - np.log(2 * np.pi) - exact.logpdf([0, 0])
        assert abs(row["log_evidence"] - expected) < SIGMAS * row["log_evidence_se"]
        assert not row["problems"]
    assert result.table.loc[0, "most_shifted"] == "fit/weights[0]"
    titles = [axis.get_title() for axis in sb.plots.sensitivity(result).axes]
    assert titles == ["log Z", "fit/weights[0]", "fit/weights[1]"]
    with jax.log_compiles():
        sb.assess_sensitivity(KEY, line, powers=[0.7, 1.6])
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_a_power_of_a_constrained_prior_leaves_its_jacobian_alone(float32):
    counts = np.array([3, 5, 4])

    def model():
        rate = numpyro.sample("$rate^$", dist.Gamma(6.0, 3.0))
        numpyro.sample("y", dist.Poisson(rate), obs=counts)

    result = sb.assess_sensitivity(KEY, run_nuts(model, num_samples=200), [0.5, 3], "prior")
    for power, row in result.table.iterrows():
        shape, rate = 5 * power + 1 + counts.sum(), 3 * power + len(counts)
        assert_distribution(result.draws[power]["$rate^$"], stats.gamma(shape, scale=1 / rate))
        constant = power * (6 * np.log(3) - special.gammaln(6)) - special.gammaln(counts + 1).sum()
        expected = constant + special.gammaln(shape) - shape * np.log(rate)
        assert abs(row["log_evidence"] - expected) < SIGMAS * row["log_evidence_se"]
    sb.plots.sensitivity(result, sites="$rate^$").canvas.draw()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"powers": [-1, 1]}, r"`powers` must be .* got \[-1, 1\]"),
        ({"powers": []}, "`powers` must be a non-empty"),
        ({"powers": [np.inf]}, "powers must be finite"),
        ({"sites": ["x"]}, r"no continuous or observed sites \['x'\]"),
        ({"num_samples": 10**9}, "the limit is"),
    ],
)
def test_invalid_arguments_are_named(line, options, message):
    with pytest.raises(ValueError, match=message):
        sb.assess_sensitivity(KEY, line, **options)


def hierarchy():
    scale = numpyro.sample("scale", dist.LogNormal())
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal(0.0, scale))), obs=1.0)


@pytest.mark.parametrize(
    "reference",
    [{"scale": dist.Gamma(3.0)}, lambda: numpyro.sample("scale", dist.Gamma(3.0))],
    ids=["dict", "model"],
)
def test_sites_that_a_soft_reference_omits_keep_their_prior(reference):
    kernel = sb.SoftSchrodingerBridge(hierarchy, beta=3.0, reference=reference)
    log_scale, x = points = np.random.default_rng(0).normal(size=(2, 8))
    own = stats.norm.logpdf(log_scale) + stats.norm(x).logpdf(1)
    other = stats.gamma(3).logpdf(np.exp(log_scale)) + log_scale
    expected = 0.75 * own + 0.25 * other + stats.norm(0, np.exp(log_scale)).logpdf(x)
    actual = kernel.trace_target(((), {})).density.compute_values(points)
    np.testing.assert_allclose(actual, expected)
