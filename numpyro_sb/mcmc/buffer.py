"""Fill a buffer of draws after warm-up."""

from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.mcmc.sweep import run_sweeps
from numpyro_sb.mcmc.types import (
    STEP_INFO_SIZE,
    Density,
    KernelParameters,
    SamplerConfig,
    StepInfo,
    SweepState,
    Walkers,
)
from numpyro_sb.numerics.packing import stack_rows


class DrawStatistics(NamedTuple):
    """The extra fields of a draw, under NumPyro's names."""

    potential_energy: Any
    accept_prob: Any
    diverging: Any
    log_weight: Any
    num_moves: Any
    num_steps: Any


class DrawBuffer(NamedTuple):
    """As (draw, row, walker), the order in which the sweep makes them."""

    position: Any
    statistics: Any  # the fields of `DrawStatistics` as rows, which MCMC copies as one leaf

    def order_by_walker(self) -> DrawBuffer:
        """As (walker, draw, row). Unless a walker's draws are adjacent, ArviZ does not see their
        autocorrelation.
        """
        return DrawBuffer(*(array.transpose(2, 0, 1) for array in self))


def read_statistics(rows: Any) -> DrawStatistics:
    """From an array with the fields on its last axis."""
    fields = DrawStatistics(*(rows[..., index] for index in range(rows.shape[-1])))
    integer = f"i{rows.dtype.itemsize}"
    return fields._replace(
        diverging=fields.diverging > 0,
        num_moves=fields.num_moves.astype(integer),
        num_steps=fields.num_steps.astype(integer),
    )


class RunningStatistics(NamedTuple):
    """Sums over walkers and draws. They are carried as a vector, which `from_vector` reads."""

    info: StepInfo
    divergent_count: Any
    draw_count: Any
    stuck_count: Any  # draws of walkers that accepted nothing in a whole buffer

    @staticmethod
    def from_vector(vector: Any) -> RunningStatistics:
        return RunningStatistics(StepInfo.from_rows(vector[:-3]), *vector[-3:])


RUNNING_STATISTICS_SIZE = STEP_INFO_SIZE + 3


class FilledBuffer(NamedTuple):
    walkers: Walkers
    buffer: DrawBuffer
    sums: Array  # the `RunningStatistics` of this buffer alone
    is_target_changed: Array


def is_density_changed(change: Array, log_density: Array) -> Array:
    """Whether most walkers' log densities moved by more than float32 data would explain."""
    return jnp.sum(change < 1 + 1e-5 * abs(log_density)) < change.size / 2


def _record_draw(state: SweepState, info: StepInfo) -> tuple[Array, Array]:
    statistics = DrawStatistics(
        -state.evaluation.log_density,
        sum(info.acceptance_sums) / jnp.maximum(sum(info.move_counts), 1),
        (info.divergence_count > 0) & (info.accepted_count == 0),
        state.log_weight,
        info.accepted_count,
        info.value_count + info.gradient_count,
    )
    return state.evaluation.position, stack_rows(
        [*statistics, *info.to_rows(), statistics.diverging, 1]
    )


def fill_buffer(
    seed: Array,
    walkers: Walkers,
    parameters: KernelParameters,
    density: Density,
    config: SamplerConfig,
) -> FilledBuffer:
    length, field_count = config.draws_per_walker, len(DrawStatistics._fields)
    frozen = parameters._replace(
        schedule=parameters.schedule._replace(individual_rate=None, pooled_rate=None)
    )
    new, (positions, rows) = run_sweeps(
        seed, walkers, frozen, density, config, _record_draw, length
    )
    buffer = DrawBuffer(positions, rows[:, :field_count])
    by_walker = rows[:, field_count:].sum(0)
    info = StepInfo.from_rows(by_walker[:-2])
    sums = jnp.append(by_walker, length * (info.accepted_count == 0)[np.newaxis], 0).sum(1)
    return FilledBuffer(
        new, buffer, sums, is_density_changed(info.density_change, walkers.log_density)
    )
