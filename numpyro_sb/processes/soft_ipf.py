"""The bridge of `soft.py` from a start distribution, by IPF on a quadrature of the target."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial
from jax.typing import ArrayLike

from numpyro_sb.numerics import arguments, ipf
from numpyro_sb.numerics.batching import map_points
from numpyro_sb.numerics.float64_derivatives import run_in_float64
from numpyro_sb.numerics.heat import LogDensity, as_log_value, log_heat_kernel
from numpyro_sb.numerics.ipf_derivatives import compute_penalty
from numpyro_sb.numerics.ipf_problem import Margin, Problem, compute_log_column_sums, fit_rows
from numpyro_sb.numerics.logarithms import (
    check_log_weights,
    check_on_host,
    compute_kl_divergence,
    compute_log,
    divide_logs,
    normalize_logs,
    temper,
)
from numpyro_sb.processes.drifts import (
    Drift,
    point_drift,
)


class SoftSolution(NamedTuple):
    """The result of `soft_drift_from_law`, exact for its quadrature up to a tolerance.

    `end_probabilities` is the distribution of the end on the points, and `marginal_error` its L1
    error. `cost` is the control energy plus β KL(end ‖ π).

    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import soft_drift_from_law
    >>> grid = jnp.linspace(-8, 12, 201)
    >>> log_pi = lambda y: -0.5 * jnp.sum((y - 4) ** 2)
    >>> solution = soft_drift_from_law([0.0], log_pi, grid, 0.1, beta=1)
    >>> bool(solution.converged), round(float(solution.cost), 2)
    (True, 4.0)
    """

    drift: Drift
    end_probabilities: Array
    cost: Array
    converged: Array
    marginal_error: Array
    num_iterations: Array


def soft_drift_from_law(
    starts: ArrayLike,
    logdensity_fn: LogDensity,
    points: ArrayLike,
    volumes: ArrayLike,
    *,
    beta: ArrayLike,
    start_weights: ArrayLike | None = None,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
    tolerance: float = 1e-5,
    max_iterations: int = 10_000,
) -> SoftSolution:
    """Solve μ₀ = ρ₀ · Kρ_T and π = ρ_T^(1/a) · Kᵀρ₀ for a start distribution μ₀, by IPF.

    K is the heat kernel, and h(·, t) is ρ_T smoothed over T − t. The solution is exact for the
    quadrature given by `points` and `volumes`, which must cover both π and the uncontrolled end.
    It needs π's density: the same iteration on samples of π would give π p¹⁻ᵃ, not πᵃp¹⁻ᵃ.

    Args:
        starts: samples or grid points of μ₀, shape (n, d), weighted by `start_weights`.
        logdensity_fn: log π, up to a constant.
        points: the quadrature's nodes, shape (m, d).
        volumes: the volume of each node's cell, or one number for a regular grid.

    Raises:
        ConvergenceError: if the L1 error of the end's distribution stays above `tolerance`. Under
            `jit` or `vmap`, `converged` is false instead, and the drift, probabilities and cost are
            NaN.

    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import soft_drift_from_law
    >>> grid = jnp.linspace(-8, 12, 201)
    >>> log_pi = lambda y: -0.5 * jnp.sum((y - 4) ** 2)
    >>> solution = soft_drift_from_law([0.0], log_pi, grid, 0.1, beta=1)
    >>> round(float(solution.end_probabilities @ grid), 2)
    2.0
    """
    origins = arguments.validate_point_cloud(starts, "starts")
    nodes = arguments.validate_point_cloud(points, "points")
    if origins.shape[1] != nodes.shape[1]:
        raise ValueError(f"starts have dimension {origins.shape[1]}, but points {nodes.shape[1]}")
    log_cells = compute_log(check_on_host(_check_volumes, volumes, len(nodes)))
    log_cells = arguments.as_floats(log_cells, "volumes")
    log_starts = check_log_weights(start_weights, len(origins), "start_weights")
    log_masses = map_points(lambda y: as_log_value(logdensity_fn(y)), nodes) + log_cells
    message = "logdensity_fn must be finite at some of the points, and +inf at none"
    arguments.require_condition(log_masses, lambda m: math.isfinite(m.max()), message)
    variance = arguments.validate_positive(sigma, "sigma") ** 2 * arguments.validate_positive(
        horizon, "horizon"
    )
    threshold, iteration_limit = ipf.check_stopping_rule(tolerance, max_iterations)

    exponent = arguments.compute_soft_exponent(beta)
    quadrature = _Quadrature(origins, log_starts, nodes, log_cells, log_masses, exponent, variance)
    solution, convergence = ipf.solve_problem(
        _build_problem, quadrature, threshold, iteration_limit
    )
    log_potential, probabilities, cost = run_in_float64(
        True, _summarize_solution, quadrature, solution
    )
    drift = point_drift(nodes, log_potential, sigma=sigma, horizon=horizon)
    return SoftSolution(drift, probabilities, cost, *convergence)


def _check_volumes(volumes: ArrayLike, size: int) -> Array:
    cells = arguments.validate_finite(volumes, "volumes")
    if cells.shape not in ((), (size,)):
        raise ValueError(f"volumes must be a number or have shape ({size},); got {cells.shape}")
    return arguments.require_condition(cells, lambda v: v > 0, "volumes must be positive")


class _Quadrature(NamedTuple):
    origins: Array
    log_starts: Array
    nodes: Array
    log_cells: Array
    log_masses: Array
    exponent: Array
    variance: Array


@jax.jit
def _compute_log_kernel(nodes: Array, variance: Array, origins: Array) -> Array:
    return log_heat_kernel(nodes[None] - origins[:, None], variance)


@jax.jit
def _build_problem(quadrature: _Quadrature) -> Problem:
    extent = jnp.ptp(jnp.concatenate([quadrature.origins, quadrature.nodes]), axis=0)
    return Problem(
        Partial(_compute_log_kernel, quadrature.nodes, quadrature.variance),
        quadrature.origins,
        Margin(normalize_logs(quadrature.log_starts)),
        Margin(normalize_logs(quadrature.log_masses), quadrature.exponent, quadrature.log_cells),
        magnitude=jax.lax.stop_gradient(jnp.sum(extent**2) / (2 * quadrature.variance)),
    )


@jax.jit
def _summarize_solution(
    quadrature: _Quadrature, solution: ipf.Solution
) -> tuple[Array, Array, Array]:
    """The log potential on the nodes, the end's probabilities, and the cost."""
    problem, exponent = _build_problem(quadrature), quadrature.exponent
    log_starts, log_target = problem.source.log_target, problem.target.log_target
    # A last half step in log space gets ρ_T right in the tails too, where there is little mass.
    log_sums = compute_log_column_sums(problem, solution.join().row)
    log_rho = temper(log_target - log_sums - quadrature.log_cells, exponent)
    log_end = problem.target.fit(log_sums)
    log_h = divide_logs(log_starts, fit_rows(problem, log_rho + quadrature.log_cells)[0])
    end, starts = jnp.exp(log_end), jnp.exp(log_starts)
    control = jnp.sum(end * jnp.where(end > 0, log_rho, 0))
    control -= jnp.sum(starts * jnp.where(starts > 0, log_h, 0))
    cost = control + compute_penalty(exponent, compute_kl_divergence(log_end, log_target))
    # At β = 0 the potential is constant, and would not inherit the NaN of a failed solve.
    nan_if_failed = jnp.where(jnp.isnan(log_sums[0]), jnp.nan, 0)
    return log_rho + quadrature.log_cells + nan_if_failed, end + nan_if_failed, cost + nan_if_failed
