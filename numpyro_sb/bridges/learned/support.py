"""The map between points that satisfy constraints and unconstrained coordinates.

A bounded coordinate is mapped by a logarithm or a logit. An integer is first spread uniformly over
its unit cell, and a value on a bound over a margin beyond that bound; mapping back rounds down and
clips. A site with a constraint on a whole vector or matrix uses NumPyro's bijection.
"""

import math
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.learned.constraints import ELEMENTWISE, get_bijection
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SupportMap:
    """Each coordinate is mapped onto (`lower`, `upper`), and clipped to [`minimum`, `maximum`].

    `transforms` holds `ELEMENTWISE` for each site, or the name of a NumPyro constraint. An
    elementwise site with fewer unconstrained coordinates than entries ignores the last entries.
    Methods take one flat point unless they say otherwise.
    """

    lower: Array
    upper: Array
    minimum: Array
    maximum: Array
    is_integer: Array
    transforms: tuple[str, ...] = field(metadata={"static": True})
    layout: PointLayout = field(metadata={"static": True})
    unconstrained_shapes: tuple[tuple[int, ...], ...] = field(metadata={"static": True})

    @property
    def unconstrained_layout(self) -> PointLayout:
        is_same = self.unconstrained_shapes == self.layout.shapes
        return self.layout if is_same else PointLayout(self.unconstrained_shapes, self.layout.sites)

    def constrain(self, z: Array) -> Array:
        """The point in the support."""
        x = self.constrain_smoothly(z)
        return jnp.clip(jnp.where(self.is_integer, jnp.floor(x), x), self.minimum, self.maximum)

    def constrain_smoothly(self, z: Array) -> Array:
        """The point before it is rounded and clipped."""
        sites = zip(self.transforms, self.unconstrained_layout.split(z), strict=True)
        parts = [part if name == ELEMENTWISE else get_bijection(name)(part) for name, part in sites]
        y = _join_sites(parts, self.layout)
        has_lower, has_upper, lower, upper = self._get_finite_limits()
        exponent = jnp.where(has_lower, y, -y) * (has_lower != has_upper)
        distance = jnp.exp(jnp.minimum(exponent, math.log(jnp.finfo(y.dtype).max) - 1))
        one_sided = jnp.where(
            has_lower, lower + distance, jnp.where(has_upper, upper - distance, y)
        )
        two_sided = lower * jax.nn.sigmoid(-y) + upper * jax.nn.sigmoid(y)
        return jnp.where(has_lower & has_upper, two_sided, one_sided)

    def unconstrain(self, x: Array, uniform: Array | float = 0.5) -> Array:
        """The unconstrained point. `uniform` positions an integer or a bound within its cell."""
        has_lower, has_upper, lower, upper = self._get_finite_limits()
        limits = jnp.finfo(x.dtype)

        def compute_log_distance(distance: Array, limit: Array, is_at_bound: Array) -> Array:
            distance = jnp.where(is_at_bound & (self.is_integer == 0), uniform * distance, distance)
            return jnp.log(jnp.maximum(distance, limits.tiny + limits.eps * jnp.abs(limit) / 4))

        offset = self.is_integer * uniform
        above = compute_log_distance(x - lower + offset, lower, x <= self.minimum)
        below = compute_log_distance(upper - x - offset, upper, x >= self.maximum)
        y = jnp.where(has_lower, above, 0) - jnp.where(has_upper, below, 0)
        y = jnp.where(has_lower | has_upper, y, x + offset)
        sites = zip(self.transforms, self.layout.split(y), strict=True)
        parts = [p if name == ELEMENTWISE else get_bijection(name).inv(p) for name, p in sites]
        return _join_sites(parts, self.unconstrained_layout)

    def unconstrain_sample(self, rng: np.random.Generator, points: Array) -> Array:
        """`unconstrain` for many points, with uniform numbers from `rng`."""
        return self._unconstrain_points(points, put_on_device(rng.random(points.shape)))

    @jax.jit
    def _unconstrain_points(self, points: Array, uniforms: Array) -> Array:
        return map_points(self.unconstrain, points, uniforms)

    def compute_log_jacobian(self, z: Array) -> Array:
        """log |det| of `constrain_smoothly`, by NumPyro's convention for a site of lower rank."""
        # Ones as the tangent give the diagonal of the elementwise part.
        derivatives = jax.jvp(self.constrain_smoothly, (z,), (jnp.ones_like(z),))[1]
        sites = (
            self.transforms,
            self.unconstrained_layout.split(z),
            self.layout.split(derivatives),
        )
        total = jnp.zeros(())
        for name, part, derivative in zip(*sites, strict=True):
            if name == ELEMENTWISE:
                total += jnp.sum(jnp.log(derivative))
            else:
                bijection = get_bijection(name)
                total += jnp.sum(bijection.log_abs_det_jacobian(part, bijection(part)))
        return total

    @jax.jit
    def find_violations(self, points: Array) -> Array:
        """For points of any leading shape, the coordinates outside the support's closure."""
        limits = jnp.finfo(points.dtype)

        def check_point(x: Array) -> Array:
            tolerance = 2 * (limits.tiny + limits.eps * jnp.abs(x))
            is_outside = (x + tolerance < self.minimum) | (x - tolerance > self.maximum)
            is_outside |= (self.is_integer == 1) & (x != jnp.round(x))
            parts = []
            for name, part in zip(self.transforms, self.layout.split(x), strict=True):
                # A round trip allows for rounding, which the constraint's own check may not.
                bijection = None if name == ELEMENTWISE else get_bijection(name)
                z = part if bijection is None else bijection.inv(part)
                error = jnp.abs((z if bijection is None else bijection(z)) - part)
                is_restored = error <= 1e-3 * jnp.max(jnp.abs(part), initial=0)
                parts.append(~(is_restored & jnp.isfinite(z).all()))
            return is_outside | _join_sites(parts, self.layout)

        return map_points(check_point, points)

    def require_inside(self, points: Array, name: str) -> None:
        """Raise if any of the points, unless they are traced, is outside the support."""
        violations = self.find_violations(points)
        if arguments.is_traced(violations) or not np.any(violations):
            return
        is_outside = np.asarray(violations).reshape(-1, self.layout.dim)
        row, index = np.argwhere(is_outside)[0].tolist()
        raise ValueError(
            f"{is_outside.any(axis=1).sum()} of the {len(is_outside)} points of {name} are outside "
            f"support; point {row} has {np.reshape(points, is_outside.shape)[row, index]:g} in "
            f"{self.layout.describe_coordinate(index)}"
        )

    def find_free_coordinates(self) -> np.ndarray:
        """Which of the unconstrained coordinates are the data's own."""
        is_free: Any = np.isinf(np.array([self.lower, self.upper])).all(axis=0)
        sites = zip(
            self.transforms, self.layout.split(is_free), self.unconstrained_shapes, strict=True
        )
        return np.concatenate(
            [
                np.ravel(part if name == ELEMENTWISE else np.zeros(shape, bool))
                for name, part, shape in sites
            ]
        )

    def remove_constraints(self, is_unconstrained: np.ndarray) -> SupportMap:
        """The map that leaves these coordinates, and any vector site with one, as they are."""
        parts = self.layout.split(is_unconstrained)  # type: ignore[arg-type]
        pairs = zip(self.transforms, parts, strict=True)
        identity = {"lower": -np.inf, "minimum": -np.inf, "upper": np.inf, "maximum": np.inf}
        arrays = {
            name: put_on_device(np.where(is_unconstrained, value, getattr(self, name)))
            for name, value in (identity | {"is_integer": 0}).items()
        }
        transforms = tuple(ELEMENTWISE if part.any() else name for name, part in pairs)
        return replace(self, transforms=transforms, **arrays)

    def _get_finite_limits(self) -> tuple[Array, Array, Array, Array]:
        has_lower, has_upper = jnp.isfinite(self.lower), jnp.isfinite(self.upper)
        lower, upper = jnp.where(has_lower, self.lower, 0), jnp.where(has_upper, self.upper, 0)
        return has_lower, has_upper, lower, upper


def _join_sites(parts: list[Array], layout: PointLayout) -> Array:
    """One flat point. Each part is truncated, or padded with zeros, to its size in `layout`."""
    sizes = map(math.prod, layout.shapes)
    return jnp.concatenate(
        [
            jnp.pad(part.ravel()[:size], (0, max(size - part.size, 0)))
            for part, size in zip(parts, sizes, strict=True)
        ]
    )
