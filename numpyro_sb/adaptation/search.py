"""Find the modes, by ascents from starts at many scales."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy.special import softmax

from numpyro_sb.adaptation.evaluator import DensityEvaluator, Draws
from numpyro_sb.adaptation.laplace import LaplaceMode, refine_mode
from numpyro_sb.adaptation.lbfgs import Ascents, Objective, run_lbfgs
from numpyro_sb.adaptation.reference import invert_transport
from numpyro_sb.adaptation.start_points import draw_start_points
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.transport import MarginalMap, Transport

# A mode this many nats below the heaviest, by Laplace mass, is dropped.
_NEGLIGIBLE_LOG_MASS = 12.0
# The search is complete when the modes that were reached only once hold less mass than this.
_MAX_UNSEEN_MASS = 0.01
# More irregular modes than this are points of one ridge.
_MAX_IRREGULAR_MODES = 8
_FIRST_ITERATIONS, _MAX_ITERATIONS = 8, 40
_SHRINKAGES, _MIN_SHRINKAGE_GAIN = (1.0, 0.3, 0.05), 100  # The gain is in nats per coordinate.
# At num_warmup=1000 the search may spend the larger of these if it sees one local optimum. It
# may spend `_BUDGET_GROWTH` times more after seeing a second, and again while modes keep appearing.
_BASE_EVALUATIONS, _BASE_MICROSECONDS, _BUDGET_GROWTH = 500, 3e4, 10


class SearchResult(NamedTuple):
    """The modes that matter, heaviest first, and a Gaussian to start from if there are none."""

    modes: list[LaplaceMode]
    fallback: MixtureComponent
    exceeds_capacity: bool  # there are more modes than a mixture can hold
    is_complete: bool


def make_objective(evaluator: DensityEvaluator, transport: Transport) -> Objective:
    def evaluate(points: np.ndarray, scale: np.ndarray) -> Draws:
        draws = evaluator.evaluate_latent(transport, points)
        if evaluator.config.has_gradient:
            return draws
        steps, gradient = evaluator.resolution ** (1 / 3) * scale, np.empty_like(points)
        chunk_count = 1 + points.size * len(points) // 2**22
        for rows in np.array_split(np.arange(len(points)), min(chunk_count, len(points))):
            offsets = (np.arange(len(points))[:, None] == rows) * steps[rows]
            shifted = (points[:, None] + offsets[..., None]).reshape(len(points), -1)
            values = evaluator.evaluate_latent(transport, shifted).log_density.reshape(
                len(rows), -1
            )
            gradient[rows] = (values - draws.log_density) / steps[rows, None]
        return draws._replace(gradient=gradient)

    return evaluate


def _make_guess(ascents: Ascents, index: int, preconditioner: MixtureComponent) -> MixtureComponent:
    return preconditioner.rescale(ascents.width[index])._replace(mean=ascents.ends.points[:, index])


class _ModeRegistry:
    """Distinct modes, and how many ascents ended in each."""

    def __init__(self, objective: Objective, rng: np.random.Generator) -> None:
        self.objective, self.rng = objective, rng
        self.modes: list[LaplaceMode] = []
        self.hit_counts: list[int] = []
        self.has_other_optima = False

    def get_major_indices(self) -> list[int]:
        masses = np.array([mode.log_mass for mode in self.modes])
        order = np.argsort(-masses).tolist()
        return [i for i in order if masses[i] > masses.max() - _NEGLIGIBLE_LOG_MASS]

    def remove_attracted(self, ascents: Ascents, index: int) -> Ascents:
        mode, ends = self.modes[index], ascents.ends
        is_attracted = mode.attracts(
            mode.gaussian.whiten(ends.points), mode.gaussian.whiten_gradient(ends.gradient)
        )
        self.hit_counts[index] += int(is_attracted.sum())
        return ascents.take(~is_attracted)

    def add(self, mode: LaplaceMode) -> bool:
        """Keep a mode if a dip in the density separates it from the nearest known one."""
        if self.modes:
            means = np.column_stack([known.gaussian.mean for known in self.modes])
            index = int(np.square(mode.gaussian.whiten(means)).sum(0).argmin())
            fractions = np.array([0.003, 0.03, 0.15, 0.35, 0.65, 0.85, 0.97, 0.997])
            line = np.outer(means[:, index], fractions) + np.outer(
                mode.gaussian.mean, 1 - fractions
            )
            lowest = self.objective(line, mode.gaussian.scale).log_density.min()
            if lowest > min(mode.log_density, self.modes[index].log_density) - 0.02:
                self.hit_counts[index] += 1
                return False
        self.modes.append(mode)
        self.hit_counts.append(1)
        return True

    def add_ascents(
        self, ascents: Ascents, preconditioner: MixtureComponent, capacity: int
    ) -> None:
        """Credit ascents to known modes, and refine the others, likeliest first."""
        for index in range(len(self.modes)):
            ascents = self.remove_attracted(ascents, index)
        self.has_other_optima |= bool(ascents.is_converged.any())
        dim, failure_count = len(preconditioner.mean), 0.0
        while ascents.ends.size and failure_count < 2 and not self.exceeds_capacity(capacity):
            log_density = ascents.ends.log_density
            index = int(np.argmax(log_density - 1e3 * ~ascents.is_converged))
            guess = _make_guess(ascents, index, preconditioner)
            widest = preconditioner.log_det + dim * max(np.log(ascents.width[index]), 0)
            upper_bound = (
                LaplaceMode(guess._replace(log_det=widest), log_density[index]).log_mass + dim
            )
            ascents = ascents.take(np.arange(len(log_density)) != index)
            if (
                not upper_bound
                > max((mode.log_mass for mode in self.modes), default=-np.inf)
                - 2 * _NEGLIGIBLE_LOG_MASS
            ):
                failure_count += 0.05
                continue
            mode = refine_mode(self.objective, guess, 5, self.rng)
            if mode and self.add(mode):
                ascents = self.remove_attracted(ascents, -1)
            else:
                failure_count += 1

    def estimate_unseen_mass(self) -> float:
        """Good and Turing's estimate, by mass: that of the modes which were reached only once."""
        major = self.get_major_indices()
        if len(major) < 2:
            return 0.0
        return float(
            softmax([self.modes[i].log_mass for i in major])
            @ [self.hit_counts[i] == 1 for i in major]
        )

    def exceeds_capacity(self, capacity: int) -> bool:
        """Whether Chao's estimate of the number of major modes is well over `capacity`."""
        major = self.get_major_indices()
        if sum(not self.modes[i].is_regular for i in major) > _MAX_IRREGULAR_MODES:
            return True
        hits = np.array([self.hit_counts[i] for i in major])
        once, twice = int(np.sum(hits == 1)), int(np.sum(hits == 2))
        return len(hits) > capacity or once * (once - 1) / (2 * (twice + 1)) > 4 * max(capacity, 64)


def _shrink_starts(
    evaluator: DensityEvaluator, transport: Transport, pool: np.ndarray
) -> np.ndarray:
    """The first starts, moved towards the pool's median if all are far below the density there.

    Behind an exponential link, a prior's draw can lie 10³⁰ nats below the bulk. But in a centred
    hierarchy the median is in the funnel, so a small gain is no reason to go there.
    """
    count, centre = min(evaluator.config.num_walkers, pool.shape[1]), np.median(pool, 1)[:, None]
    candidates = np.stack([centre + each * (pool[:, :count] - centre) for each in _SHRINKAGES], 1)
    values = evaluator.evaluate_latent(transport, candidates.reshape(len(pool), -1)).log_density
    best = values.reshape(-1, count).max(1)
    return candidates[:, np.argmax(best >= best.max() - _MIN_SHRINKAGE_GAIN * len(pool))]


def _find_first_mode(
    objective: Objective, starts: np.ndarray, unit: MixtureComponent, rng: np.random.Generator
) -> tuple[list[LaplaceMode], MixtureComponent]:
    """The mode that the best start leads to, if any, and a Gaussian from early in its ascent.

    In a centred hierarchy the density grows without bound down a funnel that holds no mass.
    Walkers that start early on the way there turn off into the bulk.
    """
    ascents = run_lbfgs(objective, starts, unit, _FIRST_ITERATIONS)
    guess = _make_guess(ascents, int(ascents.ends.log_density.argmax()), unit)
    mode = refine_mode(objective, guess, 10, rng)
    return ([mode], mode.gaussian) if mode else ([], guess)


def find_modes(
    evaluator: DensityEvaluator,
    transport: Transport,
    pool: np.ndarray,
    budget_scale: float,
    known: Sequence[MixtureComponent] = (),
) -> SearchResult:
    """Search the transport's latent space, until new modes stop appearing or the budget is spent.

    `pool` holds start points, the user's first. `known` are Gaussians near modes, heaviest first.
    """
    config, rng, objective = evaluator.config, evaluator.rng, make_objective(evaluator, transport)
    unit = MixtureComponent.from_scale(np.zeros(config.dim), np.ones(config.dim), config.rank)
    guesses = [(each.mean[:, None], each) for each in known] or [
        (_shrink_starts(evaluator, transport, pool), unit)
    ]
    found = [_find_first_mode(objective, *guess, rng) for guess in guesses]
    registry = _ModeRegistry(objective, rng)
    for modes, _ in found:
        for mode in modes:
            registry.add(mode)

    # The host's part of an iteration costs about as much as a small model does.
    cost = config.gradient_microseconds + (1 + 0.1 * config.dim) * (
        1 + 2 * transport.conditional.is_active
    )
    per_gradient = 1 if config.has_gradient else 1 + config.dim
    base = budget_scale * max(_BASE_EVALUATIONS * per_gradient**0.5, _BASE_MICROSECONDS / cost)
    begin, budget, batch_size = evaluator.evaluation_count, base, int(base / per_gradient / 20) + 1
    # An expensive target without a first mode is searched later, behind a transport.
    budget *= bool(registry.modes or known or config.is_cheap)
    fallback, major = found[0][1], registry.get_major_indices()
    untried = pool[:, : batch_size // 2 + 1]
    while (spent := evaluator.evaluation_count - begin) < budget and not registry.exceeds_capacity(
        config.max_components
    ):
        modes = [registry.modes[i] for i in major]
        preconditioner = modes[0].gaussian if modes else guesses[0][1]
        starts = draw_start_points(
            rng,
            pool,
            [mode.gaussian for mode in modes],
            config.site_sizes,
            min(batch_size, 1 + 2**18 // config.dim),
        )
        starts, untried = np.hstack([untried, starts]), untried[:, :0]
        ascents = run_lbfgs(
            objective, starts, preconditioner, _MAX_ITERATIONS, modes[0].attracts if modes else None
        )
        registry.add_ascents(ascents, preconditioner, config.max_components)
        previous, major = major, registry.get_major_indices()
        used = evaluator.evaluation_count - begin - spent
        if registry.has_other_optima and major:
            budget = max(budget, base * _BUDGET_GROWTH ** (0.5 if len(major) == 1 else 1))
        if len(major) > 1 and (
            set(major) - set(previous) or registry.estimate_unseen_mass() > _MAX_UNSEEN_MASS
        ):
            budget = min(max(budget, 3 * (spent + used)), base * _BUDGET_GROWTH**2)
        batch_size = int(
            np.clip(
                starts.shape[1] * (budget - spent - used) / used / 2, batch_size, 4 * batch_size
            )
        )

    is_complete = registry.estimate_unseen_mass() <= _MAX_UNSEEN_MASS
    exceeds_capacity = registry.exceeds_capacity(config.max_components) or (
        not is_complete and len(major) > 16
    )
    return SearchResult(
        [registry.modes[i] for i in major],
        fallback,
        exceeds_capacity,
        is_complete or exceeds_capacity,
    )


def search_behind_transport(
    evaluator: DensityEvaluator,
    transport: Transport,
    positions: np.ndarray,
    pool: np.ndarray,
    budget_scale: float,
    known: Sequence[MixtureComponent],
) -> tuple[Transport, SearchResult]:
    """Search behind the conditional map, where a hierarchy has no funnel to fall into.

    The marginal maps are left out, as they suit only the mode that `positions` came from.
    """
    config, conditional = evaluator.config, transport.conditional
    transport = Transport(MarginalMap.make_identity(config.dim), conditional)
    latent = invert_transport(transport, positions)
    # The map mixes and rescales the effects, for which `positions` are better starts than the pool.
    indices, is_effect = (
        evaluator.rng.integers(positions.shape[1], size=pool.shape[1]),
        conditional.prior_precision[:, None] > 0,
    )
    starts = invert_transport(transport, np.where(is_effect, positions[:, indices], pool))
    starts = np.where(is_effect | ~np.isfinite(starts), latent[:, indices], starts)
    return transport, find_modes(evaluator, transport, starts, budget_scale, known)
