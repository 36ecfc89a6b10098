"""Four half steps of IPF on a random walk in the plane, and the chain that they converge to.

The walk takes three steps of variance 0.05 from N(0, I), and is to end at a thin Gaussian around
(1, 1). Forward iterates start at the source and miss the target; backward ones do the opposite.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
from matplotlib.figure import Figure

from numpyro_sb import bridges

TARGET = (np.ones(2), 0.25 * np.array([[1, -0.99], [-0.99, 1]]))


def main(quick, output):
    problem = bridges.gaussian_chain(np.zeros(2), np.eye(2), *TARGET, noise=0.05, num_steps=3)
    fit = problem.solve()
    print(f"converged in {fit.num_iterations} iterations, to an error of {fit.marginal_error:.1e}")
    chains = [*problem.iterates(4), fit.chain]
    names = ["0: forward", "1: backward", "2: forward", "3: backward", "solution"]

    rng = np.random.default_rng(0)
    figure = Figure(figsize=(7.5, 9), layout="constrained")
    panels = figure.subplots(5, 4, sharex=True, sharey=True)
    for row, name, chain in zip(panels, names, chains, strict=True):
        starts = rng.multivariate_normal(*jax.device_get(chain.initial), 200 if quick else 10_000)
        paths = np.asarray(chain.paths(jax.random.key(0), starts))
        means = np.asarray(chain.marginals.mean, float)
        print(f"{name:12} first mean {means[0].round(3)}, last mean {means[-1].round(3)}")
        row[0].set(ylabel=name, xlim=(-3.5, 3.5), ylim=(-3.5, 3.5))
        for step, panel in enumerate(row):
            panel.scatter(*paths[:, step].T, s=1, alpha=0.3, linewidths=0)
            panel.scatter(*means[step], s=15, color="C3")
            panels[0, step].set_title(f"$X_{step}$")
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "chain_ipf.png", dpi=90)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few paths")
    parser.add_argument("--output", type=Path, default=Path(), help="directory for the figure")
    main(**vars(parser.parse_args()))
