"""The static Schrödinger problem on a table, with hard or soft margins."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from numpyro_sb.bridges.feasibility import require_feasible_marginals
from numpyro_sb.bridges.labels import align_labels, get_labels
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.float64_derivatives import run_in_float64
from numpyro_sb.numerics.ipf import Solution, check_stopping_rule, solve_problem
from numpyro_sb.numerics.ipf_derivatives import compute_objective
from numpyro_sb.numerics.ipf_problem import Margin, Problem
from numpyro_sb.numerics.logarithms import (
    check_on_host,
    check_weights,
    compute_log,
    normalize_logs,
    temper,
)
from numpyro_sb.numerics.namespaces import detach


class TableFit(NamedTuple):
    """The result of `ipf`: coupling = exp(row_potential + column_potential) × reference.

    The column potential has mean zero under the coupling. `cost` is the objective, for the
    coupling and reference scaled to sum to one. `marginal_error` is the L1 error of the column
    margin on that scale.

    >>> from numpyro_sb.bridges import ipf
    >>> bool(ipf([[1, 1], [1, 1]], [1, 1], [1, 1]).converged)
    True
    """

    coupling: Array
    row_potential: Array
    column_potential: Array
    cost: Array
    converged: Array
    marginal_error: Array
    num_iterations: Array


class _TableInputs(NamedTuple):
    log_table: Any
    log_source: Any
    log_target: Any
    source_exponent: Any
    target_exponent: Any


def ipf(
    reference: ArrayLike,
    source: ArrayLike,
    target: ArrayLike,
    *,
    source_beta: ArrayLike = math.inf,
    target_beta: ArrayLike = math.inf,
    log: bool = False,
    tolerance: float | None = None,
    max_iterations: int = 10_000,
) -> TableFit:
    """Fit a table to its margins by iterative proportional fitting. Exact up to `tolerance`.

    It minimises KL(P ‖ reference) + β₀ KL(P₀ ‖ source) + β₁ KL(P₁ ‖ target) over probability
    tables P, with each input normalised. An infinite β makes that margin hard. The coupling is P
    times the source's total, or the target's if only that margin is hard. The result is
    differentiable in every input, with zeros held fixed.

    Args:
        reference: non-negative, shape (n, m): counts, a joint distribution or a kernel. Zeros stay
            zero.
        source, target: the row and column margins, as counts or probabilities. Series are
            matched to a data frame by label.
        log: `reference` holds logarithms, so that sharp kernels do not underflow.
        tolerance: the largest L1 error of P's margin; by default 1e-9, or 1e-5 in float32.

    Raises:
        ValueError: if no table with the reference's zeros has the hard margins, or if the result
            depends on entries that have underflowed to zero.
        ConvergenceError: if the tolerance is not met. Under `jit` or `vmap` neither is raised:
            `converged` is false, and the coupling, potentials and cost are NaN.

    >>> from numpyro_sb.bridges import ipf
    >>> ipf([[1, 1], [1, 1]], [10, 30], [20, 20]).coupling.round(2).tolist()
    [[5.0, 5.0], [15.0, 15.0]]
    """
    table = check_on_host(_check_table, reference, log)
    source = align_labels(source, "source", get_labels(reference, -2))
    target = align_labels(target, "target", get_labels(reference))
    rows = check_weights(source, table.shape[0], "source")
    columns = check_weights(target, table.shape[1], "target")
    inputs = _TableInputs(
        table if log else compute_log(table),
        compute_log(rows),
        compute_log(columns),
        arguments.compute_soft_exponent(source_beta, "source_beta"),
        arguments.compute_soft_exponent(target_beta, "target_beta"),
    )
    log_table, *constants = detach((inputs.log_table, rows, columns, *inputs[3:]))
    if not arguments.is_traced(log_table, constants):
        require_feasible_marginals(
            np.isfinite(log_table), *constants[:2], *map(float, constants[2:])
        )
    threshold, iteration_limit = check_stopping_rule(tolerance, max_iterations)
    solution, convergence = solve_problem(_build_problem, inputs, threshold, iteration_limit)
    smallest = 0.0 if log else _get_smallest_normal(reference)
    log_smallest = math.log(smallest) if smallest else -math.inf
    *results, has_underflow = run_in_float64(
        True, _summarize_fit, inputs, solution, np.float32(log_smallest), threshold
    )
    if not arguments.is_traced(has_underflow) and has_underflow:
        raise ValueError(
            f"reference has entries near {smallest:.0e}, where its dtype underflows, and zeros "
            "that would change the coupling if they were that large. Pass its logarithm, with "
            "log=True and -inf for each true zero."
        )
    converged = convergence.converged & ~has_underflow
    return TableFit._make([*results, converged, *convergence[1:]])


def _check_table(reference: Any, log: bool) -> Array:
    table = arguments.as_floats(reference, "reference")
    if table.ndim != 2 or table.size == 0:
        raise ValueError(f"reference must be a non-empty 2-d table; got shape {table.shape}")
    arguments.require_condition(
        table, lambda r: r < math.inf, "reference must not hold NaN or infinity"
    )
    return arguments.require_condition(
        table, lambda r: log | (r >= 0), "reference must not be negative"
    )


def _get_smallest_normal(table: Any) -> float:
    """The underflow threshold of the dtype in which the caller computed the table."""
    dtype = (jnp if arguments.is_traced(table) else np).asarray(table).dtype
    return float(jnp.finfo(dtype if jnp.issubdtype(dtype, jnp.floating) else np.float64).tiny)


def _get_rows(rows: Any) -> Any:
    return rows


@jax.jit
def _build_problem(inputs: _TableInputs) -> Problem:
    table = inputs.log_table
    log_rows, log_columns = normalize_logs(inputs.log_source), normalize_logs(inputs.log_target)
    is_usable = table + temper(log_rows, inputs.source_exponent)[:, None] > -jnp.inf
    # A soft margin puts no mass on a column that no row can reach.
    log_measure = jnp.where(is_usable.any(axis=0), 0, jnp.full_like(log_columns, -jnp.inf))
    below_maximum = jnp.max(table, axis=1, keepdims=True) - table
    return Problem(
        Partial(_get_rows),
        table,
        Margin(log_rows, inputs.source_exponent),
        Margin(log_columns, inputs.target_exponent, log_measure),
        magnitude=jax.lax.stop_gradient(jnp.max(jnp.where(is_usable, below_maximum, 0))),
    )


@jax.jit
def _summarize_fit(
    inputs: _TableInputs, solution: Solution, log_smallest: Array, tolerance: Array
) -> tuple[Array, ...]:
    """The coupling, potentials and cost, and whether underflowed entries could change them."""
    table, potentials = inputs.log_table, solution.join()
    cost = compute_objective(_build_problem(inputs), potentials) + jax.nn.logsumexp(table)
    log_scalings = potentials.row[:, None] + potentials.column[None]
    is_zero = table == -jnp.inf
    # Zeros are taken as structural unless other entries come near the underflow threshold.
    has_underflow = jnp.any(~is_zero & (table < 0.75 * log_smallest)) & jnp.any(
        is_zero & (log_scalings + log_smallest > jnp.log(tolerance))
    )
    is_target_total = (inputs.source_exponent < 1) & (inputs.target_exponent == 1)
    log_totals = jax.nn.logsumexp(inputs.log_target), jax.nn.logsumexp(inputs.log_source)
    log_total = jnp.where(is_target_total, *log_totals)
    finite_column = jnp.where(potentials.column == -jnp.inf, 0, potentials.column)
    shift = jnp.sum(jnp.exp(potentials.log_column_marginal) * finite_column)
    coupling = jnp.exp(log_scalings + table + log_total)
    results = (coupling, potentials.row + shift + log_total, potentials.column - shift, cost)
    return *(result * jnp.where(has_underflow, jnp.nan, 1) for result in results), has_underflow
