"""A finished chain, unpacked into NumPy arrays."""

import operator
from typing import NamedTuple

import jax
import numpy as np

from numpyro_sb.adaptation.reference import Reference
from numpyro_sb.adaptation.report import WarmupReport
from numpyro_sb.adaptation.tuning import TunedSweep
from numpyro_sb.adaptation.warm_start import WarmStart
from numpyro_sb.infer.state import Chain, FollmerState
from numpyro_sb.mcmc.buffer import DrawBuffer, RunningStatistics
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.types import KernelParameters, Walkers


def fetch_arrays[Tree](tree: Tree) -> Tree:
    """NumPy copies, of shards on other hosts too. Every process must then make the same call."""

    def fetch(array: object) -> np.ndarray:
        if isinstance(array, jax.Array) and not (
            array.is_fully_addressable or array.is_fully_replicated
        ):
            from jax.experimental.multihost_utils import process_allgather

            return np.asarray(process_allgather(array, tiled=True))
        return np.asarray(array)

    return jax.tree.map(fetch, tree)


class ChainResult(NamedTuple):
    """One chain after its last draw, in NumPy arrays."""

    seed: list[int]
    parameters: KernelParameters
    reference: Reference
    walkers: Walkers
    report: WarmupReport
    statistics: RunningStatistics
    buffer: DrawBuffer  # the last one, ordered by walker

    @staticmethod
    def from_chain(chain: Chain, seed: list[int]) -> ChainResult:
        unpacked = chain.parameters.unpack(), chain.report.unpack(), *chain.progress.unpack()
        parameters, report, walkers, statistics = jax.tree.map(
            lambda x: x.astype(float)[()] if x.dtype.kind == "f" else x[()], unpacked
        )
        count = parameters.mixture.count
        mixture = Mixture._make([*jax.tree.map(lambda x: x[:count], parameters.mixture[:2]), count])
        reference = Reference(parameters.transport, mixture, report.mode_labels[:count])
        return ChainResult(
            seed,
            parameters,
            reference,
            walkers,
            report,
            RunningStatistics.from_vector(statistics),
            chain.buffer.order_by_walker(),
        )

    def to_warm_start(self) -> WarmStart:
        time = self.report.autocorrelation_time
        sweep = TunedSweep(self.parameters.schedule, (time - 1) / (time + 1))
        return WarmStart(self.reference, self.walkers, sweep)


def split_chains(state: FollmerState) -> list[FollmerState]:
    """The state of each chain, in NumPy arrays."""
    state = fetch_arrays(state)
    if not state.i.ndim:
        return [state]
    return [jax.tree.map(operator.itemgetter(i), state) for i in range(len(state.i))]


def read_chains(state: FollmerState) -> list[ChainResult]:
    return [
        ChainResult.from_chain(each.chain, [*each.seed.tolist(), int(each.i)])
        for each in split_chains(state)
    ]
