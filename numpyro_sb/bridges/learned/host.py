"""Training is driven from the host: keys to NumPy generators, and host arrays to the device."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.numerics.arguments import is_traced, validate_random_key


def require_untraced(*values: Any) -> None:
    if is_traced(values):
        raise TypeError("training cannot run under jit or vmap; a trained bridge can")


def put_on_device(tree: Any) -> Any:
    """Host numbers as arrays of JAX's default float type."""
    dtype = jnp.result_type(float)
    return jax.device_put(jax.tree.map(lambda leaf: np.asarray(leaf, dtype), tree))


def make_generator(key: Array) -> np.random.Generator:
    """A host generator seeded by `key`. Unlike `jax.random`, it needs no compilation."""
    words = jax.random.key_data(validate_random_key(key))
    require_untraced(words)
    return np.random.default_rng(np.asarray(words))


def draw_key(rng: np.random.Generator) -> Array:
    return jax.random.key(rng.integers(2**31))
