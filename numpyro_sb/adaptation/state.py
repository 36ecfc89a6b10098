"""One chain's warm-up state: its reference, its walkers, and the draws that they last made."""

import dataclasses
import math

import numpy as np

from numpyro_sb.adaptation.acceptance import Acceptance
from numpyro_sb.adaptation.conditional_fit import fit_conditional_maps
from numpyro_sb.adaptation.coordinate_probe import estimate_mass_along_axes, find_pool_quantiles
from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws, Round
from numpyro_sb.adaptation.reference import Reference, invert_transport
from numpyro_sb.adaptation.scale_terms import ScaleSearch
from numpyro_sb.mcmc.transport import ConditionalMap
from numpyro_sb.mcmc.types import (
    BIN_COUNT,
    CoordinateProposal,
    KernelParameters,
    Move,
    SamplerConfig,
    Schedule,
    Walkers,
)

_MAX_MISSED_MASS = 0.02
_HMC_ACCEPTANCE, _GRADIENT_FREE_ACCEPTANCE = 0.8, 0.3
# A third of a coordinate's bins lie on the scale of the start points, beyond what q knows.
_WIDE_LEVELS = np.linspace(0.02, 0.98, BIN_COUNT // 3)


def make_schedule(counts: dict[Move, float]) -> Schedule:
    return Schedule(np.array([counts.get(move, 0) for move in Move], float))


@dataclasses.dataclass
class AdaptationState:
    evaluator: DensityEvaluator
    reference: Reference
    walkers: Walkers
    pool: np.ndarray  # start points, in the target's coordinates
    budget_scale: float  # num_warmup / 1000
    uses_coordinate_moves: bool = False  # π has more structure than a mixture holds
    budget_fraction: float = 1.0  # of the draws from q that judge it, which a warm start lowers
    scale_search: ScaleSearch = dataclasses.field(default_factory=ScaleSearch)
    latest_round: Round | None = None
    coordinate_proposal: CoordinateProposal | None = None
    weighted_draws: tuple[Draws, np.ndarray] | None = None
    acceptance: Acceptance | None = None  # of the current q, if more than those draws show it

    @property
    def config(self) -> SamplerConfig:
        return self.evaluator.config

    def set_reference(self, reference: Reference) -> None:
        """Replace q, and leave the walkers where they are in the target's coordinates."""
        if reference.transport is not self.reference.transport:
            positions = self.reference.transport.apply(self.walkers.latent).position
            self.walkers = self.walkers._replace(
                latent=invert_transport(reference.transport, positions)
            )
        self.reference = reference
        self.coordinate_proposal = self.weighted_draws = self.acceptance = None

    def set_step_size(self, step_size: float) -> None:
        self.walkers = self.walkers._replace(step_size=np.full(self.config.num_walkers, step_size))

    def draw_weighted(self) -> tuple[Draws, np.ndarray]:
        """Draws from the current q and their log f, enough to refit or to judge it."""
        if self.weighted_draws is None:
            count = max(200, min(4 * self.config.dim, 1000), 30 * self.reference.mode_count)
            count = int(self.budget_fraction * max(count, 2048 * self.config.is_cheap))
            self.weighted_draws = self.reference.draw_weighted(self.evaluator, count)
        return self.weighted_draws

    def extend_weighted(self, count: int) -> np.ndarray:
        """Add draws from the current q, up to `count` in all. Returns the log f of all."""
        draws, log_weights = self.draw_weighted()
        if (missing_count := int(self.budget_fraction * count) - draws.size) > 0:
            others, other_weights = self.reference.draw_weighted(self.evaluator, missing_count)
            self.weighted_draws = draws.extend(others), np.append(log_weights, other_weights)
        return self.draw_weighted()[1]

    def propose_conditionals(self, draws: Draws) -> list[ConditionalMap]:
        terms = self.scale_search.find_terms(self.evaluator, draws)
        if not terms and not self.config.rank < self.config.matrix_size:
            return []
        return fit_conditional_maps(self.evaluator, draws, terms)

    def probe_coordinates(self) -> bool:
        """Whether q misses mass that coordinate moves reach, which are then enabled."""
        is_missed = (
            estimate_mass_along_axes(
                self.evaluator, self.reference, self.walkers.latent, self.pool, self.budget_fraction
            )
            > _MAX_MISSED_MASS
        )
        self.uses_coordinate_moves |= is_missed
        return is_missed

    def make_hmc_schedule(self, max_steps: int = 24) -> Schedule:
        """One HMC move of a quarter turn, which is an independent draw where π is q."""
        step_size = float(np.median(self.walkers.step_size))
        steps = max(1, math.ceil(min(math.pi / 2 / step_size - 0.2, max_steps)))
        return make_schedule({Move.HMC: 1})._replace(
            num_integration_steps=np.int32(steps if self.config.has_gradient else 1),
            target_acceptance=np.float64(
                _HMC_ACCEPTANCE if self.config.has_gradient else _GRADIENT_FREE_ACCEPTANCE
            ),
        )

    def _fit_coordinate_proposal(self) -> CoordinateProposal:
        transport = self.reference.transport
        points = self.reference.draw_latent(self.evaluator.rng, 256)
        if self.uses_coordinate_moves and self.latest_round is not None:
            points = invert_transport(transport, self.latest_round.get_draws().points)
        edges = np.quantile(
            points, np.linspace(0.005, 0.995, BIN_COUNT + 1 - len(_WIDE_LEVELS)), axis=1
        )
        wide = find_pool_quantiles(transport, points, self.pool, _WIDE_LEVELS)
        edges = np.sort(np.vstack([edges, wide]), 0).T
        # Ties would make empty bins.
        separation = 1e-6 * (edges[:, -3] - edges[:, 2])
        edges += np.outer(separation, np.arange(-BIN_COUNT // 2, BIN_COUNT // 2 + 1))
        return CoordinateProposal(
            np.ascontiguousarray(edges), self.config.coordinate_probabilities.cumsum()
        )

    def make_parameters(self, schedule: Schedule) -> KernelParameters:
        self.coordinate_proposal = self.coordinate_proposal or self._fit_coordinate_proposal()
        return KernelParameters(*self.reference[:2], self.coordinate_proposal, schedule)

    def run_round(self, schedule: Schedule, draw_count: int) -> Round:
        self.walkers, self.latest_round = self.evaluator.run_round(
            self.make_parameters(schedule), self.walkers, draw_count
        )
        return self.latest_round
