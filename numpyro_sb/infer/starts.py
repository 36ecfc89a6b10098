"""Candidate starting points: the initial values, the prior's scale, and many scales."""

import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array, lax
from numpyro.distributions import constraints

from numpyro_sb.infer.sites import get_base_distribution, get_base_support
from numpyro_sb.numerics.noise import Noise, derive_seed

# A start from standard normal noise and a standard normal that sets its scale.
type StartFunction = Callable[[Array, Array], Array]

_POOL_SIZE = 256


def spread_over_scales(noise: Array, log_breadth: Array) -> Array:
    """Where nothing is known: mostly between 1 and 100, at times 0.001 or 10,000."""
    return noise * jnp.exp(math.log(10) * (0.8 + 1.2 * log_breadth))


def _get_moments(distribution: dist.Distribution) -> tuple[Any, Any] | None:
    base = get_base_distribution(distribution)
    if isinstance(base, dist.Cauchy | dist.StudentT):
        return base.loc, (3 * base.scale) ** 2
    if isinstance(base, dist.HalfCauchy):
        return 3 * base.scale, (6 * base.scale) ** 2
    try:
        return distribution.mean, distribution.variance
    except NotImplementedError, ArithmeticError, AttributeError, TypeError, ValueError:
        return None


def scale_to_prior(distribution: dist.Distribution, noise: Array, log_breadth: Array) -> Array:
    """An unconstrained value on the prior's location and scale.

    Its moments stand in for its sampler, which may take seconds to compile, may not exist, and
    for a vague prior gives values that overflow.
    """
    support, wide = (
        get_base_support(distribution.support),
        noise * jnp.exp(jnp.maximum(log_breadth - 0.5, 0)),
    )
    positive = isinstance(support, constraints.greater_than)
    if support is not constraints.real and not positive:
        return 1.7 * noise
    moments = _get_moments(distribution)
    if moments is None:
        return 2 * wide if positive else spread_over_scales(noise, log_breadth)
    mean, variance = moments
    if positive:
        excess = mean - support.lower_bound
        log_variance = jnp.log1p(variance / excess**2)
        value = jnp.log(excess) - log_variance / 2 + jnp.sqrt(log_variance) * wide
    else:
        value = mean + jnp.sqrt(variance) * wide
    return jnp.where(jnp.isfinite(value), value, 2 * wide)


def draw_pool(
    seed: Array, dim: int, start_fn: StartFunction, initial: Array | None, radius: float
) -> Array:
    """Start points as columns. One in four is in NUTS's box around 0, or else near `initial`."""
    count = int(np.clip(2**20 // dim // 16 * 16, 16, _POOL_SIZE))
    noise = Noise(derive_seed(seed, -1)).draw_normal(0, (count, dim + 1))
    noise, log_breadth = noise[:, 1:], noise[:, :1]
    # A prior may build a matrix of the dimension's size for each start.
    batch_size = math.gcd(count, 2 ** max(0, 23 - 2 * dim.bit_length()))
    starts = lax.map(lambda row: start_fn(*row), (noise, log_breadth[:, 0]), batch_size=batch_size)
    index, box = np.arange(count)[:, None], radius * jnp.tanh(noise)
    if initial is None:
        return jnp.where(index % 4 == 0, box, starts).T
    nearby = initial + (index > 0) * spread_over_scales(noise, log_breadth - 2)
    return jnp.where(index % 4 == 0, nearby, jnp.where(index % 8 == 7, box, starts)).T
