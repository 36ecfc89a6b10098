"""Models as people write them."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pandas as pd
import pytest
from checks import SIGMAS, assert_distribution, assert_evidence, assert_mean, run_mcmc
from numpyro.contrib.control_flow import scan
from numpyro.distributions import constraints, transforms
from numpyro.infer.reparam import CircularReparam, LocScaleReparam
from scipy import integrate, special, stats

import numpyro_sb as sb
from numpyro_sb.adaptation.evaluator import evaluate_batch


def test_bounds_set_by_another_latent():
    def model():
        a = numpyro.sample("a", dist.Normal())
        numpyro.sample("b", dist.TruncatedNormal(high=a))
        u = numpyro.sample("u", dist.ImproperUniform(constraints.unit_interval, (), ()))
        numpyro.sample("v", dist.ImproperUniform(constraints.interval(0, 1 - u), (), ()))

    mcmc = run_mcmc(model)
    draws = mcmc.get_samples()
    assert np.all(draws["b"] <= draws["a"])
    assert_distribution(draws["a"], stats.norm())
    assert_mean(np.column_stack([draws["u"], draws["v"]]), 1 / 3)
    evidence = assert_evidence(mcmc, np.log(0.5))
    assert not evidence.is_evidence
    assert "Site 'u' has an improper prior" in evidence.notes[0]


def test_nan_densities_and_gradients_are_survived_and_counted():
    cut = stats.norm.ppf(0.1)

    def model():
        x = numpyro.sample("x", dist.Normal())
        numpyro.factor("hole", 0 * jnp.sqrt(x - cut))
        w = numpyro.sample("w", dist.Normal())
        numpyro.factor("root", jnp.where(w > 0, jnp.sqrt(w), 0))

    mcmc = run_mcmc(model, num_samples=6000)
    right = integrate.quad(lambda w: stats.norm.pdf(w) * np.exp(np.sqrt(w)), 0, 12)[0]
    assert_distribution(mcmc.get_samples()["x"], stats.truncnorm(cut, np.inf))
    assert_mean(mcmc.get_samples()["w"] > 0, right / (right + 0.5))
    evidence = sb.log_evidence(mcmc)
    assert abs(evidence.value - np.log(0.9 * (right + 0.5))) < SIGMAS * evidence.standard_error
    assert not evidence.reliable
    diagnosis = sb.diagnose(mcmc)
    assert diagnosis.stats.bad_densities.sum() > 0
    assert "NaN or +inf at" in str(diagnosis)
    assert "gradient was not finite" in str(diagnosis)


def test_priors_that_are_far_from_the_origin_or_vague_in_single_precision(float32):
    y = np.random.default_rng(0).normal(0, 0.5, 40)

    def model():
        x = numpyro.sample("x", dist.Normal(50.0, 0.1))
        numpyro.factor("defined", 0 * jnp.log(x - 40))
        precision = numpyro.sample("precision", dist.Gamma(0.001, 0.001))
        numpyro.sample("y", dist.Normal(0, precision**-0.5), obs=y)
        far = numpyro.sample("far", dist.Cauchy())
        numpyro.sample("reading", dist.Normal(far, 0.01), obs=300.0)

    draws = run_mcmc(model).get_samples()
    assert_distribution(draws["x"], stats.norm(50, 0.1))
    assert_distribution(draws["precision"], stats.gamma(20.001, scale=1 / (0.001 + y @ y / 2)))
    assert_distribution(draws["far"], stats.norm(300, 0.01))


def test_constrained_sites():
    def model():
        numpyro.sample(
            "ordered",
            dist.TransformedDistribution(
                dist.Normal(jnp.zeros(3)).to_event(1), transforms.OrderedTransform()
            ),
        )
        numpyro.sample("simplex", dist.Dirichlet(jnp.array([2.0, 3.0, 5.0])))
        numpyro.sample("correlation", dist.LKJ(3, 2.0))
        with numpyro.plate("rows", 2, dim=-2), numpyro.plate("columns", 3):
            numpyro.sample("grid", dist.Normal(jnp.arange(6.0).reshape(2, 3)))

    mcmc = run_mcmc(model)
    draws = mcmc.get_samples()
    assert_distribution(draws["ordered"][:, 2] - draws["ordered"][:, 1], stats.lognorm(1))
    assert_distribution(draws["simplex"][:, 0], stats.beta(2, 8))
    assert_distribution((draws["correlation"][:, 0, 2] + 1) / 2, stats.beta(2.5, 2.5))
    assert_mean(draws["grid"], np.arange(6).reshape(2, 3))
    assert assert_evidence(mcmc, 0.0).is_evidence
    assert sb.diagnose(mcmc).ok


@pytest.mark.slow
def test_angles_and_reparameterisers():
    @numpyro.handlers.reparam(config={"wrapped": CircularReparam(), "x": LocScaleReparam(0)})
    def model():
        numpyro.sample("wrapped", dist.VonMises(3.0, 2.0))
        numpyro.sample("plain", dist.VonMises(0.5, 4.0))
        numpyro.sample("x", dist.Normal(2.0, numpyro.sample("scale", dist.LogNormal())))

    mcmc = run_mcmc(model)
    draws = mcmc.get_samples()
    assert_mean(
        np.exp(1j * (draws["wrapped"] - 3)).view(float).reshape(-1, 2),
        [special.i1(2) / special.i0(2), 0],
    )
    assert_mean(np.cos(draws["plain"] - 0.5), special.i1(4) / special.i0(4))
    assert_distribution((draws["x"] - 2) / draws["scale"], stats.norm())
    assert "wrapped_unwrapped" in assert_evidence(mcmc, 0.0).notes[0]


def test_scan_and_masked_nan():
    y = np.array([0.5, np.nan, 1.5, 2.0])
    seen = ~np.isnan(y)

    def model(y):
        def step(previous, _):
            x = numpyro.sample("x", dist.Normal(previous, 1.0))
            return x, x

        x = scan(step, 0.0, None, length=4)[1]
        numpyro.sample("y", dist.Normal(x, 1.0).mask(~jnp.isnan(y)), obs=y)

    prior = np.minimum.outer(np.arange(1, 5), np.arange(1, 5))
    marginal = prior[seen][:, seen] + np.eye(3)
    mcmc = run_mcmc(model, y)
    assert_mean(mcmc.get_samples()["x"], prior[:, seen] @ np.linalg.solve(marginal, y[seen]))
    assert assert_evidence(
        mcmc, stats.multivariate_normal(cov=marginal).logpdf(y[seen])
    ).is_evidence


def test_enumerated_discrete_latents():
    y = np.array([-5.2, -4.9, 5.1, 4.7, 5.3, 5.0, 4.4])

    def model():
        share = numpyro.sample("share", dist.Beta(2.0, 2.0))
        with numpyro.plate("row", len(y)):
            side = numpyro.sample("side", dist.Bernoulli(share), infer={"enumerate": "parallel"})
            numpyro.sample("y", dist.Normal(10.0 * side - 5, 0.5), obs=y)

    mcmc = run_mcmc(model)
    assert_distribution(mcmc.get_samples()["share"], stats.beta(7, 4))
    assert_evidence(
        mcmc,
        special.betaln(7, 4) - special.betaln(2, 2) + stats.norm(5, 0.5).logpdf(np.abs(y)).sum(),
    )


@pytest.mark.parametrize("form", [list, lambda y: jnp.array(y, jnp.float32), pd.Series])
def test_data_in_any_form_that_the_model_takes(form):
    counts = [3, 5, 4, 6, 2, 7, 4]

    def model(y):
        rate = numpyro.sample("rate", dist.Gamma(2.0, 1.0))
        numpyro.sample("y", dist.Poisson(rate), obs=np.asarray(y))

    assert_distribution(
        run_mcmc(model, form(counts)).get_samples()["rate"],
        stats.gamma(2 + sum(counts), scale=1 / 8),
    )


def test_timestamps_that_the_model_centres_with_numpy(float32):
    time = 1.7e9 + np.arange(30.0)
    centred = time - time.mean()
    y = 0.3 * centred + np.random.default_rng(0).normal(size=30)

    def model(time, y):
        slope = numpyro.sample("slope", dist.Normal())
        numpyro.sample("y", dist.Normal(slope * (time - time.mean())), obs=y)

    precision = 1 + centred @ centred
    assert_distribution(
        run_mcmc(model, time, y).get_samples()["slope"],
        stats.norm(centred @ y / precision, precision**-0.5),
    )


def test_a_mean_of_a_million_observations_in_single_precision(float32):
    y = np.random.default_rng(0).normal(3.0, 1.0, 1_000_000).astype(np.float32)

    def model(y):
        numpyro.sample("y", dist.Normal(numpyro.sample("mean", dist.Normal(0.0, 10.0))), obs=y)

    draws = run_mcmc(model, y, num_warmup=100, num_samples=1000).get_samples()["mean"]
    assert_distribution(draws, stats.norm(y.mean(dtype=float), 1e-3))


def test_large_models_are_evaluated_in_chunks_that_fit():
    def model(x):
        fit = numpyro.deterministic("fit", x * numpyro.sample("slope", dist.Normal()))
        numpyro.sample("y", dist.StudentT(4.0, fit), obs=x)

    def memory(rows):
        density = sb.SchrodingerFollmer(model).trace_target(((np.ones(rows),), {})).density
        return (
            evaluate_batch.lower(density, np.zeros((1, 64)))
            .compile()
            .memory_analysis()
            .temp_size_in_bytes
        )

    assert memory(100_000) < 2**26
    assert memory(1_000_000) < 2**27


@pytest.mark.slow
@pytest.mark.parametrize("name", ["regression", "hierarchy", "mixture"])
def test_simulation_based_calibration(name):
    """Ranks of the truth among posterior draws are uniform."""
    x = np.linspace(-1, 1, 12)

    def regression(y=None):
        a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", dist.HalfNormal())
        numpyro.sample("y", dist.Normal(a * x, b + 0.1), obs=y)

    def hierarchy(y=None):
        a, b = numpyro.sample("a", dist.Normal()), numpyro.sample("b", dist.HalfNormal())
        numpyro.sample("y", dist.Normal(numpyro.sample("c", dist.Normal(a, b).expand([6]))), obs=y)

    def mixture(y=None):
        a, b = numpyro.sample("a", dist.Normal(0, 3)), numpyro.sample("b", dist.Normal(0, 3))
        parts = dist.Normal(jnp.stack([a, b]), 0.5)
        numpyro.sample(
            "y",
            dist.MixtureSameFamily(dist.Categorical(jnp.array([0.4, 0.6])), parts).expand([15]),
            obs=y,
        )

    model, repeats = locals()[name], 100
    truths = numpyro.infer.Predictive(model, num_samples=repeats)(jax.random.key(0))
    mcmc = numpyro.infer.MCMC(
        sb.SchrodingerFollmer(model), num_warmup=1000, num_samples=1000, jit_model_args=True
    )
    mcmc.progress_bar, ranks = True, []
    for index in range(repeats):
        mcmc.run(jax.random.key(index), truths["y"][index])
        ranks.append([np.mean(mcmc.get_samples()[site] < truths[site][index]) for site in "ab"])
    for own in np.transpose(ranks):
        assert stats.kstest(own, "uniform").pvalue > 0.001
        assert abs(own.var() - 1 / 12) < SIGMAS / np.sqrt(180 * repeats)
