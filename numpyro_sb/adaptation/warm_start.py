"""Reuse an earlier run's fit for a target of the same shape, as far as it still holds."""

from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.evaluator import DensityEvaluator
from numpyro_sb.adaptation.gaussian_fit import fit_gaussian
from numpyro_sb.adaptation.mixture_fit import select_modes
from numpyro_sb.adaptation.population import refine_without_mcmc
from numpyro_sb.adaptation.reference import Reference
from numpyro_sb.adaptation.rounds import refit_to_draws
from numpyro_sb.adaptation.scale_terms import ScaleSearch
from numpyro_sb.adaptation.search import SearchResult, search_behind_transport
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.adaptation.tuning import TunedSweep, measure_rates, run_pilot, tune_sweep
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.types import Move, Walkers

# Of a cold run's budgets for the search and for importance sampling.
_BUDGET_FRACTION = 0.2
# The earlier sweep is kept if it mixes at this fraction of its earlier rate.
_MIN_RATE_FRACTION, _MAX_PILOTS = 0.6, 3
_MOMENT_DRAW_COUNT = 1024
_BURN_IN_DRAWS = 3


class WarmStart(NamedTuple):
    """What one chain of an earlier run had found."""

    reference: Reference
    walkers: Walkers
    sweep: TunedSweep

    def get_positions(self) -> np.ndarray:
        return self.reference.transport.apply(self.walkers.latent).position


def _approximate_modes(reference: Reference, rng: np.random.Generator) -> list[MixtureComponent]:
    """A Gaussian for each mode, heaviest first, between the marginal and the conditional map."""
    transport, mixture, labels = reference
    gaussians = []
    for mode in np.argsort(-np.bincount(labels, mixture.weights)):
        own = select_modes(reference, np.arange(reference.mode_count) == mode)
        gaussian = own.mixture.get_component(0)
        if own.mixture.count > 1 or transport.marginal.is_active:
            points = transport.apply(own.draw_latent(rng, _MOMENT_DRAW_COUNT)).intermediate
            gaussian = fit_gaussian(points, None, gaussian.rank)
        gaussians.append(gaussian)
    return gaussians


def search_from_fit(
    evaluator: DensityEvaluator, earlier: WarmStart, pool: np.ndarray, budget_scale: float
) -> tuple[SearchResult, np.ndarray]:
    """Follow the earlier modes to where they are now, and search briefly for others.

    Also returns how far the heaviest has moved, behind the earlier conditional map.
    """
    transport, known = (
        earlier.reference.transport,
        _approximate_modes(earlier.reference, evaluator.rng),
    )
    search = search_behind_transport(
        evaluator, transport, earlier.get_positions(), pool, budget_scale * _BUDGET_FRACTION, known
    )[1]
    lead = search.modes[0].gaussian if search.modes else known[0]
    return search, lead.mean - known[0].mean


def _translate_fit(earlier: WarmStart, shift: np.ndarray) -> tuple[Reference, np.ndarray]:
    """The reference and the walkers' latent points, moved by `shift` before the conditional map."""
    (transport, mixture, labels), latent = earlier.reference, earlier.walkers.latent
    if transport.marginal.is_active:
        coefficients = transport.marginal.coefficients.copy()
        coefficients[0] += shift
        transport = transport._replace(
            marginal=transport.marginal._replace(coefficients=coefficients)
        )
    else:
        components = mixture.components._replace(mean=mixture.components.mean + shift)
        mixture, latent = mixture._replace(components=components), latent + shift[:, None]
    return Reference(transport, mixture, labels), latent


def _refit_by_hmc(state: AdaptationState, earlier: TunedSweep) -> bool:
    """Refit q to a pilot of HMC moves, if the earlier sweep lacks them. Returns whether it did.

    Such a sweep draws from q, so its walkers stick once q is too far off to be refitted by weights.
    """
    if not state.config.has_gradient or earlier.schedule.move_counts[Move.HMC] >= 1:
        return False
    record = run_pilot(state, state.make_hmc_schedule()._replace(pooled_rate=np.float64(0.4)))
    state.latest_round = None
    if not np.isfinite(record.log_weight).all():
        return False
    draws = record.drop_first(_BURN_IN_DRAWS).get_draws().zero_non_finite_gradients()
    state.set_reference(refit_to_draws(state, draws))
    return True


def resume_fit(
    evaluator: DensityEvaluator,
    earlier: WarmStart,
    shift: np.ndarray,
    pool: np.ndarray,
    budget_scale: float,
) -> tuple[AdaptationState, TunedSweep] | None:
    """A fit of one mode, moved and refitted. None if its sweep no longer mixes as it did."""
    indices = np.arange(evaluator.config.num_walkers) % len(earlier.walkers.step_size)
    reference, latent = _translate_fit(earlier, shift)
    walkers = Walkers(*(array[..., indices] for array in earlier.walkers._replace(latent=latent)))
    state = AdaptationState(
        evaluator, reference, walkers, pool, budget_scale, budget_fraction=_BUDGET_FRACTION
    )
    conditional = reference.transport.conditional
    state.scale_search = ScaleSearch(conditional.parents[conditional.exponents != 0], True)
    if (reference.mixture.count == 1 or not state.config.has_gradient) and (
        refine_without_mcmc(state)
        or (_refit_by_hmc(state, earlier.sweep) and refine_without_mcmc(state))
    ):
        return None if state.probe_coordinates() else (state, tune_sweep(state))
    for _ in range(_MAX_PILOTS):
        record = run_pilot(state, earlier.sweep.schedule)
        if not np.isfinite(record.log_weight).all():
            break
        rate = measure_rates(state.config, state.reference, record).min()
        if rate > -_MIN_RATE_FRACTION * np.log(earlier.sweep.autocorrelation):
            tuned = earlier.sweep._replace(autocorrelation=float(np.exp(-rate)))
            return None if state.probe_coordinates() else (state, tuned)
        state.set_reference(refit_to_draws(state, record.get_draws().zero_non_finite_gradients()))
    return None
