"""Fit and invert the transport's map of each coordinate."""

import numpy as np
import scipy

from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.transport import MARGINAL_TERM_COUNT, MarginalMap

_KNOT_LEVELS = np.array([0.04, 0.2, 0.5, 0.8, 0.96])
_GRID = np.sinh(np.linspace(-5, 5, 201))
_NODES = np.linspace(-3.6, 3.6, 37)
# The variance of the estimate of a score from the draws alone, per draw.
_STEIN_VARIANCE = 4.0
# A coordinate is reshaped if that lowers its Fisher divergence by this much, and significantly.
_MIN_GAIN, _MIN_CHI_SQUARE = 0.002, 20.0
# Reshaping a coordinate that the others determine more tightly than this would bend a ridge.
_MAX_VARIANCE_INFLATION = 6.0


def _evaluate_splines(t: np.ndarray, knots: np.ndarray) -> np.ndarray:
    """Linear splines of (coordinate, point), as (coordinate, term, point). Hinges open outwards."""
    hinges = np.maximum(
        np.where(_KNOT_LEVELS < 0.5, -1, 1)[:, None] * (t[:, None] - knots[..., None]), 0
    )
    return np.concatenate(
        [np.ones_like(hinges[:, :1]), np.broadcast_to(t[:, None], hinges[:, :1].shape), hinges], 1
    )


def _fit_scores(
    t: np.ndarray, scores: np.ndarray | None, knots: np.ndarray, effective_count: float
) -> tuple[np.ndarray, np.ndarray]:
    """Spline coefficients of each marginal score, and whether it is significantly nonlinear.

    E[ψ · score] is estimated both from the gradients and, by Stein's identity, as -E[ψ'].
    """
    splines, count = _evaluate_splines(t, knots), t.shape[1]
    gram = splines @ splines.mT / count
    gram += 1e-9 * np.eye(splines.shape[1]) * (1 + gram)
    slopes = (splines[:, 2:] > 0).mean(2) * np.where(_KNOT_LEVELS < 0.5, -1, 1)
    moments, variance = (
        -np.column_stack([np.zeros(len(t)), np.ones(len(t)), slopes]),
        _STEIN_VARIANCE,
    )
    if scores is not None:
        measured = np.matvec(splines, scores) / count
        explained = np.vecdot(measured, np.linalg.solve(gram, measured[..., None])[..., 0])
        residual = np.maximum(np.square(scores).mean(1) - explained, 0)
        weight = _STEIN_VARIANCE / (_STEIN_VARIANCE + residual)
        moments, variance = moments + weight[:, None] * (measured - moments), weight * residual
    full, linear = (
        np.linalg.solve(gram[:, :k, :k], moments[:, :k, None])[..., 0] for k in (None, 2)
    )
    gain = np.vecdot(full, moments) - np.vecdot(linear, moments[:, :2])
    return full, gain > np.maximum(_MIN_GAIN, _MIN_CHI_SQUARE * variance / effective_count)


def _match_quantiles(score: np.ndarray, low: float, high: float) -> np.ndarray:
    """The map's coefficients, from a score on `_GRID` that is known from `low` to `high`."""
    # Beyond the draws the density falls at least exponentially.
    at_low, at_high = np.interp([low, high], _GRID, score)
    score = np.where(low > _GRID, np.maximum(score, max(at_low, -1 / low)), score)
    score = np.where(high < _GRID, np.minimum(score, min(at_high, -1 / high)), score)
    log_density = scipy.integrate.cumulative_trapezoid(score, _GRID, initial=0)
    cumulative = scipy.integrate.cumulative_trapezoid(
        np.exp(log_density - log_density.max()), _GRID, initial=0
    )
    normal_scores = scipy.special.ndtri(np.clip(cumulative / cumulative[-1], 1e-12, 1 - 1e-12))
    quantiles = np.interp(_NODES, normal_scores, _GRID)
    terms = MarginalMap(np.eye(MARGINAL_TERM_COUNT), 1).evaluate(
        np.tile(_NODES, (MARGINAL_TERM_COUNT, 1))
    )[0]
    # A linear part keeps the map onto the whole line.
    floor = 0.02 * MarginalMap.make_identity(1).coefficients[:, 0]
    weights = np.exp(-(_NODES**2) / 8) / np.maximum(np.gradient(quantiles, _NODES), 1e-3)
    design = np.vstack([terms, -terms[:1]]).T * weights[:, None]
    *coefficients, negative_offset = scipy.optimize.nnls(
        design, (quantiles - floor @ terms) * weights, maxiter=500
    )[0]
    return floor + coefficients - negative_offset * np.eye(MARGINAL_TERM_COUNT)[0]


def fit_marginal_map(
    points: np.ndarray,
    gradients: np.ndarray | None,
    gaussian: MixtureComponent,
    effective_count: float,
) -> MarginalMap:
    """Maps that take a standard normal to each marginal that is clearly not normal.

    `gaussian` is fitted to the same draws. Its score is a control variate for their correlations.
    """
    identity = MarginalMap.make_identity(len(points))
    quantiles = np.quantile(points, [0.002, 0.16, 0.84, 0.998, *_KNOT_LEVELS], axis=1).T
    centre, spread = (
        quantiles[:, 6:7],
        np.maximum((quantiles[:, 2:3] - quantiles[:, 1:2]) / 2, 1e-100),
    )
    t, quantiles = (points - centre) / spread, (quantiles - centre) / spread
    deviations = points - gaussian.mean[:, None]
    restoring = gaussian.unwhiten_gradient(gaussian.whiten(points))
    slope = np.vecdot(restoring, deviations) / np.vecdot(deviations, deviations)
    scores = (
        None
        if gradients is None
        else spread * (gradients + restoring - slope[:, None] * deviations)
    )
    splines, is_nonlinear = _fit_scores(t, scores, quantiles[:, 4:], effective_count)
    inflation = np.vecdot(restoring, restoring) / np.vecdot(restoring, deviations) / slope
    is_spread = (quantiles[:, 0] < 0) & (quantiles[:, 3] > 0)
    indices = np.flatnonzero(is_nonlinear & is_spread & (inflation < _MAX_VARIANCE_INFLATION))
    grid_scores = np.vecmat(
        splines[indices], _evaluate_splines(_GRID[None], quantiles[indices, 4:])
    )
    for index, score in zip(indices, grid_scores, strict=True):
        identity.coefficients[:, index] = spread[index] * _match_quantiles(
            score, *quantiles[index, [0, 3]]
        )
        identity.coefficients[0, index] += centre[index, 0]
    return identity._replace(is_active=np.int32(len(indices) > 0))


def invert_marginal_map(marginal: MarginalMap, values: np.ndarray) -> np.ndarray:
    """By a table, and Newton steps from it."""
    rows = np.flatnonzero(
        np.any(marginal.coefficients != MarginalMap.make_identity(1).coefficients, 0)
    )
    if not (marginal.is_active and len(rows)):
        return values
    own, grid = MarginalMap(marginal.coefficients[:, rows], 1), np.sinh(np.linspace(-12, 12, 801))
    tables = own.evaluate(grid[None])[0]
    z = np.array(
        [np.interp(values[row], table, grid) for row, table in zip(rows, tables, strict=True)]
    )
    value, derivative, _ = own.evaluate(z)
    latent = values.copy()
    latent[rows] = z - (value - values[rows]) / derivative
    return latent
