"""Arrays, data frames and dicts of draws as flat points, and back."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import jax.numpy as jnp
from jax import Array

from numpyro_sb.bridges.labels import Labels, align_labels, get_labels
from numpyro_sb.numerics import arguments

Points = Any  # An array, nested list, data frame, or mapping from site names to any of those.


@dataclass(frozen=True)
class PointLayout:
    """The shape of one point: of each site if `sites` is given, and otherwise of one array."""

    shapes: tuple[tuple[int, ...], ...]
    sites: tuple[str, ...] | None = None
    columns: Labels = None

    @classmethod
    def from_points(cls, points: Points, name: str, *, batch_axes: int) -> PointLayout:
        """The layout of `points`, whose first `batch_axes` axes count points."""
        sites = tuple(sorted(points)) if isinstance(points, Mapping) else None
        values = [points] if sites is None else [points[site] for site in sites]
        arrays = [arguments.as_floats(value, name) for value in values]
        if sum(array.size for array in arrays) == 0:
            raise ValueError(f"{name} is empty")
        shapes = tuple(array.shape[batch_axes:] for array in arrays)
        return cls(shapes, sites, get_labels(points) if sites is None and shapes[0] else None)

    @property
    def dim(self) -> int:
        return sum(math.prod(shape) for shape in self.shapes)

    def describe_coordinate(self, index: int) -> str:
        """The site or column of a flat coordinate, for a message."""
        if self.sites is None:
            return f"column {index if self.columns is None else self.columns[index]!r}"
        for site, shape in zip(self.sites, self.shapes, strict=True):
            if index < math.prod(shape):
                return f"site {site!r}" + (f", entry {index}" if shape else "")
            index -= math.prod(shape)
        raise IndexError(f"a point has only {self.dim} coordinates")

    def flatten(self, points: Points, name: str) -> Array:
        """Finite points with any leading axes, as an array of shape (..., dim)."""
        parts = []
        for (label, value), shape in zip(self._list_sites(points, name), self.shapes, strict=True):
            array = arguments.validate_finite(value, label)
            batch_axes = array.ndim - len(shape)
            if batch_axes < 0 or array.shape[batch_axes:] != shape:
                raise ValueError(
                    f"dimensions do not match: {label} has shape {array.shape}, but one point "
                    f"has shape {shape}"
                )
            parts.append(array.reshape(*array.shape[:batch_axes], math.prod(shape)))
        if len({part.shape[:-1] for part in parts}) > 1:
            counts = dict(zip(self.sites or (), (part.shape[:-1] for part in parts), strict=True))
            raise ValueError(f"the sites of {name} differ in their number of draws: {counts}")
        return jnp.concatenate(parts, axis=-1)

    def flatten_sample(self, points: Points, name: str) -> Array:
        """A non-empty sample, shape (n, dim)."""
        PointLayout.from_points(points, name, batch_axes=1)
        flat = self.flatten(points, name)
        if flat.ndim != 2:
            raise ValueError(
                f"dimensions do not match: {name} must have one axis of draws, then the shape of a "
                f"point, {self.shapes[0] if self.sites is None else self.shapes}; its leading axes "
                f"are {flat.shape[:-1]}"
            )
        return flat

    def unflatten(self, flat: Array) -> Points:
        """The inverse of `flatten`. A data frame comes back as an array."""
        parts = self.split(flat)
        return parts[0] if self.sites is None else dict(zip(self.sites, parts, strict=True))

    def split(self, flat: Array) -> list[Array]:
        """Flat points as one array for each site."""
        parts, offset = [], 0
        for shape in self.shapes:
            size = math.prod(shape)
            parts.append(flat[..., offset : offset + size].reshape(flat.shape[:-1] + shape))
            offset += size
        return parts

    def _list_sites(self, points: Points, name: str) -> list[tuple[str, Any]]:
        actual = tuple(sorted(points)) if isinstance(points, Mapping) else None
        if actual != self.sites:
            kinds = ["an array" if s is None else f"sites {list(s)}" for s in (self.sites, actual)]
            raise ValueError(f"{name} must hold {kinds[0]}, but it holds {kinds[1]}")
        if self.sites is not None:
            return [(f"{name}[{site!r}]", points[site]) for site in self.sites]
        return [(name, align_labels(points, name, self.columns))]


def flatten_endpoints(start: Points, end: Points) -> tuple[PointLayout, Array, Array]:
    """The layout of one point, and both points flat."""
    layout = PointLayout.from_points(start, "start", batch_axes=0)
    first, last = layout.flatten(start, "start"), layout.flatten(end, "end")
    if first.shape != last.shape:
        raise ValueError(
            "dimensions do not match: end must be one point, shaped as start is; got leading "
            f"axes {last.shape[:-1]}"
        )
    return layout, first, last
