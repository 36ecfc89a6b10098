"""Solvers between two weighted samples, and between two points."""

import math
from dataclasses import replace

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.ground_cost import CostFunction, trace_cost
from numpyro_sb.bridges.layout import PointLayout, Points, flatten_endpoints
from numpyro_sb.bridges.reference import OrnsteinUhlenbeck, Sigma, make_linear_diffusion
from numpyro_sb.bridges.sample_problem import (
    PointCloud,
    SamplePair,
    build_problem,
    make_point_cloud,
)
from numpyro_sb.bridges.samples import SampleBridge
from numpyro_sb.numerics import arguments, ipf
from numpyro_sb.numerics.float64_derivatives import SplitFloat
from numpyro_sb.numerics.ipf_problem import Potentials
from numpyro_sb.numerics.logarithms import check_log_weights


def sinkhorn(
    source: Points,
    target: Points,
    *,
    sigma: Sigma = 1.0,
    horizon: ArrayLike = 1.0,
    reference: OrnsteinUhlenbeck | None = None,
    cost: CostFunction | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    source_beta: ArrayLike = math.inf,
    target_beta: ArrayLike = math.inf,
    tolerance: float = 1e-3,
    max_iterations: int = 10_000,
) -> SampleBridge:
    """The bridge between two samples, exact for those samples up to `tolerance`.

    With a and b the weights, and ε = 2σ²T, its coupling is the probability table P that minimises

        E ‖X₀ − X_T‖² / ε + KL(P ‖ a ⊗ b) + β₀ KL(P₀ ‖ a) + β₁ KL(P₁ ‖ b),

    so it nears optimal transport as σ nears 0. The drift at any point is (Σ wⱼ yⱼ − x) / (T − t),
    with w a softmax of the potential and the heat kernel, and every path ends on a point of the
    target. An iteration costs O(n m d) time, and large problems take O((n + m) d) memory. The
    bridge is differentiable in every number that it is given.

    Args:
        source, target: arrays with draws on the first axis, data frames, or dicts of draws.
        sigma: a number in the units of the data, or a JAX function of time.
        reference: an `OrnsteinUhlenbeck`; by default, Brownian motion.
        cost: a JAX function of one source point and one target point, which replaces the squared
            distance. An infinite cost forbids the pair.
        source_weights, target_weights: non-negative; they are normalised.
        source_beta, target_beta: β₀ and β₁. A finite one makes that end soft, so that points far
            from the other sample lose their mass.
        tolerance: the largest L1 error in the target's marginal. The source's is exact.

    Raises:
        ConvergenceError: if the tolerance is not met. Under `jit` or `vmap`, `converged` is false
            instead, and all that the bridge computes is NaN.

    >>> import jax
    >>> from numpyro_sb.bridges import sinkhorn
    >>> bridge = sinkhorn({"a": [0.0, 1.0]}, {"a": [5.0, 6.0]}, sigma=0.1)
    >>> bridge.transport(jax.random.key(0), {"a": [0.0, 1.0]})["a"].tolist()
    [5.0, 6.0]
    >>> sinkhorn([0.0], [-1.0, 1.0, 30.0], target_beta=1).target_marginal.round(2).tolist()
    [0.5, 0.5, 0.0]
    """
    if cost is not None and reference is not None:
        raise ValueError(
            f"cost replaces the reference's kernel, so reference={reference} is unused"
        )
    layout = PointLayout.from_points(source, "source", batch_axes=1)
    first = _check_sample(layout, source, source_weights, source_beta, "source")
    last = _check_sample(layout, target, target_weights, target_beta, "target")
    diffusion = make_linear_diffusion(reference, sigma, horizon, layout.dim)
    threshold, iteration_limit = ipf.check_stopping_rule(tolerance, max_iterations)
    ground_cost = None if cost is None else trace_cost(cost, layout, uses_float64=False)
    pair = SamplePair(diffusion, first, last, ground_cost)
    magnitude = ipf.build_constant_problem(build_problem, pair).magnitude
    uses_float64 = ipf.needs_float64(magnitude, threshold)
    if cost is not None:
        if not arguments.is_traced(magnitude) and not np.isfinite(magnitude):
            raise ValueError("cost(x, y) is NaN or -inf for some pair of points")
        # A cost may not accept float64, so it is traced in float64 only if that is known to matter.
        uses_float64 = uses_float64 is True
        if uses_float64:
            pair = pair._replace(cost=trace_cost(cost, layout, uses_float64=True))
    solution, convergence = ipf.solve_problem(
        build_problem, pair, threshold, iteration_limit, uses_float64=uses_float64
    )
    bridge = SampleBridge(diffusion, layout, *pair[1:], solution, *convergence)
    if isinstance(uses_float64, bool):
        return replace(bridge, uses_float64=uses_float64)
    return replace(bridge, traced_uses_float64=uses_float64)


def compute_sinkhorn_divergence(
    source: Points,
    target: Points,
    *,
    sigma: Sigma = 1.0,
    horizon: ArrayLike = 1.0,
    cost: CostFunction | None = None,
    source_weights: ArrayLike | None = None,
    target_weights: ArrayLike | None = None,
    beta: ArrayLike = math.inf,
    tolerance: float = 1e-3,
    max_iterations: int = 10_000,
) -> Array:
    """ε (J(a, b) − J(a, a) / 2 − J(b, b) / 2), for `sinkhorn`'s `entropic_cost` J and ε = 2σ²T.

    Unlike J it is zero between equal samples, so it serves as a loss. It is in units of the cost,
    and nears the squared 2-Wasserstein distance as σ nears 0. It is differentiable, and large
    samples never form a matrix. `beta` is the β of both ends; the other arguments are `sinkhorn`'s.

    >>> from numpyro_sb.bridges import compute_sinkhorn_divergence
    >>> round(float(compute_sinkhorn_divergence([0.0, 1.0], [3.0, 4.0])), 3)
    9.0
    """
    arguments.compute_soft_exponent(beta)
    # `cost` must see the target's columns in the source's order in all three terms.
    layout = PointLayout.from_points(source, "source", batch_axes=1)
    target = layout.unflatten(layout.flatten_sample(target, "target"))
    first, last = (source, source_weights), (target, target_weights)
    bridges = [
        sinkhorn(
            *(start, end),
            sigma=sigma,
            horizon=horizon,
            cost=cost,
            source_weights=start_weights,
            target_weights=end_weights,
            source_beta=beta,
            target_beta=beta,
            tolerance=tolerance,
            max_iterations=max_iterations,
        )
        for (start, start_weights), (end, end_weights) in (
            (first, last),
            (first, first),
            (last, last),
        )
    ]
    cross, source_term, target_term = (bridge.entropic_cost for bridge in bridges)
    return bridges[0]._pair.epsilon * (cross - (source_term + target_term) / 2)


def conditioned(
    start: Points,
    end: Points,
    *,
    sigma: Sigma = 1.0,
    horizon: ArrayLike = 1.0,
    reference: OrnsteinUhlenbeck | None = None,
) -> SampleBridge:
    """The reference diffusion conditioned to reach `end`: Doob's h-transform, sampled exactly.

    The drift is b + σ(t)² ∇log q(end | x, t), for the reference's transition density q. For
    Brownian motion that is σ(t)² (end − x) / ∫ₜᵀ σ². It holds from any point; `start` is where
    `reverse()` returns to.

    >>> from numpyro_sb.bridges import conditioned
    >>> float(conditioned(0.0, 1.0).drift(0.0, 0.5))
    2.0
    """
    layout, first, last = flatten_endpoints(start, end)
    diffusion = make_linear_diffusion(reference, sigma, horizon, layout.dim)
    zero = jnp.zeros(1)
    source, target = (PointCloud(x[None], zero, jnp.ones(()), x) for x in (first, last))
    potentials = Potentials(zero, zero, zero, zero)
    convergence = (jnp.array(True), jnp.zeros(()), jnp.array(0, "int32"))
    solution = SplitFloat(potentials, potentials)
    return SampleBridge(diffusion, layout, source, target, None, solution, *convergence)


def _check_sample(
    layout: PointLayout, points: Points, weights: ArrayLike | None, beta: ArrayLike, name: str
) -> PointCloud:
    flat = layout.flatten_sample(points, name)
    log_weights = check_log_weights(weights, len(flat), f"{name}_weights")
    return make_point_cloud(
        flat, log_weights, arguments.compute_soft_exponent(beta, f"{name}_beta")
    )
