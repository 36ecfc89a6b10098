"""The sampler's static configuration, tuned parameters, state and per-draw statistics."""

import dataclasses
from enum import IntEnum
from typing import Any, NamedTuple, Protocol

import numpy as np
from jax import Array

from numpyro_sb.mcmc.component import AnyArray
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import Series, Transport

# Bins of equal probability in each coordinate's proposal.
BIN_COUNT = 24
# Below this cost of a gradient, the time of a run is compilation and not evaluations.
_CHEAP_MICROSECONDS = 20.0


class Density(Protocol):
    """An unnormalised log density of the columns of `(dim, count)`. It is a pytree."""

    def compute_values(self, positions: Array) -> Array: ...

    def compute_values_and_gradients(self, positions: Array) -> tuple[Array, Array]:
        """The gradients are zero if the density has none."""


class EulerConfig(NamedTuple):
    """Steps per path, and heat-kernel draws behind each step's drift."""

    num_steps: int
    num_draws: int
    is_corrected: bool
    is_fitted: bool


@dataclasses.dataclass(frozen=True)
class SamplerConfig:
    """Everything that fixes the compiled programs' shapes."""

    site_sizes: tuple[int, ...]
    num_walkers: int
    draws_per_walker: int  # in one buffer
    max_components: int
    rank: int  # of a component; `dim` if it is dense
    matrix_size: int  # of the transport's linear map; 0 if it has none
    has_gradient: bool
    value_microseconds: float
    gradient_microseconds: float
    is_cpu: bool = True
    euler: EulerConfig | None = None
    is_external: bool = False  # whether the density calls a Python function, point by point

    @property
    def dim(self) -> int:
        return sum(self.site_sizes)

    def make_identity_transport(self) -> Transport:
        """Where the transport has no matrix, it can take the largest site to frequencies."""
        size = max(self.site_sizes)
        start = sum(self.site_sizes[: self.site_sizes.index(size)])
        series = Series() if self.matrix_size else Series(start, start + size)
        return Transport.make_identity(self.dim, self.matrix_size, series)

    @property
    def is_cheap(self) -> bool:
        return self.gradient_microseconds + 0.1 * self.dim < _CHEAP_MICROSECONDS

    @property
    def coordinate_probabilities(self) -> np.ndarray:
        """Half of the choices are by site, so that a large site does not crowd out a small one."""
        sizes = np.array(self.site_sizes)
        return (1 / self.dim + np.repeat(1 / sizes, sizes) / len(sizes)) / 2

    @property
    def batch_size(self) -> int:
        """Points per call outside the sweep, where a call has the host's overhead too."""
        if self.is_external:  # Padding is free, since no point is evaluated twice.
            return max(4 * self.num_walkers, 64)
        return self.num_walkers * (4 if self.num_walkers * self.gradient_microseconds < 100 else 1)

    @property
    def buffer_size(self) -> int:
        return self.num_walkers * self.draws_per_walker


class Move(IntEnum):
    """The kinds of move, in the order in which a sweep makes them."""

    INDEPENDENCE = 0
    COMPONENT_SWAP = 1
    COORDINATE = 2
    HMC = 3


class Schedule(NamedTuple):
    """What a sweep does. All walkers share it, so that none waits for another."""

    move_counts: AnyArray  # the expected number of each `Move` per draw
    num_integration_steps: AnyArray = np.int32(1)
    num_temperatures: AnyArray = np.int32(0)  # of a tempered transition before the moves
    precision_ratio: AnyArray = np.float64(2)  # π's over q's, which spaces the temperatures
    # Step size adaptation, whose rates are None after warm-up.
    target_acceptance: AnyArray = np.float64(0.8)
    individual_rate: AnyArray = np.float64(0)
    pooled_rate: AnyArray = np.float64(0)

    def count_evaluations(self) -> float:
        """The expected number per draw and walker."""
        counts = self.move_counts
        total = counts.sum() + counts[Move.HMC] * (self.num_integration_steps - 1)
        return float(total * (1 + 2 * self.num_temperatures / counts.sum()))


class CoordinateProposal(NamedTuple):
    """For each latent coordinate, a histogram, and the probability of choosing it."""

    edges: AnyArray  # (coordinate, BIN_COUNT + 1)
    cumulative_probabilities: AnyArray


class KernelParameters(NamedTuple):
    """What adaptation tunes. All are arrays, so that changing them never recompiles."""

    transport: Transport
    mixture: Mixture
    coordinate_proposal: CoordinateProposal
    schedule: Schedule
    log_weight_offset: AnyArray = np.float64(0)  # a typical log f, which keeps sums of f in range
    min_log_prior: AnyArray = np.float64(-np.inf)  # below which no external function is called


class Walkers(NamedTuple):
    """All that persists between buffers of draws."""

    latent: AnyArray  # (dim, walker)
    step_size: AnyArray
    log_density: AnyArray  # as last evaluated, which shows whether the target has changed since


class Evaluation(NamedTuple):
    """The target at latent points."""

    latent: Array
    position: Array
    log_density: Array  # of the position
    log_det: Array
    gradient: Array  # in the position
    latent_gradient: Array


class SweepState(NamedTuple):
    """Walkers, with what is cached about them, and each one's component of q."""

    evaluation: Evaluation
    log_reference: Array  # log q
    label: Array
    whitened: Array  # by that component
    step_size: Array
    is_density_stale: AnyArray
    is_gradient_stale: AnyArray

    @property
    def log_weight(self) -> Array:
        """log f = log π - log q."""
        return self.evaluation.log_density + self.evaluation.log_det - self.log_reference

    def get_walkers(self) -> Walkers:
        return Walkers(self.evaluation.latent, self.step_size, self.evaluation.log_density)


class StepInfo(NamedTuple):
    """Sums over the moves behind one draw, each with an entry per walker."""

    move_counts: Any  # by `Move`, and then of tempered transitions
    acceptance_sums: Any
    accepted_count: Any
    divergence_count: Any = 0
    non_finite_count: Any = 0
    non_finite_gradient_count: Any = 0
    value_count: Any = 0  # evaluations of the density alone
    gradient_count: Any = 0
    density_change: Any = 0  # between cached log densities and new ones
    proposal_weight_sum: Any = 0  # of f at draws from q, over exp(`log_weight_offset`)
    proposal_square_sum: Any = 0
    forward_log_weight: Any = 0  # the tempered transition's annealed importance weights
    reverse_log_weight: Any = 0

    def to_rows(self) -> list[Any]:
        return [*self.move_counts, *self.acceptance_sums, *self[2:]]

    @staticmethod
    def from_rows(rows: AnyArray) -> StepInfo:
        size = len(Move) + 1
        return StepInfo(rows[:size], rows[size : 2 * size], *rows[2 * size :])


STEP_INFO_SIZE = 2 * len(Move) + len(StepInfo._fields)  # rows
