"""The conditional paths of flow matching: zₜ = a(t) · end + b(t) · start, for t from 0 to 1."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

MAX_NOISE = 50.0
MIN_NOISE = 2e-3
BETAS = (0.1, 20.0)


def compute_linear_coefficients(t: Array) -> tuple[Array, Array]:
    """A straight line at constant speed."""
    return t, 1 - t


def compute_exploding_coefficients(t: Array) -> tuple[Array, Array]:
    """The end plus noise whose scale falls geometrically."""
    return jnp.ones_like(t), MAX_NOISE ** (1 - t) * MIN_NOISE**t


def compute_preserving_coefficients(t: Array) -> tuple[Array, Array]:
    """a = exp(−½ ∫ β) and a² + b² = 1, with β linear in the remaining time."""
    remaining = 1 - t
    exponent = MIN_NOISE**2 + remaining * (BETAS[0] + (BETAS[1] - BETAS[0]) * remaining / 2)
    return jnp.exp(-exponent / 2), jnp.sqrt(-jnp.expm1(-exponent))


PATHS: dict[str, Callable[[Array], tuple[Array, Array]]] = {
    "ot": compute_linear_coefficients,
    "ve": compute_exploding_coefficients,
    "vp": compute_preserving_coefficients,
}


def interpolate_pair(path: str, start: Array, end: Array, t: Array) -> tuple[Array, Array]:
    """The point of a conditional path, and its velocity."""
    (a, b), (da, db) = jax.jvp(PATHS[path], (t,), (jnp.ones_like(t),))
    return a * end + b * start, da * end + db * start
