"""Estimate what a density costs from its jaxpr.

A count, unlike a timing, keeps a seeded run reproducible. It can be wrong a hundredfold, so it
only sets how much optional work is done.
"""

import math
from typing import NamedTuple

from jax.extend.core import Jaxpr, JaxprEqn, Var, jaxprs_in_params

_FREE = {"broadcast_in_dim", "reshape", "squeeze", "convert_element_type", "transpose", "slice"}
_NANOSECONDS = (
    dict.fromkeys(["exp", "expm1", "log", "log1p", "logistic", "tanh", "erf", "erfc"], 5.0)
    | dict.fromkeys(["sin", "cos", "tan", "atan", "atan2", "pow", "erf_inv"], 10.0)
    | dict.fromkeys(["lgamma", "digamma", "bessel_i0e", "bessel_i1e", "sort"], 30.0)
    | dict.fromkeys(["igamma", "igammac", "regularized_incomplete_beta"], 500.0)
    | dict.fromkeys(["gather", "scatter", "scatter-add", "cumsum", "sqrt"], 1.0)
)
_FACTORISATIONS = {"cholesky", "lu", "eigh", "svd", "qr", "triangular_solve"}
_CALLBACK_NANOSECONDS = 1e6
_ASSUMED_LOOP_LENGTH = 50


class EvaluationCost(NamedTuple):
    """Per point: CPU microseconds, and the elements of its largest array and of all arrays."""

    microseconds: float
    largest_size: int
    total_size: int


def _get_size(variable: object) -> int:
    return math.prod(getattr(getattr(variable, "aval", None), "shape", ()))


def _estimate_nanoseconds(equation: JaxprEqn, size: int) -> float:
    name = equation.primitive.name
    shape: tuple[int, ...] = getattr(equation.invars[0].aval, "shape", (1,))
    if name == "dot_general":
        contracted = equation.params["dimension_numbers"][0][0]
        return 0.05 * _get_size(equation.outvars[0]) * math.prod(shape[axis] for axis in contracted)
    if name in _FACTORISATIONS:
        return 300 + 0.2 * size * shape[-1]
    if "callback" in name:
        return _CALLBACK_NANOSECONDS
    return 0.0 if name in _FREE else _NANOSECONDS.get(name, 0.15) * size


def estimate_cost(jaxpr: Jaxpr, varying: set[Var]) -> EvaluationCost:
    """The cost of what depends on `varying`; a batch of points shares the rest."""
    microseconds, largest_size, total_size = 0.0, 1, 0
    for equation in jaxpr.eqns:
        is_varying = [isinstance(v, Var) and v in varying for v in equation.invars]
        if not any(is_varying):
            continue
        varying.update(equation.outvars)
        inputs = [v for v, varies in zip(equation.invars, is_varying, strict=True) if varies]
        size = max(map(_get_size, inputs + equation.outvars))
        largest_size = max(largest_size, size)
        name, bodies = equation.primitive.name, list(jaxprs_in_params(equation.params))
        if not bodies:
            microseconds += _estimate_nanoseconds(equation, size) / 1e3
            total_size += size
        length = equation.params.get("length", _ASSUMED_LOOP_LENGTH if name == "while" else 1)
        costs = []
        for body in bodies:
            is_aligned = len(body.invars) == len(is_varying) and length == 1
            pairs = zip(body.invars, is_varying, strict=False)
            costs.append(
                estimate_cost(body, {v for v, x in pairs if x} if is_aligned else {*body.invars})
            )
        # A branch that holds a callback is, as a rule, a runtime check that never fires.
        for cost in [min(costs)] if name == "cond" else costs:
            microseconds += length * cost.microseconds
            largest_size = max(largest_size, cost.largest_size)
            total_size += length * cost.total_size
    return EvaluationCost(microseconds, largest_size, total_size)
