"""Calls of a NumPy likelihood for 1,000 effective draws and log Z, beside gradient-free samplers.

A run is right if log Z is within 0.1 and a known probability within 0.06, about four standard
errors. emcee gives no log Z, and is judged by the draws alone.
"""

import argparse
import time
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from external_targets import TARGETS, ExternalTarget
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

import numpyro_sb as sb

EFFECTIVE_COUNT, MAX_CALLS = 1000, 1_000_000


class Result(NamedTuple):
    first_coordinate: np.ndarray
    weights: np.ndarray | None
    log_evidence: float


def run_follmer(target: ExternalTarget, seed: int) -> Result:
    log_likelihood = sb.wrap_external(target.log_likelihood)

    def model() -> None:
        numpyro.factor(
            "data", log_likelihood(numpyro.sample("x", dist.Uniform(target.low, target.high)))
        )

    mcmc = MCMC(sb.SchrodingerFollmer(model), num_warmup=1000, num_samples=256, progress_bar=False)
    mcmc.run(jax.random.key(seed))
    draws = np.asarray(mcmc.get_samples()["x"])
    while (
        effective_sample_size(draws[None]).min() < EFFECTIVE_COUNT or len(draws) < EFFECTIVE_COUNT
    ):
        mcmc.post_warmup_state = mcmc.last_state
        mcmc.run(mcmc.last_state.rng_key)
        draws = np.vstack([draws, mcmc.get_samples()["x"]])
    return Result(draws[:, 0], None, sb.log_evidence(mcmc).value)


def run_nautilus(target: ExternalTarget, seed: int) -> Result:
    import nautilus

    sampler = nautilus.Sampler(
        lambda u: target.low + u * (target.high - target.low),
        target.log_likelihood,
        len(target.low),
        seed=seed,
    )
    sampler.run(n_eff=EFFECTIVE_COUNT, n_like_max=MAX_CALLS)
    points, log_weights, _ = sampler.posterior()
    return Result(points[:, 0], np.exp(log_weights), sampler.log_z)


def run_pocomc(target: ExternalTarget, seed: int) -> Result:
    import pocomc
    from scipy.stats import uniform

    prior = pocomc.Prior([uniform(a, b - a) for a, b in zip(target.low, target.high, strict=True)])
    sampler = pocomc.Sampler(prior, target.log_likelihood, random_state=seed)
    sampler.run(n_total=EFFECTIVE_COUNT, progress=False)
    points, weights, *_ = sampler.posterior()
    return Result(points[:, 0], weights, sampler.evidence()[0])


def run_dynesty(target: ExternalTarget, seed: int) -> Result:
    import dynesty

    sampler = dynesty.NestedSampler(
        target.log_likelihood,
        lambda u: target.low + u * (target.high - target.low),
        len(target.low),
        bootstrap=0,  # as its warning on the egg box advises
        rstate=np.random.default_rng(seed),
    )
    sampler.run_nested(maxcall=MAX_CALLS, print_progress=False)
    results = sampler.results
    return Result(results.samples[:, 0], results.importance_weights(), results.logz[-1])


def run_emcee(target: ExternalTarget, seed: int) -> Result:
    """From the prior, until the second half of the chains has the effective draws."""
    import emcee

    def compute_log_density(x: np.ndarray) -> float:
        return target.log_likelihood(x) if np.all((target.low < x) & (x < target.high)) else -np.inf

    shape = max(32, 4 * len(target.low)), len(target.low)
    sampler = emcee.EnsembleSampler(*shape, compute_log_density)
    start = np.random.default_rng(seed).uniform(target.low, target.high, shape)
    state = emcee.State(start, random_state=np.random.RandomState(seed).get_state())
    while True:
        state = sampler.run_mcmc(state, max(200, sampler.iteration // 4))
        draws = sampler.get_chain(discard=sampler.iteration // 2).swapaxes(0, 1)
        is_done = effective_sample_size(draws).min() > EFFECTIVE_COUNT
        if is_done or sampler.iteration * shape[0] > MAX_CALLS:
            return Result(draws[..., 0].ravel(), None, np.nan)


SAMPLERS = {
    "follmer": run_follmer,
    "nautilus": run_nautilus,
    "pocomc": run_pocomc,
    "dynesty": run_dynesty,
    "emcee": run_emcee,
}


def measure_run(name: str, sampler: str, seed: int, timeout: float) -> str:
    target, call_count, start_time = TARGETS[name](), 0, time.process_time()

    def count_call(x: np.ndarray) -> float:
        nonlocal call_count
        if time.process_time() - start_time > timeout:
            raise TimeoutError
        call_count += 1
        return target.log_likelihood(x)

    try:
        result = SAMPLERS[sampler](target._replace(log_likelihood=count_call), seed)
    except TimeoutError:
        return f"{name:12} {sampler:9} {call_count:9,} calls, and unfinished after {timeout:.0f} s"
    probability = np.average(result.first_coordinate < target.threshold, weights=result.weights)
    errors = probability - target.probability, result.log_evidence - target.log_evidence
    is_right = abs(errors[0]) < 0.06 and not abs(errors[1]) > 0.1
    return (
        f"{name:12} {sampler:9} {call_count:9,} calls {time.process_time() - start_time:4.0f} s  "
        f"errors: probability {errors[0]:+.3f}, log Z {errors[1]:+.3f}  "
        + ("right" if is_right else "WRONG")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--targets", nargs="+", choices=TARGETS, default=list(TARGETS))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=list(SAMPLERS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--timeout", type=float, default=np.inf, help="CPU seconds for one run")
    options = parser.parse_args()
    for name in options.targets:
        for sampler in options.samplers:
            print(measure_run(name, sampler, options.seed, options.timeout), flush=True)


if __name__ == "__main__":
    main()
