"""Soft-constrained bridges to a joint target at several times t₁ < … < t_N.

By the chain rule of KL the best path distribution is Brownian motion reweighted by f = (π / p)ᵃ of
the N values, where p is their Brownian distribution. So they have distribution πᵃp¹⁻ᵃ / C, the cost
is −(1 + β) log C, and the drift is σ²∇log E[f | the values passed, X_t = x].
"""

import math
from collections.abc import Callable
from functools import partial

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points
from numpyro_sb.numerics.heat import (
    Form,
    LogDensity,
    TailGrowth,
    as_log_value,
    estimate_heat,
    log_heat_kernel,
)
from numpyro_sb.numerics.logarithms import temper
from numpyro_sb.processes.drifts import (
    DriftValue,
    TemperedPotential,
    compute_remaining_time,
    derive_time_key,
    get_growth_bound,
)
from numpyro_sb.processes.sde import Paths, simulate


def _check_knots(times: ArrayLike) -> tuple[Array, Array]:
    """The target's times, and the time before each."""
    knots = arguments.validate_time_grid(times, "times")
    message = "times must be positive and distinct"
    arguments.require_condition(knots, lambda t: t[0] > 0 and (t[1:] > t[:-1]).all(), message)
    return knots, jnp.concatenate([jnp.zeros(1), knots[:-1]])


def joint_potential(
    logdensity_fn: LogDensity,
    times: ArrayLike,
    *,
    beta: ArrayLike = math.inf,
    start: ArrayLike = 0.0,
    sigma: ArrayLike = 1.0,
) -> LogDensity:
    """log f = a log(π / p) as a function of the values at `times`, shape (N, d). Exact.

    p is the distribution of Brownian motion from `start` at those times, and a = β / (1 + β).

    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import joint_potential
    >>> log_f = joint_potential(lambda y: -jnp.sum(y**2), [0.5, 1.0], beta=0)
    >>> float(log_f(jnp.ones((2, 1))))
    0.0
    """
    knots, before = _check_knots(times)
    exponent = arguments.compute_soft_exponent(beta)
    variances = arguments.validate_positive(sigma, "sigma") ** 2 * (knots - before)

    def log_potential(values: Array) -> Array:
        values = arguments.as_floats(values, "values")
        if values.ndim != 2 or len(values) != len(knots):
            raise ValueError(f"values must have shape ({len(knots)}, d); got {values.shape}")
        origin = arguments.validate_per_coordinate(start, values.shape[1], "start")
        steps = jnp.diff(values, axis=0, prepend=origin[None])
        log_free = jnp.sum(log_heat_kernel(steps, variances[:, None]))
        return temper(as_log_value(logdensity_fn(values)) - log_free, exponent)

    return TemperedPotential(log_potential, arguments.validate_finite(start, "start"), exponent)


def joint_drift(
    key: Array,
    log_potential: LogDensity,
    times: ArrayLike,
    *,
    sigma: ArrayLike = 1.0,
    num_draws: int = 256,
    form: Form = "stein",
) -> Callable[[Array, ArrayLike, Array], DriftValue]:
    """The Monte Carlo drift σ²∇log E[f | passed, X_t = x], as a function of (x, t, passed).

    `passed` has shape (N, d); only its rows for times up to t are read. The function returns the
    drift with log h and the inner ESS. It is approximate, as `monte_carlo_drift` is.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import joint_drift
    >>> drift = joint_drift(jax.random.key(0), jnp.sum, [0.5, 1.0], form="gradient")
    >>> round(float(drift(jnp.zeros(1), 0.25, jnp.zeros((2, 1))).drift[0]), 3)
    2.0
    """
    knots, before = _check_knots(times)
    noise = arguments.validate_positive(sigma, "sigma")
    index = jnp.arange(len(knots))[:, None]

    def evaluate(x: Array, t: ArrayLike, passed: Array) -> DriftValue:
        x, passed = arguments.validate_finite(x, "x"), arguments.as_floats(passed, "passed")
        if x.ndim != 1 or passed.shape != (len(knots), x.size):
            raise ValueError(
                f"x must have shape (d,) and passed ({len(knots)}, d); got {x.shape} and "
                f"{passed.shape}"
            )
        time = arguments.validate_scalar(t, "t")
        next_index = jnp.sum(knots[:-1] <= time)

        # The next value and the later increments are independent Gaussians: one heat kernel.
        def log_f(flat: Array) -> Array:
            future_values = jnp.cumsum(
                jnp.where(index < next_index, 0, flat.reshape(passed.shape)), axis=0
            )
            return log_potential(jnp.where(index < next_index, passed, future_values))

        remaining = compute_remaining_time(jnp.maximum(before, time), knots)
        start, exponent = get_growth_bound(log_potential, x.size)
        previous = jnp.where(next_index > 0, passed[next_index - 1], start)
        is_next = index == next_index
        rates = jnp.where(is_next, exponent * (remaining / (knots - before))[:, None], 0)
        estimate = estimate_heat(
            derive_time_key(key, time),
            log_f,
            jnp.where(is_next, x[None], 0).ravel(),
            jnp.repeat(noise * jnp.sqrt(remaining), x.size),
            num_draws=num_draws,
            form=form,
            growth=TailGrowth(jnp.where(is_next, previous[None], 0).ravel(), rates.repeat(x.size)),
        )
        score = estimate.score.reshape(passed.shape)[next_index]
        return DriftValue(noise**2 * score, estimate.log_h, estimate.ess)

    return evaluate


def simulate_joint(
    key: Array,
    logdensity_fn: LogDensity,
    times: ArrayLike,
    start: ArrayLike,
    *,
    beta: ArrayLike,
    num_paths: int,
    sigma: ArrayLike = 1.0,
    steps_between: int = 20,
    num_draws: int = 256,
    form: Form = "stein",
) -> Paths:
    """Weighted paths whose values at `times` have the distribution πᵃp¹⁻ᵃ / C.

    `logdensity_fn` takes the values, shape (N, d), and `positions` holds them for each path. The
    paths follow `joint_drift` by Euler steps. With their weights they are exact, and the mean
    weight is unbiased for C. `steps_between` counts the steps from each time to the next.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import simulate_joint
    >>> log_pi = lambda y: -0.5 * jnp.sum((y - 1) ** 2)
    >>> paths = simulate_joint(jax.random.key(0), log_pi, [1, 2], [0.0], beta=5, num_paths=3)
    >>> paths.positions.shape
    (3, 2, 1)
    """
    origin = jnp.atleast_1d(arguments.validate_finite(start, "start"))
    knots, before = _check_knots(times)
    fractions = jnp.linspace(0, 1, arguments.validate_count(steps_between, "steps_between") + 1)
    log_f = joint_potential(logdensity_fn, knots, beta=beta, start=origin, sigma=sigma)
    drift_key, noise_key = jax.random.split(key)
    drift = joint_drift(drift_key, log_f, knots, sigma=sigma, num_draws=num_draws, form=form)

    def draw_path(path_key: Array, first: Array) -> Paths:
        def simulate_segment(
            state: tuple[Array, Array], k: Array
        ) -> tuple[tuple[Array, Array], Paths]:
            position, passed = state
            segment_path = simulate(
                jax.random.fold_in(path_key, k),
                lambda x, t: drift(x, t, passed).drift,
                position,
                before[k] + fractions * (knots[k] - before[k]),
                sigma=sigma,
                keep_paths=False,
            )
            return (segment_path.end, passed.at[k].set(segment_path.end)), segment_path

        initial = (first, jnp.zeros((len(knots), first.size)))
        (end, values), segment_paths = jax.lax.scan(
            simulate_segment, initial, jnp.arange(len(knots))
        )
        return Paths(
            end,
            jnp.sum(segment_paths.log_weight) + log_f(values),
            jnp.sum(segment_paths.cost),
            values,
        )

    starts = jnp.broadcast_to(
        origin, (arguments.validate_count(num_paths, "num_paths"), len(origin))
    )
    return jax.jit(partial(map_points, draw_path))(starts, key=noise_key)
