"""The bridge of a nonlinear diffusion between two points, by score matching (Heng et al. 2021)."""

import warnings
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.layout import PointLayout, Points, flatten_endpoints
from numpyro_sb.bridges.learned import losses
from numpyro_sb.bridges.learned.base import FitWarning
from numpyro_sb.bridges.learned.base_drift import BaseDrift, GridTime
from numpyro_sb.bridges.learned.dynamics import Coefficient, Dynamics, make_dynamics
from numpyro_sb.bridges.learned.host import (
    draw_key,
    make_generator,
    put_on_device,
    require_untraced,
)
from numpyro_sb.bridges.learned.network import make_network
from numpyro_sb.bridges.learned.neural import NeuralBridge
from numpyro_sb.bridges.learned.simulation import (
    DriftModel,
    Trajectory,
    choose_path_count,
    choose_step_count,
    fetch_finite_paths,
    make_intervals,
    simulate_model,
)
from numpyro_sb.bridges.learned.training import start_training
from numpyro_sb.bridges.reference import OrnsteinUhlenbeck, Sigma
from numpyro_sb.processes import sde

# Each population is tilted towards the end as Brownian motion would be, if the end were observed
# with this fraction of its variance.
OBSERVATION_VARIANCES = (0.005, 0.02, 0.1, 0.5)
TIME_FLOOR = 0.1
MIN_DISTINCT_FRACTION = 0.2


def learn_conditioned(
    key: Array,
    start: Points,
    end: Points,
    *,
    sigma: Sigma = 1.0,
    horizon: ArrayLike = 1.0,
    reference: OrnsteinUhlenbeck | Coefficient | None = None,
    diffusion: Coefficient | None = None,
    network: Any = None,
    width: int | None = None,
    num_updates: int = 8000,
    num_steps: int | None = None,
    batch_size: int | None = None,
    learning_rate: float = 5e-3,
    progress_bar: bool = True,
) -> NeuralBridge:
    """Learn dX = f(X, t) dt + σ(t) g(X, t) dB (Itô) from `start`, conditioned to reach `end`.

    With Σ = σ² g gᵀ and p the transition density, the bridge has the drift f + Σ ∇log p(end | x),
    and its reversal −f + Σ ∇log p(x | start) + div Σ. The reversal is learned first, by score
    matching on paths of the diffusion; the bridge is then learned as the reversal of that.
    Approximate, but every path ends exactly at `end`. The first paths are resampled towards `end`,
    and the loss corrects for it, so the end may be one that the diffusion seldom reaches.

    Args:
        start, end: one point each: a number, an array or a dict of arrays.
        sigma: a number, or a JAX function of time.
        reference: the drift f(x, t), a JAX function of one point, or an `OrnsteinUhlenbeck`.
        diffusion: g(x, t), which returns a number, shape (d,) or an invertible (d, d) matrix. It
            must be finite wherever a step can land, so write `sqrt(abs(x))` for `sqrt(x)`.
        network, width, num_updates, num_steps, batch_size, learning_rate, progress_bar: as for
            `learn`.

    Raises:
        TrainingError: if a loss or a simulated path is not finite.

    Warns:
        FitWarning: if `end` is too unlikely for the resampled paths to reach.

    >>> import jax
    >>> from numpyro_sb import bridges
    >>> key = jax.random.key(0)
    >>> well = lambda x, t: x - x**3
    >>> bridge = bridges.learn_conditioned(key, -1.0, 1.0, reference=well, num_updates=200)
    >>> bridge.paths(key, -1.0, [0.0, 1.0]).round(3).tolist()
    [-1.0, 1.0]
    """
    rng = make_generator(key)
    layout, first, last = flatten_endpoints(start, end)
    dynamics = make_dynamics(layout, reference, sigma, horizon, diffusion)
    require_untraced(first, last, dynamics)
    initial = make_network(rng, network, layout.dim, width)
    line = np.linspace(np.asarray(first, np.float64), np.asarray(last, np.float64), 64)
    variance = dynamics.variance * _compute_mean_squared_noise(dynamics, layout, line)
    base_drift = _make_pinned_drift(line[0], line[-1], np.sqrt(variance) / 2, variance)
    steps = choose_step_count(num_steps, base_drift, dynamics, line, minimum=64)
    with start_training(rng, num_updates, batch_size, learning_rate, progress_bar) as trainer:
        count = choose_path_count(trainer.num_updates * trainer.batch_size / 16, steps, layout.dim)
        origins = put_on_device(np.zeros((count, layout.dim)))
        trajectory = fetch_finite_paths(
            _simulate_tilted_particles(draw_key(rng), base_drift, dynamics, origins, steps),
            "the reference",
        )
        _check_distinct_particles(trajectory)
        scale = np.sqrt(np.mean(trajectory.points**2, axis=(0, 1)))

        def fit_reversal(
            trajectory: Trajectory, base_drift: BaseDrift, dynamics: Dynamics, stage: str
        ) -> DriftModel:
            inputs = (initial, (base_drift, dynamics), losses.make_path_dataset(trajectory))
            network = trainer.fit(losses.compute_reversal_loss, *inputs, fraction=0.5, stage=stage)
            return DriftModel(base_drift, network)

        reversed_dynamics = dynamics.reverse()
        backward_base = _make_pinned_drift(line[-1], line[0], scale, variance)
        backward = fit_reversal(trajectory, backward_base, reversed_dynamics, "backward")
        trajectory = simulate_model(
            draw_key(rng), backward, reversed_dynamics, origins, put_on_device(1), steps
        )
        base_drift = _make_pinned_drift(line[0], line[-1], scale, variance)
        forward = fit_reversal(
            fetch_finite_paths(trajectory, "the backward drift"), base_drift, dynamics, "forward"
        )
    exact = put_on_device(0)
    return NeuralBridge(
        dynamics.brownian_motion, layout, exact, exact, dynamics, forward, backward, steps
    )


def _check_distinct_particles(trajectory: Trajectory) -> None:
    """Warn if resampling kept so few particles that they cannot represent the diffusion."""
    narrowest = np.sort(
        trajectory.points[: len(trajectory.points) // len(OBSERVATION_VARIANCES), 1:, 0], axis=0
    )
    fraction = np.min(np.mean(np.diff(narrowest, axis=0) > 0, axis=0))
    if fraction < MIN_DISTINCT_FRACTION:
        warnings.warn(
            f"end is so unlikely under the diffusion that only {fraction:.1%} of the paths towards "
            f"it survived one resampling step (limit: {MIN_DISTINCT_FRACTION:.0%}), so the bridge "
            f"may be inaccurate. Increase num_steps={trajectory.points.shape[1]}.",
            FitWarning,
            stacklevel=3,
        )


def _compute_mean_squared_noise(
    dynamics: Dynamics, layout: PointLayout, line: np.ndarray
) -> np.ndarray:
    """The diagonal of g gᵀ, averaged over the straight line between the two points."""
    if dynamics.diffusion is None:
        return np.ones(layout.dim)
    times = np.linspace(0, float(dynamics.linear.horizon), len(line))
    squares = (
        np.asarray(jax.jit(jax.vmap(dynamics.compute_noise))(*put_on_device((line, times)))) ** 2
    )
    squares = squares.sum(axis=2) if squares.ndim == 3 else squares
    mean_squares = np.broadcast_to(squares.mean(axis=0), layout.dim)
    if not np.all(np.isfinite(mean_squares) & (mean_squares > 0)):
        raise ValueError(
            "diffusion(x, t) must be finite between start and end, and give every coordinate noise"
        )
    return mean_squares


def _make_pinned_drift(
    start: np.ndarray, end: np.ndarray, scale: np.ndarray, variance: np.ndarray
) -> BaseDrift:
    """The Brownian bridge, which is the Gaussian bridge with K = 0."""
    rest = (np.zeros(len(start)), np.eye(len(start)), np.full(2, TIME_FLOOR))
    return BaseDrift(*put_on_device((start, end, scale, scale, variance, *rest)))


@partial(jax.jit, static_argnums=4)
def _simulate_tilted_particles(
    key: Array, base_drift: BaseDrift, dynamics: Dynamics, origins: Array, num_steps: int
) -> Trajectory:
    """Particles with the diffusion's distribution p times a Gaussian factor q about the end.

    Reversing them gives Σ ∇log (p q). Adding Σ ∇log q to the drift that is recorded cancels q.
    """
    free, drift = base_drift.remove_drift(), dynamics.make_drift_term(base_drift)
    diffusion, displacement = (
        dynamics.make_noise_term(base_drift),
        base_drift.target_mean - base_drift.source_mean,
    )

    def simulate_population(key: Array, observation_variance: Array, starts: Array) -> Trajectory:
        def log_q(z: Array, time: GridTime) -> Array:
            gap = z - time.remaining * displacement
            return -jnp.sum(gap**2 / base_drift.variance) / (
                2 * (time.remaining + observation_variance)
            )

        def propagate(
            z: Array, noise: Array, current: GridTime, following: GridTime
        ) -> tuple[Array, ...]:
            moved, velocity = free.step(z, noise, current, following, drift, diffusion)
            scale = base_drift.compute_noise(z, current, diffusion)
            velocity += sde.scale_noise(
                scale, sde.scale_noise(scale.T, jax.grad(log_q)(z, current))
            )
            return moved, velocity, log_q(moved, following) - log_q(z, current)

        def step(points: Array, noise: Array, inputs: Any) -> tuple[Array, Any]:
            (current, following), offset = inputs
            moved, velocities, log_weights = jax.vmap(propagate, (0, 0, None, None))(
                points, noise, current, following
            )
            quantiles = (jnp.arange(len(points)) + offset) / len(points)
            chosen = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights))[:-1], quantiles)
            # A NaN must reach the end to be reported, so it is not resampled away.
            return moved[chosen] + 0 * jnp.sum(moved), (points, velocities)

        offsets = jax.random.uniform(jax.random.fold_in(key, num_steps), (num_steps,))
        inputs = (make_intervals(base_drift, num_steps), offsets)
        end, (points, drifts) = sde.scan_with_noise(
            key, step, starts, inputs, jnp.stack([starts] * 2, axis=1)
        )
        return Trajectory(points.swapaxes(0, 1), drifts.swapaxes(0, 1), end)

    size = len(OBSERVATION_VARIANCES)
    inputs = (
        jax.random.split(key, size),
        jnp.array(OBSERVATION_VARIANCES),
        origins.reshape(size, -1, len(displacement)),
    )
    trajectories = jax.lax.map(lambda row: simulate_population(*row), inputs)
    return jax.tree.map(lambda part: part.reshape(-1, *part.shape[2:]), trajectories)
