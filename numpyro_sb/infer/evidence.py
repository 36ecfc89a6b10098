"""The evidence of a finished run."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np

from numpyro_sb.adaptation.estimators import Estimate, estimate_pareto_k, pool_estimates
from numpyro_sb.adaptation.evidence import TARGET_ERROR, ChainEvidence, estimate_log_evidence
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.infer.chain_result import ChainResult
from numpyro_sb.infer.progress import make_progress_bar
from numpyro_sb.infer.run import Run
from numpyro_sb.mcmc.buffer import read_statistics
from numpyro_sb.mcmc.types import Move

_MAX_STANDARD_ERROR = 0.25
_MIN_OVERLAP = 20
# A chain's error is itself uncertain above this, whatever tolerance is asked for.
_MAX_CHAIN_TOLERANCE = 0.2
# An error under this multiple of the tolerance is worth another attempt, with a smaller one.
_MAX_EXCESS, _MAX_ATTEMPTS = 3.0, 3


@dataclasses.dataclass(frozen=True)
class Evidence:
    """An estimate of log Z, the log of the integral of the density that was sampled.

    Attributes:
        value: log of the chains' mean Z.
        standard_error: within chains, or between them if they disagree.
        per_chain: each chain's own log Z.
        reliable: whether the estimate of the integral can be trusted. No estimate can vouch for
            a mode that no chain found.
        notes: why it cannot, and why the integral is not the model's evidence, if so.
        is_evidence: whether the integral is a marginal likelihood, fit for a Bayes factor.
        pareto_k: the largest tail shape of the chains' weights.
        method: the estimators used.
    """

    value: float
    standard_error: float
    per_chain: np.ndarray
    reliable: bool
    notes: tuple[str, ...]
    is_evidence: bool
    pareto_k: float
    method: str

    def __repr__(self) -> str:
        verdict = self.method if self.reliable else "NOT RELIABLE"
        return "\n".join(
            [f"log Z = {self.value:.3f} ± {self.standard_error:.3f} ({verdict})", *self.notes]
        )


def _reuse_proposals(chain: ChainResult) -> ChainEvidence | None:
    """Importance sampling from every proposal that the chain drew from q, at no evaluation.

    The weights' variance is also E_π[f] / Z - 1, which the draws show if the proposals hide it.
    """
    info, offset = chain.statistics.info, chain.parameters.log_weight_offset
    count = info.move_counts[Move.INDEPENDENCE]
    if not info.proposal_weight_sum > 0:
        return None
    mean, at_draws = (
        info.proposal_weight_sum / count,
        read_statistics(chain.buffer.statistics).log_weight,
    )
    moment = max(info.proposal_square_sum / count / mean, np.exp(at_draws - offset).mean()) / mean
    estimate = Estimate(offset + np.log(mean), np.sqrt(abs(moment - 1) / count), count / moment)
    # Under π, the tail of f is one power heavier than under q.
    shape = max(estimate_pareto_k(at_draws.ravel().astype(float)), 0)
    return ChainEvidence(estimate, 1 - 1 / (1 + shape), "importance sampling")


def _estimate_chain(
    run: Run, chain: ChainResult, tolerance: float | None, on_batch: Callable[[], Any]
) -> tuple[ChainEvidence, float]:
    """The chain's estimate, and the part of its error that is the rounding of the density."""

    def notify_before(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *inputs: (on_batch(), function(*inputs))[1]

    evaluator = run.make_evaluator(chain.seed)
    evaluator.evaluate_batch = notify_before(evaluator.evaluate_batch)
    evaluator.run_batch = notify_before(evaluator.run_batch)
    # No number of draws averages this away.
    magnitude = float(np.median(abs(chain.walkers.log_density)))
    rounding = 1e-9 + 2 * evaluator.resolution * (1 + magnitude)
    state = AdaptationState(
        evaluator,
        chain.reference,
        chain.walkers,
        chain.walkers.latent,
        1.0,
        coordinate_proposal=chain.parameters.coordinate_proposal,
    )
    result = _reuse_proposals(chain) if run.target.config.is_external else None
    if not (result and result.estimate.standard_error < (tolerance or TARGET_ERROR)):
        result = estimate_log_evidence(
            state, chain.parameters.schedule, chain.buffer.position, run.num_draws, tolerance
        )
    error = np.hypot(result.estimate.standard_error, rounding)
    return result._replace(estimate=result.estimate._replace(standard_error=error)), rounding


def estimate_evidence(
    run: Run, tolerance: float | None = None, *, progress_bar: bool = False
) -> Evidence:
    """Continue each chain on a stream of its own, without changing it, and pool their estimates.

    The error is above `tolerance` only if reaching that would pass the limits on a chain's work,
    or if the chains disagree.
    """
    chain_tolerance = tolerance and min(tolerance * run.num_chains**0.5, _MAX_CHAIN_TOLERANCE)
    for _ in range(_MAX_ATTEMPTS):
        with (
            jax.enable_x64(run.target.use_x64),
            np.errstate(all="ignore"),
            make_progress_bar("log_evidence", run.num_chains, "chain", progress_bar) as bar,
        ):
            results = []
            for chain in run.chains:
                result, rounding = _estimate_chain(
                    run, chain, chain_tolerance, partial(bar.update, 0)
                )
                results.append(result)
                bar.set_postfix_str(f"log Z = {result.estimate.log_value:.2f}", refresh=False)
                bar.update()
            estimates = [each.estimate for each in results]
            value, error, agreement = pool_estimates(estimates)
        # By chance, the pooled error can exceed what the chains' own errors imply.
        if not (tolerance and chain_tolerance and tolerance < error < _MAX_EXCESS * tolerance):
            break
        chain_tolerance *= tolerance / error / _MAX_EXCESS**0.25
    per_chain, overlap = (
        np.array([each.log_value for each in estimates]),
        min(each.overlap for each in estimates),
    )
    problems = list(
        dict.fromkeys(problem for chain in run.chains for problem in chain.report.list_problems())
    )
    if not (error < _MAX_STANDARD_ERROR and overlap > _MIN_OVERLAP):
        problems.append(
            f"The standard error is {error:.2f} (limit: {_MAX_STANDARD_ERROR}), and {overlap:.0f} "
            f"weights carry the estimate (minimum: {_MIN_OVERLAP}). Increase num_samples, or "
            "reparameterize the model."
        )
    if agreement < 1e-4 and np.ptp(per_chain) > 0.1:
        problems.append(
            f"The chains' estimates differ by {np.ptp(per_chain):.2f}, far beyond their errors: "
            "some have missed part of the mass. Increase num_warmup."
        )
    caveats, method = (
        run.target.structure.caveats,
        " and ".join(sorted({each.method for each in results})),
    )
    pareto_k = max(each.pareto_k for each in results)
    return Evidence(
        value,
        float(max(error, rounding)),
        per_chain,
        not problems,
        (*problems, *caveats),
        not caveats,
        pareto_k,
        method,
    )
