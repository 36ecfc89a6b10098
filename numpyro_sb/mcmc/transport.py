"""The change of variables from the latent space, where q is a Gaussian mixture, to the target's.

A latent point passes through up to three maps, each of which adaptation may leave off:

1. `MarginalMap` reshapes each coordinate.
2. `ConditionalMap` gives each effect its Gaussian conditional, given the scale parameters.
3. A linear map, after which non-centred effects are divided by their prior scale.

Everything here takes NumPy arrays too.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np
import scipy

from numpyro_sb.mcmc.component import AnyArray
from numpyro_sb.numerics.namespaces import cond, get_namespace

# Scale parameters per coordinate: all but the last set its prior's scale, the last the data's.
PARENT_COUNT = 4
MARGINAL_TERM_COUNT = 8
_MAX_LOG_SCALE = 30.0


def _apply_if(is_active: Any, function: Callable[..., Any], *operands: Any) -> Any:
    return cond(is_active > 0, function, lambda *same: same, *operands)


def _add_at(array: AnyArray, indices: AnyArray, values: AnyArray) -> AnyArray:
    if isinstance(array, jax.Array):
        return array.at[indices].add(values, mode="promise_in_bounds")
    count = array.shape[1]
    flat_indices = (indices[..., None] * count + np.arange(count)).ravel()
    return array + np.bincount(flat_indices, values.ravel(), array.size).reshape(array.shape)


class MarginalMap(NamedTuple):
    """A monotone map of each coordinate: a sum of increasing terms, with coefficients ≥ 0.

    With z = r - 1/r, the terms are 1, r, r², r³, -1/r, -1/r², -1/r³ and z / √(z² + 4). Each tail
    can so be bounded, linear, quadratic or cubic.
    """

    coefficients: AnyArray  # (term, coordinate)
    is_active: AnyArray

    @staticmethod
    def make_identity(dim: int) -> MarginalMap:
        return MarginalMap(np.outer([0.0, 1, 0, 0, 1, 0, 0, 0], np.ones(dim)), np.int32(0))

    def evaluate(self, z: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """The map's value, its derivative, and the derivative of that derivative's log."""
        offset, a1, a2, a3, b1, b2, b3, c = (row[:, None] for row in self.coefficients)
        root = get_namespace(z).sqrt(z * z + 4)
        up, down, inverse = (root + z) / 2, (root - z) / 2, 1 / root
        value = up * (a1 + up * (a2 + up * a3)) - down * (b1 + down * (b2 + down * b3))
        first = up * (a1 + up * (2 * a2 + up * 3 * a3)) + down * (
            b1 + down * (2 * b2 + down * 3 * b3)
        )
        second = up * (a1 + up * (4 * a2 + up * 9 * a3)) - down * (
            b1 + down * (4 * b2 + down * 9 * b3)
        )
        bounded = 4 * c * inverse**2
        first, second = first + bounded, second - 2 * bounded * z * inverse
        return (
            offset + value + c * z * inverse,
            first * inverse,
            (second / first - z * inverse) * inverse,
        )


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Series:
    """Consecutive coordinates, whose cosine transform diagonalises a stationary precision."""

    start: int = 0
    stop: int = 0

    def transform(self, x: AnyArray, *, is_inverse: bool = False) -> AnyArray:
        """To frequencies, or back. The map is orthogonal."""
        xp, block = get_namespace(x), x[self.start : self.stop]
        fft = scipy.fft if xp is np else jax.scipy.fft
        block = (fft.idct if is_inverse else fft.dct)(block.T, norm="ortho").T
        return xp.concatenate([x[: self.start], block, x[self.stop :]])


_NO_SERIES = Series()


class ConditionalMap(NamedTuple):
    """e = v / √P + h b / P, with P = A a + B b, and then x = (offset + F e) a^(κ / 2).

    a = exp(-2ℓ) + floor is the prior's precision, relative to its typical value A, and b is the
    same for the data's. The logs of both scales are linear in the coordinates `parents`, which
    pass through unchanged. κ is 1 for an effect that the model writes as non-centred.
    """

    parents: AnyArray  # (PARENT_COUNT, coordinate)
    exponents: AnyArray
    parent_means: AnyArray
    precision_floor: AnyArray
    prior_precision: AnyArray  # A
    data_precision: AnyArray  # B
    data_term: AnyArray  # h
    is_noncentred: AnyArray  # κ
    offset: AnyArray
    matrix: AnyArray  # F, or an empty array where it does not fit in memory
    matrix_log_det: AnyArray
    uses_matrix: AnyArray
    uses_series: AnyArray  # whether F is the inverse transform of `series` instead
    is_active: AnyArray
    series: Series

    @staticmethod
    def make_identity(dim: int, matrix_size: int, series: Series = _NO_SERIES) -> ConditionalMap:
        parents, off = np.zeros((PARENT_COUNT, dim), np.int32), np.int32(0)
        vectors = np.outer([0.0, 0, 0, 1, 0, 0, 0], np.ones(dim))
        return ConditionalMap._make(
            [
                parents,
                0.0 * parents,
                *vectors,
                np.eye(matrix_size),
                np.float64(0),
                off,
                off,
                off,
                series,
            ]
        )

    def compute_precisions(self, v: AnyArray) -> tuple[AnyArray, AnyArray, AnyArray]:
        """a, b and P. They are the same before and after the map."""
        xp, deviations = get_namespace(v), v - self.parent_means[:, None]
        terms = [
            w[:, None] * deviations[i] for i, w in zip(self.parents, self.exponents, strict=True)
        ]
        prior, data = (
            xp.exp(-2 * xp.clip(log_scale, -_MAX_LOG_SCALE, _MAX_LOG_SCALE))
            for log_scale in (sum(terms[:-1]), terms[-1])
        )
        prior = prior + self.precision_floor[:, None]
        return (
            prior,
            data,
            self.prior_precision[:, None] * prior + self.data_precision[:, None] * data,
        )

    def compute_noncentring(self, prior: AnyArray) -> AnyArray:
        """a^(κ / 2)."""
        xp = get_namespace(prior)
        return xp.where(self.is_noncentred[:, None] > 0, xp.sqrt(prior), 1)

    def multiply_matrix(self, x: AnyArray, *, transpose: bool = False) -> AnyArray:
        if self.series.stop:
            return _apply_if(
                self.uses_series, lambda x: (self.series.transform(x, is_inverse=not transpose),), x
            )[0]
        if not self.matrix.size:
            return x
        return _apply_if(
            self.uses_matrix, lambda x: ((self.matrix.T if transpose else self.matrix) @ x,), x
        )[0]

    def apply(self, v: AnyArray) -> tuple[AnyArray, AnyArray]:
        """x, and the log determinant of the Jacobian."""
        xp, (prior, data, total) = get_namespace(v), self.compute_precisions(v)
        width, factor = 1 / xp.sqrt(total), self.compute_noncentring(prior)
        effects = width * (v + self.data_term[:, None] * data * width)
        x = (self.offset[:, None] + self.multiply_matrix(effects)) * factor
        return x, xp.log(width * factor).sum(0) + self.matrix_log_det

    def pull_back(self, v: AnyArray, x: AnyArray, gradient: AnyArray) -> AnyArray:
        """The gradient of log π(x) + log det in v, from that of log π in x."""
        xp, (prior, data, total) = get_namespace(v), self.compute_precisions(v)
        width = 1 / xp.sqrt(total)
        by_effect = self.multiply_matrix(gradient * self.compute_noncentring(prior), transpose=True)
        shift = by_effect * self.data_term[:, None] * data / total
        by_total = -(0.5 * by_effect * v * width + shift + 0.5) / total
        by_prior = by_total * self.prior_precision[:, None]
        by_prior = by_prior + self.is_noncentred[:, None] * (gradient * x + 1) / (2 * prior)
        by_log_prior = by_prior * (prior - self.precision_floor[:, None])
        by_log_data = by_total * self.data_precision[:, None] * data + shift
        by_parent = xp.stack([by_log_prior] * (PARENT_COUNT - 1) + [by_log_data])
        return _add_at(by_effect * width, self.parents, -2 * self.exponents[..., None] * by_parent)


class Image(NamedTuple):
    """A latent point after the marginal map and after all maps, and the log determinant."""

    intermediate: AnyArray
    position: AnyArray
    log_det: AnyArray


class Transport(NamedTuple):
    marginal: MarginalMap
    conditional: ConditionalMap

    @staticmethod
    def make_identity(dim: int, matrix_size: int, series: Series = _NO_SERIES) -> Transport:
        conditional = ConditionalMap.make_identity(dim, matrix_size, series)
        return Transport(MarginalMap.make_identity(dim), conditional)

    def apply(self, latent: AnyArray) -> Image:
        xp = get_namespace(latent)

        def apply_marginal(z: AnyArray, _: AnyArray) -> tuple[AnyArray, AnyArray]:
            value, derivative, _ = self.marginal.evaluate(z)
            return value, xp.log(derivative).sum(0)

        def apply_conditional(v: AnyArray, log_det: AnyArray) -> tuple[AnyArray, AnyArray]:
            x, own_log_det = self.conditional.apply(v)
            return x, log_det + own_log_det

        v, log_det = _apply_if(
            self.marginal.is_active, apply_marginal, latent, xp.zeros(latent.shape[1])
        )
        return Image(v, *_apply_if(self.conditional.is_active, apply_conditional, v, log_det))

    def pull_back(self, latent: AnyArray, image: Image, gradient: AnyArray) -> AnyArray:
        """The latent density's gradient, from the target's at `image`."""

        def pull_conditional(gradient: AnyArray) -> tuple[AnyArray]:
            return (self.conditional.pull_back(image.intermediate, image.position, gradient),)

        def pull_marginal(gradient: AnyArray) -> tuple[AnyArray]:
            _, derivative, curvature = self.marginal.evaluate(latent)
            return (gradient * derivative + curvature,)

        (gradient,) = _apply_if(self.conditional.is_active, pull_conditional, gradient)
        return _apply_if(self.marginal.is_active, pull_marginal, gradient)[0]
