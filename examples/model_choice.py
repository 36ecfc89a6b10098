"""Choose a polynomial's degree by evidence. The data are simulated from a quadratic."""

import argparse

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import numpyro_sb as sb


def polynomial(design: np.ndarray, y: np.ndarray) -> None:
    weights = numpyro.sample("weights", dist.Normal().expand([design.shape[1]]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(1.0))
    numpyro.sample("y", dist.Normal(design @ weights, noise), obs=y)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two models")
    degrees = (1, 2) if parser.parse_args().quick else (1, 2, 3, 4)
    x = np.linspace(-2, 2, 80)
    y = 0.5 - x + 0.4 * x**2 + np.random.default_rng(0).normal(0, 0.5, len(x))
    runs = {}
    for degree in degrees:
        mcmc = MCMC(sb.SchrodingerFollmer(polynomial), num_warmup=1000, num_samples=2000)
        mcmc.run(jax.random.key(degree), np.vander(x, degree + 1), y)
        runs[f"degree {degree}"] = mcmc
    print(sb.compare_models(runs).round(3).to_string())


if __name__ == "__main__":
    main()
