"""What every continuous-time bridge can do."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Any, Self

import jax
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.layout import PointLayout, Points
from numpyro_sb.bridges.reference import LinearDiffusion
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points
from numpyro_sb.processes import sde
from numpyro_sb.processes.transitions import draw_pinned_path


@dataclass(frozen=True, eq=False)
class Bridge(ABC):
    """A diffusion dX = drift(X, t) dt + σ(t) dB that carries one distribution to another.

    With b the reference's drift and φ, φ̂ the Schrödinger potentials, X_t has density φ φ̂, and
    drift = b + σ²∇log φ. A bridge is a pytree, so it can pass through `jit` and `vmap`. Its
    methods take one point or many, laid out as the source was, and return the same layout.

    A subclass is a registered dataclass that supplies `reverse` and three functions of one flat
    point: `_drift_at`, `_draw_end` and `_log_potentials_at`.

    >>> import jax
    >>> from numpyro_sb import bridges
    >>> bridge = bridges.gaussian(0.0, 1.0, 5.0, 1.0)
    >>> bridge.paths(jax.random.key(0), [0.0] * 7, [0.0, 0.5, 1.0]).shape
    (7, 3)
    """

    reference: LinearDiffusion
    layout: PointLayout = field(metadata={"static": True})

    @abstractmethod
    def reverse(self) -> Self:
        """The bridge from the target to the source, whose paths are these run backwards."""

    @abstractmethod
    def _drift_at(self, x: Array, t: Array) -> Array: ...

    @abstractmethod
    def _draw_end(self, key: Array, x: Array) -> Array: ...

    @abstractmethod
    def _log_potentials_at(self, x: Array, t: Array) -> tuple[Array, Array]: ...

    @property
    def horizon(self) -> Array:
        """T, the time at which the bridge reaches its target."""
        return self.reference.horizon

    def drift(self, x: Points, t: ArrayLike) -> Points:
        """The forward drift b + σ²∇log φ at one time in [0, T]."""
        return self._compute_drifts(self._flatten_points(x, "x"), self._check_time(t))

    def backward_drift(self, x: Points, t: ArrayLike) -> Points:
        """The drift −b + σ²∇log φ̂ that the reversed bridge has when it passes this one's time t."""
        return self.reverse().drift(x, self.horizon - self._check_time(t))

    def log_potentials(self, x: Points, t: ArrayLike) -> tuple[Array, Array]:
        """(log φ, log φ̂), whose sum is the log density of X_t. Either is known up to a constant."""
        arguments.require_condition(
            self.reference.sigma, lambda s: s > 0, "potentials need a positive sigma"
        )
        return self._compute_log_potentials(self._flatten_points(x, "x"), self._check_time(t))

    def transport(self, key: Array, x0: Points) -> Points:
        """Draw X_T given X₀ = x0. Only a bridge with a network takes time steps to do so."""
        return self._transport_points(
            arguments.validate_random_key(key), self._flatten_points(x0, "x0")
        )

    def paths(self, key: Array, x0: Points, times: ArrayLike) -> Points:
        """Draw the path from X₀ = x0 at `times`, with any spacing.

        The axis of times follows those that count points. With the same key, the paths end where
        `transport` does.
        """
        grid = arguments.validate_time_grid(times, "times", self.horizon)
        return self._sample_paths(
            arguments.validate_random_key(key), self._flatten_points(x0, "x0"), grid
        )

    def simulate(
        self, key: Array, x0: Points, times: ArrayLike, *, keep_paths: bool = True
    ) -> sde.Paths:
        """Follow the drift by Euler steps from x0 at `times[0]`; `cost` is each path's energy."""
        starts = self._flatten_points(x0, "x0")
        paths = self._simulate_points(arguments.validate_random_key(key), starts, times, keep_paths)
        end, positions = jax.tree.map(self.layout.unflatten, (paths.end, paths.positions))
        return paths._replace(end=end, positions=positions)

    def _flatten_points(self, points: Points, name: str) -> Array:
        return self.layout.flatten(points, name)

    def _simulate_points(
        self, key: Array, starts: Array, times: ArrayLike, keep_paths: bool
    ) -> sde.Paths:
        grid, terms = (
            arguments.validate_time_grid(times, "times", self.horizon),
            self._get_reference_terms(),
        )
        return sde.simulate(key, self._drift_at, starts, grid, keep_paths=keep_paths, **terms)

    def _get_reference_terms(self) -> dict[str, Any]:
        """The reference, as arguments of `sde.simulate`."""
        return {
            "sigma": self.reference.compute_noise,
            "reference_drift": self.reference.compute_drift,
        }

    def _check_time(self, t: ArrayLike) -> Array:
        return arguments.validate_within_horizon(
            arguments.validate_scalar(t, "t"), self.horizon, "t"
        )

    @jax.jit
    def _compute_drifts(self, points: Array, t: Array) -> Points:
        return self.layout.unflatten(map_points(lambda x: self._drift_at(x, t), points))

    @jax.jit
    def _compute_log_potentials(self, points: Array, t: Array) -> tuple[Array, Array]:
        return map_points(lambda x: self._log_potentials_at(x, t), points)

    @jax.jit
    def _transport_points(self, key: Array, points: Array) -> Points:
        return self.layout.unflatten(map_points(self._draw_end, points, key=key))

    @jax.jit
    def _sample_paths(self, key: Array, points: Array, times: Array) -> Points:
        paths = map_points(lambda path_key, x: self._draw_path(path_key, x, times), points, key=key)
        return self.layout.unflatten(paths)

    def _draw_path(self, key: Array, x: Array, times: Array) -> Array:
        """One path, shape (len(times), d): the reference's, pinned at `_draw_end(key, x)`."""
        reference, end = self.reference, self._draw_end(key, x)
        diffusion = (reference.compute_transition, reference.sigma, reference.horizon)
        return draw_pinned_path(jax.random.fold_in(key, 1), x, end, times, *diffusion)
