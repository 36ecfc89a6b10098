"""`compare` runs its baselines as `MCMC` would."""

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import SIGMAS
from numpyro.infer import HMC, BarkerMH, HMCGibbs

import numpyro_sb as sb
from numpyro_sb.workflow import baselines
from numpyro_sb.workflow.comparison import _find_starts

pytestmark = pytest.mark.usefixtures("fast_compilation")


def test_compare_runs_every_kind_of_baseline_on_the_softened_target():
    def model(mean):
        numpyro.sample("x", dist.Normal(mean, 1.0))

    baselines = ["nuts", BarkerMH, "blackjax_nuts", "blackjax_smc"]
    kernel = sb.SoftSchrodingerBridge(model, beta=1.0)
    result = sb.compare(
        jax.random.key(0), kernel, mean=4.0, baselines=baselines, num_chains=2, num_warmup=300
    )
    table = result.table
    assert list(table.index) == ["numpyro_sb", "nuts", "BarkerMH", "blackjax_nuts", "blackjax_smc"]
    for name, draws in result.draws.items():
        assert abs(draws["x"].mean() - 2) < SIGMAS / np.sqrt(table.loc[name, "ess_bulk"])
    assert not table["disagrees"].any()
    assert np.all(table.drop("BarkerMH")["evaluations"] > 2000)
    assert f"{table['ess_per_s'].idxmax()} wins per second" in repr(result)
    assert len(sb.plots.efficiency(result).axes) == 2


def test_compare_reports_a_biased_baseline_and_escapes_names():
    name = "<b>$x^$"

    def model():
        parts = dist.Normal(jnp.array([0.0, 40.0]))
        numpyro.sample(name, dist.MixtureSameFamily(dist.Categorical(jnp.array([0.5, 0.5])), parts))

    result = sb.compare(
        jax.random.key(0), model, baselines={"<i>": HMC(model, trajectory_length=1.5)}, num_chains=1
    )
    assert result.table.loc["<i>", "disagrees"] == name
    assert "<b>" not in result._repr_html_()
    assert "<i>" not in result._repr_html_()
    figure = sb.plots.posteriors(result)
    figure.canvas.draw()
    assert len(figure.axes[0].patches) == 2


def test_baselines_start_where_the_gradient_is_finite():
    def find_starts(threshold):
        def log_density(x):
            return jnp.where(x[0] > threshold, jnp.sqrt(x[0] - threshold), 0.0)

        fallbacks = jnp.full((8, 1), 7.0)
        return _find_starts(jax.random.key(0), log_density, fallbacks, has_gradient=True)

    assert np.all(abs(find_starts(1.5) - 1.75) < 0.25)
    assert np.all(find_starts(5.0) == 7)


def test_divergences_and_evaluations_inside_a_gibbs_state_are_counted():
    def model():
        numpyro.sample("stiff", dist.Normal(0.0, 1e-3))
        numpyro.sample("free", dist.Normal())

    inner = HMC(model, num_steps=3, trajectory_length=None, adapt_step_size=False)
    kernel = HMCGibbs(inner, lambda rng_key, **_: {"free": jax.random.normal(rng_key)}, ["free"])
    task = baselines.SamplingTask(None, jnp.zeros((1, 2)), num_warmup=10, num_samples=20)
    result = baselines.run_kernel(jax.random.key(0), kernel, task, ((), {}))
    assert (result.divergences, result.evaluations) == (20, 3 * 30)


def test_only_what_jax_reports_as_compilation_counts_as_such(monkeypatch):
    clock = iter([0.0, 10.0])
    result = baselines.SamplerResult()

    def warm_up():
        event = "/jax/core/compile/backend_compile_duration"
        jax.monitoring.record_event_duration_secs(event, 3.0)

    monkeypatch.setattr(baselines, "time", type("Clock", (), {"perf_counter": clock.__next__}))
    result.time_eager("warmup", warm_up)
    assert result.seconds == {"compile": 3, "warmup": 7, "sampling": 0}
