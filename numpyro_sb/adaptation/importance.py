"""Refit the reference to its own weighted draws, which needs no sweep."""

import numpy as np
from scipy.special import logsumexp, softmax

from numpyro_sb.adaptation.acceptance import Acceptance, estimate_acceptance
from numpyro_sb.adaptation.evaluator import Draws
from numpyro_sb.adaptation.mixture_fit import set_mode_weights
from numpyro_sb.adaptation.reference import Reference, pull_back_draws
from numpyro_sb.adaptation.refinement import refit_mixture, refit_transport
from numpyro_sb.adaptation.state import AdaptationState

# Acceptance rates of draws from q: enough to refit q to them, to need no MCMC, and to stop.
_USABLE_ACCEPTANCE, _SUFFICIENT_ACCEPTANCE, _EXCELLENT_ACCEPTANCE = 0.15, 0.6, 0.85
_NEAR_CONSTANT_ACCEPTANCE, _TAIL_DRAW_COUNT = 0.9, 800


def resample_draws(
    draws: Draws, log_weights: np.ndarray, count: int, rng: np.random.Generator
) -> Draws:
    """Systematically, so that copies stay adjacent."""
    return draws.take(
        np.searchsorted(
            softmax(log_weights).cumsum(), (np.arange(count) + rng.random()) / count
        ).clip(max=draws.size - 1)
    )


def restart_walkers(state: AdaptationState, draws: Draws, log_weights: np.ndarray) -> None:
    chosen = resample_draws(draws, log_weights, state.config.num_walkers, state.evaluator.rng)
    latent = pull_back_draws(state.reference.transport, chosen).points
    state.walkers = state.walkers._replace(latent=latent)


def estimate_mode_masses(reference: Reference, draws: Draws, log_weights: np.ndarray) -> np.ndarray:
    """The log mass of each mode, from draws of q."""
    latent = pull_back_draws(reference.transport, draws).points
    modes = reference.assign_modes(latent)
    log_masses = np.log(np.bincount(reference.mode_labels, reference.mixture.weights))
    overall = logsumexp(log_weights) - np.log(draws.size)
    for mode in range(len(log_masses)):
        own = log_weights[modes == mode]
        log_masses[mode] += logsumexp(own) - np.log(len(own)) if len(own) > 3 else overall
    return log_masses


def _refit_while_improving(state: AdaptationState) -> Acceptance:
    config, rng = state.config, state.evaluator.rng
    draws, log_weights = state.draw_weighted()
    acceptance = estimate_acceptance(log_weights)
    while acceptance.overall > _USABLE_ACCEPTANCE and acceptance.tail < _EXCELLENT_ACCEPTANCE:
        reference, weighted = state.reference, state.weighted_draws
        resampled = resample_draws(draws, log_weights, draws.size, rng).zero_non_finite_gradients()
        if reference.mode_count == 1:
            conditionals = [reference.transport.conditional]
            if conditionals[0].is_active and acceptance.tail < _SUFFICIENT_ACCEPTANCE:
                conditionals += state.propose_conditionals(resampled)
            fitted = refit_transport(
                config, reference, resampled, conditionals, acceptance.overall * draws.size
            )
        else:
            fitted = set_mode_weights(
                reference, estimate_mode_masses(reference, draws, log_weights)
            )
            fitted = refit_mixture(state.evaluator, fitted, resampled, can_split=False)
        state.set_reference(fitted)
        previous, (draws, log_weights) = acceptance, state.draw_weighted()
        acceptance = estimate_acceptance(log_weights)
        if acceptance.overall < previous.overall + 0.05:
            if acceptance.overall < previous.overall - 0.05:
                state.set_reference(reference)
                state.weighted_draws, acceptance = weighted, previous
            break
    return acceptance


def refine_by_importance_sampling(state: AdaptationState) -> bool:
    """Returns whether q came so close to π that no MCMC round is needed."""
    # A fit that is not excellent is repeated from more draws, which show more skewed marginals.
    for required_acceptance in _EXCELLENT_ACCEPTANCE, _SUFFICIENT_ACCEPTANCE:
        acceptance = _refit_while_improving(state)
        if acceptance.tail < _SUFFICIENT_ACCEPTANCE:
            break
        # A few draws can hide a heavy tail of f, unless its bulk is nearly constant.
        if acceptance.overall < _NEAR_CONSTANT_ACCEPTANCE:
            acceptance = estimate_acceptance(state.extend_weighted(_TAIL_DRAW_COUNT))
        if acceptance.tail >= required_acceptance:
            restart_walkers(state, *state.draw_weighted())
            return True
    return False
