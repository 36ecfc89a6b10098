"""Arithmetic on logarithms of weights, in NumPy or JAX.

A zero weight has the logarithm −∞. It stays zero under differentiation, and causes no NaN.
"""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.namespaces import detach, get_namespace


def compute_log(weights: Any) -> Any:
    """The logarithm of non-negative weights."""
    xp = get_namespace(weights)
    return xp.where(weights == 0, -xp.inf, xp.log(xp.where(weights == 0, 1, weights)))


def normalize_logs(log_weights: Any) -> Any:
    """Log probabilities along the last axis."""
    xp = get_namespace(log_weights)
    shifted = log_weights - detach(log_weights.max(axis=-1, keepdims=True))
    return shifted - xp.log(xp.exp(shifted).sum(axis=-1, keepdims=True))


def divide_logs(log_numerator: Any, log_denominator: Any) -> Any:
    """The log of a ratio, with 0 / 0 = 0."""
    xp = get_namespace(log_numerator, log_denominator)
    return log_numerator - xp.where(log_numerator == -xp.inf, 0, log_denominator)


def temper(log_weights: Any, exponent: Any) -> Any:
    """The log of weights to the power `exponent`, with 0⁰ = 1."""
    xp = get_namespace(log_weights, exponent)
    is_finite = xp.isfinite(log_weights)
    limit = xp.where(exponent > 0, log_weights, 0)
    return xp.where(is_finite, exponent * xp.where(is_finite, log_weights, 0), limit)


def compute_kl_divergence(log_p: Any, log_q: Any) -> Any:
    """Σ p log(p / q) − p + q, term by term non-negative, and accurate when p is close to q."""
    xp = get_namespace(log_p, log_q)
    p, q = xp.exp(log_p), xp.exp(log_q)
    is_shared = (p > 0) & (log_q > -xp.inf)
    log_ratio = xp.where(is_shared, log_p - log_q, 0)
    is_close = is_shared & (xp.abs(log_ratio) < 1)
    close = p * (log_ratio + xp.expm1(-xp.where(is_close, log_ratio, 0)))
    terms = xp.where(is_close, close, p * log_ratio - p + q)
    return xp.sum(xp.where((p > 0) & ~is_shared, xp.inf, terms))


def check_on_host(check: Callable[..., Any], value: Any, *options: Any) -> Any:
    """Apply a check of `arguments`, and return float64 on the host unless `value` is traced.

    Converting to float32 first would turn weights below 1e-38 into zeros.
    """
    if arguments.is_traced(value):
        return check(value, *options)
    with jax.enable_x64(True):
        return np.asarray(
            check(np.asarray(value) if isinstance(value, jax.Array) else value, *options)
        )


def check_weights(value: Any, size: int, name: str) -> Any:
    """`size` non-negative weights, as `check_on_host` returns them. `None` gives ones."""
    return (
        np.ones(size)
        if value is None
        else check_on_host(arguments.validate_masses, value, size, name)
    )


def check_log_weights(value: Any, size: int, name: str) -> jax.Array:
    """The normalised logs of `check_weights`, in JAX's default float type."""
    return arguments.as_floats(normalize_logs(compute_log(check_weights(value, size, name))), name)
