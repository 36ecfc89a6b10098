"""Soft-constrained Schrödinger bridges from a point (Garg, Zhang and Zhou 2024).

Each minimises E ∫ |u|² / (2σ²) dt + β KL(end ‖ π) over drifts u. Below, a = β / (1 + β) and p is
the distribution without control.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import matmul
from numpyro_sb.numerics.float64_derivatives import diagonalize
from numpyro_sb.numerics.heat import Form, LogDensity
from numpyro_sb.numerics.ipf_derivatives import compute_penalty
from numpyro_sb.processes.drifts import (
    Drift,
    follmer_potential,
    mixture_drift,
    monte_carlo_drift,
)


class SoftGaussian(NamedTuple):
    """The result of `soft_gaussian`: the optimal drift, its end's moments, and its cost. Exact.

    >>> from numpyro_sb.processes import soft_gaussian
    >>> drift, mean, covariance, cost = soft_gaussian([4.0], 1.0, beta=1)
    >>> float(drift([0.0], 0.0)[0]), mean.tolist(), covariance.tolist()
    (2.0, [2.0], [[1.0]])
    """

    drift: Drift
    mean: Array
    covariance: Array
    cost: Array


def soft_drift(
    key: Array,
    logdensity_fn: LogDensity,
    *,
    beta: ArrayLike,
    start: ArrayLike = 0.0,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
    num_draws: int = 256,
    form: Form = "stein",
) -> Drift:
    """The Monte Carlo drift σ²∇log E[(π/p)ᵃ(X_T) | X_t = x], from a point to πᵃp¹⁻ᵃ / C.

    It is `monte_carlo_drift` of `follmer_potential`, and approximate as that is. With β = ∞ it is
    the Föllmer drift to π.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import soft_drift
    >>> log_pi = lambda y: -0.5 * jnp.sum((y - 4) ** 2)
    >>> drift = soft_drift(jax.random.key(0), log_pi, beta=1, form="gradient")
    >>> round(float(drift([0.0], 0.0)[0]), 3)
    2.0
    """
    log_f = follmer_potential(logdensity_fn, beta=beta, start=start, sigma=sigma, horizon=horizon)
    return monte_carlo_drift(
        key, log_f, sigma=sigma, horizon=horizon, num_draws=num_draws, form=form
    )


def soft_cost(log_normalizer: ArrayLike, beta: ArrayLike) -> Array:
    """The optimal cost −(1 + β) log C from a point, for a normalised π and a finite β. Exact.

    C = ∫ πᵃp¹⁻ᵃ, which `Paths.log_normalizer` estimates.

    >>> from numpyro_sb.processes import soft_cost
    >>> float(soft_cost(-0.5, beta=1))
    1.0
    """
    message = "beta must be finite and not negative (at infinity the cost is KL(π ‖ p))"
    weight = arguments.require_condition(
        arguments.validate_scalar(beta, "beta"), lambda b: (b >= 0) & (b < math.inf), message
    )
    return -(1 + weight) * arguments.as_floats(log_normalizer, "log_normalizer")


def soft_gaussian(
    mean: ArrayLike,
    covariance: ArrayLike,
    *,
    beta: ArrayLike,
    start: ArrayLike = 0.0,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
) -> SoftGaussian:
    """The exact solution from a point for π = N(mean, covariance), for any β from 0 to ∞.

    The end q is Gaussian with precision a Σ⁻¹ + (1 − a) / (σ²T), and the cost is
    KL(q ‖ p) + β KL(q ‖ π).

    >>> from numpyro_sb.processes import soft_gaussian
    >>> solution = soft_gaussian([4.0], 1.0, beta=1)
    >>> float(solution.mean[0]), float(solution.cost)
    (2.0, 4.0)
    """
    centre = jnp.atleast_1d(arguments.validate_finite(mean, "mean"))
    if centre.ndim != 1 or centre.size == 0:
        raise ValueError(f"mean must be a number or a non-empty vector; got shape {centre.shape}")
    origin = arguments.validate_per_coordinate(start, len(centre), "start")
    spectrum, axes = diagonalize(
        arguments.validate_covariance(covariance, len(centre), "covariance")
    )
    a = arguments.compute_soft_exponent(beta)
    free = arguments.validate_positive(sigma, "sigma") ** 2 * arguments.validate_positive(
        horizon, "horizon"
    )
    offset = matmul(centre - origin, axes)
    mixed_variance = a * free + (1 - a) * spectrum
    variances, shift = free * spectrum / mixed_variance, a * free / mixed_variance * offset

    def compute_divergence(excess: Array, log_ratio: Array, squared_distance: Array) -> Array:
        exact_log = jnp.where(jnp.abs(excess) < 0.5, jnp.log1p(excess), log_ratio)
        return 0.5 * jnp.sum(excess - exact_log + squared_distance)

    gap = (spectrum - free) / mixed_variance
    control = compute_divergence(a * gap, jnp.log(spectrum / mixed_variance), shift**2 / free)
    mean_error = (1 - a) * offset / mixed_variance
    divergence = compute_divergence(
        (a - 1) * gap, jnp.log(free / mixed_variance), mean_error**2 * spectrum
    )
    end_mean, end_covariance = origin + matmul(axes, shift), matmul(axes * variances[None], axes.T)
    drift = mixture_drift(
        jnp.ones(1), end_mean[None], end_covariance[None], start=start, sigma=sigma, horizon=horizon
    )
    return SoftGaussian(drift, end_mean, end_covariance, control + compute_penalty(a, divergence))
