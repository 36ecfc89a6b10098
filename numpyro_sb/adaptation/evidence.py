"""Estimate a warmed-up chain's evidence, with as much annealing as its weights turn out to need."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.estimators import (
    GROUP_SIZE,
    Estimate,
    estimate_by_bridge,
    estimate_pareto_k,
)
from numpyro_sb.adaptation.evaluator import Round
from numpyro_sb.adaptation.reference import pull_back_draws
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.adaptation.tuning import tune_tempering
from numpyro_sb.mcmc.types import Move, Schedule

# The error aimed for from a chain of 1,000 draws. It falls as the root of the chain's length.
TARGET_ERROR, _MIN_DRAWS = 0.04, 1000
_MIN_OVERLAP = 30
# More draws are taken instead of annealing if up to this many times as many are enough.
_MAX_GROWTH = 16
# Where they are cheap, this many times as many draws are taken as the target error needs.
_REFINEMENT_FACTOR, _REFINEMENT_MICROSECONDS = 9, 3e6
_MAX_TEMPERATURES = 4096
# What the annealed draws of one chain may cost, in estimated CPU time.
_MAX_ANNEALING_MICROSECONDS, _MIN_ANNEALED_DRAWS = 3e7, 128
# What one chain may spend to reach a tolerance.
MAX_DRAWS, MAX_EVALUATIONS = 2**22, 2**28
# The margin on the number of draws that a tolerance is predicted to need.
_GROWTH_MARGIN = 1.25
# A round records every position, so long ones are made in parts of this many buffers.
_BUFFERS_PER_ROUND = 4


class ChainEvidence(NamedTuple):
    estimate: Estimate
    pareto_k: float
    method: str


class _LogWeights(NamedTuple):
    """Of draws from q and from π, as (group, draw)."""

    forward: np.ndarray
    backward: np.ndarray

    def extend(self, later: _LogWeights) -> _LogWeights:
        return _LogWeights(*map(np.concatenate, zip(self, later, strict=True)))


def _draw_forward(state: AdaptationState, count: int) -> np.ndarray:
    size = state.config.buffer_size
    return np.concatenate(
        [state.reference.draw_weighted(state.evaluator, size)[1] for _ in range(-(-count // size))]
    )[:, None]


def _run_rounds(state: AdaptationState, schedule: Schedule, count: float) -> Iterator[Round]:
    """At least `count` draws in all, in whole groups from each walker."""
    length = GROUP_SIZE * int(np.ceil(count / state.config.num_walkers / GROUP_SIZE))
    step = _BUFFERS_PER_ROUND * state.config.draws_per_walker
    for start in range(0, length, step):
        yield state.run_round(schedule, min(step, length - start))


def _draw_plain(
    state: AdaptationState, schedule: Schedule, forward_count: float, backward_count: float
) -> _LogWeights:
    forward = _draw_forward(state, int(forward_count))
    rounds = _run_rounds(state, schedule, backward_count)
    return _LogWeights(
        forward, np.concatenate([each.log_weight.reshape(-1, GROUP_SIZE) for each in rounds])
    )


def _draw_annealed(state: AdaptationState, schedule: Schedule, count: float) -> _LogWeights:
    parts = (
        _LogWeights(
            each.info.forward_log_weight.reshape(-1, 1),
            each.info.reverse_log_weight.reshape(-1, GROUP_SIZE),
        )
        for each in _run_rounds(state, schedule, count)
    )
    return functools.reduce(_LogWeights.extend, parts)


def _predict_growth(estimate: Estimate, target: float) -> float:
    """How many times as many draws give the `target` error and enough overlap."""
    return max(
        (estimate.standard_error / target) ** 2, 2 * _MIN_OVERLAP / max(estimate.overlap, 1e-9)
    )


def _extend_to_tolerance(
    state: AdaptationState,
    weights: _LogWeights,
    draw: Callable[[float, float], _LogWeights],
    tolerance: float | None,
    method: str,
) -> ChainEvidence:
    """Add draws until the error is within `tolerance`, unless that would pass the limits."""
    estimate = estimate_by_bridge(*weights)
    while tolerance and (growth := _predict_growth(estimate, tolerance)) > 1:
        if not (
            growth * weights.backward.size < MAX_DRAWS
            and growth * state.evaluator.evaluation_count < MAX_EVALUATIONS
        ):
            break
        extra = min(_GROWTH_MARGIN * growth, _MAX_GROWTH) - 1
        weights = weights.extend(draw(extra * weights.forward.size, extra * weights.backward.size))
        estimate = estimate_by_bridge(*weights)
    return ChainEvidence(estimate, estimate_pareto_k(weights.forward), method)


def estimate_log_evidence(
    state: AdaptationState,
    schedule: Schedule,
    positions: np.ndarray,
    num_draws: int,
    tolerance: float | None = None,
) -> ChainEvidence:
    """Bridge sampling between q and π, annealed if they hardly overlap.

    `positions` are draws from π, as (walker, draw, coordinate). `tolerance` is the standard error
    to reach; without it, the work follows `num_draws`.
    """
    config, reference = state.config, state.reference
    num_draws = int(np.clip(num_draws, _MIN_DRAWS, 16 * _MIN_DRAWS))
    # A small tolerance is a reason for more draws, but not for annealing.
    target = max(TARGET_ERROR * np.sqrt(_MIN_DRAWS / num_draws), tolerance or 0)
    if config.euler:
        schedule = state.make_hmc_schedule()._replace(
            move_counts=4.0 * (np.arange(len(Move)) == Move.HMC)
        )
    draws = state.evaluator.evaluate(positions.reshape(-1, config.dim).T.astype(float))
    backward = reference.compute_log_weights(pull_back_draws(reference.transport, draws))
    # Further draws from q are made only if a short first batch does not meet the tolerance.
    forward_count = num_draws * (8 if config.is_cheap else 1)
    for count in [_MIN_DRAWS, forward_count] if tolerance else [forward_count]:
        weights = _LogWeights(_draw_forward(state, count), backward.reshape(-1, GROUP_SIZE))
        estimate = estimate_by_bridge(*weights)
        if (growth := _predict_growth(estimate, target)) <= 1 or count == forward_count:
            break
    step_cost = reference.estimate_microseconds(config, with_gradient=True)
    if growth < _MAX_GROWTH and tolerance is None:
        counts = (
            schedule.move_counts.sum()
            + schedule.move_counts[Move.HMC] * schedule.num_integration_steps
        )
        cost = backward.size * counts * step_cost
        affordable = _REFINEMENT_MICROSECONDS / cost / (1 + 2 * schedule.num_temperatures)
        growth = max(growth, min(_REFINEMENT_FACTOR * growth, affordable, _MAX_GROWTH))
    draw_plain = functools.partial(_draw_plain, state, schedule)
    if 1 < growth <= _MAX_GROWTH:
        weights = draw_plain(growth * weights.forward.size, growth * backward.size)
        estimate = estimate_by_bridge(*weights)
    if estimate.overlap > _MIN_OVERLAP and estimate.standard_error < 1.5 * target:
        return _extend_to_tolerance(state, weights, draw_plain, tolerance, "bridge sampling")

    if not schedule.num_temperatures:
        steps = np.minimum(schedule.num_integration_steps, 6)
        schedule = tune_tempering(
            state, schedule._replace(num_integration_steps=steps), _MAX_TEMPERATURES
        )[0]
    cost = 2 * schedule.num_temperatures * schedule.num_integration_steps * step_cost
    count = min(_MAX_ANNEALING_MICROSECONDS / cost, num_draws) if tolerance is None else 0
    return _extend_to_tolerance(
        state,
        _draw_annealed(state, schedule, max(count, _MIN_ANNEALED_DRAWS)),
        lambda _, count: _draw_annealed(state, schedule, count),
        tolerance,
        "annealed bridge sampling",
    )
