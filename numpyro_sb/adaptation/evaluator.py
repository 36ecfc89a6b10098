"""Adaptation's only access to the device: evaluate the density, or run a round of sweeps."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from numpyro_sb.adaptation.prior_bound import PriorBound
from numpyro_sb.external.host_function import HostFunction
from numpyro_sb.mcmc.density import TracedDensity
from numpyro_sb.mcmc.sweep import initialize_state, run_sweeps, step
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import (
    KernelParameters,
    SamplerConfig,
    StepInfo,
    SweepState,
    Walkers,
)
from numpyro_sb.numerics.noise import HostNoise
from numpyro_sb.numerics.packing import stack_rows

# A chain's rounds run on NumPy arrays until that has cost this much more than compiled rounds
# would have. Four chains then lose at most what the compilation takes.
_MAX_INTERPRETED_MICROSECONDS = 1e6
# What NumPy adds to a batch's evaluation within a move, and to each number in that batch.
_INTERPRETER_MICROSECONDS, _INTERPRETER_MICROSECONDS_PER_NUMBER = 250.0, 0.03


class Draws(NamedTuple):
    """Points as columns, and the log density and its gradient there.

    Each walker's draws are adjacent, so that the two halves are independent.
    """

    points: np.ndarray
    log_density: np.ndarray
    gradient: np.ndarray

    @property
    def size(self) -> int:
        return len(self.log_density)

    def take(self, indices: Any) -> Draws:
        return Draws(*(array[..., indices] for array in self))

    def extend(self, others: Draws) -> Draws:
        return Draws(*(np.concatenate(pair, -1) for pair in zip(self, others, strict=True)))

    def zero_non_finite_gradients(self) -> Draws:
        return self._replace(gradient=np.where(np.isfinite(self.gradient), self.gradient, 0))


class Round(NamedTuple):
    """What a round records. The last two axes are walker and draw."""

    latent: Any
    position: Any
    gradient: Any
    log_density: Any
    log_weight: Any
    label: Any
    step_size: Any
    info: StepInfo

    def get_draws(self) -> Draws:
        arrays = self.position, self.log_density, self.gradient
        return Draws(*(array.reshape(*array.shape[:-2], -1) for array in arrays))

    def drop_first(self, count: int) -> Round:
        return jax.tree.map(lambda array: array[..., count:], self)

    def extend(self, later: Round) -> Round:
        return jax.tree.map(lambda *arrays: np.concatenate(arrays, -1), self, later)


def _record_round_draw(state: SweepState, info: StepInfo) -> tuple[Any, ...]:
    latent, position, log_density, _, gradient, _ = state.evaluation
    return (
        latent,
        position,
        gradient,
        stack_rows([log_density, state.log_weight, state.label, state.step_size, *info.to_rows()]),
    )


def _read_round(arrays: list[np.ndarray]) -> Round:
    *vectors, rows = arrays
    return Round._make([*vectors, *rows[:4], StepInfo.from_rows(rows[4:])])


@jax.jit
@jax.default_matmul_precision("highest")
def evaluate_batch(
    density: TracedDensity, positions: Any, min_log_prior: Any = None
) -> tuple[Any, ...]:
    """Log densities, gradients, and if the density is external, log priors."""
    values, gradients = density.bound_prior(min_log_prior).compute_values_and_gradients(positions)
    return tuple(jax.tree.leaves([values, gradients, density.compute_log_priors(positions)]))


@jax.jit(static_argnums=1)
def run_batch(
    density: TracedDensity,
    config: SamplerConfig,
    seed: Any,
    walkers: Walkers,
    parameters: KernelParameters,
    draw_count: Any,
) -> tuple[Walkers, tuple[Any, ...]]:
    density = density.bound_prior(parameters.min_log_prior)
    return run_sweeps(seed, walkers, parameters, density, config, _record_round_draw, draw_count)


@dataclasses.dataclass
class DensityEvaluator:
    """`evaluate_batch` and `run_batch` for any number of points or draws, in NumPy's float64."""

    config: SamplerConfig
    evaluate_batch: Callable[..., Any]
    run_batch: Callable[..., Any]
    rng: np.random.Generator
    resolution: float  # the machine epsilon of the density's arithmetic
    evaluation_count: int = 0
    interpreted_microseconds: float = 0.0
    prior_bound: PriorBound = dataclasses.field(default_factory=PriorBound)
    externals: tuple[HostFunction, ...] = ()  # whose deferred errors it raises

    @staticmethod
    def from_density(density: TracedDensity, config: SamplerConfig, seed: Any) -> DensityEvaluator:
        """An evaluator that calls the device directly, in JAX's current precision."""
        return DensityEvaluator(
            config,
            lambda *inputs: evaluate_batch(density, *inputs),
            lambda *inputs: run_batch(density, config, *inputs),
            np.random.default_rng(seed),
            float(np.finfo(jax.dtypes.canonicalize_dtype(float)).eps),
            externals=density.externals,
        )

    def _raise_deferred_errors(self) -> None:
        for function in self.externals:
            function.raise_deferred_error()

    def _evaluate_in_batches(self, positions: np.ndarray, min_log_prior: float) -> list[np.ndarray]:
        size, count = self.config.batch_size, positions.shape[1]
        padded = positions.take(np.arange(max(-(-count // size), 1) * size), 1, mode="clip")
        bound = np.float64(min_log_prior) if self.config.is_external else None
        starts = range(0, padded.shape[1], size)
        results = [self.evaluate_batch(padded[:, i : i + size].copy(), bound) for i in starts]
        arrays = [
            np.concatenate([np.asarray(x) for x in part], -1, dtype=float)[..., :count]
            for part in zip(*results, strict=True)
        ]
        self._raise_deferred_errors()
        return arrays

    def compute_log_priors(self, positions: np.ndarray) -> np.ndarray:
        """Of an external density, without any call."""
        return self._evaluate_in_batches(positions, np.inf)[2]

    def cover_prior(self, positions: np.ndarray) -> None:
        """Keep the prior's bound well below these draws."""
        if self.config.is_external:
            self.prior_bound.cover_draws(self.compute_log_priors(positions))

    def compute_values_and_gradients(self, positions: Any) -> tuple[Any, Any]:
        """The `Density` on the host. Where it is NaN or +∞, its log is given as -∞."""
        # A model's runtime checks must not see a point that only an overflow produced.
        is_finite, bound = np.isfinite(positions).all(0), self.prior_bound.min_log_prior
        values, gradients, *log_priors = self._evaluate_in_batches(
            np.where(is_finite, positions, 0), bound
        )
        values = np.where(is_finite & (values < np.inf), values, -np.inf)
        if log_priors:
            self.prior_bound.follow_best(values, log_priors[0])
            self.evaluation_count += len(values)
        else:
            self.evaluation_count += len(values) + -len(values) % self.config.batch_size
        return values, gradients

    def compute_values(self, positions: Any) -> Any:
        return self.compute_values_and_gradients(positions)[0]

    def evaluate(self, positions: np.ndarray) -> Draws:
        return Draws(positions, *self.compute_values_and_gradients(positions))

    def evaluate_latent(self, transport: Transport, latent: np.ndarray) -> Draws:
        """The density of the transport's preimage."""
        image = transport.apply(latent)
        _, values, gradients = self.evaluate(image.position)
        values = values + image.log_det
        return Draws(
            latent,
            np.where(values < np.inf, values, -np.inf),
            transport.pull_back(latent, image, gradients),
        )

    @np.errstate(all="ignore")
    def _interpret_round(
        self, parameters: KernelParameters, walkers: Walkers, draw_count: int
    ) -> tuple[Walkers, list[Any]]:
        state, noise, records = initialize_state(walkers), HostNoise(self.rng), []
        for _ in range(draw_count):
            state, info = step(noise, state, parameters, self, self.config)
            records.append(_record_round_draw(state, info))
        return state.get_walkers(), [np.stack(part, -1) for part in zip(*records, strict=True)]

    def _run_compiled_round(
        self, parameters: KernelParameters, walkers: Walkers, draw_count: int
    ) -> tuple[Walkers, list[Any]]:
        parameters = parameters._replace(mixture=parameters.mixture.pad(self.config.max_components))
        records = []
        for start in range(0, draw_count, self.config.draws_per_walker):
            count = min(self.config.draws_per_walker, draw_count - start)
            seed = self.rng.integers(2**32, size=2, dtype=np.uint32)
            walkers, part = jax.device_get(
                self.run_batch(seed, walkers, parameters, np.int32(count))
            )
            records.append([np.moveaxis(array[:count], 0, -1) for array in part])
        arrays = [np.concatenate(part, -1, dtype=float) for part in zip(*records, strict=True)]
        info = _read_round(arrays).info
        self.evaluation_count += int(np.sum(info.value_count + info.gradient_count))
        return walkers, arrays

    def run_round(
        self, parameters: KernelParameters, walkers: Walkers, draw_count: int
    ) -> tuple[Walkers, Round]:
        """Draw `draw_count` times from every walker."""
        config = self.config
        size = config.dim * config.num_walkers * (2 + int(parameters.mixture.count)) / 3
        self.interpreted_microseconds += (
            draw_count
            * parameters.schedule.count_evaluations()
            * (_INTERPRETER_MICROSECONDS + _INTERPRETER_MICROSECONDS_PER_NUMBER * size)
        )
        is_short = self.interpreted_microseconds < _MAX_INTERPRETED_MICROSECONDS
        is_interpreted = (config.is_external or (is_short and config.is_cpu)) and not config.euler
        run = self._interpret_round if is_interpreted else self._run_compiled_round
        parameters = parameters._replace(min_log_prior=np.float64(self.prior_bound.min_log_prior))
        walkers, arrays = run(parameters, walkers, draw_count)
        self._raise_deferred_errors()
        record = _read_round(arrays)
        self.cover_prior(record.position[..., draw_count // 2 :].reshape(config.dim, -1))
        return walkers, record
