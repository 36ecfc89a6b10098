"""Pairs of points from approximate couplings, on which a drift is first trained."""

from dataclasses import replace
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.data import TrainingSample
from numpyro_sb.bridges.learned.host import draw_key, put_on_device
from numpyro_sb.bridges.learned.mixture import MixturePotential
from numpyro_sb.bridges.learned.mixture_fit import (
    LEARNING_RATE,
    choose_component_count,
    fit_mixture,
)
from numpyro_sb.bridges.learned.training import Trainer
from numpyro_sb.bridges.sample_solvers import sinkhorn
from numpyro_sb.numerics.batching import map_points
from numpyro_sb.numerics.ipf import ConvergenceError

BLOCK_SIZE = 1024
MIN_VARIANCE = 0.01  # Of the data's. Sharper couplings of a batch cost more and are no better.


class Pairs(NamedTuple):
    """Offsets of coupled points. The first `held_out_fraction` of the rows are held out."""

    starts: np.ndarray
    ends: np.ndarray
    held_out_fraction: float


def draw_sinkhorn_pairs(
    rng: np.random.Generator,
    source: TrainingSample,
    target: TrainingSample,
    variance: float,
    count: int,
) -> Pairs:
    """At least `count` pairs, coupled within batches as at σ²T = `variance`.

    Held-out points are coupled only with each other, so that no training pair contains one.
    """
    unit = np.sqrt(np.mean(source.scale * target.scale))
    sigma = np.sqrt(max(variance / unit**2, MIN_VARIANCE))
    count = BLOCK_SIZE * -(-count // BLOCK_SIZE)
    held_out_count = round(count * min(source.held_out_weight, target.held_out_weight))

    def draw_coupled_blocks(
        first: TrainingSample, last: TrainingSample, size: int
    ) -> list[np.ndarray]:
        shape = (-(-size // BLOCK_SIZE), BLOCK_SIZE)
        indices = rng.permutation(first.draw_indices(rng, shape[0] * BLOCK_SIZE))
        starts, ends = first.offsets[indices.reshape(shape)], last.draw(rng, *shape)
        for block_starts, block_ends in zip(starts, ends, strict=True):
            end_indices = _draw_end_indices(rng, block_starts / unit, block_ends / unit, sigma)
            block_ends[:] = block_ends[end_indices]
        order = np.argsort(indices[:size])
        return [np.concatenate(blocks)[order] for blocks in (starts, ends)]

    if held_out_count == 0:
        return Pairs._make((*draw_coupled_blocks(source, target, count), 0.0))
    held_out = [end.select(slice(end.held_out_count)) for end in (source, target)]
    training = [end.select(slice(end.held_out_count, None)) for end in (source, target)]
    first_rows = draw_coupled_blocks(held_out[0], held_out[1], held_out_count)
    last_rows = draw_coupled_blocks(training[0], training[1], count - held_out_count)
    starts, ends = map(np.concatenate, zip(first_rows, last_rows, strict=True))
    return Pairs(starts, ends, held_out_count / count)


def _draw_end_indices(
    rng: np.random.Generator, starts: np.ndarray, ends: np.ndarray, sigma: float
) -> np.ndarray:
    """For each start, the index of an end drawn from the Sinkhorn coupling."""
    try:
        bridge = sinkhorn(starts, ends, sigma=sigma, tolerance=3e-3, max_iterations=1000)
    except ConvergenceError:
        # Outliers slow the iteration. A wider kernel keeps the marginals, which matter more.
        return _draw_end_indices(rng, starts, ends, 2 * sigma)
    totals = np.cumsum(np.asarray(bridge.coupling()), axis=1)
    return np.sum(totals < rng.random((len(starts), 1)) * totals[:, -1:], axis=1)


def draw_mixture_pairs(
    trainer: Trainer, source: TrainingSample, target: TrainingSample, variance: float, count: int
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs from a Gaussian-mixture potential, fitted in an eighth of the updates."""
    initial_trainer = replace(
        trainer, num_updates=trainer.num_updates // 4, learning_rate=LEARNING_RATE
    )
    size = choose_component_count(source, target)
    potential = fit_mixture(initial_trainer, source, target, variance, size, "first potential")
    starts = source.draw(trainer.rng, count)
    ends = _draw_ends(draw_key(trainer.rng), potential, *put_on_device((variance, starts)))
    return starts, np.asarray(ends)


@jax.jit
def _draw_ends(key: Array, potential: MixturePotential, variance: Array, starts: Array) -> Array:
    return map_points(lambda k, x: potential.draw_end(k, x, variance), starts, key=key)
