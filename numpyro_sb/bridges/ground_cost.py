"""A user's cost function between two points, as a pytree of the arrays that it closes over."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.layout import PointLayout, Points
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.tracing import FunctionTracer, TracedFunction

CostFunction = Callable[[Points, Points], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class GroundCost:
    """cost(x, y) on flat points, with its arguments swapped once it is reversed."""

    function: TracedFunction
    is_reversed: bool = field(metadata={"static": True})

    def reverse(self) -> Self:
        return replace(self, is_reversed=not self.is_reversed)

    @jax.jit
    def compute_block(self, starts: Array, ends: Array) -> Array:
        """The cost of each pair, shape (len(starts), len(ends))."""
        # Outside a float64 scope the arrays are held in 32 bits, whatever the trace had.
        variables = self.function.program.jaxpr.invars
        pairs: Any = zip(self.function.data, variables, strict=False)
        function = replace(self.function, data=[x.astype(v.aval.dtype) for x, v in pairs])

        def compute_cost(start: Array, end: Array) -> Array:
            return function(end, start) if self.is_reversed else function(start, end)

        return jax.vmap(jax.vmap(compute_cost, (None, 0)), (0, None))(starts, ends)


def trace_cost(cost: CostFunction, layout: PointLayout, uses_float64: bool) -> GroundCost:
    """Check `cost`, and trace it in float64 or in JAX's default precision."""
    if not callable(cost):
        raise TypeError(f"cost must be a function cost(x, y) of two points; got {cost!r:.60}")

    def compute_flat(x: Array, y: Array) -> Array:
        return arguments.validate_scalar(
            cost(layout.unflatten(x), layout.unflatten(y)), "cost(x, y)"
        )

    tracer = FunctionTracer(cost, ())
    with jax.enable_x64(uses_float64 or jax.config.jax_enable_x64):
        point = jax.ShapeDtypeStruct((layout.dim,), jnp.result_type(float))
        function = tracer.trace(compute_flat, point, point)
    if uses_float64:
        tracer.release_conversions()
        function = jax.tree.map(_narrow_array, function)
    return GroundCost(function, False)


def _narrow_array(array: Array) -> Array:
    is_wide = array.dtype.name in ("float64", "int64")
    return jnp.asarray(np.asarray(array)) if is_wide else array
