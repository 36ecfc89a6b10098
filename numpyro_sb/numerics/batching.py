"""Work on many points a block at a time, so that memory does not grow with their number."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Jaxpr, subjaxprs

from numpyro_sb.numerics import devices
from numpyro_sb.numerics.namespaces import get_namespace

_PROBE_ROWS = 1009  # A prime, so that an axis of this length is almost surely the batch axis.


def matmul(left: Any, right: Any) -> Any:
    """A matrix product at full precision, which is not the default on accelerators."""
    return np.matmul(left, right) if get_namespace(left, right) is np else _matmul(left, right)


def _matmul(left: Array, right: Array) -> Array:
    if left.ndim > 2 or right.ndim > 2:
        return jnp.matmul(left, right, precision="highest")
    dtype = jnp.promote_types(left.dtype, right.dtype)
    return jax.lax.dot(left.astype(dtype), right.astype(dtype), precision="highest")


def partition_evenly(size: int, limit: int) -> tuple[int, int]:
    """The count and size of the fewest equal blocks, of at most `limit`, that cover `size`."""
    num_blocks = max(1, math.ceil(size / limit))
    return num_blocks, math.ceil(size / num_blocks)


def choose_block_rows(function: Callable[..., Any], *arrays: Any) -> int:
    """The most rows of `arrays` that the device should pass to `function` at once.

    The function is traced, to measure its largest intermediate array.
    """
    profile = devices.get_device_profile()
    blocks = [jax.ShapeDtypeStruct((_PROBE_ROWS, *a.shape[1:]), a.dtype) for a in arrays]
    sizes = _iterate_batched_sizes(jax.make_jaxpr(lambda *inputs: function(*inputs))(*blocks).jaxpr)
    entries_per_row = max(max(sizes, default=0) // _PROBE_ROWS, 1)
    return min(max(profile.max_block_entries // entries_per_row, 1), profile.max_block_rows)


def _iterate_batched_sizes(jaxpr: Jaxpr) -> Iterator[int]:
    for equation in jaxpr.eqns:
        shapes = (getattr(variable.aval, "shape", ()) for variable in equation.outvars)
        yield from (size for size in map(math.prod, shapes) if size % _PROBE_ROWS == 0)
    for nested in subjaxprs(jaxpr):
        yield from _iterate_batched_sizes(nested)


def scan_blocks(
    function: Callable[..., tuple[Any, Any]], carry: Any, *arrays: Any, max_rows: int
) -> tuple[Any, Any]:
    """Scan `function(carry, is_valid, *blocks) -> (carry, outputs by row)` over blocks of rows.

    The last block is padded with copies of the last row, for which `is_valid` is false. Unlike a
    shorter block, that needs no second compilation.
    """
    size = len(arrays[0])
    if size <= max_rows:
        return function(carry, np.ones(size, bool), *arrays)
    num_blocks, block_rows = partition_evenly(size, max_rows)
    index = jnp.arange(num_blocks * block_rows).reshape(num_blocks, block_rows)
    blocks = [array[jnp.minimum(index, size - 1)] for array in arrays]
    carry, outputs = jax.lax.scan(
        lambda c, block: function(c, *block), carry, (index < size, *blocks)
    )
    return carry, jax.tree.map(lambda y: y.reshape(index.size, *y.shape[2:])[:size], outputs)


def map_points(function: Callable[..., Any], *points: Array, key: Array | None = None) -> Any:
    """Apply a function of single points, of shape (d,), over all their leading axes.

    With `key`, the function takes a key of its own as its first argument. A gradient recomputes
    each block, so that it too holds only one block's intermediate arrays.
    """
    batch = points[0].shape[:-1]
    if not batch:
        return function(*points) if key is None else function(key, *points)
    size = math.prod(batch)
    rows = [jnp.reshape(array, (size, array.shape[-1])) for array in points]
    if key is not None:
        rows.insert(0, jax.random.split(key, size))
    batched, max_rows = jax.vmap(function), devices.CPU.max_block_rows
    if size > max_rows and devices.get_device_profile() is not devices.CPU:
        max_rows = choose_block_rows(batched, *rows)
    if size > max_rows:
        batched = jax.checkpoint(batched, prevent_cse=False)
    _, results = scan_blocks(
        lambda carry, _, *block: (carry, batched(*block)), None, *rows, max_rows=max_rows
    )
    return jax.tree.map(lambda result: result.reshape(batch + result.shape[1:]), results)
