"""Call a user's function on rows of numbers. Everything here can be sent to a worker process."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np


class Signature(NamedTuple):
    """How a row of numbers divides into the function's arguments."""

    tree: Any  # of the tuple of arguments
    shapes: tuple[tuple[int, ...], ...]

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    def unflatten(self, rows: np.ndarray) -> tuple[Any, ...]:
        """Copies, which the function may change. A leading axis of `rows` is kept."""
        parts = np.split(rows, np.cumsum([math.prod(shape) for shape in self.shapes])[:-1], -1)
        leaves = [
            part.reshape(rows.shape[:-1] + shape).copy()
            for part, shape in zip(parts, self.shapes, strict=True)
        ]
        return jax.tree.unflatten(self.tree, leaves)


@dataclasses.dataclass(frozen=True)
class Caller:
    """Maps rows of inputs to rows of the value, followed by the gradient if there is one."""

    fn: Callable[..., Any]
    signature: Signature
    returns_gradient: bool
    vectorized: bool

    def _read_value(self, value: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        array = np.asarray(value)
        if array.dtype.kind not in "fiu" or array.size != math.prod(batch_shape):
            expected = f"an array of shape {batch_shape}" if self.vectorized else "one real number"
            raise ValueError(
                f"With vectorized={self.vectorized} and returns_gradient={self.returns_gradient}, "
                f"the external function's value must be {expected}, but it is {value!r:.200}."
            )
        return array.reshape(-1, 1)

    def _read_result(self, result: Any, batch_shape: tuple[int, ...]) -> np.ndarray:
        if not self.returns_gradient:
            return self._read_value(result, batch_shape)
        if not isinstance(result, tuple | list) or len(result) != 2:
            raise ValueError(
                "With returns_gradient=True, the external function must return (value, gradient), "
                f"but it returned {result!r:.200}."
            )
        value, tree = self._read_value(result[0], batch_shape), self.signature.tree
        gradient = (result[1],) if len(tree.children()) == 1 else tuple(result[1])
        leaves, expected = tree.flatten_up_to(gradient), self.signature.shapes
        if (actual := [np.shape(x) for x in leaves]) != [batch_shape + shape for shape in expected]:
            raise ValueError(
                f"The external function's gradient has shapes {actual}, but its arguments have "
                f"{[batch_shape + shape for shape in expected]}."
            )
        return np.hstack([value, *(np.reshape(leaf, (len(value), -1)) for leaf in leaves)])

    def __call__(self, rows: np.ndarray) -> np.ndarray:
        """Unless `vectorized`, there is one row."""
        inputs = rows if self.vectorized else rows[0]
        try:
            result = self.fn(*self.signature.unflatten(inputs))
            return self._read_result(result, inputs.shape[:-1]).astype(float)
        except Exception as error:
            if len(rows) > 1:
                # The point is found by bisection, which raises for the first that fails alone.
                for half in np.array_split(rows, 2):
                    self(half)
            with np.printoptions(floatmode="unique"):
                arguments = ", ".join(map(repr, self.signature.unflatten(inputs)))
            error.add_note(f"The external function was called with: {arguments}")
            raise
