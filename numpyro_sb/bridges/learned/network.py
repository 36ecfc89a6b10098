"""A network as a pytree of arrays alone, so that a bridge which holds one can pass through jit."""

from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.extras import import_extra
from numpyro_sb.numerics import arguments


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Network:
    """The arrays of a module, and what else it takes to rebuild it, such as its activations."""

    arrays: tuple[Array, ...]
    structure: Any = field(metadata={"static": True})
    others: tuple[Any, ...] = field(metadata={"static": True})

    @classmethod
    def from_module(cls, module: Any) -> Network:
        leaves, structure = jax.tree.flatten(module)
        is_array = import_extra("equinox").is_array
        arrays = tuple(jnp.asarray(leaf) for leaf in leaves if is_array(leaf))
        return cls(arrays, structure, tuple(None if is_array(leaf) else leaf for leaf in leaves))

    @property
    def module(self) -> Any:
        arrays = iter(self.arrays)
        leaves = [next(arrays) if other is None else other for other in self.others]
        return jax.tree.unflatten(self.structure, leaves)

    def __call__(self, x: Array, t: Array) -> Array:
        return self.module(x, t).astype(x.dtype)


def make_network(rng: np.random.Generator, module: Any, dim: int, width: int | None) -> Network:
    """The custom module, checked, or else the default one."""
    if module is None:
        from numpyro_sb.bridges.learned.perceptron import initialize_perceptron

        size = (
            min(max(64, 4 * dim), 256)
            if width is None
            else arguments.validate_count(width, "width")
        )
        return Network.from_module(initialize_perceptron(rng, dim, size))
    if width is not None:
        raise ValueError(f"width={width} sets the default network; omit it when passing network")
    network = Network.from_module(module)
    if not callable(module) or not network.arrays:
        raise TypeError(
            "network must be an Equinox module, or another callable pytree, that holds arrays; "
            f"got {module!r:.60}"
        )
    expected = f"network(x, t) must map a point of shape ({dim},) and a time to shape ({dim},)"
    try:
        shape = jax.eval_shape(lambda: network(jnp.zeros(dim), jnp.zeros(()))).shape
    except (TypeError, ValueError, AttributeError) as error:
        raise ValueError(f"{expected}, but calling it failed: {error}") from error
    if shape != (dim,):
        raise ValueError(f"{expected}, but it returned shape {shape}")
    return network
