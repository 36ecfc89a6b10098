"""The period of the sunspot cycle. Most chains of NUTS stay in a mode that has no mass.

The yearly counts are those that statsmodels ships, from the National Geophysical Data Center.
"""

import argparse
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib import pyplot
from numpyro.infer import MCMC, NUTS
from statsmodels.datasets import sunspots

import numpyro_sb as sb


def sunspot_cycle(year: np.ndarray, activity: np.ndarray) -> None:
    period = numpyro.sample("period", dist.Uniform(7.0, 16.0))
    level = numpyro.sample("level", dist.Normal(6.0, 3.0))
    wave = numpyro.sample("wave", dist.Normal(0.0, 3.0).expand([2]).to_event(1))
    noise = numpyro.sample("noise", dist.HalfNormal(3.0))
    phase = 2 * np.pi * year / period
    fit = level + wave[0] * jnp.sin(phase) + wave[1] * jnp.cos(phase)
    numpyro.sample("activity", dist.Normal(fit, noise), obs=activity)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="two short chains")
    parser.add_argument("--output", type=Path, default=Path())
    args = parser.parse_args()
    data = sunspots.load_pandas().data
    year, activity = (
        (data["YEAR"] - data["YEAR"].mean()).to_numpy(),
        np.sqrt(data["SUNACTIVITY"].to_numpy()),
    )
    chains, draws = (2, 200) if args.quick else (4, 1000)

    figure, axes = pyplot.subplots(1, 2, figsize=(9, 3), sharey=True, layout="constrained")
    for axis, kernel in zip(
        axes, (NUTS(sunspot_cycle), sb.SchrodingerFollmer(sunspot_cycle)), strict=True
    ):
        mcmc = MCMC(
            kernel,
            num_warmup=draws,
            num_samples=draws,
            num_chains=chains,
            chain_method="vectorized",
        )
        mcmc.run(jax.random.key(1), year, activity)
        period = mcmc.get_samples(group_by_chain=True)["period"]
        r_hat = numpyro.diagnostics.split_gelman_rubin(period)
        print(
            f"{type(kernel).__name__}: median period by chain {np.median(period, 1).round(2)}, "
            f"R-hat {r_hat:.2f}"
        )
        axis.plot(np.arange(period.size).reshape(period.shape).T, period.T, ".", markersize=2)
        axis.set(
            title=f"{type(kernel).__name__}: R-hat {r_hat:.2f}", xlabel="draw, chain after chain"
        )
        axis.spines[["top", "right"]].set_visible(False)
    axes[0].set_ylabel("period of the sunspot cycle, years")
    args.output.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.output / "sunspots.png", dpi=110)


if __name__ == "__main__":
    main()
