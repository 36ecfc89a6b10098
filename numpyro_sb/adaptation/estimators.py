"""Estimates of Z from log weights, as (group, draw). Groups are independent, which gives errors."""

from typing import NamedTuple

import numpy as np
import scipy

# Consecutive draws of a walker whose sum counts as one independent term.
GROUP_SIZE = 16


class Estimate(NamedTuple):
    log_value: float
    standard_error: float
    overlap: float  # how many draws the estimate effectively rests on


def estimate_by_importance(forward: np.ndarray) -> Estimate:
    """The mean weight of draws from q. Unbiased for Z."""
    log_value = scipy.special.logsumexp(forward) - np.log(forward.size)
    weights = np.exp(forward - log_value)
    error = weights.mean(1).std(ddof=1) / np.sqrt(len(weights))
    return Estimate(float(log_value), float(error), float(forward.size / np.mean(weights**2)))


def estimate_by_bridge(forward: np.ndarray, backward: np.ndarray) -> Estimate:
    """Bennett's estimate, from the weights of draws from q and of draws from π.

    It solves Σ σ(forward - c) = Σ σ(c - backward), where c is log Z plus the log ratio of the two
    counts. Its terms are bounded, so its variance is finite however heavy the weights' tails.
    """

    def compute_imbalance(shift: float) -> float:
        ahead, behind = (
            scipy.special.logsumexp(scipy.special.log_expit(x))
            for x in (forward - shift, shift - backward)
        )
        return float(ahead - behind)

    if not (np.isfinite(forward).any() and np.isfinite(backward).all()):
        return Estimate(np.nan, np.inf, 0.0)
    low, high = min(backward.min(), forward.max()) - 50, max(backward.max(), forward.max()) + 50
    shift = scipy.optimize.brentq(compute_imbalance, low, high, maxiter=2000)
    terms = scipy.special.expit(forward - shift), scipy.special.expit(shift - backward)
    slope = float(sum(np.sum(each * (1 - each)) for each in terms))
    error = np.sqrt(sum(each.sum(1).var(ddof=1) * len(each) for each in terms)) / max(slope, 1e-300)
    return Estimate(float(shift - np.log(forward.size / backward.size)), float(error), slope)


def estimate_pareto_k(log_weights: np.ndarray) -> float:
    """The shape of the weights' upper tail. Above ½ their variance is infinite."""
    from arviz_stats.base import array_stats

    finite = log_weights[np.isfinite(log_weights)]
    if finite.size < 25:
        return np.inf
    # A tail that hardly rises above the bulk has no shape that matters.
    if finite.max() - np.quantile(finite, 0.9) < 0.5:
        return 0.0
    return float(array_stats.psislw(-finite)[1])


def pool_estimates(estimates: list[Estimate]) -> tuple[float, float, float]:
    """log of the mean Z, its error, and the p-value of the chains' agreement.

    The error is the within-chain one, or the between-chain one if the chains disagree.
    """
    values, errors, _ = np.array(estimates).T
    value = scipy.special.logsumexp(values) - np.log(len(values))
    error, agreement = np.linalg.norm(scipy.special.softmax(values) * errors), 1.0
    if len(values) > 1:
        centre = np.average(values, weights=errors**-2)
        agreement = scipy.special.chdtrc(len(values) - 1, np.sum(((values - centre) / errors) ** 2))
        if agreement < 0.05:
            error = max(error, values.std(ddof=1) / np.sqrt(len(values)))
    return float(value), float(error), float(agreement)
