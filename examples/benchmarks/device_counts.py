"""What one chain would cost a GPU besides arithmetic, counted on any device.

The sampler is configured as for an accelerator. A round trip is a wait of the host for the device,
and an iteration is one evaluation of all walkers, which a device cannot overlap with the next.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np
import numpyro
from numpyro.infer import MCMC, NUTS
from simulated_models import VARIED

import numpyro_sb as sb
from numpyro_sb.adaptation import evaluator
from numpyro_sb.mcmc import config
from numpyro_sb.workflow.statistics import Coordinates, flatten_by_name, summarize_coordinates

KEY, SIZES = jax.random.key(0), {"num_warmup": 1000, "num_samples": 1024, "progress_bar": False}


def compute_min_ess(mcmc: MCMC) -> float:
    draws = Coordinates.from_sites(flatten_by_name(mcmc.get_samples(group_by_chain=True)))
    summary = summarize_coordinates(draws.take(draws.find_varying()).values)
    return np.min([summary["ess_bulk"], summary["ess_tail"]])


def count_run(model: Callable[[], None]) -> str:
    counts = Counter()

    def count_calls(owner: object, name: str, is_round_trip: bool, is_copy: bool) -> object:
        function = getattr(owner, name)

        def call(*inputs: object) -> object:
            outputs = function(*inputs)
            copied = [x for x in jax.tree.leaves(inputs) if isinstance(x, np.ndarray)]
            counts["bytes"] += is_copy * sum(x.nbytes for x in copied + jax.tree.leaves(outputs))
            counts["round trips"] += is_round_trip
            return outputs

        return mock.patch.object(owner, name, call)

    mcmc = MCMC(sb.SchrodingerFollmer(model), **SIZES)
    with (
        mock.patch.object(config, "jax", mock.Mock(default_backend=lambda: "gpu")),
        count_calls(evaluator.DensityEvaluator, "_evaluate_in_batches", True, False),
        count_calls(evaluator, "evaluate_batch", False, True),
        count_calls(evaluator, "run_batch", True, True),
    ):
        mcmc.run(KEY, extra_fields=["num_steps"])
    nuts = MCMC(NUTS(model), **SIZES)
    nuts.run(KEY, extra_fields=["num_steps"])
    ours, theirs = (
        x.get_extra_fields()["num_steps"].sum() / compute_min_ess(x) for x in (mcmc, nuts)
    )
    return (
        f"warm-up: {counts['round trips']:,} round trips, {counts['bytes'] / 2**20:.0f} MiB; "
        f"iterations per effective draw: {ours / mcmc.last_state.target.config.num_walkers:.2f}, "
        f"and {theirs:.0f} for NUTS"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(VARIED))
    numpyro.enable_x64()
    for name in parser.parse_args().names:
        print(f"{name:18} {count_run(VARIED[name]())}", flush=True)


if __name__ == "__main__":
    main()
