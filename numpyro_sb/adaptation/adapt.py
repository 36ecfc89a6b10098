"""Warm-up from end to end."""

from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.evaluator import DensityEvaluator
from numpyro_sb.adaptation.initialization import (
    initialize_adaptation,
    order_start_points,
    restart_behind_conditional_map,
)
from numpyro_sb.adaptation.minor_modes import remove_minor_modes
from numpyro_sb.adaptation.mixture_fit import merge_overlapping_modes
from numpyro_sb.adaptation.population import refine_without_mcmc
from numpyro_sb.adaptation.report import DEFAULT_NUM_WARMUP, WarmupReport
from numpyro_sb.adaptation.rounds import refine_by_mcmc
from numpyro_sb.adaptation.search import SearchResult, find_modes
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.adaptation.tuning import TunedSweep, tune_euler_sweep, tune_sweep
from numpyro_sb.adaptation.warm_start import WarmStart, resume_fit, search_from_fit
from numpyro_sb.mcmc.types import KernelParameters, Walkers


class Adaptation(NamedTuple):
    parameters: KernelParameters
    walkers: Walkers
    positions: np.ndarray  # of the walkers, in the target's coordinates
    report: WarmupReport


def _is_proper(state: AdaptationState, positions: np.ndarray) -> bool:
    """Whether the mass per decade of distance falls along the widest directions.

    A direction is followed only while it holds mass, so the model is never taken far in vain.
    """
    centre, spread = np.median(positions, 1, keepdims=True), positions.std(1)
    widest = np.argsort(-spread)[:8]
    rays = np.hstack(
        [(np.arange(len(spread))[:, None] == widest) * spread[widest], positions[:, -1:] - centre]
    )
    rays = rays[:, rays.any(0)]
    rays, level = np.hstack([rays, -rays]), state.evaluator.evaluate(centre).log_density
    for distance in 10.0 ** np.arange(0.7, 8):
        log_masses = state.evaluator.evaluate(centre + distance * rays).log_density + np.log(
            distance
        )
        rays = rays[:, log_masses > level - 3]
        if not rays.size:
            return True
    return False


def _refine_fit(
    state: AdaptationState, search: SearchResult
) -> tuple[AdaptationState, SearchResult, bool]:
    """Each stage runs only if the one before it left q too far from π. Returns if q converged."""
    config = state.config
    is_converged = not search.exceeds_capacity and refine_without_mcmc(state)
    if not is_converged and (hierarchical := restart_behind_conditional_map(state, search)):
        state, search = hierarchical
        is_converged = not search.exceeds_capacity and refine_without_mcmc(state)
    if not is_converged or state.probe_coordinates():
        remove_minor_modes(state)
        if state.reference.mixture.count == 1 and not search.exceeds_capacity:
            is_converged = refine_by_mcmc(state, fits_transport=True)
        if (
            not is_converged
            or state.reference.mixture.count > 1
            or config.dim**2 < config.buffer_size / 2
        ):
            is_converged = refine_by_mcmc(state, fits_transport=False)
        if not state.uses_coordinate_moves and state.probe_coordinates():
            is_converged = refine_by_mcmc(state, fits_transport=False)
    merged = merge_overlapping_modes(state.reference, state.evaluator.rng)
    state.reference = state.reference._replace(mode_labels=merged.mode_labels)
    return state, search, is_converged


def _fit_and_tune(
    evaluator: DensityEvaluator, pool: np.ndarray, budget_scale: float, earlier: WarmStart | None
) -> tuple[AdaptationState, SearchResult, bool, TunedSweep]:
    config, search = evaluator.config, None
    if earlier and not config.euler:
        search, shift = search_from_fit(evaluator, earlier, pool, budget_scale)
        is_unimodal = earlier.reference.mode_count == 1 and len(search.modes) <= 1
        if is_unimodal and (resumed := resume_fit(evaluator, earlier, shift, pool, budget_scale)):
            return resumed[0], search, True, resumed[1]
        if earlier.reference.transport.conditional.is_active or len(search.modes) <= 1:
            search = None  # A target that has changed this much gets a whole search.
    identity = config.make_identity_transport()
    search = search or find_modes(evaluator, identity, pool, budget_scale)
    state = initialize_adaptation(evaluator, identity, search, pool, budget_scale)
    state, search, is_converged = _refine_fit(state, search)
    tuned = tune_euler_sweep(state, config.euler) if config.euler else tune_sweep(state)
    return state, search, is_converged, tuned


@np.errstate(all="ignore")  # Distant start points overflow as a matter of course.
def adapt(
    evaluator: DensityEvaluator,
    pool: np.ndarray,
    num_warmup: int,
    output_resolution: float,
    warm_start: WarmStart | None = None,
) -> Adaptation:
    """Fit the reference q to the evaluator's density, and tune the sweep.

    Args:
        pool: start points as columns, the user's first.
        num_warmup: scales every budget; 1,000 is usual.
        output_resolution: the machine epsilon of the type in which draws are returned.
        warm_start: an earlier fit, which is kept as far as it suits this density.
    """
    config, budget_scale = evaluator.config, max(num_warmup, 1) / DEFAULT_NUM_WARMUP
    if config.is_external:
        evaluator.prior_bound.start_from(evaluator.compute_log_priors(pool), config.dim)
        if warm_start:
            evaluator.cover_prior(warm_start.get_positions())
    pool = order_start_points(evaluator, pool)
    state, search, is_converged, tuned = _fit_and_tune(evaluator, pool, budget_scale, warm_start)

    draws = state.latest_round.get_draws() if state.latest_round else state.draw_weighted()[0]
    draws = draws.take(np.isfinite(draws.log_density))
    is_proper = _is_proper(state, draws.points)
    labels = state.reference.mode_labels
    mode_count = state.reference.mode_count
    regular_count = sum(mode.is_regular for mode in search.modes)
    spacing = output_resolution * np.abs(np.median(draws.points, 1)) + 1e-300
    figures = (
        num_warmup,
        evaluator.evaluation_count,
        max(mode_count, search.exceeds_capacity * regular_count),
        search.is_complete or mode_count == 1,
        is_converged,
        is_proper,
        (1 + tuned.autocorrelation) / (1 - tuned.autocorrelation),
        (~np.isfinite(draws.gradient).all(0)).mean(),
        (draws.points.std(1) / spacing).min(),
    )
    labels = np.pad(labels, (0, config.max_components - len(labels))).astype(np.int32)
    report = WarmupReport._make([*map(np.float64, figures), labels])
    offset = np.median(
        state.latest_round.log_weight if state.latest_round else state.draw_weighted()[1]
    )
    positions = state.reference.transport.apply(state.walkers.latent).position
    evaluator.cover_prior(draws.points if state.latest_round else positions)
    parameters = state.make_parameters(tuned.schedule)._replace(
        log_weight_offset=offset, min_log_prior=np.float64(evaluator.prior_bound.min_log_prior)
    )
    walkers = state.walkers._replace(log_density=evaluator.evaluate(positions).log_density)
    return Adaptation(
        parameters._replace(mixture=parameters.mixture.pad(config.max_components)),
        walkers,
        positions,
        report,
    )
