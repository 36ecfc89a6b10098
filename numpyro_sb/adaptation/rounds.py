"""Alternate rounds of MCMC with refits, until the reference stops improving."""

import dataclasses
import math

import numpy as np

from numpyro_sb.adaptation.evaluator import Draws, Round
from numpyro_sb.adaptation.mixture_fit import set_mode_weights
from numpyro_sb.adaptation.reference import Reference, estimate_divergence, pull_back_draws
from numpyro_sb.adaptation.refinement import refit_mixture, refit_transport
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.adaptation.tuning import measure_rates
from numpyro_sb.mcmc.types import Move, Schedule

# The fit has converged when a round lowers KL(π ‖ q) by less than this many nats, plus this
# fraction.
_MIN_GAIN, _MIN_RELATIVE_GAIN = 0.05, 0.25
# It must also have spanned this many autocorrelation times.
_MIN_MIXING_TIMES, _MAX_THINNING = 2.0, 8
# The relative standard error of a coordinate's 99% range is about this over √(draws).
_RANGE_TOLERANCE = 3.0
_FIRST_ROUND_DRAWS, _ROUND_GROWTH, _MAX_ROUNDS = 64, 1.5, 16
_CLOSE_DIVERGENCE = 1.0  # in nats
# A round makes more moves per draw until it takes this long, about what its refit takes.
_MIN_ROUND_MICROSECONDS = 1.5e4


def _make_round_schedule(
    state: AdaptationState, draw_count: int, adaptation_rate: float, thinning: int
) -> Schedule:
    config, reference, schedule = state.config, state.reference, state.make_hmc_schedule()
    counts, steps = schedule.move_counts, int(schedule.num_integration_steps)
    counts[Move.HMC] *= 1 if config.has_gradient else min(config.dim, 16)
    counts[Move.INDEPENDENCE] = (reference.mixture.count > 1) * (steps if config.is_cheap else 1)
    counts[Move.COMPONENT_SWAP] = reference.mode_count > 1
    counts[Move.COORDINATE] = config.dim * state.uses_coordinate_moves
    evaluations = draw_count * config.num_walkers * schedule.count_evaluations()
    repeats = max(
        1,
        round(
            _MIN_ROUND_MICROSECONDS
            * (1 + int(reference.mixture.count - 1) / 8)
            / (evaluations * reference.estimate_microseconds(config, with_gradient=True))
        ),
    )
    return schedule._replace(
        move_counts=counts * max(repeats, thinning), individual_rate=np.float64(adaptation_rate)
    )


def _replace_outlying_walkers(state: AdaptationState, record: Round) -> Round:
    """Restart, from others of their mode, the walkers that are stuck or far below those others."""
    modes = state.reference.mode_labels[record.label[:, -1].astype(int)]
    level = (
        record.log_density
        + state.reference.transport.apply(record.latent[..., -1]).log_det[:, None]
    )[:, -1]
    is_moving = record.info.accepted_count[:, -8:].any(1) & np.isfinite(level)
    sources = np.arange(len(modes))
    for mode in np.unique(modes[is_moving]):
        typical = np.quantile(level[is_moving & (modes == mode)], 0.6)
        floor = typical - 10 * state.config.dim**0.5 - 10
        is_typical = (modes == mode) & is_moving & (level > floor)
        is_outlier = (modes == mode) & ~is_typical
        sources[is_outlier] = state.evaluator.rng.choice(
            np.flatnonzero(is_typical), is_outlier.sum()
        )
    state.walkers = state.walkers._replace(latent=state.walkers.latent[:, sources])
    late_step_sizes = record.step_size[sources, record.step_size.shape[1] // 2 :]
    state.set_step_size(float(np.median(late_step_sizes)))
    arrays = (array[..., sources, :] for array in record[:-1])
    return Round._make([*arrays, record.info])


def _reweight_modes(reference: Reference, record: Round) -> Reference:
    """By the walkers' visits if they change modes often, and otherwise by the mean of log f."""
    modes = reference.mode_labels[record.label.astype(int)]
    weights = np.bincount(reference.mode_labels, reference.mixture.weights)
    visits = np.bincount(modes.ravel(), minlength=len(weights))
    if np.sum(np.diff(modes) != 0) > 2 * len(modes):
        return set_mode_weights(reference, np.log(visits + 0.3 * modes.size * weights))
    excess = np.bincount(
        modes.ravel(), record.log_weight.ravel() - record.log_weight.mean(), len(weights)
    )
    return set_mode_weights(reference, np.log(weights) + excess / (visits + 1))


def refit_to_draws(state: AdaptationState, draws: Draws, *, finds_scales: bool = True) -> Reference:
    """The mixture refitted if it has several components, and otherwise the transport too."""
    config, reference = state.config, state.reference
    if reference.mixture.count > 1:
        return refit_mixture(state.evaluator, reference, draws, can_split=False)
    conditionals = [reference.transport.conditional]
    # Few draws enter a funnel's neck, so chance could discard a map that is fitting well.
    is_close = (
        state.latest_round
        and estimate_divergence(state.latest_round.log_weight) < _CLOSE_DIVERGENCE
    )
    if reference.transport.conditional.is_active and not is_close:
        conditionals.append(config.make_identity_transport().conditional)
    if finds_scales and config.has_gradient:
        conditionals += state.propose_conditionals(draws)
    return refit_transport(config, reference, draws, conditionals, draws.size / 2)


@dataclasses.dataclass
class _RoundHistory:
    """What successive rounds have shown."""

    widest: np.ndarray | float = np.nan  # each coordinate's largest 99% range
    round_count: int = 0  # consecutive rounds in which the fit gained little

    def is_range_growing(self, draws: Draws) -> bool:
        """Along a ridge q grows at its ends, with little gain, for as long as the range does."""
        width = np.ptp(np.quantile(draws.points, [0.005, 0.995], axis=1), 0)
        chance = _RANGE_TOLERANCE * math.sqrt(math.log(len(width) + 1) / draws.size)
        is_growing = (width > (1 + chance) * self.widest).any()
        self.widest = np.fmax(self.widest, width)
        return bool(is_growing)

    def record_round(self, is_settled: bool, gain: float, divergence: float) -> bool:
        """Returns whether the fit has converged."""
        is_flat = is_settled and gain < _MIN_GAIN + _MIN_RELATIVE_GAIN * divergence
        self.round_count = (self.round_count + 1) * is_flat
        return self.round_count >= (1 if divergence < _MIN_GAIN else 2)


def _keep_if_better(
    state: AdaptationState, fitted: Reference, record: Round
) -> tuple[float, float]:
    """Returns the gain of `fitted` over the reference that made `record`, and its divergence."""
    log_weights = fitted.compute_log_weights(pull_back_draws(fitted.transport, record.get_draws()))
    divergence = estimate_divergence(log_weights)
    # Overfitting can inflate either estimate of the gain, but seldom both.
    gains = (
        float(np.mean(record.log_weight.ravel() - log_weights)),
        estimate_divergence(record.log_weight) - divergence,
    )
    if not max(gains) < 0:
        state.set_reference(fitted)
    return min(gains), divergence


def refine_by_mcmc(state: AdaptationState, *, fits_transport: bool) -> bool:
    """Rounds of sweeps and refits: of the transport and one Gaussian, or else of the mixture.

    Returns whether the fit converged within the rounds that `state.budget_scale` allows.
    """
    config, evaluator = state.config, state.evaluator
    is_cold = state.latest_round is None
    size = float(_FIRST_ROUND_DRAWS if is_cold else 4 * _FIRST_ROUND_DRAWS)
    max_size = max(state.budget_scale, 0.25) * np.clip(
        4 * config.dim, 256 if fits_transport else 512, 1024
    )
    next_measurement, thinning, convergence = 0, 1, _RoundHistory()
    earlier, is_stationary = None, False
    for index in range(max(2, int(_MAX_ROUNDS * state.budget_scale**0.5))):
        draw_count = max(int(size / config.num_walkers), 16)
        adaptation_rate = 0.3 if convergence.round_count else 0.8
        schedule = _make_round_schedule(state, draw_count, adaptation_rate, thinning)
        record = _replace_outlying_walkers(state, state.run_round(schedule, draw_count))
        if not np.isfinite(record.log_weight[:, -1]).all():
            continue
        if earlier is None:
            record = record.drop_first(draw_count // 2)
        # The previous round's draws are kept once the walkers have stopped drifting.
        is_stationary = (
            earlier is not None
            and abs(record.log_density.mean() - earlier.log_density.mean())
            < record.log_density.std()
        )
        pooled = earlier.extend(record) if earlier and is_stationary else record
        draws = pooled.get_draws().zero_non_finite_gradients()
        draws, earlier = draws.take(np.isfinite(draws.log_density)), record
        reference, spent = state.reference, evaluator.evaluation_count
        if fits_transport:
            finds_scales = bool(index or not is_cold) and spent >= next_measurement
            fitted = refit_to_draws(state, draws, finds_scales=finds_scales)
            # Finding scales may take half of the evaluations.
            next_measurement = max(next_measurement, 2 * evaluator.evaluation_count - spent)
        else:
            fitted = _reweight_modes(reference, record) if reference.mode_count > 1 else reference
            fitted = refit_mixture(evaluator, fitted, draws, can_split=is_stationary or not is_cold)
        gain, divergence = _keep_if_better(state, fitted, record)
        is_growing = convergence.is_range_growing(draws) and not fits_transport
        rate = measure_rates(config, reference, record)[:-1].min()
        has_mixed = rate * draw_count > _MIN_MIXING_TIMES
        is_settled = has_mixed and not is_growing and (is_stationary or not (is_cold or index))
        if convergence.record_round(is_settled, gain, divergence):
            return True
        if is_stationary and not has_mixed:
            thinning = min(2 * thinning, _MAX_THINNING)
        size = min(size * _ROUND_GROWTH, max_size)
    return bool(convergence.round_count or is_stationary)
