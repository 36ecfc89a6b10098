"""Compare models by their evidence."""

import itertools
import warnings
from collections.abc import Mapping
from functools import partial
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC
from scipy.special import softmax

from numpyro_sb.adaptation.report import SamplingWarning
from numpyro_sb.infer.evidence import Evidence
from numpyro_sb.infer.posterior import Posterior
from numpyro_sb.infer.run import SampleResult
from numpyro_sb.infer.sampling import sample
from numpyro_sb.numerics.arguments import validate_positive
from numpyro_sb.workflow.evidence import log_evidence
from numpyro_sb.workflow.observations import Observations, describe_difference

# A prior counts as normalised if the log of its integral is within this many errors of 0.
_PRIOR_ERROR_MULTIPLE, _PRIOR_DRAWS = 4.5, 4000


def _integrate_prior(posterior: Posterior, factors: list[str]) -> Evidence | None:
    """The integral of the latents' prior times `factors`, unless it cannot be trusted."""
    target = posterior.target
    masks = {name: np.array(name in factors) for name in target.structure.factor_sites}
    start = jax.tree.map(lambda x: x[0], posterior.get_last_positions())
    with warnings.catch_warnings(record=True, action="always", category=SamplingWarning) as caught:
        run = sample(
            jax.random.key(0),
            partial(target.functions["log_prior_with_factors"], masks),
            start,
            num_samples=_PRIOR_DRAWS,
            use_gradient=target.config.has_gradient,
            use_float64=target.use_x64,
        )
        jax.block_until_ready(run)
    if any(each.category is SamplingWarning for each in caught):  # as for an improper prior
        return None
    integral = log_evidence(run, progress_bar=False)
    return integral if integral.reliable else None


def _find_prior_factors(name: str, posterior: Posterior) -> list[str]:
    """The factors that belong to the prior. Raises unless Z is then a marginal likelihood.

    For a prior that is not normalised by itself, they are the constants and as few of the model's
    first factors as make it proper. That it then integrates to 1 is checked by sampling it.
    """
    structure = posterior.structure
    factors, detail = list(posterior.prior_factors) if posterior.has_model else [], ""
    if not structure.caveats:
        return factors
    if structure.factor_sites and len(structure.caveats) == len(structure.unnormalized_sites):
        others = [each for each in structure.factor_sites if each not in factors]
        counts = [*range(1, min(len(others), len(structure.unnormalized_sites)) + 1)]
        if factors:  # Constants alone seldom make a flat prior proper, and a failure is slow.
            counts.insert(len(counts) if structure.has_flat_prior else 0, 0)
        for candidate in (factors + others[:count] for count in counts):
            if integral := _integrate_prior(posterior, candidate):
                if abs(integral.value) < _PRIOR_ERROR_MULTIPLE * integral.standard_error:
                    return candidate
                detail = (
                    f" With the factors {candidate}, the log of the prior's integral is "
                    f"{integral.value:.3f} ± {integral.standard_error:.3f}, and not 0."
                )
                break
    raise ValueError(
        f"The Z of {name!r} has no meaning as evidence. {' '.join(structure.caveats)}{detail}"
    )


def _read_log_odds(prior_odds: Mapping[str, float] | None, names: list[str]) -> dict[str, float]:
    if prior_odds is None:
        return dict.fromkeys(names, 0.0)
    if not isinstance(prior_odds, Mapping) or set(prior_odds) != set(names):
        raise ValueError(
            f"`prior_odds` must be a dict with a number for each of {names}; got {prior_odds!r}."
        )
    for name, odds in prior_odds.items():
        validate_positive(odds, f"prior_odds[{name!r}]")
    return {name: float(np.log(float(odds))) for name, odds in prior_odds.items()}


def compare_models(
    runs: Mapping[str, MCMC | SampleResult],
    *,
    prior_odds: Mapping[str, float] | None = None,
    tolerance: float | None = None,
) -> Any:
    """A pandas table of log Bayes factors and posterior probabilities, the most probable first.

    P(model) ∝ prior odds × Z. Bayes factors are against the first model, and errors are Monte
    Carlo errors. Runs of different data are refused, as is a run whose Z is unreliable or is not
    a marginal likelihood. An improper or ordered prior is accepted if the factors of the model
    normalise it, which is checked.

    Args:
        runs: finished runs of any kernel, by name.
        prior_odds: by name, a positive number in proportion to the model's prior probability.
        tolerance: the standard error of each log Z, as in `log_evidence`.

    >>> import jax, numpyro_sb as sb
    >>> key = jax.random.key(0)
    >>> narrow = sb.sample(key, lambda x: -x**2, 0.0, num_samples=1000)
    >>> wide = sb.sample(key, lambda x: -x**2 / 9, 0.0, num_samples=1000)
    >>> table = sb.compare_models({"narrow": narrow, "wide": wide})
    >>> table["probability"].round(2).to_dict()
    {'wide': 0.75, 'narrow': 0.25}
    """
    import pandas

    if not isinstance(runs, Mapping) or len(runs) < 2:
        actual = list(runs) if isinstance(runs, Mapping) else type(runs).__name__
        raise ValueError(f"`runs` must be a dict of at least two finished runs; got {actual}.")
    log_odds, observations = _read_log_odds(prior_odds, list(runs)), {}
    for name, run in runs.items():
        posterior = Posterior(run)
        if posterior.run is None:
            posterior.get_model_kernel("compare_models of another kernel's run")
        factors = _find_prior_factors(name, posterior)
        if posterior.has_model:
            observations[name] = Observations.from_posterior(posterior, factors)
    for first, second in itertools.combinations(observations, 2):
        if difference := describe_difference(observations[first], observations[second]):
            raise ValueError(
                f"{first!r} and {second!r} observed different data, so their evidences cannot be "
                f"compared: {difference}. To model a transformed response, observe the original "
                "with a transformed distribution, such as LogNormal."
            )
    evidences = {name: log_evidence(run, tolerance=tolerance) for name, run in runs.items()}
    for name, evidence in evidences.items():
        if not evidence.reliable:
            raise ValueError(f"The Z of {name!r} is not reliable. {' '.join(evidence.notes)}")
    names = sorted(runs, key=lambda name: -evidences[name].value - log_odds[name])
    value, error, log_prior = np.transpose(
        [(evidences[name].value, evidences[name].standard_error, log_odds[name]) for name in names]
    )
    probability = softmax(value + log_prior)
    jacobian = np.diag(probability) - np.outer(probability, probability)
    columns = {
        "log_evidence": value,
        "log_evidence_se": error,
        "log_bayes_factor": value - value[0],
        "log_bayes_factor_se": np.append(0.0, np.hypot(error[1:], error[0])),
        "probability": probability,
        "probability_se": np.linalg.norm(jacobian * error, axis=1),
    }
    return pandas.DataFrame(columns, pandas.Index(names, name="model"))
