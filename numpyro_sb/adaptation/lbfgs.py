"""L-BFGS ascent from many starts at once, at one batched evaluation per iteration.

SciPy's takes one start at a time, and Optax's would be one more program to compile.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from numpyro_sb.adaptation.evaluator import Draws
from numpyro_sb.mcmc.component import MixtureComponent

# Evaluates points, given the scale on which finite differences are taken if they are needed.
type Objective = Callable[[np.ndarray, np.ndarray], Draws]

_MEMORY = 8
_TOLERANCE = 1e-3  # in nats
_TRUST_GROWTH = 4.0


class Ascents(NamedTuple):
    """Where ascents ended, and how wide the density is there, relative to the preconditioner."""

    ends: Draws
    width: np.ndarray
    is_converged: np.ndarray

    def take(self, indices: np.ndarray) -> Ascents:
        return Ascents(self.ends.take(indices), self.width[indices], self.is_converged[indices])


def _dot(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return np.einsum("ij,ij->j", a, b)


def _compute_direction(
    gradient: np.ndarray, history: list[list[np.ndarray]], variance: np.ndarray
) -> np.ndarray:
    """The two-loop recursion."""
    direction, coefficients = gradient.copy(), []
    for step, change, inverse_curvature in reversed(history):
        coefficients.append(inverse_curvature * _dot(step, direction))
        direction -= coefficients[-1] * change
    direction *= variance
    for step, change, inverse_curvature in history:
        direction += (coefficients.pop() - inverse_curvature * _dot(change, direction)) * step
    return direction


def run_lbfgs(
    objective: Objective,
    starts: np.ndarray,
    preconditioner: MixtureComponent,
    max_iterations: int,
    is_finished: Callable[[np.ndarray, np.ndarray], np.ndarray] | None = None,
) -> Ascents:
    """Ascend within a trust radius that grows only while steps succeed.

    `is_finished` takes whitened points and gradients, and stops ascents early.
    """
    ends = Draws(*map(np.array, objective(starts, preconditioner.scale)))
    width, is_converged = np.ones(ends.size), np.zeros(ends.size, bool)
    active, value = np.arange(ends.size), ends.log_density.copy()
    point, gradient = preconditioner.whiten(starts), preconditioner.whiten_gradient(ends.gradient)
    radius, variance, gain = (
        1 + 0.1 * np.sqrt(_dot(point, point)),
        width.copy(),
        np.full(ends.size, np.inf),
    )
    history: list[list[np.ndarray]] = []
    for _ in range(max_iterations):
        direction = _compute_direction(gradient, history, variance)
        decrement, length = _dot(direction, gradient), np.sqrt(_dot(direction, direction))
        # At a kink the gradient never vanishes, but the trust radius does.
        is_done = (decrement * np.minimum(1, radius / length) < _TOLERANCE) & (
            gain < 10 * _TOLERANCE
        )
        is_converged[active], width[active] = is_done, np.sqrt(variance)
        is_active = ~is_done & np.isfinite(value + decrement)
        if is_finished:
            is_active &= ~is_finished(point, gradient)
        if not is_active.any():
            break
        if not is_active.all():
            active, value, point, gradient, radius, variance, direction, length = (
                x[..., is_active]
                for x in (active, value, point, gradient, radius, variance, direction, length)
            )
            history = [[x[..., is_active] for x in entry] for entry in history]
        step, length = direction / np.maximum(1, length / radius), np.minimum(length, radius)
        trial = objective(preconditioner.unwhiten(point + step), preconditioner.scale)
        new_gradient = preconditioner.whiten_gradient(trial.gradient)
        is_better = (trial.log_density >= value) & np.isfinite(new_gradient.sum(0))
        change = np.where(is_better, gradient - new_gradient, 0)
        curvature = _dot(step, change)
        is_concave = curvature > 1e-10 * length * np.sqrt(_dot(change, change))
        history = [
            *history[1 - _MEMORY :],
            [step * is_concave, change, np.where(is_concave, 1 / curvature, 0)],
        ]
        variance = np.where(
            is_concave,
            curvature / _dot(change, change),
            variance * np.where(is_better, _TRUST_GROWTH, 1),
        )
        radius = np.where(
            is_better, np.maximum(radius, length * _TRUST_GROWTH), length / _TRUST_GROWTH
        )
        gain = np.where(is_better, trial.log_density - value, 0)
        point, value = point + np.where(is_better, step, 0), value + gain
        gradient = np.where(is_better, new_gradient, gradient)
        for array, new in zip(ends, trial, strict=True):
            array[..., active[is_better]] = new[..., is_better]
    return Ascents(ends, width, is_converged)
