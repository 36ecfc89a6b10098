"""The sweep's proposals. Each comes with the terms that its Metropolis ratio needs.

A move leaves q¹⁻ᵝπᵝ invariant, jointly with a component drawn by its responsibility. β is 1
outside a tempered transition.
"""

from typing import Any, NamedTuple

import numpy as np
from jax import Array

from numpyro_sb.mcmc.component import MixtureComponent, compute_radial_log_density
from numpyro_sb.mcmc.mixture import NO_LABEL, Mixture, select_tail_scale
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import (
    BIN_COUNT,
    CoordinateProposal,
    Density,
    Evaluation,
    KernelParameters,
    Move,
    SweepState,
)
from numpyro_sb.numerics.namespaces import cond, fori_loop, get_namespace, materialize
from numpyro_sb.numerics.noise import HostNoise, Noise

# This fraction of HMC moves is made at a later time t, at which √(1 - t) is log-uniform down to
# the minimum. They reach regions that are narrower than q expects.
_LATE_FRACTION = 0.06
_MIN_HEAT_KERNEL_WIDTH = 0.01
_STEP_JITTER = 0.25
# Any function of the position is a valid force. A bounded one keeps divergent trajectories near.
_MAX_MOMENTUM_UPDATE = 30.0


class Variates(NamedTuple):
    """A move's uniform variates, by walker, and the key of its normal ones."""

    noise: Any  # a `Noise` or a `HostNoise`
    first: Array  # these two are the proposal's
    second: Array
    label: Array
    acceptance: Array
    tempering: Array

    @staticmethod
    def draw(noise: Noise | HostNoise, count: int) -> Variates:
        return Variates(noise, *materialize(noise.draw_uniform(0, (5, count))))


class Proposal(NamedTuple):
    """The log Metropolis ratio is β Δlog f + `log_correction` (+ Δlog q for a coordinate)."""

    evaluation: Evaluation
    label: Array  # the proposed component, or NO_LABEL to draw one
    log_correction: Array
    energy_error: Array  # of an HMC move at t = 0, and otherwise NaN


def evaluate_value(
    density: Density, transport: Transport, latent: Array, old: Evaluation
) -> Evaluation:
    """The target at `latent`, with `old`'s gradients left in place."""
    _, position, log_det = transport.apply(latent)
    return Evaluation(latent, position, density.compute_values(position), log_det, *old[4:])


def evaluate_gradient(density: Density, transport: Transport, latent: Array) -> Evaluation:
    xp, image = get_namespace(latent), transport.apply(latent)
    value, gradient = density.compute_values_and_gradients(image.position)
    latent_gradient = transport.pull_back(
        latent, image, xp.where(xp.isfinite(gradient), gradient, 0)
    )
    return Evaluation(latent, image.position, value, image.log_det, gradient, latent_gradient)


def _propose_from_mixture(
    variates: Variates, state: SweepState, mixture: Mixture, is_swap: Array
) -> tuple[Array, Array, Array]:
    """A draw from q: the heat kernel at t = 0, from a start point that is drawn afresh.

    A swap redraws the start point alone, and keeps the whitened path. Between modes of one shape
    it is accepted however poorly q fits that shape. Returns the points, a zero log correction
    and the components.
    """
    xp, (dim, count) = get_namespace(state.whitened), state.whitened.shape
    fresh = variates.noise.draw_normal(1, (dim, count)) * select_tail_scale(variates.first, dim)
    label = mixture.select_label(variates.second)
    whitened = xp.where(is_swap, state.whitened, fresh)
    return (
        mixture.apply_by_label(MixtureComponent.unwhiten, label, whitened),
        xp.zeros(count),
        label,
    )


def _propose_coordinate(
    variates: Variates, latent: Array, proposal: CoordinateProposal
) -> tuple[Array, Array]:
    """Redraw one coordinate from its histogram. Also returns the log Hastings correction."""
    xp, dim = get_namespace(latent), len(latent)
    index = xp.sum(proposal.cumulative_probabilities[:-1] < variates.second[0], dtype=np.uint32)
    lower, upper = proposal.edges[index, :-1, None], proposal.edges[index, 1:, None]
    fraction = BIN_COUNT * variates.first - np.arange(BIN_COUNT)[:, None]
    new = lower[0] + xp.sum(xp.clip(fraction, 0, 1) * (upper - lower), 0)

    def compute_density(value: Array) -> Array:
        return xp.sum(xp.where((lower <= value) & (value < upper), 1 / (upper - lower), 0), 0)

    log_correction = xp.log(compute_density(latent[index]) / compute_density(new))
    is_chosen = xp.arange(dim, dtype=np.uint32)[:, None] == index
    return xp.where(is_chosen, new, latent), xp.where(
        log_correction < xp.inf, log_correction, -xp.inf
    )


def propose_without_gradient(
    variates: Variates,
    state: SweepState,
    parameters: KernelParameters,
    density: Density,
    move: Array,
) -> Proposal:
    xp, old, count = get_namespace(state.whitened), state.evaluation, len(state.label)
    latent, log_correction, label = cond(
        move == Move.COORDINATE,
        lambda: (
            *_propose_coordinate(variates, old.latent, parameters.coordinate_proposal),
            xp.full(count, NO_LABEL),
        ),
        lambda: _propose_from_mixture(
            variates, state, parameters.mixture, move == Move.COMPONENT_SWAP
        ),
    )
    return Proposal(
        evaluate_value(density, parameters.transport, latent, old),
        label,
        log_correction,
        xp.full(count, xp.nan),
    )


class _IntegratorState(NamedTuple):
    end: Evaluation
    increment: Array  # (X₁ - Xₜ) / √(1 - t), whitened: standard normal under the heat kernel
    momentum: Array
    impulse: Array


def propose_hmc(
    variates: Variates,
    state: SweepState,
    parameters: KernelParameters,
    density: Density,
    has_gradient: bool,
    beta: Array,
    is_refresh: Array,
) -> Proposal:
    """Bridge back from the current state to Xₜ, and draw a new end from the heat kernel there.

    In a component's whitened coordinates u, Xₜ = t u + √(t(1 - t)) ξ. Exact rotations of the
    increment from Xₜ and a momentum alternate with updates by the gradient of β log(π / component).
    With no gradient this is preconditioned Crank–Nicolson. A refresh evaluates the state where it
    is, which shares the model's compiled gradient.
    """
    transport, mixture, schedule = parameters.transport, parameters.mixture, parameters.schedule
    xp, old, (dim, count) = get_namespace(state.whitened), state.evaluation, state.whitened.shape
    log_width_fraction = xp.maximum(1 - variates.first / _LATE_FRACTION, 0)
    width = xp.exp(np.log(_MIN_HEAT_KERNEL_WIDTH) * log_width_fraction)
    # A flatter target allows a longer step.
    ratio = schedule.precision_ratio
    angle = xp.minimum(state.step_size * xp.sqrt(ratio / (1 + beta * (ratio - 1))), np.pi / 2)
    half = angle / 2 * (1 + _STEP_JITTER * (2 * variates.second - 1))
    # Impulses of tan(angle / 2) make a step exact where π is flat, as well as where it is q. Any
    # tangent gives an exact rotation, so its series serves.
    tangent = half * (1 + half**2 * (1 / 3 + half**2 / 6))
    sine = 2 * tangent / (1 + tangent**2)
    bridge_noise, first_momentum = materialize(variates.noise.draw_normal(1, (2, dim, count)))
    first_increment = width * state.whitened - xp.sqrt(1 - width**2) * bridge_noise

    def compute_impulse(shift: Array, gradient: Array) -> Array:
        if not has_gradient:
            return xp.zeros_like(shift)
        score = mixture.apply_by_label(MixtureComponent.whiten_gradient, state.label, gradient)
        impulse = beta * width * tangent * (score + state.whitened + shift)
        return xp.clip(impulse, -_MAX_MOMENTUM_UPDATE, _MAX_MOMENTUM_UPDATE)

    def integrate(_: Array, trajectory: _IntegratorState) -> _IntegratorState:
        momentum, previous = trajectory.momentum + trajectory.impulse, trajectory.increment
        increment = previous + sine * (momentum - tangent * previous)
        momentum = momentum - sine * (tangent * momentum + previous)
        shift = xp.where(is_refresh, 0, width * (increment - first_increment))
        latent = old.latent + mixture.apply_by_label(
            MixtureComponent.apply_root, state.label, shift
        )
        end = evaluate_gradient(density, transport, latent)
        impulse = compute_impulse(shift, end.latent_gradient)
        return _IntegratorState(end, increment, momentum + impulse, impulse)

    impulse = compute_impulse(xp.zeros_like(old.latent), old.latent_gradient)
    end, increment, momentum, _ = fori_loop(
        xp.where(is_refresh, 1, schedule.num_integration_steps),
        integrate,
        _IntegratorState(old, first_increment, first_momentum, impulse),
    )
    whitened = state.whitened + width * (increment - first_increment)
    squares = first_increment**2 - increment**2 + first_momentum**2 - momentum**2
    auxiliary = xp.sum(squares + whitened**2 - state.whitened**2, 0) / 2
    new_component, old_component = compute_radial_log_density(
        xp.stack([whitened, state.whitened], 1)
    )
    # Leaving the component is no fault of the step size, so that adapts to the energy alone.
    error = old.log_density + old.log_det - end.log_density - end.log_det - auxiliary
    error = xp.where(log_width_fraction > 0, xp.nan, xp.where(error > -xp.inf, error, xp.inf))
    # A refresh is also the Gibbs update of the component, except inside a tempered transition.
    is_relabelled = is_refresh & (state.is_density_stale | (beta == 1))
    label = xp.where(is_relabelled, NO_LABEL, state.label)
    return Proposal(
        end, label, xp.where(is_refresh, 0, auxiliary + new_component - old_component), error
    )
