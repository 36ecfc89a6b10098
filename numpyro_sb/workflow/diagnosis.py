"""Whether to trust a run."""

import dataclasses
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from numpyro.infer import MCMC
from scipy.special import fdtri

from numpyro_sb.adaptation import checks
from numpyro_sb.adaptation.reference import pull_back_draws
from numpyro_sb.adaptation.report import MAX_AUTOCORRELATION_TIME
from numpyro_sb.infer.run import Run, SampleResult
from numpyro_sb.infer.warmup import draw_start_pool, get_start_functions
from numpyro_sb.mcmc.buffer import RunningStatistics
from numpyro_sb.mcmc.types import Move
from numpyro_sb.workflow.modes import has_merged_modes
from numpyro_sb.workflow.statistics import (
    Coordinates,
    compute_r_hat_limit,
    flatten_by_name,
    summarize_coordinates,
)

MIN_DRAWS = 16
MIN_ESS_PER_CHAIN = 100
# The fraction of draws or evaluations above which a fault is reported.
_MAX_FAULT_FRACTION = 0.01


class SweepStats(NamedTuple):
    """What the sweep has done since warm-up, with one entry per chain.

    `log_h` is the plain estimate of log h at t = 0, from the sweep's draws of q.
    `acceptance_rates` has an entry for each kind of move, NaN where it was not made.
    """

    draws: np.ndarray
    log_h: np.ndarray
    acceptance_rates: dict[str, np.ndarray]
    density_evaluations: np.ndarray
    gradient_evaluations: np.ndarray
    bad_densities: np.ndarray
    bad_gradients: np.ndarray


@dataclasses.dataclass(frozen=True)
class Diagnosis:
    """What `diagnose` found.

    Attributes:
        ok: whether there are no problems.
        problems: a description of each, with what to do.
        summary: a pandas table of ArviZ's statistics for each latent coordinate.
        stats: by chain, a rough log evidence (`log_h`), each move's acceptance rate, and the counts
            of evaluations and of those that were not finite.
        modes: how many separate modes each chain found.
    """

    problems: list[str]
    summary: Any
    stats: SweepStats
    modes: np.ndarray

    @property
    def ok(self) -> bool:
        return not self.problems

    def __repr__(self) -> str:
        table = self.summary
        figures = (
            f"Largest R-hat {table['r_hat'].max():.3f}, smallest ESS "
            f"{table[['ess_bulk', 'ess_tail']].min().min():.0f}, modes found {self.modes.max()}."
        )
        verdict = "No problems found." if self.ok else "Problems:"
        return "\n".join([f"{figures} {verdict}", *(f"- {problem}" for problem in self.problems)])


def _format_num_warmup(run: Run) -> str:
    return f"num_warmup={run.chains[0].report.num_warmup:.0f}"


def _format_advice(run: Run) -> str:
    return f"Increase {_format_num_warmup(run)}, or reparameterize the model."


def _summarize_draws(run: Run) -> Any:
    """Of the latent sites, or of the deterministic ones if the run collected no other."""
    import pandas

    columns = "mean", "sd", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"
    arrays = flatten_by_name(run.get_latents(by_chain=True, strict=False)) or {
        name: x for name, x in flatten_by_name(run.samples).items() if x.dtype.kind == "f"
    }
    if arrays and not run.target.structure.layout.is_empty:
        draws = Coordinates.from_sites(arrays)
        if (draws := draws.take(draws.find_varying())).labels.size:
            return pandas.DataFrame(summarize_coordinates(draws.values), draws.labels, columns)
    return pandas.DataFrame(columns=columns, dtype=float)


def _check_convergence(run: Run, table: Any) -> Iterator[str]:
    if table.empty or not np.isfinite(table[["mean", "sd"]]).all(axis=None):
        yield "The draws are constant or not finite. The posterior may be improper."
        return
    r_hat, ess = (
        table["r_hat"].fillna(np.inf),
        table[["ess_bulk", "ess_tail"]].min(axis=1).fillna(0),
    )
    if r_hat.max() > (limit := compute_r_hat_limit(run.num_chains, run.num_draws, len(table))):
        yield (
            f"The chains disagree: R-hat is {r_hat.max():.3f} for {r_hat.idxmax()} (limit: "
            f"{limit:.3f}). {_format_advice(run)}"
        )
    if ess.min() < (minimum := MIN_ESS_PER_CHAIN * run.num_chains):
        yield (
            f"The ESS is only {ess.min():.0f} for {ess.idxmin()} (minimum: {minimum}), from "
            f"{run.num_draws} draws per chain. Increase num_samples."
        )


def _check_walkers(run: Run, totals: RunningStatistics) -> Iterator[str]:
    length = run.fitted_target.config.draws_per_walker
    stuck, divergent = (
        count.sum() / totals.draw_count.sum()
        for count in (totals.stuck_count, totals.divergent_count)
    )
    if stuck > _MAX_FAULT_FRACTION and totals.stuck_count.sum() > length:
        yield (
            f"{stuck:.1%} of walkers were stuck for {length} consecutive draws (limit: "
            f"{_MAX_FAULT_FRACTION:.0%}). {_format_advice(run)}"
        )
    if divergent > _MAX_FAULT_FRACTION:
        yield (
            f"{divergent:.1%} of draws diverged (limit: {_MAX_FAULT_FRACTION:.0%}), so a narrow "
            f"region may be missed. {_format_advice(run)}"
        )
    # Walkers are chains. The variance of their means, which is nested R-hat's, measures the
    # autocorrelation at lags that ArviZ does not see across buffers.
    positions = np.concatenate([chain.buffer.position for chain in run.chains])
    ranks = (
        positions.reshape(-1, positions.shape[-1]).argsort(0).argsort(0).reshape(positions.shape)
    )
    times = length * ranks.mean(1).var(0, ddof=1) / ranks.var((0, 1))
    f_quantile = fdtri(len(ranks) - 1, 1e6, 1 - 0.01 / len(times))
    if times.max() > (limit := max(MAX_AUTOCORRELATION_TIME, 2.5 * f_quantile)):
        yield (
            "The walkers disagree: their means imply an autocorrelation time of at least "
            f"{times.max():.0f} draws (limit: {limit:.0f}). {_format_advice(run)}"
        )


def _check_non_finite(run: Run, totals: RunningStatistics) -> Iterator[str]:
    evaluations, invalid = (
        (totals.info.value_count + totals.info.gradient_count).sum(),
        totals.info.non_finite_count.sum(),
    )
    if invalid > _MAX_FAULT_FRACTION * evaluations:
        yield (
            f"The log density was NaN or +inf at {invalid:.0f} of {evaluations:.0f} evaluations. "
            "Those points were given no mass, so the draws and Z are those of the posterior "
            "restricted to the rest. If that is not intended, constrain the sites."
        )
    fraction = max(chain.report.non_finite_gradient_fraction for chain in run.chains)
    if fraction > _MAX_FAULT_FRACTION:
        yield (
            f"The gradient was not finite at {fraction:.0%} of warm-up's draws. The draws stay "
            "exact but come more slowly. Look for a jnp.where around a sqrt or log, and guard its "
            "argument."
        )


def _check_against_density(run: Run) -> list[str]:
    config, layout, problems = run.target.config, run.target.structure.layout, []
    evaluator, references = (
        run.make_evaluator([1, *run.chains[0].seed]),
        [chain.reference for chain in run.chains],
    )
    chains = [
        evaluator.evaluate(chain.buffer.position.reshape(-1, config.dim).T.astype(float))
        for chain in run.chains
    ]
    if not all(
        np.isfinite(np.square(chain.points).sum() + chain.log_density.sum()) for chain in chains
    ):
        return [
            "The log density is not finite at some draws, once they are rounded. Call "
            "numpyro.enable_x64()."
        ]
    # With merged modes, a search would only find those again. Where calls are expensive, the
    # independent searches of several chains are enough.
    skips_search = has_merged_modes(run) or (config.is_external and run.num_chains > 1)
    seed = evaluator.rng.integers(2**32, size=2, dtype=np.uint32)
    pool = np.asarray(
        draw_start_pool(get_start_functions(run.target), config.dim, 2.0, seed, None), float
    )
    latent = [
        pull_back_draws(reference.transport, chain)
        for reference, chain in zip(references, chains, strict=True)
    ]
    missed = checks.estimate_missed_mass(
        evaluator, references, chains, latent, None if skips_search else pool
    )
    for index in np.flatnonzero(missed == 0):
        missed[index] = checks.estimate_escaping_mass(evaluator, references[index], latent[index])
    if missed.any():
        problems.append(
            f"Chains {np.flatnonzero(missed).tolist()} missed modes or tails that hold at least "
            f"{missed.max():.1%} of the mass. Increase {_format_num_warmup(run)}, or pass "
            "init_params near them."
        )
    if (
        config.has_gradient
        and (violation := checks.find_stein_violation(latent))
        and checks.is_smooth(evaluator, references[0], latent[0])
    ):
        labels = Coordinates.from_sites(
            flatten_by_name(layout.unflatten(np.zeros((1, 1, layout.dim))))
        ).labels
        problems.append(
            f"The draws violate Stein's identity for {labels[violation[0]]} by {violation[1]:.1f} "
            f"standard errors, so part of its range is missed. {_format_advice(run)}"
        )
    return problems


def _compute_sweep_stats(run: Run, totals: RunningStatistics) -> SweepStats:
    info, names = totals.info, [*(move.name.lower() for move in Move), "tempered_transition"]
    offsets = np.array([chain.parameters.log_weight_offset for chain in run.chains])
    mean_weights = info.proposal_weight_sum / info.move_counts[:, Move.INDEPENDENCE]
    return SweepStats(
        totals.draw_count,
        offsets + np.log(mean_weights * (np.nan if run.kernel.euler else 1)),
        dict(zip(names, (info.acceptance_sums / info.move_counts).T, strict=True)),
        info.value_count,
        info.gradient_count,
        info.non_finite_count,
        info.non_finite_gradient_count,
    )


def diagnose(run: MCMC | SampleResult) -> Diagnosis:
    """Check a finished run with ArviZ's R-hat and ESS, and for what those cannot see.

    The limit on R-hat allows for chance, given the numbers of chains, draws and coordinates.
    No check can show that every mode was found.

    Returns:
        A `Diagnosis`.

    >>> import jax, numpyro_sb as sb
    >>> key = jax.random.key(0)
    >>> run = sb.sample(key, lambda x: -x**2, 0.0, num_samples=1000, num_chains=2)
    >>> sb.diagnose(run).ok
    True
    """
    view = Run.from_result(run)
    if view.num_draws < MIN_DRAWS:
        raise ValueError(
            f"diagnose needs {MIN_DRAWS} draws per chain; the run has {view.num_draws}."
        )
    table = _summarize_draws(view)
    totals = jax.tree.map(lambda *x: np.stack(x), *(chain.statistics for chain in view.chains))
    problems = list(
        dict.fromkeys(problem for chain in view.chains for problem in chain.report.list_problems())
    )
    if view.kernel.euler and not view.kernel.euler.is_corrected:
        problems.append(
            "With corrected=False the Euler sampler is not corrected, so its draws are biased. "
            "Pass corrected=True."
        )
    with jax.enable_x64(view.target.use_x64), np.errstate(all="ignore"):
        if not view.target.structure.layout.is_empty:
            problems += [
                *_check_convergence(view, table),
                *_check_against_density(view),
                *_check_walkers(view, totals),
                *_check_non_finite(view, totals),
            ]
        stats = _compute_sweep_stats(view, totals)
    return Diagnosis(
        problems, table, stats, np.array([chain.report.mode_count for chain in view.chains], int)
    )
