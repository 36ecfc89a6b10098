"""The losses of the methods that learn a drift, each for one example, and their datasets.

Each is a quadratic in the network's output, less its constant, and so can be negative. Dividing
every coordinate by the base drift's scale changes the weights of a regression, not its solution.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.base_drift import BaseDrift, GridTime
from numpyro_sb.bridges.learned.batches import Dataset, Example, make_table
from numpyro_sb.bridges.learned.dynamics import Dynamics
from numpyro_sb.bridges.learned.network import Network
from numpyro_sb.bridges.learned.simulation import DriftModel, Trajectory
from numpyro_sb.processes.sde import scale_noise

# The step of a reversal, as a fraction of the local time scale. Its bias adds up over the rounds.
REVERSAL_STEP_FRACTION = 3e-4


def make_path_dataset(trajectory: Trajectory) -> Dataset:
    """The points of the opposite process, its drifts there, and their grid positions.

    The two ends are left out, as they may have no density.
    """
    num_paths, num_steps, dim = trajectory.points.shape
    points, drifts = (array[:, 1:].reshape(-1, dim) for array in trajectory[:2])
    positions = np.tile(1 - np.arange(1, num_steps) / num_steps, num_paths)
    return Dataset([make_table([points, drifts, positions])], dim)


def _compute_regression_loss(
    model: DriftModel,
    time: GridTime,
    point: Array,
    target: Array,
    perturbation: Array,
    response: Array,
) -> Array:
    """Fit the drift at point ± perturbation to target ∓ response, with a loss per coordinate.

    The response grows without bound as the perturbation shrinks, but cancels between the signs.
    """
    base_drift = model.base_drift

    def compute_loss(sign: Array) -> Array:
        z = point + sign * perturbation
        residual = target - sign * response - base_drift.compute_drift(z, time)
        output = model.compute_output(z, time)
        return output * (output / 2 - residual / base_drift.compute_correction_scale(time))

    return jnp.mean(jax.vmap(compute_loss)(jnp.array([1.0, -1.0])), axis=0)


def compute_reversal_loss(
    network: Network, context: tuple[BaseDrift, Dynamics], example: Example, _: Array
) -> Array:
    """DSB: after a short step of the opposite process from z to z', predict (z − z') / h."""
    (base_drift, dynamics), (point, drift, position) = context, example.columns
    time = base_drift.get_time(position)
    time_scale = jnp.min(jnp.stack([time.elapsed, time.remaining]) + base_drift.floors)
    h = REVERSAL_STEP_FRACTION * jnp.minimum(time_scale, 1)
    noise_scale = base_drift.compute_noise(point, time, dynamics.make_noise_term(base_drift))
    increment = jnp.sqrt(h) * scale_noise(noise_scale, jnp.sign(example.noise))
    losses = _compute_regression_loss(
        DriftModel(base_drift, network), time, point + h * drift, -drift, increment, increment / h
    )
    return jnp.mean(base_drift.compute_loss_weight(time) * losses)


def compute_likelihood_loss(
    network: Network, context: tuple[BaseDrift, Dynamics], example: Example, _: Array
) -> Array:
    """FBSDE: |b̂ + b|² / 2 + ε div b̂, the part of the negative log likelihood that b̂ changes.

    The reference's drift cancels in b̂ + b. The divergence is Hutchinson's estimate.
    """
    base_drift, (point, drift, position) = context[0], example.columns
    model, time = DriftModel(base_drift, network), base_drift.get_time(position)
    signs = jnp.sign(example.noise)
    output, derivative = jax.jvp(lambda z: model.compute_output(z, time), (point,), (signs,))
    linear = output * (base_drift.compute_drift(point, time) + drift)
    linear += base_drift.variance * signs * derivative
    losses = output**2 / 2 + linear / base_drift.compute_correction_scale(time)
    return jnp.mean(base_drift.compute_loss_weight(time) * losses)


def compute_matching_loss(
    network: Network, context: tuple[BaseDrift, Array], example: Example, _: Array
) -> Array:
    """DSBM: from z on the Brownian bridge between a pair, predict (end − z) / remaining time."""
    (base_drift, max_position), (start, end) = context, example.columns
    time = base_drift.get_time(max_position * example.uniform)
    offset = jnp.sqrt(base_drift.variance * time.elapsed * time.remaining) * example.noise
    point = time.remaining * start + time.elapsed * end
    losses = _compute_regression_loss(
        DriftModel(base_drift, network), time, point, end - start, offset, offset / time.remaining
    )
    return jnp.mean(losses)
