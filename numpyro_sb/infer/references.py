"""The distribution p at which a soft-constrained bridge's uncontrolled process ends."""

import inspect
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import numpyro.distributions as dist
from jax import Array
from numpyro import handlers
from numpyro.infer import util

from numpyro_sb.infer import sites
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.model import BoundModel, Position, Structure
from numpyro_sb.infer.pointwise import compute_log_prior
from numpyro_sb.numerics.arguments import validate_finite


def _check_sites(given: dict[str, Any], values: Position) -> None:
    expected = {name: jnp.shape(value) for name, value in values.items()}
    if not given or not given.items() <= expected.items():
        raise ValueError(
            f"`reference` must have some or all of the model's latent sites, {expected}, but it "
            f"has {given}."
        )


def _check_shape(name: str, distribution: dist.Distribution, shape: tuple[int, ...]) -> None:
    """A distribution larger than its site would count the site's value several times."""
    sizes = zip(distribution.shape()[::-1], shape[::-1], strict=False)
    if len(distribution.shape()) > len(shape) or any(own not in (1, size) for own, size in sizes):
        raise ValueError(
            f"`reference` gives '{name}' a distribution of shape {distribution.shape()}, but the "
            f"site has shape {shape}."
        )


def _select_arguments(
    reference: Callable[..., Any], model: BoundModel
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The model's arguments, without those that `functools.partial` has bound to the reference."""
    if not isinstance(reference, partial):
        return (model.args, model.kwargs) if inspect.signature(reference).parameters else ((), {})
    signature = inspect.signature(reference.func)
    if not signature.parameters:
        return (), {}
    given = signature.bind_partial(*reference.args, **reference.keywords).arguments
    names = [
        name
        for name, each in signature.parameters.items()
        if each.kind <= each.POSITIONAL_OR_KEYWORD
    ]
    arguments = dict(zip(names, model.args, strict=False)) | model.kwargs
    # `*args` takes what has no name.
    args = () if names else model.args[len(reference.args) :]
    return args, {
        name: value
        for name, value in arguments.items()
        if name not in {*given, *reference.keywords}
    }


def _bind_if_model(
    reference: Callable[..., Any], model: BoundModel
) -> tuple[BoundModel, sites.Trace] | None:
    """A callable is a model if it samples when called as the model is, or with no arguments."""
    bound = BoundModel(reference, *_select_arguments(reference, model))
    with handlers.trace() as partial_trace:
        try:
            trace = bound.trace_feasible()
        except Exception:  # A density, given the model's arguments, may fail in any way.
            if partial_trace:
                raise
    return (bound, trace) if partial_trace else None


def compute_log_reference(
    reference: Any, model: BoundModel, structure: Structure, position: Position
) -> Array:
    """Another model, distributions by site, or a log density of the sites' values.

    Sites that the first two omit keep their prior, given the values of the others.
    """
    values = model.constrain(structure, position)
    values = {name: values[name] for name in position}
    given: dict[str, Any] = values
    if isinstance(reference, Mapping):
        given = {n: jnp.shape(values[n]) if n in values else "any shape" for n in reference}
        _check_sites(given, values)
        for name, shape in given.items():
            _check_shape(name, reference[name], shape)
        log_density = sum(jnp.sum(reference[name].log_prob(values[name])) for name in given)
    elif found := _bind_if_model(reference, model):
        other, trace = found
        given = {n: jnp.shape(s["value"]) for n, s in trace.items() if sites.is_latent(s)}
        _check_sites(given, values)
        own_values = {name: values[name] for name in given}
        log_density = util.log_density(other.model, other.args, other.kwargs, own_values)[0]
    else:
        try:
            log_density = reference(values)
        except KeyError as error:
            raise ValueError(
                f"`reference` asks for the site {error}; the model has {list(values)}."
            ) from error
    return log_density + compute_log_prior(model, structure, position, excluded_sites=given)


def check_reference(reference: Any, *, has_model: bool) -> None:
    is_by_site = isinstance(reference, Mapping) and all(
        isinstance(x, dist.Distribution) for x in reference.values()
    )
    if (isinstance(reference, str) and reference == "prior") or is_by_site:
        if not has_model:
            raise ValueError(
                "With `potential_fn`, `reference` must be a log density or None; got "
                f"{reference!r:.60}."
            )
    elif reference is not None and (
        not callable(reference) or isinstance(reference, dist.Distribution)
    ):
        raise ValueError(
            "`reference` must be None, 'prior', a model, a dict of distributions by site or a log "
            f"density, not {reference!r}."
        )


def flatten_start(start: Any, layout: Layout) -> Array:
    """One number, a flat vector, or values in the shape of the position."""
    if jax.tree.structure(
        start, is_leaf=lambda x: isinstance(x, list)
    ) == layout.tree and not jax.tree_util.treedef_is_leaf(layout.tree):
        leaves = layout.tree.flatten_up_to(start)
        return layout.flatten(
            [
                jnp.broadcast_to(validate_finite(x, "start"), shape)
                for x, shape in zip(leaves, layout.shapes, strict=True)
            ]
        )
    if isinstance(start, Mapping) or np.size(start) not in (1, layout.dim):
        shapes = jax.tree.unflatten(layout.tree, layout.shapes)
        raise ValueError(
            f"`start` must be a number, or match the unconstrained sites {shapes}; got "
            f"{start!r:.60}."
        )
    return jnp.broadcast_to(validate_finite(start, "start").ravel(), (layout.dim,))
