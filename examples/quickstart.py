"""Centred eight schools, a funnel in which NUTS diverges, by both samplers."""

import argparse

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC, NUTS

import numpyro_sb as sb

# Estimated effects of coaching, and their standard errors (Rubin 1981).
EFFECT = np.array([28.0, 8.0, -3.0, 7.0, -1.0, 1.0, 18.0, 12.0])
ERROR = np.array([15.0, 10.0, 16.0, 11.0, 9.0, 11.0, 10.0, 18.0])


def eight_schools(effect: np.ndarray, error: np.ndarray) -> None:
    mu = numpyro.sample("mu", dist.Normal(0.0, 5.0))
    tau = numpyro.sample("tau", dist.HalfCauchy(5.0))
    with numpyro.plate("school", len(effect)):
        theta = numpyro.sample("theta", dist.Normal(mu, tau))
        numpyro.sample("effect", dist.Normal(theta, error), obs=effect)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one chain")
    chains = 1 if parser.parse_args().quick else 4
    for kernel in NUTS(eight_schools), sb.SchrodingerFollmer(eight_schools):
        mcmc = MCMC(
            kernel, num_warmup=1000, num_samples=1000, num_chains=chains, chain_method="sequential"
        )
        mcmc.run(jax.random.key(0), EFFECT, ERROR)
        divergences = mcmc.get_extra_fields()["diverging"].sum()
        print(f"\n{type(kernel).__name__}: {divergences} divergences")
        print(az.summary(az.from_numpyro(mcmc)).to_string(), end="\n\n")
    print(sb.diagnose(mcmc))
    print(sb.log_evidence(mcmc))


if __name__ == "__main__":
    main()
