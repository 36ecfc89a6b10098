"""Find the latent coordinates that affect one row alone, and integrate them out of its likelihood.

Leaving a row out returns its own effect to the prior, which importance weights on the posterior's
draws cannot follow. The likelihood given only the other coordinates changes them far less.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from numpyro_sb.infer.posterior import choose_batch_size

_PROBE_COUNT = 3  # draws at which dependence is tested
_NEWTON_STEPS, _MAX_STEP, _CURVATURE_RANGE = 4, 4.0, (0.25, 1e4)
# By the number of a row's effects. Each is prime, so that no coordinate of the lattice repeats.
_NODE_COUNTS = 13, 31, 47, 61, 79, 97, 113, 127
# Rows with more effects are left to refits, which are then cheaper.
_MAX_EFFECTS_PER_ROW = len(_NODE_COUNTS)
# The logistic proposal's scale, in standard deviations of the Laplace approximation.
_PROPOSAL_SCALE = 0.75

# From flat unconstrained rows to all terms of the log density, as (point, term).
type TermFunction = Callable[[np.ndarray], np.ndarray]


class LatentSite(NamedTuple):
    """Indices of a site with a normalised prior, in its own shapes."""

    coordinates: np.ndarray
    prior_terms: np.ndarray


def _find_block_indices(
    compute_terms: TermFunction, points: np.ndarray, blocks: np.ndarray, resolution: float
) -> np.ndarray | None:
    """For each term, the one row of `blocks` that it reads, or -1. None if one reads several.

    The blocks whose index has a bit set are changed together, and then the rest, so the terms'
    changes give the index in binary.
    """
    bits = np.arange((len(blocks) - 1).bit_length())
    is_set = (np.arange(len(blocks)) >> bits[:, None]) % 2 == 1
    selections = [blocks[mask].ravel() for mask in (*is_set, *~is_set)]
    spaced = points[np.linspace(0, len(points) - 1, _PROBE_COUNT + 1).astype(int)]
    changes = []
    for base, other in zip(spaced[:-1], spaced[1:] + 0.1 * points.std(0), strict=True):
        probes = np.tile(base, (len(selections) + 1, 1))
        for probe, selection in zip(probes[1:], selections, strict=True):
            probe[selection] = other[selection]
        terms = compute_terms(probes)
        changes.append(~np.isclose(terms[1:], terms[0], 100 * resolution, 100 * resolution))
    with_bit, without_bit = np.split(np.any(changes, 0), 2)
    is_dependent = (with_bit | without_bit).any(0)
    if not (with_bit ^ without_bit)[:, is_dependent].all():
        return None
    return np.where(is_dependent, (1 << bits) @ with_bit, -1)


class RowEffects(NamedTuple):
    """`coordinates` is (row, effect), padded with -1, and `centre` and `scale` are like it."""

    compute_terms: TermFunction
    rows: np.ndarray  # the term of each row that has effects
    coordinates: np.ndarray
    membership: scipy.sparse.csr_array  # (term, row): its likelihood and its effects' priors
    centre: np.ndarray
    scale: np.ndarray

    def _compute_log_joint(self, points: np.ndarray, effects: np.ndarray) -> np.ndarray:
        """All rows' effects move at once, since none reads another's."""
        moved, is_used = points.copy(), self.coordinates >= 0
        moved[:, self.coordinates[is_used]] = effects[:, is_used]
        log_joint = self.compute_terms(moved) @ self.membership
        return np.where(log_joint < np.inf, log_joint, -np.inf)

    def _fit_proposal(self, points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Newton steps by coordinate, with differences over the current scale."""
        centre, scale = (np.tile(x, (len(points), 1, 1)) for x in (self.centre, self.scale))
        for _ in range(_NEWTON_STEPS):
            for index, axis in enumerate(np.eye(centre.shape[-1])):
                low, middle, high = (
                    self._compute_log_joint(points, centre + sign * scale * axis)
                    for sign in (-1, 0, 1)
                )
                is_finite = np.isfinite(low + middle + high)
                curvature = np.clip(2 * middle - low - high, *_CURVATURE_RANGE)
                step = np.where(is_finite, (high - low) / 2 / curvature, 0)
                centre[..., index] += scale[..., index] * step.clip(-_MAX_STEP, _MAX_STEP)
                factor = np.where(abs(step) < _MAX_STEP, curvature**-0.5, 2)
                scale[..., index] *= np.where(is_finite, factor, 0.5)
        return centre, _PROPOSAL_SCALE * scale

    def _integrate_batch(self, points: np.ndarray, rng: np.random.Generator | None) -> np.ndarray:
        centre, scale = self._fit_proposal(points)
        is_used, effect_count = self.coordinates >= 0, centre.shape[-1]
        if rng is None:
            standardized = (points[:, self.coordinates] - centre) / scale
        else:
            standardized = rng.logistic(size=centre.shape)
        first_quantiles = scipy.special.expit(standardized)
        node_count = _NODE_COUNTS[effect_count - 1]
        # Multiples of the golden ratio spread the lattice evenly.
        generator = np.rint(node_count * (np.arange(effect_count) * (5**0.5 - 1) / 2 % 1)).clip(1)
        log_sum = np.full(centre.shape[:2], -np.inf)
        for node in range(1, node_count + 1):
            log_proposal = -abs(standardized) - 2 * np.log1p(np.exp(-abs(standardized)))
            log_proposal = np.where(is_used, log_proposal - np.log(scale), 0).sum(-1)
            log_weights = self._compute_log_joint(points, centre + scale * standardized)
            log_sum = np.logaddexp(log_sum, np.fmax(log_weights - log_proposal, -np.inf))
            quantiles = (first_quantiles + node * generator / node_count) % 1
            standardized = scipy.special.logit(quantiles)
        return log_sum - math.log(node_count)

    @np.errstate(all="ignore")
    def estimate_log_likelihoods(
        self, points: np.ndarray, rng: np.random.Generator | None = None
    ) -> np.ndarray:
        """log p(row | other coordinates), as (point, row), by a shifted lattice rule.

        With `rng` the shift is random, and the estimate of p is unbiased. Without it the lattice
        passes through each point's own effects; at posterior draws, that of 1 / p is then unbiased,
        so it gives exact leave-one-out weights however coarse the rule is.
        """
        size = choose_batch_size(self.membership.shape[0])
        starts = range(0, len(points), size)
        return np.concatenate([self._integrate_batch(points[i : i + size], rng) for i in starts])


def find_row_effects(
    compute_terms: TermFunction,
    points: np.ndarray,
    latent_sites: Sequence[LatentSite],
    rows: np.ndarray,
    resolution: float,
) -> RowEffects | None:
    """The effects of the terms `rows`, found by changing the posterior draws `points`."""
    coordinates: dict[int, list[int]] = {}
    terms: dict[int, list[int]] = {}
    term_count = 0
    for site in latent_sites:
        # An effect is one independent entry of the site, or all entries along its last axes.
        for ndim in range(site.prior_terms.ndim, 0, -1):
            count = math.prod(site.prior_terms.shape[:ndim])
            if count < 2 or site.coordinates.size > _MAX_EFFECTS_PER_ROW * count:
                break
            blocks, prior_terms = (x.reshape(count, -1) for x in site)
            if (
                block_indices := _find_block_indices(compute_terms, points, blocks, resolution)
            ) is None:
                continue
            term_count, own = len(block_indices), block_indices[prior_terms]
            block_indices[prior_terms] = np.where(own == np.arange(count)[:, None], -1, own)
            reader_counts = np.bincount(block_indices[block_indices >= 0], minlength=count)
            for row in rows[(block_indices[rows] >= 0) & (reader_counts[block_indices[rows]] == 1)]:
                if len(coordinates.get(row, ())) + blocks.shape[1] <= _MAX_EFFECTS_PER_ROW:
                    coordinates.setdefault(row, []).extend(blocks[block_indices[row]])
                    terms.setdefault(row, [row]).extend(prior_terms[block_indices[row]])
            break
    if not coordinates:
        return None
    width = max(map(len, coordinates.values()))
    padded = np.array([own + [-1] * (width - len(own)) for own in coordinates.values()])
    columns = np.repeat(np.arange(len(terms)), [len(own) for own in terms.values()])
    membership = scipy.sparse.csr_array(
        (np.ones(len(columns)), (np.concatenate(list(terms.values())), columns)),
        (term_count, len(terms)),
    )
    centre, scale = np.median(points, 0)[padded], points.std(0)[padded]
    return RowEffects(compute_terms, np.array(list(terms)), padded, membership, centre, scale)
