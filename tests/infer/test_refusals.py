"""Bad input gets an error that names its cause."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import run_mcmc
from numpyro.infer import MCMC, NUTS

import numpyro_sb as sb


def normal(y=0.0):
    numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)


def nowhere_finite():
    numpyro.factor("broken", jnp.log(-1 - numpyro.sample("x", dist.Normal()) ** 2))


def outside_support():
    numpyro.sample(
        "count", dist.Poisson(numpyro.sample("x", dist.Exponential())), obs=np.array([1, -2])
    )


def enumerated_outside_plate():
    means = numpyro.sample("means", dist.Normal().expand([2]).to_event(1))
    group = numpyro.sample("group", dist.Categorical(jnp.array([0.5, 0.5])))
    numpyro.sample("y", dist.Normal(means[group]), obs=jnp.array([-3.0, 3.0]))


def enumerated_in_sequence():
    numpyro.sample(
        "k", dist.Bernoulli(numpyro.sample("p", dist.Uniform())), infer={"enumerate": "sequential"}
    )


def subsampled():
    with numpyro.plate("rows", 10, subsample_size=2):
        numpyro.sample("x", dist.Normal())


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (lambda: normal(np.array([1.0, np.nan])), "site 'y' contain NaN"),
        (nowhere_finite, "not finite at any.*'broken'"),
        (outside_support, "'count'.*outside its support"),
        (enumerated_outside_plate, "Missing a plate statement"),
        (enumerated_in_sequence, "enumerate='sequential'"),
        (lambda: numpyro.sample("k", dist.Poisson(2.0)), "'k' is a discrete latent"),
        (lambda: numpyro.sample("d", dist.Delta(2.0)), "'d' has a Delta"),
        (subsampled, "'rows' is subsampled"),
        (lambda: numpyro.sample("x", dist.Normal().expand([10**6])), "the limit is 200,000"),
    ],
)
def test_models(model, message):
    with pytest.raises(ValueError, match=message):
        run_mcmc(model)


def test_a_density_that_is_nowhere_finite_fails_in_a_traced_chain_too():
    mcmc = MCMC(
        sb.SchrodingerFollmer(nowhere_finite),
        num_warmup=10,
        num_samples=10,
        num_chains=2,
        chain_method=jax.vmap,
        progress_bar=False,
    )
    with pytest.raises(Exception, match="not finite at any.*'broken'"):  # noqa: PT012
        mcmc.run(jax.random.key(0))
        jax.block_until_ready(mcmc.get_samples())


KEY = jax.random.key(0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (sb.SchrodingerFollmer, "exactly one"),
        (lambda: sb.SchrodingerFollmer(normal, jnp.sum), "exactly one"),
        (lambda: sb.SchrodingerFollmer(3), "`model` must be callable"),
        (lambda: sb.SchrodingerFollmer(normal, num_walkers=1), "num_walkers"),
        (lambda: sb.SchrodingerFollmer(normal, method="fast"), "method"),
        (lambda: sb.SchrodingerFollmer(normal, num_steps=5), "num_steps=5 needs method='euler'"),
        (lambda: sb.SchrodingerFollmer(normal, method="euler", num_steps=0), "num_steps"),
        (lambda: run_mcmc(None, kernel=sb.SchrodingerFollmer(potential_fn=jnp.sum)), "init_params"),
        (lambda: run_mcmc(normal, init_params={"z": 0.0}), "init_params.*'x'"),
        (lambda: sb.SoftSchrodingerBridge(normal), "beta"),
        (lambda: sb.SoftSchrodingerBridge(normal, beta=-1.0), "beta"),
        (lambda: sb.SoftSchrodingerBridge(normal, beta=np.nan), "beta"),
        (lambda: sb.SoftSchrodingerBridge(normal, beta=1.0, sigma=0.0), "sigma"),
        (lambda: sb.SoftSchrodingerBridge(normal, beta=1.0, reference="flat"), "reference"),
        (
            lambda: run_mcmc(
                None, kernel=sb.SoftSchrodingerBridge(normal, beta=1.0, start={"z": 1.0})
            ),
            "start",
        ),
        (
            lambda: run_mcmc(
                None,
                kernel=sb.SoftSchrodingerBridge(
                    normal, beta=1.0, reference=lambda: numpyro.sample("z", dist.Normal())
                ),
            ),
            "latent sites",
        ),
        (
            lambda: run_mcmc(
                None,
                kernel=sb.SoftSchrodingerBridge(normal, beta=1.0, reference={"z": dist.Normal()}),
            ),
            "latent sites",
        ),
        (
            lambda: run_mcmc(
                None, kernel=sb.SoftSchrodingerBridge(normal, beta=1.0, reference=lambda v: v["z"])
            ),
            "'z'",
        ),
        (
            lambda: run_mcmc(
                None,
                kernel=sb.SoftSchrodingerBridge(
                    normal, beta=1.0, reference={"x": dist.Normal(jnp.zeros(3))}
                ),
            ),
            r"'x' a distribution of shape \(3,\)",
        ),
        (lambda: sb.sample(0, jnp.sum, 0.0, num_samples=10), "one JAX random key"),
        (lambda: sb.sample(jax.random.split(KEY), jnp.sum, 0.0, num_samples=10), "one JAX random"),
        (lambda: sb.compare(normal, 1.0), "one JAX random key"),
        (lambda: sb.sample(KEY, jnp.sum, 1j, num_samples=10), "real numbers"),
        (lambda: sb.sample(KEY, jnp.sum, jnp.array(1j), num_samples=10), "real numbers"),
        (lambda: sb.sample(KEY, jnp.sum, np.ma.masked_less([1, -9], 0), num_samples=10), "masked"),
        (lambda: sb.sample(KEY, jnp.sum, 0.0, num_samples=10, mesh=jax.devices()), "Mesh"),
        (lambda: sb.plots.posteriors({"x": np.zeros(3)}), "result of compare"),
        (lambda: sb.plots.efficiency(None), "result of compare"),
        (lambda: sb.plots.paths({"x": np.zeros(3)}), "result of paths"),
        (lambda: sb.plots.paths({"x": np.zeros((3, 2))}, sites=[]), "`sites` is empty"),
        (lambda: sb.sample(KEY, jnp.sum, 0.0, num_samples=0), "num_samples"),
        (lambda: sb.sample(KEY, jnp.sum, {}, num_samples=10), "nothing to sample"),
        (lambda: sb.sample(KEY, jnp.abs, jnp.zeros(2), num_samples=10), "one scalar"),
        (lambda: sb.sample(KEY, jnp.sum, jnp.zeros(100), num_samples=10**9), "the limit is"),
        (lambda: sb.diagnose(MCMC(NUTS(normal), num_warmup=1, num_samples=1)), "not of NUTS"),
        (
            lambda: sb.diagnose(MCMC(sb.SchrodingerFollmer(normal), num_warmup=1, num_samples=1)),
            "no draws yet",
        ),
        (lambda: sb.to_arviz({"x": np.zeros(3)}), "not dict"),
        (lambda: sb.compare(KEY, normal, baselines=["hmc"]), "Baseline 'hmc'"),
        (lambda: sb.compare_models({}), "at least two"),
    ],
)
def test_arguments(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
