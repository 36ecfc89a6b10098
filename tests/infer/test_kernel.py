"""What MCMC expects of a kernel."""

import pickle
import subprocess
import sys

import arviz as az
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import assert_distribution, assert_evidence, run_mcmc
from numpyro.infer import MCMC, init_to_median, init_to_value
from numpyro.infer.util import ParamInfo
from scipy import stats

import numpyro_sb as sb
from numpyro_sb.infer.chain_result import read_chains

Y = np.random.default_rng(0).normal(2.0, 1.0, 20)


def model(y):
    mean = numpyro.sample("mean", dist.Normal(0.0, 3.0))
    numpyro.sample("matrix", dist.LogNormal(jnp.zeros((2, 2)), 0.5).to_event(2))
    numpyro.deterministic("double", 2 * mean)
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(mean), obs=y)


def posterior(y):
    return stats.norm(y.sum() / (len(y) + 1 / 9), (len(y) + 1 / 9) ** -0.5)


def evidence(y):
    return stats.multivariate_normal(cov=np.eye(len(y)) + 9).logpdf(y)


def assert_right(mcmc, y=Y):
    draws = mcmc.get_samples()
    assert_distribution(draws["mean"], posterior(y))
    assert_distribution(draws["matrix"][:, 1, 0], stats.lognorm(0.5))
    np.testing.assert_allclose(draws["double"], 2 * draws["mean"])


def new_mcmc(bar=True, **options):
    mcmc = MCMC(
        sb.SchrodingerFollmer(model),
        **{"num_warmup": 300, "num_samples": 1500} | options,
        progress_bar=False,
    )
    mcmc.progress_bar = bar  # MCMC turns it off under CI and xdist
    return mcmc


@pytest.fixture(scope="module")
def finished():
    mcmc = new_mcmc(num_chains=2, chain_method="sequential")
    fields = "potential_energy", "accept_prob", "num_steps", "num_moves", "log_weight", "z.matrix"
    mcmc.run(jax.random.key(0), Y, extra_fields=fields)
    return mcmc


@pytest.mark.parametrize(
    "method",
    ["sequential", "vectorized", "parallel", pytest.param(jax.vmap, marks=pytest.mark.slow)],
)
def test_each_chain_method_runs_twice(method, request):
    mcmc, firsts = new_mcmc(bar=not callable(method), num_chains=2, chain_method=method), []
    for key in (jax.random.key(0), jax.random.PRNGKey(1)):
        mcmc.run(key, Y)
        assert_right(mcmc)
        if method == "sequential" and not firsts:  # A seed fixes the draws.
            same = request.getfixturevalue("finished").get_samples()
            np.testing.assert_array_equal(mcmc.get_samples()["mean"], same["mean"])
        firsts += mcmc.get_samples(group_by_chain=True)["mean"][:, 0].tolist()
    assert len(set(firsts)) == 4
    assert_evidence(mcmc, evidence(Y))


def test_extra_fields_describe_their_draws(finished):
    draws, fields = finished.get_samples(), finished.get_extra_fields()
    np.testing.assert_allclose(np.exp(fields["z.matrix"]), draws["matrix"])
    log_joint = stats.norm(0, 3).logpdf(draws["mean"]) + stats.norm(draws["mean"][:, None]).logpdf(
        Y
    ).sum(1)
    log_joint += stats.norm(0, 0.5).logpdf(fields["z.matrix"]).sum((1, 2))
    np.testing.assert_allclose(-fields["potential_energy"], log_joint, atol=1e-9)
    assert 0.8 < fields["accept_prob"].mean() <= 1
    assert not fields["diverging"].any()
    assert np.all(fields["num_steps"] >= np.maximum(fields["num_moves"], 1))


def test_a_run_reports_log_h_its_acceptance_rates_and_its_evaluations(finished):
    report = sb.diagnose(finished).stats
    np.testing.assert_allclose(report.log_h, evidence(Y), atol=0.03)  # 8 standard errors
    assert np.all(report.acceptance_rates["independence"] > 0.8)
    assert np.isnan(report.acceptance_rates["tempered_transition"]).all()
    assert np.all(report.density_evaluations >= 1500)


def test_summaries(finished, capsys):
    finished.print_summary()
    printed = capsys.readouterr().out
    assert "matrix[1,1]" in printed
    assert "double" not in printed
    assert "Number of divergences: 0" in printed
    assert az.from_numpyro(finished).posterior["matrix"].shape == (2, 1500, 2, 2)


def test_warmup_then_run_then_resume(capsys):
    mcmc = new_mcmc(thinning=2, num_samples=3000)
    mcmc.warmup(jax.random.key(0), Y, collect_warmup=True)
    assert mcmc.get_samples()["mean"].shape == (150,)
    assert "modes found: 1" in capsys.readouterr().err
    with pytest.raises(ValueError, match="no draws yet"):
        sb.log_evidence(mcmc)
    mcmc.run(jax.random.key(1), Y)
    assert_right(mcmc)
    mcmc.post_warmup_state, seen = mcmc.last_state, [mcmc.get_samples()["mean"]]
    for key in (jax.random.key(2), jax.random.key(3), mcmc.last_state.rng_key):
        mcmc.run(key, Y)
        assert_right(mcmc)
        seen.append(mcmc.get_samples()["mean"])
    # A walker that stays put repeats its last draw, but no block is handed out twice.
    assert all(len(np.intersect1d(a, b)) < 20 for i, a in enumerate(seen) for b in seen[:i])


def test_paths_end_at_the_draws_and_respect_constraints(finished):
    few = sb.paths(jax.random.key(0), finished, num_paths=50)
    matrix, kept = few["matrix"], np.linspace(0, 2999, 50).round().astype(int)
    assert matrix.shape == (50, 51, 2, 2)
    assert np.all(matrix > 0)
    np.testing.assert_allclose(matrix[:, 0], 1)
    np.testing.assert_allclose(matrix[:, -1], finished.get_samples()["matrix"][kept])
    assert len(sb.plots.paths(few, sites=["mean"]).axes) == 2


def test_initial_values_may_be_those_of_initialize_model(finished):
    info = ParamInfo({"mean": 0.0, "matrix": jnp.zeros((2, 2))}, 0.0, None)
    state = jax.eval_shape(lambda: finished.sampler.init(jax.random.key(0), 300, info, (Y,)))
    assert state.target.config.dim == 5


def test_a_run_resumed_with_its_own_key_is_the_uninterrupted_one():
    mcmc = new_mcmc(num_samples=10)
    mcmc.run(jax.random.key(0), Y)
    expected = mcmc.get_samples()["mean"]
    mcmc.warmup(jax.random.key(0), Y)
    mcmc.run(mcmc.last_state.rng_key, Y)
    np.testing.assert_array_equal(mcmc.get_samples()["mean"], expected)


def test_a_warm_start_takes_fewer_evaluations_and_needs_the_same_sites(finished):
    kernel = sb.SchrodingerFollmer(model, warm_start=finished)
    (warm,) = read_chains(kernel.init(jax.random.key(0), 300, model_args=(Y + 5,)))
    assert (
        warm.report.evaluation_count < read_chains(finished.last_state)[0].report.evaluation_count
    )
    assert_distribution(
        warm.reference.draw_latent(np.random.default_rng(0), 500)[-1], posterior(Y + 5)
    )
    with pytest.raises(ValueError, match="`warm_start` has latent sites of shapes"):
        sb.sample(jax.random.key(0), jnp.sum, np.zeros(5), num_samples=9, warm_start=finished)
    with pytest.raises(ValueError, match="has not run"):
        sb.SchrodingerFollmer(model, warm_start=new_mcmc())
    with pytest.raises(TypeError, match="not dict"):
        sb.SchrodingerFollmer(model, warm_start=finished.get_samples())


def test_the_warnings_of_nuts_about_a_model():
    def draw_coin():
        numpyro.sample("coin", dist.Bernoulli(0.5))

    with pytest.warns(FutureWarning, match="enumerated sites"):
        sb.SchrodingerFollmer(draw_coin).structure(((), {}), None)
    substituted = numpyro.handlers.substitute(model, {"mean": 1.0})
    with pytest.warns(UserWarning, match="skipping initialization"):
        sb.SchrodingerFollmer(substituted).structure(((Y,), {}), None)


@pytest.mark.parametrize(
    "options", [{}, {"jit_model_args": True, "num_chains": 2, "chain_method": "vectorized"}]
)
def test_a_run_on_other_data_than_warm_up_saw_is_refitted(options):
    mcmc = new_mcmc(**options)
    mcmc.warmup(jax.random.key(0), Y)
    mcmc.run(jax.random.key(1), Y + 5)
    assert_right(mcmc, Y + 5)
    assert_evidence(mcmc, evidence(Y + 5))


@pytest.mark.parametrize("count", [8, pytest.param(50, marks=pytest.mark.slow)])
def test_many_data_sets_compile_once(caplog, count):
    mcmc = new_mcmc(jit_model_args=True, num_warmup=100, num_samples=1000)
    for index, y in enumerate(
        np.random.default_rng(1).normal(np.arange(count)[:, None], 1, (count, 20))
    ):
        with jax.log_compiles(index > 0):
            mcmc.run(jax.random.key(index), y)
        assert_distribution(
            np.asarray(mcmc.get_samples(group_by_chain=True)["mean"])[0], posterior(y)
        )
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_a_pickled_run_resumes_in_a_new_process(finished, tmp_path):
    path = tmp_path / "run.pickle"
    # The new process finds the model by the name under which this module was imported.
    script = f"""
import importlib.util, pickle, sys, jax, numpyro_sb as sb
jax.config.update("jax_enable_x64", True)
sys.path[:0] = {sys.path!r}
spec = importlib.util.spec_from_file_location({__name__!r}, {__file__!r})
tests = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(tests)
mcmc = pickle.load(open({str(path)!r}, "rb"))
tests.assert_evidence(mcmc, tests.evidence(tests.Y))
mcmc.post_warmup_state = mcmc.last_state
mcmc.run(jax.random.key(1), tests.Y)
tests.assert_right(mcmc)
"""
    path.write_bytes(pickle.dumps(finished))
    subprocess.run([sys.executable, "-c", script], check=True, capture_output=True)


def hidden_spike():
    """Only a start within a thousandth of 123 finds anything."""
    x = numpyro.sample("x", dist.Normal(0.0, 1.0).mask(False))
    numpyro.factor(
        "spike", jnp.where(jnp.abs(x - 123) < 1e-3, -0.5 * ((x - 123) / 1e-4) ** 2, -jnp.inf)
    )


def test_initial_values_are_searched_from():
    by_strategy = sb.SchrodingerFollmer(
        hidden_spike, init_strategy=init_to_value(values={"x": 123.0})
    )
    for mcmc in (
        run_mcmc(None, kernel=by_strategy),
        run_mcmc(hidden_spike, init_params={"x": 123.0}),
    ):
        assert_distribution(mcmc.get_samples()["x"], stats.norm(123, 1e-4))


def test_single_precision_forward_mode_and_another_strategy(float32):
    kernel = sb.SchrodingerFollmer(
        model, init_strategy=init_to_median, forward_mode_differentiation=True
    )
    mcmc = run_mcmc(None, Y.astype(np.float32), kernel=kernel)
    assert mcmc.get_samples()["mean"].dtype == np.float32
    assert_right(mcmc)
    assert_evidence(mcmc, evidence(Y))


def test_a_potential_over_a_pytree():
    def potential(z):
        return -dist.Gumbel().log_prob(z[0]) - dist.StudentT(3.0).log_prob(z[1]["b"]).sum()

    kernel = sb.SchrodingerFollmer(potential_fn=potential)
    mcmc = run_mcmc(None, kernel=kernel, init_params=(0, {"b": jnp.zeros(6)}))
    assert_distribution(mcmc.get_samples()[0], stats.gumbel_r())
    assert_distribution(mcmc.get_samples()[1]["b"][:, 1], stats.t(3))
