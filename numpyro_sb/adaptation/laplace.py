"""Refine a point to a local mode, with its Laplace approximation."""

from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.gaussian_fit import compose_root, fit_gaussian, is_usable
from numpyro_sb.adaptation.lbfgs import Objective, run_lbfgs
from numpyro_sb.mcmc.component import MixtureComponent

# Curvature is measured over this fraction of the current standard deviation.
_PROBE_RADIUS = 0.01
# The largest factor by which one measurement may widen a direction.
_MAX_WIDENING = 100.0
_ITERATIONS_PER_ROUND = 16


class LaplaceMode(NamedTuple):
    gaussian: MixtureComponent
    log_density: float
    is_regular: bool = True  # the density falls about as the Gaussian does, unlike on a ridge

    @property
    def log_mass(self) -> float:
        dim = len(self.gaussian.mean)
        return self.log_density + float(self.gaussian.log_det) + dim / 2 * np.log(2 * np.pi)

    def attracts(self, whitened: np.ndarray, score: np.ndarray) -> np.ndarray:
        """Whether a Newton step from each point lands in this mode, or the point is in it."""
        square, miss = np.square(whitened).sum(0), np.square(whitened + score).sum(0)
        return np.minimum(square, miss) < 0.25


def _fit_local_gaussian(
    objective: Objective, guess: MixtureComponent, is_secant: bool, rng: np.random.Generator
) -> tuple[MixtureComponent, float]:
    """The Gaussian of the absolute curvature at `guess.mean`, and the largest log width ratio."""
    dim, rank, centre = len(guess.mean), guess.rank, guess.mean[:, None]
    offsets = guess.apply_root(
        np.eye(dim) if rank == dim else rng.choice([-1.0, 1.0], (dim, 4 * rank))
    )
    if is_secant:
        forward, backward = np.split(
            objective(centre + np.hstack([offsets, -offsets]), guess.scale).gradient, 2, 1
        )
        changes = (forward - backward) / 2
    else:
        gradients = objective(
            np.hstack([centre, centre + _PROBE_RADIUS * offsets]), guess.scale
        ).gradient
        changes = (gradients[:, 1:] - gradients[:, :1]) / _PROBE_RADIUS
    if not np.isfinite(np.square(changes).sum()):
        return guess.rescale(0.1), np.inf
    if rank < dim:
        fitted = fit_gaussian(offsets, changes, rank)
        return fitted._replace(mean=guess.mean), 4 * abs(fitted.log_det - guess.log_det) / dim
    hessian = guess.whiten_gradient(changes)
    curvatures, axes = np.linalg.eigh(-(hessian + hessian.T) / 2)
    is_concave = curvatures.min() > -1e-6 * curvatures.max()
    floor = max(_MAX_WIDENING ** (-2 if is_concave else -1), 1e-12 * curvatures.max())
    # Damped, since a secant's curvature falls with its span at a kink and rises along a ridge.
    lengths = np.maximum(np.abs(curvatures), floor) ** (-0.25 if is_secant else -0.5)
    return compose_root(guess.mean, guess.apply_root(axes * lengths)), np.abs(
        np.log(lengths)
    ).max() if is_concave else np.inf


def _is_resolved(gaussian: MixtureComponent, rng: np.random.Generator) -> bool:
    """Whether rounding leaves its draws distinct. If not, their equal weights look like a fit."""
    noise = rng.standard_normal((len(gaussian.mean), 1))
    return bool(abs(gaussian.whiten(gaussian.unwhiten(noise)) - noise).max() < 0.1)


def refine_mode(
    objective: Objective, guess: MixtureComponent, max_rounds: int, rng: np.random.Generator
) -> LaplaceMode | None:
    """Alternate curvature measurements and the ascents that they precondition, until both converge.

    At a kink or along a ridge the curvature never does. Once the point stays put, it is measured
    over a whole standard deviation instead.
    """
    stationary_count, level = 0, -np.inf
    for _ in range(max_rounds):
        try:
            fitted, change = _fit_local_gaussian(objective, guess, stationary_count > 0, rng)
        except np.linalg.LinAlgError:  # The curvature overflowed.
            break
        if not (is_usable(fitted) and _is_resolved(fitted, rng)):
            break
        # An offset takes the ascent off a saddle point.
        start = fitted.unwhiten(rng.standard_normal((len(fitted.mean), 1)) * _PROBE_RADIUS)
        ends, _, is_converged = run_lbfgs(objective, start, fitted, _ITERATIONS_PER_ROUND)
        if not np.isfinite(ends.log_density[0]):
            guess = fitted.rescale(0.1)
            continue
        guess = fitted._replace(mean=ends.points[:, 0])
        is_stationary = np.square(fitted.whiten(ends.points)).sum() < 1
        stationary_count = (stationary_count + 1) * (
            is_stationary and ends.log_density[0] < level + 0.1
        )
        level = ends.log_density[0]
        if is_stationary and ((is_converged[0] and change < 1) or stationary_count == 3):
            probes = objective(
                guess.unwhiten(rng.standard_normal((len(guess.mean), 4))), guess.scale
            )
            is_regular = (
                stationary_count < 3
                and np.median(probes.log_density) > level - 2 * len(guess.mean) - 5
            )
            return LaplaceMode(guess, level, bool(is_regular))
    return None
