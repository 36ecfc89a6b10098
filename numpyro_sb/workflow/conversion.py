"""A run as ArviZ data."""

import math
import warnings
from collections.abc import Callable, Collection
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC

from numpyro_sb.infer import predictive
from numpyro_sb.infer.chain_result import fetch_arrays
from numpyro_sb.infer.model import BoundModel, Position, find_dependent_outputs
from numpyro_sb.infer.pointwise import compute_terms
from numpyro_sb.infer.posterior import ModelChangedError, Posterior
from numpyro_sb.infer.run import SampleResult
from numpyro_sb.infer.sites import Trace, is_latent
from numpyro_sb.numerics.arguments import validate_random_key
from numpyro_sb.workflow.datasets import DatasetBuilder
from numpyro_sb.workflow.evidence import get_cached_evidence, log_evidence
from numpyro_sb.workflow.statistics import flatten_by_name
from numpyro_sb.workflow.validation import raise_if_too_large

_STAT_NAMES = {"potential_energy": "lp", "accept_prob": "acceptance_rate", "num_steps": "n_steps"}

type Groups = dict[str, dict[str, Any]]


def _emit_warning(message: str) -> None:
    warnings.warn(message, skip_file_prefixes=(__file__.removesuffix(".py"),), stacklevel=1)


def _get_inputs(posterior: Posterior) -> Position:
    """The collected draws. Deterministic sites replace latents that were left out."""
    if not posterior.missing_sites:
        return posterior.get_latents()
    samples = posterior.get_flat_samples()
    return {n: x for n, x in samples.items() if isinstance(x, np.ndarray) and x.dtype.kind == "f"}


def _evaluate_groups(
    posterior: Posterior, function: Callable[[Position, Any], Groups], inputs: Position
) -> Groups:
    """`function(values, index)` at every draw, without the outputs that need a missing site."""
    count = posterior.num_chains * posterior.num_draws
    example = {name: np.zeros(x.shape[1:]) for name, x in inputs.items()}, np.zeros(())
    missing = {name: posterior.example_values[name] for name in posterior.missing_sites}
    with jax.enable_x64(posterior.target.use_x64):
        shapes = jax.eval_shape(lambda x, index: function(x | missing, index), *example)
        is_omitted = jax.tree.map(lambda _: False, shapes)
        if missing:
            is_omitted = find_dependent_outputs(
                lambda x: function(example[0] | x, example[1]), missing
            )
    omitted = {
        group: {name for name, flags in own.items() if any(jax.tree.leaves(flags))}
        for group, own in is_omitted.items()
    }
    for group, own in shapes.items():
        size = count * sum(math.prod(x.shape) for x in jax.tree.leaves(own))
        raise_if_too_large(f"The {group} group", size, f"Pass {group}=False, or thin the run.")
        if omitted[group]:
            _emit_warning(
                f"The {group} group omits {sorted(omitted[group])}: the run did not collect the "
                f"sites {list(missing)}."
            )

    def compute_groups(row: tuple[Position, Array]) -> Groups:
        return {
            group: {name: x for name, x in own.items() if name not in omitted[group]}
            for group, own in function(row[0] | missing, row[1]).items()
        }

    flat = posterior.vectorize(compute_groups, example)(
        (inputs, np.arange(count)), is_narrowed=True
    )
    leading = posterior.num_chains, posterior.num_draws
    return {
        group: {name: x.reshape(*leading, *x.shape[1:]) for name, x in flatten_by_name(own).items()}
        for group, own in flat.items()
    }


def _compute_model_groups(
    posterior: Posterior, requested: Collection[str], key: Array, block_axes: dict[str, Any]
) -> Groups:
    """The `requested` groups, from a new trace of the model. It fills `block_axes`."""
    structure, prior_factors = posterior.structure, posterior.prior_factors
    inputs = _get_inputs(posterior)
    dependent_sites: set[str] = set()

    def select_inputs(trace: Trace) -> Position:
        return {name: x["value"] for name, x in trace.items() if is_latent(x) or name in inputs}

    def compute_groups(model: BoundModel, values: Position, index: Array) -> Groups:
        groups: Groups = {}
        sources: dict[str, tuple[Position, Array]] = {}
        keys = jax.random.split(jax.random.fold_in(key, index.astype(np.uint32)), 4)
        if {"log_likelihood", "log_prior"} & {*requested}:
            terms = compute_terms(model, structure, values, prior_factors)
            groups |= {"log_likelihood": terms.likelihood, "log_prior": terms.prior}
            block_axes.update({block.name: block.axis_names for block in terms.blocks})
            dependent_sites.update(terms.dependent_sites)
        if {"enumerated", "posterior_predictive"} & {*requested}:
            trace = predictive.trace_posterior(model, structure, values, keys[0])
            parameters = predictive.get_parameters(trace)
            known = {*posterior.samples, *posterior.missing_sites}
            groups["enumerated"] = {name: x for name, x in parameters.items() if name not in known}
            sources["posterior_predictive"] = select_inputs(trace), keys[1]
        if {"prior", "prior_predictive"} & {*requested}:
            trace = predictive.trace_prior(model, structure, keys[2])
            groups["prior"] = predictive.get_parameters(trace)
            sources["prior_predictive"] = select_inputs(trace), keys[3]
        sources = {name: source for name, source in sources.items() if name in requested}
        # In a shared loop, the prior's replicates would appear to read the missing sites too.
        if posterior.missing_sites:
            for name, source in sources.items():
                groups |= predictive.draw_replicates(model, {name: source})
        elif sources:
            groups |= predictive.draw_replicates(model, sources)
        return {name: groups[name] for name in requested}

    example = posterior.example_values | {name: np.zeros(x.shape[1:]) for name, x in inputs.items()}
    traced = posterior.trace(compute_groups, example, np.zeros(()))
    if dependent_sites and "log_likelihood" in requested:
        _emit_warning(
            f"The log_likelihood group omits {sorted(dependent_sites)}, whose rows share "
            "enumerated latents. Pass log_likelihood=False."
        )
    return _evaluate_groups(posterior, traced, inputs)


def _compute_snapshot_groups(posterior: Posterior) -> Groups:
    """The log likelihood from the run's snapshot, which later changes to the model cannot reach."""

    def compute_groups(excluded: Collection[str], values: Position, _: Array) -> Groups:
        terms = posterior.describe_draw(values).log_likelihoods
        return {"log_likelihood": {name: x for name, x in terms.items() if name not in excluded}}

    function = partial(compute_groups, posterior.prior_factors)
    return _evaluate_groups(posterior, function, posterior.get_latents())


def _compute_groups(
    posterior: Posterior, requested: set[str], key: Array, block_axes: dict[str, Any]
) -> Groups:
    observed = posterior.first_draw.observed
    groups: Groups = {
        "observed_data": {
            name: x.astype(jax.dtypes.canonicalize_dtype(x.dtype)) for name, x in observed.items()
        }
    }
    if "log_likelihood" in requested:
        if posterior.structure.enumeration_dim is None and not posterior.missing_sites:
            groups |= _compute_snapshot_groups(posterior)
            requested = requested - {"log_likelihood"}
        elif not posterior.is_model_unchanged:
            _emit_warning(f"The log_likelihood group is omitted. {ModelChangedError()}")
            requested = requested - {"log_likelihood"}
    if requested:
        groups |= _compute_model_groups(posterior, sorted(requested), key, block_axes)
    return groups


def to_arviz(
    run: MCMC | SampleResult,
    *,
    dims: dict[str, str | list[str]] | None = None,
    coords: dict[str, Any] | None = None,
    log_likelihood: bool = True,
    evidence: bool | None = None,
    log_prior: bool = False,
    prior: bool = False,
    prior_predictive: bool = False,
    posterior_predictive: bool = False,
    enumerated: bool = False,
    key: Array | None = None,
) -> Any:
    """A finished run of any kernel, as the `xarray.DataTree` that ArviZ takes.

    It has the posterior, the sample stats and, for a model, the observed data. Axes take the names
    of their plates and `event_dims`. A name that netCDF or ArviZ cannot hold is altered, and the
    variable's `site` attribute gives the original.

    Args:
        dims: by site, the names of its axes.
        coords: by axis, its labels.
        log_likelihood: add the pointwise log likelihood of the observed sites and the factors,
            with enumerated sites summed out. `arviz.loo` needs it.
        evidence: call `log_evidence`, and store the result in the sample stats' attributes. By
            default it is stored only if it has already been computed.
        log_prior: add the log prior of each latent site, which `arviz.psense_summary` needs.
        prior: add draws from the prior.
        prior_predictive: add data drawn at those draws.
        posterior_predictive: add data drawn at the posterior's draws, which `arviz.loo_pit` needs.
        enumerated: add to the posterior draws of the enumerated sites, and of the deterministic
            sites that read them.
        key: the random key of the last four; by default `jax.random.key(0)`.

    >>> import jax, numpyro_sb as sb
    >>> run = sb.sample(jax.random.key(0), lambda x: -x**2, 0.0, num_samples=100)
    >>> sb.to_arviz(run).posterior["x"].shape
    (1, 100)
    """
    import xarray

    posterior, key = Posterior(run), jax.random.key(0) if key is None else validate_random_key(key)
    options = {
        "log_likelihood": log_likelihood and posterior.has_model,
        "log_prior": log_prior,
        "prior": prior,
        "prior_predictive": prior_predictive,
        "posterior_predictive": posterior_predictive,
        "enumerated": enumerated,
    }
    requested = {name for name, is_requested in options.items() if is_requested}
    stats = flatten_by_name(fetch_arrays(run.get_extra_fields(group_by_chain=True)))
    groups: Groups = {
        "posterior": flatten_by_name(posterior.samples),
        "sample_stats": {
            _STAT_NAMES.get(name, name): -x if name == "potential_energy" else x
            for name, x in stats.items()
        },
    }
    axes: dict[str, Any] = {}
    block_axes: dict[str, Any] = {}
    if posterior.has_model or requested:
        posterior.get_model_kernel(f"to_arviz with {sorted(requested)}")
        axes |= dict(posterior.structure.axis_names)
        groups |= _compute_groups(posterior, requested, key, block_axes)
        groups["posterior"] |= groups.pop("enumerated", {})
    names = {name for group in groups.values() for name in group}
    if unknown := set(dims or ()) - names:
        raise ValueError(f"`dims` names sites that the run does not have: {sorted(unknown)}.")
    given = {name: [own] if isinstance(own, str) else own for name, own in (dims or {}).items()}
    builder = DatasetBuilder(names, coords or {})
    datasets = {}
    for group, arrays in groups.items():
        own_axes = axes | (block_axes if group == "log_likelihood" else {}) | given
        if arrays or group == "sample_stats":
            datasets[group] = builder.build_dataset(
                arrays, own_axes, has_sample_axes=group != "observed_data"
            )
    estimate = (
        log_evidence(run) if evidence else get_cached_evidence(run) if evidence is None else None
    )
    if estimate:
        datasets["sample_stats"].attrs |= {
            "log_evidence": estimate.value,
            "log_evidence_standard_error": estimate.standard_error,
            "log_evidence_per_chain": estimate.per_chain,
            "log_evidence_reliable": int(estimate.reliable),
            "log_evidence_notes": " ".join(estimate.notes),
        }
    return xarray.DataTree.from_dict(datasets)
