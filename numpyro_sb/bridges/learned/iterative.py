"""The methods that fit the backward and the forward drift in turn, each on the other's paths."""

import itertools
from functools import partial
from typing import Any

import jax
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned import losses
from numpyro_sb.bridges.learned.base import make_unmeasured_errors
from numpyro_sb.bridges.learned.base_drift import BaseDrift, make_base_drift
from numpyro_sb.bridges.learned.batches import Dataset, make_table
from numpyro_sb.bridges.learned.data import CanonicalBasis, TrainingSample
from numpyro_sb.bridges.learned.dynamics import Dynamics
from numpyro_sb.bridges.learned.host import draw_key, put_on_device
from numpyro_sb.bridges.learned.network import Network
from numpyro_sb.bridges.learned.neural import NeuralBridge
from numpyro_sb.bridges.learned.pairs import draw_mixture_pairs, draw_sinkhorn_pairs
from numpyro_sb.bridges.learned.simulation import (
    DriftModel,
    Trajectory,
    choose_path_count,
    choose_step_count,
    fetch_finite_paths,
    simulate_model,
    simulate_path,
)
from numpyro_sb.bridges.learned.training import Loss, Trainer
from numpyro_sb.numerics.batching import map_points

DIRECTIONS = ("forward", "backward")
MAX_STALLED_ROUNDS = 3
SHARP_KAPPA = 10.0  # IPF needs about this many rounds to shrink an error in the mean by e.


class AlternatingTrainer:
    """Two drifts in training. Side 0 runs forward from the source, and side 1 backward."""

    def __init__(
        self,
        trainer: Trainer,
        samples: tuple[TrainingSample, TrainingSample],
        dynamics: Dynamics,
        network: Network,
        num_rounds: int,
        num_steps: int | None,
    ) -> None:
        self.trainer, self.rng, self.samples = trainer, trainer.rng, samples
        self.dynamics, self.num_rounds = (dynamics, dynamics.reverse()), num_rounds
        self.variance = dynamics.variance
        self.models = [
            DriftModel(make_base_drift(start, end, self.variance), network)
            for start, end in (samples, samples[::-1])
        ]
        self.is_trained = [False, False]
        probes = np.concatenate([end.mean + end.draw(self.rng, 256) for end in samples])
        base_drift = self.models[0].base_drift
        self.num_steps = choose_step_count(num_steps, base_drift, dynamics, probes, minimum=24)
        # Of all updates, for one fit. The first and last rounds count double.
        self.fraction = 1 / (2 * num_rounds + 4)
        self.num_paths = self._count_paths(self.fraction)

    def run(self, method: str) -> NeuralBridge:
        if method == "dsbm":
            self._match_bridges()
        elif method == "dsb":
            self._alternate_reversals(losses.compute_reversal_loss)
        else:
            self._alternate_reversals(losses.compute_likelihood_loss)
        dynamics, (forward, backward) = self.dynamics[0], self.models
        shared = (dynamics.brownian_motion, dynamics.layout, *make_unmeasured_errors())
        return NeuralBridge(*shared, dynamics, forward, backward, self.num_steps)

    def _match_bridges(self) -> None:
        """Iterative Markovian fitting: only the two ends of the other side's paths are kept."""
        pairs = draw_sinkhorn_pairs(self.rng, *self.samples, self.variance, 2 * self.num_paths)
        initial = (pairs.starts, pairs.ends)
        for index, side in itertools.product(range(self.num_rounds), (1, 0)):
            starts, ends = initial[side], initial[1 - side]
            if index > 0:
                paths = self._simulate(1 - side)
                starts, ends = paths.end, paths.points[:, 0]
            fraction = self.fraction * (1 + (index == 0) + (index == self.num_rounds - 1))
            self._fit_pairs(side, (starts, ends), index, fraction)

    def _alternate_reversals(self, loss: Loss) -> None:
        """IPF. It may start from any h-transform of the reference, and takes the nearest it has.

        With a drift that is the reference itself. Without, it is the Gaussian bridge, or a mixture
        potential where the kernel is so sharp that each round would move the marginals little.
        """
        (source, target), remaining, errors = self.samples, 0.5, []
        kappa = CanonicalBasis.from_samples(source, target, self.variance).kappa
        if kappa.max() > SHARP_KAPPA and not self.dynamics[0].has_drift:
            count = 8 * self.num_paths
            pairs = draw_mixture_pairs(self.trainer, source, target, self.variance, count)
            self._fit_pairs(0, pairs, 0, 1 / 8)
        noise = 2.2 * np.sqrt(1 / self.num_paths + 1 / min(source.size, target.size))
        for index in range(self.num_rounds):
            forward_paths = self._simulate(0)
            errors.append(target.compute_distance(self.rng, forward_paths.end))
            is_last = index == self.num_rounds - 1 or _has_converged(errors, noise)
            fraction = self.fraction * (1 + (index == 0))
            if is_last:
                fraction = min(remaining, max(0.15, 3 * self.fraction))
            # The last round's noise is what remains, so its longer fits get more paths.
            run_count = max(1, self._count_paths(fraction) // self.num_paths)
            for side, runs in ((1, [forward_paths]), (0, [])):
                runs += [self._simulate(1 - side) for _ in range(run_count - len(runs))]
                paths = Trajectory(*map(np.concatenate, zip(*runs, strict=True)))
                dataset = losses.make_path_dataset(paths)
                self._fit(loss, side, self.dynamics[side], dataset, index, fraction)
            remaining -= fraction
            if is_last:
                return

    def _count_paths(self, fraction: float) -> int:
        examples = fraction * self.trainer.num_updates * self.trainer.batch_size
        return choose_path_count(examples / 16, self.num_steps, len(self.samples[0].mean))

    def _simulate(self, side: int) -> Trajectory:
        """Paths of one side's drift."""
        key, model, dynamics = draw_key(self.rng), self.models[side], self.dynamics[side]
        starts = put_on_device(self.samples[side].draw(self.rng, self.num_paths))
        if dynamics.has_drift and not self.is_trained[side]:
            paths = _simulate_reference(key, model.base_drift, dynamics, starts, self.num_steps)
            return fetch_finite_paths(paths, "the reference")
        network_weight = put_on_device(self.is_trained[side])
        paths = simulate_model(key, model, dynamics, starts, network_weight, self.num_steps)
        return fetch_finite_paths(paths, f"the {DIRECTIONS[side]} drift")

    def _fit_pairs(
        self, side: int, pairs: tuple[np.ndarray, np.ndarray], index: int, fraction: float
    ) -> None:
        dataset = Dataset([make_table(pairs)], noise_dim=pairs[0].shape[1])
        max_position = put_on_device(1 - 0.1 / self.num_steps)
        self._fit(losses.compute_matching_loss, side, max_position, dataset, index, fraction)

    def _fit(
        self, loss: Loss, side: int, context: Any, dataset: Dataset, index: int, fraction: float
    ) -> None:
        base_drift, network = self.models[side]
        network = self.trainer.fit(
            loss,
            network,
            (base_drift, context),
            dataset,
            fraction=fraction,
            stage=f"round {index + 1}, {DIRECTIONS[side]}",
            rate_factor=1 / (1 + 3 * index / self.num_rounds),
        )
        self.models[side], self.is_trained[side] = DriftModel(base_drift, network), True


def _has_converged(errors: list[float], noise: float) -> bool:
    """Whether to end IPF. It never undoes a fit's error, so further rounds only add those up."""
    if len(errors) <= MAX_STALLED_ROUNDS:
        return False
    return errors[-1] < noise or min(errors[-MAX_STALLED_ROUNDS:]) > min(
        errors[:-MAX_STALLED_ROUNDS]
    )


@partial(jax.jit, static_argnums=4)
def _simulate_reference(
    key: Array, base_drift: BaseDrift, dynamics: Dynamics, starts: Array, num_steps: int
) -> Trajectory:
    free, drift = base_drift.remove_drift(), dynamics.make_drift_term(base_drift)
    return map_points(
        lambda k, z: simulate_path(k, free, drift, None, z, num_steps), starts, key=key
    )
