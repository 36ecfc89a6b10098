"""The evidence of a run, which is reliable only if the run passes `diagnose`."""

import dataclasses
import weakref
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_sb.adaptation.evidence import MAX_DRAWS, MAX_EVALUATIONS
from numpyro_sb.adaptation.report import DEFAULT_NUM_WARMUP
from numpyro_sb.infer.evidence import Evidence, estimate_evidence
from numpyro_sb.infer.posterior import Posterior
from numpyro_sb.infer.run import Run, SampleResult
from numpyro_sb.numerics.arguments import validate_positive
from numpyro_sb.workflow.diagnosis import MIN_DRAWS, diagnose

# Of the run that replaces another kernel's.
_MAX_CHAINS, _NUM_SAMPLES = 4, 1000


@dataclasses.dataclass
class _CacheEntry:
    last_state: Any  # changes when the MCMC runs again
    own_run: MCMC | None  # the run of this package's kernel, if the user's is of another
    problems: list[str]
    by_tolerance: dict[float | None, Evidence] = dataclasses.field(default_factory=dict)


_cache: weakref.WeakKeyDictionary[Any, _CacheEntry] = weakref.WeakKeyDictionary()


def _get_entry(run: MCMC | SampleResult) -> _CacheEntry | None:
    entry = _cache.get(run)
    return entry if entry and entry.last_state is run.last_state else None


def get_cached_evidence(run: MCMC | SampleResult) -> Evidence | None:
    """The most precise result that `log_evidence` has given for this run."""
    results = entry.by_tolerance.values() if (entry := _get_entry(run)) else ()
    return min(results, key=lambda evidence: evidence.standard_error, default=None)


def _run_own_kernel(posterior: Posterior) -> MCMC:
    """Sample the model again, from the last draws of chains that are evenly spaced in the run.

    Bridging with the other kernel's own draws would lose every mode that they miss.
    """
    kernel = posterior.get_model_kernel("log_evidence of another kernel's run")
    count = min(posterior.num_chains, _MAX_CHAINS)
    chains = np.linspace(0, posterior.num_chains - 1, count).astype(int) if count > 1 else 0
    starts = jax.tree.map(lambda x: x[chains], posterior.get_last_positions())
    mcmc = MCMC(
        kernel,
        num_warmup=DEFAULT_NUM_WARMUP,
        num_samples=_NUM_SAMPLES,
        num_chains=count,
        chain_method="vectorized",
        progress_bar=False,
    )
    args, kwargs = posterior.arguments
    mcmc.run(jax.random.key(0), *args, init_params=starts or None, **kwargs)
    return mcmc


def _make_entry(posterior: Posterior) -> _CacheEntry:
    own_run = None if posterior.run else _run_own_kernel(posterior)
    if own_run is None and posterior.num_draws < MIN_DRAWS:
        problems = [
            f"The run has {posterior.num_draws} draws per chain; checking it needs {MIN_DRAWS}."
        ]
    else:
        problems = diagnose(own_run or posterior.result).problems
    return _CacheEntry(posterior.result.last_state, own_run, problems)


def log_evidence(
    run: MCMC | SampleResult, *, tolerance: float | None = None, progress_bar: bool = True
) -> Evidence:
    """The log marginal likelihood of a finished run, with its Monte Carlo error.

    Z = E_q[π / q] is estimated by bridge sampling between warm-up's fit q and the posterior π, with
    annealing where they hardly overlap. The estimate is consistent, and is computed once for each
    tolerance. It is never `reliable` for a run that `diagnose` fails.

    Args:
        run: for a run of another kernel, such as `NUTS`, the model is first sampled with
            `SchrodingerFollmer`, starting from the run's last draws.
        tolerance: the standard error to reach. By default the work grows with the run's length.
        progress_bar: show progress once the work has taken two seconds.

    Returns:
        An `Evidence`.

    >>> import jax, numpyro_sb as sb
    >>> run = sb.sample(jax.random.key(0), lambda x: -x**2, 0.0, num_samples=1000)
    >>> round(sb.log_evidence(run, tolerance=0.005).value, 1)  # log √π
    0.6
    """
    posterior = Posterior(run)
    if tolerance is not None:
        validate_positive(tolerance, "tolerance")
        tolerance = float(tolerance)
    entry = _cache[run] = _get_entry(run) or _make_entry(posterior)
    if tolerance not in entry.by_tolerance:
        view = posterior.run or Run.from_result(entry.own_run)
        evidence = estimate_evidence(view, tolerance, progress_bar=progress_bar)
        is_reliable = evidence.reliable and not entry.problems
        if tolerance and is_reliable and evidence.standard_error > tolerance:
            raise ValueError(
                f"tolerance={tolerance:g} is out of reach: the standard error is "
                f"{evidence.standard_error:.2g}, and a chain is limited to {MAX_DRAWS:,} draws and "
                f"{MAX_EVALUATIONS:,} evaluations. Pass a larger tolerance."
            )
        notes = tuple(dict.fromkeys([*entry.problems, *evidence.notes]))
        entry.by_tolerance[tolerance] = dataclasses.replace(
            evidence, reliable=is_reliable, notes=notes
        )
    return entry.by_tolerance[tolerance]
