"""Training data that stays on the device, and batches that are drawn there."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.numerics.noise import Noise

type Subset = Literal["training", "held_out", "all"]

# 2³² times the fractional parts of the golden ratio and √2. Their multiples cover a table, or the
# product of two, more evenly than independent draws, which lowers the noise of the gradient.
_STRIDES = (0x9E3779B9, 0x6A09E667)


class Example(NamedTuple):
    """A row of each table, a uniform number and standard normal noise; or batches of them."""

    columns: tuple[Array, ...]
    uniform: Array
    noise: Array


class ExampleTable(NamedTuple):
    """Weighted rows. The first are held out, with those of one data point next to each other."""

    columns: tuple[Array, ...]
    cumulative_weights: Array | None
    held_out_fraction: float


def make_table(
    columns: Sequence[np.ndarray], held_out_fraction: float = 0.0, weights: np.ndarray | None = None
) -> ExampleTable:
    """Copy the columns to the device. `held_out_fraction` is a fraction of the total weight."""
    cumulative = None if weights is None else np.cumsum(weights)[:-1] / weights.sum()
    return ExampleTable(put_on_device(tuple(columns)), put_on_device(cumulative), held_out_fraction)


@dataclass(frozen=True)
class Dataset:
    """One or two tables whose rows are drawn independently, and the dimension of the noise."""

    tables: Sequence[ExampleTable]
    noise_dim: int = 0

    @property
    def has_held_out(self) -> bool:
        return all(table.held_out_fraction > 0 for table in self.tables)

    def draw(self, rng: np.random.Generator, shape: tuple[int, int], subset: Subset) -> Example:
        """Batches of examples. Held-out batches are in order, so they share few data points."""
        ranges = [
            {"training": (boundary, 1), "held_out": (0, boundary), "all": (0, 1)}[subset]
            for *_, boundary in self.tables
        ]
        words = rng.integers(2**32, size=2 + len(self.tables), dtype=np.uint32)
        arrays = [table[:2] for table in self.tables]
        inputs = (arrays, np.array(ranges, np.float32), words, np.bool_(subset == "held_out"))
        return _draw_batches(*inputs, shape, self.noise_dim)


@partial(jax.jit, static_argnums=(4, 5))
def _draw_batches(
    tables: Any, ranges: Array, words: Array, is_ordered: Array, shape: tuple[int, int], dim: int
) -> Example:
    size, noise, columns = math.prod(shape), Noise(words[:2]), []
    counter = jnp.arange(size, dtype=jnp.uint32).reshape(shape)
    for index, (arrays, cumulative_weights) in enumerate(tables):
        bits = words[2 + index] + counter * np.uint32(_STRIDES[index])
        lattice = (bits >> 8).astype(jnp.float32) * 2.0**-24
        quantiles = jnp.where(is_ordered, (counter + lattice) / size, lattice)
        quantiles = ranges[index, 0] + (ranges[index, 1] - ranges[index, 0]) * quantiles
        if cumulative_weights is None:
            rows = (quantiles * len(arrays[0])).astype(jnp.int32)
        else:
            rows = jnp.searchsorted(cumulative_weights, quantiles, side="right")
        columns += [array.at[rows].get(mode="clip") for array in arrays]
    return Example(
        tuple(columns), noise.draw_uniform(0, shape), noise.draw_normal(1, (*shape, dim))
    )
