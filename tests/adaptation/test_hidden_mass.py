"""Posteriors with mass that a Gaussian fit misses, in float32 and at the defaults."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import assert_distribution, assert_evidence, assert_mean, run_mcmc
from numpyro import sample
from numpyro.infer.reparam import CircularReparam
from scipy import integrate, special, stats

import numpyro_sb as sb

pytestmark = pytest.mark.usefixtures("float32")


def make_mixture(weights, locs, scales):
    return dist.MixtureSameFamily(
        dist.Categorical(jnp.array(weights)), dist.Normal(jnp.array(locs), jnp.array(scales))
    )


def test_two_modes_beside_a_large_hierarchy():
    y = np.random.default_rng(0).normal(0.0, 1.5, (5, 120))

    def model():
        sample("x", make_mixture([0.3, 0.7], [0.0, 12.0], 0.5))
        effects = sample(
            "effects", dist.Normal(0.0, sample("tau", dist.HalfNormal())).expand([120])
        )
        sample("y", dist.Normal(effects, sample("noise", dist.HalfNormal())), obs=y)

    assert_mean(run_mcmc(model).get_samples()["x"] > 6, 0.7)


def test_a_narrow_mode_beside_a_wide_one_with_as_many_walkers_as_a_gpu_has():
    def model():
        x = sample("x", dist.Normal(0.0, 5.0).expand([5]))
        both = jnp.logaddexp(
            dist.Normal().log_prob(x).sum(), dist.Normal(4.0, 0.1).log_prob(x).sum()
        )
        numpyro.factor("fit", both - dist.Normal(0.0, 5.0).log_prob(x).sum())

    mcmc = run_mcmc(None, kernel=sb.SchrodingerFollmer(model, num_walkers=256))
    assert_mean(mcmc.get_samples()["x"].mean(1) > 3, 0.5)
    assert_evidence(mcmc, np.log(2))


def test_both_arms_of_a_product():
    def model():
        sample(
            "y",
            dist.Normal(
                sample("a", dist.Normal(0.0, 10.0)) * sample("b", dist.Normal(0.0, 10.0)), 0.1
            ),
            obs=2.0,
        )

    def compute_marginal(a):
        return stats.norm.pdf(a, 0, 10) * stats.norm.pdf(2, 0, np.hypot(10 * a, 0.1))

    near, far = (integrate.quad(compute_marginal, *ends)[0] for ends in [(0, 10), (10, 100)])
    draws = run_mcmc(model).get_samples()
    assert_mean(np.abs(np.column_stack([draws["a"], draws["b"]])) > 10, far / (near + far))


def test_a_curved_ridge_without_gradients():
    def model():
        x = sample("x", dist.Normal(0.0, 1.5))
        sample("y", dist.Normal(x**2, 0.2))
        sample("w", dist.Normal(jnp.exp(x / 2), 0.2))

    mcmc = run_mcmc(None, kernel=sb.SchrodingerFollmer(model, use_gradient=False))
    assert_distribution(mcmc.get_samples()["x"], stats.norm(0, 1.5))
    assert_evidence(mcmc, 0.0)


def test_a_ring_is_one_mode():
    def model():
        sample(
            "radius",
            dist.Normal(jnp.linalg.norm(sample("x", dist.Normal(0.0, 3.0).expand([10]))), 0.1),
            obs=5.0,
        )

    mcmc = run_mcmc(model)
    x = np.asarray(mcmc.get_samples()["x"])
    assert_distribution(x[:, 0] ** 2 / np.square(x).sum(1), stats.beta(0.5, 4.5))
    assert sb.diagnose(mcmc).modes.tolist() == [1]


def test_a_slab_around_a_spike():
    y = np.linspace(0, 3.5, 6)

    def model():
        sample(
            "y",
            dist.Normal(sample("b", make_mixture([0.5, 0.5], 0.0, [0.01, 3.0]).expand([6]))),
            obs=y,
        )

    spike, slab = (stats.norm(0, np.hypot(1, scale)).pdf(y) / 2 for scale in (0.01, 3.0))
    inside = np.diff(stats.norm(0.9 * y, 0.9**0.5).cdf([[-0.05], [0.05]]), axis=0)[0]
    mcmc = run_mcmc(model)
    assert_mean(np.abs(mcmc.get_samples()["b"]) < 0.05, (spike + slab * inside) / (spike + slab))
    assert_evidence(mcmc, np.log(spike + slab).sum())


def test_a_centred_horseshoe():
    y = np.r_[np.linspace(-1, 1, 17), 3, 4, 6]

    def model():
        sample(
            "y",
            dist.Normal(
                sample("b", dist.Normal(0.0, sample("scale", dist.HalfCauchy(0.1).expand([20]))))
            ),
            obs=y,
        )

    scales = stats.halfcauchy(0, 0.1).ppf((np.arange(100_000) + 0.5) / 100_000)[:, None]
    likelihood, mcmc = (
        stats.norm(0, np.hypot(1, scales)).pdf(y),
        run_mcmc(model, extra_fields=["num_steps"]),
    )
    assert_mean(
        mcmc.get_samples()["scale"][:, :18] < 0.02,
        ((likelihood * (scales < 0.02)).sum(0) / likelihood.sum(0))[:18],
    )
    assert mcmc.get_extra_fields()["num_steps"].mean() < 30


def test_wrapped_angles():
    rng = np.random.default_rng(0)
    y = rng.vonmises(rng.uniform(-np.pi, np.pi, 8), 4.0, (20, 8))

    @numpyro.handlers.reparam(config={"loc": CircularReparam()})
    def model():
        with numpyro.plate("group", 8):
            loc = sample("loc", dist.VonMises(0.0, 0.01))
            with numpyro.plate("row", 20):
                sample("y", dist.VonMises(loc, 4.0), obs=y)

    resultant = np.abs(4 * np.exp(1j * y).sum(0) + 0.01)
    assert_evidence(
        run_mcmc(model),
        np.log(
            special.i0(resultant) / special.i0(0.01) / (2 * np.pi * special.i0(4.0)) ** 20
        ).sum(),
    )


@pytest.mark.slow
def test_a_change_point():
    y = np.random.default_rng(0).normal(0.8 * (np.arange(40) >= 25), 1.0)

    def model():
        is_late = np.arange(40) >= sample("time", dist.Uniform(0.0, 40.0))
        sample("y", dist.Normal(sample("shift", dist.Normal()) * is_late), obs=y)

    # Given that the last n rows are late, the shift integrates out.
    counts, sums = np.arange(39, -1, -1), np.append(np.cumsum(y[::-1])[::-1][1:], 0)
    probabilities = special.softmax(sums**2 / (counts + 1) / 2 - np.log(counts + 1) / 2)
    mcmc = run_mcmc(model)
    assert_mean(
        np.asarray(mcmc.get_samples()["time"])[:, None] < [10, 22, 28],
        probabilities.cumsum()[[9, 21, 27]],
    )
    assert sb.diagnose(mcmc).ok


def test_the_search_stays_where_a_while_loop_ends():
    def model():
        angle = sample("angle", dist.Normal())
        sample(
            "y", dist.Normal(jax.lax.while_loop(lambda x: x < 0, lambda x: x + 2.0, angle)), obs=0.5
        )

    def compute_density(angle):
        return stats.norm.pdf(angle) * stats.norm.pdf(0.5, angle % 2 if angle < 0 else angle)

    negative, positive = (
        integrate.quad(compute_density, *ends, points=[-4, -2])[0] for ends in [(-6, 0), (0, 6)]
    )
    mcmc = run_mcmc(model)
    assert_mean(mcmc.get_samples()["angle"] < 0, negative / (negative + positive))
    assert sb.diagnose(mcmc).ok
