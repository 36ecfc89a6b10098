"""Checks of a finished run that do not rest on its draws alone.

Walkers do not go where q is wrong and the step is too long, so the draws confirm the fit, and
chains that share the fault agree. The density and its gradient do not.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import scipy

from numpyro_sb.adaptation.estimators import GROUP_SIZE
from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.gaussian_fit import fit_gaussian
from numpyro_sb.adaptation.reference import Reference, pull_back_draws
from numpyro_sb.adaptation.search import SearchResult, search_behind_transport
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import MarginalMap, Transport

_ESCAPE_MOVES, _ESCAPE_STEPS, _MAX_METRIC_SIZE = 12, 24, 2**19
_FALSE_ALARM_RATE = 1e-4
# The smallest violation of Stein's identities that is reported, in units of a coordinate's spread.
_MIN_STEIN_VIOLATION = 0.04
_PROPOSAL_COUNT, _CHEAP_PROPOSAL_COUNT = 256, 2048
# Mass is missed if it lies where log f is this far above its largest value at the draws, and is
# over this fraction of the whole. Chance alone leaves about one effective draw's mass above it.
_MISSED_MASS_LIMITS = (0.0, 0.04), (4.0, 0.003)


def find_stein_violation(chains: Sequence[Draws]) -> tuple[int, float] | None:
    """The coordinate that most violates E[φ ∇log π + φ'] = 0, and by how many standard errors.

    The draws are in each chain's latent space, where the gradient has light tails. Missing mass
    leaves a boundary term in the identity.
    """
    terms = []
    for points, _, gradient in chains:
        low, centre, high = np.quantile(points, [0.16, 0.5, 0.84], axis=1, keepdims=True)
        spread = (high - low) / 2
        bounded, score = np.tanh((points - centre) / spread / 2), gradient * spread
        values = np.stack([score, 2 * bounded * score + 1 - bounded**2])
        terms.append(values.reshape(*values.shape[:2], -1, GROUP_SIZE).mean(-1))
    groups = np.concatenate(terms, -1)
    means, count = groups.mean(-1), groups.shape[-1]
    scores = np.nan_to_num(np.abs(means) / groups.std(-1, ddof=1) * np.sqrt(count)) * (
        np.abs(means) > _MIN_STEIN_VIOLATION
    )
    limit = -scipy.special.stdtrit(count - 1, _FALSE_ALARM_RATE / scores.size / 2)
    return (int(scores.max(0).argmax()), float(scores.max())) if scores.max() > limit else None


def is_smooth(evaluator: DensityEvaluator, reference: Reference, latent: Draws) -> bool:
    """Whether the gradient integrates to the density along lines through the draws.

    It does not at a wall or a jump, where Stein's identities have boundary terms of their own.
    """
    ends = latent.points[:, evaluator.rng.integers(latent.size, size=(2, 24))]
    fractions, direction = np.linspace(-0.3, 1.3, 129), ends[:, 1] - ends[:, 0]
    points = ends[:, 0, :, None] + direction[..., None] * fractions
    _, values, gradients = evaluator.evaluate_latent(
        reference.transport, points.reshape(len(points), -1)
    )
    values, directional_derivatives = (
        values.reshape(-1, len(fractions)),
        np.sum(gradients.reshape(points.shape) * direction[..., None], 0),
    )
    steps = directional_derivatives * (fractions[1] - fractions[0])
    # Over a short step, a smooth density's change lies between those that its two slopes imply.
    predicted = (steps[:, 1:] + steps[:, :-1]) / 2
    excess = abs(np.diff(values) - predicted) - abs(np.diff(steps))
    return bool(np.all(excess < 0.02))


def _run_hmc(evaluator: DensityEvaluator, reference: Reference, current: Draws) -> Draws:
    """An HMC move from each latent point, with a metric and a step size that tuning did not pick.

    Each metric is a component drawn by its responsibility, which keeps the move exact.
    """
    rng, mixture, dim = evaluator.rng, reference.mixture, len(current.points)
    terms = mixture.compute_log_terms(current.points)
    labels = (terms + rng.gumbel(size=terms.shape)).argmax(0)
    scales, roots = mixture.components.scale[labels].T, mixture.components.root[labels]
    step_sizes = np.exp(rng.uniform(-3.5, 0, current.size)) * dim**-0.25

    def compute_log_joint(draws: Draws, momentum: np.ndarray) -> np.ndarray:
        log_terms = scipy.special.log_softmax(mixture.compute_log_terms(draws.points), 0)
        return (
            draws.log_density + log_terms[labels, np.arange(draws.size)] - (momentum**2).sum(0) / 2
        )

    momentum, end = rng.standard_normal(current.points.shape), current
    initial = compute_log_joint(current, momentum)
    for _ in range(_ESCAPE_STEPS):
        momentum += step_sizes / 2 * np.einsum("nji,jn->in", roots, scales * end.gradient)
        points = end.points + step_sizes * scales * np.einsum("nij,jn->in", roots, momentum)
        end = evaluator.evaluate_latent(reference.transport, points)
        momentum += step_sizes / 2 * np.einsum("nji,jn->in", roots, scales * end.gradient)
    is_accepted = compute_log_joint(end, momentum) - initial > -rng.exponential(size=current.size)
    return Draws._make(np.where(is_accepted, *pair) for pair in zip(end, current, strict=True))


def estimate_escaping_mass(
    evaluator: DensityEvaluator, reference: Reference, latent: Draws
) -> float:
    """The fraction of the draws that further exact moves take beyond all of them, or 0 by chance.

    This follows a thin curved arm, which no proposal from q hits.
    """
    config = evaluator.config
    is_affordable = config.is_cheap and latent.size * config.dim**2 <= _MAX_METRIC_SIZE
    if not (config.has_gradient and is_affordable):
        return 0.0
    own = reference.compute_log_weights(latent)
    ranks = own.argsort().argsort()
    effective_count = (
        own.size / GROUP_SIZE * ranks.var() / ranks.reshape(-1, GROUP_SIZE).mean(1).var()
    )
    # The mass beyond the largest of n independent draws is exponential, with mean 1 / n.
    limit = -math.log(10 * _FALSE_ALARM_RATE) / min(effective_count, own.size) + 3 / own.size
    fractions = []
    for _ in range(_ESCAPE_MOVES):
        latent = _run_hmc(evaluator, reference, latent)
        fractions.append(np.mean(reference.compute_log_weights(latent) > own.max()))
    fraction = float(np.mean(fractions[_ESCAPE_MOVES // 2 :]))
    return fraction * (fraction > limit)


def _search_again(
    evaluator: DensityEvaluator, reference: Reference, draws: Draws, pool: np.ndarray
) -> tuple[Transport, SearchResult]:
    """A search that knows only one Gaussian over all of the draws."""
    config = evaluator.config
    transport = reference.transport._replace(marginal=MarginalMap.make_identity(config.dim))
    points, _, gradient = pull_back_draws(transport, draws).zero_non_finite_gradients()
    known = fit_gaussian(points, gradient if config.has_gradient else None, config.rank)
    return search_behind_transport(evaluator, transport, draws.points, pool, 1.0, [known])


def _draw_pooled(
    evaluator: DensityEvaluator, proposals: Sequence[Reference]
) -> tuple[Draws, np.ndarray]:
    """Equally many draws from each proposal, with their log weights."""
    count = _CHEAP_PROPOSAL_COUNT if evaluator.config.is_cheap else _PROPOSAL_COUNT
    draws, log_weights = zip(*(q.draw_weighted(evaluator, count) for q in proposals), strict=True)
    return functools.reduce(Draws.extend, draws), np.concatenate(log_weights)


def estimate_missed_mass(
    evaluator: DensityEvaluator,
    references: Sequence[Reference],
    chains: Sequence[Draws],
    latents: Sequence[Draws],
    pool: np.ndarray | None,
) -> np.ndarray:
    """For each chain, the fraction of π that lies beyond all its draws, or 0 if negligible.

    It is estimated by importance sampling from the chains' q, from widened copies, and from the
    modes of a fresh search from `pool`. The chains' estimates of each kind are pooled, since the
    largest of many would exceed a limit by chance. `latents` are the `chains` in their own
    transports' latent spaces.
    """
    groups = [references, [each.widen() for each in references]]
    if pool is not None:
        transport, search = _search_again(evaluator, references[0], chains[0], pool)
        if search.modes:
            mixture = Mixture.from_components(
                [mode.gaussian for mode in search.modes], np.ones(len(search.modes))
            )
            groups.append([Reference(transport, mixture, np.arange(len(search.modes)))])
    samples = [_draw_pooled(evaluator, group) for group in groups]
    missed = np.zeros(len(chains))
    for index, (reference, latent) in enumerate(zip(references, latents, strict=True)):
        own = reference.compute_log_weights(latent)
        for points, log_weights in samples:
            # The mean of log f under π is at least log Z, so this errs low. So does the truncation.
            masses = np.minimum(np.exp(log_weights - own.mean()) / points.size, 0.01)
            kept = np.flatnonzero(masses > 1e-7)
            if len(kept):
                others = pull_back_draws(reference.transport, points.take(kept))
                excess = reference.compute_log_weights(others) - own.max()
                for margin, limit in _MISSED_MASS_LIMITS:
                    mass = np.minimum(masses[kept], limit / 3)[excess > margin].sum()
                    missed[index] = max(missed[index], mass / (1 + mass) * (mass > limit))
    return missed
