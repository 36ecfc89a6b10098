"""Whether any table with given zeros has given margins. IPF would never converge otherwise."""

import math
from typing import Any

import numpy as np


def require_feasible_marginals(
    allowed: np.ndarray,
    source: Any,
    target: Any,
    source_exponent: float = 1.0,
    target_exponent: float = 1.0,
) -> None:
    """Raise unless some table that is zero outside `allowed` has the hard margins."""
    rows, columns = np.asarray(source, np.float64), np.asarray(target, np.float64)
    usable = allowed & np.outer(
        (rows > 0) | (source_exponent == 0), (columns > 0) | (target_exponent == 0)
    )
    sides = (("source", rows, source_exponent, 1), ("target", columns, target_exponent, 0))
    for name, mass, exponent, axis in sides:
        isolated = np.flatnonzero((mass > 0) & ~usable.any(axis=axis))
        if isolated.size and (exponent == 1 or not usable.any()):
            raise ValueError(
                f"infeasible marginals: the reference joins {name} state {isolated[0]}, which has "
                "mass, to no state with mass at the other end"
            )
    if min(source_exponent, target_exponent) < 1:
        return
    if not math.isclose(rows.sum(), columns.sum(), rel_tol=1e-5):
        raise ValueError(
            f"infeasible marginals: source sums to {rows.sum():g} and target to {columns.sum():g}"
        )
    if not usable[np.ix_(rows > 0, columns > 0)].all():
        unroutable = _compute_unroutable_fraction(
            usable, rows / rows.sum(), columns / columns.sum()
        )
        if unroutable > 1e-6:
            raise ValueError(
                f"infeasible marginals: the zeros of the reference leave {unroutable:.3g} of the "
                "mass with no route from source to target"
            )


def _compute_unroutable_fraction(
    usable: np.ndarray, rows: np.ndarray, columns: np.ndarray
) -> float:
    """The mass that a maximum flow leaves behind, rounded in favour of feasibility."""
    from scipy.sparse import csgraph, csr_array

    unit = 2**29  # SciPy's capacities are 32-bit integers.
    supply, demand = np.floor(rows * unit), np.ceil(columns * unit)
    (n, m), (i, j) = usable.shape, np.nonzero(usable)
    source_node, sink_node = n + m, n + m + 1
    tails = np.concatenate([np.full(n, source_node), i, n + np.arange(m)]).astype(np.int32)
    heads = np.concatenate([np.arange(n), n + j, np.full(m, sink_node)]).astype(np.int32)
    capacities = np.concatenate([supply, np.full(len(i), unit), demand]).astype(np.int32)
    network = csr_array((capacities, (tails, heads)), shape=(sink_node + 1, sink_node + 1))
    return (supply.sum() - csgraph.maximum_flow(network, source_node, sink_node).flow_value) / unit
