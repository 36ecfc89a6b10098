"""`diagnose` passes a converged run, and flags each kind of failure."""

import copy

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS, replace_parameters
from numpyro.infer import MCMC

import numpyro_sb as sb
from numpyro_sb.mcmc.types import Schedule


def test_a_converged_run_passes(line):
    diagnosis = sb.diagnose(line)
    assert diagnosis.ok
    assert "No problems" in str(diagnosis)
    assert list(diagnosis.summary.index) == ["fit/weights[0]", "fit/weights[1]"]


def test_a_run_that_collected_no_latent_site_is_diagnosed_by_its_other_sites(line):
    run = copy.copy(line)
    run._states = line._states | {"z": {"total": line._states["z"]["fit/weights"].sum(-1)}}
    diagnosis = sb.diagnose(run)
    assert diagnosis.ok
    assert list(diagnosis.summary.index) == ["total"]


IMPROPER = {
    "flat direction": lambda x: -(x[0] ** 2),
    "ridge": lambda x: -((x[0] + x[1]) ** 2),
    "separation": lambda x: jax.nn.log_sigmoid(x[0]) - x[1] ** 2,
    "slow decay": lambda x: -0.4 * jnp.log1p(x[0] ** 2) - x[1] ** 2,
}


@pytest.fixture(scope="module")
def improper():
    """One model for all of them, so that they share their programs."""

    def model(index):
        x = numpyro.sample("x", dist.ImproperUniform(dist.constraints.real, (), (2,)))
        numpyro.factor("target", jax.lax.switch(index, list(IMPROPER.values()), x))

    kernel = sb.SchrodingerFollmer(model, num_walkers=16)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=100, jit_model_args=True)
    mcmc.progress_bar = True  # MCMC turns it off under CI and xdist, and then compiles every run
    return mcmc


@pytest.mark.parametrize("name", IMPROPER)
def test_an_improper_posterior_warns_and_fails(improper, name):
    with pytest.warns(sb.SamplingWarning):  # noqa: PT031
        improper.run(jax.random.key(0), np.array(list(IMPROPER).index(name)))
        jax.block_until_ready(improper.get_samples())
    problems = sb.diagnose(improper).problems
    assert [problem for problem in problems if "ESS is only" not in problem]


def test_lost_single_precision_is_flagged(float32):
    with pytest.warns(sb.SamplingWarning, match="enable_x64"):
        result = jax.block_until_ready(
            sb.sample(
                jax.random.key(0), lambda x: -(((x - 1000) / 1e-4) ** 2), 1000.0, num_samples=500
            )
        )
    assert not sb.diagnose(result).ok


def test_walkers_that_stick_after_warm_up_emit_a_warning(line):
    def shift_reference(parameters):
        components = parameters.mixture.components
        mixture = parameters.mixture._replace(
            components=components._replace(mean=components.mean + 1e6)
        )
        return parameters._replace(mixture=mixture, schedule=Schedule(np.array([1.0, 0, 0, 0])))

    mcmc = MCMC(line.sampler, num_warmup=0, num_samples=100, progress_bar=False)
    mcmc.post_warmup_state = replace_parameters(
        jax.tree.map(lambda x: x[0], line.last_state), shift_reference
    )
    with pytest.warns(sb.SamplingWarning, match="accepted no proposal"):  # noqa: PT031
        mcmc.run(jax.random.key(1), *line._args)
        jax.block_until_ready(mcmc.get_samples())
    assert any("stuck" in problem for problem in sb.diagnose(mcmc).problems)


def test_a_light_mode_that_only_one_chain_found_is_flagged():
    def potential(x):
        return -jnp.logaddexp(
            dist.Normal().log_prob(x), np.log(0.01) + dist.Normal(54321.0, 1e-3).log_prob(x)
        )

    mcmc = MCMC(
        sb.SchrodingerFollmer(potential_fn=potential),
        num_warmup=100,
        num_samples=2000,
        num_chains=2,
        chain_method="vectorized",
        progress_bar=False,
    )
    mcmc.run(jax.random.key(0), init_params=jnp.array([0.0, 54321.0]))
    assert any("Chains [0] missed modes" in problem for problem in sb.diagnose(mcmc).problems)
    assert not sb.log_evidence(mcmc).reliable
    heights = [
        [bar.get_height() for bar in bars]
        for bars in sb.plots.mode_weights(mcmc).axes[0].containers
    ]
    assert heights[0] == [1, 0]
    assert sb.summarize_modes(mcmc).table["chain_count"].tolist() == [2, 1]
    assert abs(heights[1][1] - 0.01) < SIGMAS * np.sqrt(0.01 / 1500)
