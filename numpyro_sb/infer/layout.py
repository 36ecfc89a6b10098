"""Where each leaf of a pytree lies in a flat vector."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array


class Layout(NamedTuple):
    """Hashable and picklable, unlike the closure that `ravel_pytree` returns.

    A position with no coordinates is flattened to one that nothing reads.
    """

    tree: Any
    shapes: tuple[tuple[int, ...], ...]

    @staticmethod
    def from_position(position: Any) -> Layout:
        leaves, tree = jax.tree.flatten(position)
        return Layout(tree, tuple(np.shape(leaf) for leaf in leaves))

    @property
    def is_empty(self) -> bool:
        return not any(map(math.prod, self.shapes))

    @property
    def site_sizes(self) -> tuple[int, ...]:
        return tuple(filter(None, map(math.prod, self.shapes))) or (1,)

    @property
    def dim(self) -> int:
        return sum(self.site_sizes)

    def flatten(self, position: Any) -> Array:
        if self.is_empty:
            return jnp.zeros(1)
        return jnp.concatenate([jnp.ravel(leaf) for leaf in jax.tree.leaves(position)], dtype=float)

    def unflatten(self, flat: Any) -> Any:
        """Leading axes of `flat` become leading axes of every leaf."""
        ends = np.cumsum([math.prod(shape) for shape in self.shapes])
        leaves = [
            flat[..., end - math.prod(shape) : end].reshape(flat.shape[:-1] + shape)
            for end, shape in zip(ends.tolist(), self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.tree, leaves)
