"""Default warm-up on targets with known answers, given no hint of where the mass lies."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import assert_distribution, assert_evidence, assert_mean
from jax.nn import logsumexp
from jax.scipy.stats import cauchy, norm
from scipy import integrate, linalg, stats

import numpyro_sb as sb
from numpyro_sb.infer.run import Run


def draw_samples(log_density, dim, count=4000, **options):
    run = sb.sample(jax.random.key(0), log_density, jnp.zeros(dim), num_samples=count, **options)
    return run, np.asarray(run.get_samples(), float)


def test_extreme_scales_and_correlation_with_a_flat_prior():
    rho = 0.99999

    def log_density(x):
        a, b = (x[0] - 3e5) / 1e5, (x[1] - 2e-5) / 1e-5
        return norm.logpdf(a) + norm.logpdf(b, rho * a, np.sqrt(1 - rho**2))

    run, x = draw_samples(log_density, 2)
    a, b = (x[:, 0] - 3e5) / 1e5, (x[:, 1] - 2e-5) / 1e-5
    assert_distribution(a, stats.norm())
    assert_distribution((b - rho * a) / np.sqrt(1 - rho**2), stats.norm())
    assert_evidence(run, 0.0)


@pytest.mark.parametrize("unit", [1e-3, 1e3])
def test_unequal_modes_have_their_weights_and_a_minor_one_is_dropped(unit):
    weights = np.array([0.6, 0.3, 0.1, 1e-12])
    means = unit * np.array([[1, 0, 1], [-1, 1, 0], [0, -1, -1], [2, 2, 2]])
    widths = unit * np.array(
        [[0.03, 0.06, 0.04], [0.1, 0.05, 0.08], [0.05, 0.05, 0.1], [0.1, 0.1, 0.1]]
    )

    def terms(x):
        return np.log(weights) + norm.logpdf(x[..., None, :], means, widths).sum(-1)

    run, x = draw_samples(lambda x: logsumexp(terms(x)), 3, num_chains=2)
    for chain in np.split(x, 2):
        assert_mean(np.asarray(terms(chain)).argmax(1)[:, None] == np.arange(3), weights[:3])
    assert_evidence(run, 0.0)
    diagnosis = sb.diagnose(run)
    assert diagnosis.ok
    assert diagnosis.modes.tolist() == [3, 3]


def test_a_funnel():
    run, x = draw_samples(
        lambda x: norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jnp.exp(x[0] / 2)).sum(), 10
    )
    assert_distribution(x[:, 0], stats.norm(0, 3))
    assert_distribution(x[:, 1] * np.exp(-x[:, 0] / 2), stats.norm())
    assert_evidence(run, 0.0)


@pytest.mark.slow
def test_a_curved_ridge_beside_a_cauchy_tail():
    run, x = draw_samples(
        lambda x: norm.logpdf(x[0], 0, 2) + norm.logpdf(x[1], x[0] ** 2, 0.3) + cauchy.logpdf(x[2]),
        3,
    )
    assert_distribution(x[:, 0], stats.norm(0, 2))
    assert_distribution(x[:, 2], stats.cauchy())
    assert_evidence(run, 0.0)


@pytest.mark.slow
def test_more_modes_than_a_mixture_holds_are_annealed_whatever_their_axes():
    wells, axes = 9, np.linalg.qr(np.random.default_rng(0).normal(size=(9, 9)))[0]

    def well(x):
        return -(x**4) + 6 * x**2 + 0.25 * x

    run, x = draw_samples(lambda x: well(x @ axes).sum(), wells, 2000)
    total, right = (integrate.quad(lambda x: np.exp(well(x)), low, 5)[0] for low in (-5, 0))
    assert_mean(x @ axes > 0, right / total)
    assert assert_evidence(run, wells * np.log(total)).method == "annealed bridge sampling"


def test_many_skewed_coordinates():
    run, x = draw_samples(lambda x: jnp.sum(2 * x - jnp.exp(x)), 300, 1500)
    assert_mean(np.exp(x).mean(1), 2.0)
    assert_distribution(np.exp(x[:, 7]), stats.gamma(2))
    assert_evidence(run, 0.0, 0.1)


@pytest.mark.slow
def test_a_long_centred_random_walk_of_unknown_step():
    length, rng = 1100, np.random.default_rng(0)
    y = np.cumsum(0.2 * rng.normal(size=length)) + rng.normal(size=length)

    def log_density(x):
        steps = jnp.diff(x["level"], prepend=0.0)
        prior = norm.logpdf(x["log_step"], -1) + norm.logpdf(steps, 0, jnp.exp(x["log_step"])).sum()
        return prior + norm.logpdf(y, x["level"]).sum()

    # Given the step, y is Gaussian.
    spectrum, axes = np.linalg.eigh(np.minimum.outer(*[np.arange(1.0, length + 1)] * 2))
    grid = np.linspace(-4, 0, 2001)
    variance = np.exp(2 * grid)[:, None] * spectrum + 1
    log_joint = stats.norm.logpdf(grid, -1) + stats.norm.logpdf(y @ axes, 0, variance**0.5).sum(1)
    weights = np.exp(log_joint - logsumexp(log_joint))

    example = {"level": np.zeros(length), "log_step": 0.0}
    run = sb.sample(jax.random.key(0), log_density, example, num_samples=1500)
    draws = run.get_samples()
    for level in (0.1, 0.5, 0.9):
        assert_mean(draws["log_step"] < np.interp(level, weights.cumsum(), grid), level)
    smoothed = axes @ (weights @ (1 - 1 / variance) * (y @ axes))
    assert_mean(draws["level"][:, ::60], smoothed[::60])
    assert_evidence(run, logsumexp(log_joint) + np.log(grid[1] - grid[0]), 0.1)
    # Without the conditional map, this is in the hundreds.
    assert sb.diagnose(run).stats.gradient_evaluations < 20 * 1500


@pytest.mark.slow
def test_crossed_effects_centred_and_not_with_a_scale_near_zero():
    rng, sizes = np.random.default_rng(0), (8, 14)
    rows, columns = (np.eye(size)[rng.integers(size, size=90)] for size in sizes)
    y = 1 + rows @ rng.normal(0, 0.1, 8) + columns @ rng.normal(0, 1, 14) + rng.normal(0, 0.5, 90)

    def log_density(x):
        scales = jnp.exp(x["log_scales"])
        prior = jnp.sum(norm.logpdf(scales) + np.log(2) + x["log_scales"])
        prior += norm.logpdf(x["rows"], 0, scales[0]).sum() + norm.logpdf(x["z"]).sum()
        fit = x["mean"] + rows @ x["rows"] + columns @ x["z"] * scales[1]
        return prior + norm.logpdf(x["mean"], 0, 5) + norm.logpdf(y, fit, 0.5).sum()

    # Given the scales, y is Gaussian.
    grids = np.linspace(-12, 1, 131), np.linspace(-1.5, 1.5, 31)
    log_joint = sum(np.ix_(*(stats.halfnorm.logpdf(np.exp(grid)) + grid for grid in grids)))
    for index in np.ndindex(log_joint.shape):
        first, second = (np.exp(2 * grid[i]) for grid, i in zip(grids, index, strict=True))
        covariance = 25 + first * rows @ rows.T + second * columns @ columns.T + np.eye(90) / 4
        root = np.linalg.cholesky(covariance)
        log_joint[index] += (
            stats.norm.logpdf(np.linalg.solve(root, y)).sum() - np.log(root.diagonal()).sum()
        )
    below = np.exp(log_joint - logsumexp(log_joint)).sum(1).cumsum()

    example = {"log_scales": np.zeros(2), "mean": 0.0, "rows": np.zeros(8), "z": np.zeros(14)}
    run = sb.sample(jax.random.key(0), log_density, example, num_samples=4000, num_chains=2)
    for chain in run.get_samples(group_by_chain=True)["log_scales"]:
        for level in (0.03, 0.1, 0.5, 0.9):
            assert_mean(chain[:, 0] < np.interp(level, below, grids[0] + 0.05), level)
    assert_evidence(run, logsumexp(log_joint) + 2 * np.log(0.1))
    # Without the conditional map, this is in the tens.
    spent = sb.diagnose(run).stats
    assert np.all(spent.gradient_evaluations + spent.density_evaluations < 8 * 4000)


@pytest.mark.parametrize(
    "kind", [pytest.param("regression", marks=pytest.mark.slow), "random walk"]
)
def test_many_centred_effects_whose_scale_may_be_zero(kind):
    count, rng = 150, np.random.default_rng(1)
    design = rng.normal(size=(count, 8)) * (kind == "regression")
    root = np.eye(count) if kind == "regression" else np.tri(count) / 10
    y = design @ rng.normal(size=8) + 0.2 * root @ rng.normal(size=count) + rng.normal(size=count)

    def log_density(x):
        scale, z = jnp.exp(x["log_scale"]), np.linalg.inv(root) @ (x["effects"] - design @ x["b"])
        prior = norm.logpdf(scale) + x["log_scale"] + norm.logpdf(x["b"]).sum()
        return prior + norm.logpdf(z, 0, scale).sum() + norm.logpdf(y, x["effects"]).sum()

    # Given the scale, y is Gaussian.
    spectrum, axes = linalg.eigh(root @ root.T, np.eye(count) + design @ design.T)
    grid = np.linspace(-14, 2, 4001)
    spreads = np.sqrt(np.exp(2 * grid)[:, None] * spectrum + 1)
    log_joint = stats.norm.logpdf(np.exp(grid)) + grid
    log_joint += stats.norm.logpdf(y @ axes, 0, spreads).sum(1)
    below = np.exp(log_joint - logsumexp(log_joint)).cumsum()

    example = {"b": np.zeros(8), "effects": np.zeros(count), "log_scale": 0.0}
    run = sb.sample(jax.random.key(0), log_density, example, num_samples=8000)
    for level in (0.01, 0.05, 0.5, 0.95):
        assert_mean(run.get_samples()["log_scale"] < np.interp(level, below, grid), level)
    assert not sb.diagnose(run).problems


def two_modes(x, xp=jnp):
    return xp.logaddexp(
        np.log(0.25) - xp.sum((x - 4) ** 2) / 2, np.log(0.75) - xp.sum((x + 4) ** 2) / 2
    )


def by_callback(x):
    like = jax.ShapeDtypeStruct((), x.dtype)

    def rows(x):
        return np.apply_along_axis(two_modes, -1, np.asarray(x), np).astype(like.dtype)

    return jax.pure_callback(rows, like, x, vmap_method="expand_dims")


def by_while_loop(x):
    return jax.lax.while_loop(
        lambda c: c[0] < 2, lambda c: (c[0] + 1, c[1] + two_modes(x) / 2), (0, 0.0)
    )[1]


@pytest.mark.parametrize("log_density", [by_callback, by_while_loop])
def test_densities_that_reverse_mode_cannot_differentiate(log_density):
    run, x = draw_samples(log_density, 2)
    assert_mean(x[:, 0] > 0, 0.25)
    assert_distribution(np.abs(x[:, 1]), stats.norm(4))
    assert_evidence(run, np.log(2 * np.pi))


@pytest.mark.parametrize("use_gradient", [True, False])
def test_a_step_function(use_gradient):
    def log_density(x):
        return jnp.where(jnp.all((x > 2) & (x < 4)), jnp.log(1.0 + 2 * (x[0] > 3)), -jnp.inf)

    run, x = draw_samples(log_density, 2, use_gradient=use_gradient)
    assert_mean(x[:, 0] > 3, 0.75)
    assert_distribution(x[:, 1], stats.uniform(2, 2))
    assert_evidence(run, np.log(8))


def test_warm_up_scales_with_its_length_and_a_short_one_is_flagged():
    with pytest.warns(sb.SamplingWarning, match="too short"):
        short = draw_samples(two_modes, 2, num_warmup=10)[0]
    assert not sb.diagnose(short).ok
    spent = [
        Run.from_result(run).chains[0].report.evaluation_count
        for run in (
            short,
            draw_samples(two_modes, 2)[0],
            draw_samples(two_modes, 2, num_warmup=4000)[0],
        )
    ]
    assert spent[0] < spent[1] < spent[2]
