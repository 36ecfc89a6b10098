"""Choose the cheapest counts of moves that make the draws nearly independent."""

import math
from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from numpyro_sb.adaptation.acceptance import estimate_acceptance
from numpyro_sb.adaptation.evaluator import Round
from numpyro_sb.adaptation.reference import NEGLIGIBLE_MASS, Reference
from numpyro_sb.adaptation.state import AdaptationState, make_schedule
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.types import EulerConfig, Move, SamplerConfig, Schedule

# The lag-1 autocorrelation aimed for. Thinning further is worthwhile where evaluations are cheap.
_CHEAP_AUTOCORRELATION, _EXPENSIVE_AUTOCORRELATION = 0.1, 0.15
# Each kind of move gets at least this fraction of the cost, whatever the fit says.
_FLOOR_FRACTION = 0.03
# At num_warmup=1000 a draw may cost the larger of these.
_MAX_DRAW_EVALUATIONS, _MAX_DRAW_MICROSECONDS = 1500, 4000.0
_PILOT_DRAWS, _MAX_PILOTS, _LONG_LAG = 192, 5, 4
_MAX_INTEGRATION_STEPS = 400
_MIN_UNTUNED_ACCEPTANCE = 0.15
_MAX_EULER_PATHS = 16
_MIN_TUNING_GAIN, _MANY_STEPS = 1.1, 10
# A trajectory grows by a factor if its rate is below a limit, and the rate per gradient gains this.
_LENGTHENINGS = (3, 0.7, 0.7), (2, 0.4, _MIN_TUNING_GAIN)
_MIN_RELATIVE_ACCEPTANCE = 0.4
_MAX_DIVERGENT_FRACTION, _CAUTIOUS_ACCEPTANCE = 0.005, 0.93
# Nats lost over a tempered transition, at which about three in five are accepted.
_TARGET_DISSIPATION = 0.6


class TunedSweep(NamedTuple):
    schedule: Schedule
    autocorrelation: float  # at lag 1, of the slowest statistic


def measure_rates(
    config: SamplerConfig, reference: Reference, record: Round, assumed_changes: int = 0
) -> np.ndarray:
    """How fast autocorrelations decay per draw.

    The statistics are each coordinate's normal score within its mode, that score's square, and
    last the mode, to whose observed changes `assumed_jumps` are added.
    """
    _, walker_count, length = record.position.shape
    count = walker_count * length
    modes, scores = reference.mode_labels[record.label.astype(int)], np.empty_like(record.position)
    for mode in np.unique(modes):
        ranks = record.position[:, modes == mode].argsort(1, kind="stable").argsort(1)
        scores[:, modes == mode] = ndtri((np.arange(ranks.shape[1]) + 0.5) / ranks.shape[1])[ranks]
    weights = np.bincount(reference.mode_labels, reference.mixture.weights)
    chance = 1 - weights @ weights
    # By site, so that a slow hyperparameter is not taken for chance among its many effects.
    multiplicity = np.log(1 / config.coordinate_probabilities).clip(min=0) ** 0.5

    def measure_at(lag: int) -> np.ndarray:
        """1 - the autocorrelation."""
        decays = []
        for statistic in scores, scores**2:
            jumps = np.square(statistic[..., lag:] - statistic[..., :-lag]) / (
                2 * statistic.var((1, 2), keepdims=True)
            )
            # The minimum of many estimates is biased low, so each shrinks towards the median.
            decay, error = jumps.mean((1, 2)), jumps.std((1, 2)) * np.sqrt(lag / count)
            upper = decay + multiplicity * error
            decays.append(decay.clip(min=np.median(decay)).clip(max=upper))
        is_mode_change = modes[:, lag:] != modes[:, :-lag]
        decays.append(
            [
                (is_mode_change.sum() + assumed_changes) / (chance * is_mode_change.size)
                if chance > NEGLIGIBLE_MASS
                else 1.0
            ]
        )
        return np.clip(np.concatenate(decays), 1e-6, 0.95)

    # A slow part of a statistic, such as which of two wells it is in, shows only at a longer lag.
    near, far = measure_at(1), measure_at(_LONG_LAG)
    return np.minimum(-np.log1p(-near), np.where(far < 0.7, -np.log1p(-far) / _LONG_LAG, np.inf))


def _cover_statistics(rates: np.ndarray, costs: np.ndarray, target: float) -> np.ndarray:
    """Counts of moves whose rates, (move, statistic), sum to `target` for every statistic."""
    counts, efficiency = np.zeros(len(costs)), rates / costs[:, None]
    while (deficit := target - counts @ rates).max() > 1e-6:
        statistic = np.argmax(deficit / efficiency.max(0))
        move = efficiency[:, statistic].argmax()
        counts[move] += deficit[statistic] / rates[move, statistic]
    return counts


def run_pilot(state: AdaptationState, schedule: Schedule) -> Round:
    return state.run_round(
        schedule, max(-(-_PILOT_DRAWS // state.config.num_walkers), 3 * _LONG_LAG)
    )


def _measure_schedule(state: AdaptationState, schedule: Schedule) -> np.ndarray:
    return measure_rates(state.config, state.reference, run_pilot(state, schedule))


def _is_step_too_long(record: Round) -> bool:
    """Whether some walkers accept far fewer HMC moves than the others. More moves do not help."""
    info = record.info
    counts = info.move_counts[Move.HMC].sum(1)
    rates = info.acceptance_sums[Move.HMC].sum(1) / counts.clip(min=1)
    is_measured = counts.min() >= 3 * _LONG_LAG
    return bool(is_measured and np.quantile(rates, 0.05) < _MIN_RELATIVE_ACCEPTANCE * rates.max())


def _tune_step_size(state: AdaptationState) -> Schedule:
    """Returns the schedule of one quarter turn."""
    schedule = state.make_hmc_schedule()
    for _ in range(2):
        record = state.run_round(
            schedule._replace(pooled_rate=np.float64(0.4)), max(96 // state.config.num_walkers, 12)
        )
        state.set_step_size(math.exp(np.log(record.step_size[:, 4:]).mean()))
        is_divergent = record.info.divergence_count.mean() > _MAX_DIVERGENT_FRACTION
        acceptance = _CAUTIOUS_ACCEPTANCE if is_divergent else schedule.target_acceptance
        previous, schedule = (
            schedule,
            state.make_hmc_schedule(_MAX_INTEGRATION_STEPS)._replace(
                target_acceptance=np.float64(acceptance)
            ),
        )
        if acceptance == previous.target_acceptance:
            break
    steps = int(schedule.num_integration_steps)
    state.set_step_size(min(state.walkers.step_size[0], np.pi / 2 / steps * 1.05))
    return schedule


def _try_longer_step(
    state: AdaptationState, schedule: Schedule, rates: np.ndarray
) -> tuple[Schedule, np.ndarray]:
    """Where kinks limit the step, and not stiffness, twice the step loses few more proposals."""
    step_size, steps = state.walkers.step_size[0], schedule.num_integration_steps
    state.set_step_size(2 * step_size)
    trial = schedule._replace(num_integration_steps=(steps + 1) // 2)
    pilot = run_pilot(state, trial)
    trial_rates = measure_rates(state.config, state.reference, pilot)
    is_stiff = pilot.info.divergence_count.any() or _is_step_too_long(pilot)
    if not is_stiff and 2 * trial_rates[:-1].min() > _MIN_TUNING_GAIN * rates[:-1].min():
        return trial, trial_rates
    state.set_step_size(step_size)
    return schedule, rates


def _lengthen_trajectory(
    state: AdaptationState, schedule: Schedule, rates: np.ndarray
) -> tuple[Schedule, np.ndarray]:
    """Where q is too narrow, short trajectories are a random walk, whose rate a pilot overstates.

    A half turn is skipped, since it would only mirror the coordinates that q fits well.
    """
    for factor, max_rate, min_gain in _LENGTHENINGS:
        steps = schedule.num_integration_steps * factor
        if not (rates[:-1].min() < max_rate and steps <= _MAX_INTEGRATION_STEPS):
            break
        trial = schedule._replace(num_integration_steps=steps)
        trial_rates = _measure_schedule(state, trial)
        if trial_rates[:-1].min() < min_gain * factor * rates[:-1].min():
            break
        schedule, rates = trial, trial_rates
    return schedule, rates


def tune_tempering(
    state: AdaptationState, schedule: Schedule, max_temperatures: int
) -> tuple[Schedule, Round]:
    """Add temperatures until a tempered transition is often accepted, or there are too many."""
    record = state.run_round(schedule._replace(num_temperatures=np.int32(0)), 2)
    ratio = 1 + 1 / np.median(record.step_size) ** 2
    schedule = schedule._replace(precision_ratio=np.float64(ratio), num_temperatures=np.int32(16))
    while True:
        record = state.run_round(schedule, -(-32 // state.config.num_walkers))
        dissipation = np.median(record.info.reverse_log_weight - record.info.forward_log_weight)
        growth = np.clip(np.nan_to_num(dissipation / _TARGET_DISSIPATION, nan=4.0), 1, 4)
        if growth < 1.3 or schedule.num_temperatures >= max_temperatures:
            return schedule, record
        schedule = schedule._replace(
            num_temperatures=np.int32(min(growth * schedule.num_temperatures, max_temperatures))
        )


class _Planner:
    """The measured rates of each kind of move, (move, statistic), and what a move costs."""

    def __init__(
        self, state: AdaptationState, schedule: Schedule, log_weights: np.ndarray | None
    ) -> None:
        config, reference = state.config, state.reference
        self.state, self.schedule = state, schedule
        self.step_cost = reference.estimate_microseconds(config, with_gradient=config.has_gradient)
        self.costs = np.full(
            len(Move), reference.estimate_microseconds(config, with_gradient=False)
        )
        self.costs[Move.HMC] = self.step_cost * schedule.num_integration_steps
        self.max_cost = max(state.budget_scale, 1) * max(
            _MAX_DRAW_EVALUATIONS * self.step_cost, _MAX_DRAW_MICROSECONDS
        )
        self.target = -np.log(
            _CHEAP_AUTOCORRELATION if config.is_cheap else _EXPENSIVE_AUTOCORRELATION
        )
        self.rates = np.zeros((len(Move), 2 * config.dim + 1))
        acceptance = state.acceptance or estimate_acceptance(state.draw_weighted()[1], log_weights)
        self.rates[Move.INDEPENDENCE], self.escape_rate = -np.log1p(
            -np.clip([acceptance.tail, acceptance.far_tail], 1e-9, 0.9)
        )

    def _cover(self) -> np.ndarray:
        """Walkers must also leave the far tail of f, where only draws from q are slow."""
        escape_rates = np.median(self.rates, 1)
        escape_rates[Move.INDEPENDENCE] = self.escape_rate
        return _cover_statistics(
            np.column_stack([self.rates, escape_rates]), self.costs, self.target
        )

    def measure_other_moves(self) -> None:
        """A kind of move is measured only once it could be cheaper than the plan without it."""
        state, dim = self.state, self.state.config.dim
        evaluations = self._cover() @ self.costs / self.costs[0]
        if (
            state.reference.mode_count > 1
            and evaluations > 4
            and not self.rates[Move.COMPONENT_SWAP].any()
        ):
            # A swap keeps the whitened point, so it is credited only with the change of mode.
            rates = _measure_schedule(state, make_schedule({Move.COMPONENT_SWAP: 1}))
            self.rates[Move.COMPONENT_SWAP, -1] = rates[-1]
        if (evaluations > 4 * dim + 4 or state.uses_coordinate_moves) and not self.rates[
            Move.COORDINATE
        ].any():
            self.rates[Move.COORDINATE] = (
                _measure_schedule(state, make_schedule({Move.COORDINATE: dim})) / dim
            )

    def halve_step(self) -> bool:
        """With twice the steps in a trajectory. Returns whether that is allowed."""
        steps = 2 * self.schedule.num_integration_steps
        if steps <= _MAX_INTEGRATION_STEPS:
            self.state.set_step_size(self.state.walkers.step_size[0] / 2)
            self.schedule = self.schedule._replace(num_integration_steps=steps)
            self.costs[Move.HMC] *= 2
        return bool(steps <= _MAX_INTEGRATION_STEPS)

    def plan_schedule(self) -> Schedule:
        counts = self._cover()
        counts *= min(1, self.max_cost / (counts @ self.costs))
        main = np.argmax(counts * self.costs)
        counts[main] = max(1, np.ceil(counts[main] - 0.2))
        floor = _FLOOR_FRACTION * (counts @ self.costs) / (self.costs + self.step_cost)
        floor[Move.COMPONENT_SWAP] *= self.state.reference.mode_count > 1
        return self.schedule._replace(move_counts=np.maximum(counts, floor))


def tune_sweep(state: AdaptationState) -> TunedSweep:
    config = state.config
    is_close = not state.acceptance or state.acceptance.far_tail > _MIN_UNTUNED_ACCEPTANCE
    if state.latest_round is None and is_close:
        # Importance sampling has shown q to be close, so a quarter turn needs few steps.
        state.set_step_size(np.pi / 4 if config.has_gradient else 0.5)
        planner = _Planner(state, state.make_hmc_schedule(), None)
        schedule = planner.plan_schedule()
        return TunedSweep(schedule, float(np.exp(-(schedule.move_counts @ planner.rates).min())))

    schedule = _tune_step_size(state)
    record = run_pilot(state, schedule)
    rates = measure_rates(config, state.reference, record)
    if config.has_gradient:
        if schedule.num_integration_steps >= _MANY_STEPS and not record.info.divergence_count.any():
            schedule, rates = _try_longer_step(state, schedule, rates)
        schedule, rates = _lengthen_trajectory(state, schedule, rates)
    planner = _Planner(state, schedule, record.log_weight)
    planner.rates[Move.HMC] = rates
    for _ in range(_MAX_PILOTS):
        planner.measure_other_moves()
        schedule = planner.plan_schedule()
        rates = predicted = schedule.move_counts @ planner.rates
        if not config.is_cheap and schedule.move_counts.sum() < 4:
            break
        # One move's autocorrelation overstates how fast many mix, so the whole sweep is measured.
        record = run_pilot(state, schedule)
        rates = measure_rates(config, state.reference, record, assumed_changes=1)
        if (
            rates.min() > 0.6 * planner.target
            or schedule.move_counts @ planner.costs > 0.9 * planner.max_cost
        ):
            break
        if config.has_gradient and _is_step_too_long(record) and planner.halve_step():
            schedule = planner.plan_schedule()
            continue
        shortfall = np.where(rates < 0.8 * planner.target, np.clip(rates / predicted, 0.1, 1), 1)
        is_used = schedule.move_counts[:, None] * planner.rates > 0.2 * predicted
        planner.rates *= np.where(is_used, shortfall, 1)
    rate = float(rates.min())

    if rate < 0.3 * planner.target and (
        state.uses_coordinate_moves or state.reference.mode_count > 1
    ):
        annealing = state.make_hmc_schedule(3)
        max_temperatures = int(
            2 * planner.max_cost / (planner.step_cost * annealing.num_integration_steps)
        )
        tempered = tune_tempering(state, annealing, max_temperatures)[0]
        if (tempered_rate := float(_measure_schedule(state, tempered).min())) > rate:
            schedule, rate = tempered, tempered_rate
    return TunedSweep(schedule, float(np.exp(-rate)))


def tune_euler_sweep(state: AdaptationState, euler: EulerConfig) -> TunedSweep:
    """As many Euler paths per draw as make them nearly independent, up to a limit."""
    config = state.config
    if not euler.is_fitted:
        standard = MixtureComponent.from_scale(
            np.zeros(config.dim), np.ones(config.dim), config.rank
        )
        identity = config.make_identity_transport()
        state.set_reference(
            Reference(identity, Mixture.from_components([standard]), np.zeros(1, int))
        )
    rate = float(_measure_schedule(state, make_schedule({Move.INDEPENDENCE: 1})).min())
    count = np.clip(
        np.ceil(-np.log(_EXPENSIVE_AUTOCORRELATION) / rate),
        1,
        _MAX_EULER_PATHS if euler.is_corrected else 1,
    )
    return TunedSweep(make_schedule({Move.INDEPENDENCE: count}), float(np.exp(-rate * count)))
