"""Run this sampler and others on one model, and compare their results."""

import dataclasses
import html
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy
from jax import Array
from numpyro.infer import NUTS, init_to_sample
from numpyro.infer.mcmc import MCMCKernel

from numpyro_sb.infer.follmer import SchrodingerFollmer
from numpyro_sb.infer.kernel import FollmerKernel
from numpyro_sb.infer.model import BoundModel, Structure, unconstrain_trace
from numpyro_sb.infer.pointwise import compute_log_prior
from numpyro_sb.infer.target import Arguments
from numpyro_sb.numerics.arguments import validate_count, validate_random_key
from numpyro_sb.numerics.heat import log_heat_kernel
from numpyro_sb.workflow.baselines import (
    InitialDistribution,
    SamplerResult,
    SamplingTask,
    run_blackjax_nuts,
    run_blackjax_smc,
    run_kernel,
)
from numpyro_sb.workflow.statistics import (
    Coordinates,
    compute_r_hat_limit,
    compute_statistic,
    flatten_by_name,
    summarize_coordinates,
)

SAMPLER_NAME = "numpyro_sb"
_BUILTIN_BASELINES = "nuts", "nuts_dense", "blackjax_nuts", "blackjax_smc"
_START_ATTEMPTS = 100  # per chain, as in NumPyro
_FORMATS = {"compile_s": ".1f", "warmup_s": ".2f", "sampling_s": ".3f", "r_hat": ".3f"}


@dataclasses.dataclass(frozen=True)
class Comparison:
    """What `compare` found.

    Attributes:
        table: a pandas table, one row per sampler. ESS and R-hat are the worst coordinate's, and
            ESS per second leaves out compilation and warm-up. `disagrees` names the sites whose
            median or tails differ from this sampler's beyond Monte Carlo error.
        draws: by sampler and site, (chain, draw, ...).
        verdict: which sampler suits the model, in words.
    """

    table: Any
    draws: dict[str, dict[str, np.ndarray]]
    verdict: str

    def _format_cells(self) -> Any:
        def format_cell(column: str, value: Any) -> str:
            if isinstance(value, str):
                return value or "-"
            return "-" if np.isnan(value) else format(value, _FORMATS.get(column, ",.0f"))

        return self.table.apply(lambda column: column.map(partial(format_cell, column.name))).T

    def __repr__(self) -> str:
        return f"{self._format_cells().to_string(max_colwidth=30)}\n{self.verdict}"

    def _repr_html_(self) -> str:
        return f"{self._format_cells().to_html()}<p>{html.escape(self.verdict)}</p>"


def choose_initial_distribution(
    model: BoundModel, structure: Structure, scale: float = 10.0
) -> InitialDistribution:
    """The prior, or N(0, scale² I) on the unconstrained coordinates if that is not normalised."""
    layout = structure.layout
    if structure.unnormalized_sites or structure.angles or structure.imputed_sites:
        return InitialDistribution(
            lambda key: scale * jax.random.normal(key, (layout.dim,)),
            lambda x: log_heat_kernel(x, scale**2),
        )
    return InitialDistribution(
        lambda key: layout.flatten(model.draw_initial(key, init_to_sample)),
        lambda x: compute_log_prior(model, structure, layout.unflatten(x)),
    )


def _find_starts(
    key: Array, log_density: Callable[[Array], Array], fallbacks: Array, *, has_gradient: bool
) -> Array:
    """As in `MCMC`, the first points of (-2, 2) at which the density and its gradient are finite.

    A chain for which there is none starts at its row of `fallbacks`.
    """

    def is_valid(point: Array) -> Array:
        if not has_gradient:
            return jnp.isfinite(log_density(point))
        try:
            value, gradient = jax.value_and_grad(log_density)(point)
        except ValueError:  # Only forward mode can differentiate a while loop.
            value, gradient = log_density(point), jax.jacfwd(log_density)(point)
        return jnp.isfinite(value) & jnp.isfinite(gradient).all()

    chain_count, dim = fallbacks.shape
    points = jax.random.uniform(key, (_START_ATTEMPTS * chain_count, dim), minval=-2, maxval=2)
    are_valid = jax.lax.map(is_valid, points)
    first = jnp.argsort(~are_valid)[:chain_count]
    return jnp.where(are_valid[first, None], points[first], fallbacks)


def _name_baselines(baselines: Any, *, has_modified_target: bool) -> dict[str, Any]:
    def get_name(baseline: Any) -> str:
        factory = getattr(baseline, "func", baseline)
        return (
            baseline
            if isinstance(baseline, str)
            else getattr(factory, "__name__", type(factory).__name__)
        )

    if not isinstance(baselines, Mapping):
        listed = baselines if isinstance(baselines, list | tuple) else [baselines]
        baselines = {get_name(baseline): baseline for baseline in listed}
        if len(baselines) < len(listed):
            raise ValueError(
                f"`baselines` has duplicate names, {list(map(get_name, listed))}. Pass a dict of "
                "them by name."
            )
    for name, baseline in baselines.items():
        if name == SAMPLER_NAME:
            raise ValueError(f"`baselines` cannot use the name {name!r}, which is this sampler's.")
        if not (
            baseline in _BUILTIN_BASELINES or callable(baseline) or isinstance(baseline, MCMCKernel)
        ):
            raise ValueError(
                f"Baseline {name!r} must be one of {_BUILTIN_BASELINES}, a NumPyro kernel, or its "
                f"class; got {baseline!r:.60}."
            )
        if has_modified_target and isinstance(baseline, MCMCKernel):
            raise ValueError(
                f"Baseline {name!r} has its own target, not the softened one; pass its class."
            )
    return dict(baselines)


def _run_baseline(
    key: Array, baseline: Any, task: SamplingTask, model: BoundModel, structure: Structure
) -> SamplerResult:
    if isinstance(baseline, MCMCKernel):
        return run_kernel(key, baseline, task, (model.args, model.kwargs))
    if baseline == "blackjax_nuts":
        result = run_blackjax_nuts(key, task)
    elif baseline == "blackjax_smc":
        result = run_blackjax_smc(key, task, choose_initial_distribution(model, structure))
    else:
        make_kernel = (
            partial(NUTS, dense_mass=baseline == "nuts_dense")
            if baseline in _BUILTIN_BASELINES
            else baseline
        )
        result = run_kernel(key, make_kernel(potential_fn=lambda x: -task.log_density(x)), task)
    constrain = jax.jit(
        jax.vmap(lambda x: model.constrain(structure, structure.layout.unflatten(x)))
    )
    result.draws = [constrain(chain) for chain in result.draws]
    return result


def _list_disagreements(reference_draws: Coordinates, baseline_draws: Coordinates) -> str:
    """Sites at which the fraction of draws beyond a common quantile differs."""
    both = np.concatenate([reference_draws.values, baseline_draws.values])
    low, middle, high = np.quantile(both, [0.1, 0.5, 0.9], axis=(0, 1))
    fractions, errors = [], []
    for x in (reference_draws.values, baseline_draws.values):
        events = 1.0 * np.concatenate([x < low, x < middle, x > high], -1)
        fractions.append(events.mean((0, 1)))
        errors.append(
            1 / np.nan_to_num(compute_statistic("ess", events, method="mean"), nan=x[..., 0].size)
        )
    variance = np.repeat([0.09, 0.25, 0.09], len(low)) * sum(errors)
    differs = np.abs(fractions[0] - fractions[1]) > scipy.stats.norm.isf(
        0.0005 / len(variance)
    ) * np.sqrt(variance)
    return ", ".join(dict.fromkeys(np.tile(reference_draws.sites, 3)[differs]))


def _make_row(
    result: SamplerResult, draws: Coordinates, reference_draws: Coordinates
) -> dict[str, Any]:
    summary = summarize_coordinates(draws.values)
    bulk, tail = (np.nan_to_num(summary[name]).min() for name in ("ess_bulk", "ess_tail"))
    return {f"{phase}_s": seconds for phase, seconds in result.seconds.items()} | {
        "evaluations": result.evaluations,
        "ess_bulk": bulk,
        "ess_tail": tail,
        "ess_per_s": min(bulk, tail) / result.seconds["sampling"],
        "r_hat": np.nan_to_num(summary["r_hat"], nan=np.inf).max(),
        "divergences": result.divergences,
        "disagrees": ""
        if draws is reference_draws
        else _list_disagreements(reference_draws, draws),
    }


def _format_verdict(table: Any, r_hat_limit: float) -> str:
    converged = table[table["r_hat"] <= r_hat_limit]
    sentences = [f"{name} did not converge." for name in table.index.difference(converged.index)]
    total = converged[["compile_s", "warmup_s", "sampling_s"]].sum(axis=1)
    rates = {
        "per second of sampling": converged["ess_per_s"],
        "over the whole run": converged["ess_per_s"] * converged["sampling_s"] / total,
    }
    for measure, rate in rates.items() if len(converged) > 1 else ():
        best, second = rate.nlargest(2).index
        sentences.append(
            f"{best} wins {measure}, with {rate[best] / rate[second]:.1f} times "
            f"the ESS of {second}."
        )
    sentences += [
        f"{name} disagrees with {SAMPLER_NAME} at {sites}."
        for name, sites in table["disagrees"].items()
        if sites
    ]
    return " ".join(sentences)


def compare(
    key: Array,
    model: Callable[..., Any] | FollmerKernel,
    *args: Any,
    baselines: Sequence[Any] | Mapping[str, Any] = ("nuts", "nuts_dense"),
    num_warmup: int = 1000,
    num_samples: int = 1000,
    num_chains: int = 4,
    **kwargs: Any,
) -> Comparison:
    """Run this sampler and the baselines on `model(*args, **kwargs)`, one chain after another.

    Args:
        model: a model, or one of this package's kernels of a model. Given a
            `SoftSchrodingerBridge`, the baselines sample the same softened target.
        baselines: a list, or a dict by name, of `"nuts"`, `"nuts_dense"`, `"blackjax_nuts"`,
            `"blackjax_smc"`, NumPyro kernels, or their classes, bare or in a `functools.partial`.

    Returns:
        A `Comparison`.

    >>> import jax, numpyro, numpyro.distributions as dist, numpyro_sb as sb
    >>> def model():
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=4.0)
    >>> comparison = sb.compare(jax.random.key(0), model, baselines=["nuts"], num_chains=1)
    >>> list(comparison.table.index)
    ['numpyro_sb', 'nuts']
    """
    import pandas

    validate_random_key(key)
    kernel = model if isinstance(model, FollmerKernel) else SchrodingerFollmer(model)
    if kernel.model is None:
        raise ValueError("compare needs a kernel of a model, not of a potential_fn.")
    validate_count(num_warmup, "num_warmup")
    validate_count(num_samples, "num_samples", 16)
    validate_count(num_chains, "num_chains")
    named_baselines = _name_baselines(
        baselines, has_modified_target=not isinstance(kernel, SchrodingerFollmer)
    )
    arguments: Arguments = args, kwargs
    structure, keys = (
        kernel.structure(arguments, None),
        jax.random.split(key, len(named_baselines) + 2),
    )
    log_density, bound = partial(kernel.log_density, structure, arguments), kernel.bind(arguments)
    unused_starts = jnp.zeros((num_chains, structure.layout.dim))
    task = SamplingTask(log_density, unused_starts, num_warmup, num_samples)
    results = {SAMPLER_NAME: run_kernel(keys[1], kernel, task, arguments)}
    last_draws = jax.tree.map(
        lambda *chains: jnp.stack([x[-1] for x in chains]), *results[SAMPLER_NAME].draws
    )
    fallbacks = jax.vmap(
        lambda values: structure.layout.flatten(unconstrain_trace(bound.trace_constrained(values))),
        axis_size=num_chains,
    )(last_draws)
    has_gradient = kernel.trace_target(arguments).config.has_gradient
    task = task._replace(
        starts=_find_starts(keys[0], log_density, fallbacks, has_gradient=has_gradient)
    )
    for own_key, (name, baseline) in zip(keys[2:], named_baselines.items(), strict=True):
        results[name] = _run_baseline(own_key, baseline, task, bound, structure)

    latent = structure.layout.unflatten(np.zeros(structure.layout.dim))
    draws = {
        name: flatten_by_name(
            {site: np.stack([chain[site] for chain in result.draws]) for site in latent}
        )
        for name, result in results.items()
    }
    varying = Coordinates.from_sites(draws[SAMPLER_NAME]).find_varying()
    flat = {name: Coordinates.from_sites(own).take(varying) for name, own in draws.items()}
    rows = {
        name: _make_row(result, flat[name], flat[SAMPLER_NAME]) for name, result in results.items()
    }
    table = pandas.DataFrame.from_dict(rows, orient="index")
    return Comparison(
        table, draws, _format_verdict(table, compute_r_hat_limit(*flat[SAMPLER_NAME].values.shape))
    )
