"""The default network. Importing this module loads Equinox."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.extras import import_extra
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.numerics.batching import matmul

eqx = import_extra("equinox")

DEPTH = 3
NUM_FREQUENCIES = 4


class Perceptron(eqx.Module):  # type: ignore[name-defined]
    """a + tanh(b) x, where a and b come from SiLU layers on x, t and a few cosines of t.

    The second term lets every coordinate be scaled without passing through the layers.
    """

    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __call__(self, x: Array, t: Array) -> Array:
        cosines = jnp.cos(t * (np.pi * np.arange(1, NUM_FREQUENCIES + 1)).astype(x.dtype))
        hidden = jnp.concatenate([x, 2 * t[None] - 1, cosines])
        for weight, bias in zip(self.weights[:-1], self.biases[:-1], strict=True):
            hidden = jax.nn.silu(matmul(hidden, weight) + bias)
        shift, slope = jnp.split(matmul(hidden, self.weights[-1]) + self.biases[-1], 2)
        return shift + jnp.tanh(slope) * x


def initialize_perceptron(rng: np.random.Generator, dim: int, width: int) -> Perceptron:
    """A network whose output is zero, so that training starts from the closed form."""
    sizes = [dim + 1 + NUM_FREQUENCIES, *[width] * DEPTH]
    weights = [rng.normal(size=(m, n)) * np.sqrt(2 / m) for m, n in itertools.pairwise(sizes)]
    weights[0][:dim] *= np.sqrt(sizes[0] / dim)  # A few coordinates count as much as the time does.
    biases = [0.5 * rng.normal(size=width) for _ in range(DEPTH)]
    last = np.zeros((width, 2 * dim))
    return Perceptron(*put_on_device(((*weights, last), (*biases, last[0]))))
