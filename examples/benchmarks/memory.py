"""Wall time and peak memory of a first run, as the data or the dimension grow. Float32."""

import argparse
import resource
import subprocess
import sys
import time

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import MCMC

import numpyro_sb as sb

SIZES = {"rows": (100_000, 1_000_000), "dimensions": (2500, 10_000)}


def make_regression(size: int):
    """A regression that keeps its fitted values, which is 0.4 GB per 100,000 rows if collected."""
    x, noise = np.random.default_rng(0).normal(size=(2, size)).astype(np.float32)

    def model() -> None:
        weights = numpyro.sample("weights", dist.Normal().expand([2]))
        fit = numpyro.deterministic("fit", weights[0] + weights[1] * x)
        noise_scale = numpyro.sample("noise_scale", dist.Exponential())
        numpyro.sample("y", dist.Normal(fit, noise_scale), obs=1 + 2 * x + noise)

    return model


def make_poisson_rates(size: int):
    counts = np.random.default_rng(0).poisson(20, size)

    def model() -> None:
        rates = numpyro.sample("rates", dist.Gamma(2.0, 0.1).expand([size]))
        numpyro.sample("counts", dist.Poisson(rates), obs=counts)

    return model


def measure_first_run(kind: str, size: int) -> None:
    model = {"rows": make_regression, "dimensions": make_poisson_rates}[kind](size)
    start_time = time.perf_counter()
    mcmc = MCMC(sb.SchrodingerFollmer(model), num_warmup=1000, num_samples=1000)
    mcmc.run(jax.random.key(0), extra_fields=("~z.fit",) if size > 100_000 else ())
    draw_bytes = sum(x.nbytes for x in jax.block_until_ready(mcmc.get_samples(True)).values())
    seconds = time.perf_counter() - start_time
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(
        f"{size:,} {kind}: {seconds:.0f} s, peak {peak:.2f} GiB, of which draws "
        f"{draw_bytes / 2**30:.2f}; {sb.diagnose(mcmc)}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--one", nargs=2, metavar=("KIND", "SIZE"), help="in this process")
    if one := parser.parse_args().one:
        measure_first_run(one[0], int(one[1]))
        return
    for kind, sizes in SIZES.items():
        for size in sizes:
            command = [sys.executable, __file__, "--one", kind, str(size)]
            subprocess.run(command, check=True, stderr=subprocess.DEVNULL)


if __name__ == "__main__":
    main()
