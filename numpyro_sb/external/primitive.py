"""An external call as a JAX primitive, which the sampler can find and mark in a jaxpr."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn, Primitive, jaxprs_in_params
from jax.interpreters import ad, batching, mlir

from numpyro_sb.external.calls import Signature
from numpyro_sb.external.host_function import HostFunction, Purpose
from numpyro_sb.numerics.callbacks import call_host
from numpyro_sb.numerics.tracing import TracedFunction

# It maps rows of inputs to rows of outputs, over any leading axes.
external_callback = Primitive("external_callback")


def _infer_output(inputs: Any, *, function: HostFunction, signature: Signature, **_: Any) -> Any:
    return inputs.update(shape=(*inputs.shape[:-1], function.count_outputs(signature)))


def _evaluate(
    inputs: Any, *, function: HostFunction, signature: Signature, purpose: Purpose
) -> Any:
    return jnp.asarray(function.evaluate(np.asarray(inputs), signature, purpose), inputs.dtype)


def _call_under_trace(inputs: Any, *, function: HostFunction, **options: Any) -> Any:
    like = jnp.zeros(
        (*inputs.shape[:-1], function.count_outputs(options["signature"])), inputs.dtype
    )
    return call_host(partial(function.evaluate, **options), like, inputs, is_pure=True)


def _batch(inputs: Any, axes: Any, **parameters: Any) -> tuple[Any, int]:
    return external_callback.bind(jnp.moveaxis(inputs[0], axes[0], 0), **parameters), 0


def _raise_for_derivative(*_: Any, function: HostFunction, **__: Any) -> None:
    raise TypeError(
        "An external function has no second derivative."
        if function.returns_gradient
        else "An external function has no gradient unless it is wrapped with returns_gradient=True."
    )


external_callback.def_impl(_evaluate)
external_callback.def_abstract_eval(_infer_output)
mlir.register_lowering(
    external_callback, mlir.lower_fun(_call_under_trace, multiple_results=False), cacheable=False
)
batching.primitive_batchers[external_callback] = _batch
ad.primitive_jvps[external_callback] = _raise_for_derivative


def list_external_functions(jaxpr: Jaxpr) -> Iterator[HostFunction]:
    for equation in jaxpr.eqns:
        if equation.primitive is external_callback:
            yield equation.params["function"]
        for body in jaxprs_in_params(equation.params):
            yield from list_external_functions(body)


def mark_external_calls(function: TracedFunction, purpose: Purpose) -> TracedFunction:
    def mark(equation: JaxprEqn) -> JaxprEqn:
        if equation.primitive is not external_callback:
            return equation
        return equation.replace(params=equation.params | {"purpose": purpose})

    return function.rewrite(mark)
