"""The one module of `bridges` that imports NumPyro: it reads constraints as plain data."""

from typing import Any

import numpy as np
from numpyro.distributions import biject_to, constraints

ELEMENTWISE = "elementwise"


def get_bijection(name: str) -> Any:
    """The transform from unconstrained coordinates to the constraint of that name."""
    return biject_to(getattr(constraints, name))


def find_transform_name(support: Any, label: str) -> str:
    """The name of a constraint on a whole vector or matrix, or else `ELEMENTWISE`."""
    if not isinstance(support, constraints.Constraint) or constraints.is_dependent(support):
        return ELEMENTWISE
    if support.event_dim == 0:
        return ELEMENTWISE
    for name, value in vars(constraints).items():
        if value is support:
            try:
                get_bijection(name)
            except NotImplementedError:
                break
            return name
    raise ValueError(f"{label}={support} has no bijection that a bridge can use and save")


def get_unconstrained_shape(name: str, shape: tuple[int, ...], label: str) -> tuple[int, ...]:
    """The shape of one site's unconstrained coordinates."""
    if name == ELEMENTWISE:
        return shape
    rank = getattr(constraints, name).event_dim
    if len(shape) < rank or len(set(shape[-rank:])) > 1:
        kind = "vectors" if rank == 1 else "square matrices"
        raise ValueError(f"{label}={name} constrains {kind}, but a point has shape {shape}")
    return tuple(get_bijection(name).inverse_shape(shape))


def read_bounds(constraint: Any, label: str) -> tuple[Any, ...]:
    """The lower and upper bounds, whether each is attained, and whether values are integers."""
    if not isinstance(constraint, constraints.Constraint):
        raise TypeError(
            f"{label} must be a NumPyro constraint, such as constraints.positive; got "
            f"{constraint!r:.60}"
        )
    if constraint is constraints.boolean:
        return 0, 1, True, True, True
    is_bounded = hasattr(constraint, "lower_bound") or hasattr(constraint, "upper_bound")
    if not is_bounded and constraint is not constraints.real:
        raise ValueError(f"{label}={constraint} is not an interval of real numbers or integers")
    lower = np.asarray(getattr(constraint, "lower_bound", -np.inf), np.float64)
    upper = np.asarray(getattr(constraint, "upper_bound", np.inf), np.float64)
    if constraint.is_discrete:
        return np.ceil(lower), np.floor(upper), True, True, True
    return lower, upper, constraint(lower), constraint(upper), False
