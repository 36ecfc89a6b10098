"""Paths of a base drift plus a network, and how many paths and steps to take."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.base_drift import BaseDrift, GridTime, Term
from numpyro_sb.bridges.learned.dynamics import Dynamics
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.network import Network
from numpyro_sb.bridges.learned.training import TrainingError
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points
from numpyro_sb.processes import sde

MAX_STEPS = 1024
MAX_STORED_ENTRIES = 2**25


class DriftModel(NamedTuple):
    """One direction's drift. The network sees and returns numbers of order one."""

    base_drift: BaseDrift
    network: Network

    def compute_output(self, z: Array, time: GridTime) -> Array:
        return self.network(z / self.base_drift.compute_spread(time), time.position)

    def compute_correction(self, z: Array, time: GridTime) -> Array:
        return self.base_drift.compute_correction_scale(time) * self.compute_output(z, time)


class Trajectory(NamedTuple):
    """Simulated paths: the points and drifts before each step, and the last points."""

    points: Any
    drifts: Any
    end: Any


def make_time_grid(base_drift: BaseDrift, num_steps: int) -> GridTime:
    """The times of all the steps, with both ends."""
    return jax.vmap(base_drift.get_time)(jnp.linspace(0, 1, num_steps + 1))


def make_intervals(base_drift: BaseDrift, num_steps: int) -> tuple[GridTime, GridTime]:
    """The times before and after each step."""
    nodes = make_time_grid(base_drift, num_steps)
    return jax.tree.map(lambda a: a[:-1], nodes), jax.tree.map(lambda a: a[1:], nodes)


def simulate_path(
    key: Array,
    base_drift: BaseDrift,
    extra: Term,
    diffusion: Term | None,
    start: Array,
    num_steps: int,
) -> Trajectory:
    """One path of the base drift with an extra drift."""

    def step(z: Array, noise: Array, times: tuple[GridTime, GridTime]) -> tuple[Array, Any]:
        moved, drift = base_drift.step(z, noise, *times, extra, diffusion)
        return moved, (z, drift)

    end, (points, drifts) = sde.scan_with_noise(
        key, step, start, make_intervals(base_drift, num_steps), jnp.stack([start] * 2)
    )
    return Trajectory(points, drifts, end)


@partial(jax.jit, static_argnums=5)
def simulate_model(
    key: Array,
    drift: DriftModel,
    dynamics: Dynamics,
    starts: Array,
    network_weight: Array,
    num_steps: int,
) -> Trajectory:
    """Paths of a learned drift, with its network's term multiplied by `network_weight`."""

    def compute_correction(z: Array, time: GridTime) -> Array:
        return network_weight * drift.compute_correction(z, time)

    noise = dynamics.make_noise_term(drift.base_drift)
    return map_points(
        lambda k, z: simulate_path(k, drift.base_drift, compute_correction, noise, z, num_steps),
        starts,
        key=key,
    )


def fetch_finite_paths(trajectory: Trajectory, origin: str) -> Trajectory:
    """The paths on the host, if they are finite."""
    trajectory = jax.device_get(trajectory)
    if not (np.isfinite(trajectory.end).all() and np.isfinite(trajectory.drifts).all()):
        raise TrainingError(
            f"the simulated paths of {origin} are not finite. Check that the reference, the "
            "diffusion and the network are finite wherever a path can go; if the drift is stiff, "
            f"increase num_steps={trajectory.points.shape[1]}."
        )
    return trajectory


def choose_path_count(requested: float, num_steps: int, dim: int) -> int:
    """A power of two near `requested`, from 4,096 to 32,768, or fewer if memory calls for it."""
    count = min(np.clip(requested, 2**12, 2**15), max(MAX_STORED_ENTRIES / (num_steps * dim), 256))
    return 2 ** int(np.log2(count))


def choose_step_count(
    num_steps: int | None,
    base_drift: BaseDrift,
    dynamics: Dynamics,
    points: np.ndarray,
    minimum: int,
) -> int:
    """`num_steps`, or enough steps for the base drift and for the reference's at `points`."""
    if num_steps is not None:
        return arguments.validate_count(num_steps, "num_steps", minimum=2)
    floors = np.asarray(base_drift.floors, np.float64)
    span = np.sum(np.log1p(1 / floors))
    step_count = max(minimum, 3 * span)
    if dynamics.has_drift:
        jacobians = np.nan_to_num(
            _compute_jacobians(dynamics, base_drift, put_on_device(points)), posinf=0
        )
        rates = np.abs(np.linalg.eigvals(jacobians)).max(axis=1)
        # The largest step size, times the step count.
        max_step = span * (1 + floors.sum()) / 4
        step_count = max(step_count, max_step * max(rates.max() / 1.5, np.median(rates) / 0.25))
    return int(min(8 * np.ceil(step_count / 8), MAX_STEPS))


@jax.jit
def _compute_jacobians(dynamics: Dynamics, base_drift: BaseDrift, points: Array) -> Array:
    def compute_jacobian(x: Array, position: Array) -> Array:
        time = base_drift.get_time(position)
        return jax.jacfwd(dynamics.make_drift_term(base_drift))(
            x - base_drift.compute_centre(time), time
        )

    return jax.vmap(compute_jacobian)(points, jnp.linspace(0, 1, len(points)))
