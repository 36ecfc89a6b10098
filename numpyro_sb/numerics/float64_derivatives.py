"""Differentiable float64 steps inside a float32 program, with JAX's setting left unchanged.

JAX batches, differentiates and lowers a function after `jax.enable_x64` has exited. The primitive
here holds the Python function instead, and its rules compose those transformations inside the
scope, so derivatives of any order are computed in float64 too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from numpyro_sb.numerics.arguments import is_traced
from numpyro_sb.numerics.namespaces import detach, get_namespace

type FlatFunction = Callable[..., Sequence[Any]]

_float64_call = Primitive("float64_call")
_float64_call.multiple_results = True


class SplitFloat[Tree](NamedTuple):
    """Arrays as the sum of two terms, which keep 48 bits when each is rounded to float32."""

    leading: Tree
    remainder: Tree

    def join(self) -> Tree:
        return jax.tree.map(lambda a, b: a + b, self.leading, self.remainder)


def split_floats[Tree](tree: Tree) -> SplitFloat[Tree]:
    """The nearest float32 values, and what they omit. Only the first has a derivative."""

    def compute_remainder(array: Any) -> Any:
        xp, array = get_namespace(array), detach(array)
        rounded = array.astype("float32") if xp is np else jax.lax.reduce_precision(array, 8, 23)
        is_finite = xp.isfinite(rounded)
        return xp.where(is_finite, array, 0) - xp.where(is_finite, rounded, 0)

    remainder = jax.tree.map(compute_remainder, tree)
    return SplitFloat(jax.tree.map(lambda a, b: a - b, tree, remainder), remainder)


def run_in_float64(is_enabled: bool, function: Callable[..., Any], *inputs: Any) -> Any:
    """`function(*inputs)`; if `is_enabled`, computed in float64 and rounded back to float32.

    `function` must not close over traced values.
    """
    if not is_enabled or jax.config.jax_enable_x64:
        return function(*inputs)
    leaves, input_tree = jax.tree.flatten(inputs)
    output_trees = []

    def call_flat(*leaves: Any) -> list[Any]:
        outputs, output_tree = jax.tree.flatten(function(*jax.tree.unflatten(input_tree, leaves)))
        output_trees.append(output_tree)
        return outputs

    if is_traced(leaves):
        outputs = _float64_call.bind(*map(jnp.asarray, leaves), function=call_flat)
    else:
        # Evaluating at once, even inside a trace, keeps all the bits of float64 host arrays.
        with jax.core.eval_context():
            outputs = _evaluate(*leaves, function=call_flat)
    return jax.tree.unflatten(output_trees[0], outputs)


def diagonalize(matrices: Array) -> tuple[Array, Array]:
    """`eigh` in float64, because float32 loses the eigenvalues of coordinates in small units."""
    values, vectors = run_in_float64(True, jnp.linalg.eigh, matrices)
    return values, vectors


@partial(jax.jit, static_argnums=1)
def _convert(leaves: Sequence[Array], dtypes: tuple[tuple[str, str], ...]) -> list[Array]:
    names = dict(dtypes)
    return [x.astype(names[x.dtype.name]) if x.dtype.name in names else x for x in leaves]


def _evaluate(*inputs: Any, function: FlatFunction) -> list[Array]:
    with jax.enable_x64(True):
        outputs = function(*_convert(inputs, (("float32", "float64"),)))
        return _convert(outputs, (("float64", "float32"), ("int64", "int32")))


def _evaluate_shapes(*avals: Any, function: FlatFunction) -> list[Any]:
    inputs = (jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals)
    outputs = jax.eval_shape(partial(_evaluate, function=function), *inputs)
    return [jax.core.ShapedArray(output.shape, output.dtype) for output in outputs]


def _lower(context: Any, *inputs: Any, function: FlatFunction) -> Any:
    with jax.enable_x64(True):
        evaluate = partial(_evaluate, function=function)
        return mlir.lower_fun(evaluate, multiple_results=True)(context, *inputs)


def _batch(inputs: Any, axes: Any, *, function: FlatFunction) -> tuple[Any, list[int]]:
    outputs = _float64_call.bind(*inputs, function=jax.vmap(function, tuple(axes)))
    return outputs, [0] * len(outputs)


def _merge(is_first: Sequence[bool], first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
    """The items of `first` where `is_first` holds, and those of `second` elsewhere."""
    iterators = iter(second), iter(first)
    return [next(iterators[flag]) for flag in is_first]


def _select(is_selected: Sequence[bool], items: Sequence[Any], value: bool = True) -> list[Any]:
    return [item for flag, item in zip(is_selected, items, strict=True) if flag == value]


def _differentiate(primals: Any, tangents: Any, *, function: FlatFunction) -> tuple[Any, Any]:
    outputs = _float64_call.bind(*primals, function=function)
    is_active = [not isinstance(tangent, ad.Zero) for tangent in tangents]
    is_float = [bool(jnp.issubdtype(output.dtype, jnp.floating)) for output in outputs]

    def compute_tangents(*leaves: Any) -> list[Any]:
        values, directions = leaves[: len(is_active)], leaves[len(is_active) :]
        constants = _select(is_active, values, False)
        return jax.jvp(
            lambda *active: _select(is_float, function(*_merge(is_active, active, constants))),
            _select(is_active, values),
            list(directions),
        )[1]

    results = _float64_call.bind(*primals, *_select(is_active, tangents), function=compute_tangents)
    zeros = [ad.Zero(jax.typeof(y).to_tangent_aval()) for y in _select(is_float, outputs, False)]
    return outputs, _merge(is_float, results, zeros)


def _transpose(cotangents: Any, *inputs: Any, function: FlatFunction) -> list[Any]:
    is_linear = [ad.is_undefined_primal(leaf) for leaf in inputs]
    is_used = [not isinstance(cotangent, ad.Zero) for cotangent in cotangents]
    if not any(is_used):
        return [None] * len(inputs)
    known = _select(is_linear, inputs, False)
    shapes, known_count = [leaf.aval.shape for leaf in _select(is_linear, inputs)], len(known)

    def compute_cotangents(*leaves: Any) -> list[Any]:
        constants = leaves[:known_count]
        _, pull_back = jax.vjp(
            lambda *linear: _select(is_used, function(*_merge(is_linear, linear, constants))),
            *map(jnp.zeros, shapes),
        )
        return list(pull_back(list(leaves[known_count:])))

    results = _float64_call.bind(*known, *_select(is_used, cotangents), function=compute_cotangents)
    return _merge(is_linear, results, [None] * known_count)


_float64_call.def_impl(_evaluate)
_float64_call.def_abstract_eval(_evaluate_shapes)
mlir.register_lowering(_float64_call, _lower, cacheable=False)
batching.primitive_batchers[_float64_call] = _batch
ad.primitive_jvps[_float64_call] = _differentiate
ad.primitive_transposes[_float64_call] = _transpose
