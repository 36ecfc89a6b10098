"""Call the host from a compiled program, without loss of precision."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import io_callback
from jax.experimental.buffer_callback import buffer_callback

from numpyro_sb.numerics.packing import decode_words, encode_words


def call_host[Tree](
    function: Callable[..., Any], like: Tree, *inputs: Any, is_pure: bool = False
) -> Tree:
    """Call `function` on NumPy arrays, as words, so that JAX's setting cannot round them."""
    specs = jax.tree.leaves(jax.eval_shape(lambda: jax.tree.map(jnp.asarray, like)))
    leaves, tree = jax.tree.flatten(jax.tree.map(jnp.asarray, inputs))
    dtypes, outputs = (
        [leaf.dtype for leaf in leaves],
        [jax.eval_shape(encode_words, spec) for spec in specs],
    )

    def compute(*words: Any) -> list[np.ndarray]:
        arrays = [
            decode_words(np.asarray(each).copy(), dtype)
            for each, dtype in zip(words, dtypes, strict=True)
        ]
        results = jax.tree.leaves(function(*jax.tree.unflatten(tree, arrays)))
        return [
            encode_words(np.asarray(x, spec.dtype)) for x, spec in zip(results, specs, strict=True)
        ]

    def write(_: Any, buffers: Any, *words: Any) -> None:
        for buffer, result in zip(buffers, compute(*words), strict=True):
            np.copyto(np.asarray(buffer), result)

    # On a CPU, io_callback copies large arguments on the thread pool that is running its caller,
    # and waits for ever if no thread is free.
    words = lax.platform_dependent(
        *map(encode_words, leaves),
        cpu=buffer_callback(write, outputs, has_side_effect=not is_pure),
        default=partial(jax.pure_callback if is_pure else io_callback, compute, outputs),
    )
    return jax.tree.unflatten(
        jax.tree.structure(like),
        [decode_words(x, spec.dtype) for x, spec in zip(words, specs, strict=True)],
    )
