"""One component of the reference q.

Points are columns, `(dim, count)`, so that arithmetic runs along the walkers. Everything here
takes NumPy arrays too, which is how adaptation fits it.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from numpyro_sb.numerics.namespaces import get_namespace

type AnyArray = Any

# A component has a wider part, which bounds f = π / q in the tails. Unlike a Student-t, it never
# takes the model to absurd values.
TAIL_WEIGHT = 0.06


def compute_tail_scale(dim: int) -> float:
    """Draws of the wider part lie about three standard deviations of the radius further out."""
    return 1 + 2 / math.sqrt(dim)


def add_logs(a: AnyArray, b: AnyArray) -> AnyArray:
    """`logaddexp` where one argument is finite, in less compiled code."""
    xp = get_namespace(a)
    return xp.maximum(a, b) + xp.log(1 + xp.exp(-abs(a - b)))


def compute_radial_log_density(whitened: AnyArray) -> AnyArray:
    """A component's log density in its whitened coordinates."""
    dim, square = len(whitened), (whitened * whitened).sum(0)
    narrow = math.log1p(-TAIL_WEIGHT) - square / 2
    scale = compute_tail_scale(dim)
    wide = math.log(TAIL_WEIGHT) - dim * math.log(scale) - square * (0.5 / scale**2)
    return add_logs(narrow, wide) - dim / 2 * math.log(2 * math.pi)


class MixtureComponent(NamedTuple):
    """N(mean, LLᵀ), with L = diag(scale) S and S symmetric.

    Stored densely, `root` is S. Stored in low rank, S multiplies each orthonormal row of `basis`
    by its entry of `root`, and leaves other directions unchanged.
    """

    mean: AnyArray
    scale: AnyArray
    basis: AnyArray
    root: AnyArray
    inverse_root: AnyArray
    log_det: AnyArray

    @staticmethod
    def from_axes(
        mean: np.ndarray, scale: np.ndarray, axes: np.ndarray, lengths: np.ndarray
    ) -> MixtureComponent:
        """From orthonormal rows and S's eigenvalues along them. Square `axes` are dense."""
        log_det = np.log(scale).sum() + np.log(lengths).sum()
        if len(axes) < len(mean):
            return MixtureComponent(mean, scale, axes, lengths, 1 / lengths, log_det)
        return MixtureComponent(
            mean, scale, axes[:0], axes.T * lengths @ axes, axes.T / lengths @ axes, log_det
        )

    @staticmethod
    def from_scale(mean: np.ndarray, scale: np.ndarray, rank: int) -> MixtureComponent:
        return MixtureComponent.from_axes(mean, scale, np.eye(rank, len(mean)), np.ones(rank))

    @property
    def rank(self) -> int:
        return len(self.root)

    def rescale(self, factor: float) -> MixtureComponent:
        """Wider by `factor` in every direction. The fields may be stacked."""
        return self._replace(
            scale=self.scale * factor, log_det=self.log_det + self.mean.shape[-1] * np.log(factor)
        )

    def _multiply(self, root: AnyArray, x: AnyArray) -> AnyArray:
        if root.ndim == 2:
            return root @ x
        return x + self.basis.T @ ((root[:, None] - 1) * (self.basis @ x))

    def apply_root(self, whitened: AnyArray) -> AnyArray:
        """L u."""
        return self.scale[:, None] * self._multiply(self.root, whitened)

    def unwhiten(self, whitened: AnyArray) -> AnyArray:
        """mean + L u."""
        return self.mean[:, None] + self.apply_root(whitened)

    def whiten(self, points: AnyArray) -> AnyArray:
        """L⁻¹(z - mean)."""
        return self._multiply(
            self.inverse_root, (points - self.mean[:, None]) / self.scale[:, None]
        )

    def whiten_gradient(self, gradient: AnyArray) -> AnyArray:
        """Lᵀ g."""
        return self._multiply(self.root, self.scale[:, None] * gradient)

    def unwhiten_gradient(self, gradient: AnyArray) -> AnyArray:
        """L⁻ᵀ g."""
        return self._multiply(self.inverse_root, gradient) / self.scale[:, None]

    def compute_log_density(self, points: AnyArray) -> AnyArray:
        return compute_radial_log_density(self.whiten(points)) - self.log_det
