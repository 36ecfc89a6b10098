"""Time the Euler sampler with a Monte Carlo drift beside `blackjax.schrodinger_follmer`.

Both see only the log density of a mixture of four Gaussians, and use Stein's form of the drift.
The error is the root mean square, over seeds, of the largest Kolmogorov–Smirnov distance of the
ends from the truth along four directions. Times are process CPU seconds after compilation, so
pin the script to one core (`taskset -c 0`).
"""

import argparse
import time
from functools import partial

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
from scipy import stats

from numpyro_sb import processes

WEIGHTS = np.array([0.1, 0.2, 0.3, 0.4])
MEANS = 1.5 * np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]])
SD = 0.5
SETTINGS = [  # Steps, inner draws, paths.
    (10, 8, 2000),
    (10, 32, 2000),
    (20, 64, 2000),
    (50, 64, 2000),
]


def log_target(x):
    return jax.nn.logsumexp(np.log(WEIGHTS) - jnp.sum((x[None] - MEANS) ** 2, axis=1) / (2 * SD**2))


def run_ours(key, steps, draws, num_paths):
    drift_key, path_key = jax.random.split(key)
    log_f = processes.follmer_potential(log_target)
    paths = processes.simulate(
        path_key,
        processes.monte_carlo_drift(drift_key, log_f, num_draws=draws),
        jnp.zeros(2),
        jnp.linspace(0, 1, steps + 1),
        log_potential=log_f,
        num_paths=num_paths,
        keep_paths=False,
    )
    return paths.end, paths.weights


def run_blackjax(key, steps, draws, num_paths):
    sampler = blackjax.schrodinger_follmer(log_target, steps, draws)
    ends = sampler.sample(key, sampler.init(jnp.zeros(2)), num_paths).position
    return ends, jnp.full(num_paths, 1 / num_paths)


def compute_distance(ends, weights):
    gaps = []
    for angle in np.arange(4) * np.pi / 4:
        direction = np.array([np.cos(angle), np.sin(angle)])
        order = np.argsort(values := np.asarray(ends) @ direction)
        truth = stats.norm.cdf(values[order, None], MEANS @ direction, SD) @ WEIGHTS
        gaps.append(np.abs(np.cumsum(np.asarray(weights)[order]) - truth).max())
    return max(gaps)


def measure_sampler(sampler, steps, draws, num_paths, num_seeds):
    """Median seconds, the error, and the error without weights."""
    keys = jax.random.split(jax.random.key(7), num_seeds)
    run = (
        jax.jit(partial(sampler, steps=steps, draws=draws, num_paths=num_paths))
        .lower(keys[0])
        .compile()
    )
    seconds, errors = [], []
    for key in keys:
        start = time.process_time()
        ends, weights = jax.block_until_ready(run(key))
        seconds.append(time.process_time() - start)
        errors.append(
            [compute_distance(ends, w) for w in (weights, np.full(num_paths, 1 / num_paths))]
        )
    return np.median(seconds), *np.sqrt(np.mean(np.square(errors), axis=0))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one small setting")
    quick = parser.parse_args().quick
    print("steps draws paths | BlackJAX: s, error | ours: s, error, error without weights")
    rows = []
    for setting in SETTINGS[:1] if quick else SETTINGS:
        rows.append(
            [
                measure_sampler(sampler, *setting, 2 if quick else 10)
                for sampler in (run_blackjax, run_ours)
            ]
        )
        line = "{:5} {:5} {:5} | {:6.3f} {:6.3f} | {:6.3f} {:6.3f} {:6.3f}"
        print(line.format(*setting, *rows[-1][0][:2], *rows[-1][1]), flush=True)
    for error_limit in sorted({row[0][1] for row in rows}, reverse=True):
        peer_seconds, our_seconds = (
            min((row[side][0] for row in rows if row[side][1] <= error_limit), default=np.inf)
            for side in (0, 1)
        )
        print(
            f"to error {error_limit:.3f}: BlackJAX {peer_seconds:.3f} s, "
            f"ours {our_seconds:.3f} s, {peer_seconds / our_seconds:.1f}×"
        )
