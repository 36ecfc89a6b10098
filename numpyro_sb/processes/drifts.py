"""Drifts σ²∇log h, where h(x, t) = E f(x + σ√(T−t) Z) smooths a potential f."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points, matmul
from numpyro_sb.numerics.float64_derivatives import diagonalize
from numpyro_sb.numerics.heat import (
    Form,
    LogDensity,
    TailGrowth,
    as_log_value,
    compute_weighted_mean,
    estimate_heat,
    log_heat_kernel,
)
from numpyro_sb.numerics.logarithms import check_log_weights, temper


class DriftValue(NamedTuple):
    """The drift, log h, and the effective number of draws, components or points averaged.

    >>> from numpyro_sb.processes import point_drift
    >>> value = point_drift([[-1.0], [1.0]], [0.0, 0.0]).evaluate([0.0], 0.5)
    >>> float(value.drift[0]), float(value.ess)
    (0.0, 2.0)
    """

    drift: Array
    log_h: Array
    ess: Array


@dataclass(frozen=True, eq=False)
class Drift:
    """A jittable function `drift(x, t)` = σ²∇log h(x, t); `evaluate` adds log h and the ESS.

    `x` has shape (..., d) and `t` is one time from 0 to the horizon. Many points are handled a
    block at a time. Whether it is exact depends on the function that made it.

    >>> from numpyro_sb.processes import mixture_drift
    >>> drift = mixture_drift([1.0], [[2.0]], [1.0])
    >>> float(drift([0.0], 0.5)[0]), float(drift.evaluate([0.0], 0.0).log_h)
    (2.0, 0.0)
    """

    evaluate_point: Callable[[Array, Array], DriftValue]
    dim: int | None = None
    horizon: Array | None = None

    def evaluate(self, x: ArrayLike, t: ArrayLike) -> DriftValue:
        """The drift, log h and the inner ESS at (x, t)."""
        points, time = (
            jnp.atleast_1d(arguments.validate_finite(x, "x")),
            arguments.validate_scalar(t, "t"),
        )
        if self.dim not in (None, points.shape[-1]):
            raise ValueError(f"x has shape {points.shape}, but the drift has dimension {self.dim}")
        if self.horizon is not None:
            time = arguments.validate_within_horizon(time, self.horizon, "t")
        return self._compiled(points, time)

    @cached_property
    def _compiled(self) -> Callable[[Array, Array], DriftValue]:
        return jax.jit(lambda points, t: map_points(lambda x: self.evaluate_point(x, t), points))

    def __call__(self, x: ArrayLike, t: ArrayLike) -> Array:
        return self.evaluate(x, t).drift


class SpectralMixture(NamedTuple):
    """Gaussians whose covariances have eigenvalues `spectra` and eigenvectors `axes` (or I)."""

    log_weights: Array
    means: Array
    spectra: Array
    axes: Array | None

    def compute_follmer_drift(self, x: Array, elapsed: Array, variance: Array) -> DriftValue:
        """The drift from the origin to this distribution, on a clock that runs from 0 to 1."""

        def evaluate_component(
            mean: Array, spectrum: Array, basis: Array | None
        ) -> tuple[Array, Array]:
            residual = x - elapsed * mean
            marginal_variance = elapsed * spectrum + (1 - elapsed) * variance
            gain = (spectrum - variance) / marginal_variance
            if basis is None:
                correction = gain * residual
            else:
                correction = matmul(basis, gain * matmul(residual, basis))
            exponent = jnp.sum(residual * (correction + 2 * mean) + elapsed * mean**2) / variance
            return 0.5 * (
                exponent - jnp.sum(jnp.log(marginal_variance / variance))
            ), mean + correction

        log_h, drifts = jax.vmap(evaluate_component)(self.means, self.spectra, self.axes)
        average = compute_weighted_mean(self.log_weights + log_h, drifts)
        return DriftValue(average.mean, average.log_total, average.ess)


@dataclass(frozen=True, eq=False)
class TemperedPotential:
    """log f for f = (π / p)ᵃ, with the start of p and the exponent a that bound its growth."""

    function: LogDensity
    start: Array
    exponent: Array

    def __call__(self, y: Array) -> Array:
        return self.function(y)


def get_growth_bound(log_potential: LogDensity, dim: int) -> tuple[Array, Array | float]:
    """The start and exponent of a potential. Any other function is taken as π / p from 0."""
    if isinstance(log_potential, TemperedPotential):
        return arguments.validate_per_coordinate(
            log_potential.start, dim, "start"
        ), log_potential.exponent
    return jnp.zeros(dim), 1.0


def compute_remaining_time(t: Array, horizon: Array) -> Array:
    """T − t, kept just above zero so that drifts stay finite at the horizon."""
    return jnp.maximum(horizon - t, horizon * jnp.finfo(horizon.dtype).eps)


def derive_time_key(key: Array, t: Array) -> Array:
    """A key for each time, so that the errors of a Monte Carlo drift cancel along a path."""
    return jax.random.fold_in(key, jax.lax.bitcast_convert_type(t.astype("float32"), "uint32"))


def follmer_potential(
    logdensity_fn: LogDensity,
    *,
    beta: ArrayLike = math.inf,
    start: ArrayLike = 0.0,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
) -> LogDensity:
    """log f for f = (π / p)ᵃ, where p = N(start, σ²T I) and a = β / (1 + β). Exact.

    The h-transform of Brownian motion by f ends at πᵃp¹⁻ᵃ / C, which for β = ∞ is π.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import follmer_potential
    >>> log_f = follmer_potential(lambda y: jax.scipy.stats.norm.logpdf(y).sum())
    >>> abs(float(log_f(jnp.ones(3)))) < 1e-5
    True
    """
    exponent = arguments.compute_soft_exponent(beta)
    variance = arguments.validate_positive(sigma, "sigma") ** 2 * arguments.validate_positive(
        horizon, "horizon"
    )
    origin = arguments.validate_finite(start, "start")

    def log_potential(y: Array) -> Array:
        y = arguments.as_floats(y, "y")
        offset = y - arguments.validate_per_coordinate(origin, y.size, "start")
        log_ratio = as_log_value(logdensity_fn(y)) - log_heat_kernel(offset, variance)
        return temper(log_ratio, exponent)

    return TemperedPotential(log_potential, origin, exponent)


def monte_carlo_drift(
    key: Array,
    log_potential: LogDensity,
    *,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
    num_draws: int = 256,
    form: Form = "stein",
    wide_draws: bool = True,
) -> Drift:
    """σ²∇log h for h(x, t) = E f(x + σ√(T−t) Z), from `num_draws` evaluations of f.

    Approximate, with error O(1/√m); the path weights of `simulate` correct for it. The draws
    depend on `key` and t, so all the points at one time share them. `form` is `"stein"`, which
    needs no gradient, or `"gradient"`, which needs a continuous f. Where f is zero at every draw,
    the drift and the ESS are 0.

    For a heavy-tailed target, most of f's mass under the heat kernel lies far from x. Half of the
    draws therefore come from wider proposals, and are weighted to match. `wide_draws=False` keeps
    them all in the heat kernel, which suits an f that is known to be bounded.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import follmer_potential, monte_carlo_drift
    >>> log_f = follmer_potential(lambda y: -0.5 * jnp.sum((y - 1) ** 2))
    >>> drift = monte_carlo_drift(jax.random.key(0), log_f, form="gradient")
    >>> round(float(drift(jnp.zeros(2), 0.5)[0]), 3)
    1.0
    """
    noise, end = (
        arguments.validate_positive(sigma, "sigma"),
        arguments.validate_positive(horizon, "horizon"),
    )

    def evaluate_point(x: Array, t: Array) -> DriftValue:
        remaining = compute_remaining_time(t, end)
        origin, exponent = get_growth_bound(log_potential, x.size)
        estimate = estimate_heat(
            derive_time_key(key, t),
            log_potential,
            x,
            noise * jnp.sqrt(remaining),
            num_draws=num_draws,
            form=form,
            growth=TailGrowth(origin, exponent * remaining / end) if wide_draws else None,
        )
        return DriftValue(noise**2 * estimate.score, estimate.log_h, estimate.ess)

    return Drift(evaluate_point, horizon=end)


def mixture_drift(
    weights: ArrayLike,
    means: ArrayLike,
    covariances: ArrayLike,
    *,
    start: ArrayLike = 0.0,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
) -> Drift:
    """The exact Föllmer drift from `start` to the mixture Σ wₖ N(mₖ, Sₖ).

    With x and mₖ measured from the start, v = σ²T and τ = t / T, component k has the drift
    (mₖ + (Sₖ − v)(τSₖ + (1−τ)v)⁻¹(x − τmₖ)) / T, and is weighted by its fraction of h.

    Args:
        weights: shape (K,); they are normalised.
        means: shape (K, d).
        covariances: shape (K, d, d), (K, d) for diagonal ones, or (K,) for isotropic ones.

    >>> from numpyro_sb.processes import mixture_drift
    >>> drift = mixture_drift([0.5, 0.5], [[-2.0], [2.0]], [0.1, 0.1])
    >>> bool(drift([1.0], 0.5)[0] > 0)
    True
    """
    centres = arguments.validate_point_cloud(means, "means")
    size, dim = centres.shape
    log_weights = check_log_weights(weights, size, "weights")
    origin = arguments.validate_per_coordinate(start, dim, "start")
    end = arguments.validate_positive(horizon, "horizon")
    variance = arguments.validate_positive(sigma, "sigma") ** 2 * end
    mixture = SpectralMixture(
        log_weights, centres - origin[None], *_diagonalize_covariances(covariances, size, dim)
    )

    def evaluate_point(x: Array, t: Array) -> DriftValue:
        value = mixture.compute_follmer_drift(x - origin, jnp.clip(t / end, 0, 1), variance)
        return value._replace(drift=value.drift / end)

    return Drift(evaluate_point, dim, end)


def _diagonalize_covariances(
    covariances: ArrayLike, size: int, dim: int
) -> tuple[Array, Array | None]:
    """Eigenvalues and eigenvectors of each covariance; no vectors for diagonal ones."""
    matrices = arguments.validate_finite(covariances, "covariances")
    if matrices.shape in ((size,), (size, dim)):
        arguments.require_condition(
            matrices, lambda v: v > 0, "covariances must be positive definite"
        )
        return jnp.broadcast_to(matrices.reshape(size, -1), (size, dim)), None
    if matrices.shape != (size, dim, dim):
        raise ValueError(
            f"covariances must have shape {(size,)}, {(size, dim)} or {(size, dim, dim)} to match "
            f"the means; got {matrices.shape}"
        )
    if not arguments.is_traced(matrices):
        for index, matrix in enumerate(jax.device_get(matrices)):
            arguments.validate_covariance(matrix, dim, f"covariances[{index}]")
    return diagonalize(matrices)


def point_drift(
    points: ArrayLike,
    log_potential: ArrayLike,
    *,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
) -> Drift:
    """The exact drift for a potential with mass exp(gⱼ) at each point yⱼ.

    Here h(x, t) = Σ exp(gⱼ) N(yⱼ; x, σ²(T−t)), and the drift is (Σ wⱼ yⱼ − x) / (T − t), where
    wⱼ is the fraction of term j. On a fine grid it is a quadrature for a continuous potential.

    >>> from numpyro_sb.processes import point_drift
    >>> point_drift([[1.0]], [0.0])([0.0], 0.5)
    Array([2.], dtype=float...)
    """
    support = arguments.validate_point_cloud(points, "points")
    log_mass = arguments.as_floats(log_potential, "log_potential")
    if log_mass.shape != (len(support),):
        raise ValueError(f"log_potential must have shape ({len(support)},); got {log_mass.shape}")
    message = "log_potential must be finite at some of the points, and NaN or +inf at none"
    arguments.require_condition(log_mass, lambda g: math.isfinite(g.max()), message)
    noise, end = (
        arguments.validate_positive(sigma, "sigma"),
        arguments.validate_positive(horizon, "horizon"),
    )

    def evaluate_point(x: Array, t: Array) -> DriftValue:
        remaining = compute_remaining_time(t, end)
        # With the points on the last axis, the sum over few coordinates is several times faster.
        log_kernel = log_heat_kernel(support.T - x[:, None], noise**2 * remaining, axis=0)
        average = compute_weighted_mean(log_mass + log_kernel, support)
        # A fit that failed under jit leaves NaN, which the weights alone would count as no mass.
        mean = jnp.where(jnp.isnan(log_mass[0]), jnp.nan, average.mean)
        return DriftValue((mean - x) / remaining, average.log_total, average.ess)

    return Drift(evaluate_point, support.shape[1], end)
