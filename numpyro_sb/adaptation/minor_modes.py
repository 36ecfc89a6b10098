"""Remove the modes that are negligible, and those that are only local maxima within another.

Their components would trap walkers, and a transport is refitted only to a single component.
"""

import numpy as np
from scipy.special import softmax

from numpyro_sb.adaptation.importance import estimate_mode_masses
from numpyro_sb.adaptation.mixture_fit import (
    merge_overlapping_modes,
    select_modes,
    set_mode_weights,
)
from numpyro_sb.adaptation.reference import NEGLIGIBLE_MASS, Reference
from numpyro_sb.adaptation.state import AdaptationState

_MAX_LIGHT_WEIGHT = 0.05  # relative to the heaviest mode's
_DRAWS_PER_MODE, _ESCAPE_DRAWS, _MAX_TRAPPED_FRACTION = 64, 32, 0.9


def _find_absorbed_modes(
    state: AdaptationState, flat: Reference, is_tested: np.ndarray
) -> np.ndarray:
    """The tested modes whose walkers HMC carries to the others, without their own components."""
    reference, indices = state.reference, np.arange(len(is_tested))
    starts = flat.assign_modes(state.walkers.latent)
    state.set_reference(select_modes(reference._replace(mode_labels=flat.mode_labels), ~is_tested))
    schedule = state.make_hmc_schedule()._replace(individual_rate=np.float64(0.8))
    latent = state.run_round(schedule, _ESCAPE_DRAWS).latent
    state.set_reference(reference)
    state.latest_round = None
    visits = flat.assign_modes(latent.reshape(len(latent), -1)).reshape(len(starts), -1)
    is_trapped = is_tested[visits].mean(1) > _MAX_TRAPPED_FRACTION
    return is_tested & np.isin(indices, starts) & ~np.isin(indices, starts[is_trapped])


def remove_minor_modes(state: AdaptationState) -> None:
    """A mode is negligible if both its weight in q and draws of its own say so.

    Light modes are tested for absorption. So is every component but the heaviest behind a
    conditional map, which makes maxima of its own far from where it was fitted.
    """
    reference, rng = state.reference, state.evaluator.rng
    is_mapped = bool(reference.transport.conditional.is_active)
    if is_mapped:
        reference = reference._replace(mode_labels=np.arange(reference.mixture.count))
    weights = np.bincount(reference.mode_labels, reference.mixture.weights)
    is_tested = weights < (1 if is_mapped else _MAX_LIGHT_WEIGHT) * weights.max()
    if not (is_tested.any() and state.config.has_gradient):
        return
    flat = set_mode_weights(reference, np.zeros(len(weights)))
    weighted = flat.draw_weighted(state.evaluator, _DRAWS_PER_MODE * len(weights))
    masses = np.maximum(weights, softmax(estimate_mode_masses(flat, *weighted)))
    is_removed = masses < NEGLIGIBLE_MASS
    is_removed &= masses[is_removed].sum() < 2 * NEGLIGIBLE_MASS
    if (is_tested & ~is_removed).any():
        is_removed |= _find_absorbed_modes(state, flat, is_tested)
    latent = state.walkers.latent
    sources = np.flatnonzero(~is_removed[flat.assign_modes(latent)])
    if is_removed.any() and len(sources):
        state.walkers = state.walkers._replace(
            latent=latent[:, np.resize(sources, latent.shape[1])]
        )
        state.set_reference(merge_overlapping_modes(select_modes(reference, ~is_removed), rng))
