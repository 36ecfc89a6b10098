"""Transition paths between the two wells of dX = 2X(1 − X²) dt + 0.5 dB.

Left alone, the diffusion seldom leaves its well. `learn_conditioned` learns the bridge that does,
and a fine grid gives the true distribution to compare it with.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure
from scipy import linalg

from numpyro_sb import bridges, processes

SIGMA, HORIZON = 0.5, 3.0
NODES = np.linspace(-2, 2, 201)


def drift(x, t):
    return 2 * x * (1 - x**2)


def compute_true_marginals(num_steps):
    """The bridge's marginals at even times, from a jump process with the same generator."""
    rise = np.diff((NODES**2 - 1) ** 2) / (2 * SIGMA**2)
    rates = np.diag(np.exp(-rise), 1) + np.diag(np.exp(rise), -1)
    rates *= SIGMA**2 / (2 * (NODES[1] - NODES[0]) ** 2)
    step = linalg.expm(HORIZON / num_steps * (rates - np.diag(rates.sum(axis=1))))
    forward, backward = [np.isclose(NODES, -1) * 1.0], [np.isclose(NODES, 1) * 1.0]
    for _ in range(num_steps):
        forward.append(forward[-1] @ step)
        backward.append(step @ backward[-1])
    distributions = np.array(forward) * backward[::-1]
    return distributions / distributions.sum(axis=1, keepdims=True)


def main(quick, output):
    train_key, path_key = jax.random.split(jax.random.key(0))
    small = {"num_updates": 200, "num_steps": 24} if quick else {}
    bridge = bridges.learn_conditioned(
        train_key, -1.0, 1.0, reference=drift, sigma=SIGMA, horizon=HORIZON, **small
    )
    times, starts = np.linspace(0, HORIZON, 151), np.full(200 if quick else 10_000, -1.0)
    paths = np.asarray(bridge.paths(path_key, starts, times))
    free = processes.simulate(path_key, drift, starts[:, None], times, sigma=SIGMA).positions
    free, distributions = np.asarray(free)[..., 0], compute_true_marginals(len(times) - 1)
    crossed = (paths > 0).mean(axis=0), distributions @ np.heaviside(NODES.round(6), 0.5)
    print(
        f"without conditioning, {np.mean(free[:, -1] > 0):.1%} of the paths end in the other well"
    )
    print(f"largest error in the bridge's P(X > 0): {np.abs(crossed[0] - crossed[1]).max():.3f}")

    figure = Figure(figsize=(10, 3.2), layout="constrained")
    left, middle, right = figure.subplots(1, 3)
    for panel, lines, title in (
        (left, free, "The diffusion"),
        (middle, paths, "Its learned bridge"),
    ):
        panel.plot(times, lines[:12].T, linewidth=0.7)
        panel.set(title=title, xlabel="time", ylabel="X", ylim=(-1.7, 1.7))
    right.plot(times, crossed[0], label="learned")
    right.plot(times, crossed[1], "k--", label="on a grid")
    right.set(title="P(X > 0) along the bridge", xlabel="time")
    right.legend()
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "double_well.png", dpi=85)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a brief training, and few paths")
    parser.add_argument("--output", type=Path, default=Path(), help="directory for the figure")
    main(**vars(parser.parse_args()))
