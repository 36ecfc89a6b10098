"""A log density on flat vectors, evaluated for a batch of walkers."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from numpyro_sb.external.host_function import HostFunction, Purpose
from numpyro_sb.external.primitive import list_external_functions, mark_external_calls
from numpyro_sb.external.prior import compute_internal_terms
from numpyro_sb.mcmc.cost import EvaluationCost, estimate_cost
from numpyro_sb.numerics.float64 import encode_callbacks
from numpyro_sb.numerics.tracing import FunctionTracer, TracedFunction, replace_equation

type Differentiation = Literal["auto", "forward", "none"]
# Forward mode costs one pass per coordinate; past this, gradient-free moves are the cheaper.
_MAX_AUTOMATIC_FORWARD_DIM = 256
_MIN_LARGE_MATRIX_SIZE = 2**14


def estimate_function_cost(function: TracedFunction) -> EvaluationCost:
    jaxpr = function.program.jaxpr
    return estimate_cost(jaxpr, set(jaxpr.invars[len(function.data) :]))


def _keep_matrix_on_left(equation: JaxprEqn) -> JaxprEqn:
    """Keep XLA from swapping the operands of a large matrix and a vector, once that is batched.

    On a CPU it copies the right operand at every product, which for a design matrix takes up to
    three times as long as the product.
    """
    shapes = [getattr(variable.aval, "shape", ()) for variable in equation.invars]
    if equation.primitive is not lax.dot_general_p or list(map(len, shapes)) != [2, 1]:
        return equation

    def multiply(matrix: Array, vector: Array) -> Array:
        product = lax.dot_general_p.bind(matrix, vector, **equation.params)
        return lax.optimization_barrier(product)

    is_large = math.prod(shapes[0]) >= _MIN_LARGE_MATRIX_SIZE
    return replace_equation(equation, multiply) if is_large else equation


def map_columns(function: TracedFunction, columns: Array) -> Any:
    """`vmap` over columns, in chunks whose intermediate arrays fit in memory together."""
    cost, count = estimate_function_cost(function), columns.shape[1]
    largest, total = (2**18, 2**24) if jax.default_backend() == "cpu" else (2**26, 2**29)
    limit = max(1, min(largest // cost.largest_size, total // max(cost.total_size, 1), count))
    chunk = max(size for size in range(1, limit + 1) if count % size == 0)

    def apply(function: TracedFunction, columns: Array, chunk: int) -> Any:
        if chunk == count > 1:
            return jax.vmap(function, 1, -1)(columns)
        rows = lax.map(function, columns.T, batch_size=chunk if chunk > 1 else None)
        return jax.tree.map(lambda x: jnp.moveaxis(x, 0, -1), rows)

    if chunk > 1 and jax.default_backend() == "cpu":
        function = function.rewrite(_keep_matrix_on_left)
    if not function.program.has_callback:
        return apply(function, columns, chunk)
    trace = jax.make_jaxpr(apply, static_argnums=2, return_shape=True)
    try:
        jaxpr, outputs = trace(function, columns, chunk)
    except NotImplementedError:  # a callback without a vmap_method
        jaxpr, outputs = trace(function, columns, 0)
    results = jax.core.eval_jaxpr(encode_callbacks(jaxpr), jaxpr.consts, *function.data, columns)
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedDensity:
    """The `Density` of two functions of one point.

    If they call an external function, `log_prior` holds their other terms. Where that is not above
    `min_log_prior`, the density is zero and no call is made.
    """

    value: TracedFunction
    value_and_gradient: TracedFunction | None
    log_prior: TracedFunction | None = None
    min_log_prior: Any = None

    @property
    def externals(self) -> tuple[HostFunction, ...]:
        jaxpr = self.value.program.jaxpr
        return tuple(dict.fromkeys(list_external_functions(jaxpr))) if self.log_prior else ()

    def bound_prior(self, min_log_prior: Any) -> TracedDensity:
        return dataclasses.replace(self, min_log_prior=min_log_prior) if self.log_prior else self

    def compute_log_priors(self, positions: Array) -> Array | None:
        return map_columns(self.log_prior, positions) if self.log_prior else None

    def _evaluate(self, function: TracedFunction, positions: Array) -> list[Array]:
        if (log_priors := self.compute_log_priors(positions)) is None:
            return jax.tree.leaves(map_columns(function, positions))
        is_kept = log_priors > (-jnp.inf if self.min_log_prior is None else self.min_log_prior)
        outputs = jax.tree.leaves(map_columns(function, jnp.where(is_kept, positions, jnp.nan)))
        return [
            jnp.where(is_kept, x, fill) for x, fill in zip(outputs, (-jnp.inf, 0), strict=False)
        ]

    def compute_values(self, positions: Array) -> Array:
        return self._evaluate(self.value, positions)[0]

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        if self.value_and_gradient is None:
            return self.compute_values(positions), jnp.zeros_like(positions)
        values, gradients = self._evaluate(self.value_and_gradient, positions)
        return values, gradients


def trace_gradient(
    tracer: FunctionTracer,
    logdensity_fn: Callable[[Array], Array],
    dim: int,
    differentiation: Differentiation,
) -> TracedFunction | None:
    """`"auto"` takes reverse mode where JAX can, then forward mode, then no gradient.

    The Python function is differentiated, and not its jaxpr, because a custom derivative may close
    over values of the trace that it was defined in.
    """

    def differentiate_forward(x: Array) -> tuple[Array, Array]:
        return jax.jacfwd(lambda x: (logdensity_fn(x),) * 2, has_aux=True)(x)[::-1]

    point = jax.ShapeDtypeStruct((dim,), jnp.result_type(float))
    if differentiation != "auto":
        return tracer.trace(differentiate_forward, point) if differentiation == "forward" else None
    for function in [jax.value_and_grad(logdensity_fn), differentiate_forward][
        : 1 + (dim <= _MAX_AUTOMATIC_FORWARD_DIM)
    ]:
        try:
            return tracer.trace(function, point)
        except ValueError, TypeError, NotImplementedError:
            continue
    return None


def make_density(
    tracer: FunctionTracer, value: TracedFunction, gradient: TracedFunction | None, dim: int
) -> TracedDensity:
    jaxpr = value.program.jaxpr
    if not any(list_external_functions(jaxpr)):
        return TracedDensity(value, gradient)
    point = jax.ShapeDtypeStruct((dim,), jnp.result_type(float))
    return TracedDensity(
        mark_external_calls(value, Purpose.DENSITY),
        gradient and mark_external_calls(gradient, Purpose.DENSITY),
        tracer.trace(lambda x: compute_internal_terms(jaxpr, *value.data, x), point),
    )
