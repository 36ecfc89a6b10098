"""Matching pandas data by label, since its order is often arbitrary."""

from collections.abc import Hashable
from typing import Any

import numpy as np

Labels = tuple[Hashable, ...] | None


def get_labels(values: Any, axis: int = -1) -> Labels:
    """The labels of a data frame or series along its last axis (−1), or the one before (−2)."""
    if axis == -1 and hasattr(values, "columns"):
        return tuple(values.columns)
    if hasattr(values, "iloc") and values.ndim >= -axis:
        return tuple(values.axes[axis])
    return None


def align_labels(values: Any, name: str, *orders: Labels) -> Any:
    """`values`, with its last axes in the given orders.

    An axis goes by position if either side has no labels, or only pandas' default numbering.
    """
    result = values
    for axis, expected in enumerate(orders, -len(orders)):
        actual = get_labels(values, axis)
        if actual is None or expected is None or actual == expected:
            continue
        indices = {label: index for index, label in enumerate(actual)}
        if indices.keys() == set(expected) and len(indices) == len(actual) == len(expected):
            result = np.take(np.asarray(result), [indices[label] for label in expected], axis)
        elif not any(side == tuple(range(len(side))) for side in (actual, expected)):
            raise ValueError(
                f"{name} has labels {list(actual)!r:.200}, not {list(expected)!r:.200}"
            )
    return result
