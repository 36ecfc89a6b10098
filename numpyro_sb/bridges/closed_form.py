"""The Schrödinger bridge between two Gaussians."""

from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.stats import multivariate_normal
from jax.typing import ArrayLike

from numpyro_sb.bridges.base import Bridge
from numpyro_sb.bridges.labels import align_labels, get_labels
from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.reference import (
    LinearDiffusion,
    OrnsteinUhlenbeck,
    Sigma,
    make_linear_diffusion,
)
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import matmul
from numpyro_sb.numerics.float64_derivatives import run_in_float64
from numpyro_sb.processes.transitions import compute_pinned_moments


class Gaussian(NamedTuple):
    """The normal distribution N(mean, covariance), or several along leading axes.

    >>> from numpyro_sb.bridges import gaussian
    >>> mean, covariance = gaussian(0.0, 1.0, 4.0, 9.0, sigma=0.0).marginal(0.5)
    >>> mean.tolist(), covariance.shape
    ([2.0], (1, 1))
    """

    mean: Array
    covariance: Array


def check_gaussians(
    mean0: ArrayLike, cov0: ArrayLike, mean1: ArrayLike, cov1: ArrayLike
) -> tuple[Gaussian, Gaussian]:
    """Two Gaussians of one dimension, with vector means and full covariances."""
    order = get_labels(mean0)
    first = jnp.atleast_1d(arguments.validate_finite(mean0, "mean0"))
    last = jnp.atleast_1d(arguments.validate_finite(align_labels(mean1, "mean1", order), "mean1"))
    if first.ndim != 1 or first.size == 0 or first.shape != last.shape:
        raise ValueError(
            "mean0 and mean1 must be non-empty vectors of one dimension; got shapes "
            f"{first.shape} and {last.shape}"
        )

    def check_covariance(cov: ArrayLike, name: str) -> Array:
        return arguments.validate_covariance(
            align_labels(cov, name, order, order), len(first), name
        )

    source = Gaussian(first, check_covariance(cov0, "cov0"))
    return source, Gaussian(last, check_covariance(cov1, "cov1"))


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GaussianBridge(Bridge):
    """The exact bridge between two Gaussians; see `gaussian`.

    Given X₀, the end has covariance σ² K, with K = target_root · target_rootᵀ. `source_root` does
    the same for X₀ given the end.

    >>> from numpyro_sb.bridges import gaussian
    >>> bridge = gaussian(0.0, 1.0, 4.0, 9.0, sigma=0.0)
    >>> round(float(bridge.marginal(0.5).covariance[0, 0]), 4)
    4.0
    """

    source: Gaussian
    target: Gaussian
    source_root: Array
    target_root: Array

    def reverse(self) -> Self:
        """The bridge from the target to the source."""
        return replace(
            self,
            reference=self.reference.reverse(),
            source=self.target,
            target=self.source,
            source_root=self.target_root,
            target_root=self.source_root,
        )

    @property
    @jax.jit
    def gain(self) -> Array:
        """G in E[X_T | X₀] = mean1 + G (X₀ − mean0). At σ = 0, the optimal transport map."""
        transition = self.reference.full_transition
        return self._conditional_spread * (transition.gain / transition.spread)[None]

    @property
    def cross_covariance(self) -> Array:
        """Cov(X₀, X_T), with rows for X₀."""
        return matmul(self.source.covariance, self.gain.T)

    @property
    @jax.jit
    def cost(self) -> Array:
        """KL from the reference started at the source, E ∫ ‖drift − b‖² / (2σ²) dt."""
        transition = self.reference.full_transition
        excess = self.gain - jnp.diag(transition.gain)
        scatter = jnp.sum(matmul(excess, self.source.covariance) * excess, axis=1)
        energy = jnp.sum((self._mean_gap**2 + scatter) / transition.spread)
        root = self.target_root / jnp.sqrt(transition.spread)[:, None]
        covariance_term = jnp.sum(root**2) - len(root) - 2 * jnp.linalg.slogdet(root)[1]
        return 0.5 * (covariance_term + jnp.where(energy == 0, 0, energy / self.reference.sigma**2))

    def marginal(self, t: ArrayLike) -> Gaussian:
        """The mean and covariance of X_t."""
        return self._compute_marginal(self._check_time(t))

    @property
    def _conditional_spread(self) -> Array:
        return matmul(self.target_root, self.target_root.T)

    @property
    def _mean_gap(self) -> Array:
        """How far the reference alone would leave the mean from the target's."""
        transition = self.reference.full_transition
        return self.target.mean - transition.gain * self.source.mean - transition.shift

    @jax.jit
    def _compute_marginal(self, t: Array) -> Gaussian:
        before, after = self.reference.split_transition(t)
        mean, spread = compute_pinned_moments(self.source.mean, self.target.mean, before, after)
        total = self.reference.full_transition.spread
        early, late = before.gain * after.spread / total, after.gain * before.spread / total
        mixed = jnp.outer(early, late) * self.cross_covariance
        covariance = (
            jnp.outer(early, early) * self.source.covariance
            + jnp.outer(late, late) * self.target.covariance
            + (mixed + mixed.T)
            + jnp.diag(self.reference.sigma**2 * spread)
        )
        return Gaussian(mean, covariance)

    def _compute_quadratic(self, x: Array, t: Array) -> tuple[Array, Array, Array]:
        """r, H r and M, where σ² log φ = r · gap / spread + ½ rᵀH r − ½ σ² log det M + c(t)."""
        before, after = self.reference.split_transition(t)
        total, spread = self.reference.full_transition.spread, self._conditional_spread
        centre, _ = compute_pinned_moments(self.source.mean, self.target.mean, before, after)
        matrix = jnp.diag(after.spread) + spread * (after.gain**2 * before.spread / total)[None]
        curvature = jnp.linalg.solve(matrix, spread / total[None] - jnp.eye(len(x)))
        residual = after.gain * (x - centre)
        return residual, matmul(curvature, residual), matrix

    def _drift_at(self, x: Array, t: Array) -> Array:
        reference = self.reference
        control = (
            self._mean_gap / reference.full_transition.spread + self._compute_quadratic(x, t)[1]
        )
        return (
            reference.compute_drift(x, t)
            + reference.get_speed(t) * reference.split_transition(t)[1].gain * control
        )

    def _draw_end(self, key: Array, x: Array) -> Array:
        noise = matmul(self.target_root, jax.random.normal(key, x.shape, x.dtype))
        move = matmul(self.gain, x - self.source.mean) + self.reference.sigma * noise
        return self.target.mean + move

    def _log_potentials_at(self, x: Array, t: Array) -> tuple[Array, Array]:
        residual, quadratic_gradient, matrix = self._compute_quadratic(x, t)
        linear_gradient = self._mean_gap / self.reference.full_transition.spread
        remaining = self.reference.split_transition(t)[1].spread
        exponent = jnp.sum(
            residual * (linear_gradient + quadratic_gradient / 2)
            - remaining * linear_gradient**2 / 2
        )
        forward = exponent / self.reference.sigma**2 - jnp.linalg.slogdet(matrix)[1] / 2
        return forward, multivariate_normal.logpdf(x, *self._compute_marginal(t)) - forward


def gaussian(
    mean0: ArrayLike,
    cov0: ArrayLike,
    mean1: ArrayLike,
    cov1: ArrayLike,
    *,
    sigma: Sigma = 1.0,
    horizon: ArrayLike = 1.0,
    reference: OrnsteinUhlenbeck | None = None,
) -> GaussianBridge:
    """The exact bridge from N(mean0, A = cov0) to N(mean1, B = cov1).

    For Brownian motion and ε = σ²T, Cov(X₀, X_T) = (A^½ (4 A^½ B A^½ + ε² I)^½ A^−½ − ε I) / 2.
    At σ = 0 the bridge follows the optimal transport map.

    Args:
        cov0, cov1: positive definite matrices, their diagonals, or single variances.
        sigma: a number, which may be 0, or a JAX function of time.
        reference: an `OrnsteinUhlenbeck`; by default, Brownian motion.

    >>> import jax
    >>> from numpyro_sb.bridges import gaussian
    >>> bridge = gaussian(0.0, 1.0, 4.0, 9.0, sigma=0.0)
    >>> round(float(bridge.transport(jax.random.key(0), 1.0)), 4)
    7.0
    """
    source, target = check_gaussians(mean0, cov0, mean1, cov1)
    process = make_linear_diffusion(
        reference, sigma, horizon, len(source.mean), allow_zero_noise=True
    )
    inputs = (process, source.covariance, target.covariance)
    # Coordinates in different units make the factorisation too ill-conditioned for float32.
    roots = run_in_float64(True, _compute_conditional_roots, *inputs)
    return GaussianBridge(
        process, PointLayout.from_points(mean0, "mean0", batch_axes=0), source, target, *roots
    )


@jax.jit
def _compute_conditional_roots(
    reference: LinearDiffusion, cov0: Array, cov1: Array
) -> tuple[Array, Array]:
    """Roots of K in B = K C A C K + σ² K, where C = gain / spread, and of its reverse."""
    root0, root1, transition = (
        jnp.linalg.cholesky(cov0),
        jnp.linalg.cholesky(cov1),
        reference.full_transition,
    )
    left, values, right = jnp.linalg.svd(
        matmul(root0.T * (transition.gain / transition.spread)[None], root1)
    )
    noise = reference.sigma**2
    scale = jnp.sqrt(2 / (noise + jnp.hypot(noise, 2 * values)))[None]
    return matmul(root0, left) * scale, matmul(root1, right.T) * scale
