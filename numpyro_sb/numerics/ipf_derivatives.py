"""Derivatives of an IPF solution and of its objective, which never pass through the iteration.

Both rules read the kernel a block at a time, and can themselves be differentiated.
"""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.scipy.sparse.linalg import cg

from numpyro_sb.numerics.batching import matmul
from numpyro_sb.numerics.ipf_problem import (
    Margin,
    Potentials,
    Problem,
    exponentiate_rows,
    fit_columns,
    fit_rows,
    sum_blocks,
)
from numpyro_sb.numerics.logarithms import compute_kl_divergence, normalize_logs

MAX_LINEAR_TOLERANCE = 1e-4  # Of the linear solve's relative residual.


@jax.custom_jvp
def attach_derivatives(
    problem: Problem, solution: Potentials, tolerance: Array, max_iterations: Array
) -> Potentials:
    """`solution`, as a function of `problem` by the implicit function theorem.

    With Q the product of the coupling's two conditionals, and a₀ and a₁ the margins' exponents,
    (I − a₀a₁Q) dg is the change of one sweep at a fixed g. Conjugate gradients solve for dg. If
    they need more than `max_iterations`, the derivatives are NaN.
    """
    return solution


@attach_derivatives.defjvp
def _differentiate_solution(primals: Any, tangents: Any) -> tuple[Potentials, Potentials]:
    problem, _, tolerance, max_iterations = primals
    solution = attach_derivatives(*primals)
    # The checkpoint defers every pass over the kernel to the backward pass, which omits them all
    # if the solution has no cotangent, as for `compute_objective`.
    compute_tangent = jax.checkpoint(_compute_solution_tangent, prevent_cse=False)
    return solution, compute_tangent(problem, tangents[0], solution, tolerance, max_iterations)


def _compute_solution_tangent(
    problem: Problem, problem_tangent: Problem, solution: Potentials, *stopping_rule: Array
) -> Potentials:
    _, linearized_rows = jax.linearize(fit_rows, problem, solution.column)
    _, linearized_columns = jax.linearize(fit_columns, problem, solution.row)

    def apply_linearized_sweep(column_tangent: Array) -> Potentials:
        row, log_row_marginal = linearized_rows(problem_tangent, column_tangent)
        column, log_column_marginal = linearized_columns(problem_tangent, row)
        return Potentials(row, column, log_row_marginal, log_column_marginal)

    direct = apply_linearized_sweep(jnp.zeros_like(solution.column)).column
    return apply_linearized_sweep(_solve_linear(problem, solution, direct, *stopping_rule))


def _make_coupling_product(problem: Problem, solution: Potentials) -> Callable[[Array], Array]:
    """v ↦ Pᵀ E[v | row]."""

    def compute_conditional(rows: Array) -> Array:
        kernel, _ = exponentiate_rows(problem.compute_block(rows) + solution.column[None])
        return kernel / jnp.maximum(kernel.sum(axis=1, keepdims=True), 0.5)

    def apply_block(conditional: Array, masses: Array, vector: Array) -> Array:
        return matmul(masses * jnp.sum(conditional * vector[None], axis=1), conditional)

    masses = jnp.exp(solution.log_row_marginal)
    if problem.is_stored:
        stored = compute_conditional(problem.rows)
        return lambda vector: apply_block(stored, masses, vector)
    return lambda vector: sum_blocks(
        lambda is_valid, rows, mass: apply_block(
            compute_conditional(rows), is_valid * mass, vector
        ),
        *(problem, jnp.zeros_like(vector), masses),
    )


def _solve_linear(
    problem: Problem, solution: Potentials, direct: Array, tolerance: Array, max_iterations: Array
) -> Array:
    """dg up to a constant. Scaling it by the root of the column marginal makes Q symmetric."""
    apply_coupling, limits = _make_coupling_product(problem, solution), jnp.finfo(direct.dtype)
    columns = apply_coupling(jnp.ones(direct.shape, direct.dtype))
    has_mass = columns > limits.tiny / limits.eps
    inverse_root = jnp.where(has_mass, jax.lax.rsqrt(jnp.where(has_mass, columns, 1)), 0)
    root, contraction = columns * inverse_root, problem.source.exponent * problem.target.exponent
    # Blocks of the coupling that share no mass make the matrix singular, up to this rounding.
    rounding = 16 * limits.eps
    threshold = jnp.clip(tolerance, rounding, MAX_LINEAR_TOLERANCE)

    def apply_matrix(vector: Array) -> Array:
        smoothed = inverse_root * apply_coupling(inverse_root * vector)
        return (1 + rounding) * vector - contraction * (smoothed - root * jnp.sum(root * vector))

    def solve(apply: Callable[[Array], Array], right_side: Array) -> Array:
        scale = jnp.maximum(jnp.max(jnp.abs(right_side)), limits.tiny)
        scaled = right_side / scale
        result, _ = cg(apply, scaled, tol=threshold, maxiter=max_iterations)  # type: ignore[arg-type]
        norm = jnp.linalg.norm
        max_residual = 10 * (threshold * norm(scaled) + rounding * norm(result))
        return jnp.where(norm(apply(result) - scaled) <= max_residual, scale * result, jnp.nan)

    return inverse_root * jax.lax.custom_linear_solve(
        apply_matrix, root * direct, solve, symmetric=True
    )


def compute_penalty(exponent: Any, divergence: Array) -> Array:
    """β · divergence for a soft constraint; zero for a hard or absent one."""
    is_soft = (exponent > 0) & (exponent < 1)
    return exponent / jnp.where(is_soft, 1 - exponent, 1) * jnp.where(is_soft, divergence, 0)


def _iterate_margins(
    problem: Problem, solution: Potentials
) -> Iterator[tuple[Margin, Array, Array]]:
    """Each margin, with the coupling's log marginal and the dual potential on that side."""
    for margin, potential, log_marginal in (
        (problem.source, solution.row, solution.log_row_marginal),
        (problem.target, solution.column, solution.log_column_marginal),
    ):
        is_hard = margin.exponent == 1
        log_marginal = jnp.where(is_hard, margin.log_target, normalize_logs(log_marginal))
        dual = potential - margin.log_measure + margin.cost
        yield margin, log_marginal, jnp.where(log_marginal == -jnp.inf, 0, dual)


@jax.custom_jvp
def compute_objective(problem: Problem, solution: Potentials) -> Array:
    """The problem's minimum, with an error of second order in the solution's.

    By the envelope theorem its first derivative needs one pass over the kernel, and no solve.
    """
    return sum(  # type: ignore[return-value]
        jnp.sum(jnp.exp(log_marginal) * dual)
        + compute_penalty(margin.exponent, compute_kl_divergence(log_marginal, margin.log_target))
        for margin, log_marginal, dual in _iterate_margins(problem, solution)
    )


@compute_objective.defjvp
def _differentiate_objective(primals: Any, tangents: Any) -> tuple[Array, Array]:
    problem, solution = primals
    margins = list(_iterate_margins(problem, solution))

    def compute_lagrangian(perturbed: Problem) -> Array:
        def sum_costs(is_valid: Array, rows: Array, *block: Array) -> Array:
            fixed_rows, potential, row_cost = block
            log_kernel = problem.compute_block(fixed_rows)
            potential = jnp.where(is_valid, potential, -jnp.inf)
            coupling = jnp.exp(log_kernel + solution.column[None] + potential[:, None])
            costs = row_cost[:, None] + perturbed.target.cost - perturbed.compute_block(rows)
            return jnp.sum(coupling * jnp.where(log_kernel == -jnp.inf, 0, costs))

        row_costs = jnp.broadcast_to(perturbed.source.cost, solution.row.shape)
        zero = jnp.zeros((), solution.row.dtype)
        total = sum_blocks(sum_costs, perturbed, zero, problem.rows, solution.row, row_costs)
        for margin, (_, log_marginal, dual) in zip(perturbed[2:4], margins, strict=True):
            log_measure = jnp.where(log_marginal == -jnp.inf, 0, margin.log_measure)
            divergence = compute_kl_divergence(log_marginal, margin.log_target)
            total += jnp.where(margin.exponent == 1, jnp.sum(jnp.exp(margin.log_target) * dual), 0)
            total += compute_penalty(margin.exponent, divergence)
            total -= jnp.sum(jnp.exp(log_marginal) * log_measure)
        return total

    return compute_objective(*primals), jax.jvp(compute_lagrangian, (problem,), tangents[:1])[1]
