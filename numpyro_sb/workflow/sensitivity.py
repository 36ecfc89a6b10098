"""Follow a posterior as some of its terms are raised to a range of powers."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

from numpyro_sb.infer.evidence import estimate_evidence
from numpyro_sb.infer.posterior import Posterior
from numpyro_sb.infer.progress import make_progress_bar
from numpyro_sb.infer.refit import Refit, Refitter
from numpyro_sb.infer.sites import Site
from numpyro_sb.numerics.arguments import validate_count, validate_finite, validate_random_key
from numpyro_sb.workflow.diagnosis import MIN_ESS_PER_CHAIN
from numpyro_sb.workflow.statistics import (
    Coordinates,
    flatten_by_name,
    tabulate_by_group,
)
from numpyro_sb.workflow.validation import raise_if_too_large, read_site_names

_MIN_DRAWS = 200
_LOG_EVIDENCE_TOLERANCE = 0.05


@dataclasses.dataclass(frozen=True)
class Sensitivity:
    """What `assess_sensitivity` found. `plots.sensitivity` draws it.

    Attributes:
        table: a pandas table by power. It has `log_evidence` and its error, the lowest `ess`,
            the coordinate whose mean moved most (`most_shifted`), that `shift` in the run's
            standard deviations, and any `problems`.
        summary: a pandas table of each latent coordinate's mean, sd and quantiles, by power.
        draws: by power and site, (draw, ...).
        sites: those whose terms were raised to the powers.
    """

    table: Any
    summary: Any
    draws: dict[float, dict[str, np.ndarray]]
    sites: tuple[str, ...]

    def __repr__(self) -> str:
        table = self.table.drop(columns="problems").to_string(float_format="{:.3f}".format)
        problems = [
            f"At {power:g}: {text}" for power, text in self.table["problems"].items() if text
        ]
        return "\n".join([f"Powers of {', '.join(self.sites)}", table, *problems])


def _select_sites(posterior: Posterior, sites: str | Sequence[str]) -> tuple[str, ...]:
    """A site that is itself named "prior" or "likelihood" can be selected in a list."""
    imputed, prior_factors = posterior.structure.imputed_sites, posterior.prior_factors
    parts = {
        "likelihood": [n for n in posterior.first_draw.log_likelihoods if n not in prior_factors],
        "prior": [*(n for n in posterior.example_values if n not in imputed), *prior_factors],
    }
    if isinstance(sites, str) and sites in parts:
        if not parts[sites]:
            raise ValueError(f"sites={sites!r} selects nothing: the model has no such term.")
        return tuple(parts[sites])
    available = [*parts["prior"], *parts["likelihood"]]
    return tuple(read_site_names(sites, available, "continuous or observed"))


def _read_powers(powers: Sequence[float]) -> list[float]:
    validate_finite(powers, "powers")
    values = np.asarray(powers, float)
    if values.ndim != 1 or not values.size or values.min() < 0:
        raise ValueError(f"`powers` must be a non-empty list of numbers from 0; got {powers!r}.")
    return np.unique(values).tolist()


def _estimate_min_ess(points: np.ndarray) -> float:
    """Of the ranks and the folded ranks, in two halves. ArviZ would take as long as the draws."""
    ranks = points[: len(points) // 2 * 2].argsort(0, kind="stable").argsort(0)
    statistics = np.hstack([ranks, abs(ranks - len(ranks) / 2)])
    return float(abs(effective_sample_size(statistics.reshape(2, len(ranks) // 2, -1))).min())


def assess_sensitivity(
    key: Array,
    run: MCMC,
    powers: Sequence[float] = (0.25, 0.5, 0.8, 1.0, 1.25, 2.0, 4.0),
    sites: str | Sequence[str] = "likelihood",
    *,
    num_samples: int = 1000,
    progress_bar: bool = True,
) -> Sensitivity:
    """Sample the posterior with the terms of `sites` raised to each power, and estimate its log Z.

    Below 1, a power a of the likelihood is the end of `SoftSchrodingerBridge` with
    `reference="prior"` and β = a / (1 - a). The model is compiled once. The powers are visited
    outwards from 1, each from the fit of the last. Jacobians keep the power 1, and a prior is
    not renormalised, so Z(a) = ∫ (the sites' terms)ᵃ × (the other terms).

    Args:
        run: a finished run of a model, by any kernel that samples its posterior.
        powers: from 0, which removes the terms; above 1 they count for more.
        sites: `"likelihood"`, `"prior"`, or the names of latent sites, observed sites and factors.
            `"likelihood"` includes every factor that is not a constant.
        num_samples: draws per power.
        progress_bar: show progress once the work has taken two seconds.

    Returns:
        A `Sensitivity`.

    >>> import jax, numpyro, numpyro.distributions as dist, numpyro_sb as sb
    >>> def model():
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=4.0)
    >>> mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=200)
    >>> mcmc.run(jax.random.key(0))
    >>> sensitivity = sb.assess_sensitivity(jax.random.key(1), mcmc, powers=[1, 3])
    >>> [round(float(draws["x"].mean())) for draws in sensitivity.draws.values()]
    [2, 3]
    """
    import pandas

    validate_random_key(key)
    validate_count(num_samples, "num_samples", _MIN_DRAWS)
    posterior, ordered = Posterior(run), _read_powers(powers)
    posterior.raise_for_modified_target("assess_sensitivity")
    names, layout = _select_sites(posterior, sites), posterior.structure.layout
    if layout.is_empty:
        raise ValueError("assess_sensitivity needs a model with a continuous latent site.")
    advice = f"Pass fewer than {len(ordered)} powers, or lower num_samples={num_samples}."
    raise_if_too_large("The draws", len(ordered) * num_samples * layout.dim, advice)
    baseline = Coordinates.from_sites(
        {name: posterior.samples[name] for name in posterior.get_latents()}
    )
    is_varying = baseline.find_varying()
    centre, spread = baseline.values.mean((0, 1), float), baseline.values.std((0, 1), float)

    def scale_site(site: Site, weights: Array) -> None:
        if site["name"] in names:
            site["scale"] = weights[0] * (1 if site["scale"] is None else site["scale"])

    refitter, rows, draws, coordinates = Refitter(posterior, scale_site, 1), {}, {}, {}

    def record_power(power: float, refit: Refit) -> None:
        values = posterior.constrain(refit.points[:num_samples], is_narrowed=True)
        latents = {name: values[name][None] for name in posterior.example_values}
        draws[power], coordinates[power] = flatten_by_name(values), Coordinates.from_sites(latents)
        ess = _estimate_min_ess(refit.points[:num_samples])
        evidence = estimate_evidence(refit.run, _LOG_EVIDENCE_TOLERANCE)
        problems = refit.list_problems()
        if not ess >= MIN_ESS_PER_CHAIN:
            problems.append(
                f"The ESS is only {ess:.0f} (minimum: {MIN_ESS_PER_CHAIN}). Increase "
                f"num_samples={num_samples}."
            )
        problems = problems or ([] if evidence.reliable else [evidence.notes[0]])
        offsets = coordinates[power].values.mean((0, 1), float) - centre
        shifts = np.divide(offsets, spread, np.zeros_like(offsets), where=is_varying)
        rows[power] = {
            "log_evidence": evidence.value,
            "log_evidence_se": evidence.standard_error,
            "ess": ess,
            "most_shifted": baseline.labels[abs(shifts).argmax()],
            "shift": shifts[abs(shifts).argmax()],
            "problems": " ".join(problems),
        }

    paths = [x for x in ordered if x >= 1], [x for x in reversed(ordered) if x < 1]
    first: Refit | None = None
    with make_progress_bar("assess_sensitivity", len(ordered), "power", progress_bar) as bar:
        for path in paths:
            refit = None if posterior.run else first
            for power in path:
                own_key = jax.random.fold_in(key, ordered.index(power))
                refit = refitter.refit(own_key, np.array([power]), num_samples, refit)
                first = first or refit
                record_power(power, refit)
                bar.update()
    table = pandas.DataFrame.from_dict(rows, orient="index").sort_index().rename_axis("power")
    summary = tabulate_by_group({power: coordinates[power] for power in ordered}, "power")
    return Sensitivity(table, summary, {power: draws[power] for power in ordered}, names)
