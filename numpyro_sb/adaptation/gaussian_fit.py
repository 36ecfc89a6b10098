"""Fit a Gaussian to points and the target's gradients at them, by the Fisher divergence.

The optimal covariance is the geometric mean of the points' covariance and the inverse of the
gradients' (Seyboldt et al., nutpie). It is exact for a Gaussian target, wherever the points lie.
Without gradients it is the points' covariance.
"""

from typing import Any

import numpy as np

from numpyro_sb.mcmc.component import MixtureComponent

_RIDGE = 1e-11
_TINY = 1e-100
# The previous fit counts as this many points.
_PRIOR_COUNT = 2.0
# A fit may be this much wider than its points. More comes from a gradient that is zero or wrong.
_MAX_GROWTH = 4.0


def _estimate_lengths(points: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
    """The standard deviation along each row, for columns that carry the roots of their weights."""
    spread = np.sqrt(np.maximum(np.einsum("ij,ij->i", points, points), _TINY))
    if scores is None:
        return spread
    steepness = np.sqrt(np.maximum(np.einsum("ij,ij->i", scores, scores), _TINY))
    return np.minimum(np.sqrt(spread / steepness), _MAX_GROWTH * spread)


def _find_axes(points: np.ndarray, scores: np.ndarray | None) -> np.ndarray:
    """The fitted covariance's eigenvectors, as rows."""
    ridge = _RIDGE * np.eye(len(points))
    values, vectors = np.linalg.eigh(points @ points.T + ridge)
    if scores is None:
        return vectors.T
    root = vectors * np.sqrt(np.maximum(values, _RIDGE))
    values, vectors = np.linalg.eigh(root.T @ (scores @ scores.T + ridge) @ root)
    root = root @ vectors * np.maximum(values, _RIDGE**2) ** -0.25
    return np.linalg.eigh(root @ root.T)[1].T


def _find_leading_directions(x: np.ndarray, count: int) -> np.ndarray:
    """Columns that about span the `count` leading left singular vectors."""
    span = x @ np.random.default_rng(0).standard_normal((x.shape[1], min(count, x.shape[1])))
    return x @ np.linalg.qr(x.T @ span)[0]


def _project(matrix: np.ndarray, scores: np.ndarray | None) -> np.ndarray | None:
    return None if scores is None else matrix @ scores


def compose_root(mean: np.ndarray, root: np.ndarray) -> MixtureComponent:
    """The dense Gaussian whose covariance is `root @ root.T`."""
    scale = np.linalg.norm(root, axis=1)
    axes, lengths, _ = np.linalg.svd(root / scale[:, None])
    return MixtureComponent.from_axes(mean, scale, axes.T, np.maximum(lengths, 1e-12))


def fit_gaussian(
    points: np.ndarray,
    gradients: np.ndarray | None,
    rank: int,
    weights: np.ndarray | None = None,
    previous: MixtureComponent | None = None,
) -> MixtureComponent:
    """A Gaussian of the given rank. A dense one is a correction to `previous`, if that is given.

    Axes come from one half of the columns and their lengths from the other, because a sample's
    own eigenvalues are spread too widely.
    """
    dim = len(points)
    weights = np.ones(points.shape[1]) if weights is None else weights
    count, weights = weights.sum() ** 2 / (weights @ weights), weights / weights.sum()
    mean = points @ weights
    points = (points - mean[:, None]) * np.sqrt(weights)
    if gradients is not None:
        mean_gradient = gradients @ weights
        gradients = (gradients - mean_gradient[:, None]) * np.sqrt(weights)
    is_correction = previous is not None and rank == dim
    if previous is None or not is_correction:
        previous = MixtureComponent.from_scale(mean, _estimate_lengths(points, gradients), rank)
    points = previous._replace(mean=np.zeros(dim)).whiten(points)
    scores = None if gradients is None else previous.whiten_gradient(gradients)
    middle = np.clip(np.searchsorted(weights.cumsum(), 0.5), 1, len(weights) - 1)
    first: list[Any]
    second: list[Any]
    first, second = (
        [None if x is None else x[:, half] / np.sqrt(weights[half].sum()) for x in (points, scores)]
        for half in (slice(middle), slice(middle, None))
    )
    shrinkage = count / (count + _PRIOR_COUNT)

    def measure_lengths(axes: np.ndarray, fold: list) -> np.ndarray:
        return _estimate_lengths(axes @ fold[0], _project(axes, fold[1])) ** (
            shrinkage if is_correction else 1
        )

    if rank == dim:
        axes, other_axes = _find_axes(*first), _find_axes(*second)
        lengths, other_lengths = measure_lengths(axes, second), measure_lengths(other_axes, first)
        # The geometric mean of the two folds' covariances.
        left, ratios, _ = np.linalg.svd(axes @ other_axes.T * other_lengths / lengths[:, None])
        fitted = compose_root(mean, previous.apply_root(axes.T * lengths @ left * np.sqrt(ratios)))
    else:
        spans = [_find_leading_directions(x, rank + 1) for x in first if x is not None]
        span = np.linalg.qr(
            np.hstack([*spans, previous.basis.T[:, : max(rank - spans[0].shape[1], 0)]])
        )[0].T
        axes = _find_axes(span @ first[0], _project(span, first[1])) @ span
        rest: list[Any] = [
            None
            if x is None
            else (x - span.T @ (span @ x)).reshape(1, -1) / np.sqrt(max(dim - len(span), 1))
            for x in second
        ]
        rest_length = _estimate_lengths(*rest)[0] if len(span) < dim else 1.0
        lengths = measure_lengths(axes, second) / rest_length
        kept = np.argsort(-np.abs(np.log(lengths)))[:rank]
        fitted = MixtureComponent.from_axes(
            mean, previous.scale * rest_length, axes[kept], lengths[kept]
        )
    if gradients is None:
        return fitted
    # A Newton step from the points' mean, within the region that they cover.
    shift = fitted.whiten_gradient(mean_gradient[:, None])
    return fitted._replace(
        mean=fitted.unwhiten(shift / max(1, np.linalg.norm(shift) / np.sqrt(dim)))[:, 0]
    )


def is_usable(gaussian: MixtureComponent) -> bool:
    """Whether it is finite, with lengths whose squares neither overflow nor vanish."""
    return (
        all(np.isfinite(field).all() for field in gaussian)
        and np.abs(np.log(gaussian.scale)).max() < 80
    )
