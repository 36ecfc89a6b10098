"""Fit an epidemic that SciPy integrates, in two worker processes. The data are simulated."""

import argparse
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC
from scipy import integrate, special

import numpyro_sb as sb

DAYS, POPULATION = np.arange(30.0), 1000


def solve_infected(rates: np.ndarray) -> np.ndarray:
    def compute_change(state: np.ndarray, _: float) -> list[float]:
        infections = rates[0] * state[0] * state[1] / POPULATION
        return [-infections, infections - rates[1] * state[1]]

    return integrate.odeint(compute_change, [POPULATION - 5, 5], DAYS)[:, 1]


COUNTS = np.random.default_rng(0).poisson(solve_infected(np.array([0.6, 0.2])))


def compute_log_likelihood(rates: np.ndarray) -> float:
    means = solve_infected(rates)
    return np.sum(special.xlogy(COUNTS, means) - means - special.gammaln(COUNTS + 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a short warm-up, and few draws")
    size = 250 if parser.parse_args().quick else 1000
    with ProcessPoolExecutor(2) as pool:
        log_likelihood = sb.wrap_external(compute_log_likelihood, pool=pool)

        def model() -> None:
            rates = numpyro.sample("rates", dist.LogNormal(-1.0, 0.5).expand([2]))
            numpyro.factor("counts", log_likelihood(rates))

        mcmc = MCMC(sb.SchrodingerFollmer(model), num_warmup=size, num_samples=size)
        mcmc.run(jax.random.key(0))
        mcmc.print_summary()
        print(sb.log_evidence(mcmc), f"{log_likelihood.call_count:,} calls", sep="\n")


if __name__ == "__main__":
    main()
