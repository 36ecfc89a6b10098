"""Samples as training sees them: centred, of full rank, and in float64 on the host."""

from typing import Any, NamedTuple

import numpy as np

MIN_POINTS = 10
HELD_OUT_FRACTION = 0.2
MAX_HELD_OUT = 512
NUM_FOLDS = 5
NUM_DIRECTIONS = 16
SHRINKAGES = np.concatenate([[0], np.geomspace(1e-6, 0.1, 21), np.linspace(0.2, 1, 9)])


class TrainingSample(NamedTuple):
    """Weighted points in random order, as offsets from their mean.

    The first `held_out_count` points validate a network, and are left out of the correlations.
    """

    mean: np.ndarray
    offsets: np.ndarray
    weights: np.ndarray
    covariance: np.ndarray
    is_constant: np.ndarray
    held_out_count: int = 0

    @property
    def scale(self) -> np.ndarray:
        return np.sqrt(np.diag(self.covariance))

    @property
    def size(self) -> float:
        """The effective number of points."""
        return 1 / np.sum(self.weights**2)

    @property
    def held_out_weight(self) -> float:
        return float(self.weights[: self.held_out_count].sum())

    def draw_indices(self, rng: np.random.Generator, count: int) -> np.ndarray:
        """Indices in increasing order, by systematic resampling."""
        quantiles = (np.arange(count) + rng.random()) / count
        return np.searchsorted(np.cumsum(self.weights)[:-1], quantiles)

    def draw(self, rng: np.random.Generator, *shape: int) -> np.ndarray:
        """Offsets in random order, by systematic resampling."""
        indices = rng.permutation(self.draw_indices(rng, int(np.prod(shape))))
        return self.offsets[indices.reshape(shape)]

    def compute_distance(self, rng: np.random.Generator, offsets: np.ndarray) -> float:
        """The largest 1-Wasserstein distance to `offsets`, standardised, along some directions."""
        varies = ~self.is_constant
        if not varies.any():
            return 0.0
        random = rng.normal(size=(varies.sum(), NUM_DIRECTIONS))
        random /= np.linalg.norm(random, axis=0)
        both = [
            (points / self.scale)[:, varies] for points in (offsets, self.draw(rng, len(offsets)))
        ]
        actual, expected = (
            np.sort(np.hstack([points, points @ random]), axis=0) for points in both
        )
        return float(np.max(np.mean(np.abs(actual - expected), axis=0)))

    def select(self, rows: slice) -> TrainingSample:
        weights = self.weights[rows]
        return self._replace(offsets=self.offsets[rows], weights=weights / weights.sum())

    def transform(self, matrix: np.ndarray) -> TrainingSample:
        """The sample of `matrix` times each offset."""
        covariance = matrix @ self.covariance @ matrix.T
        return self._replace(offsets=self.offsets @ matrix.T, covariance=covariance)


def prepare_sample(
    rng: np.random.Generator, points: Any, masses: Any, noise: float, name: str, holds_out: bool
) -> TrainingSample:
    """Prepare a sample. Constant columns get a spread far below `noise` and the other columns'."""
    points, masses = np.asarray(points, np.float64), np.asarray(masses, np.float64)
    indices = rng.permutation(np.flatnonzero(masses))
    if len(indices) < MIN_POINTS:
        raise ValueError(
            f"{name} has {len(indices)} points of positive weight, but learn needs "
            f"{MIN_POINTS}; sinkhorn and conditioned are exact for any number"
        )
    points, weights = points[indices], masses[indices] / masses.sum()
    is_constant = np.ptp(points, axis=0) == 0
    mean = np.where(is_constant, points[0], weights @ points)
    scale = np.sqrt(weights @ (points - mean) ** 2)
    scale[is_constant] = 1e-5 * np.min(scale[~is_constant], initial=noise)
    standard = np.where(is_constant, rng.normal(size=points.shape), (points - mean) / scale)
    if np.linalg.eigvalsh(_compute_second_moment(standard, weights))[0] < 1e-6:
        # Points in a subspace have no density to learn.
        standard += 1e-3 * rng.normal(size=points.shape)
    count_by_weight = int(np.searchsorted(np.cumsum(weights), HELD_OUT_FRACTION))
    count = (
        int(min(HELD_OUT_FRACTION * len(indices), count_by_weight, MAX_HELD_OUT))
        if holds_out
        else 0
    )
    covariance = _estimate_correlation(standard, weights, count) * np.outer(scale, scale)
    return TrainingSample(mean, standard * scale, weights, covariance, is_constant, count)


def make_standard_normal(rng: np.random.Generator, dim: int) -> TrainingSample:
    """N(0, I), with points for pairing and for checking the fit."""
    size = min(2**16, 2**23 // dim)
    points, weights = rng.normal(size=(size, dim)), np.full(size, 1 / size)
    is_constant, held_out_count = np.zeros(dim, bool), int(HELD_OUT_FRACTION * size)
    return TrainingSample(np.zeros(dim), points, weights, np.eye(dim), is_constant, held_out_count)


def _compute_second_moment(points: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (points.T * weights) @ points / weights.sum()


def _estimate_correlation(
    points: np.ndarray, weights: np.ndarray, held_out_count: int
) -> np.ndarray:
    """(1 − α) R + α I, with the α of highest cross-validated Gaussian likelihood.

    R omits the held-out points. Otherwise any network would seem worse on them than the Gaussian.
    """
    losses, folds = np.zeros(len(SHRINKAGES)), np.arange(len(points)) % NUM_FOLDS
    for fold in range(NUM_FOLDS):
        is_in_fold = folds == fold
        values, vectors = np.linalg.eigh(
            _compute_second_moment(points[~is_in_fold], weights[~is_in_fold])
        )
        spectra = np.maximum(np.outer(1 - SHRINKAGES, values) + SHRINKAGES[:, None], 1e-12)
        squares = weights[is_in_fold] @ (points[is_in_fold] @ vectors) ** 2
        losses += np.sum(squares / spectra + weights[is_in_fold].sum() * np.log(spectra), axis=1)
    shrinkage = SHRINKAGES[np.argmin(losses)]
    moments = _compute_second_moment(points[held_out_count:], weights[held_out_count:])
    factors = np.sqrt(np.average(points**2, axis=0, weights=weights) / np.diag(moments))
    return (1 - shrinkage) * moments * np.outer(factors, factors) + shrinkage * np.eye(len(moments))


class CanonicalBasis(NamedTuple):
    """Roots of two covariances that whiten x and y to u and w, with x · y / ε = Σ κᵢ uᵢ wᵢ."""

    source_root: np.ndarray
    target_root: np.ndarray
    kappa: np.ndarray

    @classmethod
    def from_samples(
        cls, source: TrainingSample, target: TrainingSample, variance: float
    ) -> CanonicalBasis:
        first, last = np.linalg.cholesky(source.covariance), np.linalg.cholesky(target.covariance)
        left, values, right = np.linalg.svd(first.T @ last)
        return cls(first @ left, last @ right.T, values / variance)

    @property
    def conditional_root(self) -> np.ndarray:
        """A root of Cov(y | x) under the Gaussian bridge."""
        return self.target_root * np.sqrt(2 / (1 + np.hypot(1, 2 * self.kappa)))


def compute_principal_axes(roots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Eigenvalues and eigenvectors of root · rootᵀ, without squaring its condition number."""
    axes, values, _ = np.linalg.svd(roots)
    return values**2, axes
