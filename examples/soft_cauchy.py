"""A standard Cauchy target under soft constraints, after Garg, Zhang and Zhou (2024).

The potential (π/p)ᵃ grows like exp(a y² / 2), which overflows float32 near y = 13. In log space no
path is lost. The Monte Carlo drift is shown beside a quadrature.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_sb import processes

THRESHOLDS = np.array([1, 3, 10])


def log_cauchy(y):
    return -jnp.log(jnp.pi * (1 + y**2))


def main(quick):
    num_paths = 200 if quick else 4000
    spacing = np.linspace(-7.6, 7.6, 2000)
    grid, volumes = np.sinh(spacing)[:, None], np.cosh(spacing)
    # Far out the drift is about x / t, so the steps have to be short near t = 0.
    times = np.concatenate([[0], np.geomspace(1e-6, 0.1, 150)[:-1], np.linspace(0.1, 1, 100)])

    @jax.jit
    def run(beta):
        log_f = processes.follmer_potential(log_cauchy, beta=beta)
        log_masses = jax.vmap(log_f)(grid) + np.log(volumes)
        drift_key, path_key = jax.random.split(jax.random.key(0))
        drifts = (
            processes.point_drift(grid, log_masses),
            processes.monte_carlo_drift(drift_key, log_f),
        )
        ends = [
            processes.simulate(path_key, drift, 0, times, num_paths=num_paths, keep_paths=False).end
            for drift in drifts
        ]
        return ends, jax.nn.softmax(log_masses - grid[:, 0] ** 2 / 2)

    print(f"P(|X| > {THRESHOLDS.tolist()}) from {num_paths} unweighted paths")
    for beta in (20.0, 50.0, 100.0, np.inf):
        ends, exact = jax.device_get(run(beta))
        print(f"beta {beta:5}  exact             {(exact @ (np.abs(grid) > THRESHOLDS)).round(4)}")
        for name, end in zip(("quadrature drift ", "Monte Carlo drift"), ends, strict=True):
            tails = np.mean(np.abs(end) > THRESHOLDS, axis=0).round(4)
            print(f"            {name} {tails}, {np.sum(~np.isfinite(end))} paths lost")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="few paths")
    main(**vars(parser.parse_args()))
