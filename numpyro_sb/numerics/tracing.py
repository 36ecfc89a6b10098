"""Trace a Python function once, to a snapshot that later changes to its data cannot reach.

Snapshots of the same computation compare equal, so they share compiled programs.
"""

import dataclasses
import functools
import hashlib
import itertools
import operator
import re
import weakref
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from jax._src.interpreters.partial_eval import trace_to_jaxpr
from jax._src.pjit import _infer_params_cached
from jax.extend.core import Jaxpr, JaxprEqn, JaxprTypeError, Literal, check_jaxpr, jaxprs_in_params
from jax.interpreters.partial_eval import convert_constvars_jaxpr, dce_jaxpr, lower_jaxpr2

_ADDRESS = re.compile(r"0x[0-9a-f]+|id=\d+")
_MAX_CLOSURE_DEPTH = 6
# A larger JAX array, being immutable, is identified by its address and not by its contents.
_MAX_HASHED_SIZE = 2**18


def describe_data(value: Any, depth: int = _MAX_CLOSURE_DEPTH) -> str:
    """The contents of an array or a number, or of those that a function closes over."""
    if isinstance(value, jax.core.Tracer):
        return str(value.aval)
    if isinstance(value, jax.Array):
        if value.size > _MAX_HASHED_SIZE or not value.is_fully_addressable:
            return f"array {id(value)}"
        is_key = jax.dtypes.issubdtype(value.dtype, jax.dtypes.prng_key)
        with jax.ensure_compile_time_eval():
            value = np.asarray(jax.random.key_data(value) if is_key else value)
    if isinstance(value, np.ndarray | np.generic) and value.dtype != object:
        contents = np.ascontiguousarray(value).reshape(-1).view(np.uint8)
        return f"{value.dtype}{value.shape} {zlib.crc32(contents)} {zlib.adler32(contents)}"
    if isinstance(value, int | float | complex | str | None):
        return repr(value)
    if isinstance(value, functools.partial):
        children = [value.func, value.args, value.keywords]
    elif isinstance(value, list | tuple | dict):
        children = list(value.values() if isinstance(value, dict) else value)
    else:
        cells = [
            cell for cell in getattr(value, "__closure__", None) or () if "empty" not in repr(cell)
        ]
        children = [getattr(value, "__defaults__", None), *(cell.cell_contents for cell in cells)]
    name = getattr(value, "__qualname__", type(value).__qualname__)
    return f"{name}({', '.join(describe_data(child, depth - 1) for child in children if depth)})"


def _describe_parameter(value: Any) -> str:
    if isinstance(value, Jaxpr):
        return _hash_jaxpr(value) + describe_data(list(value.consts))
    if isinstance(value, tuple | list):
        return ", ".join(map(_describe_parameter, value))
    if hasattr(value, "callback_func") or isinstance(value, np.ndarray | jax.Array):
        return describe_data(getattr(value, "callback_func", value))
    return _ADDRESS.sub("", repr(value))


@functools.lru_cache(maxsize=256)
def _hash_jaxpr(jaxpr: Jaxpr) -> str:
    names = {
        variable: str(index) for index, variable in enumerate((*jaxpr.constvars, *jaxpr.invars))
    }

    def name(atom: Any) -> str:
        return (
            f"{atom.aval}={np.asarray(atom.val).tobytes().hex()}"
            if isinstance(atom, Literal)
            else names[atom]
        )

    lines = [str(variable.aval) for variable in names]
    for equation in jaxpr.eqns:
        # Derivative rules are not part of what a traced function computes.
        parameters = [
            value for key, value in equation.params.items() if "jvp" not in key and "wd" not in key
        ]
        lines += [
            equation.primitive.name,
            *map(name, equation.invars),
            _describe_parameter(parameters),
        ]
        for variable in equation.outvars:
            names[variable] = str(len(names))
    return hashlib.sha256("\n".join([*lines, *map(name, jaxpr.outvars)]).encode()).hexdigest()


def list_primitives(jaxpr: Jaxpr) -> Iterator[str]:
    for equation in jaxpr.eqns:
        yield equation.primitive.name
        for body in jaxprs_in_params(equation.params):
            yield from list_primitives(body)


def map_jaxprs(function: Callable[[Jaxpr], Jaxpr], value: Any) -> Any:
    """Apply `function` to a jaxpr and to all that it calls. Unchanged jaxprs keep their id."""
    if type(value) is tuple:
        items = tuple(map_jaxprs(function, item) for item in value)
        return value if all(map(operator.is_, items, value, strict=True)) else items
    if not isinstance(value, Jaxpr):
        return value
    equations = []
    for equation in value.eqns:
        old = tuple(equation.params.values())
        new = map_jaxprs(function, old)
        equations.append(
            equation
            if new is old
            else equation.replace(params=dict(zip(equation.params, new, strict=True)))
        )
    return function(
        value
        if all(map(operator.is_, equations, value.eqns, strict=True))
        else value.replace(eqns=equations)
    )


def map_equations(function: Callable[[JaxprEqn], JaxprEqn], jaxpr: Jaxpr) -> Jaxpr:
    """Apply `function` to each equation of a jaxpr and of all that it calls."""

    def rewrite(body: Jaxpr) -> Jaxpr:
        equations = list(map(function, body.eqns))
        is_same = all(map(operator.is_, equations, body.eqns, strict=True))
        return body if is_same else body.replace(eqns=equations)

    return map_jaxprs(rewrite, jaxpr)


def replace_equation(equation: JaxprEqn, function: Callable[..., Any]) -> JaxprEqn:
    """A call of `function`, with the equation's inputs and outputs."""
    (call,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)


@dataclasses.dataclass(frozen=True)
class Program:
    """A jaxpr without its constants."""

    digest: str
    output_tree: Any
    has_callback: bool
    jaxpr: Jaxpr = dataclasses.field(compare=False, repr=False)
    owner: Any = dataclasses.field(compare=False, repr=False)  # keeps its id in `digest` unique


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TracedFunction:
    """A function of fixed shapes, as a pytree whose leaves are the arrays that it closes over."""

    data: list[Any]
    program: Program = dataclasses.field(metadata={"static": True})

    def __call__(self, *inputs: Any) -> Any:
        outputs = jax.core.eval_jaxpr(self.program.jaxpr, [], *self.data, *jax.tree.leaves(inputs))
        return jax.tree.unflatten(self.program.output_tree, outputs)

    def rewrite(self, function: Callable[[JaxprEqn], JaxprEqn]) -> TracedFunction:
        """With each equation mapped to one that computes the same, since the digest stays."""
        jaxpr = map_equations(function, self.program.jaxpr)
        return TracedFunction(self.data, dataclasses.replace(self.program, jaxpr=jaxpr))


class FunctionTracer:
    """Traces functions that share their copies of the data.

    A host callback can read what no jaxpr shows. A program with one is therefore equal only to
    those with the same `owner` and `arguments`.
    """

    def __init__(self, owner: Any, arguments: Any) -> None:
        self._owner, self._arguments = owner, arguments
        self._copies: dict[str, Any] = {}
        self._keys: list[str] = []  # in order of use, with repeats
        self._conversions: list[weakref.ref[np.ndarray]] = []

    @property
    def data_digest(self) -> tuple[str, ...]:
        return tuple(self._keys)

    def _copy(self, value: Any) -> Any:
        if isinstance(value, jax.core.Tracer):
            return value
        if isinstance(value, np.ndarray) and value.dtype.itemsize == 8:
            self._conversions.append(weakref.ref(value))
        if (key := describe_data(value)) not in self._copies:
            with jax.ensure_compile_time_eval():
                self._copies[key] = (
                    value if isinstance(value, jax.Array) else jax.device_put(np.array(value))
                )
        self._keys.append(key)
        return self._copies[key]

    def _copy_constants(self, jaxpr: Jaxpr) -> Jaxpr:
        return jaxpr.replace(consts=list(map(self._copy, jaxpr.consts))) if jaxpr.consts else jaxpr

    # JAX remembers its conversion of a NumPy array for as long as some trace holds it, and hands
    # it out whether x64 is on or off. Neither precision may be left with the other's.
    def release_conversions(self) -> None:
        """Call this after tracing under x64 in a float32 program."""
        if any(reference() is not None for reference in self._conversions):
            trace_to_jaxpr.cache_clear()
            _infer_params_cached.cache_clear()

    def _make_jaxpr(self, function: Callable[..., Any], *examples: Any) -> tuple[Jaxpr, Any]:
        # JAX caches a trace by the function's identity, which says nothing of its closure.
        closed, outputs = jax.make_jaxpr(lambda *inputs: function(*inputs), return_shape=True)(
            *examples
        )
        if any(isinstance(x, np.ndarray) and x.dtype.itemsize == 4 for x in closed.consts):
            check_jaxpr(closed)
        # High-level primitives are expanded now, while the Python that they may call is unchanged.
        return lower_jaxpr2(closed) if closed.is_high else closed, outputs

    # A GPU would round a model's float32 matrix products to 10 bits.
    @jax.default_matmul_precision("highest")
    def trace(self, function: Callable[..., Any], *examples: Any) -> TracedFunction:
        try:
            closed, outputs = self._make_jaxpr(function, *examples)
        except JaxprTypeError:
            # A float32 trace, such as NUTS's, holds an array that this one reads.
            jax.clear_caches()
            closed, outputs = self._make_jaxpr(function, *examples)
        closed = map_jaxprs(self._copy_constants, closed)
        is_required = [False] * len(closed.consts) + [True] * len(closed.invars)
        jaxpr, is_used = dce_jaxpr(convert_constvars_jaxpr(closed), True, instantiate=is_required)
        data = list(itertools.compress(closed.consts, is_used))
        has_callback = any("callback" in name for name in list_primitives(jaxpr))
        digest = _hash_jaxpr(jaxpr) + (
            f" {id(self._owner)} {describe_data(self._arguments)}" if has_callback else ""
        )
        return TracedFunction(
            data, Program(digest, jax.tree.structure(outputs), has_callback, jaxpr, self._owner)
        )
