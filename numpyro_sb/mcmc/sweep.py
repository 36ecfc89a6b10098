"""The Föllmer sweep: a pure step that leaves π invariant, whatever the reference q.

`step` takes NumPy arrays too, which saves a short warm-up its compilation.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_sb.mcmc import moves
from numpyro_sb.mcmc.euler import propose_euler_path
from numpyro_sb.mcmc.types import (
    STEP_INFO_SIZE,
    Density,
    Evaluation,
    KernelParameters,
    Move,
    SamplerConfig,
    Schedule,
    StepInfo,
    SweepState,
    Walkers,
)
from numpyro_sb.numerics.namespaces import cond, get_namespace, run_while, switch
from numpyro_sb.numerics.noise import HostNoise, Noise
from numpyro_sb.numerics.packing import stack_rows

_DIVERGENT_ERROR = 1000.0
_COUNTERS_PER_DRAW = np.uint32(2**24)
_GOLDEN_RATIO = (5**0.5 - 1) / 2


def initialize_state(walkers: Walkers) -> SweepState:
    """A state whose first step evaluates the target at the walkers."""
    latent, stale = walkers.latent, np.True_
    zeros = get_namespace(latent).zeros_like(walkers.step_size)
    evaluation = Evaluation(latent, latent, walkers.log_density, zeros, latent, latent)
    return SweepState(
        evaluation, zeros, zeros.astype(np.int32), latent, walkers.step_size, stale, stale
    )


def _compute_acceptance(log_ratio: Array) -> Array:
    xp = get_namespace(log_ratio)
    return xp.where(xp.isnan(log_ratio), 0, xp.exp(xp.minimum(log_ratio, 0)))


def _make_move(
    variates: moves.Variates,
    state: SweepState,
    parameters: KernelParameters,
    density: Density,
    config: SamplerConfig,
    move: Array,
    beta: Array,
    is_refresh: Array,
) -> tuple[SweepState, StepInfo]:
    """One Metropolis move of every walker, or a refresh of what is cached about them."""
    schedule, old, is_hmc = parameters.schedule, state.evaluation, is_refresh | (move == Move.HMC)
    xp = get_namespace(old.latent)
    branches = [
        lambda: moves.propose_without_gradient(variates, state, parameters, density, move),
        lambda: moves.propose_hmc(
            variates, state, parameters, density, config.has_gradient, beta, is_refresh
        ),
    ]
    branch, value_count = is_hmc.astype(np.int32), xp.array(1)
    if euler := config.euler:
        branches.append(lambda: propose_euler_path(variates, state, parameters, density, euler))
        is_path = (move == Move.INDEPENDENCE) & (beta > 0) & ~is_refresh
        branch += 2 * is_path
        value_count += is_path * 2 * euler.num_steps * euler.num_draws
    new, label, log_correction, energy_error = switch(branch, branches)

    # Where the density is NaN or +∞ the target has no mass.
    is_invalid = ~(new.log_density < xp.inf)
    new = new._replace(log_density=xp.where(is_invalid, -xp.inf, new.log_density))
    cached = new, *parameters.mixture.assign_labels(variates.label, new.latent, label)
    proposed = SweepState._make([*cached, *state[len(cached) :]])
    log_ratio = beta * (proposed.log_weight - state.log_weight) + log_correction
    # A coordinate's proposal is the one that q plays no part in.
    log_ratio += xp.where(move == Move.COORDINATE, proposed.log_reference - state.log_reference, 0)
    acceptance = xp.where(is_refresh | (beta == 0), 1, _compute_acceptance(log_ratio))
    is_accepted = variates.acceptance < acceptance
    cached = jax.tree.map(lambda a, b: xp.where(is_accepted, a, b), cached, state[: len(cached)])

    is_counted, step_size = (beta == 1) & ~is_refresh, state.step_size
    is_measured = is_counted & ~xp.isnan(energy_error)
    if schedule.pooled_rate is not None:
        error = xp.where(
            is_measured, _compute_acceptance(-energy_error) - schedule.target_acceptance, 0
        )
        step_size = xp.minimum(
            step_size
            * xp.exp(schedule.individual_rate * error + schedule.pooled_rate * error.mean()),
            np.pi / 2,
        )

    is_kind = [is_counted & (move == kind) for kind in Move]
    step_count = is_hmc * xp.where(is_refresh, 1, schedule.num_integration_steps)
    is_drawn = is_kind[Move.INDEPENDENCE] & (config.euler is None)
    weight = xp.where(is_drawn, xp.exp(proposed.log_weight - parameters.log_weight_offset), 0)
    info = StepInfo(
        move_counts=(*is_kind, 0),
        acceptance_sums=(*(each * acceptance for each in is_kind), 0),
        accepted_count=is_counted & is_accepted,
        divergence_count=is_measured
        & (energy_error > _DIVERGENT_ERROR)
        & (new.log_density > -xp.inf)
        & config.has_gradient,
        non_finite_count=is_counted & is_invalid,
        non_finite_gradient_count=is_hmc & is_accepted & ~xp.isfinite(new.gradient.sum(0)),
        value_count=xp.where(is_hmc, step_count * (not config.has_gradient), value_count),
        gradient_count=step_count * config.has_gradient,
        density_change=xp.where(
            is_refresh & (new.log_density != old.log_density),
            abs(new.log_density - old.log_density),
            0,
        ),
        proposal_weight_sum=weight,
        proposal_square_sum=weight**2,
    )
    # HMC keeps its component, so in a mixture the next one is preceded by a refresh, too.
    needs_label = is_counted & (parameters.mixture.count > 1)
    flags = np.False_, (~is_hmc | needs_label) & config.has_gradient
    return SweepState._make([*cached, step_size, *flags]), info


def _plan_annealing(schedule: Schedule, index: Array, offset: Any) -> tuple[Array, Array, Array]:
    """At a negative move index: the move's phase, its β, and the increment to the next β.

    The precision grows by equal factors from level to level. A level has the same kind of move
    in both directions, as reversal needs.
    """
    xp = get_namespace(index)
    top, ratio = schedule.num_temperatures, schedule.precision_ratio
    level = abs(index + top)
    levels = level + np.arange(2)
    betas = xp.where(levels < top, (ratio ** (levels / top) - 1) / (ratio - 1) * (levels > 0), 1)
    return (
        (offset + _GOLDEN_RATIO * level) % 1 * schedule.move_counts.sum() * (level > 0),
        betas[0],
        betas[1] - betas[0],
    )


class _Loop(NamedTuple):
    noise: Noise | HostNoise
    state: SweepState
    info: Array  # the rows of a `StepInfo`
    move_index: Array  # negative during the tempered transition


def step(
    noise: Noise | HostNoise,
    state: SweepState,
    parameters: KernelParameters,
    density: Density,
    config: SamplerConfig,
) -> tuple[SweepState, StepInfo]:
    """One draw from every walker: a tempered transition if the schedule has one, then its moves.

    The tempered transition (Neal 1996) anneals each walker down to q and a fresh draw back up,
    and accepts the result by the ratio of their annealed importance weights.

    All moves share one loop, so that the model and the mixture are compiled once.
    """
    schedule, count, origin = parameters.schedule, len(state.label), state.evaluation
    top, offset = schedule.num_temperatures, noise.draw_uniform(0, ())
    xp = get_namespace(origin.latent)
    bounds = [sum(schedule.move_counts[: kind + 1]) for kind in Move]

    def finish_tempering(loop: _Loop, uniform: Array) -> _Loop:
        info, current = StepInfo.from_rows(loop.info), loop.state.evaluation
        acceptance = _compute_acceptance(info.forward_log_weight - info.reverse_log_weight)
        is_accepted, others = uniform < acceptance, [0] * len(Move)
        evaluation = current._replace(
            latent=xp.where(is_accepted, current.latent, origin.latent),
            log_density=xp.where(is_accepted, current.log_density, origin.log_density),
        )
        info = StepInfo((*others, 1), (*others, acceptance), is_accepted)
        state = loop.state._replace(evaluation=evaluation, is_density_stale=np.True_)
        return loop._replace(state=state, info=loop.info + stack_rows(info.to_rows()))

    def iterate(loop: _Loop) -> _Loop:
        noise, state, _, index = loop
        phase, beta, gap = cond(
            index < 0,
            lambda: _plan_annealing(schedule, index, offset),
            lambda: (index + offset, 1.0, 0.0),
        )
        move = xp.where(beta > 0, sum(phase >= bound for bound in bounds[:-1]), Move.INDEPENDENCE)
        is_refresh = state.is_density_stale | (state.is_gradient_stale & (move == Move.HMC))
        variates = moves.Variates.draw(noise, count)
        new_state, info = _make_move(
            variates, state, parameters, density, config, move, beta, is_refresh
        )
        is_annealed = (index < 0) & ~is_refresh
        info = info._replace(
            forward_log_weight=xp.where(
                is_annealed & (index >= -top), gap * new_state.log_weight, 0
            ),
            reverse_log_weight=xp.where(is_annealed & (index <= -top), gap * state.log_weight, 0),
        )
        loop = _Loop(
            noise.advance(), new_state, loop.info + stack_rows(info.to_rows()), index + ~is_refresh
        )
        return cond(
            is_annealed & (index == -1),
            finish_tempering,
            lambda same, _: same,
            loop,
            variates.tempering,
        )

    loop = _Loop(
        noise.advance(),
        state,
        xp.zeros((STEP_INFO_SIZE, count)),
        get_namespace(top).minimum(1 - 2 * top, 0),
    )
    loop = run_while(lambda loop: loop.move_index + offset < bounds[-1], iterate, loop)
    return loop.state, StepInfo.from_rows(loop.info)


@jax.default_matmul_precision("highest")
def run_sweeps[Record](
    seed: Array,
    walkers: Walkers,
    parameters: KernelParameters,
    density: Density,
    config: SamplerConfig,
    record_draw: Callable[[SweepState, StepInfo], Record],
    draw_count: Any,
) -> tuple[Walkers, Record]:
    """Step `draw_count` times. Records get a leading axis of `config.draws_per_walker`."""

    def draw(index: Array, carry: tuple[SweepState, Record]) -> tuple[SweepState, Record]:
        state, info = step(
            Noise(seed, index * _COUNTERS_PER_DRAW), carry[0], parameters, density, config
        )
        return state, jax.tree.map(
            lambda array, row: lax.dynamic_update_index_in_dim(array, row, index, 0),
            carry[1],
            record_draw(state, info),
        )

    state = initialize_state(walkers)
    shapes = jax.eval_shape(
        record_draw, state, StepInfo.from_rows(np.zeros((STEP_INFO_SIZE, len(state.label))))
    )
    records = jax.tree.map(
        lambda x: jnp.zeros((config.draws_per_walker, *x.shape), x.dtype), shapes
    )
    state, records = lax.fori_loop(np.uint32(0), jnp.uint32(draw_count), draw, (state, records))
    return state.get_walkers(), records
