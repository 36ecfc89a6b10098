"""Permutations of labels that leave a density unchanged, and the relabelling that undoes them."""

import itertools
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import scipy

# The part of a name that tells the sites of a family apart, as in mu1, mu2 or mu_a, mu_b.
_NAME_INDEX = re.compile(r"\d+(?=\D*$)|(?<=_)[^_\d]+$|^.$")
_MAX_SUBSETS = 1024
_PROBE_COUNT = 4
_MAX_ITERATIONS = 10


class Symmetry(NamedTuple):
    """Axes whose labels are permuted together. Each array holds indices of coordinates."""

    size: int
    arrays: tuple[tuple[np.ndarray, tuple[int, ...]], ...]  # with the axes that are permuted
    # Probabilities of the first of two labels, which a swap turns into their complements.
    complements: tuple[int, ...] = ()

    def permute(self, values: np.ndarray, permutations: np.ndarray) -> np.ndarray:
        """Rows of coordinates, in each of which label k takes what label `permutation[k]` had."""
        result = values.copy()
        unique, inverse = np.unique(permutations, axis=0, return_inverse=True)
        order = np.argsort(inverse, kind="stable")
        selections = np.split(order, np.bincount(inverse).cumsum()[:-1])
        for permutation, rows in zip(unique, selections, strict=True):
            sources = np.arange(values.shape[1])
            for indices, axes in self.arrays:
                for axis in axes:
                    sources[indices] = sources[indices].take(permutation, axis)
            result[rows] = values[rows][:, sources]
        is_swapped = permutations[:, 0] != 0
        for index in self.complements:
            result[is_swapped, index] = 1 - result[is_swapped, index]
        return result

    def _get_features(self, values: np.ndarray) -> np.ndarray:
        """The entries of one label alone, such as a diagonal's, as (draw, label, feature)."""
        parts = []
        for indices, axes in self.arrays:
            moved = np.moveaxis(indices, axes, range(len(axes)))
            parts.append(
                values[:, moved[(np.arange(self.size),) * len(axes)].reshape(self.size, -1)]
            )
        parts += [np.stack([values[:, [i]], 1 - values[:, [i]]], 1) for i in self.complements]
        return np.concatenate(parts, -1)

    def align(self, values: np.ndarray, pivots: np.ndarray) -> np.ndarray:
        """Permute each row of `values` to be most probable under a diagonal fit to `pivots`."""
        features, known = self._get_features(values), self._get_features(pivots)
        centre, spread = known.mean(0), known.std(0)
        # A single pivot has no spread. That of the sorted features does not depend on the labels.
        min_spread = np.sort(features, 1).std(0).mean(0) * (1e-3 if len(pivots) > 1 else 1)
        spread = np.maximum(spread, min_spread + 1e-100)
        permutations = [
            scipy.optimize.linear_sum_assignment(
                np.square((own - centre[:, None]) / spread[:, None]).sum(-1)
            )[1]
            for own in features
        ]
        return self.permute(values, np.array(permutations))

    def relabel(self, values: np.ndarray, pivots: np.ndarray) -> np.ndarray:
        """Align to `pivots` and then to the aligned draws, until the labels converge.

        Labels are then ordered by the feature that separates them best.
        """
        values = self.align(values, pivots)
        for _ in range(_MAX_ITERATIONS):
            previous, values = values, self.align(values, values)
            if np.array_equal(previous, values):
                break
        features = self._get_features(values)
        centre = features.mean(0)
        separation = centre.std(0) / (features.std(0).mean(0) + 1e-300)
        order = np.argsort(centre[:, separation.argmax()])
        return self.permute(values, np.tile(order, (len(values), 1)))


def _list_arrays(indices: dict[str, np.ndarray]) -> Iterator[tuple[np.ndarray, int]]:
    """Each axis of each site, and the axis along each family of sites of one shape."""
    families: dict[tuple[str, tuple[int, ...]], list[np.ndarray]] = {}
    for name, own in indices.items():
        yield from ((own, axis) for axis in range(own.ndim))
        families.setdefault((_NAME_INDEX.sub("", name), own.shape), []).append(own)
    yield from ((np.stack(members), 0) for members in families.values())


def find_symmetries(
    indices: dict[str, np.ndarray],
    values: np.ndarray,
    compute_log_density: Callable[[np.ndarray], np.ndarray],
) -> list[Symmetry]:
    """The smallest sets of axes whose joint permutation leaves the density at the draws unchanged.

    Args:
        indices: by site, the columns of `values` that hold it, in its shape.
        values: constrained draws, as (draw, coordinate).
    """
    probes = values[np.linspace(0, len(values) - 1, _PROBE_COUNT).astype(int)]
    expected = compute_log_density(probes)

    def is_invariant(symmetry: Symmetry) -> bool:
        # A swap and a rotation generate every permutation.
        labels = np.arange(symmetry.size)
        generators = np.repeat([[1, 0, *labels[2:]], np.roll(labels, 1)], len(probes), 0)
        actual = compute_log_density(symmetry.permute(np.tile(probes, (2, 1)), generators))
        return np.allclose(actual, np.tile(expected, 2), 1e-6, 1e-2)

    arrays = [
        (own, axis) for own, axis in _list_arrays(indices) if own.size and own.shape[axis] > 1
    ]
    scalars = [int(own.item()) for own in indices.values() if own.size == 1]
    probabilities = [index for index in scalars if (abs(values[:, index] - 0.5) <= 0.5).all()]
    symmetries = []
    for size in sorted({own.shape[axis] for own, axis in arrays}):
        parts = [(own, axis) for own, axis in arrays if own.shape[axis] == size]
        options = range(len(parts) + len(probabilities) * (size == 2))
        # Small subsets come first, and the largest take the rest of the budget.
        by_length = (itertools.combinations(options, n) for n in range(1, len(options) + 1))
        by_omission = (itertools.combinations(options, n) for n in range(len(options), 0, -1))
        subsets = dict.fromkeys(
            subset
            for ordered in (by_length, by_omission)
            for subset in itertools.islice(
                itertools.chain.from_iterable(ordered), _MAX_SUBSETS // 2
            )
        )
        used: set[int] = set()
        for subset in sorted(subsets, key=len):
            if subset[0] >= len(parts) or used.intersection(subset):
                continue
            axes: dict[int, tuple[np.ndarray, tuple[int, ...]]] = {}
            for own, axis in (parts[i] for i in subset if i < len(parts)):
                axes[id(own)] = own, (*axes.get(id(own), (own, ()))[1], axis)
            complements = tuple(probabilities[i - len(parts)] for i in subset if i >= len(parts))
            if is_invariant(symmetry := Symmetry(size, tuple(axes.values()), complements)):
                symmetries.append(symmetry)
                used.update(subset)
    return symmetries
