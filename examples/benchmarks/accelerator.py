"""ESS per second of sampling on the default device, beside NUTS and many-chain samplers.

Single precision. Compilation and warm-up are not timed. ESS is the lowest, over coordinates, of
those of the draws and of their 5% and 95% tails. BlackJAX's rows are left out if it is missing.
"""

import argparse
import importlib.util
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from known_targets import make_forty_modes
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC, NUTS
from posteriordb_models import load_posterior

import numpyro_sb as sb

KEY = jax.random.key(0)


class Sizes(NamedTuple):
    """Of the many-chain samplers, the peers' warm-up, and this sampler's runs."""

    chains: int = 1024
    warmup: int = 300
    draws: int = 2**21
    mcmc_draws: int = 16_384
    rows: int = 100_000


QUICK = Sizes(32, 30, 2**16, 1024, 500)


def make_logistic_regression(rows: int, columns: int = 25) -> Callable[[], None]:
    rng = np.random.default_rng(0)
    x = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = x @ rng.normal(0, 0.3, columns) > rng.logistic(size=rows)

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([columns]).to_event(1))
        numpyro.sample("y", dist.Bernoulli(logits=x @ weights), obs=1 * y)

    return model


def time_call(function: Callable, *inputs: object) -> tuple[object, float]:
    start_time = time.perf_counter()
    return jax.block_until_ready(function(*inputs)), time.perf_counter() - start_time


def time_compiled_call(function: Callable, *inputs: object) -> tuple[object, float]:
    return time_call(jax.jit(function).lower(*inputs).compile(), *inputs)


def compute_ess_rate(draws: jax.Array, seconds: float) -> float:
    """From (chain, draw, coordinate); the ESS of a part is scaled up to the whole."""
    x = np.asarray(draws[:128, :32_768], float)
    low, high = np.quantile(x, [0.05, 0.95], axis=(0, 1))
    with np.errstate(all="ignore"):
        ess = np.nan_to_num(
            [effective_sample_size(y) for y in (x, 1.0 * (x < low), 1.0 * (x > high))]
        )
    return float(np.abs(ess).min() * draws.size / x.size / seconds)


def measure_sample(log_density: Callable, dim: int, count: int) -> float:
    """A run of one draw has the same warm-up, so its time is taken off, up to nine tenths."""
    draw = lambda count: sb.sample(KEY, log_density, np.zeros(dim), num_samples=count).draws  # noqa: E731
    for draw_count in (count, 1):  # These calls compile.
        time_call(draw, draw_count)
    (draws, seconds), warmup = time_call(draw, count), time_call(draw, 1)[1]
    print(f"  (a whole call, warm-up included, takes {seconds:.2f} s; warm-up {warmup:.2f} s)")
    return compute_ess_rate(draws, max(seconds - warmup, seconds / 10))


def measure_mcmc(kernel: object, starts: jax.Array, warmup: int, count: int) -> float:
    """MCMC's own loop, compiled once: warm-up is a run whose draws are dropped."""
    chains = len(starts)
    mcmc = MCMC(
        kernel,
        num_warmup=0,
        num_samples=count,
        num_chains=chains,
        chain_method="vectorized",
        progress_bar=False,
    )
    keys, starts = (jax.random.split(KEY, chains), starts) if chains > 1 else (KEY, starts[0])
    state = kernel.init(keys, warmup, starts, (), {})

    def run(state: object, key: jax.Array) -> tuple[object, jax.Array]:
        mcmc.post_warmup_state = state
        mcmc.run(key)
        return mcmc.last_state, mcmc.get_samples(group_by_chain=True)

    run = jax.jit(run).lower(state, KEY).compile()
    for index in range(-(-warmup // count)):
        state = jax.block_until_ready(run(state, jax.random.key(index + 2))[0])
    (_, draws), seconds = time_call(run, state, jax.random.key(1))
    return compute_ess_rate(draws, seconds)


def measure_many_chains(
    name: str, log_density: Callable, starts: jax.Array, warmup: int, count: int
) -> float:
    import blackjax
    import optax
    from blackjax.adaptation.base import get_filter_adapt_info_fn

    chains = len(starts)
    info_options = {"adaptation_info_fn": get_filter_adapt_info_fn()}
    if name == "ChEES":
        adaptation = blackjax.chees_adaptation(
            log_density,
            chains,
            max_leapfrog_steps=128,
            mass_matrix_estimation="diagonal",
            **info_options,
        )
        adapted = adaptation.run(
            KEY, starts, 0.01, optax.adam(0.1), warmup, max_sampling_steps=count
        )[0]
        kernel, thinning = blackjax.dynamic_hmc(log_density, **adapted.parameters), 1
    else:
        adapted = blackjax.meads_adaptation(log_density, chains, **info_options).run(
            KEY, starts, 5 * warmup
        )[0]
        kernel, thinning = blackjax.ghmc(log_density, **adapted.parameters), 10

    def move(states: object, key: jax.Array) -> tuple[object, jax.Array]:
        states = jax.vmap(kernel.step)(jax.random.split(key, chains), states)[0]
        return states, states.position

    keys = jax.random.split(KEY, count * thinning)
    draws, seconds = time_compiled_call(
        lambda states: jax.lax.scan(move, states, keys)[1][::thinning], adapted.state
    )
    return compute_ess_rate(draws.swapaxes(0, 1), seconds)


def measure_processes(sizes: Sizes) -> None:
    """The Monte Carlo drift, and the two other kernels, on a Gaussian in ten dimensions."""

    def potential(x: jax.Array) -> jax.Array:
        return jnp.sum((x - 1) ** 2)

    drift = sb.processes.monte_carlo_drift(
        KEY, sb.processes.follmer_potential(lambda x: -potential(x))
    )
    seconds = time_compiled_call(lambda x: drift(x, 0.5), jnp.zeros((sizes.rows, 10)))[1]
    print(f"h and drift at {sizes.rows:,} points × 256 draws: {1e3 * seconds:.1f} ms")
    for name, kernel in (
        ("Euler", sb.SchrodingerFollmer(potential_fn=potential, method="euler")),
        ("soft", sb.SoftSchrodingerBridge(potential_fn=potential, beta=1.0)),
    ):
        ess = measure_mcmc(kernel, jnp.zeros((1, 10)), 1000, sizes.mcmc_draws // 2)
        print(
            f"{name} kernel through MCMC: {ess:,.0f} ESS/s",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("database", type=Path, help="posteriordb's posterior_database directory")
    parser.add_argument(
        "names", nargs="*", default=["logistic", "diamonds", "irt_2pl", "gmm40_50d", "processes"]
    )
    parser.add_argument("--quick", action="store_true", help="small sizes, to try it on a CPU")
    args = parser.parse_args()
    sizes = QUICK if args.quick else Sizes()
    print(jax.devices()[0].device_kind, "JAX", jax.__version__, "NumPyro", numpyro.__version__)
    for name in args.names:
        if name == "processes":
            measure_processes(sizes)
            continue
        simulated = {
            "logistic": partial(make_logistic_regression, sizes.rows),
            "gmm40_50d": lambda: make_forty_modes(50).model,
        }
        kernel = sb.SchrodingerFollmer(
            simulated[name]() if name in simulated else load_posterior(name, args.database)
        )
        structure = kernel.structure(((), {}), None)
        log_density, dim = partial(kernel.log_density, structure, ((), {})), structure.layout.dim
        potential = partial(lambda f, x: -f(x), log_density)
        # Peers start among this sampler's draws, which spares them the burn-in and the search.
        starts = sb.sample(KEY, log_density, np.zeros(dim), num_samples=sizes.chains).get_samples()
        rows = {
            "sample": partial(
                measure_sample, log_density, dim, sizes.draws // (4 if name == "logistic" else 1)
            ),
            "MCMC": partial(
                measure_mcmc,
                sb.SchrodingerFollmer(potential_fn=potential),
                starts[:1],
                1000,
                sizes.mcmc_draws,
            ),
            "NUTS, 4 chains": partial(
                measure_mcmc,
                NUTS(potential_fn=potential, dense_mass=dim < 50, max_tree_depth=8),
                starts[:4],
                sizes.warmup,
                sizes.warmup,
            ),
        }
        if importlib.util.find_spec("blackjax"):
            rows |= {
                peer: partial(measure_many_chains, peer, log_density, starts, sizes.warmup, 100)
                for peer in ("ChEES", "MEADS")
            }
        for sampler, measure in rows.items():
            ess, seconds = time_call(measure)
            print(
                f"{name:10} {sampler:15} {ess:14,.1f} ESS/s   (row took {seconds:.0f} s)",
                flush=True,
            )


if __name__ == "__main__":
    main()
