"""The bridge whose drift is a Gaussian base drift plus a network."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_sb.bridges.learned.base import LearnedBridge
from numpyro_sb.bridges.learned.base_drift import GridTime
from numpyro_sb.bridges.learned.dynamics import Dynamics
from numpyro_sb.bridges.learned.simulation import (
    DriftModel,
    Trajectory,
    make_time_grid,
    simulate_path,
)
from numpyro_sb.numerics.namespaces import select_tree
from numpyro_sb.processes import sde
from numpyro_sb.processes.transitions import Transition, compute_pinned_moments


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class NeuralBridge(LearnedBridge):
    """The result of `learn` with "dsb", "dsbm" or "fbsde", and of `learn_conditioned`.

    In each direction, drift = a Gaussian bridge's drift + scale(t) · network(x, t). Approximate:
    `transport` takes `num_steps` steps, exact for the first term and by the midpoint rule for
    the second, and `paths` joins those steps by Brownian bridges.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).normal(size=(2, 1000))
    >>> key = jax.random.key(0)
    >>> bridge = bridges.learn(key, source, target + 3, method="dsb", num_rounds=1, num_updates=200)
    >>> round(float(bridge.transport(key, source).mean()))
    3
    """

    KIND = "neural"

    dynamics: Dynamics
    forward: DriftModel
    backward: DriftModel
    num_steps: int = field(metadata={"static": True})

    def reverse(self) -> Self:
        """The bridge from the target to the source."""
        return replace(
            self,
            dynamics=self.dynamics.reverse(),
            forward=self.backward,
            backward=self.forward,
            **self._get_reversed_fields(),
        )

    def _get_reference_terms(self) -> dict[str, Any]:
        terms = {
            "reference_drift": self.dynamics.compute_drift,
            "diffusion": self.dynamics.compute_noise,
        }
        return super()._get_reference_terms() | terms

    def _drift_at(self, x: Array, t: Array) -> Array:
        base_drift = self.forward.base_drift
        elapsed, remaining, speed = self._compute_variance_fractions(t)
        time = base_drift.locate_time(elapsed, jnp.maximum(remaining, 1e-6 * base_drift.floors[1]))
        z = x - base_drift.compute_centre(time)
        drift = base_drift.compute_drift(z, time) + self.forward.compute_correction(z, time)
        return speed * (base_drift.target_mean - base_drift.source_mean + drift)

    def _simulate_path(self, key: Array, x: Array) -> Trajectory:
        base_drift = self.forward.base_drift
        terms = (self.forward.compute_correction, self.dynamics.make_noise_term(base_drift))
        return simulate_path(key, base_drift, *terms, x - base_drift.source_mean, self.num_steps)

    def _draw_end(self, key: Array, x: Array) -> Array:
        return self.forward.base_drift.target_mean + self._simulate_path(key, x).end

    def _draw_path(self, key: Array, x: Array, times: Array) -> Array:
        base_drift, num_steps = self.forward.base_drift, self.num_steps
        nodes = make_time_grid(base_drift, num_steps)
        diffusion = self.dynamics.make_noise_term(base_drift)
        elapsed, remaining, _ = jax.vmap(self._compute_variance_fractions)(times)
        requested = base_drift.locate_time(elapsed, remaining)
        cells = jnp.clip(jnp.floor(requested.position * num_steps), 0, num_steps - 1).astype(int)
        trajectory = self._simulate_path(key, x)
        points = jnp.concatenate([trajectory.points, trajectory.end[None]])

        def draw_point(state: Any, noise: Array, inputs: tuple[GridTime, Array]) -> tuple[Any, Any]:
            time, cell = inputs
            first, last = (jax.tree.map(lambda a, i=i: a[i], nodes) for i in (cell, cell + 1))
            # An earlier time in the same step is nearer than the step's own start.
            is_same_step = state[1].position > first.position
            z, previous = select_tree(is_same_step, state, (points[cell], first))
            transitions = (
                Transition.from_duration(jnp.maximum(start.measure_duration(end), 0))
                for start, end in ((previous, time), (time, last))
            )
            mean, spread = compute_pinned_moments(z, points[cell + 1], *transitions)
            noise = sde.scale_noise(base_drift.compute_noise(z, previous, diffusion), noise)
            z = jnp.where(time.remaining > 0, mean + jnp.sqrt(spread) * noise, trajectory.end)
            return (z, time), base_drift.compute_centre(time) + z

        initial = (points[0], base_drift.get_time(jnp.zeros(())))
        noise_key = jax.random.fold_in(key, num_steps)
        return sde.scan_with_noise(noise_key, draw_point, initial, (requested, cells), x)[1]
