"""Fit the transport's conditional map, from Hessians at the centre of the draws.

In centred coordinates the effects' precision is H = D + Σ Qₖ exp(-2ℓₖ), for scale terms k.
Functionals in the row space of Qₖ shrink with that scale. The map takes those as its coordinates,
and makes every other coordinate uncorrelated with them. With one scale and Gaussian data that is
exact, for centred, non-centred, nested and serial effects alike.
"""

import contextlib
from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.scale_terms import ScaleTerm
from numpyro_sb.mcmc.transport import ConditionalMap, Series

# A direction in which a term gives less than this fraction of the precision does not belong to it.
_MIN_PRIOR_FRACTION = 1e-3
# Directions at a smaller sine than this to those of earlier terms are not independent of them.
_MIN_INDEPENDENCE = 0.02
_LOG_SCALE_SHIFT = 0.5
_MAX_CONDITION_NUMBER = 1e8
# Random directions that estimate the Hessian's diagonal, where its matrix is not stored.
_DIAGONAL_PROBE_COUNT, _MIN_DIAGONAL_GAIN = 96, 1.03


class _Curvature(NamedTuple):
    """At `centre`, over `effects`: H, and each term's Q and gradient. Or their diagonals."""

    centre: np.ndarray
    effects: np.ndarray
    spread: np.ndarray
    total: np.ndarray
    term_precisions: list[np.ndarray]
    term_gradients: list[np.ndarray]


def _assign_parents(conditional: ConditionalMap, term: ScaleTerm, indices: np.ndarray) -> None:
    for row, (parent, exponent) in enumerate(zip(term.parents, term.exponents, strict=True)):
        conditional.parents[row, indices], conditional.exponents[row, indices] = parent, exponent
    conditional.precision_floor[indices] = term.precision_floor


def _make_centring(
    draws: Draws, terms: list[ScaleTerm], conditional: ConditionalMap
) -> ConditionalMap:
    """From the identity `conditional`, a map that only knows the non-centred effects' scales."""
    for term in terms:
        if term.is_noncentred:
            _assign_parents(conditional, term, term.children)
            conditional.is_noncentred[term.children] = 1
    return conditional._replace(parent_means=draws.points.mean(1), is_active=np.int32(1))


def _measure_curvature(
    evaluator: DensityEvaluator, draws: Draws, terms: list[ScaleTerm], series: Series | None = None
) -> _Curvature:
    """Given a `series`, in its frequencies."""

    def compute_gradients(points: np.ndarray) -> np.ndarray:
        if series is None:
            return evaluator.evaluate(points).gradient
        return series.transform(
            evaluator.evaluate(series.transform(points, is_inverse=True)).gradient
        )

    if series:
        draws = draws._replace(
            points=series.transform(draws.points), gradient=series.transform(draws.gradient)
        )
    dim, is_dense = len(draws.points), evaluator.config.matrix_size > 0
    centring = _make_centring(draws, terms, ConditionalMap.make_identity(dim, 0))
    effects = np.setdiff1d(
        np.arange(dim), [i for term in terms for parent in term.parents for i in parent]
    )
    centred = draws.points / centring.compute_noncentring(
        centring.compute_precisions(draws.points)[0]
    )
    centre, factor = centred.mean(1), np.sqrt(1 + centring.precision_floor)
    # A small fraction of each conditional standard deviation.
    steps = (
        evaluator.resolution**0.2
        / (np.abs(draws.gradient).mean(1) * factor + 1 / centred.std(1))[effects]
    )
    directions = (
        np.eye(len(effects))
        if is_dense
        else evaluator.rng.choice([-1.0, 1.0], (len(effects), _DIAGONAL_PROBE_COUNT))
    )

    def measure_at(point: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        points = np.repeat(point[:, None], directions.shape[1] + 1, 1)
        points[effects, 1:] += steps[:, None] * directions
        gradients = (compute_gradients(points * factor[:, None]) * factor[:, None])[effects]
        changes = gradients[:, :1] - gradients[:, 1:]
        hessian = changes / steps if is_dense else (changes * directions).mean(1) / steps
        return (hessian + hessian.T) / 2, gradients[:, 0]

    (total, gradient), precisions, gradients = measure_at(centre), [], []
    for term in terms:
        if term.is_noncentred:
            diagonal = np.isin(effects, term.children) * factor[effects] ** 2
            precisions.append(np.diag(diagonal) if is_dense else diagonal)
            gradients.append(-diagonal * centre[effects])
        else:
            shifted = centre.copy()
            shifted[term.parents[0]] -= _LOG_SCALE_SHIFT / term.exponents[0]
            narrow_total, narrow_gradient = measure_at(shifted)
            precisions.append((narrow_total - total) / np.expm1(2 * _LOG_SCALE_SHIFT))
            gradients.append((narrow_gradient - gradient) / np.expm1(2 * _LOG_SCALE_SHIFT))
    return _Curvature(centre, effects, centred.std(1)[effects], total, precisions, gradients)


def _build_diagonal(
    conditional: ConditionalMap, terms: list[ScaleTerm], curvature: _Curvature
) -> ConditionalMap:
    """Each effect belongs to the first term that gives it a notable precision."""
    centre, effects, spread, total, precisions, gradients = curvature
    is_free, offset = np.ones(len(effects), bool), np.zeros_like(centre)
    for term, precision, gradient in zip(terms, precisions, gradients, strict=True):
        is_own = np.isin(effects, term.children)
        if not (term.is_noncentred or term.is_local):
            # The mean of a group is pinned by the group's members, but varies far more than that.
            fraction = precision * spread**2
            is_own &= (
                is_free
                & (fraction > _MIN_PRIOR_FRACTION)
                & (fraction < 4 * np.median(fraction[is_own]) + 4)
            )
        is_free &= ~is_own
        indices = effects[is_own]
        _assign_parents(conditional, term, indices)
        conditional.prior_precision[indices] = np.abs(precision[is_own]) / (
            1 + term.precision_floor
        )
        conditional.data_precision[indices] = np.maximum(total - precision, 0)[is_own]
        offset[indices] = centre[indices] + (gradient / precision)[is_own]
    return conditional._replace(offset=offset)


def _complete_basis(rows: np.ndarray) -> np.ndarray:
    """Orthonormal rows that span the orthogonal complement of `rows`."""
    return np.linalg.qr(rows.T, mode="complete")[0].T[len(rows) :]


def _build_dense(
    conditional: ConditionalMap, terms: list[ScaleTerm], curvature: _Curvature, rotate: bool
) -> ConditionalMap:
    """Whiten H. Each term's rows are its eigenvectors if `rotate`, else Q's own rows."""
    centre, effects, spread, total, precisions, gradients = curvature
    size = len(effects)
    values, vectors = np.linalg.eigh(total * np.outer(spread, spread))
    # No direction is wider than all of the coordinates together.
    root = spread[:, None] * vectors / np.sqrt(np.maximum(np.abs(values), 0.01 / size))
    rows, displacement, is_free = np.zeros((size, size)), np.zeros(size), np.ones(size, bool)
    is_reserved = np.isin(
        effects, [i for term in terms if term.is_noncentred or term.is_local for i in term.children]
    )
    noise_terms = []
    for term, precision, gradient in zip(terms, precisions, gradients, strict=True):
        fractions = root.T @ precision @ root
        if term.is_noncentred or term.is_local:
            slots = np.flatnonzero(np.isin(effects, term.children))
            own, shift = root[slots], (gradient / precision.diagonal())[slots]
            if rotate and not term.is_local:
                axes = np.linalg.eigh(own @ own.T)[1].T
                own, shift = axes @ own, axes @ shift
        else:
            values, own = np.linalg.eigh(fractions)
            values, own = values[values > _MIN_PRIOR_FRACTION], own.T[values > _MIN_PRIOR_FRACTION]
            complement = _complete_basis(rows[~is_free])
            overlaps = (
                len(own) > len(complement)
                or np.linalg.svd(own @ complement.T, compute_uv=False).min(initial=1)
                < _MIN_INDEPENDENCE
            )
            if overlaps:
                noise_terms.append((term, fractions))
                values, own = np.linalg.eigh(complement @ fractions @ complement.T)
                values, own = (
                    values[values > _MIN_PRIOR_FRACTION],
                    own.T[values > _MIN_PRIOR_FRACTION] @ complement,
                )
            # Members of a group come before its mean, whose Q is larger.
            strength = precision.diagonal() * np.square(root).sum(1)
            order = np.argsort(np.where(strength > _MIN_PRIOR_FRACTION, strength, np.inf))
            slots = order[(is_free & ~is_reserved)[order]][: len(own)]
            own, values = own[len(own) - len(slots) :], values[len(own) - len(slots) :]
            shift = own @ root.T @ gradient / values
            if not (rotate or overlaps):
                axes = (precision[slots] @ root) @ own.T
                own, shift = axes @ own, axes @ shift
        norms = np.linalg.norm(own, axis=1)
        rows[slots], displacement[slots], is_free[slots] = (
            own / norms[:, None],
            shift / norms,
            False,
        )
        fraction = np.clip(np.vecdot(rows[slots] @ fractions, rows[slots]), 1e-12, 1)
        _assign_parents(conditional, term, effects[slots])
        conditional.prior_precision[effects[slots]] = fraction / (1 + term.precision_floor)
        conditional.data_precision[effects[slots]] = 1 - fraction
    # The remaining rows stay as close to their own coordinates as they can.
    complement = _complete_basis(rows[~is_free])
    left, _, right = np.linalg.svd(
        (root / np.linalg.norm(root, axis=1, keepdims=True))[is_free] @ complement.T
    )
    rows[is_free] = left @ right @ complement
    if not np.linalg.cond(np.nan_to_num(rows), 1) < _MAX_CONDITION_NUMBER:
        raise np.linalg.LinAlgError("The scale terms' rows are linearly dependent.")
    if noise_terms:
        fractions = np.array(
            [
                np.vecdot(rows @ each, rows)
                * (conditional.parents[0, effects] != term.parents[0][0])
                for term, each in noise_terms
            ]
        )
        owners = fractions.argmax(0)
        conditional.parents[-1, effects] = np.array(
            [term.parents[0][0] for term, _ in noise_terms]
        )[owners]
        exponents = np.array([term.exponents[0] for term, _ in noise_terms])[owners]
        conditional.exponents[-1, effects] = exponents * np.clip(
            fractions.max(0) / (conditional.data_precision[effects] + 1e-9), 0, 1
        )
    matrix, offset = conditional.matrix, np.zeros_like(centre)
    matrix[np.ix_(effects, effects)] = block = np.linalg.solve(rows.T, root.T).T
    offset[effects] = centre[effects] + block @ displacement
    return conditional._replace(
        offset=offset, matrix_log_det=np.linalg.slogdet(block)[1], uses_matrix=np.int32(1)
    )


def _compute_effects(
    conditional: ConditionalMap, positions: np.ndarray, prior: np.ndarray
) -> np.ndarray:
    centred = positions / conditional.compute_noncentring(prior) - conditional.offset[:, None]
    if conditional.uses_series:
        return conditional.series.transform(centred)
    return np.linalg.solve(conditional.matrix, centred) if conditional.uses_matrix else centred


def _fit_data_terms(conditional: ConditionalMap, draws: Draws) -> list[ConditionalMap]:
    """The map with h fitted, and again with B fitted too, both by the Fisher divergence.

    An effect's gradient is h b - P e where the data are Gaussian. Where they are not, the curvature
    at the centre is not the one that the draws see.
    """
    prior, data, total = conditional.compute_precisions(draws.points)
    gradient = conditional.multiply_matrix(
        draws.gradient * conditional.compute_noncentring(prior), transpose=True
    )
    effects, is_scaled = (
        _compute_effects(conditional, draws.points, prior),
        conditional.exponents.any(0),
    )
    precision, fits = conditional.data_precision, []
    for _ in range(4):
        total = conditional.prior_precision[:, None] * prior + precision[:, None] * data
        data_term = np.vecdot(gradient / total + effects, data) / np.vecdot(data / total, data)
        fits.append(
            conditional._replace(
                data_precision=precision, data_term=np.where(is_scaled, data_term, 0)
            )
        )
        # A Newton step on the sum of the squares of the standardised effects and their gradients.
        position, score = (
            (effects * total - data_term[:, None] * data) ** 2 / total,
            gradient**2 / total,
        )
        step = np.vecdot(score - position, data / total) / np.vecdot(
            score + position, (data / total) ** 2
        )
        precision = np.where(
            is_scaled & (conditional.prior_precision > 0),
            np.maximum(precision + step, precision / 4),
            precision,
        )
    # Effects that compete to explain the data have no one location that the data would give them.
    return [fits[0], fits[-1], fits[-1]._replace(data_term=np.zeros_like(precision))]


def _fit_frequencies(
    evaluator: DensityEvaluator, draws: Draws, terms: list[ScaleTerm], curvature: _Curvature
) -> list[ConditionalMap]:
    """Diagonal maps of a series's frequencies, if the priors' precision is more diagonal there."""
    identity = evaluator.config.make_identity_transport().conditional
    block = np.arange(identity.series.start, identity.series.stop)
    owners = [term for term in terms if np.isin(term.children, block).any()]
    is_shared = all(not (term.is_noncentred or term.is_local) for term in owners)
    if not (owners and is_shared and np.isin(block, curvature.effects).all()):
        return []
    spectral = _measure_curvature(evaluator, draws, terms, identity.series)
    # A rotation keeps the sum of the squares of all entries.
    before, after = (np.linalg.norm(each.term_precisions) for each in (curvature, spectral))
    if not (after > _MIN_DIAGONAL_GAIN * before and np.isfinite(spectral.total).all()):
        return []
    conditional = _build_diagonal(_make_centring(draws, terms, identity), terms, spectral)
    offset = identity.series.transform(conditional.offset[:, None], is_inverse=True)[:, 0]
    return _fit_data_terms(conditional._replace(offset=offset, uses_series=np.int32(1)), draws)[:2]


def fit_conditional_maps(
    evaluator: DensityEvaluator, draws: Draws, terms: list[ScaleTerm]
) -> list[ConditionalMap]:
    """Candidate maps. With no terms, the only one whitens by the Hessian."""
    curvature, size = _measure_curvature(evaluator, draws, terms), evaluator.config.matrix_size
    if not all(np.isfinite(x).all() for x in (curvature.total, *curvature.term_precisions)):
        return []
    fit_count = 1 + bool(terms) + any(term.is_local for term in terms)
    fits = _fit_frequencies(evaluator, draws, terms, curvature)
    can_rotate = size and any(not term.is_local for term in terms)
    for rotate in (True, False) if can_rotate else (True,):
        centring = _make_centring(
            draws, terms, evaluator.config.make_identity_transport().conditional
        )
        # Far from the bulk, the curvature may be singular or overflow.
        with contextlib.suppress(np.linalg.LinAlgError):
            candidate = (
                _build_dense(centring, terms, curvature, rotate)
                if size
                else _build_diagonal(centring, terms, curvature)
            )
            fits += _fit_data_terms(candidate, draws)[:fit_count]
    return fits


def invert_conditional_map(conditional: ConditionalMap, positions: np.ndarray) -> np.ndarray:
    if not conditional.is_active:
        return positions
    prior, data, total = conditional.compute_precisions(positions)
    effects = _compute_effects(conditional, positions, prior)
    return (effects * total - conditional.data_term[:, None] * data) / np.sqrt(total)
