"""The workflow's errors against closed forms, and its CPU time beside doing the same with NUTS.

Every timed call starts with nothing compiled. A fit is four chains of 1,000 draws, and a refit or
a power is one.
"""

import argparse
import sys
import time
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS, Predictive
from scipy import stats

import numpyro_sb as sb

sys.path.insert(0, str(Path(__file__).parents[1]))
import school_districts

KEY = jax.random.key(0)
POWERS = np.geomspace(0.25, 4, 10)
# NUTS's time for more refits than this is extrapolated from that of the last ones.
TIMED_REFIT_COUNT = 4
MODELS = {"small": school_districts.binomial, "large": school_districts.district_effects}


def measure_seconds(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    start = time.process_time()
    result = function(*args, **kwargs)
    return result, time.process_time() - start


def measure_cold(function: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Any, float]:
    jax.clear_caches()
    return measure_seconds(function, *args, **kwargs)


def make_mcmc(kernel: Any, num_chains: int, **options: Any) -> MCMC:
    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": num_chains}
    mcmc = MCMC(kernel, chain_method="sequential", **sizes, **options)
    mcmc.progress_bar = True  # With the bar on, MCMC compiles once for all chains and runs.
    return mcmc


def run_mcmc(mcmc: MCMC, *arguments: Any) -> MCMC:
    mcmc.run(KEY, *arguments)
    jax.block_until_ready(mcmc.get_samples())
    return mcmc


def time_nuts_refits(model: Callable[..., None], arguments: tuple[Any, ...]) -> tuple[float, float]:
    """The first run, and a later one. The weights are an argument, so only the first compiles."""

    def weighted_model(weights: jax.Array) -> None:
        def scale_data(site: dict[str, Any]) -> None:
            if site["name"] == "above":
                site["scale"] = weights

        handler = numpyro.primitives.Messenger(model)
        handler.process_message = scale_data
        handler(*arguments)

    jax.clear_caches()
    mcmc, rows = make_mcmc(NUTS(weighted_model), 1, jit_model_args=True), np.arange(303)
    seconds = [
        measure_seconds(run_mcmc, mcmc, 1.0 * (rows != row))[1] for row in range(TIMED_REFIT_COUNT)
    ]
    return seconds[0], float(np.mean(seconds[1:]))


def convert_with_numpyro(mcmc: MCMC, arguments: tuple[Any, ...]) -> Any:
    model = numpyro.handlers.uncondition(mcmc.sampler.model)
    prior = Predictive(model, num_samples=4000)(KEY, *arguments)
    replicates = Predictive(model, mcmc.get_samples())(KEY, *arguments)
    return az.from_numpyro(mcmc, prior=prior, posterior_predictive=replicates, log_likelihood=True)


def report_times(name: str) -> None:
    model, arguments = MODELS[name], school_districts.load_districts()

    def report(task: str, seconds: float, nuts_seconds: float = np.nan, note: str = "") -> None:
        print(f"{name:6}{task:34}{seconds:7.1f}{nuts_seconds:8.1f}  {note}", flush=True)

    nuts, nuts_seconds = measure_cold(run_mcmc, make_mcmc(NUTS(model), 4), *arguments)
    first, later = time_nuts_refits(model, arguments)
    _, single = measure_cold(run_mcmc, make_mcmc(sb.SchrodingerFollmer(model), 1), *arguments)
    report("one chain", single, first)
    run, fit = measure_cold(run_mcmc, make_mcmc(sb.SchrodingerFollmer(model), 4), *arguments)
    report("fit", fit, nuts_seconds)

    groups = dict.fromkeys(["prior", "prior_predictive", "posterior_predictive"], True)
    report("to_arviz", measure_cold(sb.to_arviz, run)[1])
    data, nuts_seconds = measure_cold(convert_with_numpyro, nuts, arguments)
    report("to_arviz, predictive", measure_cold(sb.to_arviz, run, **groups)[1], nuts_seconds)
    (evidence, seconds), (other, nuts_seconds) = (
        measure_cold(sb.log_evidence, each, tolerance=0.02) for each in (run, nuts)
    )
    report("log_evidence", seconds, nuts_seconds, f"{evidence.value:.2f} and {other.value:.2f}")
    report("summarize_modes", measure_cold(sb.summarize_modes, run)[1])

    score, seconds = measure_cold(sb.cross_validate, KEY, run)
    with warnings.catch_warnings(action="ignore"):
        plain, nuts_seconds = measure_cold(az.loo, data, pointwise=True)
    count = int((plain.pareto_k > plain.good_k).sum())
    note = f"refits: {int((score.pareto_k == 0).sum())} and {count}"
    report("cross_validate", seconds, nuts_seconds + first + (count - 1) * later, note)
    seconds = measure_cold(sb.cross_validate, KEY, run, folds=10)[1]
    report("cross_validate, 10 folds", seconds, first + 9 * later)
    seconds = measure_cold(sb.assess_sensitivity, KEY, run, POWERS)[1]
    note = f"{seconds / single:.1f} cold chains, {seconds / fit:.1f} cold fits"
    report("assess_sensitivity, 10 powers", seconds, first + 9 * later, note)


def report_errors() -> None:
    """A Gaussian model with an effect per row, and a mixture of known masses."""
    count, noise, rng = 303, 0.3, np.random.default_rng(0)
    design = rng.normal(size=(count, 5))
    y = design @ rng.normal(size=5) + np.hypot(1, noise) * rng.normal(size=count)

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([5]).to_event(1))
        with numpyro.plate("row", count):
            effects = numpyro.sample("effect", dist.Normal(design @ weights))
            numpyro.sample("y", dist.Normal(effects, noise), obs=y)

    def compute_covariance(power: float) -> np.ndarray:
        return design @ design.T + (1 + noise**2 / power) * np.eye(count)

    run = run_mcmc(make_mcmc(sb.SchrodingerFollmer(model), 4))
    precision = np.linalg.inv(compute_covariance(1))
    variances = 1 / precision.diagonal()
    expected = stats.norm.logpdf(precision @ y * variances, 0, np.sqrt(variances))
    score = sb.cross_validate(KEY, run)
    with warnings.catch_warnings(action="ignore"):
        plain = az.loo(sb.to_arviz(run), pointwise=True)
    print(
        f"elpd {expected.sum():.2f}: cross_validate is off by {score.elpd - expected.sum():.2f} "
        f"(worst row {abs(score.elpd_i - expected).max():.3f}); arviz.loo by "
        f"{plain.elpd - expected.sum():.1f}, with {int((plain.pareto_k > 0.7).sum())} high k"
    )
    table = sb.assess_sensitivity(KEY, run, POWERS).table
    errors = table["log_evidence"] - [
        stats.multivariate_normal(cov=compute_covariance(power)).logpdf(y)
        + count / 2 * ((1 - power) * np.log(2 * np.pi * noise**2) - np.log(power))
        for power in POWERS
    ]
    print(
        f"log Z at 10 powers: off by at most {abs(errors).max():.3f}, and "
        f"{abs(errors / table['log_evidence_se']).max():.1f} standard errors"
    )
    masses, centres = np.array([0.6, 0.3, 0.09, 0.01]), 6.0 * np.eye(4, 10)
    mixture = dist.MixtureSameFamily(
        dist.Categorical(masses), dist.Normal(centres, 0.5).to_event(1)
    )
    run = sb.sample(KEY, mixture.log_prob, np.zeros(10), num_samples=1000, num_chains=4)
    table = sb.summarize_modes(run).table
    errors = table["mass"] - masses
    print(
        f"masses {masses}: off by at most {abs(errors).max():.4f}, and "
        f"{abs(errors / table['mass_se']).max():.1f} standard errors"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=["errors", *MODELS])
    for part in parser.parse_args().parts or ["errors", *MODELS]:
        if part == "errors":
            report_errors()
        else:
            print(f"{'':40}{'seconds':7}{'NUTS':>8}")
            report_times(part)


if __name__ == "__main__":
    main()
