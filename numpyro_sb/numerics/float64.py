"""Run part of a float32 program in float64, without changing JAX's settings.

`jax.enable_x64` alone is not enough, because batching and lowering happen after it has exited.
A primitive whose rules enter it again is. Unlike `jax.export`, it allows host callbacks.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.interpreters import batching, mlir
from jax.interpreters.partial_eval import lower_jaxpr2

from numpyro_sb.numerics.packing import decode_words, encode_words
from numpyro_sb.numerics.tracing import map_equations, replace_equation

_precision_call = Primitive("precision_call")
_precision_call.multiple_results = True


def widen_array(leaf: Any) -> Any:
    """A float32, int32 or complex64 array in 64 bits, under x64. Anything else is unchanged."""
    widened = {"float32": np.float64, "int32": np.int64, "complex64": np.complex128}
    is_array = isinstance(leaf, jax.Array | np.ndarray | np.generic) and jax.config.jax_enable_x64
    return (
        leaf.astype(widened[leaf.dtype.name]) if is_array and leaf.dtype.name in widened else leaf
    )


def _narrow(array: Any) -> Any:
    with jax.enable_x64(False):
        dtype = jax.dtypes.canonicalize_dtype(array.dtype, allow_extended_dtype=True)
    return array.astype(dtype) if dtype != array.dtype else array


def call_with_precision(
    use_x64: bool, function: Callable[..., Any], *inputs: Any, is_sequential: bool = False
) -> Any:
    """`function(*inputs)`, traced and run with 64-bit types on or off.

    In a float32 program, 64-bit results are rounded to 32 bits. Inputs keep their types. Under
    `vmap`, a sequential function is mapped in a loop, so that its branches stay branches.
    """
    is_widened = use_x64 and not jax.config.jax_enable_x64
    if not (is_widened or is_sequential):
        return function(*inputs)

    def call() -> Any:
        outputs = function(*inputs)
        return jax.tree.map(_narrow, outputs) if is_widened else outputs

    with jax.enable_x64(use_x64):
        closed, outputs = jax.make_jaxpr(call, return_shape=True)()
        closed = lower_jaxpr2(closed) if closed.is_high else closed
        tracers = [x for x in closed.consts if isinstance(x, jax.core.Tracer)]

        def bind_tracers(*values: Any) -> list[Any]:
            remaining = iter(values)
            consts = [
                next(remaining) if isinstance(x, jax.core.Tracer) else x for x in closed.consts
            ]
            return jax.core.eval_jaxpr(closed.jaxpr, consts)

        jaxpr = jax.make_jaxpr(bind_tracers)(*tracers)
    results = _precision_call.bind(
        *tracers, jaxpr=jaxpr, use_x64=use_x64, is_sequential=is_sequential
    )
    return jax.tree.unflatten(jax.tree.structure(outputs), results)


def _encode_callback(equation: JaxprEqn) -> JaxprEqn:
    """JAX rounds a callback's arrays by the setting of the thread that runs it, so send words."""
    inputs, outputs = ([v.aval for v in each] for each in (equation.invars, equation.outvars))

    def convert(function: Callable[..., Any], arrays: Any, avals: list[Any]) -> list[Any]:
        pairs = zip(arrays, avals, strict=True)
        return [function(x, aval.dtype) if aval.dtype.itemsize == 8 else x for x, aval in pairs]

    def encode(arrays: Any, avals: list[Any]) -> list[Any]:
        return convert(lambda x, _: encode_words(x), arrays, avals)

    def run_on_host(*words: Any) -> list[Any]:
        with jax.enable_x64():
            arrays = convert(decode_words, [np.asarray(x) for x in words], inputs)
            results = equation.params["callback"](*jax.device_put(arrays))
        pairs: Any = zip(results, outputs, strict=True)
        return encode([np.asarray(x, aval.dtype) for x, aval in pairs], outputs)

    def call(*arrays: Any) -> list[Any]:
        shapes = jax.eval_shape(lambda x: encode(x, outputs), outputs)
        words = jax.pure_callback(run_on_host, shapes, *encode(arrays, inputs))
        return convert(decode_words, words, outputs)

    return replace_equation(equation, call)


def encode_callbacks(jaxpr: Jaxpr) -> Jaxpr:
    """The jaxpr with each `pure_callback` in it made to keep 64 bits."""

    def encode(equation: JaxprEqn) -> JaxprEqn:
        is_callback = equation.primitive.name == "pure_callback"
        avals: list[Any] = [v.aval for v in (*equation.invars, *equation.outvars)]
        return (
            _encode_callback(equation)
            if is_callback and any(x.dtype.itemsize == 8 for x in avals)
            else equation
        )

    return map_equations(encode, jaxpr)


def _evaluate(*inputs: Any, jaxpr: Jaxpr, use_x64: bool, is_sequential: bool) -> list[Any]:
    with jax.enable_x64(use_x64):
        return jax.jit(jaxpr_as_fun(jaxpr))(*inputs)


def _lower(context: Any, *inputs: Any, jaxpr: Jaxpr, use_x64: bool, is_sequential: bool) -> Any:
    with jax.enable_x64(use_x64):
        return mlir.lower_fun(jaxpr_as_fun(jaxpr), multiple_results=True)(context, *inputs)


def _batch(inputs: Any, axes: Any, *, jaxpr: Jaxpr, use_x64: bool, is_sequential: bool) -> Any:
    batched = {
        i: jnp.moveaxis(inputs[i], axis, 0) for i, axis in enumerate(axes) if axis is not None
    }

    def call(rows: dict[int, Any]) -> list[Any]:
        return jaxpr_as_fun(jaxpr)(*(rows.get(i, x) for i, x in enumerate(inputs)))

    mapped = partial(jax.lax.map, call) if is_sequential else jax.vmap(call)
    results = call_with_precision(use_x64, mapped, batched, is_sequential=is_sequential)
    return results, [0] * len(results)


_precision_call.def_impl(_evaluate)
_precision_call.def_effectful_abstract_eval(
    lambda *_, jaxpr, **__: (jaxpr.out_avals, jaxpr.effects)
)
mlir.register_lowering(_precision_call, _lower, cacheable=False)
batching.primitive_batchers[_precision_call] = _batch
