"""Soft constraints between two Gaussian mixtures, after Garg, Zhang and Zhou (2024).

The reference process runs from the origin to four narrow Gaussians, and the objective has two wide
ones. The optimal end is their geometric mixture: as β grows, it keeps the reference's modes that
the objective favours, and at last becomes the objective.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from numpyro_sb import processes

CORNERS = np.array([[1, 1], [-1, 1], [1, -1], [-1, -1]])
REFERENCE = (np.array([0.1, 0.2, 0.3, 0.4]), CORNERS, 0.05)
OBJECTIVE = (np.array([0.5, 0.5]), np.array([[1.2, 0.8], [-1.5, -0.5]]), 0.5)


def log_mixture(y, weights, means, sd):
    return jax.nn.logsumexp(
        np.log(weights) + jax.scipy.stats.norm.logpdf(y[None], means, sd).sum(1)
    )


def log_end(y, beta):
    """log of objectiveᵃ reference¹⁻ᵃ, with a = β / (1 + β)."""
    a = 1 / (1 + 1 / beta)
    return a * log_mixture(y, *OBJECTIVE) + (1 - a) * log_mixture(y, *REFERENCE)


def compute_quadrant_masses(points, weights):
    return np.bincount(np.argmax(points @ CORNERS.T, axis=1), weights, minlength=4) / weights.sum()


def main(quick, output):
    axis = np.arange(-3.5, 3.5, 0.1 if quick else 0.05)
    axis += (axis[1] - axis[0]) / 2
    grid = np.stack(np.meshgrid(axis, axis), axis=-1).reshape(-1, 2)
    times = 1 - np.linspace(1, 0, 21 if quick else 61) ** 2

    @jax.jit
    def run(beta):
        # The reference is itself a Föllmer process, so the optimum is the one to the mixed end.
        log_f = processes.follmer_potential(lambda y: log_end(y, beta))
        drift = processes.point_drift(grid, jax.vmap(log_f)(grid))
        paths = processes.simulate(
            jax.random.key(0), drift, [0, 0], times, num_paths=100 if quick else 1000
        )
        return paths, jax.nn.softmax(jax.vmap(log_end, (0, None))(grid, beta))

    figure = Figure(figsize=(12, 3.3), layout="constrained")
    panels = figure.subplots(1, 4, sharex=True, sharey=True)
    for panel, beta in zip(panels, (0.0, 2.0, 10.0, np.inf), strict=True):
        paths, exact = jax.device_get(run(beta))
        simulated = compute_quadrant_masses(paths.end, np.ones(len(paths.end)))
        print(f"beta {beta:4}: quadrant masses {simulated.round(4)},", end=" ")
        print(f"by quadrature {compute_quadrant_masses(grid, exact).round(4)}")
        panel.plot(*paths.positions[:12].T, color="0.6", linewidth=0.4)
        # Paths end on grid points; spread each over its cell.
        jitter = np.random.default_rng(0).uniform(-0.5, 0.5, paths.end.shape) * (axis[1] - axis[0])
        panel.scatter(*(paths.end + jitter).T, s=3, alpha=0.5, linewidths=0, zorder=3)
        panel.scatter(*OBJECTIVE[1].T, marker="x", color="C3", zorder=4, label="objective's means")
        panel.set(
            title=f"β = {beta:g}".replace("inf", "∞"), xlim=(-3, 3), ylim=(-2.5, 2.5), aspect=1
        )
    panels[0].legend(loc="lower left")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "soft_mixture.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few paths on a coarse grid")
    parser.add_argument("--output", type=Path, default=Path(), help="directory for the figure")
    main(**vars(parser.parse_args()))
