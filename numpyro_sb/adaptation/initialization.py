"""From the search's modes to a first reference q, and walkers in the bulk of π."""

import numpy as np
from scipy.special import softmax

from numpyro_sb.adaptation.conditional_fit import fit_conditional_maps
from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.gaussian_fit import fit_gaussian
from numpyro_sb.adaptation.importance import estimate_mode_masses
from numpyro_sb.adaptation.lbfgs import run_lbfgs
from numpyro_sb.adaptation.mixture_fit import merge_overlapping_modes
from numpyro_sb.adaptation.reference import Reference, invert_transport
from numpyro_sb.adaptation.scale_terms import ScaleSearch
from numpyro_sb.adaptation.search import SearchResult, make_objective, search_behind_transport
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import Walkers

# Points within this fraction of a standard deviation stand in for draws, before there are any.
_LOCAL_RADIUS, _LOCAL_POINT_COUNT = 0.3, 16
_MAX_RELINEARISATIONS, _ITERATIONS_PER_LINEARISATION = 8, 40
# A mode within this many nats of the evidence's lower bound must not be lost to a transport.
_MAX_LOG_MASS_DEFICIT = 5.0
# A small support may take many perturbed copies of the start pool to find.
_MAX_START_POOLS = 32


class NowhereFiniteError(ValueError):
    """No start point has a finite density. The argument is their number."""

    def __str__(self) -> str:
        return (
            f"The log density is not finite at any of {self.args[0]} starting points, taken from "
            "the prior, the initial values and at many scales around them."
        )


def order_start_points(evaluator: DensityEvaluator, pool: np.ndarray) -> np.ndarray:
    """The pool with finite points first, evaluating no more of it than necessary."""

    def find_finite(points: np.ndarray) -> np.ndarray:
        return np.isfinite(evaluator.evaluate(points).log_density)

    count, rng = 2 * evaluator.config.num_walkers, evaluator.rng
    while (is_finite := find_finite(pool[:, :count])).mean() <= 0.25 and count < pool.shape[1]:
        count *= 4
    finite, attempt_count = pool[:, :count][:, is_finite], pool.shape[1]
    while not finite.size:
        if attempt_count >= _MAX_START_POOLS * pool.shape[1]:
            raise NowhereFiniteError(attempt_count)
        scales = np.exp(rng.normal(0.5, 1.5, pool.shape[1]))
        points = rng.permutation(pool, axis=1) + scales * rng.standard_normal(pool.shape)
        finite, attempt_count = points[:, find_finite(points)], attempt_count + pool.shape[1]
    return np.hstack([finite, pool[:, count:]])


def _draw_near(
    evaluator: DensityEvaluator, transport: Transport, centres: np.ndarray, offsets: np.ndarray
) -> np.ndarray:
    """`centres + offsets`, nearer to the centres where a Laplace approximation is far too wide."""
    floor = evaluator.evaluate_latent(transport, centres).log_density - 2 * len(centres) - 10
    for _ in range(8):
        is_low = ~(evaluator.evaluate_latent(transport, centres + offsets).log_density > floor)
        if not is_low.any():
            break
        offsets = offsets / np.where(is_low, 4, 1)
    return centres + offsets * ~is_low


def initialize_adaptation(
    evaluator: DensityEvaluator,
    transport: Transport,
    search: SearchResult,
    pool: np.ndarray,
    budget_scale: float,
) -> AdaptationState:
    """A component for each mode, or one over all if they are too many, and walkers in each."""
    config, rng = evaluator.config, evaluator.rng
    components = [mode.gaussian for mode in search.modes] or [search.fallback]
    weights = softmax([mode.log_mass for mode in search.modes] or [0.0])
    owners = [components[index % len(components)] for index in range(config.num_walkers)]
    offsets = np.hstack(
        [owner.apply_root(rng.standard_normal((config.dim, 1))) for owner in owners]
    )
    latent = _draw_near(
        evaluator, transport, np.column_stack([owner.mean for owner in owners]), offsets
    )
    if search.exceeds_capacity:
        means = np.column_stack([each.mean for each in components])
        points = _draw_near(
            evaluator,
            transport,
            np.tile(means, 4),
            np.hstack(
                [each.apply_root(rng.standard_normal((config.dim, 1))) for each in components * 4]
            ),
        )
        components, weights = [fit_gaussian(points, None, config.rank)], np.ones(1)
    reference = Reference(
        transport, Mixture.from_components(components, weights), np.arange(len(components))
    )
    walkers = Walkers(latent, np.full(config.num_walkers, 0.3), np.zeros(config.num_walkers))
    return AdaptationState(
        evaluator,
        merge_overlapping_modes(reference, rng),
        walkers,
        pool,
        budget_scale,
        search.exceeds_capacity,
    )


def _evaluate_locally(
    evaluator: DensityEvaluator, transport: Transport, gaussian: MixtureComponent
) -> Draws:
    noise = _LOCAL_RADIUS * evaluator.rng.standard_normal(
        (len(gaussian.mean), _LOCAL_POINT_COUNT // 2)
    )
    latent = _draw_near(
        evaluator,
        transport,
        gaussian.mean[:, None],
        gaussian.apply_root(np.hstack([noise, -noise])),
    )
    return evaluator.evaluate(transport.apply(latent).position)


def _optimize_marginal(
    evaluator: DensityEvaluator, transport: Transport, gaussian: MixtureComponent
) -> tuple[Transport, MixtureComponent] | None:
    """Alternately fit the conditional map at a point and ascend behind it. None without scales.

    The map's Jacobian cancels the funnel, so this climbs the scale parameters' marginal density.
    """
    config, found, search = evaluator.config, None, ScaleSearch()
    for _ in range(_MAX_RELINEARISATIONS):
        draws = _evaluate_locally(evaluator, transport, gaussian)
        terms = search.find_terms(evaluator, draws) if np.isfinite(draws.gradient).all() else []
        if not (terms and (conditionals := fit_conditional_maps(evaluator, draws, terms))):
            break
        centre = transport.apply(gaussian.mean[:, None]).position
        transport = transport._replace(conditional=conditionals[0])
        is_whitened = (conditionals[0].prior_precision > 0) | bool(conditionals[0].uses_matrix)
        scale = np.where(is_whitened, 1, draws.points.std(1) / _LOCAL_RADIUS)
        scale[np.concatenate([parent for term in terms for parent in term.parents])] = _LOCAL_RADIUS
        gaussian = MixtureComponent.from_scale(
            invert_transport(transport, centre)[:, 0], scale, config.rank
        )
        start = evaluator.evaluate_latent(transport, gaussian.mean[:, None]).log_density[0]
        ends = run_lbfgs(
            make_objective(evaluator, transport),
            gaussian.mean[:, None],
            gaussian,
            _ITERATIONS_PER_LINEARISATION,
        ).ends
        if not np.isfinite(ends.log_density[0]):
            break
        gaussian = gaussian._replace(mean=ends.points[:, 0])
        found = transport, gaussian
        if ends.log_density[0] - start < 1:
            break
    return found


def restart_behind_conditional_map(
    state: AdaptationState, search: SearchResult
) -> tuple[AdaptationState, SearchResult] | None:
    """Restart behind a conditional map, if the target has scales and the result fits better.

    A peak of a hierarchy is not where its mass is, and its funnel can hide other modes.
    """
    evaluator, transport = state.evaluator, state.reference.transport
    pool = np.column_stack([*(mode.gaussian.mean for mode in search.modes), state.pool])
    lead, result = search.modes[0].gaussian if search.modes else search.fallback, None
    for _ in range(2 * evaluator.config.has_gradient):
        if not (found := _optimize_marginal(evaluator, transport, lead)):
            break
        draws = _evaluate_locally(evaluator, *found)
        transport, result = search_behind_transport(
            evaluator, found[0], draws.points, pool, state.budget_scale, [found[1]]
        )
        # The map is local to its fitting point, so it is refitted at a better mode.
        lead = result.modes[0].gaussian if result.modes else result.fallback
        if np.square(found[1].whiten(lead.mean[:, None])).sum() < len(lead.mean) + 10:
            break
    # An ascent that found no mode behind the map has only gone further down the funnel.
    if result is None or not result.modes:
        return None
    candidate = initialize_adaptation(evaluator, transport, result, state.pool, state.budget_scale)
    bound, plain_bound = (np.median(each.draw_weighted()[1]) for each in (candidate, state))
    kept_count = np.sum(
        estimate_mode_masses(state.reference, *state.draw_weighted())
        > bound - _MAX_LOG_MASS_DEFICIT
    )
    is_better = bound > plain_bound and len(result.modes) >= kept_count
    return (candidate, result) if is_better else None
