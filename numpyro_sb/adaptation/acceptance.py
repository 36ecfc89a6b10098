"""How often draws from q would be accepted, from log f alone."""

from typing import NamedTuple

import numpy as np
from scipy.special import softmax

# The parts of π, by largest f, in which walkers stick. ArviZ's tail ESS is that of the second.
_TAIL_FRACTIONS, _MIN_ACCEPTANCE_RATIO = (0.2, 0.05), 0.05


class Acceptance(NamedTuple):
    overall: float
    tail: float
    far_tail: float


def estimate_acceptance(
    proposal_log_weights: np.ndarray, log_weights: np.ndarray | None = None
) -> Acceptance:
    """The acceptance rate of draws from q: overall, and in the parts of π where f is largest.

    `log_weights` are at draws from π. Without them, the proposals stand in by their weights.
    """
    ordered = np.sort(proposal_log_weights)
    if not np.isfinite(ordered[-1]):
        return Acceptance(0.0, 0.0, 0.0)
    current = ordered[np.isfinite(ordered)] if log_weights is None else np.sort(log_weights, None)
    masses = softmax(current) if log_weights is None else np.full(len(current), 1 / len(current))
    below = np.searchsorted(ordered, current)
    log_sums = np.append(-np.inf, np.logaddexp.accumulate(ordered))[below]
    accepted = np.exp(log_sums - current) + len(ordered) - below
    acceptance = accepted.clip(min=1e-9) / len(ordered)
    tails = [(masses.cumsum() - 1 + fraction).clip(0, masses) for fraction in _TAIL_FRACTIONS]
    # A few outliers must not decide alone.
    waits = 1 / acceptance.clip(min=_MIN_ACCEPTANCE_RATIO * (masses @ acceptance))
    wide, narrow = (float(tail.sum() / (tail @ waits)) for tail in tails)
    # Only draws from π resolve the far tail.
    return Acceptance(float(masses @ acceptance), wide, wide if log_weights is None else narrow)
