"""Errors of mode masses and of log Z, beside NUTS and BlackJAX's samplers at equal wall time.

Each peer is rerun until it has used the time that this sampler took, and at least once. Its runs
are pooled, by their evidence where they give one. Peers start from the prior, or where there is
none, from a Gaussian that covers the mass; this sampler receives neither.
"""

import argparse
import time
from collections.abc import Callable
from functools import partial
from statistics import geometric_mean

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import numpyro
from blackjax.ns import utils as nested
from blackjax.vi import schrodinger_follmer
from known_targets import TARGETS, Target
from numpyro.infer import MCMC, NUTS
from scipy.special import logsumexp, softmax

import numpyro_sb as sb
from numpyro_sb.workflow.baselines import InitialDistribution, SamplingTask, build_tempered_smc
from numpyro_sb.workflow.comparison import choose_initial_distribution

PARTICLES = 1000
# One run of a peer: flat draws, and log Z or NaN.
Peer = Callable[[jax.Array], tuple[jax.Array, float]]


def make_nuts(task: SamplingTask, reference: InitialDistribution) -> Peer:
    @jax.jit
    def run(key: jax.Array) -> tuple[jax.Array, float]:
        start, key = jax.random.split(key)
        mcmc = MCMC(
            NUTS(potential_fn=lambda x: -task.log_density(x)),
            num_warmup=200,
            num_samples=200,
            progress_bar=False,
        )
        mcmc.run(key, init_params=reference.draw(start))
        return mcmc.get_samples(), np.nan

    return run


def make_tempered_smc(task: SamplingTask, reference: InitialDistribution) -> Peer:
    run = jax.jit(build_tempered_smc(task, reference))
    return lambda key: run(key)[:2]


def make_nested_sampling(task: SamplingTask, reference: InitialDistribution) -> Peer:
    dim = task.starts.shape[1]
    sampler = blackjax.nss(
        reference.log_density,
        lambda x: task.log_density(x) - reference.log_density(x),
        max(5, dim),
        PARTICLES // 5,
    )
    initialize = jax.jit(
        lambda key: sampler.init(jax.vmap(reference.draw)(jax.random.split(key, PARTICLES // 2)))
    )
    step = jax.jit(sampler.step)

    def run(key: jax.Array) -> tuple[jax.Array, float]:
        state, dead = initialize(key), []
        while not dead or state.integrator.logZ_live > state.integrator.logZ - 3:
            state, info = step(jax.random.fold_in(key, len(dead)), state)
            dead.append(info)
        points = nested.sample(key, nested.finalise(state, dead, update_info=False), PARTICLES)
        return points.position, np.logaddexp(state.integrator.logZ, state.integrator.logZ_live)

    return run


def make_textbook_follmer(task: SamplingTask, reference: InitialDistribution) -> Peer:
    """In coordinates in which its N(0, I) reference has the mean and scale of ours."""
    points = jax.vmap(reference.draw)(jax.random.split(jax.random.key(0), 1000))
    mean, scale = points.mean(0), points.std(0)

    @jax.jit
    def run(key: jax.Array) -> tuple[jax.Array, float]:
        start = schrodinger_follmer.init(jnp.zeros_like(mean))
        ends = schrodinger_follmer.sample(
            key, start, lambda u: task.log_density(mean + scale * u), 100, 200, 50
        )
        return mean + scale * ends.position, np.nan

    return run


def compute_errors(target: Target, masses: np.ndarray, log_evidence: float) -> tuple[float, float]:
    return float(np.sqrt(np.mean((masses - target.masses) ** 2))), abs(
        log_evidence - target.log_evidence
    )


def measure_samplers(
    target: Target, seed: int, draws: int
) -> dict[str, tuple[float, float, float]]:
    """By sampler: the root mean square error of the masses, that of log Z, and seconds."""
    start_time, kernel = time.perf_counter(), sb.SchrodingerFollmer(target.model)
    mcmc = MCMC(kernel, num_warmup=1000, num_samples=draws, progress_bar=False)
    mcmc.run(jax.random.key(seed))
    log_evidence = sb.log_evidence(mcmc).value
    budget = time.perf_counter() - start_time
    rows = {
        "numpyro_sb": (
            *compute_errors(
                target, np.mean(target.compute_memberships(mcmc.get_samples()), 0), log_evidence
            ),
            budget,
        )
    }

    structure, model = mcmc.last_state.target.structure, kernel.bind(((), {}))
    layout = structure.layout
    task = SamplingTask(
        partial(kernel.log_density, structure, ((), {})), jnp.zeros((1, layout.dim)), 0, PARTICLES
    )
    reference = choose_initial_distribution(model, structure, target.reference_scale or 1.0)
    constrain = jax.jit(jax.vmap(lambda x: model.constrain(structure, layout.unflatten(x))))
    for peer in make_nuts, make_tempered_smc, make_nested_sampling, make_textbook_follmer:
        start_time, runs = time.perf_counter(), []
        run = peer(task, reference)
        while not runs or time.perf_counter() - start_time < budget:
            runs.append(
                jax.block_until_ready(run(jax.random.fold_in(jax.random.key(seed), len(runs))))
            )
        seconds, values = time.perf_counter() - start_time, np.array([run[1] for run in runs])
        masses = softmax(np.nan_to_num(values)) @ [
            np.mean(target.compute_memberships(constrain(run[0])), 0) for run in runs
        ]
        rows[peer.__name__.removeprefix("make_")] = (
            *compute_errors(target, masses, logsumexp(values) - np.log(len(runs))),
            seconds,
        )
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(TARGETS))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    numpyro.enable_x64()
    ratios = []
    for name in args.names:
        # An annealed draw costs thousands of evaluations.
        rows = measure_samplers(
            TARGETS[name](),
            args.seed,
            {"many_well": 2000, "student_mixture": 8000}.get(name, 100_000),
        )
        for sampler, (masses, evidence, seconds) in rows.items():
            print(
                f"{name:16} {sampler:17} masses {masses:.5f}  "
                f"log Z {evidence:8.4f}  {seconds:5.1f} s",
                flush=True,
            )
        ours, *peers = rows.values()
        ratios.append(np.array(ours[:2]) / np.nanmin(np.array(peers)[:, :2], 0))
    print(
        "ours over the best peer: masses {:.3f}, log Z {:.3f}".format(
            *map(geometric_mean, np.transpose(ratios))
        )
    )


if __name__ == "__main__":
    main()
