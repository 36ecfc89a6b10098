"""Estimate a model's predictive density on rows that it has not seen."""

import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax import Array
from numpyro.infer import MCMC
from scipy.special import logsumexp

from numpyro_sb.adaptation.estimators import GROUP_SIZE, estimate_by_bridge, estimate_by_importance
from numpyro_sb.adaptation.report import SamplingWarning
from numpyro_sb.infer.evidence import estimate_evidence
from numpyro_sb.infer.posterior import Posterior
from numpyro_sb.infer.progress import make_progress_bar
from numpyro_sb.infer.refit import Refit, Refitter
from numpyro_sb.numerics.arguments import validate_count, validate_random_key
from numpyro_sb.workflow.row_effects import RowEffects
from numpyro_sb.workflow.rows import LikelihoodRows
from numpyro_sb.workflow.statistics import compute_statistic

_MIN_DRAWS = 100
# Above this the weights have infinite variance. The usual limit of 0.7 passes many a row whose
# true k is higher, because k is itself estimated to about ±0.15.
_MAX_PARETO_K = 0.5
# A row's estimate from draws is replaced by a ratio of evidences unless it meets both.
_MAX_ROW_ERROR, _MIN_ROW_OVERLAP = 0.15, 20


def _integrate_effects(
    rows: LikelihoodRows,
    effects: RowEffects | None,
    points: np.ndarray,
    log_likelihoods: np.ndarray,
    rng: np.random.Generator | None = None,
) -> np.ndarray:
    """Replace the columns of `log_likelihoods` that have effects, and return their indices."""
    if effects is None:
        return np.zeros(0, int)
    order = np.argsort(rows.terms)
    columns = order[np.searchsorted(rows.terms, effects.rows, sorter=order)]
    log_likelihoods[:, columns] = effects.estimate_log_likelihoods(points, rng)
    return columns


class _FoldScorer:
    """Refits the model without some rows, and gives each one's log predictive density."""

    def __init__(
        self,
        key: Array,
        posterior: Posterior,
        rows: LikelihoodRows,
        effects: RowEffects | None,
        num_samples: int,
    ) -> None:
        self._key, self._posterior, self._rows, self._effects = key, posterior, rows, effects
        self._num_samples, self._refitter = (
            num_samples,
            Refitter(posterior, rows.mask_site, rows.weight_count),
        )
        self._log_evidences: dict[bytes, float] = {}
        self._first_refit: Refit | None = None
        self.problems: list[str] = []

    def _refit(self, held_out: np.ndarray) -> Refit:
        self._key, key = jax.random.split(self._key)
        # The run's own fit is the nearest, but another kernel's run has none.
        earlier = None if self._posterior.run else self._first_refit
        refit = self._refitter.refit(
            key, self._rows.make_weights(held_out), self._num_samples, earlier
        )
        self._first_refit = self._first_refit or refit
        self.problems += refit.list_problems()
        return refit

    def _estimate_log_evidence(self, held_out: np.ndarray, refit: Refit | None = None) -> float:
        if (key := held_out.tobytes()) not in self._log_evidences:
            evidence = estimate_evidence((refit or self._refit(held_out)).run)
            self.problems += () if evidence.reliable else evidence.notes[:1]
            self._log_evidences[key] = evidence.value
        return self._log_evidences[key]

    def score_fold(
        self, held_out: np.ndarray, at_posterior: np.ndarray | None = None
    ) -> np.ndarray:
        """`at_posterior` is a single row's log likelihood at the full posterior's draws."""
        refit = self._refit(held_out)
        log_likelihoods = self._rows.evaluate(refit.points)
        if self._effects and np.isin(self._rows.terms[held_out], self._effects.rows).any():
            rng = np.random.default_rng(refit.run.chains[0].seed)
            _integrate_effects(self._rows, self._effects, refit.points, log_likelihoods, rng)
        scores = []
        for row in held_out:
            forward = np.nan_to_num(log_likelihoods[:, row], nan=-np.inf, neginf=-np.inf)
            forward = forward.reshape(-1, GROUP_SIZE)
            with np.errstate(all="ignore"):
                if at_posterior is None:
                    estimate = estimate_by_importance(forward)
                else:
                    backward = at_posterior[len(at_posterior) % GROUP_SIZE :]
                    estimate = estimate_by_bridge(forward, backward.reshape(-1, GROUP_SIZE))
            if estimate.standard_error < _MAX_ROW_ERROR and estimate.overlap > _MIN_ROW_OVERLAP:
                scores.append(estimate.log_value)
            else:  # The row moves the posterior too far for draws of one to cover the other.
                with_row = self._estimate_log_evidence(held_out[held_out != row])
                scores.append(with_row - self._estimate_log_evidence(held_out, refit))
        return np.array(scores)


def _run_psis(log_likelihoods: np.ndarray, num_chains: int) -> tuple[np.ndarray, np.ndarray]:
    """Each column's leave-one-out log density, and the Pareto k of its weights."""
    from arviz_stats.base import array_stats

    total = log_likelihoods.sum(1).reshape(num_chains, -1, 1)
    efficiency = np.nan_to_num(
        compute_statistic("ess", total, method="mean")[0] / total.size, nan=1
    )
    scores, pareto_k = np.empty((2, log_likelihoods.shape[1]))
    for row, values in enumerate(log_likelihoods.T):
        if not np.isfinite(values).all():
            scores[row], pareto_k[row] = np.nan, np.inf
        elif np.ptp(values) < 1e-6:  # ArviZ cannot fit a tail to constant weights.
            scores[row], pareto_k[row] = values.mean(), 0
        else:
            log_weights, k = array_stats.psislw(values, r_eff=np.clip(efficiency, 0.05, 1))
            scores[row] = logsumexp(log_weights + values) - logsumexp(log_weights)
            pareto_k[row] = np.nan_to_num(k)
    return scores, pareto_k


def _assign_folds(key: Array, rows: LikelihoodRows, folds: int | None, groups: Any) -> np.ndarray:
    """Each row's fold. Whole groups go, largest first, to the fold with the fewest rows."""
    import pandas

    labels = np.arange(len(rows.terms))
    if groups is not None:
        labels = pandas.factorize(rows.read_labels(groups))[0]
        if labels.min() < 0 or labels.max() < 1:
            raise ValueError(
                "`groups` must have at least 2 distinct labels, and none that is missing; it has "
                f"{labels.max() + 1}, and {np.sum(labels < 0)} rows without one."
            )
    if folds is None:
        return labels
    sizes, fold_sizes = (
        np.bincount(labels),
        np.zeros(validate_count(folds, "folds", 2, int(labels.max()) + 1)),
    )
    shuffled = np.random.default_rng(np.asarray(jax.random.key_data(key))).permutation(len(sizes))
    assignments = np.empty(len(sizes), int)
    for group in shuffled[np.argsort(-sizes[shuffled], kind="stable")]:
        assignments[group] = fold_sizes.argmin()
        fold_sizes[assignments[group]] += sizes[group]
    return assignments[labels]


def cross_validate(
    key: Array,
    run: MCMC,
    *,
    folds: int | None = None,
    groups: Any = None,
    sites: str | Sequence[str] | None = None,
    num_samples: int = 1000,
    progress_bar: bool = True,
) -> Any:
    """The expected log predictive density Σ log p(yᵢ | the other rows), for `arviz.compare`.

    By default each row is left out in turn, by Pareto-smoothed importance sampling (Vehtari,
    Gelman and Gabry 2017). Latents that affect one row alone are integrated out first. Where
    Pareto k is still above 0.5, the model is refitted without the row, from a warm start. A row
    is left out by masking its term, so the model needs no change.

    Args:
        run: a finished run of a model, by any kernel that samples its posterior.
        folds: instead, refit this many times, each without a random part of the rows.
        groups: a label for each row, in an array that broadcasts to the site's rows, or a dict of
            them by site. A group's rows are left out together, and are scored one by one. Each
            group is a fold, unless `folds` is given.
        sites: the observed sites and factors whose rows are left out. By default all but the
            scalar factors, with a warning if a factor is one of several such terms.
        num_samples: draws per refit.
        progress_bar: show the refits' progress once they have taken two seconds.

    Returns:
        ArviZ's `ELPDData`. Refitted rows have a `pareto_k` of 0, and `influence_pareto_k` is that
        of plain importance sampling. `warning` is true if a refit cannot be trusted.

    >>> import jax, numpy as np, numpyro, numpyro.distributions as dist, numpyro_sb as sb
    >>> def model(y):
    ...     numpyro.sample("y", dist.Normal(numpyro.sample("x", dist.Normal())), obs=y)
    >>> mcmc = numpyro.infer.MCMC(numpyro.infer.NUTS(model), num_warmup=200, num_samples=1000)
    >>> mcmc.run(jax.random.key(0), np.linspace(-1, 1, 20))
    >>> round(sb.cross_validate(jax.random.key(1), mcmc).elpd)
    -23
    """
    from arviz_stats.utils import ELPDDataLOO, ELPDDataLOOKFold

    fold_key, refit_key = jax.random.split(validate_random_key(key))
    validate_count(num_samples, "num_samples", _MIN_DRAWS)
    posterior = Posterior(run)
    posterior.raise_for_modified_target("cross_validate")
    if (draw_count := posterior.num_chains * posterior.num_draws) < _MIN_DRAWS:
        raise ValueError(f"cross_validate needs {_MIN_DRAWS} draws; the run has {draw_count}.")
    rows, is_loo = LikelihoodRows(posterior, sites), folds is None and groups is None
    assignments = None if is_loo else _assign_folds(fold_key, rows, folds, groups)
    points = posterior.unconstrain(posterior.get_latents()).astype(float)
    log_likelihoods = rows.evaluate(points)
    within_sample = logsumexp(log_likelihoods, 0) - np.log(draw_count)
    effects = rows.find_effects(points)

    if assignments is None:
        scores, plain_k = _run_psis(log_likelihoods, posterior.num_chains)
        pareto_k = plain_k.copy()
        if (columns := _integrate_effects(rows, effects, points, log_likelihoods)).size:
            scores[columns], pareto_k[columns] = _run_psis(
                log_likelihoods[:, columns], posterior.num_chains
            )
        held_out_sets = list(np.flatnonzero(pareto_k > _MAX_PARETO_K)[:, None])
        pareto_k[pareto_k > _MAX_PARETO_K] = 0
    else:
        scores = np.empty(len(assignments))
        held_out_sets = [
            np.flatnonzero(assignments == fold) for fold in range(assignments.max() + 1)
        ]

    problems: list[str] = []
    if held_out_sets:
        scorer = _FoldScorer(refit_key, posterior, rows, effects, num_samples)
        with make_progress_bar("cross_validate", len(held_out_sets), "refit", progress_bar) as bar:
            for held_out in held_out_sets:
                at_posterior = log_likelihoods[:, held_out[0]] if is_loo else None
                scores[held_out] = scorer.score_fold(held_out, at_posterior)
                bar.update()
        if problems := scorer.problems:
            warnings.warn(
                f"Some refits cannot be trusted. {problems[0]}", SamplingWarning, stacklevel=2
            )

    fields: dict[str, Any] = {
        "elpd": float(scores.sum()),
        "se": float(np.sqrt(len(scores) * scores.var(ddof=1))),
        "p": float(np.sum(within_sample - scores)),
        "n_samples": draw_count,
        "n_data_points": len(scores),
        "scale": "log",
        "good_k": min(1 - 1 / np.log10(draw_count), 0.7) if is_loo else None,
        "warning": bool(problems),
        "elpd_i": rows.to_data_array(scores),
        "observed": rows.get_observed(),
    }
    complexity = rows.to_data_array(within_sample - scores)
    if not is_loo:
        return ELPDDataLOOKFold(**fields, n_folds=len(held_out_sets), p_kfold_i=complexity)
    return ELPDDataLOO(
        **fields,
        pareto_k=rows.to_data_array(pareto_k),
        influence_pareto_k=rows.to_data_array(plain_k),
        p_loo_i=complexity,
    )
