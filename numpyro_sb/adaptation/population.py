"""Fit q without gradients, to every draw from every earlier q.

This is adaptive multiple importance sampling: each draw is weighted by π over the mixture of all
proposals, so one that lands where an earlier q was too narrow counts in each later fit.
"""

import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_sb.adaptation.acceptance import Acceptance, estimate_acceptance
from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.importance import (
    refine_by_importance_sampling,
    resample_draws,
    restart_walkers,
)
from numpyro_sb.adaptation.mixture_fit import set_mode_weights
from numpyro_sb.adaptation.reference import Reference, pull_back_draws, select_cheapest
from numpyro_sb.adaptation.refinement import refit_mixture, refit_transport, split_draws
from numpyro_sb.adaptation.state import AdaptationState

# Each round adds this fraction to the pool, and this fraction of a round is from a widened q.
_POOL_GROWTH, _WIDE_FRACTION, _MAX_ROUNDS = 0.3, 0.3, 15
# At num_warmup=1000, the pool needs this many effective draws, and more if q's tail is poor.
_MIN_EFFECTIVE_COUNT = 300
# Refitting stops after this many rounds that together save fewer evaluations than they took.
_MAX_STALLED_ROUNDS = 2
# What a run costs, in draws from q, if they are all accepted.
_SAMPLING_EVALUATIONS = 2000
# Acceptance rates: of a q not worth more rounds, and in the far tail of one that needs none.
_MIN_ACCEPTANCE, _SUFFICIENT_ACCEPTANCE = 0.05, 0.6
_MIN_EQUAL_WEIGHTS, _MAX_RESAMPLED_COUNT, _MIN_ROUND_DRAWS = 8, 8192, 200
# A draw counts for up to this many nats more than its mass, as its log f exceeds the mean.
_MAX_EXCESS = 3.0


def _compute_log_proposal(reference: Reference, positions: np.ndarray) -> np.ndarray:
    """log q, in the target's coordinates."""
    flat = Draws(positions, np.zeros(positions.shape[1]), np.zeros_like(positions))
    return -reference.compute_log_weights(pull_back_draws(reference.transport, flat))


class _Pool:
    """Draws in a random order, and the density of all proposals together at each."""

    def __init__(self, dim: int) -> None:
        self.draws = Draws(np.zeros((dim, 0)), np.zeros(0), np.zeros((dim, 0)))
        self._log_proposal = np.zeros(0)
        self._proposals: list[tuple[Reference, int]] = []

    @property
    def draw_count(self) -> int:
        return sum(count for _, count in self._proposals)

    @property
    def log_weights(self) -> np.ndarray:
        return self.draws.log_density - self._log_proposal

    def add_draws(self, reference: Reference, new: Draws, rng: np.random.Generator) -> None:
        self._proposals.append((reference, new.size))
        own = np.log(new.size) + _compute_log_proposal(reference, self.draws.points)
        new = new.take(np.isfinite(new.log_density))
        terms = [np.log(n) + _compute_log_proposal(q, new.points) for q, n in self._proposals]
        log_proposal = np.append(np.logaddexp(self._log_proposal, own), logsumexp(terms, 0))
        order = rng.permutation(np.flatnonzero(np.isfinite(log_proposal)))
        self.draws, self._log_proposal = self.draws.extend(new).take(order), log_proposal[order]


def _count_effective(log_weights: np.ndarray) -> float:
    return float(1 / np.square(softmax(log_weights)).sum())


def _truncate_weights(log_weights: np.ndarray, dim: int) -> np.ndarray:
    """The largest are made equal, so that a few draws cannot collapse the fit."""
    count = min(_MIN_EQUAL_WEIGHTS + dim, len(log_weights))
    return np.minimum(log_weights, np.sort(log_weights)[-count])


def _refit_to_pool(evaluator: DensityEvaluator, reference: Reference, pool: _Pool) -> Reference:
    """Walkers stick where f is large, so draws there count for more than their mass."""
    config = evaluator.config
    log_f = pool.draws.log_density - _compute_log_proposal(reference, pool.draws.points)
    excess = (log_f - softmax(pool.log_weights) @ log_f).clip(0, _MAX_EXCESS)
    log_weights = _truncate_weights(pool.log_weights + excess, config.dim)
    effective_count = _count_effective(log_weights)
    count = min(int(2 * effective_count), _MAX_RESAMPLED_COUNT)
    draws = resample_draws(pool.draws, log_weights, count, evaluator.rng)
    if reference.mixture.count == 1:
        training, held_out = split_draws(draws)
        conditionals = [reference.transport.conditional]
        candidates = [
            reference,
            refit_transport(config, reference, training, conditionals, effective_count),
        ]
        scores = [q.compute_log_weights(pull_back_draws(q.transport, held_out)) for q in candidates]
        reference = candidates[select_cheapest(config, candidates, scores)]
    elif reference.mode_count > 1:
        latent = pull_back_draws(reference.transport, pool.draws).points
        modes = reference.assign_modes(latent)
        masses = np.bincount(modes, softmax(pool.log_weights), reference.mode_count)
        previous = np.bincount(reference.mode_labels, reference.mixture.weights)
        reference = set_mode_weights(reference, np.log(masses + 0.2 * previous))
    return refit_mixture(evaluator, reference, draws, can_split=True)


def _estimate_pooled_acceptance(state: AdaptationState, pool: _Pool) -> Acceptance:
    """The pool stands in for draws from π, which reach further into the tail of f than q's own."""
    draws = resample_draws(pool.draws, pool.log_weights, _MAX_RESAMPLED_COUNT, state.evaluator.rng)
    log_weights = draws.log_density - _compute_log_proposal(state.reference, draws.points)
    return estimate_acceptance(state.draw_weighted()[1], log_weights)


def _refine_by_population(state: AdaptationState) -> bool:
    """Returns whether the pool came to represent π, so that no MCMC round is needed."""
    config, evaluator, rng = state.config, state.evaluator, state.evaluator.rng
    pool, costs = _Pool(config.dim), []
    round_count = max(2, int(_MAX_ROUNDS * min(state.budget_scale, 2) ** 0.25))
    for index in range(round_count):
        if index:
            state.set_reference(_refit_to_pool(evaluator, state.reference, pool))
            count = max(int(_POOL_GROWTH * pool.draw_count), _MIN_ROUND_DRAWS)
            state.weighted_draws = state.reference.draw_weighted(evaluator, count)
        draws, wide = state.draw_weighted()[0], state.reference.widen()
        pool.add_draws(state.reference, draws, rng)
        pool.add_draws(
            wide, wide.draw_weighted(evaluator, int(_WIDE_FRACTION * draws.size))[0], rng
        )
        if pool.draws.size < 2 * (config.dim + _MIN_EQUAL_WEIGHTS):
            return False
        state.acceptance = acceptance = _estimate_pooled_acceptance(state, pool)
        # The evaluations of the whole run, if it stopped refitting here.
        costs.append(
            pool.draw_count + state.budget_scale * _SAMPLING_EVALUATIONS / acceptance.far_tail
        )
        is_stalled = int(np.argmin(costs)) <= index - _MAX_STALLED_ROUNDS
        required = min(state.budget_scale, 1) * _MIN_EFFECTIVE_COUNT / acceptance.tail
        effective_count = _count_effective(pool.log_weights)
        if effective_count > required and (
            is_stalled or acceptance.far_tail > _SUFFICIENT_ACCEPTANCE
        ):
            break
        if index > round_count / 2 and acceptance.overall < _MIN_ACCEPTANCE:
            break
    restart_walkers(state, pool.draws, pool.log_weights)
    return effective_count > min(state.budget_scale, 1) * _MIN_EFFECTIVE_COUNT


def refine_without_mcmc(state: AdaptationState) -> bool:
    """Returns whether that was enough. With gradients, one q's few draws determine the next."""
    has_gradient = state.config.has_gradient
    return refine_by_importance_sampling(state) if has_gradient else _refine_by_population(state)
