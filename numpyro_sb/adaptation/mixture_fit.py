"""Refit, split and group the components of the mixture, in the transport's latent space."""

import numpy as np
import scipy
from scipy.special import softmax

from numpyro_sb.adaptation.evaluator import Draws
from numpyro_sb.adaptation.gaussian_fit import compose_root, fit_gaussian, is_usable
from numpyro_sb.adaptation.reference import Reference
from numpyro_sb.mcmc.mixture import Mixture

_MIN_POINTS = 12
_EM_ITERATIONS = 10
# Components are one mode if one is responsible for this fraction of the other's draws.
_MIN_OVERLAP = 0.03


def refit_components(reference: Reference, draws: Draws, *, use_gradient: bool) -> Reference:
    """One EM step, in which each component is fitted to π times its responsibility.

    The modes keep their weights, since walkers need not be spread over them by mass.
    """
    mixture, labels = reference.mixture, reference.mode_labels
    components = [mixture.get_component(k) for k in range(mixture.count)]
    responsibilities = softmax(mixture.compute_log_terms(draws.points), 0)
    members = [np.flatnonzero(row > 1e-3) for row in responsibilities]
    scores, residual = [], draws.gradient.copy()
    for component, row, own in zip(components, responsibilities, members, strict=True):
        scores.append(-component.unwhiten_gradient(component.whiten(draws.points[:, own])))
        residual[:, own] -= row[own] * scores[-1]
    for k, own in enumerate(members):
        if responsibilities[k].sum() >= _MIN_POINTS:
            gradient = residual[:, own] + scores[k] if use_gradient else None
            fitted = fit_gaussian(
                draws.points[:, own],
                gradient,
                components[k].rank,
                responsibilities[k, own],
                components[k],
            )
            components[k] = fitted if is_usable(fitted) else components[k]
    counts = responsibilities.sum(1) + 1
    weights = (
        counts * np.bincount(labels, mixture.weights)[labels] / np.bincount(labels, counts)[labels]
    )
    return reference._replace(mixture=Mixture.from_components(components, weights))


def set_mode_weights(reference: Reference, log_masses: np.ndarray) -> Reference:
    labels, weights = reference.mode_labels, reference.mixture.weights
    weights = (
        weights
        / np.bincount(labels, weights)[labels]
        * np.maximum(softmax(log_masses), 1e-9)[labels]
    )
    return reference._replace(mixture=reference.mixture._replace(weights=weights / weights.sum()))


def select_modes(reference: Reference, is_kept: np.ndarray) -> Reference:
    return select_components(reference, is_kept[reference.mode_labels])


def select_components(reference: Reference, is_kept: np.ndarray) -> Reference:
    transport, mixture, labels = reference
    indices = np.flatnonzero(is_kept)
    kept = Mixture.from_components([*map(mixture.get_component, indices)], mixture.weights[indices])
    return Reference(transport, kept, np.unique(labels[indices], return_inverse=True)[1])


def split_components(
    reference: Reference, draws: Draws, capacity: int, rng: np.random.Generator
) -> Reference | None:
    """Split each component that has draws enough for two, and run EM on the moments."""
    points, mixture, labels = draws.points, reference.mixture, reference.mode_labels
    dim, responsibilities = len(points), softmax(mixture.compute_log_terms(points), 0)
    counts = responsibilities.sum(1)
    chosen = [k for k in np.argsort(-counts) if counts[k] > 2 * _MIN_POINTS + dim**2][
        : capacity - len(counts)
    ]
    if not chosen or mixture.components.root.ndim < 3:
        return None
    for k in chosen:
        # Along the direction of greatest skewness, or where there is none, a random one.
        whitened = mixture.get_component(k).whiten(points)
        direction = (
            whitened @ (responsibilities[k] * (np.square(whitened).sum(0) - dim - 2)) / counts[k]
        )
        direction += 0.1 * rng.standard_normal(dim)
        side = scipy.special.expit(3 * direction @ whitened / np.linalg.norm(direction))
        responsibilities = np.vstack([responsibilities, responsibilities[k] * side])
        responsibilities[k] *= 1 - side
    parents = np.append(np.arange(len(counts)), chosen)
    # Each child's covariance is shrunk towards a fraction of its parent's.
    roots = mixture.components.scale[parents, :, None] * mixture.components.root[parents]
    prior = roots @ roots.mT / 4
    for _ in range(_EM_ITERATIONS):
        counts = responsibilities.sum(1) + 1e-9
        means = responsibilities @ points.T / counts[:, None]
        deviations = points - means[..., None]
        covariances = ((deviations * responsibilities[:, None]) @ deviations.mT + dim * prior) / (
            counts + dim
        )[:, None, None]
        roots = np.linalg.cholesky(covariances + 1e-12 * np.eye(dim) * covariances)
        log_heights = np.log(counts + 1) - np.log(roots.diagonal(0, 1, 2)).sum(1)
        responsibilities = softmax(
            log_heights[:, None] - np.square(np.linalg.inv(roots) @ deviations).sum(1) / 2, 0
        )
    components = [compose_root(mean, root) for mean, root in zip(means, roots, strict=True)]
    split = Reference(
        reference.transport, Mixture.from_components(components, counts + 1), labels[parents]
    )
    return set_mode_weights(split, np.log(np.bincount(labels, mixture.weights)))


def merge_overlapping_modes(reference: Reference, rng: np.random.Generator) -> Reference:
    """Give one label to modes whose components overlap, as those along a ridge do."""
    mixture, labels = reference.mixture, reference.mode_labels
    if reference.mode_count == 1:
        return reference
    count, noise = len(labels), rng.standard_normal((mixture.components.mean.shape[1], 64))
    points = np.hstack([mixture.get_component(k).unwhiten(noise) for k in range(count)])
    terms = mixture._replace(weights=np.ones(count)).compute_log_terms(points)
    overlaps = softmax(terms, 0).reshape(count, count, -1).mean(2)
    is_linked = (overlaps > _MIN_OVERLAP) | (labels == labels[:, None])
    return reference._replace(
        mode_labels=scipy.sparse.csgraph.connected_components(is_linked, directed=False)[1]
    )
