"""Checks on the arguments of kernels, processes and bridges. Traced values pass unchecked."""

from collections.abc import Callable
from numbers import Integral
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


def is_traced(*values: Any) -> bool:
    """Whether any array in `values` is being traced, so that its numbers are unknown."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))


def as_floats(value: Any, name: str) -> Array:
    """Lists, integers, NumPy or pandas data as an array of JAX's default float type."""
    if np.ma.is_masked(value):
        raise ValueError(f"{name} has masked entries; drop or fill them")
    if isinstance(value, Array) and jnp.iscomplexobj(value):
        raise ValueError(f"{name} must hold real numbers, not {value.dtype}")
    if is_traced(value) or isinstance(value, Array):
        return jnp.asarray(value, dtype=float)
    try:
        host = np.asarray(value)
        if value is None or host.dtype.kind in "cSUMm":
            raise TypeError(f"got {value!r:.60}")
        host = host.astype(jnp.result_type(float))
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must be a rectangular array of real numbers: {error}") from None
    # Staying concrete inside jit lets constants be checked too.
    with jax.ensure_compile_time_eval():
        return jax.device_put(host)


def require_condition(value: Array, holds: Callable[[np.ndarray], Any], message: str) -> Array:
    """Return `value`, or raise `ValueError(message)` if it is known and `holds` fails anywhere."""
    if not is_traced(value) and not np.all(holds(np.asarray(value))):
        raise ValueError(f"{message}; got {value}" if value.size == 1 else message)
    return value


def validate_finite(value: Any, name: str) -> Array:
    """An array without NaN or infinity."""
    return require_condition(
        as_floats(value, name), np.isfinite, f"{name} must be finite (no NaN or inf)"
    )


def validate_scalar(value: Any, name: str) -> Array:
    """One number."""
    number = as_floats(value, name)
    if number.ndim:
        raise ValueError(f"{name} must be one number, not an array of shape {number.shape}")
    return number


def validate_positive(value: Any, name: str, *, or_zero: bool = False) -> Array:
    """One finite number above zero."""
    return require_condition(
        validate_scalar(value, name),
        lambda v: np.isfinite(v) & ((v >= 0) if or_zero else (v > 0)),
        f"{name} must be finite and {'not negative' if or_zero else 'positive'}",
    )


def validate_count(value: Any, name: str, minimum: int = 1, maximum: int = 2**31 - 1) -> int:
    """A Python integer within bounds."""
    if (
        isinstance(value, bool)
        or not isinstance(value, Integral)
        or not minimum <= int(value) <= maximum
    ):
        raise ValueError(
            f"{name} must be an integer from {minimum:,} to {maximum:,}; got {value!r}"
        )
    return int(value)


def validate_random_key(value: Any, name: str = "key") -> Array:
    """One JAX key, typed or raw."""
    try:
        single = jax.eval_shape(jax.random.key_data, value).ndim == 1
    except TypeError, ValueError:
        single = False
    if not single:
        raise TypeError(
            f"{name} must be one JAX random key, such as jax.random.key(0); got {value!r:.60}"
        )
    return value


def validate_per_coordinate(value: Any, dim: int, name: str) -> Array:
    """A number or a vector of length `dim`, as a vector."""
    vector = validate_finite(value, name)
    if vector.shape not in ((), (dim,)):
        raise ValueError(f"{name} has shape {vector.shape}, but the points have dimension {dim}")
    return jnp.broadcast_to(vector, (dim,))


def validate_point_cloud(value: Any, name: str) -> Array:
    """At least one finite point, as rows. A 1-d array is a set of points on the line."""
    points = validate_finite(value, name)
    if points.size == 0:
        raise ValueError(f"{name} is empty")
    if points.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape (n,) or (n, d); got {points.shape}")
    return points.reshape(len(points), -1)


def validate_masses(value: Any, size: int, name: str) -> Array:
    """`size` non-negative numbers, not all zero. `None` gives ones."""
    if value is None:
        return jnp.ones(size)
    mass = validate_finite(value, name)
    if mass.shape != (size,):
        raise ValueError(f"{name} must have shape ({size},); got {mass.shape}")
    require_condition(mass, lambda m: m >= 0, f"{name} must not be negative")
    return require_condition(mass, np.any, f"{name} must not all be zero")


def validate_covariance(value: Any, dim: int, name: str) -> Array:
    """A positive definite matrix, given in full, as its diagonal or as one variance."""
    matrix = validate_finite(value, name)
    if matrix.shape in ((), (dim,)):
        require_condition(matrix, lambda v: v > 0, f"{name} is not positive definite")
        return jnp.diag(jnp.broadcast_to(matrix, (dim,)))
    if matrix.shape != (dim, dim):
        raise ValueError(f"{name} has shape {matrix.shape}, but the dimension is {dim}")
    require_condition(matrix, lambda m: np.diag(m) > 0, f"{name} is not positive definite")
    require_condition(matrix, _is_symmetric, f"{name} is not symmetric")
    return require_condition(matrix, _is_positive_definite, f"{name} is not positive definite")


def _compute_correlation(matrix: np.ndarray) -> np.ndarray:
    scale = np.sqrt(np.diag(matrix).astype(np.float64))
    return matrix / np.outer(scale, scale)


def _is_symmetric(matrix: np.ndarray) -> bool:
    return np.allclose(
        _compute_correlation(matrix), _compute_correlation(matrix).T, rtol=0, atol=1e-4
    )


def _is_positive_definite(matrix: np.ndarray) -> bool:
    return np.linalg.eigvalsh(_compute_correlation(matrix))[0] > 2 * np.finfo(matrix.dtype).eps


def validate_time_grid(value: Any, name: str, horizon: Array | None = None) -> Array:
    """A non-empty vector of times that never decrease, within [0, horizon] if that is given."""
    times = validate_finite(value, name)
    if times.ndim != 1 or times.size == 0:
        raise ValueError(f"{name} must be a non-empty 1-d array; got shape {times.shape}")
    require_condition(times, lambda t: np.diff(t) >= 0, f"{name} must be in increasing order")
    return times if horizon is None else validate_within_horizon(times, horizon, name)


def validate_within_horizon(times: Array, horizon: Array, name: str) -> Array:
    """Times in [0, horizon]. An excess as small as a rounding error is clipped."""
    if not is_traced(horizon):
        end = float(horizon)
        message = f"{name} must lie between 0 and the horizon, {end:g}"
        require_condition(times, lambda t: (t >= 0) & (t <= end * (1 + 1e-6)), message)
    return jnp.minimum(times, horizon)


def compute_soft_exponent(beta: Any, name: str = "beta") -> Array:
    """a = β / (1 + β), the target's exponent in a soft constraint; 1 for β = ∞."""
    beta = require_condition(
        validate_scalar(beta, name), lambda b: b >= 0, f"{name} must be between 0 and infinity"
    )
    return 1 / (1 + 1 / jnp.abs(beta))
