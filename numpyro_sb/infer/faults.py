"""Name the sites that leave a model's density finite at none of a chain's start points."""

import warnings
from typing import Any

import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from jax import Array

from numpyro_sb.infer import sites
from numpyro_sb.infer.model import BoundModel, Position

_CAUSES = (
    "",
    "Site '{}' has a log probability that is not finite.",
    "Site '{}' has a log probability that is not finite: its data lie outside its support, or "
    "its parameters are NaN or out of range.",
    "The data observed at site '{}' contain NaN; drop or mask them.",
)


def _classify_site(site: sites.Site) -> Array:
    distribution, value = site["fn"], site["value"]
    is_valid = jnp.isfinite(distribution.log_prob(value)).all()
    if np.size(value) and not isinstance(distribution, dist.MaskedDistribution):
        is_valid &= jnp.all(distribution.support(value))
    cause = jnp.where(jnp.isnan(value).any(), 3, 2) if sites.is_data(site) else 1
    return jnp.where(is_valid, 0, cause)


def classify_sites(model: BoundModel, position: Position) -> dict[str, Array]:
    """By site, an index into the causes of a non-finite density. 0 is none."""
    with numpyro.validation_enabled(False), warnings.catch_warnings(action="ignore"):
        trace = model.trace_unconstrained(position)
        return {
            name: _classify_site(site) for name, site in trace.items() if site["type"] == "sample"
        }


def describe_causes(causes: dict[str, Any]) -> list[str]:
    """A sentence for each site that is at fault at every point that was classified."""
    return [
        _CAUSES[index].format(name) for name, each in causes.items() if (index := int(np.min(each)))
    ]
