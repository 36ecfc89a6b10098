"""Read `learn`'s `support` argument, and fit the maps of both ends to the samples."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.learned import constraints
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.support import SupportMap

# The lower and upper bounds, whether each is attained, and whether values are integers.
_UNBOUNDED = (-np.inf, np.inf, True, True, False)


def fit_support_maps(
    support: Any, layout: PointLayout, source: Array | None, target: Array
) -> tuple[SupportMap, SupportMap]:
    """The source's map and the target's. They are one object if the source is in the support.

    Otherwise the source's values are taken as unconstrained, in the coordinates where it is not.
    """
    bounds, transforms, shapes = [], [], []
    for (label, site_support), shape in zip(
        _list_sites(support, layout), layout.shapes, strict=True
    ):
        name = constraints.find_transform_name(_get_base_constraint(site_support), label)
        elementwise = site_support if name == constraints.ELEMENTWISE else None
        bounds.append(_read_site_bounds(elementwise, shape, label).reshape(len(_UNBOUNDED), -1))
        transforms.append(name)
        shapes.append(constraints.get_unconstrained_shape(name, shape, label))
    lower, upper, has_minimum, has_maximum, is_integer = np.hstack(bounds)
    minimum, maximum = _round_inward(lower, has_minimum), -_round_inward(-upper, has_maximum)
    arrays = put_on_device((lower, upper, minimum, maximum, is_integer))
    fields: Any = (*arrays, tuple(transforms), layout, tuple(shapes))
    target_map = SupportMap(*fields)
    target_map.require_inside(target, "target")
    points, is_unconstrained = np.asarray(target, np.float64), np.ones(layout.dim, bool)
    if source is not None:
        is_unconstrained = np.any(np.asarray(target_map.find_violations(source)), axis=0)
        sites = zip(layout.split(is_unconstrained), shapes, strict=True)  # type: ignore[arg-type]
        if any(part.any() and part.shape != shape for part, shape in sites):
            target_map.require_inside(source, "source")
        points = np.vstack([points, np.where(is_unconstrained, points[0], source)])
    lower_margins = np.where(is_integer, 0, _measure_margins(points, minimum))
    upper_margins = np.where(is_integer, 1, _measure_margins(-points, -maximum))
    lower, upper = put_on_device((lower - lower_margins, upper + upper_margins))
    target_map = replace(target_map, lower=lower, upper=upper)
    if not is_unconstrained.any():
        return target_map, target_map
    return target_map.remove_constraints(is_unconstrained), target_map


def _list_sites(support: Any, layout: PointLayout) -> list[tuple[str, Any]]:
    """Each site's label in messages, and its constraint, list of constraints or `None`."""
    if not isinstance(support, Mapping):
        if layout.sites is not None and isinstance(support, Sequence):
            raise TypeError(f"support must be a constraint or a dict by site; got {support!r:.60}")
        return [("support", support)] * len(layout.shapes)
    columns = layout.columns or range(layout.shapes[0][-1] if layout.shapes[0] else 0)
    keys = list(layout.sites or columns)
    if unknown := [key for key in support if key not in keys]:
        raise ValueError(f"support names {unknown!r:.200}, but the data have only {keys!r:.200}")
    if layout.sites is None:
        return [("support", [support.get(key) for key in keys] or None)]
    return [(f"support[{site!r}]", support.get(site)) for site in layout.sites]


def _get_base_constraint(constraint: Any) -> Any:
    """The base of `constraints.independent`, which only groups coordinates."""
    return getattr(constraint, "base_constraint", constraint)


def _read_site_bounds(support: Any, shape: tuple[int, ...], label: str) -> np.ndarray:
    """The fields of `_UNBOUNDED` along the first axis, for each entry of one site."""
    if not isinstance(support, list | tuple):
        return _read_column_bounds(_get_base_constraint(support), shape, label)
    if not shape or len(support) != shape[-1]:
        raise ValueError(f"{label} lists {len(support)} constraints, but a point has shape {shape}")
    columns = [
        _read_column_bounds(_get_base_constraint(c), shape[:-1], f"{label}[{i}]")
        for i, c in enumerate(support)
    ]
    return np.stack(columns, axis=-1)


def _read_column_bounds(constraint: Any, shape: tuple[int, ...], label: str) -> np.ndarray:
    fields: Any = _UNBOUNDED if constraint is None else constraints.read_bounds(constraint, label)
    try:
        bounds = np.stack([np.broadcast_to(np.asarray(x, np.float64), shape) for x in fields])
    except ValueError:
        raise ValueError(f"the bounds of {label}={constraint} do not fit shape {shape}") from None
    if not np.all(bounds[0] < bounds[1] + bounds[4]):
        raise ValueError(f"{label}={constraint} is empty: each lower bound must be below its upper")
    return bounds


def _round_inward(lower: np.ndarray, is_attained: np.ndarray) -> np.ndarray:
    """The smallest number of JAX's default float type that satisfies each lower bound."""
    dtype = jnp.result_type(float)
    rounded = lower.astype(dtype)
    is_valid = np.isinf(lower) | ((rounded >= lower) & (is_attained == 1))
    # XLA flushes subnormal numbers to zero.
    following = np.where(rounded == 0, np.finfo(dtype).tiny, np.nextafter(rounded, np.inf))
    return np.where(is_valid, rounded, following).astype(np.float64)


def _measure_margins(points: np.ndarray, minimum: np.ndarray) -> np.ndarray:
    """Where some points are on the bound, its distance to the nearest other point; elsewhere 0."""
    gaps = points - minimum
    nearest = np.min(gaps, axis=0, where=gaps > 0, initial=np.inf)
    resolution = 64 * np.finfo(jnp.result_type(float)).eps * np.abs(minimum)
    margins = np.maximum(np.where(np.isfinite(nearest), nearest, 1), resolution)
    return np.where(np.any(gaps <= 0, axis=0), margins, 0)
