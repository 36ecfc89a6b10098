"""The problem that iterative proportional fitting (IPF) solves, and its two half steps.

It is to minimise KL(P ‖ R) + β₀ KL(P₀ ‖ source) + β₁ KL(P₁ ‖ target) over probability tables P, for
Rᵢⱼ = μᵢ νⱼ exp(Lᵢⱼ − sᵢ − tⱼ). The solution is Pᵢⱼ = exp(fᵢ + gⱼ + Lᵢⱼ). A hard margin absorbs its
separable cost s or t, which is therefore kept out of L, where it would add rounding error.

Everything here runs in NumPy on a problem of host arrays, and in JAX on any other.

On a CPU, XLA allocates megabytes of scratch memory in each call of some reductions that it fuses
with their operands. Over many blocks that fragments the heap, so those operands are materialised.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_sb.numerics import devices
from numpyro_sb.numerics.batching import choose_block_rows, scan_blocks
from numpyro_sb.numerics.logarithms import compute_log, divide_logs, normalize_logs, temper
from numpyro_sb.numerics.namespaces import detach, get_namespace, materialize

MAX_INITIAL_MAGNITUDE = 200.0  # The largest |L| / temperature at the first temperature.


class Margin(NamedTuple):
    """One side of the problem: its log probabilities, a = β / (1 + β), log μ and s."""

    log_target: Any
    exponent: Any = 1.0
    log_measure: Any = 0.0
    cost: Any = 0.0

    @property
    def log_factor(self) -> Any:
        """The part of the potential that does not depend on the kernel."""
        return temper(self.log_target, self.exponent) + temper(self.log_measure, 1 - self.exponent)

    def fit(self, log_sums: Any, temperature: Any = 1.0) -> Any:
        """The optimal log marginal, given the log sums of exp(L + the opposite potential)."""
        log_free = log_sums - self.cost / temperature
        return normalize_logs(self.log_factor + temper(log_free, 1 - self.exponent))


class Problem(NamedTuple):
    """`log_kernel` maps a block of `rows` to those rows of L. It is a pytree.

    `magnitude` bounds the finite terms that the iteration adds up. `initial_potential` is a first
    g, less the target's `log_factor`, at the temperature of `get_initial_temperature`.
    """

    log_kernel: Callable[[Any], Any]
    rows: Any
    source: Margin
    target: Margin
    magnitude: Any
    initial_potential: Any = 0.0

    @property
    def entry_count(self) -> int:
        return len(self.rows) * len(self.target.log_target)

    @property
    def is_stored(self) -> bool:
        """Whether the whole kernel is held in memory."""
        return self.entry_count <= devices.get_device_profile().max_stored_entries

    def compute_block(self, rows: Any) -> Any:
        return get_namespace(rows).asarray(self.log_kernel(rows))

    def choose_block_rows(self) -> int:
        is_on_host = get_namespace(self.rows) is np
        return len(self.rows) if is_on_host else choose_block_rows(self.log_kernel, self.rows)


class Potentials(NamedTuple):
    """f and g, and the logs of the coupling's marginals. Each is −∞ where there is no mass."""

    row: Any
    column: Any
    log_row_marginal: Any
    log_column_marginal: Any


class Convergence(NamedTuple):
    """Whether a fit met its tolerance, its L1 error in the column margin, and its sweeps."""

    converged: Any
    marginal_error: Any
    num_iterations: Any


def get_initial_temperature(magnitude: Any) -> Any:
    """A sharp kernel is approached through the flatter kernels L / temperature."""
    return get_namespace(magnitude).maximum(magnitude / MAX_INITIAL_MAGNITUDE, 1)


def exponentiate_rows(logits: Any) -> tuple[Any, Any]:
    """exp(logits) over each row's largest entry, and the log of that. Overwrites a host array."""
    xp = get_namespace(logits)
    log_largest = xp.maximum(detach(logits).max(axis=1), xp.finfo(logits.dtype).min)
    logits -= log_largest[:, None]
    return np.exp(logits, out=logits) if xp is np else jnp.exp(logits), log_largest


def sum_blocks(function: Callable[..., Any], problem: Problem, initial: Any, *arrays: Any) -> Any:
    """`initial` plus the sum of `function(is_valid, rows, *blocks)` over blocks of rows.

    A gradient recomputes each block, so its memory is linear in the number of points.
    """
    if get_namespace(problem.rows) is jnp:
        function = jax.checkpoint(function, prevent_cse=False)
    return scan_blocks(
        lambda total, *block: (total + function(*block), None),
        *(initial, problem.rows, *arrays),
        max_rows=problem.choose_block_rows(),
    )[0]


def fit_rows(problem: Problem, column_potential: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The exact half step in log space: f and the row marginal, given g."""

    def compute_log_sums(rows: jax.Array) -> jax.Array:
        kernel, log_largest = exponentiate_rows(
            problem.compute_block(rows) + column_potential[None]
        )
        return log_largest + compute_log(materialize(kernel).sum(axis=1))

    _, log_sums = scan_blocks(
        lambda _, __, rows: (None, jax.checkpoint(compute_log_sums, prevent_cse=False)(rows)),
        *(None, problem.rows),
        max_rows=problem.choose_block_rows(),
    )
    log_marginal = problem.source.fit(log_sums)
    return divide_logs(log_marginal, log_sums), log_marginal


def compute_log_column_sums(problem: Problem, row_potential: Any) -> Any:
    """log Σᵢ exp(fᵢ + Lᵢⱼ), accurate however small it is."""
    xp, size = get_namespace(problem.rows), len(problem.target.log_target)
    constant, constant_potential = detach((problem, row_potential))

    def update_largest(largest: Any, _: Any, rows: Any, potential: Any) -> tuple[Any, None]:
        logits = materialize(constant.compute_block(rows) + potential[:, None])
        return xp.maximum(largest, logits.max(axis=0)), None

    lowest = xp.full(size, xp.finfo(row_potential.dtype).min)
    log_largest, _ = scan_blocks(
        *(update_largest, lowest, constant.rows, constant_potential),
        max_rows=problem.choose_block_rows(),
    )

    def sum_columns(is_valid: Any, rows: Any, potential: Any) -> Any:
        logits = problem.compute_block(rows) + xp.where(is_valid, potential, -xp.inf)[:, None]
        return xp.exp(logits - log_largest[None]).sum(axis=0)

    sums = sum_blocks(sum_columns, problem, xp.zeros_like(lowest), row_potential)
    return log_largest + compute_log(sums)


def fit_columns(problem: Problem, row_potential: Any) -> tuple[Any, Any]:
    """The exact half step in log space: g and the column marginal, given f."""
    log_sums = compute_log_column_sums(problem, row_potential)
    log_marginal = problem.target.fit(log_sums)
    return divide_logs(log_marginal, log_sums), log_marginal
