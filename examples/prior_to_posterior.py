"""Carry prior draws of a regression to posterior draws, along a Sinkhorn bridge.

The bridge is fitted to two dicts of draws, and then moves prior draws that it has not seen. The
model is conjugate, so the result can be checked, and `get_samples()` of any run would do as well.
"""

import argparse
from pathlib import Path

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib.figure import Figure
from numpyro.infer import Predictive

from numpyro_sb import bridges

SITES = ["intercept", "slope"]


def model(x, y=None):
    intercept = numpyro.sample("intercept", dist.Normal(0, 1))
    slope = numpyro.sample("slope", dist.Normal(0, 1))
    numpyro.sample("y", dist.Normal(intercept + slope * x, 1), obs=y)


def main(quick, output):
    size, rng = 200 if quick else 2000, np.random.default_rng(0)
    x = np.linspace(0, 3, 12)
    y = 2 - 1.5 * x + rng.normal(size=12)
    design = np.column_stack([np.ones(12), x])
    covariance = np.linalg.inv(np.eye(2) + design.T @ design)
    mean = covariance @ design.T @ y
    posterior = dict(zip(SITES, rng.multivariate_normal(mean, covariance, size).T, strict=True))

    fit_key, new_key, path_key = jax.random.split(jax.random.key(0), 3)
    prior = Predictive(model, num_samples=size, return_sites=SITES)
    bridge = bridges.sinkhorn(prior(fit_key, x), posterior, sigma=0.3)
    paths = bridge.paths(path_key, prior(new_key, x), np.linspace(0, 1, 51))

    print(f"Sinkhorn took {bridge.num_iterations} iterations")
    for site, centre, sd in zip(SITES, mean, np.sqrt(np.diag(covariance)), strict=True):
        ends = paths[site][:, -1]
        print(f"{site}: {ends.mean():.3f} ± {ends.std():.3f}, exactly {centre:.3f} ± {sd:.3f}")

    figure = Figure(figsize=(11, 3.4), layout="constrained")
    plane, *panels = figure.subplots(1, 3)
    for index, label in ((0, "prior, t = 0"), (25, "t = 0.5"), (50, "posterior, t = 1")):
        plane.scatter(*(paths[site][:, index] for site in SITES), s=4, linewidths=0, label=label)
    plane.set(xlabel=SITES[0], ylabel=SITES[1])
    figure.legend(markerscale=3, loc="outside upper left", ncols=3, frameon=False)
    for panel, site in zip(panels, SITES, strict=True):
        panel.plot(np.linspace(0, 1, 51), paths[site][:60].T, color="C0", linewidth=0.5, alpha=0.7)
        panel.set(xlabel="t", ylabel=site)
    output.mkdir(parents=True, exist_ok=True)
    figure.savefig(output / "prior_to_posterior.png", dpi=100)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few draws")
    parser.add_argument("--output", type=Path, default=Path(), help="directory for the figure")
    main(**vars(parser.parse_args()))
