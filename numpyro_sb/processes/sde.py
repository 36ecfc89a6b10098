"""Simulate paths: by Euler–Maruyama steps with importance weights, or as Brownian bridges."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points, matmul
from numpyro_sb.numerics.heat import LogDensity, as_log_value
from numpyro_sb.processes.drifts import Drift
from numpyro_sb.processes.transitions import Transition, draw_pinned_path

DriftFn = Callable[[Array, Array], Array]


class Paths(NamedTuple):
    """Simulated paths. Leading axes index the paths.

    - `end`: the last positions, shape (..., d).
    - `log_weight`: log of f(end) × the reference's density over the simulated chain's.
    - `cost`: the control energy Σ ‖u‖² Δt / (2σ²).
    - `positions`: shape (..., len(times), d), or `None` if only the ends were kept.

    The paths are approximate, and exact once weighted; see `simulate`.

    >>> import jax
    >>> from numpyro_sb.processes import simulate
    >>> paths = simulate(jax.random.key(0), lambda x, t: 0 * x, [0.0], [0.0, 1.0], num_paths=4)
    >>> paths.end.shape, round(float(paths.ess))
    ((4, 1), 4)
    """

    end: Array
    log_weight: Array
    cost: Array
    positions: Array | None

    @property
    def log_normalizer(self) -> Array:
        """The log of the mean weight. That mean is unbiased for E f(X_T) under the reference."""
        return jax.nn.logsumexp(self.log_weight) - jnp.log(self.log_weight.size)

    @property
    def weights(self) -> Array:
        """The weights, normalised to sum to one."""
        return jax.nn.softmax(self.log_weight, axis=None)

    @property
    def ess(self) -> Array:
        """The effective number of paths, 1 / Σ weights²."""
        return 1 / jnp.sum(self.weights**2)


def scan_with_noise(
    key: Array,
    step: Callable[[Any, Array, Any], tuple[Any, Any]],
    state: Any,
    inputs: Any,
    like: Array,
) -> tuple[Any, Any]:
    """Scan `step(state, noise, input)`, with fresh standard normal noise shaped as `like`."""

    def advance(state: Any, indexed: tuple[Array, Any]) -> tuple[Any, Any]:
        noise = jax.random.normal(jax.random.fold_in(key, indexed[0]), like.shape, like.dtype)
        return step(state, noise, indexed[1])

    return jax.lax.scan(advance, state, (jnp.arange(len(jax.tree.leaves(inputs)[0])), inputs))


def scale_noise(scale: Array, noise: Array) -> Array:
    """σ ξ, where σ is a number, a diagonal or a matrix."""
    return matmul(scale, noise) if scale.ndim == 2 else scale * noise


def check_diffusion_factor(value: ArrayLike, x: Array) -> Array:
    """What a diffusion returned at the point x: a number, a diagonal or a matrix."""
    factor = arguments.as_floats(value, "diffusion(x, t)")
    if factor.shape not in ((), x.shape, x.shape * 2):
        raise ValueError(
            f"diffusion(x, t) must return a number, or shape {x.shape} or {x.shape * 2}; got "
            f"{factor.shape}"
        )
    return factor


def simulate(
    key: Array,
    drift: DriftFn,
    start: ArrayLike,
    times: ArrayLike,
    *,
    sigma: ArrayLike | Callable[[Array], Array] = 1.0,
    diffusion: DriftFn | None = None,
    log_potential: LogDensity | None = None,
    reference_drift: DriftFn | None = None,
    num_paths: int | None = None,
    keep_paths: bool = True,
) -> Paths:
    """Simulate dX = drift(X, t) dt + σ dB by Euler–Maruyama steps between `times`.

    The ends have a bias of order Δt. The weights remove it: with u the drift less the
    reference's, and ξ the noise of a step,

        log w = log f(X_T) − Σ (u·ξ √Δt / σ + ‖u‖² Δt / (2σ²)),

    and E w g(X) = E_ref f(X_T) g(X) for any drift and any steps. For the Brownian reference this
    is exact, so with f from `follmer_potential` the mean weight is the target's normaliser. With
    `reference_drift` the reference is that drift's Euler chain.

    Args:
        drift: a function of one point, of shape (d,), and a time.
        start: the position at `times[0]`; shape (d,), or (..., d) for many paths.
        sigma: a number, or a function of time. At 0 the weights and cost are undefined.
        diffusion: a function of a point and a time that multiplies σ, for noise that depends on
            the state (Itô). It returns a number, a diagonal or an invertible matrix.
        log_potential: log f. Without it, f = 1.
        reference_drift: the reference's drift, a function like `drift`; by default 0.
        num_paths: run this many paths from each start, on a new first axis.
        keep_paths: if false, keep only the ends, so memory does not grow with the steps.

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import simulate
    >>> times = jnp.linspace(0, 1, 11)
    >>> simulate(jax.random.key(0), lambda x, t: -x, [0, 0], times, num_paths=5).positions.shape
    (5, 11, 2)
    """
    starts = _repeat_points(jnp.atleast_1d(arguments.validate_finite(start, "start")), num_paths)
    grid = arguments.validate_time_grid(
        times, "times", drift.horizon if isinstance(drift, Drift) else None
    )
    if callable(sigma):
        sigmas = arguments.validate_finite(jax.vmap(sigma)(grid[:-1]), "sigma(t)")
    else:
        sigmas = jnp.full(len(grid) - 1, arguments.validate_positive(sigma, "sigma", or_zero=True))

    def draw_path(path_key: Array, origin: Array) -> Paths:
        def step(state: Paths, noise: Array, inputs: tuple[Array, ...]) -> tuple[Paths, Any]:
            t, dt, scale = inputs
            x = state.end
            if diffusion is not None:
                scale = scale * check_diffusion_factor(diffusion(x, t), x)
            velocity = jnp.asarray(drift(x, t), x.dtype)
            if velocity.shape != x.shape:
                raise ValueError(f"the drift returned shape {velocity.shape} at a point {x.shape}")
            control = velocity if reference_drift is None else velocity - reference_drift(x, t)
            if control.shape != x.shape:
                raise ValueError(
                    f"reference_drift must return shape {x.shape}; subtracting it from the drift "
                    f"gave shape {control.shape}"
                )
            control_increment = control * jnp.sqrt(dt)
            control_increment = (
                jnp.linalg.solve(scale, control_increment)
                if scale.ndim == 2
                else control_increment / scale
            )
            energy = 0.5 * jnp.sum(control_increment**2)
            moved = x + (velocity * dt + scale_noise(scale * jnp.sqrt(dt), noise))
            log_weight = state.log_weight - jnp.sum(control_increment * noise) - energy
            state = Paths(moved, log_weight, state.cost + energy, None)
            return state, moved if keep_paths else None

        zero = jnp.zeros((), origin.dtype)
        steps = (grid[:-1], jnp.diff(grid), sigmas)
        path, visited = scan_with_noise(
            path_key, step, Paths(origin, zero, zero, None), steps, origin
        )
        if log_potential is not None:
            path = path._replace(log_weight=path.log_weight + as_log_value(log_potential(path.end)))
        if visited is not None:
            path = path._replace(positions=jnp.concatenate([origin[None], visited]))
        return path

    return jax.jit(partial(map_points, draw_path))(starts, key=arguments.validate_random_key(key))


def _repeat_points(points: Array, num_paths: int | None) -> Array:
    if num_paths is None:
        return points
    return jnp.broadcast_to(
        points, (arguments.validate_count(num_paths, "num_paths"), *points.shape)
    )


def brownian_bridge(
    key: Array,
    start: ArrayLike,
    end: ArrayLike,
    times: ArrayLike,
    *,
    sigma: ArrayLike = 1.0,
    horizon: ArrayLike = 1.0,
) -> Array:
    """Exact Brownian paths from `start` at time 0 to `end` at `horizon`, seen at `times`.

    X_t has mean start + (t/T)(end − start), and covariance σ² s (T − t) / T with X_s for s ≤ t.
    The ends broadcast to shape (..., d), and the result has shape (..., len(times), d).

    >>> import jax
    >>> import jax.numpy as jnp
    >>> from numpyro_sb.processes import brownian_bridge
    >>> brownian_bridge(jax.random.key(0), 0.0, jnp.ones((5, 2)), [0.0, 0.5, 1.0]).shape
    (5, 3, 2)
    """
    first, final = (
        jnp.atleast_1d(arguments.validate_finite(start, "start")),
        arguments.validate_finite(end, "end"),
    )
    try:
        starts, ends = jnp.broadcast_arrays(first, final)
    except ValueError:
        raise ValueError(
            f"start and end must broadcast together; got shapes {first.shape} and {final.shape}"
        ) from None
    noise = arguments.validate_positive(sigma, "sigma", or_zero=True)
    last = arguments.validate_positive(horizon, "horizon")
    grid = arguments.validate_time_grid(times, "times", last)
    return _draw_brownian_paths(arguments.validate_random_key(key), starts, ends, grid, noise, last)


@jax.jit
def _draw_brownian_paths(
    key: Array, starts: Array, ends: Array, times: Array, sigma: Array, horizon: Array
) -> Array:
    def draw_path(path_key: Array, start: Array, end: Array) -> Array:
        return draw_pinned_path(
            path_key,
            start,
            end,
            times,
            lambda s, t: Transition.from_duration(t - s),
            sigma,
            horizon,
        )

    return map_points(draw_path, starts, ends, key=key)
