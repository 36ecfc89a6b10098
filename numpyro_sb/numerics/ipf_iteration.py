"""The IPF iteration, in NumPy on a problem of host arrays and in JAX on any other.

One sweep fits the rows and measures the columns. Sweeps are accelerated by L-BFGS, and the
temperature falls to 1 in stages.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from numpyro_sb.numerics import devices
from numpyro_sb.numerics.batching import matmul, scan_blocks
from numpyro_sb.numerics.ipf_problem import (
    Convergence,
    Potentials,
    Problem,
    exponentiate_rows,
    fit_columns,
    get_initial_temperature,
)
from numpyro_sb.numerics.logarithms import divide_logs, temper
from numpyro_sb.numerics.namespaces import (
    get_namespace,
    run_if,
    run_while,
    select_tree,
    solve_upper_triangular,
)

HISTORY_SIZE = 8  # Past steps kept by L-BFGS.
COOLING_FACTOR = 4.0
MAX_EXTRAPOLATION = 10.0

# Maps a change of g to the log row sums, and to the column marginal once the rows are fitted.
type KernelSums = Callable[[Any], tuple[Any, Any]]


class _Sweep(NamedTuple):
    """What one sweep computes at a column potential."""

    log_row_sums: Any
    columns: Any
    log_fitted: Any
    residual: Any  # The fitted column marginal less the current one: the dual's gradient.
    step: Any  # The plain IPF update of g.

    @property
    def error(self) -> Any:
        return abs(self.residual).sum()


class _SearchState(NamedTuple):
    offset: Any
    sweep: _Sweep
    past_steps: Any
    past_gradient_changes: Any
    step_fraction: Any
    sweep_count: Any


class _StageState(NamedTuple):
    potential: Any  # g, less the target's log factor.
    temperature: Any
    sweep: _Sweep
    convergence: Convergence


def iterate_potentials(
    problem: Problem, tolerance: Any, max_iterations: Any
) -> tuple[Potentials, Convergence]:
    """Iterate until the column marginal is within `tolerance`. On failure, potentials are NaN."""
    xp, target = get_namespace(problem.rows), problem.target
    log_factor = target.log_factor
    zeros, limits = xp.zeros_like(log_factor), xp.finfo(log_factor.dtype)
    is_stored = xp is np or problem.is_stored
    # A stored kernel is rebuilt before the potential has moved far enough for underflow to matter.
    max_offset = math.log(limits.max) / 4 if is_stored else math.inf
    min_mass = 1e4 * limits.tiny

    def run_stage(stage: _StageState) -> _StageState:
        potential, temperature = stage.potential, stage.temperature
        make_sums = _store_kernel if is_stored else _stream_kernel
        compute_sums = make_sums(problem, log_factor + potential, temperature)

        def run_sweep(offset: Any) -> _Sweep:
            log_row_sums, columns = compute_sums(offset)
            log_columns = xp.log(xp.maximum(columns, min_mass))
            log_sums = log_columns - log_factor - potential - offset
            log_fitted = target.fit(xp.where(log_factor > -xp.inf, log_sums, 0), temperature)
            step = xp.maximum(log_fitted, math.log(min_mass)) - log_columns
            return _Sweep(log_row_sums, columns, log_fitted, xp.exp(log_fitted) - columns, step)

        # Cooling multiplies the remaining error in g, so high temperatures need more accuracy.
        is_last = temperature == 1
        threshold = xp.where(is_last, tolerance, xp.maximum(0.2 / temperature**2, 3e-4))
        sweep_count = stage.convergence.num_iterations
        search = _maximize_dual(
            run_sweep, threshold, max_iterations - sweep_count, max_offset, zeros
        )
        error = search.sweep.error
        is_within_threshold = error <= threshold
        cooled = xp.where(
            is_within_threshold, xp.maximum(temperature / COOLING_FACTOR, 1), temperature
        )
        # Adding the offset rounds it. Where that could matter, a rebuilt kernel has to agree.
        rounding = (problem.magnitude + 10) * limits.eps
        is_safe = (error + rounding <= threshold) & (abs(search.offset).max() < max_offset)
        is_confirmed = is_safe | (search.sweep_count == 1) | (not is_stored)
        return _StageState(
            (potential + search.offset) * (temperature / cooled),
            cooled,
            search.sweep,
            Convergence(
                is_last & is_confirmed & is_within_threshold,
                error,
                sweep_count + search.sweep_count,
            ),
        )

    def is_unfinished(stage: _StageState) -> Any:
        converged, error, sweep_count = stage.convergence
        return ~converged & (sweep_count < max_iterations) & ~xp.isnan(error)

    first = _StageState(
        zeros + problem.initial_potential,
        get_initial_temperature(problem.magnitude).astype(zeros.dtype),
        _Sweep(xp.zeros_like(problem.source.log_target), zeros, zeros, zeros, zeros),
        Convergence(xp.array(False), xp.array(xp.inf, zeros.dtype), xp.array(0, "int32")),
    )
    potential, _, sweep, convergence = run_while(is_unfinished, run_stage, first)
    log_rows = problem.source.fit(sweep.log_row_sums)
    row_potential = divide_logs(log_rows, sweep.log_row_sums)
    has_underflow = (sweep.columns <= min_mass) & (log_factor > -xp.inf)

    def refit_negligible_columns(current: tuple[Any, Any]) -> tuple[Any, Any]:
        # A sweep cannot measure such a column, but points away from the sample depend on its g.
        exact, log_exact = fit_columns(problem, row_potential)
        is_replaced = has_underflow & (log_exact < 2 * math.log(limits.eps))
        return xp.where(is_replaced, exact, current[0]), xp.where(
            is_replaced, log_exact, current[1]
        )

    column_potential, log_columns = run_if(
        has_underflow.any(), refit_negligible_columns, (log_factor + potential, sweep.log_fitted)
    )
    arrays = (row_potential, column_potential, log_rows, log_columns)
    return Potentials(*(xp.where(convergence.converged, a, xp.nan) for a in arrays)), convergence


def _maximize_dual(
    run_sweep: Callable[[Any], _Sweep],
    threshold: Any,
    max_sweeps: Any,
    max_offset: float,
    zeros: Any,
) -> _SearchState:
    """L-BFGS, whose first step and fallback is the plain IPF step."""
    xp = get_namespace(zeros)

    def advance(state: _SearchState) -> _SearchState:
        old = state.sweep
        history = (state.past_steps, state.past_gradient_changes)
        extrapolation = xp.nan_to_num(_compute_quasi_newton_step(old, *history) - old.step)
        is_plain = (state.step_fraction < 0.01) | (state.sweep_count == 1)
        length = state.step_fraction * xp.minimum(1, MAX_EXTRAPOLATION / abs(extrapolation).max())
        step = old.step + xp.where(is_plain, 0, length) * extrapolation
        step = xp.clip(step, -max_offset, max_offset)
        new = run_sweep(state.offset + step)
        # This is twice the dual's increase, by the trapezoid rule.
        is_accepted = is_plain | ((step * (old.residual + new.residual)).sum() >= 0)
        offset, sweep = select_tree(is_accepted, (state.offset + step, new), (state.offset, old))
        change = old.residual - new.residual
        steps, changes = select_tree(
            (step * change).sum() > 1e-5 * abs((step * old.residual).sum()),
            (xp.vstack([history[0][1:], step]), xp.vstack([history[1][1:], change])),
            history,
        )
        step_fraction = xp.where(
            is_accepted, xp.minimum(2 * state.step_fraction, 1), state.step_fraction / 4
        )
        return _SearchState(offset, sweep, steps, changes, step_fraction, state.sweep_count + 1)

    def is_unfinished(state: _SearchState) -> Any:
        is_in_range = abs(state.offset).max() < max_offset
        return (state.sweep.error > threshold) & (state.sweep_count < max_sweeps) & is_in_range

    empty, step_fraction = (
        xp.zeros((HISTORY_SIZE, zeros.size), zeros.dtype),
        xp.ones((), zeros.dtype),
    )
    first = _SearchState(zeros, run_sweep(zeros), empty, empty, step_fraction, xp.array(1, "int32"))
    return run_while(is_unfinished, advance, first)


def _compute_quasi_newton_step(sweep: _Sweep, steps: Any, changes: Any) -> Any:
    """L-BFGS's two loops as triangular solves, starting from the metric of the plain step."""
    xp = get_namespace(steps)
    is_small = abs(sweep.step) < 1e-3
    mass = xp.where(is_small, sweep.columns, sweep.residual / xp.where(is_small, 1, sweep.step))
    metric = xp.where(mass > 1e-30, 1 / mass, 0)
    products = matmul(steps, changes.T)
    curvatures = xp.diag(products)
    upper = xp.triu(products) + xp.diag(curvatures == 0)
    scale = xp.fmax(curvatures[-1] / (metric * changes[-1] ** 2).sum(), 1)
    first = solve_upper_triangular(upper, matmul(steps, sweep.residual))
    step = scale * metric * (sweep.residual - matmul(first, changes))
    second = curvatures * first - matmul(changes, step)
    return step + matmul(solve_upper_triangular(upper, second, transpose=True), steps)


def _compute_kernel(problem: Problem, rows: Any, potential: Any, temperature: Any) -> Any:
    logits = problem.compute_block(rows) / temperature
    logits += potential[None]
    return exponentiate_rows(logits)


def _store_kernel(problem: Problem, potential: Any, temperature: Any) -> KernelSums:
    """Sums by two matrix-vector products, with no exponential of the kernel."""
    xp = get_namespace(potential)
    kernel, log_largest = _compute_kernel(problem, problem.rows, potential, temperature)

    def compute_sums(offset: Any) -> tuple[Any, Any]:
        scaling = xp.exp(offset)
        # On CPUs XLA's matrix-times-vector can be ten times slower than this reduction.
        totals = kernel @ scaling if xp is np else jnp.sum(kernel * scaling[None], axis=1)
        log_row_sums = log_largest + xp.log(totals)
        masses = xp.exp(problem.source.fit(log_row_sums, temperature))
        return log_row_sums, matmul(masses / xp.where(totals > 0, totals, 1), kernel) * scaling

    return compute_sums


def _stream_kernel(problem: Problem, potential: Any, temperature: Any) -> KernelSums:
    """Sums by blocks of rows. Each entry is computed once, for its row and for its column."""
    source = problem.source
    max_rows = min(problem.choose_block_rows(), devices.get_device_profile().max_sweep_rows)
    log_factors = source.log_factor - (1 - source.exponent) * source.cost / temperature

    def compute_sums(offset: Any) -> tuple[Any, Any]:
        shifted = potential + offset

        def add_block(carry: Any, is_valid: Any, rows: Any, log_factor: Any) -> tuple[Any, Any]:
            # A soft row's mass depends on every row's sum, so it is normalised by a running total.
            columns, log_scale, total_mass = carry
            kernel, log_largest = _compute_kernel(problem, rows, shifted, temperature)
            totals = jnp.sum(kernel, axis=1)
            log_sums = log_largest + jnp.log(totals)
            log_masses = log_factor + temper(log_sums, 1 - source.exponent)
            log_masses = jnp.where(is_valid, log_masses, -jnp.inf)
            new_scale = jnp.maximum(log_scale, log_masses.max())
            decay, masses = jnp.exp(log_scale - new_scale), jnp.exp(log_masses - new_scale)
            columns = decay * columns + matmul(masses / jnp.where(totals > 0, totals, 1), kernel)
            return (columns, new_scale, decay * total_mass + masses.sum()), log_sums

        lowest = jnp.full((), jnp.finfo(shifted.dtype).min, shifted.dtype)
        empty = (jnp.zeros_like(shifted), lowest, jnp.zeros_like(lowest))
        (columns, _, total_mass), log_sums = scan_blocks(
            add_block, empty, problem.rows, log_factors, max_rows=max_rows
        )
        return log_sums, columns / total_mass

    return compute_sums
