"""Draws from a model: of its prior, of its enumerated sites, and of new data."""

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_sb.infer import sites
from numpyro_sb.infer.enumeration import FactorGraph
from numpyro_sb.infer.model import BoundModel, Position, Structure


def get_parameters(trace: sites.Trace) -> Position:
    """The values of the latent and deterministic sites."""
    return {
        name: site["value"]
        for name, site in trace.items()
        if sites.is_latent(site) or site["type"] == "deterministic"
    }


def trace_prior(model: BoundModel, structure: Structure, key: Array) -> sites.Trace:
    """A trace whose latents are drawn from their priors."""
    if names := [*structure.unnormalized_sites, *structure.angles]:
        raise ValueError(
            f"The prior cannot be drawn from, because that of the sites {names} is improper, "
            "masked, scaled, ordered or reparameterized as an angle."
        )
    return model.trace(lambda _: None, key)


def trace_posterior(
    model: BoundModel, structure: Structure, values: Position, key: Array
) -> sites.Trace:
    """The trace at `values`, with the enumerated sites drawn given them and the data."""
    trace = model.trace_constrained(values)
    if structure.enumeration_dim is None:
        return trace
    drawn = FactorGraph(model, structure, values).draw_variables(key)
    discrete = {name: x.reshape(jnp.shape(trace[name]["value"])) for name, x in drawn.items()}
    return model.trace_constrained(values | discrete)


def _draw_observed_sites(trace: sites.Trace, key: Array) -> Position:
    replicates = {}
    for index, (name, site) in enumerate(trace.items()):
        if sites.is_data(site):
            distribution = site["fn"]
            shape = jnp.broadcast_shapes(distribution.shape(), jnp.shape(site["value"]))
            expanded = distribution.expand(shape[: len(shape) - distribution.event_dim])
            try:
                replicates[name] = expanded.sample(jax.random.fold_in(key, index))
            except NotImplementedError:
                kind = type(sites.get_base_distribution(distribution)).__name__
                raise ValueError(
                    f"Site '{name}' has no predictive draws: {kind} does not implement `sample`."
                ) from None
    return replicates


def draw_replicates(
    model: BoundModel, inputs: dict[str, tuple[Position, Array]]
) -> dict[str, Position]:
    """For each input of latent values and a key, new data in the shape of each observed site.

    The inputs share one loop body, since a sampler such as the binomial takes seconds to compile.
    """
    stacked = jax.lax.map(
        lambda row: _draw_observed_sites(model.trace_constrained(row[0]), row[1]),
        jax.tree.map(lambda *leaves: jnp.stack(leaves), *inputs.values()),
    )
    return {
        name: {site: x[index] for site, x in stacked.items()} for index, name in enumerate(inputs)
    }
