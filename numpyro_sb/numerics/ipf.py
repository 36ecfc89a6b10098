"""Solve the problem of `ipf_problem.py`: on the host or the device, and differentiably."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.numerics import arguments, devices
from numpyro_sb.numerics.float64_derivatives import SplitFloat, run_in_float64, split_floats
from numpyro_sb.numerics.ipf_derivatives import attach_derivatives
from numpyro_sb.numerics.ipf_iteration import iterate_potentials
from numpyro_sb.numerics.ipf_problem import Convergence, Potentials, Problem
from numpyro_sb.numerics.namespaces import detach

type Solution = SplitFloat[Potentials]


class ConvergenceError(RuntimeError):
    """Iterative proportional fitting stopped before it met its tolerance.

    >>> from numpyro_sb import bridges
    >>> try:
    ...     bridges.ipf([[9, 1], [1, 9]], [10, 30], [30, 10], max_iterations=1)
    ... except bridges.ConvergenceError as error:
    ...     print(error)
    IPF did not reach tolerance=... in 1 iterations ...
    """


def solve_problem(
    build_problem: Callable[[Any], Problem],
    inputs: Any,
    tolerance: Array,
    max_iterations: Array,
    *,
    uses_float64: bool | Array = True,
) -> tuple[Solution, Convergence]:
    """Solve `build_problem(inputs)`. The solution is differentiable in `inputs`.

    Raises:
        ConvergenceError: if the tolerance is not met. Under `jit` or `vmap` the solution is NaN.
    """
    constants, stopping_rule = detach((inputs, (tolerance, max_iterations)))
    solution, convergence = run_in_precision(
        uses_float64, partial(_iterate, build_problem), constants, *stopping_rule
    )
    require_convergence(convergence, stopping_rule[0])
    if arguments.is_traced(inputs):
        solution = run_in_precision(
            uses_float64, partial(_attach, build_problem), inputs, solution, *stopping_rule
        )
    return solution, convergence


def needs_float64(magnitude: Any, tolerance: Any) -> bool | Array:
    """Whether JAX is in float32, and would round logits of this magnitude by over `tolerance`."""
    if jax.config.jax_enable_x64:
        return False
    eps = float(np.finfo(np.float32).eps)
    if arguments.is_traced(magnitude, tolerance):
        return (magnitude + 10) * eps > tolerance
    return (float(magnitude) + 10) * eps > float(tolerance)


def run_in_precision(uses_float64: bool | Array, function: Callable[..., Any], *inputs: Any) -> Any:
    """`run_in_float64`. If `uses_float64` is an array, both precisions are compiled."""
    if isinstance(uses_float64, bool):
        return run_in_float64(uses_float64, function, *inputs)
    return jax.lax.cond(uses_float64, partial(run_in_float64, True, function), function, *inputs)


def build_constant_problem(build_problem: Callable[[Any], Problem], inputs: Any) -> Problem:
    """The problem without derivatives. Concrete inputs reach `build_problem` as host arrays."""
    inputs = detach(inputs)
    if arguments.is_traced(inputs):
        return jax.jit(build_problem)(inputs)
    with np.errstate(all="ignore"):
        return build_problem(jax.device_get(inputs))


def _iterate(
    build_problem: Callable[[Any], Problem], inputs: Any, *stopping_rule: Array
) -> tuple[Solution, Convergence]:
    problem = build_constant_problem(build_problem, inputs)
    is_small = problem.entry_count <= devices.get_device_profile().max_host_entries
    if not is_small or arguments.is_traced(problem, stopping_rule):
        return _iterate_on_device(problem, *stopping_rule)
    # As in JAX, −∞ and NaN flow through the arithmetic, and are handled where they matter.
    with np.errstate(all="ignore"):
        return jax.device_put(_iterate_and_split(*jax.device_get((problem, *stopping_rule))))


def _iterate_and_split(problem: Problem, *stopping_rule: Any) -> tuple[Solution, Convergence]:
    potentials, convergence = iterate_potentials(problem, *stopping_rule)
    return split_floats(potentials), convergence


_iterate_on_device = jax.jit(_iterate_and_split)


@partial(jax.jit, static_argnums=0)
def _attach(
    build_problem: Callable[[Any], Problem], inputs: Any, solution: Solution, *stopping_rule: Array
) -> Solution:
    return split_floats(attach_derivatives(build_problem(inputs), solution.join(), *stopping_rule))


def check_stopping_rule(tolerance: float | None, max_iterations: int) -> tuple[Array, Array]:
    """The checked tolerance, by default one that suits the precision, and iteration limit."""
    if tolerance is None:
        tolerance = 1e-9 if jnp.result_type(float) == jnp.float64 else 1e-5
    limit: Any = np.int32(arguments.validate_count(max_iterations, "max_iterations"))
    return arguments.validate_positive(tolerance, "tolerance"), limit


def require_convergence(convergence: Convergence, tolerance: Array | float) -> None:
    """Raise `ConvergenceError` for a failed fit, unless it is traced."""
    if not arguments.is_traced(convergence) and not convergence.converged:
        raise ConvergenceError(
            f"IPF did not reach tolerance={float(tolerance):g} in {convergence.num_iterations} "
            f"iterations (last marginal error {convergence.marginal_error:.3g}). Raise "
            "max_iterations or tolerance, or use a wider kernel (a larger sigma)."
        )
