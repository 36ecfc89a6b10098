"""The IPF problem between two weighted samples, in NumPy on host arrays and otherwise in JAX."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.tree_util import Partial

from numpyro_sb.bridges.ground_cost import GroundCost
from numpyro_sb.bridges.reference import LinearDiffusion
from numpyro_sb.numerics.arguments import is_traced
from numpyro_sb.numerics.batching import choose_block_rows, matmul, scan_blocks
from numpyro_sb.numerics.ipf_problem import Margin, Problem, get_initial_temperature
from numpyro_sb.numerics.logarithms import normalize_logs
from numpyro_sb.numerics.namespaces import detach, get_namespace


class PointCloud(NamedTuple):
    """One weighted sample, and the exponent β / (1 + β) of its constraint."""

    points: Array
    log_weights: Array
    exponent: Array
    centre: Array

    @property
    def offsets(self) -> Array:
        return self.points - self.centre[None]

    def make_margin(self, cost: Any = 0.0) -> Margin:
        log_weights = normalize_logs(self.log_weights)
        return Margin(log_weights, self.exponent, log_weights, cost)


def make_point_cloud(points: Array, log_weights: Array, exponent: Array) -> PointCloud:
    # The result does not depend on the centre, which only reduces rounding error.
    constants = detach((points, log_weights))
    values, logs = constants if is_traced(constants) else jax.device_get(constants)
    centre = values[0] + matmul(get_namespace(logs).exp(logs), values - values[:1])
    return PointCloud(points, log_weights, exponent, jax.device_put(centre))


class SamplePair(NamedTuple):
    """Two samples and the kernel between them: a transition N(m(x), v), or exp(−cost / ε).

    For a transition, −|y − m(x)|² / (2v) = x · C y − s(x) − t(y), with each sample measured from
    its own centre and C = gain / v. This is as accurate far from the origin as near it.
    """

    reference: LinearDiffusion
    source: PointCloud
    target: PointCloud
    cost: GroundCost | None

    def make_log_kernel(self) -> Partial:
        """The function from a block of `convert_to_rows` to the log kernel at the target."""
        if self.cost is None:
            return Partial(_multiply_by_columns, self.target.offsets.T)
        return Partial(_compute_log_gibbs_kernel, self.cost, self.target.points, self.epsilon)

    def convert_to_rows(self, points: Array) -> Array:
        if self.cost is not None:
            return points
        transition = self.reference.full_transition
        coefficients = transition.gain / (self.reference.sigma**2 * transition.spread)
        return (points - self.source.centre[None]) * coefficients[None]

    @property
    def epsilon(self) -> Array:
        """2σ²T, the weight of the entropy in units of the cost."""
        return 2 * self.reference.sigma**2 * self.reference.horizon

    def compute_separable_costs(self) -> tuple[Array, Array]:
        """s and t at the points of the two samples."""
        transition, source, target = self.reference.full_transition, self.source, self.target
        variance = (self.reference.sigma**2 * transition.spread)[None]
        gap = (target.centre - transition.gain * source.centre - transition.shift)[None]
        moved = transition.gain[None] * source.offsets
        return (
            (moved * (moved / 2 - gap) / variance).sum(axis=1),
            ((target.offsets + gap) ** 2 / variance).sum(axis=1) / 2,
        )


def build_problem(pair: SamplePair) -> Problem:
    """The problem whose reference table is the product of the weights and the kernel."""
    log_kernel, rows = pair.make_log_kernel(), pair.convert_to_rows(pair.source.points)
    if pair.cost is not None:
        magnitude = _measure_magnitude(*detach((log_kernel, rows)))
        margins = pair.source.make_margin(), pair.target.make_margin()
        return Problem(log_kernel, rows, *margins, magnitude)
    source_cost, target_cost = pair.compute_separable_costs()
    source, target = pair.source.make_margin(source_cost), pair.target.make_margin(target_cost)
    constants = detach((rows, pair.target.offsets, source, target))
    return Problem(log_kernel, rows, source, target, *_initialize_bilinear(*constants))


def _multiply_by_columns(columns: Any, rows: Any) -> Any:
    return matmul(rows, columns)


def _compute_log_gibbs_kernel(cost: GroundCost, ends: Any, epsilon: Any, starts: Any) -> Any:
    return cost.compute_block(starts, ends) / -epsilon


@jax.jit
def _measure_magnitude(log_kernel: Partial, rows: Array) -> Array:
    """The largest |L| over the allowed pairs. It is not finite if a cost is NaN or −∞."""

    def update(largest: Array, _: Array, block: Array) -> tuple[Array, None]:
        logits = log_kernel(block)
        sizes = jnp.where(jnp.isnan(logits), jnp.inf, jnp.abs(logits))
        return jnp.maximum(largest, jnp.max(jnp.where(logits == -jnp.inf, 0, sizes))), None

    zero = jnp.zeros((), rows.dtype)
    return scan_blocks(update, zero, rows, max_rows=choose_block_rows(log_kernel, rows))[0]


def _initialize_bilinear(
    rows: Array, columns: Array, source: Margin, target: Margin
) -> tuple[Array, Array]:
    """A bound on the logits, and the potential between Gaussians with the samples' variances."""
    xp = get_namespace(rows)
    row_squares, column_squares = rows**2, columns**2
    row_scale = xp.sqrt(matmul(xp.exp(source.log_target), row_squares))
    column_scale = xp.sqrt(matmul(xp.exp(target.log_target), column_squares))
    # Cauchy–Schwarz, once each coordinate has the same scale in both samples.
    balance = xp.where(row_scale * column_scale > 0, column_scale / row_scale, 1)
    magnitude = xp.sqrt(matmul(row_squares, balance).max())
    magnitude *= xp.sqrt(matmul(column_squares, 1 / balance).max())
    for margin in (source, target):
        magnitude += (1 - margin.exponent) * xp.abs(margin.cost).max()
    temperature = get_initial_temperature(magnitude)
    root = xp.hypot(1, 2 * row_scale * column_scale / temperature)
    curvature = (root - 1) / (2 * column_scale**2 + (column_scale == 0))
    hard, free = -matmul(column_squares, curvature) / 2, -target.cost / temperature
    return magnitude, target.exponent * hard + (1 - target.exponent) * free
