"""The sampler evaluates exactly the model that the user wrote, as it was when the run began."""

import gc
import threading
import warnings
from functools import partial

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
import optimistix
import pytest
from checks import assert_distribution, assert_evidence, assert_mean, run_mcmc
from numpyro import sample
from numpyro.contrib.control_flow import scan
from numpyro.infer import MCMC, NUTS, init_to_feasible, init_to_median, init_to_value
from scipy import stats

import numpyro_sb as sb
from numpyro_sb.adaptation import adapt
from numpyro_sb.adaptation.evaluator import evaluate_batch
from numpyro_sb.infer.warmup import draw_start_pool, get_start_functions

pytestmark = pytest.mark.usefixtures("float32")


def evaluate_model(model, points, *args):
    """The log density and gradient that the sampler sees, at columns of unconstrained points."""
    target = sb.SchrodingerFollmer(model).trace_target((args, {}))
    with jax.enable_x64(target.use_x64):
        return jax.device_get(evaluate_batch(target.density, np.array(points, float, ndmin=2)))


def test_a_run_keeps_its_model_and_data_after_they_change():
    settings, y, runs = {"width": 1.0}, np.array([0.5]), []

    def model(y):
        sample("y", dist.Normal(sample("mu", dist.Normal(0.0, settings["width"]))), obs=y)

    kernel = sb.SchrodingerFollmer(model)
    for settings["width"], y[0] in (1.0, 0.5), (100.0, 3.0):
        runs.append(run_mcmc(None, y, kernel=kernel))
    settings["width"], y[0] = 0.01, -40.0
    for mcmc, width, value in zip(runs, (1, 100), (0.5, 3.0), strict=True):
        assert_mean(mcmc.get_samples()["mu"], value / (1 + width**-2.0))
        assert_evidence(mcmc, stats.norm(0, np.hypot(1, width)).logpdf(value))
        data = sb.to_arviz(mcmc)
        assert data.observed_data["y"].item() == value
        np.testing.assert_allclose(
            data.log_likelihood["y"][0, :, 0],
            stats.norm(value).logpdf(mcmc.get_samples()["mu"]),
            atol=1e-4,
        )


def test_one_mcmc_run_again_sees_the_data_that_its_model_now_closes_over():
    y = np.zeros(1)
    mcmc = MCMC(
        sb.SchrodingerFollmer(lambda: sample("y", dist.Normal(sample("mu", dist.Normal())), obs=y)),
        num_warmup=1000,
        num_samples=2000,
    )
    mcmc.progress_bar = True  # with the bar on, MCMC keeps its compiled step
    for y[0] in 0.0, 3.0:
        mcmc.run(jax.random.key(0))
        assert_mean(mcmc.get_samples()["mu"], y[0] / 2)


def test_numpy_integers_keep_their_64_bits():
    income = np.arange(40_000, 120_000, 2_000)

    def model(income):
        sample("y", dist.Normal(sample("b", dist.Normal()) * (income**2 / 1e10)), obs=0.0)

    expected = stats.norm.logpdf(2.0) + stats.norm.logpdf(2.0 * income**2 / 1e10).sum()
    np.testing.assert_allclose(evaluate_model(model, 2.0, income)[0], expected)


@pytest.mark.parametrize("mode", ["jvp", "vjp"])
def test_a_custom_derivative_may_close_over_a_computed_value(mode):
    def model(y):
        centred = jnp.asarray(y) - jnp.mean(y)
        misfit = {"jvp": jax.custom_jvp, "vjp": jax.custom_vjp}[mode](
            lambda mu: jnp.sum((centred - mu) ** 2) / 2
        )
        if mode == "jvp":
            misfit.defjvp(lambda mu, step: (misfit(*mu), jnp.sum((mu[0] - centred) * step[0])))
        else:
            misfit.defvjp(lambda mu: (misfit(mu), mu), lambda mu, scale: (scale * (mu - centred),))
        numpyro.factor("fit", -misfit(sample("mu", dist.Normal().expand([3]))))

    np.testing.assert_allclose(
        evaluate_model(model, np.ones((3, 2)), jnp.arange(3.0))[1][:, 0], [-3, -2, -1]
    )


def test_adaptive_solvers_and_runtime_checks_are_batched():
    def model():
        rate = sample("rate", dist.Normal())
        rate = eqx.error_if(rate, jnp.isnan(rate), "rate is NaN")
        controller, term = (
            diffrax.PIDController(1e-8, 1e-8),
            diffrax.ODETerm(lambda t, y, rate: rate * y),
        )
        end = diffrax.diffeqsolve(
            term, diffrax.Tsit5(), 0.0, 1.0, None, 1.0, rate, stepsize_controller=controller
        ).ys[0]
        root = optimistix.root_find(
            lambda x, end: x**2 - end, optimistix.Newton(1e-9, 1e-9), 1.0, end
        ).value
        numpyro.factor("fit", jnp.log(root))

    rates = np.linspace(-1, 1, 4)
    np.testing.assert_allclose(evaluate_model(model, rates)[1][0], 0.5 - rates, atol=1e-5)


def test_a_runtime_check_that_never_fires_lets_a_run_finish():
    def model():
        x = sample("x", dist.Normal())
        sample("y", dist.Normal(eqx.error_if(x, jnp.isnan(x), "x is NaN")), obs=1.0)

    assert_distribution(run_mcmc(model).get_samples()["x"], stats.norm(0.5, 0.5**0.5))


def initialize_site(site):
    return (
        jnp.full(site["fn"].shape(), 7.0)
        if site["type"] == "sample" and not site["is_observed"]
        else None
    )


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        (initialize_site, 7),
        (lambda: initialize_site, 7),
        (partial(initialize_site), 7),
        (init_to_value(values={"x": 7.0}), 7),
        (init_to_feasible, 0),
        (init_to_median, 5),
    ],
)
def test_every_form_of_init_strategy_gives_the_first_start(strategy, expected):
    kernel = sb.SchrodingerFollmer(
        lambda: sample("x", dist.Normal(5.0, 0.001)), init_strategy=strategy
    )
    target, radius = kernel.trace_target(((), {})), kernel.init_strategy.keywords.get("radius", 2)
    with jax.enable_x64():
        pool = draw_start_pool(get_start_functions(target), 1, radius, np.zeros(2, np.uint32), None)
    assert abs(float(np.asarray(pool)[0, 0]) - expected) < 0.01


@pytest.mark.parametrize("uses_scan", [False, True])
def test_missing_values_by_obs_mask(uses_scan):
    y, is_seen = np.random.default_rng(0).normal(size=30).cumsum(), np.arange(30) % 7 > 0

    def model():
        def step(previous, row):
            level = sample("level", dist.Normal(previous))
            sample("y", dist.Normal(level), obs=row[0], obs_mask=row[1])
            return level, None

        if uses_scan:
            return scan(step, 0.0, (y, is_seen))
        level = sample("level", dist.GaussianRandomWalk(1.0, 30))
        with numpyro.plate("row", 30):
            return sample("y", dist.Normal(level), obs=y, obs_mask=is_seen)

    prior = np.minimum.outer(np.arange(1, 31), np.arange(1, 31))
    marginal, mcmc = prior[is_seen][:, is_seen] + np.eye(is_seen.sum()), run_mcmc(model)
    expected = prior[:, is_seen] @ np.linalg.solve(marginal, y[is_seen])
    assert_mean(mcmc.get_samples()["level"], expected)
    assert_mean(np.asarray(mcmc.get_samples()["y"])[:, ~is_seen], expected[~is_seen])
    assert assert_evidence(
        mcmc, stats.multivariate_normal(cov=marginal).logpdf(y[is_seen])
    ).is_evidence


def test_a_deterministic_site_that_reads_an_enumerated_one_is_left_out():
    def model():
        weight = numpyro.deterministic("twice", 2 * sample("weight", dist.Uniform())) / 2
        with numpyro.plate("row", 4):
            group = sample("group", dist.Bernoulli(weight), infer={"enumerate": "parallel"})
            sample("y", dist.Normal(numpyro.deterministic("loc", 10.0 * group)), obs=np.arange(4.0))

    assert set(sb.SchrodingerFollmer(model).postprocess_fn((), {})({"weight": 0.0})) == {
        "weight",
        "twice",
    }


def test_a_model_with_no_free_coordinate_returns_its_draws():
    def model():
        numpyro.deterministic("sum", sample("x", dist.Dirichlet(np.ones(1))).sum() + 1)
        sample("y", dist.Normal(), obs=1.0)

    mcmc = run_mcmc(model, num_samples=100)
    np.testing.assert_array_equal(mcmc.get_samples()["sum"], np.full(100, 2.0))
    assert_evidence(mcmc, stats.norm.logpdf(1))


@pytest.mark.parametrize("to_array", [np.asarray, jnp.asarray])
def test_large_counts_are_exact_in_float32(to_array):
    trials, successes, counts = to_array(3_000_000), to_array(1_200_000), to_array([15, 25])

    def model():
        sample("k", dist.Binomial(trials, sample("p", dist.Uniform())), obs=successes)
        sample(
            "counts",
            dist.NegativeBinomial2(20.0, jnp.exp(sample("r", dist.Normal(18.0)))),
            obs=counts,
        )

    expected = (
        stats.binom(3_000_000, 0.4).logpmf(1_200_000)
        + np.log(0.24)
        + stats.norm.logpdf(0)
        + stats.poisson(20).logpmf([15, 25]).sum()
    )
    np.testing.assert_allclose(
        evaluate_model(model, [[np.log(0.4 / 0.6)], [18.0]])[0], expected, atol=1e-4
    )


def test_a_truncated_normal_is_exact_far_outside_its_interval_in_float32():
    def model():
        sample(
            "y",
            dist.TruncatedNormal(sample("loc", dist.Normal(0.0, 5.0)), 1.0, low=0.0, high=3.0),
            obs=0.3,
        )

    locs = np.array([-6.0, -5.0, 8.0, 9.0])
    expected = stats.norm(0, 5).logpdf(locs) + stats.truncnorm(-locs, 3 - locs, locs).logpdf(0.3)
    np.testing.assert_allclose(evaluate_model(model, locs)[0], expected, atol=1e-4)


def test_mass_close_to_a_bound_keeps_its_evidence_and_the_draws_keep_their_type():
    mcmc = run_mcmc(
        lambda: sample("k", dist.Binomial(20, sample("p", dist.Beta(0.3, 0.3))), obs=20)
    )
    assert mcmc.get_samples()["p"].dtype == np.float32
    assert_evidence(mcmc, stats.betabinom(20, 0.3, 0.3).logpmf(20))


def test_a_model_that_insists_on_float32_gets_it_and_so_does_a_user_who_asks():
    def model():
        x = sample("x", dist.Normal())
        numpyro.factor(
            "fit", jax.lax.scan(lambda total, _: (total - x**2, None), jnp.float32(0), length=2)[0]
        )

    assert not sb.SchrodingerFollmer(model).trace_target(((), {})).use_x64
    mcmc = run_mcmc(
        None, kernel=sb.SchrodingerFollmer(lambda: sample("x", dist.Gumbel()), use_float64=False)
    )
    assert not mcmc.last_state.target.use_x64
    assert_distribution(mcmc.get_samples()["x"], stats.gumbel_r())


def test_nuts_and_this_kernel_share_the_numpy_arrays_that_jax_has_converted():
    first, second = np.arange(2.0), np.arange(3.0)
    compute_misfit = jax.jit(lambda x: jnp.sum((x - first) ** 2))

    def model():
        x = sample("x", dist.Normal())
        numpyro.factor("fit", -compute_misfit(x) - jnp.sum((x - second) ** 2))

    for _ in range(2):
        nuts = MCMC(NUTS(model), num_warmup=1, num_samples=1, progress_bar=False)
        nuts.run(jax.random.key(0))
        np.testing.assert_allclose(evaluate_model(model, 0.0)[1], 8)


@pytest.mark.slow
def test_the_euler_kernel_runs_on_20000_rows():
    y = np.random.default_rng(0).normal(1.0, 1.0, 20_000)
    kernel = sb.SchrodingerFollmer(
        lambda: sample("y", dist.Normal(sample("mu", dist.Normal(0.0, 10.0))), obs=y),
        method="euler",
        num_steps=2,
        num_draws=8,
    )
    assert_mean(run_mcmc(None, kernel=kernel, num_samples=1000).get_samples()["mu"], y.mean())


def model_normal():
    sample("x", dist.Normal())


def test_a_warning_that_is_made_an_error_keeps_its_type():
    with (
        warnings.catch_warnings(action="error", category=sb.SamplingWarning),
        pytest.raises(sb.SamplingWarning, match="num_warmup=10"),
    ):
        run_mcmc(model_normal, num_warmup=10)


@pytest.mark.parametrize("is_traced", [False, True])
def test_an_interrupted_warm_up_leaks_no_thread(monkeypatch, is_traced):
    def interrupt(*_):
        raise ZeroDivisionError if is_traced else KeyboardInterrupt

    monkeypatch.setattr(adapt, "tune_sweep", interrupt)
    initialize = partial(sb.SchrodingerFollmer(model_normal).init, num_warmup=1000)
    with pytest.raises(jax.errors.JaxRuntimeError if is_traced else KeyboardInterrupt):
        jax.block_until_ready((jax.jit(initialize) if is_traced else initialize)(jax.random.key(0)))
    gc.collect()
    for thread in threading.enumerate():
        if "numpyro_sb" in thread.name:
            thread.join(5)
            assert not thread.is_alive()


def test_data_that_repeat_an_array_are_told_apart():
    def model(first, second, third):
        sample("x", dist.Normal(first + 2 * second + 4 * third))

    kernel, zeros, fives = sb.SchrodingerFollmer(model), np.zeros(3), np.full(3, 5.0)
    targets = [kernel.trace_target(((zeros, fives, last), {})) for last in (zeros, fives)]
    assert targets[0] != targets[1]


@pytest.mark.usefixtures("float32")
def test_a_model_with_a_fixed_key_keeps_its_random_numbers():
    def model():
        sample("x", dist.Normal(jax.random.normal(jax.random.key(0), (3,))))

    density = sb.SchrodingerFollmer(model).trace_target(((), {})).density
    gradient = density.value_and_gradient(jnp.zeros(3))[1]
    np.testing.assert_allclose(gradient, jax.random.normal(jax.random.key(0), (3,)), 1e-6)
