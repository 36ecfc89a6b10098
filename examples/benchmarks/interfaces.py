"""First runs through each way of calling the sampler, beside NUTS, each in a fresh process.

A run is four chains of 1,000 warm-up steps and 1,000 draws, compilation included.
"""

import argparse
import itertools
import os
import subprocess
import sys
import time

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS
from simulated_models import VARIED

import numpyro_sb as sb
from numpyro_sb.workflow.statistics import Coordinates, flatten_by_name, summarize_coordinates

METHODS = "sequential", "vectorized", "parallel"
INTERFACES = [*METHODS, *(f"{method}-quiet" for method in METHODS), "sample"]


def measure_first_run(name: str, interface: str, bits: str, sampler: str) -> None:
    numpyro.enable_x64(bits == "64")
    method, _, quiet = interface.partition("-")
    numpyro.set_host_device_count(4 if method == "parallel" else 1)
    model, key = VARIED[name](), jax.random.key(0)
    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 4}
    start_time = time.perf_counter()
    if method == "sample":
        prepared = numpyro.infer.util.initialize_model(key, model, validate_grad=False)
        finished = sb.sample(
            key, lambda x: -prepared.potential_fn(x), prepared.param_info.z, **sizes
        )
    else:
        kernel = NUTS(model) if sampler == "NUTS" else sb.SchrodingerFollmer(model)
        finished = MCMC(kernel, chain_method=method, progress_bar=not quiet, **sizes)
        finished.run(key)
    draws = Coordinates.from_sites(flatten_by_name(finished.get_samples(group_by_chain=True)))
    seconds = time.perf_counter() - start_time
    summary = summarize_coordinates(draws.take(draws.find_varying()).values)
    ess = np.min([summary["ess_bulk"], summary["ess_tail"]])
    print(f"{name:18} {interface:17} float{bits} {sampler:10} {seconds:4.0f} s  ESS {ess:5.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(VARIED))
    parser.add_argument("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    parser.add_argument("--bits", nargs="+", default=["32", "64"], choices=["32", "64"])
    parser.add_argument("--one", nargs=4, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.one:
        measure_first_run(*args.one)
        return
    # NumPyro turns its progress bar off where this is set.
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    for case in itertools.product(args.names, args.interfaces, args.bits, ["numpyro_sb", "NUTS"]):
        if case[1::2] != ("sample", "NUTS"):
            command = [sys.executable, __file__, "--one", *case]
            process = subprocess.run(command, stderr=subprocess.PIPE, text=True, env=environment)
            if process.returncode:
                print(*case, "failed:", *process.stderr.splitlines()[-1:], flush=True)


if __name__ == "__main__":
    main()
