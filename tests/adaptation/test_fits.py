"""The parts of warm-up, on bare densities whose structure is known."""

import jax.numpy as jnp
import numpy as np
import pytest
from checks import make_evaluator
from hypothesis import given
from hypothesis import strategies as st
from jax.scipy.stats import norm
from jax.scipy.stats import t as student_t
from scipy import stats

from numpyro_sb.adaptation.adapt import adapt
from numpyro_sb.adaptation.conditional_fit import fit_conditional_maps
from numpyro_sb.adaptation.gaussian_fit import fit_gaussian
from numpyro_sb.adaptation.marginal_fit import fit_marginal_map
from numpyro_sb.adaptation.minor_modes import remove_minor_modes
from numpyro_sb.adaptation.reference import Reference, pull_back_draws
from numpyro_sb.adaptation.scale_terms import ScaleSearch
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import Walkers

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
RNG = np.random.default_rng(0)
DESIGN, Y = RNG.normal(size=(30, 9)), RNG.normal(size=30)


@given(st.integers(0, 2**32 - 1), st.integers(1, 12))
def test_a_fisher_fit_is_exact_for_a_gaussian_wherever_the_points_lie(seed, dim):
    rng = np.random.default_rng(seed)
    root = np.exp(rng.normal(0, 3, (dim, 1))) * (
        np.eye(dim) + rng.normal(size=(dim, dim)) / (3 * dim)
    )
    whitened = rng.uniform(-2, 2.3, (dim, 200))
    fitted = fit_gaussian(root @ whitened, -np.linalg.solve(root.T, whitened), dim)
    relative = np.linalg.solve(root, fitted.apply_root(np.eye(dim)))
    np.testing.assert_allclose(relative @ relative.T, np.eye(dim), atol=1e-4)
    np.testing.assert_allclose(np.linalg.solve(root, fitted.mean), 0, atol=1e-4)


def test_marginal_maps_straighten_a_skewed_coordinate_and_leave_a_normal_one():
    rng = np.random.default_rng(0)
    points = np.stack([np.log(rng.gamma(1, size=500)), rng.normal(size=500)])
    gradients = np.stack([1 - np.exp(points[0]), -points[1]])
    marginal = fit_marginal_map(points, gradients, fit_gaussian(points, gradients, 2), 500)
    z = np.linspace(-2.5, 2.5, 11)
    actual = marginal.evaluate(np.stack([z, z]))[0]
    np.testing.assert_allclose(stats.norm.ppf(stats.expon.cdf(np.exp(actual[0]))), z, atol=0.1)
    np.testing.assert_allclose(actual[1], z, atol=1e-12)


def compute_centred(x):
    return (
        norm.logpdf(x[:2]).sum()
        + norm.logpdf(x[2:], x[1], jnp.exp(x[0])).sum()
        + norm.logpdf(Y, DESIGN @ x[2:]).sum()
    )


def compute_noncentred(x):
    return norm.logpdf(x).sum() + norm.logpdf(Y, DESIGN @ (x[1] + jnp.exp(-x[0] / 2) * x[2:])).sum()


def compute_random_walk(x):
    steps = jnp.diff(x[1:])
    return (
        norm.logpdf(x[:2]).sum()
        + norm.logpdf(steps, 0, jnp.exp(x[0] / 2)).sum()
        + norm.logpdf(Y[:9], x[2:]).sum()
    )


@pytest.mark.parametrize(
    ("logdensity_fn", "exponent", "is_noncentred"),
    [
        (compute_centred, 1, False),
        (compute_noncentred, -0.5, True),
        (compute_random_walk, 0.5, False),
    ],
)
def test_the_conditional_map_is_exact_for_one_scale_and_gaussian_data(
    logdensity_fn, exponent, is_noncentred
):
    evaluator = make_evaluator(logdensity_fn, 11)
    draws = evaluator.evaluate(np.random.default_rng(1).normal(size=(11, 64)))
    (term,) = ScaleSearch().find_terms(evaluator, draws)
    assert (term.parents, term.exponents, term.is_noncentred) == ([0], [exponent], is_noncentred)
    transport = Transport.make_identity(11, 11)._replace(
        conditional=fit_conditional_maps(evaluator, draws, [term])[0]
    )
    latent = pull_back_draws(
        transport, evaluator.evaluate(np.random.default_rng(2).normal(0, 2, (11, 64)))
    )
    # Given the scale, the others are standard normal, up to a constant shift.
    assert (
        np.ptp(latent.gradient[1:] + latent.points[1:], axis=1).max()
        < 1e-3 * np.abs(latent.gradient[1:]).max()
    )


@pytest.mark.parametrize("is_noncentred", [False, True])
def test_each_element_of_a_site_may_have_its_own_scale(is_noncentred):
    def compute_log_density(x):
        scale, effects = jnp.exp(x[0] + x[1:10]), x[10:]
        prior = (
            norm.logpdf(x[:10]).sum() + norm.logpdf(effects, 0, 1 if is_noncentred else scale).sum()
        )
        return prior + norm.logpdf(Y, DESIGN @ (effects * (scale if is_noncentred else 1))).sum()

    evaluator = make_evaluator(compute_log_density, 1, 9, 9)
    (term,) = ScaleSearch().find_terms(
        evaluator, evaluator.evaluate(np.random.default_rng(1).normal(size=(19, 64)))
    )
    assert [list(each) for each in (term.children, *term.parents)] == [
        [*range(10, 19)],
        [*range(1, 10)],
        [0],
    ]


def test_the_scale_of_a_heavy_tailed_prior_is_found():
    def compute_log_density(x):
        return norm.logpdf(x[0]) + student_t.logpdf(x[1:], 3, 0, jnp.exp(x[0])).sum()

    evaluator, rng = (
        make_evaluator(compute_log_density, 1, 25),
        np.random.default_rng(0),
    )
    points = np.vstack([rng.normal(0, 0.3, 64), rng.standard_t(3, (25, 64))])
    (term,) = ScaleSearch().find_terms(evaluator, evaluator.evaluate(points))
    assert (term.parents, term.exponents, len(term.children)) == ([0], [1], 25)


@pytest.mark.parametrize(
    ("distance", "mass", "expected_count"), [(30, 1e-5, 1), (30, 0.01, 2), (3, 0.01, 1)]
)
def test_a_light_mode_is_removed_only_if_negligible_or_on_a_tail(distance, mass, expected_count):
    def compute_log_density(x):
        return jnp.logaddexp(norm.logpdf(x[0]), np.log(mass) + norm.logpdf(x[0], distance, 0.3))

    components = [
        MixtureComponent.from_scale(np.array([mean]), np.array([scale]), 1)
        for mean, scale in [(0.0, 1.0), (distance, 0.3)]
    ]
    mixture = Mixture.from_components(components, [1, mass])
    evaluator = make_evaluator(compute_log_density, 1, num_walkers=4)
    latent = np.array([[0.0, distance] * 2])
    state = AdaptationState(
        evaluator,
        Reference(Transport.make_identity(1, 1), mixture, np.arange(2)),
        Walkers(latent, np.full(4, 0.3), np.zeros(4)),
        latent,
        1.0,
    )
    remove_minor_modes(state)
    assert state.reference.mode_count == expected_count
    assert (state.walkers.latent > 10).any() == (expected_count == 2)


def test_a_poisson_rate_is_not_a_scale():
    evaluator = make_evaluator(
        lambda x: jnp.sum(3 * (x[0] + x[1:]) - jnp.exp(x[0] + x[1:])) - x @ x / 2, 1, 8
    )
    assert not ScaleSearch().find_terms(
        evaluator, evaluator.evaluate(np.random.default_rng(1).normal(size=(9, 64)))
    )


def test_an_expensive_near_gaussian_posterior_warms_up_in_under_2000_evaluations():
    rng = np.random.default_rng(1)
    design = rng.normal(size=(2000, 9))
    signs = np.sign(design @ np.linspace(-1, 1, 9) + rng.logistic(size=2000))

    def compute_log_density(x):
        return norm.logpdf(x, 0, 3).sum() - jnp.logaddexp(0, -signs * (design @ x)).sum()

    evaluator = make_evaluator(compute_log_density, 9, microseconds=1e3)
    report = adapt(evaluator, np.random.default_rng(0).normal(0, 3, (9, 256)), 1000, 1e-16).report
    assert not list(report.list_problems())
    assert report.evaluation_count < 2000


def test_a_low_rank_fit_finds_a_wide_and_a_narrow_direction():
    rng, dim = np.random.default_rng(0), 60
    axes = np.linalg.qr(rng.normal(size=(dim, dim)))[0]
    lengths = np.append([4.0, 0.25], np.ones(dim - 2))
    noise = rng.normal(size=(dim, 4000))
    points, gradients = axes * lengths @ noise, -axes / lengths @ noise
    variances = np.linalg.eigvalsh(np.cov(fit_gaussian(points, gradients, 8).whiten(points)))
    assert variances.max() / variances.min() < 4  # 256 before whitening


def test_start_points_far_below_the_bulk_still_lead_to_the_mode():
    counts = np.random.default_rng(0).poisson(20, 30)

    def compute_log_density(x):
        log_rate = x[0] + DESIGN[:, 1:] @ x[1:]
        return norm.logpdf(x, 0, 20).sum() + jnp.sum(counts * log_rate - jnp.exp(log_rate))

    evaluator = make_evaluator(compute_log_density, 9, microseconds=1e3)
    for seed in range(5):
        result = adapt(evaluator, np.random.default_rng(seed).normal(0, 20, (9, 256)), 1000, 1e-16)
        assert not list(result.report.list_problems())
        # The posterior's standard deviation is about 1 / √(total count).
        assert np.abs(result.positions[0] - np.log(20)).max() < 8 / np.sqrt(counts.sum())
