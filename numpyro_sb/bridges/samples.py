"""The Schrödinger bridge between two weighted samples, once its potentials are known."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_sb.bridges.base import Bridge
from numpyro_sb.bridges.ground_cost import GroundCost
from numpyro_sb.bridges.layout import Points
from numpyro_sb.bridges.sample_problem import PointCloud, SamplePair, build_problem
from numpyro_sb.numerics.batching import map_points, matmul
from numpyro_sb.numerics.float64_derivatives import SplitFloat
from numpyro_sb.numerics.heat import (
    compute_relative_weights,
    compute_weighted_mean,
    log_heat_kernel,
)
from numpyro_sb.numerics.ipf import Solution, run_in_precision
from numpyro_sb.numerics.ipf_derivatives import compute_objective
from numpyro_sb.numerics.ipf_problem import Potentials
from numpyro_sb.processes.drifts import compute_remaining_time
from numpyro_sb.processes.transitions import compute_pinned_moments

MAX_COUPLING_ENTRIES = 2**27


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SampleBridge(Bridge):
    """The bridge between two weighted samples, exact up to a tolerance; see `sinkhorn`.

    `log_potentials` is defined for 0 < t < T, as the ends have no density. With a custom cost
    there is no diffusion, and so neither a drift nor potentials; `paths` then joins each coupled
    pair by a Brownian bridge.

    >>> from numpyro_sb.bridges import sinkhorn
    >>> bridge = sinkhorn([0.0, 1.0], [5.0, 6.0], sigma=0.1)
    >>> bridge.coupling().round(2).tolist(), bool(bridge.converged)
    ([[0.5, 0.0], [0.0, 0.5]], True)
    """

    source: PointCloud
    target: PointCloud
    ground_cost: GroundCost | None
    solution: Solution
    converged: Array
    marginal_error: Array
    num_iterations: Array
    uses_float64: bool = field(default=False, kw_only=True, metadata={"static": True})
    # Replaces `uses_float64` if the solve was traced, and so chose its precision at run time.
    traced_uses_float64: Array | None = field(default=None, kw_only=True)
    is_reversed: bool = field(default=False, kw_only=True, metadata={"static": True})

    def reverse(self) -> Self:
        """The bridge from the target to the source."""
        transposed = (
            Potentials(term.column, term.row, term.log_column_marginal, term.log_row_marginal)
            for term in self.solution
        )
        return replace(
            self,
            reference=self.reference.reverse(),
            source=self.target,
            target=self.source,
            ground_cost=None if self.ground_cost is None else self.ground_cost.reverse(),
            solution=SplitFloat(*transposed),
            is_reversed=not self.is_reversed,
        )

    def coupling(self) -> Array:
        """The n × m table of joint probabilities. Raises `ValueError` above 2²⁷ entries."""
        size = len(self.source.points) * len(self.target.points)
        if size > MAX_COUPLING_ENTRIES:
            raise ValueError(
                f"the coupling has {size:,} entries, above the limit of {MAX_COUPLING_ENTRIES:,}; "
                "transport() draws from it without forming it"
            )
        return self._compute_coupling()

    @property
    @jax.jit
    def source_marginal(self) -> Array:
        """Each source point's probability under the coupling: its weight, if that end is hard."""
        return jnp.exp(self.solution.join().log_row_marginal)

    @property
    @jax.jit
    def target_marginal(self) -> Array:
        """Each target point's probability under the coupling, up to the tolerance."""
        return jnp.exp(self.solution.join().log_column_marginal)

    @property
    @jax.jit
    def entropic_cost(self) -> Array:
        """E ‖X_T − m(X₀)‖² / (2v) + KL(coupling ‖ source ⊗ target), for the transition N(m, v).

        A soft end adds β KL(its marginal ‖ its weights). For Brownian motion or a custom cost,
        this is the entropic transport cost over ε = 2σ²T. With a soft end, `reverse` keeps it.
        """
        cost = _compute_entropic_cost(self)
        if not self.is_reversed:
            return cost
        # A reversed reference adds terms of one end alone, under which a soft end is not optimal.
        is_hard = (self.source.exponent == 1) & (self.target.exponent == 1)
        return jnp.where(is_hard, cost, self.reverse().entropic_cost)

    def apply_barycentric_map(self, x0: Points) -> Points:
        """E[X_T | X₀ = x0], at any points. As σ nears 0 it nears the optimal transport map."""
        return self._compute_barycentres(self.layout.flatten(x0, "x0"))

    @property
    def _pair(self) -> SamplePair:
        return SamplePair(self.reference, self.source, self.target, self.ground_cost)

    @property
    def _float64_flag(self) -> bool | Array:
        return self.uses_float64 if self.traced_uses_float64 is None else self.traced_uses_float64

    def _run(self, method: Callable[..., Any], *inputs: Array) -> Any:
        """Call a method in the precision of the solve."""
        return run_in_precision(self._float64_flag, method, self, *inputs)

    def _compute_objective(self, pair: SamplePair) -> Array:
        def compute(pair: SamplePair, solution: Solution) -> Array:
            return compute_objective(build_problem(pair), solution.join())

        return run_in_precision(self._float64_flag, compute, pair, self.solution)

    @jax.jit
    def _compute_coupling(self) -> Array:
        conditionals = map_points(
            lambda x: self._run(SampleBridge._compute_end_probabilities, x), self.source.points
        )
        return self.source_marginal[:, None] * conditionals

    @jax.jit
    def _compute_barycentres(self, points: Array) -> Points:
        def compute_barycentre(x: Array) -> Array:
            probabilities = self._run(SampleBridge._compute_end_probabilities, x)
            return self.target.centre + matmul(probabilities, self.target.offsets)

        return self.layout.unflatten(map_points(compute_barycentre, points))

    def _compute_end_probabilities(self, x: Array) -> Array:
        log_kernel = self._pair.make_log_kernel()(self._pair.convert_to_rows(x[None]))[0]
        weights, _ = compute_relative_weights(self.solution.join().column + log_kernel)
        # The sum is 0 if every pair has an infinite cost. The gradient of a quotient would need
        # scratch memory for each block; see `ipf_problem.py`.
        return weights * jnp.where(self.converged, 1 / jnp.maximum(jnp.sum(weights), 0.5), jnp.nan)

    def _draw_end(self, key: Array, x: Array) -> Array:
        probabilities = self._run(SampleBridge._compute_end_probabilities, x)
        end = jax.random.choice(key, self.target.points, p=probabilities)
        return jnp.where(jnp.sum(probabilities) > 0, end, jnp.nan)

    def _require_diffusion(self, name: str) -> None:
        if self.ground_cost is not None:
            raise TypeError(
                f"a bridge with a custom cost has no {name}; use transport, paths, coupling or "
                "apply_barycentric_map"
            )

    def _drift_at(self, x: Array, t: Array) -> Array:
        self._require_diffusion("drift")
        t = self.horizon - compute_remaining_time(t, self.horizon)
        return jnp.where(self.converged, self._run(SampleBridge._compute_drift, x, t), jnp.nan)

    def _compute_drift(self, x: Array, t: Array) -> Array:
        reference, offsets = self.reference, self.target.offsets
        before, after = reference.split_transition(t)
        centre, _ = compute_pinned_moments(self.source.centre, self.target.centre, before, after)
        # The heat kernel from (x, t) over that from time 0, less the terms common to all points.
        precision = after.gain / (reference.sigma**2 * after.spread)
        curvature = precision * after.gain * before.spread / reference.full_transition.spread
        log_weights = (
            self.solution.join().column - jnp.sum(offsets**2 * curvature[None], axis=1) / 2
        )
        log_weights += matmul(precision * (x - centre), offsets.T)
        gap = self.target.centre - after.gain * x - after.shift
        gap += compute_weighted_mean(log_weights, offsets).mean
        return (
            reference.compute_drift(x, t) + reference.get_speed(t) * after.gain * gap / after.spread
        )

    def _log_potentials_at(self, x: Array, t: Array) -> tuple[Array, Array]:
        self._require_diffusion("potentials")
        return self._run(SampleBridge._smooth_potentials, x, t)

    def _smooth_potentials(self, x: Array, t: Array) -> tuple[Array, Array]:
        """The coupling is uᵢ N(yⱼ; m(xᵢ), v) wⱼ. φ is w, and φ̂ is u, under the heat kernel."""
        reference, potentials = self.reference, self.solution.join()
        before, after = reference.split_transition(t)
        variance = reference.sigma**2
        source_cost, target_cost = self._pair.compute_separable_costs()
        log_peak = log_heat_kernel(jnp.zeros_like(x), variance * reference.full_transition.spread)
        log_u, log_w = potentials.row + source_cost - log_peak, potentials.column + target_cost
        to_target = self.target.points - (after.gain * x + after.shift)[None]
        from_source = (x - before.shift)[None] - before.gain[None] * self.source.points
        return (
            jax.nn.logsumexp(log_w + log_heat_kernel(to_target, variance * after.spread)),
            jax.nn.logsumexp(log_u + log_heat_kernel(from_source, variance * before.spread)),
        )


@jax.custom_jvp
def _compute_entropic_cost(bridge: SampleBridge) -> Array:
    return bridge._compute_objective(bridge._pair)


@_compute_entropic_cost.defjvp
def _differentiate_entropic_cost(primals: Any, tangents: Any) -> tuple[Array, Array]:
    # The solution's tangent has no effect. Passing it into the float64 scope would give it a
    # cotangent of explicit zeros, and the backward pass would then linearise the solve.
    (bridge,), (tangent,) = primals, tangents
    return jax.jvp(bridge._compute_objective, (bridge._pair,), (tangent._pair,))
