"""Primitives for code that runs in NumPy on host arrays, and in JAX on any others.

A branch on a NumPy value is taken in Python, even under a trace, so the other is not compiled.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from numpyro_sb.numerics.arguments import is_traced


def get_namespace(*trees: Any) -> Any:
    """`jax.numpy` if any leaf is a JAX array or a tracer, and otherwise `numpy`."""
    return jnp if any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(trees)) else np


def run_while[State](
    condition: Callable[[State], Any], body: Callable[[State], State], state: State
) -> State:
    """`lax.while_loop`, or a Python loop over a state on the host."""
    if get_namespace(state) is jnp:
        return jax.lax.while_loop(condition, body, state)
    while condition(state):
        state = body(state)
    return state


def cond(
    predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any
) -> Any:
    if get_namespace(predicate) is jnp:
        return jax.lax.cond(predicate, if_true, if_false, *operands)
    return (if_true if predicate else if_false)(*operands)


def switch(index: Any, branches: Sequence[Callable[[], Any]]) -> Any:
    return jax.lax.switch(index, branches) if get_namespace(index) is jnp else branches[index]()


def fori_loop[Carry](count: Any, body: Callable[[Any, Carry], Carry], carry: Carry) -> Carry:
    if get_namespace(count) is jnp:
        # An unsigned index needs no check for negative values.
        return jax.lax.fori_loop(np.uint32(0), count.astype(np.uint32), body, carry)
    for index in range(count):
        carry = body(np.uint32(index), carry)
    return carry


def materialize(array: Any) -> Any:
    """Keep XLA from computing `array` again in each kernel that reads it."""
    return jax.lax.optimization_barrier(array) if get_namespace(array) is jnp else array


def run_if[State](condition: Any, function: Callable[[State], State], state: State) -> State:
    """`function(state)` if `condition` holds, and otherwise `state`."""
    return cond(condition, function, lambda unchanged: unchanged, state)


def select_tree[Tree](condition: Any, first: Tree, second: Tree) -> Tree:
    """`first` if the scalar `condition` holds, and otherwise `second`."""
    if get_namespace(condition) is jnp:
        return jax.tree.map(lambda a, b: jnp.where(condition, a, b), first, second)
    return first if condition else second


def detach[Tree](tree: Tree) -> Tree:
    """The values without derivatives. Under `grad` alone they are concrete; host arrays stay so."""
    return jax.tree.map(lambda x: jax.lax.stop_gradient(x) if is_traced(x) else x, tree)


def solve_upper_triangular(matrix: Any, vector: Any, *, transpose: bool = False) -> Any:
    """x in `matrix` · x = `vector`, or in its transpose. The diagonal must have no zero."""
    if get_namespace(matrix) is jnp:
        return jax.scipy.linalg.solve_triangular(matrix, vector, trans=int(transpose))
    from scipy.linalg import solve_triangular

    return solve_triangular(matrix, vector, trans=int(transpose), check_finite=False)
