"""A bridge that is learned in unconstrained coordinates, and seen in those of the data."""

from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.layout import PointLayout, Points
from numpyro_sb.bridges.learned.base import LearnedBridge
from numpyro_sb.bridges.learned.flow import FlowBridge
from numpyro_sb.bridges.learned.support import SupportMap
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points
from numpyro_sb.processes import sde


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class ConstrainedBridge(LearnedBridge):
    """The result of `learn(support=...)`: X = T(Z), where Z follows the bridge `unconstrained`.

    T maps onto the support, so every end satisfies it. If the source is in the support too, so
    does every point of every path, and `drift` is X's by Itô's formula. If not, the source's values
    are taken as Z₀, `paths` interpolates from Z to T(Z) linearly in time, and there is no `drift`
    or `simulate`. `marginal_error` and `reverse_error` are those of Z.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro.distributions import constraints
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).lognormal(size=(2, 1000))
    >>> key = jax.random.key(0)
    >>> bridge = bridges.learn(key, source, target, support=constraints.positive, num_components=1)
    >>> bool(bridge.transport(key, source).min() > 0)
    True
    """

    KIND = "constrained"

    unconstrained: LearnedBridge
    source_map: SupportMap
    target_map: SupportMap
    has_shared_map: bool = field(metadata={"static": True})

    @classmethod
    def from_maps(
        cls,
        bridge: LearnedBridge,
        layout: PointLayout,
        source_map: SupportMap,
        target_map: SupportMap,
    ) -> Self:
        errors, maps = (bridge.marginal_error, bridge.reverse_error), (source_map, target_map)
        return cls(bridge.reference, layout, *errors, bridge, *maps, source_map is target_map)

    def reverse(self) -> Self:
        """The bridge from the target to the source."""
        return replace(
            self,
            unconstrained=self.unconstrained.reverse(),
            source_map=self.target_map,
            target_map=self.source_map,
            **self._get_reversed_fields(),
        )

    def simulate(
        self, key: Array, x0: Points, times: ArrayLike, *, keep_paths: bool = True
    ) -> sde.Paths:
        """Euler paths of the unconstrained bridge, mapped to the support. `cost` is its energy."""
        self._require_shared_map("simulate")
        key, inner = arguments.validate_random_key(key), self.unconstrained
        starts = map_points(self._unconstrain_start, self._flatten_points(x0, "x0"), key=key)
        paths = inner._simulate_points(key, starts, times, keep_paths)
        end, positions = jax.tree.map(self._constrain_points, (paths.end, paths.positions))
        return paths._replace(end=end, positions=positions)

    def sample(self, key: Array, num_samples: int) -> Points:
        """New draws from the target, for a flow trained with `source=None`."""
        starts = self._get_flow("sample")._draw_source(key, num_samples, self.layout.dim)
        return self._transport_points(key, starts)

    def log_density(self, x: Points) -> Array:
        """The learned target's log density, for a flow trained with `source=None`.

        It is −∞ outside the support. Integers, and values on a bound, have no density.
        """
        flow = self._get_flow("log_density")
        flow._require_gaussian("log_density")
        flow._require_forward("log_density")
        support = self.target_map
        if not arguments.is_traced(support):
            limits, bounds = (
                np.array([support.lower, support.upper]),
                [support.minimum, support.maximum],
            )
            has_no_margin = np.isclose(limits, bounds, 4 * np.finfo(limits.dtype).eps, 1e-30)
            if np.any(support.is_integer) or not has_no_margin.all():
                raise ValueError(
                    "log_density needs a continuous target, but it has integers, or values on a "
                    "bound of support"
                )
        return self._compute_log_densities(flow, self.layout.flatten(x, "x"))

    @jax.jit
    def _compute_log_densities(self, flow: FlowBridge, points: Array) -> Array:
        support = self.target_map
        z = map_points(support.unconstrain, points)
        log_densities = flow._compute_log_densities(z, self.horizon)
        log_densities -= map_points(support.compute_log_jacobian, z)
        return jnp.where(support.find_violations(points).any(axis=-1), -jnp.inf, log_densities)

    def _get_flow(self, name: str) -> FlowBridge:
        if not isinstance(self.unconstrained, FlowBridge):
            raise TypeError(
                f"{name} needs method='flow'; got a {type(self.unconstrained).__name__}"
            )
        return self.unconstrained

    def _require_shared_map(self, name: str) -> None:
        if not self.has_shared_map:
            raise TypeError(
                f"{name} needs a source inside support, but this bridge's source is unconstrained. "
                f"Use bridge.unconstrained.{name}, which works in unconstrained coordinates."
            )

    def _flatten_points(self, points: Points, name: str) -> Array:
        flat = super()._flatten_points(points, name)
        self.source_map.require_inside(flat, name)
        return flat

    def _check_shapes(self, x: Array) -> None:
        z = self.source_map.unconstrain(x)
        self.unconstrained._check_shapes(z)
        self.target_map.constrain(z)

    @jax.jit
    def _constrain_points(self, points: Array) -> Points:
        return self.layout.unflatten(map_points(self.target_map.constrain, points))

    def _unconstrain_start(self, key: Array, x: Array) -> Array:
        # The unconstrained bridge folds only small integers into the same key.
        uniform = jax.random.uniform(jax.random.fold_in(key, 2**31 - 1), x.shape, x.dtype, 1e-7)
        return self.source_map.unconstrain(x, uniform)

    def _draw_end(self, key: Array, x: Array) -> Array:
        end = self.unconstrained._draw_end(key, self._unconstrain_start(key, x))
        return self.target_map.constrain(end)

    def _draw_path(self, key: Array, x: Array, times: Array) -> Array:
        z = self.unconstrained._draw_path(key, self._unconstrain_start(key, x), times)
        path, elapsed = jax.vmap(self.target_map.constrain)(z), (times / self.horizon)[:, None]
        if not self.has_shared_map:
            from_source = jax.vmap(self.source_map.constrain)(z)
            interpolated = (1 - elapsed) * from_source + elapsed * path
            path = jnp.where((from_source == path) | (elapsed == 1), path, interpolated)
        return jnp.where(elapsed == 0, x[None], path)

    def _drift_at(self, x: Array, t: Array) -> Array:
        self._require_shared_map("drift")
        z = self.source_map.unconstrain(x)

        def differentiate(point: Array, direction: Array) -> Array:
            return jax.jvp(self.source_map.constrain_smoothly, (point,), (direction,))[1]

        def differentiate_twice(axis: Array) -> Array:
            return jax.jvp(lambda point: differentiate(point, axis), (z,), (axis,))[1]

        laplacian = jnp.sum(jax.vmap(differentiate_twice)(jnp.eye(len(z))), axis=0)
        drift = differentiate(z, self.unconstrained._drift_at(z, t))
        return drift + self.reference.compute_noise(t) ** 2 * laplacian / 2
