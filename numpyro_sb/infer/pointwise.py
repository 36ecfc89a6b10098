"""A model's log density, term by term."""

import dataclasses
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro.distributions.transforms import biject_to
from numpyro.distributions.util import sum_rightmost
from numpyro.primitives import Messenger

from numpyro_sb.infer import sites
from numpyro_sb.infer.enumeration import FactorGraph
from numpyro_sb.infer.model import BoundModel, Position, Structure, unconstrain_trace
from numpyro_sb.numerics.tracing import FunctionTracer, TracedFunction


class DrawDescription(NamedTuple):
    """What a run's snapshot gives for a draw. Enumerated sites take arbitrary values in it."""

    flat: Array  # the unconstrained point
    observed: Position
    log_likelihoods: Position  # of data and factors
    masks: Position  # which entries of `log_likelihoods` count


class RowBlock(NamedTuple):
    """Sites whose rows share enumerated latents, and so have one joint log likelihood."""

    name: str
    sites: tuple[str, ...]
    batch_shape: tuple[int, ...]  # of a mask that broadcasts against each of the sites
    axis_names: tuple[str, ...]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Terms:
    """Log probabilities by site or block, unscaled and without Jacobians."""

    likelihood: Position
    prior: Position
    blocks: tuple[RowBlock, ...] = dataclasses.field(default=(), metadata={"static": True})
    # Observed sites that have no term, because an enumerated latent links their rows.
    dependent_sites: tuple[str, ...] = dataclasses.field(default=(), metadata={"static": True})


class _MaskSites(Messenger):
    """Gives each sample site, but never a Jacobian, the mask that `get_mask` returns."""

    def __init__(self, fn: Callable[..., Any], get_mask: Callable[[sites.Site], Any]) -> None:
        super().__init__(fn)
        self.get_mask = get_mask

    def process_message(self, msg: Any) -> None:
        # NumPyro adds Jacobians as observed sites of this name.
        name = msg.get("name") or ""
        is_jacobian = name.startswith("_") and name.endswith("_log_det")
        if msg["type"] == "sample" and not is_jacobian:
            msg["fn"] = msg["fn"].mask(self.get_mask(msg))


def compute_log_prior(
    model: BoundModel,
    structure: Structure,
    position: Position,
    *,
    factor_masks: Mapping[str, Any] | None = None,
    excluded_sites: Collection[str] = (),
) -> Array:
    """The latent sites' density, on unconstrained coordinates.

    Factors count as likelihood, unless `factor_masks` is true for them. `excluded_sites` keep
    only their Jacobians.
    """
    angles = zip(structure.angles, structure.angle_factors, strict=True)
    masks = {factor: angle not in excluded_sites for angle, factor in angles}
    masks |= {**(factor_masks or {}), **dict.fromkeys(excluded_sites, False)}
    prior = _MaskSites(model.model, lambda site: masks.get(site["name"], not site["is_observed"]))
    imputed = tuple(name for name in structure.imputed_sites if name not in excluded_sites)
    return BoundModel(prior, model.args, model.kwargs).compute_log_density(
        structure._replace(imputed_sites=imputed), position
    )


def _compute_log_probabilities(
    trace: sites.Trace, is_selected: Callable[[sites.Site], bool]
) -> Position:
    return {
        name: site["fn"].log_prob(site["value"])
        for name, site in trace.items()
        if is_selected(site)
    }


def _describe_draw(model: BoundModel, structure: Structure, values: Position) -> DrawDescription:
    trace = model.trace_constrained(values)
    log_likelihoods = _compute_log_probabilities(trace, sites.is_observed)
    return DrawDescription(
        structure.layout.flatten(unconstrain_trace(trace)),
        {name: jnp.asarray(site["value"]) for name, site in trace.items() if sites.is_data(site)},
        log_likelihoods,
        {
            name: sites.get_row_mask(trace[name]["fn"], jnp.shape(term))
            for name, term in log_likelihoods.items()
        },
    )


def trace_analysis_functions(
    tracer: FunctionTracer, bind_model: Callable[[], BoundModel], structure: Structure
) -> dict[str, TracedFunction]:
    """What must stay available after the model's closures or data have changed."""
    position = structure.layout.unflatten(np.zeros(structure.layout.dim))
    values = jax.eval_shape(lambda x: bind_model().constrain(structure, x), position)
    functions = {
        "describe_draw": tracer.trace(
            lambda values: _describe_draw(bind_model(), structure, values),
            {name: values[name] for name in position},
        )
    }
    if structure.unnormalized_sites and structure.factor_sites:
        functions["log_prior_with_factors"] = tracer.trace(
            lambda masks, position: compute_log_prior(
                bind_model(), structure, position, factor_masks=masks
            ),
            dict.fromkeys(structure.factor_sites, np.ones((), bool)),
            position,
        )
    return functions


def compute_entrywise_prior(trace: sites.Trace, position: Position) -> Position:
    """By site, the unconstrained log prior of each of its independent entries."""
    terms = {}
    for name, unconstrained in position.items():
        distribution, value = trace[name]["fn"], trace[name]["value"]
        while isinstance(distribution, dist.Independent):
            distribution = distribution.base_dist
        log_prior = distribution.log_prob(value)
        log_det = biject_to(distribution.support).log_abs_det_jacobian(unconstrained, value)
        terms[name] = log_prior + sum_rightmost(log_det, jnp.ndim(log_det) - jnp.ndim(log_prior))
    return terms


def _sum_out_enumerated(graph: FactorGraph, terms: Terms) -> Terms:
    """Replace the terms that read enumerated sites by their marginals, for each independent row."""
    likelihood, prior, blocks, dependent_sites = dict(terms.likelihood), dict(terms.prior), [], []
    for names in graph.list_groups():
        observed = [name for name in names if sites.is_observed(graph.trace[name])]
        latent = [name for name in names if name not in observed]
        size = max((np.size(likelihood.pop(name, ())) for name in observed), default=0)
        prior = {name: term for name, term in prior.items() if name not in names}
        plates = graph.plates[names[0]]
        plates = {x: dim for x, dim in plates.items() if all(x in graph.plates[n] for n in names)}
        is_markov = any(graph.time_axes.intersection(graph.plates[name]) for name in names)
        if is_markov or (size > 1 and not plates):
            dependent_sites += [name for name in observed if name in terms.likelihood]
            continue
        log_prior = graph.sum_out(latent, list(plates))
        if continuous := [name for name in latent if name in terms.prior]:
            prior["+".join(continuous)] = log_prior
        if observed:
            sizes = {dim: graph.sizes[name] for name, dim in plates.items()}
            batch_shape = tuple(sizes.get(dim, 1) for dim in range(min(sizes, default=0), 0))
            blocks.append(RowBlock("+".join(observed), tuple(observed), batch_shape, tuple(plates)))
            likelihood[blocks[-1].name] = graph.sum_out(names, list(plates)) - log_prior
    return Terms(likelihood, prior, tuple(blocks), tuple(dependent_sites))


def compute_terms(
    model: BoundModel, structure: Structure, values: Position, prior_factors: Collection[str]
) -> Terms:
    """The terms at the continuous sites' `values`. Other factors count as likelihood."""

    def is_prior(site: sites.Site) -> bool:
        is_parameter = sites.is_continuous(site) and site["name"] not in structure.imputed_sites
        return is_parameter or site["name"] in prior_factors

    trace = model.trace_constrained(values)
    terms = Terms(
        _compute_log_probabilities(trace, lambda x: sites.is_observed(x) and not is_prior(x)),
        _compute_log_probabilities(trace, is_prior),
    )
    if structure.enumeration_dim is None:
        return terms
    return _sum_out_enumerated(FactorGraph(model, structure, values), terms)
