"""Store a pytree of arrays losslessly as one array of 32-bit words.

A float32 program can then carry float64 values, and a compiled call that returns the pytree
allocates one buffer, not one per leaf.
"""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from numpyro_sb.numerics.namespaces import get_namespace


def encode_words(array: Any) -> Any:
    """The bits of a 32-bit or 64-bit array, as words on a new last axis."""
    if isinstance(array, jax.Array):
        words = lax.bitcast_convert_type(array, jnp.uint32)
        return words.reshape(*array.shape, array.dtype.itemsize // 4)
    return np.asarray(array)[..., None].copy().view(np.uint32)


def decode_words(words: Any, dtype: Any) -> Any:
    """The inverse of `encode_words`."""
    if isinstance(words, jax.Array):
        return lax.bitcast_convert_type(words, dtype).reshape(words.shape[:-1])
    return np.ascontiguousarray(words).view(dtype)[..., 0]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Packed[Tree]:
    """A pytree as the words of one float vector. Integer leaves are stored as floats too."""

    words: Any
    dtype: np.dtype = dataclasses.field(metadata={"static": True})
    tree: Any = dataclasses.field(metadata={"static": True})
    specs: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(
        metadata={"static": True}
    )

    def unpack(self) -> Tree:
        vector = decode_words(self.words.reshape(-1, self.dtype.itemsize // 4), self.dtype)
        leaves, start = [], 0
        for shape, dtype in self.specs:
            leaves.append(vector[start : start + math.prod(shape)].reshape(shape).astype(dtype))
            start += math.prod(shape)
        return jax.tree.unflatten(self.tree, leaves)


def pack_tree[Tree](value: Tree, dtype: Any) -> Packed[Tree]:
    """Pack NumPy leaves on the host, and JAX leaves on their device. `dtype` must hold them all."""
    leaves, tree = jax.tree.flatten(value)
    xp: Any = jnp if any(isinstance(leaf, jax.Array) for leaf in leaves) else np
    words = encode_words(xp.concatenate([leaf.ravel().astype(dtype) for leaf in leaves]))
    return Packed(
        words.ravel(),
        np.dtype(dtype),
        tree,
        tuple((leaf.shape, np.dtype(leaf.dtype)) for leaf in leaves),
    )


def stack_rows(rows: Sequence[Any]) -> Any:
    """`stack` of scalars and vectors as floats. Under a trace, it compiles to one XLA kernel."""
    if all(get_namespace(row) is np for row in rows):
        return np.array(np.broadcast_arrays(*rows), float)
    index = np.arange(len(rows))[:, None]
    stacked = jnp.zeros((len(rows), 1))
    for position, row in enumerate(rows):
        stacked = jnp.where(index == position, jnp.asarray(row, float), stacked)
    return stacked
