"""Find the scale parameters of a density, and the effects that each one scales.

Only gradients are used, so a bare density is treated like a model. A false find costs no
correctness, and held-out draws reject a transport that is built on one.
"""

import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.mcmc.transport import PARENT_COUNT

_MAX_SCALAR_CANDIDATES, _MAX_SITE_PAIRS, _MAX_SMALL_SITE_SIZE = 24, 12, 6
_PROBE_POINT_COUNT, _PROBE_SHIFT, _CONTRACTION = 5, 0.3, 0.25
# The log of a scale is this multiple of a log standard deviation, variance or precision.
_EXPONENTS = np.array([-1.0, -0.5, 0.5, 1.0])
_MIN_CONSISTENT_FRACTION = 0.6


class ScaleTerm(NamedTuple):
    """A term of the density whose scale has the log Σ exponent × x[parent], for each child."""

    children: np.ndarray  # indices
    parents: list[np.ndarray]  # each of one index, or of one per child
    exponents: list[float]
    is_noncentred: bool
    precision_floor: float = 0.0

    @property
    def is_local(self) -> bool:
        return any(len(parent) > 1 for parent in self.parents)


class _Candidates(NamedTuple):
    site_pairs: list[tuple[np.ndarray, np.ndarray]]
    scalars: np.ndarray


def _list_site_pairs(site_sizes: tuple[int, ...]) -> list[tuple[np.ndarray, np.ndarray]]:
    """Sites of one size, of which the first may hold a scale for each element of the second."""
    sites = sorted(
        np.split(np.arange(sum(site_sizes)), np.cumsum(site_sizes)[:-1]), key=len, reverse=True
    )
    pairs = [(a, b) for a in sites for b in sites if a is not b and len(a) == len(b) > 1]
    return pairs[:_MAX_SITE_PAIRS]


def _list_scalar_candidates(draws: Draws, site_sizes: tuple[int, ...]) -> np.ndarray:
    """A scale's gradient varies more than its spread implies, and its site is usually small."""
    inflation = draws.points.var(1) * draws.gradient.var(1)
    is_in_large_site = np.repeat(site_sizes, site_sizes) > _MAX_SMALL_SITE_SIZE
    return np.lexsort([-inflation, is_in_large_site])[:_MAX_SCALAR_CANDIDATES]


def _measure_gradients(
    evaluator: DensityEvaluator, point: np.ndarray, parents: np.ndarray, shifts: list[float]
) -> np.ndarray:
    """The other coordinates' gradient, (shift, coordinate), with `parents` moved by each shift."""
    points = np.repeat(point[:, None], len(shifts), 1)
    points[parents] += shifts
    gradients = evaluator.evaluate(points).gradient.T
    gradients[:, parents] = 0
    return gradients


def _round_exponent(exponent: float) -> float:
    return float(_EXPONENTS[np.argmin(np.abs(_EXPONENTS - exponent))])


def _probe_noncentred(
    evaluator: DensityEvaluator, parents: np.ndarray
) -> tuple[float, np.ndarray] | None:
    """Returns w and the coordinates z that the data see only as z exp(w θ).

    At the origin, their gradient is then proportional to exp(w θ), and no other depends on θ.
    """
    origin, shifts = np.zeros(evaluator.config.dim), [-2.0, -4.0, -6.0]
    gradients = _measure_gradients(evaluator, origin, parents, shifts)
    exponents = np.log(gradients[:-1] / gradients[1:]) / 2
    is_changed = np.abs(exponents[0]) > 0.01
    if not is_changed.any():
        return None
    exponent = _round_exponent(np.median(exponents[1, is_changed]))
    is_child = np.all(np.abs(exponents / exponent - 1) < 0.1, 0)
    if is_child.sum() < 0.75 * is_changed.sum():
        return None
    # A noise scale multiplies the curvature as it does the gradient, and not by the square of that.
    near, far = (
        _measure_gradients(evaluator, size * is_child, parents, shifts) for size in (0.01, 0.02)
    )
    changes = np.diff(far - near, axis=0)
    growth = np.log(np.linalg.norm(changes[0, is_child]) / np.linalg.norm(changes[1, is_child])) / 2
    return None if growth / exponent < 1.5 else (exponent, is_child)


def _measure_precision_floor(
    evaluator: DensityEvaluator, term: ScaleTerm, draws: Draws
) -> ScaleTerm:
    """A regularised horseshoe's scale saturates, and so does one with a bounded prior."""
    point = np.zeros(len(draws.points))
    for parent in term.parents:
        point[parent] = draws.points[parent].mean(1)
    # A scale that saturates does so within the range of the draws, or else that does not matter.
    reach = 3 * sum(
        abs(w) * draws.points[i].std(1).mean()
        for i, w in zip(term.parents, term.exponents, strict=True)
    )
    shifts = np.array([-8.0, min(reach, 6.0)])
    gradients = _measure_gradients(
        evaluator, point, term.parents[0], list(shifts / term.exponents[0])
    )[:, term.children]
    floor = np.median(np.nan_to_num(gradients[0] / gradients[1]) ** 2) * np.exp(
        -2 * shifts[0]
    ) - np.exp(-2 * shifts[1])
    return term._replace(precision_floor=max(0.0, float(np.nan_to_num(floor))))


def _find_noncentred(
    evaluator: DensityEvaluator, draws: Draws, candidates: _Candidates
) -> list[ScaleTerm]:
    terms = []
    for parents, children in candidates.site_pairs:
        found = _probe_noncentred(evaluator, parents[::2])
        if found and found[1][children[::2]].mean() > 0.5 and not found[1][children[1::2]].any():
            terms.append(ScaleTerm(children, [parents], [found[0]], True))
    local = [index for term in terms for index in term.parents[0]]
    for parent in np.setdiff1d(candidates.scalars, local):
        if found := _probe_noncentred(evaluator, np.array([parent])):
            # A correlation acts as a scale too, but only far from where the draws are.
            shifts = list(draws.points[parent].mean() + np.array([0.5, -0.5]))
            upper, lower = _measure_gradients(
                evaluator, np.zeros(len(found[1])), np.array([parent]), shifts
            )[:, found[1]]
            if np.median(np.log(upper / lower)) / found[0] > 0.45:
                terms.append(
                    ScaleTerm(np.flatnonzero(found[1]), [np.array([parent])], [found[0]], True)
                )
    signatures = [1.0 * np.isin(np.arange(len(draws.points)), term.children) for term in terms]
    return [
        _measure_precision_floor(evaluator, term, draws) for term in _merge_terms(terms, signatures)
    ]


def _merge_terms(terms: list[ScaleTerm], signatures: list[np.ndarray]) -> Iterator[ScaleTerm]:
    """Terms with parallel signatures are one term with several parents."""
    directions = [signature / np.linalg.norm(signature) for signature in signatures]
    remaining = list(range(len(terms)))
    while remaining:
        same = [
            i
            for i in remaining
            if i == remaining[0] or abs(np.vdot(directions[i], directions[remaining[0]])) > 0.95
        ]
        remaining = [i for i in remaining if i not in same]
        merged = [terms[i] for i in same[: PARENT_COUNT - 1]]
        yield merged[0]._replace(
            parents=[t.parents[0] for t in merged], exponents=[t.exponents[0] for t in merged]
        )


def _probe_centred(
    evaluator: DensityEvaluator, base: Draws, spread: np.ndarray, parents: np.ndarray
) -> tuple[float, np.ndarray] | None:
    """A centred scale multiplies part of the gradient by exp(-2 w θ). Returns w and that part."""
    shifted = np.tile(base.points, 3)
    shifted[parents] += np.repeat([-_PROBE_SHIFT, _PROBE_SHIFT, 2 * _PROBE_SHIFT], base.size)
    lower, upper, highest = np.split(evaluator.evaluate(shifted).gradient, 3, 1)
    changes = np.diff([lower, base.gradient, upper, highest], axis=0) * spread[:, None]
    changes[:, parents] = 0
    exponents = np.log(changes[:-1] / changes[1:]) / (2 * _PROBE_SHIFT)
    is_changed = np.abs(changes[1]) > max(1e-3, 1e3 * evaluator.resolution)
    is_changed[:, 0] = False  # The first point is the origin.
    if not is_changed.any():
        return None
    exponent = _round_exponent(np.median(np.nan_to_num(exponents[:, is_changed])))
    is_exponential = np.all(np.abs(exponents / exponent - 1) < 0.3, 0)
    is_consistent = is_changed & is_exponential
    # The gradient of a function of a deviation vanishes somewhere. That of a Poisson rate does not.
    is_child = is_consistent.sum(1) > is_changed.sum(1) / 2
    signs = np.where(is_exponential | (changes[1] == 0), changes[1], np.nan)[is_child]
    has_zero = (signs <= 0).any(1) & (signs >= 0).any(1)
    if is_consistent.sum() < _MIN_CONSISTENT_FRACTION * is_changed.sum() or has_zero.sum() < max(
        1, len(has_zero) / 4
    ):
        return None
    return exponent, changes[1] * is_changed


def _find_centred(
    evaluator: DensityEvaluator, draws: Draws, candidates: _Candidates, excluded: list[int]
) -> list[ScaleTerm]:
    points = draws.points[:, np.linspace(0, draws.size - 1, _PROBE_POINT_COUNT - 1).astype(int)]
    # Near its centre, any smooth prior has a normal's gradient, however heavy its tails are.
    # A lone site holds the scale parameters too, so it has no such centre.
    sites = np.split(points, np.cumsum(evaluator.config.site_sizes)[:-1])
    for x in sites if len(sites) > 1 else ():
        if len(x) > _MAX_SMALL_SITE_SIZE:
            x[:] = x.mean(0) + _CONTRACTION * (x - x.mean(0))
    base = evaluator.evaluate(np.column_stack([np.zeros(len(points)), points]))
    spread = draws.points.std(1)
    terms, signatures = [], []
    for parents, children in candidates.site_pairs:
        if np.isin(parents, excluded).any() or not (
            found := _probe_centred(evaluator, base, spread, parents[::2])
        ):
            continue
        is_changed = found[1][children].any(1)
        if (
            is_changed[::2].mean() > 0.5
            and not is_changed[1::2].any()
            and (found := _probe_centred(evaluator, base, spread, parents))
        ):
            terms.append(ScaleTerm(children, [parents], [found[0]], False))
            signatures.append(found[1])
            excluded = [*excluded, *parents]
    for parent in np.setdiff1d(candidates.scalars, excluded):
        if found := _probe_centred(evaluator, base, spread, np.array([parent])):
            terms.append(
                ScaleTerm(np.flatnonzero(found[1].any(1)), [np.array([parent])], [found[0]], False)
            )
            signatures.append(found[1])
    # A scale of one coordinate that is itself an effect is better treated as an effect.
    effects = [index for term in terms if len(term.children) > 1 for index in term.children]
    kept = [
        i
        for i, term in enumerate(terms)
        if len(term.children) > 1 or term.parents[0][0] not in effects
    ]
    is_effect = ~np.isin(
        np.arange(len(spread)), [*excluded, *(j for i in kept for j in terms[i].parents[0])]
    )
    kept = [i for i in kept if signatures[i][is_effect].any()]
    return list(_merge_terms([terms[i] for i in kept], [signatures[i][is_effect] for i in kept]))


def _find_terms(
    evaluator: DensityEvaluator, draws: Draws, candidates: _Candidates
) -> list[ScaleTerm]:
    """Non-centred terms, then centred ones with the most uncertain scale first.

    No parent is a child, and no child is in two non-centred terms.
    """
    noncentred = _find_noncentred(evaluator, draws, candidates)
    centred = _find_centred(
        evaluator,
        draws,
        candidates,
        [i for term in noncentred for parent in term.parents for i in parent],
    )
    spread = draws.points.std(1)
    centred.sort(key=lambda term: -spread[term.parents[0]].mean() * abs(term.exponents[0]))
    unavailable, terms = (
        [i for term in noncentred + centred for parent in term.parents for i in parent],
        [],
    )
    taken: list[int] = []
    for term in noncentred + centred:
        is_kept = ~np.isin(term.children, unavailable + taken * term.is_noncentred)
        if is_kept.any():
            parents = [parent[is_kept] if len(parent) > 1 else parent for parent in term.parents]
            terms.append(term._replace(children=term.children[is_kept], parents=parents))
            taken += list(terms[-1].children)
    return terms


@dataclasses.dataclass
class ScaleSearch:
    """Once two searches in a row agree on the scale parameters, later ones probe only those."""

    parents: np.ndarray | None = None
    is_settled: bool = False

    def find_terms(self, evaluator: DensityEvaluator, draws: Draws) -> list[ScaleTerm]:
        sizes = evaluator.config.site_sizes
        pairs, scalars = _list_site_pairs(sizes), _list_scalar_candidates(draws, sizes)
        if self.is_settled and self.parents is not None:
            pairs = [pair for pair in pairs if np.isin(pair[0], self.parents).any()]
            scalars = np.intersect1d(scalars, self.parents)
        terms = _find_terms(evaluator, draws, _Candidates(pairs, scalars))
        if not self.is_settled:
            parents = np.unique([i for term in terms for parent in term.parents for i in parent])
            self.is_settled = bool(terms) and np.array_equal(parents, np.asarray(self.parents))
            self.parents = parents
        return terms
