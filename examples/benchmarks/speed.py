"""ESS per second of sampling, beside the strongest peers, in float64.

Compilation and warm-up are not timed. ESS is ArviZ's, the lower of bulk and tail, for the worst
unconstrained coordinate. Pin the process to one core, since most peers cannot use a second.
Results are cached in the output directory, and a second call measures only what is missing there.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import jax
import numpy as np
import numpyro
from peers import KEY, PEERS, Draw, compile_steps
from posteriordb_models import POSTERIORS, load_posterior
from simulated_models import LARGE, VARIED

import numpyro_sb as sb
from numpyro_sb.infer.state import Chain, refill_chain
from numpyro_sb.numerics.noise import get_seed
from numpyro_sb.workflow.statistics import compute_statistic

OURS, LIMIT = "numpyro_sb", "limit"
_MIN_ESS, _MIN_SECONDS, _MAX_SECONDS, _MAX_VALUES = 200, 0.5, 30.0, 2e7


def compute_min_ess(draws: np.ndarray) -> float:
    """Of long runs, from their start; of many coordinates, from the 40 slowest by lag 1."""
    head = draws[:, : 16_000 // len(draws)]
    jumps = np.square(np.diff(head, axis=1)).mean((0, 1)) / head.var((0, 1))
    head = head[..., np.argsort(np.nan_to_num(jumps))[:40]]
    both = (
        compute_statistic("ess", head, method="bulk"),
        compute_statistic("ess", head, method="tail", prob=(0.05, 0.95)),
    )
    return float(np.nan_to_num(both).min() * draws.shape[1] / head.shape[1])


def measure_rate(draw: Draw) -> tuple[float, np.ndarray]:
    """Draw until the ESS reaches `_MIN_ESS` or the timeout. Returns it, and the draws."""
    parts, seconds, next_check = [], 0.0, _MIN_SECONDS
    while True:
        part, elapsed = draw()
        parts.append(part)
        seconds += elapsed
        is_full = len(parts) * part.size > _MAX_VALUES
        if seconds > next_check or is_full:
            draws, next_check = np.concatenate(parts, 1), min(2 * seconds, _MAX_SECONDS)
            if (ess := compute_min_ess(draws)) > _MIN_ESS or seconds > _MAX_SECONDS or is_full:
                return ess / seconds, draws.reshape(-1, draws.shape[2])


def measure_ours(model: Callable) -> tuple[dict[str, float], Callable, np.ndarray]:
    """Our rate, buffer by buffer as `sample` draws, and that of batched evaluations alone."""
    kernel = sb.SchrodingerFollmer(model)
    state = kernel.init(KEY, 1000)
    density, config = state.target.density, state.target.config

    def get_positions(chain: Chain) -> jax.Array:
        return chain.buffer.order_by_walker().position.reshape(-1, config.dim)

    draw_buffers = compile_steps(
        lambda key, chain: refill_chain(chain, get_seed(key), density, config),
        state.chain,
        get_positions,
        int(np.clip(8 / config.value_microseconds / config.dim**0.5, 1, 16)),
    )

    def draw() -> tuple[np.ndarray, float]:
        draws, seconds = draw_buffers()
        return draws.swapaxes(0, 1).reshape(1, -1, config.dim), seconds

    draw()  # The first call is not timed.
    rate, draws = measure_rate(draw)
    starts = np.random.default_rng(0).permutation(draws)[:256]

    def evaluate_batch(_: jax.Array, points: jax.Array) -> jax.Array:
        """The result depends on the values, so that the compiler keeps every evaluation."""
        return points + 1e-300 * density.compute_values(points)

    points = starts[: config.num_walkers].T
    repeat_batch = jax.jit(lambda count: jax.lax.fori_loop(0, count, evaluate_batch, points))
    repeat_count = int(np.clip(5000 / config.value_microseconds, 10, 5000))
    repeat_batch(1).block_until_ready()
    start_time = time.perf_counter()
    repeat_batch(repeat_count).block_until_ready()
    limit = repeat_count * config.num_walkers / (time.perf_counter() - start_time)
    log_density = partial(kernel.log_density, state.target.structure, ((), {}))
    return {OURS: rate, LIMIT: limit}, log_density, starts


def compute_speedup(rates: dict[str, float]) -> float:
    return rates[OURS] / max(rates[peer] for peer in PEERS if peer in rates)


def format_table(results: dict[str, dict[str, float]]) -> str:
    def format_cell(rate: float | None) -> str:
        return "" if rate is None else f"{float(f'{rate:.2g}'):,.{int(rate < 10)}f}"

    header = ["Model", "This sampler", "Of the limit", *PEERS, "Over the best"]
    rows = [
        [
            f"`{name}`",
            format_cell(rates[OURS]),
            f"{rates[OURS] / rates[LIMIT]:.1%}",
            *(format_cell(rates.get(peer)) for peer in PEERS),
            format_cell(compute_speedup(rates)),
        ]
        for name, rates in results.items()
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [header, ["---"] * len(header), *rows])


def plot_ratios(results: dict[str, dict[str, float]], path: Path) -> None:
    from matplotlib.figure import Figure

    names = sorted(results, key=lambda name: compute_speedup(results[name]))
    figure = Figure((7.5, 1.4 + 0.24 * len(names)), layout="constrained")
    axes = figure.subplots()
    for peer, marker in zip(PEERS, "osD^vP", strict=True):
        ratios = [results[name].get(peer, np.nan) / results[name][OURS] for name in names]
        axes.plot(np.maximum(ratios, 1e-4), names, marker, label=peer, markersize=5, alpha=0.8)
    axes.axvline(1, color="black", label="this sampler")
    axes.set(xscale="log", xlabel="The peer's ESS per second over this sampler's")
    axes.grid(alpha=0.25)
    figure.legend(loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(VARIED))
    parser.add_argument("--database", type=Path, help="posteriordb's posterior_database directory")
    parser.add_argument("--peers", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--output", type=Path, default=Path("speed"))
    args = parser.parse_args()
    numpyro.enable_x64()
    # On one core, handing each call to another thread would be most of nutpie's time.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    args.output.mkdir(exist_ok=True)
    results = {}
    for name in args.names:
        cache_path = args.output / f"{name}.json"
        results[name] = rates = json.loads(cache_path.read_text()) if cache_path.exists() else {}
        peers = ["NUTS"] if name in LARGE else args.peers
        if rates.keys() >= {OURS, *peers}:
            continue
        model = (
            load_posterior(name, args.database) if name in POSTERIORS else (LARGE | VARIED)[name]()
        )
        ours, log_density, starts = measure_ours(model)
        rates |= ours
        for peer in peers:
            if peer not in rates:
                rates[peer] = measure_rate(PEERS[peer](log_density, jax.numpy.asarray(starts)))[0]
            cache_path.write_text(json.dumps(rates))
        print(f"{name}: {compute_speedup(rates):.1f} times the best peer", flush=True)
        jax.clear_caches()
    print(format_table(results))
    print(
        f"Geometric mean: {statistics.geometric_mean(map(compute_speedup, results.values())):.1f}"
    )
    plot_ratios(results, args.output / "speed.png")


if __name__ == "__main__":
    main()
