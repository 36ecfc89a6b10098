"""Counter-based random variates for the sweep.

Each call to `jax.random` adds about half a second of compilation on a CPU. A hashed counter fuses
into the arithmetic around it instead. Variates carry 23 random bits in either precision.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

_STREAM_COUNT = 2


def _hash_word(word: Any) -> Any:
    """A bijection of 32-bit words in which every input bit flips half of the output."""
    word = (word ^ (word >> 16)) * np.uint32(0x7FEB352D)
    word = (word ^ (word >> 15)) * np.uint32(0x846CA68B)
    return word ^ (word >> 16)


def get_seed(key: Array) -> Array:
    """Two words that represent a JAX key of any implementation."""
    words = jax.random.key_data(key)
    return words if words.shape[-1] == 2 else jax.random.bits(key, (2,), jnp.uint32)


def derive_seed(seed: Array, index: ArrayLike) -> Array:
    """Another seed for each index, by three Feistel rounds."""
    high, low = seed[..., 0], seed[..., 1]
    high ^= _hash_word(low + np.uint32(0x9E3779B9)) ^ jnp.asarray(index).astype(jnp.uint32)
    low += _hash_word(high)
    return jnp.stack([high ^ _hash_word(low), low], -1)


class Noise(NamedTuple):
    """A random key: a seed and a counter. Each `stream` may be drawn once per counter value."""

    seed: Any
    counter: Any = np.uint32(0)

    def advance(self) -> Noise:
        return Noise(self.seed, self.counter + np.uint32(_STREAM_COUNT))

    def _draw_single(self, stream: int, shape: tuple[int, ...], offset: ArrayLike) -> Array:
        first = _hash_word(self.seed[0] + self.counter + np.uint32(stream))
        index = lax.iota(jnp.uint32, math.prod(shape)).reshape(shape) + jnp.uint32(offset)
        bits = _hash_word(_hash_word(index + first) + self.seed[1] ^ first) >> 8 | 1
        return lax.bitcast_convert_type(bits, jnp.int32).astype(jnp.float32) * 2.0**-24

    def draw_uniform(self, stream: int, shape: tuple[int, ...]) -> Array:
        """Uniform on (0, 1)."""
        return self._draw_single(stream, shape, 0).astype(float)

    def draw_normal(self, stream: int, shape: tuple[int, ...]) -> Array:
        """Standard normal, by the Box-Muller transform."""
        radius = jnp.sqrt(-2 * jnp.log(self._draw_single(stream, shape, 0)))
        phase = self._draw_single(stream, shape, math.prod(shape)) - 0.5
        return (radius * _approximate_sine(np.float32(np.pi) * phase)).astype(float)


class HostNoise:
    """`Noise` for NumPy arrays, from a generator that advances by itself."""

    def __init__(self, rng: np.random.Generator) -> None:
        self._rng = rng

    def advance(self) -> HostNoise:
        return self

    def draw_uniform(self, stream: int, shape: tuple[int, ...]) -> np.ndarray:
        return self._rng.random(shape)

    def draw_normal(self, stream: int, shape: tuple[int, ...]) -> np.ndarray:
        return self._rng.standard_normal(shape)


def _approximate_sine(angle: Array) -> Array:
    """sin on [-π/2, π/2] to float32 accuracy. Unlike XLA's own, a polynomial vectorises."""
    total = 1.0 - angle**2 / (10 * 11)
    for power in (8, 6, 4, 2):
        total = 1.0 - total * angle**2 * (1 / (power * (power + 1)))
    return angle * total
