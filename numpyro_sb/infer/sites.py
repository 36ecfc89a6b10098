"""Read a model's trace: which sites are latent, which are invalid, and what its integral means."""

import functools
import operator
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from numpyro.distributions import constraints
from numpyro.util import _validate_model

Site = dict[str, Any]
Trace = dict[str, Site]
_WRAPPERS = dist.Independent, dist.ExpandedDistribution, dist.MaskedDistribution


def is_latent(site: Site) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def is_continuous(site: Site) -> bool:
    return is_latent(site) and not site["fn"].support.is_discrete


def is_discrete(site: Site) -> bool:
    return is_latent(site) and not is_continuous(site)


def is_observed(site: Site) -> bool:
    """Whether it is data or a factor."""
    return site["type"] == "sample" and site["is_observed"]


def is_factor(site: Site) -> bool:
    return is_observed(site) and isinstance(get_base_distribution(site["fn"]), dist.Unit)


def is_data(site: Site) -> bool:
    return is_observed(site) and not is_factor(site)


def is_flat(site: Site) -> bool:
    return is_latent(site) and isinstance(get_base_distribution(site["fn"]), dist.ImproperUniform)


def is_scaled(site: Site) -> bool:
    scale = site["scale"]
    return scale is not None and not (
        isinstance(scale, int | float | np.ndarray) and bool(np.all(scale == 1))
    )


def list_layers(distribution: dist.Distribution) -> list[dist.Distribution]:
    return (
        [distribution, *list_layers(distribution.base_dist)]
        if isinstance(distribution, _WRAPPERS)
        else [distribution]
    )


def get_base_distribution(distribution: dist.Distribution) -> dist.Distribution:
    return list_layers(distribution)[-1]


def get_base_support(support: constraints.Constraint) -> constraints.Constraint:
    while isinstance(support, constraints.independent):
        support = support.base_constraint
    return support


def raise_for_invalid_sites(trace: Trace) -> None:
    for name, site in trace.items():
        if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
            raise ValueError(
                f"Plate '{name}' is subsampled, but an exact sampler needs all the data. Remove "
                "its subsample_size."
            )
        if not is_latent(site):
            continue
        if isinstance(get_base_distribution(site["fn"]), dist.Delta):
            raise ValueError(f"Site '{name}' has a Delta distribution; use numpyro.deterministic.")
        if not is_continuous(site) and not site["fn"].has_enumerate_support:
            raise ValueError(
                f"Site '{name}' is a discrete latent "
                f"({type(get_base_distribution(site['fn'])).__name__}) that cannot be enumerated. "
                "Observe it, or sum it out in the model."
            )
        if is_discrete(site) and (mode := site["infer"].get("enumerate")) not in (None, "parallel"):
            raise ValueError(f"Site '{name}' has enumerate={mode!r}; only 'parallel' is supported.")
    # NUTS's own check. Without it, an axis of data can line up with an enumerated one.
    _validate_model(trace, "error" if any(map(is_discrete, trace.values())) else "loose")


def list_imputed_sites(trace: Trace) -> tuple[str, ...]:
    """The sites that `obs_mask` adds, whose observed entries have no density."""
    return tuple(
        name
        for name, site in trace.items()
        if is_continuous(site)
        and name.endswith("_unobserved")
        and name.removesuffix("unobserved") + "observed" in trace
    )


def get_mask(distribution: dist.Distribution) -> Any:
    """Which entries of the batch have a density."""
    masks = [
        layer._mask
        for layer in list_layers(distribution)
        if isinstance(layer, dist.MaskedDistribution)
    ]
    return functools.reduce(operator.and_, masks, True)


def get_row_mask(distribution: dist.Distribution, shape: tuple[int, ...]) -> Any:
    """Which entries of a log probability of this `shape` have a density in any part."""
    mask: Any = True
    for layer in list_layers(distribution):
        if isinstance(layer, dist.MaskedDistribution):
            # `to_event` around a mask has moved its last axes into the event.
            event_ndim = min(distribution.event_dim - layer.event_dim, jnp.ndim(layer._mask))
            mask &= jnp.any(jnp.asarray(layer._mask), tuple(range(-event_ndim, 0)))
    return jnp.broadcast_to(mask, shape)


def get_axis_names(site: Site) -> tuple[str | None, ...]:
    """The plate along each axis, where one matches its length, or the axis's `event_dims` entry."""
    shape = np.shape(site["value"])
    event_ndim = len(site["fn"].event_shape) if site["type"] == "sample" else 0
    names: list[str | None] = [None] * len(shape)
    for frame in site.get("cond_indep_stack", ()):
        axis = len(shape) - event_ndim + (frame.dim or 0)
        if frame.dim and axis >= 0 and shape[axis] == frame.size:
            names[axis] = frame.name
    event_names = site.get("infer", {}).get("event_dims", [])
    event_names = [event_names] if isinstance(event_names, str) else event_names
    start = max(len(shape) - max(event_ndim, len(event_names)), 0)
    for axis, name in zip(range(start, len(shape)), event_names, strict=False):
        names[axis] = name
    return tuple(names)


def list_unwrapped_angles(trace: Trace) -> tuple[str, ...]:
    """The sites that `CircularReparam` adds, along which the density is periodic."""
    return tuple(
        name
        for name, site in trace.items()
        if is_continuous(site)
        and name.endswith("_unwrapped")
        and name.removesuffix("unwrapped") + "factor" in trace
        and is_flat(site)
    )


def _describe_caveat(name: str, site: Site, angles: tuple[str, ...]) -> str | None:
    distribution, latent = site["fn"], is_latent(site)
    if name in angles:
        return "is an unwrapped angle, over which the integral is infinite; Z covers one turn"
    if is_flat(site):
        return "has an improper prior, so Z holds an arbitrary constant"
    if latent and any(
        isinstance(layer, dist.MaskedDistribution) for layer in list_layers(distribution)
    ):
        return "has a masked prior, so Z holds an arbitrary constant"
    if is_scaled(site):
        return "has a scaled prior" if latent else "is scaled, so Z is that of a power posterior"
    ordered = constraints.ordered_vector, constraints.positive_ordered_vector
    if (
        latent
        and get_base_support(distribution.support) in ordered
        and not isinstance(get_base_distribution(distribution), dist.TransformedDistribution)
    ):
        return "is an ordered vector; if its prior is iid, Z is too small by K!"
    return None


def find_evidence_caveats(trace: Trace) -> dict[str, str]:
    """Why the integral of the density is not the model's evidence, by site."""
    angles = list_unwrapped_angles(trace)
    imputed = list_imputed_sites(trace)
    samples = {
        name: site
        for name, site in trace.items()
        if site["type"] == "sample" and name not in imputed
    }
    caveats = {name: _describe_caveat(name, site, angles) for name, site in samples.items()}
    return {name: f"Site '{name}' {caveat}." for name, caveat in caveats.items() if caveat}
