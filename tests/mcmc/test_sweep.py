"""Exact draws stay exact under every kind of move, however poor the reference."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import SIGMAS, make_evaluator, make_random_transport
from jax.scipy.stats import norm
from scipy import special, stats

from numpyro_sb.adaptation.estimators import estimate_by_bridge
from numpyro_sb.adaptation.reference import invert_transport
from numpyro_sb.mcmc import moves
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import BIN_COUNT, CoordinateProposal, KernelParameters, Schedule, Walkers

WALKER_COUNT, DRAW_COUNT, LOG_Z = 16_000, 4, 1.7


def compute_log_target(x):
    """Two unequal modes, a ridge that bends along them, and a skewed coordinate."""
    first = jnp.logaddexp(
        np.log(0.3) + norm.logpdf(x[0], -1.5, 0.5), np.log(0.7) + norm.logpdf(x[0], 1, 0.8)
    )
    return LOG_Z + first + norm.logpdf(x[1], 0.4 * x[0] ** 2, 0.6) + 2 * x[2] - jnp.exp(x[2])


def draw_exactly(rng):
    is_left = rng.random(WALKER_COUNT) < 0.3
    first = np.where(is_left, rng.normal(-1.5, 0.5, WALKER_COUNT), rng.normal(1, 0.8, WALKER_COUNT))
    return np.stack(
        [first, rng.normal(0.4 * first**2, 0.6), np.log(rng.gamma(2, size=WALKER_COUNT))]
    )


def compute_max_error(x):
    """In standard errors, over moments of three variables that are uniform under the target."""
    first = 0.3 * stats.norm.cdf(x[0], -1.5, 0.5) + 0.7 * stats.norm.cdf(x[0], 1, 0.8)
    uniform = np.stack(
        [first, stats.norm.cdf(x[1], 0.4 * x[0] ** 2, 0.6), special.gammainc(2, np.exp(x[2]))]
    )
    moments = [special.eval_sh_legendre(n, uniform).mean(1) * np.sqrt(2 * n + 1) for n in (1, 2, 3)]
    return np.abs(moments).max() * np.sqrt(WALKER_COUNT)


def make_mixture(means, scale, rank=3):
    rng = np.random.default_rng(1)
    components = [
        MixtureComponent.from_axes(
            np.array(mean, float),
            scale * rng.uniform(0.8, 1.2, 3),
            np.linalg.qr(rng.normal(size=(3, 3)))[0][:rank],
            rng.uniform(0.7, 1.4, rank),
        )
        for mean in means
    ]
    return Mixture.from_components(components, rng.uniform(0.5, 2, len(means)))


def make_schedule(counts, steps=3, temperatures=0):
    return Schedule(np.array(counts, float), np.int32(steps), np.int32(temperatures), np.float64(3))


OVERLAPPING_MEANS = [[-1.5, 1, 0], [1, 0.5, 0.5], [0.5, 1, 1]]
MIXTURES = {
    "one": make_mixture([[0, 0.7, 0.4]], 1.2),
    "several": make_mixture(OVERLAPPING_MEANS, 0.8),
    "poor": make_mixture([[1.5, -0.5, 1.2], [1, 0, 1]], 0.6),
}
SCHEDULES = {
    "independence": make_schedule([3, 0, 0, 0]),
    "coordinate": make_schedule([0, 0, 6, 0]),
    "hmc": make_schedule([0, 0, 0, 3]),
    "swap and hmc": make_schedule([0, 2, 0, 1]),
    "tempered": make_schedule([0, 0, 0.5, 0.5], temperatures=4),
    "all": make_schedule([0.7, 1.2, 1.5, 1.3], temperatures=2),
}


def make_sweep(rank=3, is_compiled=True, **options):
    # Rounds are always compiled for an accelerator.
    options |= {"is_cpu": not is_compiled}
    sizes = {"num_walkers": WALKER_COUNT, "draws_per_walker": DRAW_COUNT, "max_components": 4}
    edges = np.sort(np.random.default_rng(3).normal(0, 2, (3, BIN_COUNT + 1)))
    proposal = CoordinateProposal(edges, np.array([0.5, 0.7, 1.0]))

    def sweep(mixture, schedule, transport=None):
        transport = transport or Transport.make_identity(3, 3)
        latent = invert_transport(transport, draw_exactly(np.random.default_rng(0)))
        walkers = Walkers(latent, np.full(WALKER_COUNT, 0.7), np.zeros(WALKER_COUNT))
        evaluator = make_evaluator(compute_log_target, 3, rank=rank, **sizes, **options)
        evaluator.interpreted_microseconds = -np.inf
        return evaluator.run_round(
            KernelParameters(transport, mixture, proposal, schedule), walkers, DRAW_COUNT
        )[1]

    return sweep


@pytest.fixture(scope="module")
def sweep():
    return make_sweep()


def assert_exact(record):
    assert np.mean(record.info.accepted_count.sum(1) > 0) > 0.1
    assert compute_max_error(record.position[..., -1]) < SIGMAS
    expected = jax.vmap(compute_log_target, 1)(record.position[..., -1])
    np.testing.assert_allclose(record.log_density[:, -1], expected, atol=1e-9)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("mixture", MIXTURES)
def test_exact_draws_stay_exact(sweep, mixture, schedule):
    assert_exact(sweep(MIXTURES[mixture], SCHEDULES[schedule]))


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_exact_draws_stay_exact_under_any_transport(sweep, schedule):
    assert_exact(
        sweep(
            MIXTURES["several"],
            SCHEDULES[schedule],
            make_random_transport(np.random.default_rng(2), 3),
        )
    )


def test_exact_draws_stay_exact_on_numpy_arrays():
    transport = make_random_transport(np.random.default_rng(2), 3)
    assert_exact(make_sweep(is_compiled=False)(MIXTURES["several"], SCHEDULES["all"], transport))


def test_exact_draws_stay_exact_in_low_rank_and_without_gradients():
    record = make_sweep(rank=1, has_gradient=False)(
        make_mixture(OVERLAPPING_MEANS, 0.9, rank=1), SCHEDULES["all"]
    )
    assert_exact(record)
    assert not record.info.gradient_count.any()


def test_annealed_weights_give_the_evidence(sweep):
    info = sweep(MIXTURES["several"], SCHEDULES["tempered"]).info
    estimate = estimate_by_bridge(info.forward_log_weight, info.reverse_log_weight)
    assert abs(estimate.log_value - LOG_Z) < SIGMAS * estimate.standard_error < 0.05


def test_moves_without_their_corrections_fail(monkeypatch):
    monkeypatch.setattr(
        moves, "Proposal", lambda new, label, correction, error: (new, label, 0 * correction, error)
    )
    # Another rank makes another program, which is traced with the patch.
    wrong_sweep = make_sweep(rank=2)
    for name in "coordinate", "hmc":
        record = wrong_sweep(make_mixture(OVERLAPPING_MEANS, 0.8, rank=2), SCHEDULES[name])
        assert compute_max_error(record.position[..., -1]) > 2 * SIGMAS


def test_tempering_through_a_zero_density_is_no_change_of_the_target():
    evaluator = make_evaluator(lambda x: jnp.where(x[0] > 0, -x @ x, -jnp.inf), 3, num_walkers=64)
    start = evaluator.evaluate(np.ones((3, 64)))
    proposal = CoordinateProposal(np.tile(np.arange(BIN_COUNT + 1.0), (3, 1)), np.ones(3))
    parameters = KernelParameters(
        Transport.make_identity(3, 3),
        MIXTURES["one"],
        proposal,
        make_schedule([0, 0, 0, 1], temperatures=4),
    )
    record = evaluator.run_round(
        parameters, Walkers(start.points, np.full(64, 0.7), start.log_density), 2
    )[1]
    assert np.all(record.info.density_change < 1e-9)
