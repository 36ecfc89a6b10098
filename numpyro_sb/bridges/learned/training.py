"""The one training loop: Adam, with early stopping, a progress bar and a finiteness check."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.batches import Dataset, Example, Subset
from numpyro_sb.bridges.learned.early_stopping import EarlyStopping
from numpyro_sb.bridges.learned.extras import import_extra
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.numerics import arguments, devices

UPDATES_PER_CALL = 25

# loss(parameters, context, one example, the fraction of the fit that has elapsed)
Loss = Callable[[Any, Any, Example, Array], Array]


class TrainingError(RuntimeError):
    """Training met a loss, a gradient or a simulated path that is not finite.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).normal(size=(2, 2000))
    >>> try:
    ...     bridges.learn(jax.random.key(0), source, target, num_components=4, learning_rate=1e6)
    ... except bridges.TrainingError as error:
    ...     print(error)
    the loss or its gradient is not finite in the stage 'forward', ...
    """


@dataclass(frozen=True)
class Trainer:
    """The settings and the source of randomness that all the fits of one bridge share."""

    rng: np.random.Generator
    num_updates: int
    batch_size: int
    learning_rate: float
    progress_bar: Any

    def fit(
        self,
        loss: Loss,
        parameters: Any,
        context: Any,
        dataset: Dataset,
        *,
        fraction: float,
        stage: str,
        rate_factor: float = 1.0,
    ) -> Any:
        """Minimise the mean loss, in `fraction` of all updates at `rate_factor` times the rate.

        If the dataset has held-out examples and their loss shows overfitting, the fit restarts on
        all the examples, and takes as long as it took to reach the lowest held-out loss.
        """
        self.progress_bar.set_description(stage, refresh=False)
        update_count = max(1, round(fraction * self.num_updates))
        run_schedule = partial(self._run_schedule, loss, parameters, context, dataset, stage)
        if not dataset.has_held_out:
            return run_schedule(update_count, rate_factor)
        validation = self._draw_batches(dataset, "held_out")
        training = self._draw_batches(dataset, "training")

        def evaluate(parameters: Any, is_held_out: bool) -> np.ndarray:
            batches = validation if is_held_out else training
            return np.asarray(_compute_losses(loss, parameters, context, batches), np.float64)

        stopping = EarlyStopping(evaluate, parameters, update_count)
        trained = run_schedule(update_count, rate_factor, stopping)
        if not stopping.has_stopped:
            return trained
        if stopping.best_update == 0:
            return parameters
        # Match the sum of the rates up to the best update. A schedule's mean rate is about 1/2.
        rate_sum = 2 * _compute_rates(np.arange(stopping.best_update) / update_count).sum()
        refit_count = max(stopping.best_update, math.ceil(rate_sum))
        return run_schedule(refit_count, rate_factor * rate_sum / refit_count)

    def _draw_batches(self, dataset: Dataset, subset: Subset) -> Example:
        return dataset.draw(self.rng, (UPDATES_PER_CALL, self.batch_size), subset)

    def _run_schedule(
        self,
        loss: Loss,
        parameters: Any,
        context: Any,
        dataset: Dataset,
        stage: str,
        update_count: int,
        rate_factor: float,
        stopping: EarlyStopping | None = None,
    ) -> Any:
        state, bar = _initialize_optimizer(parameters), self.progress_bar
        for first in range(0, update_count, UPDATES_PER_CALL):
            progress = np.minimum((first + 0.5 + np.arange(UPDATES_PER_CALL)) / update_count, 1)
            rates = rate_factor * self.learning_rate * _compute_rates(progress)
            batches = self._draw_batches(dataset, "all" if stopping is None else "training")
            inputs = (batches, *put_on_device((progress, rates)))
            parameters, state, reports = _run_updates(loss, parameters, state, context, inputs)
            losses, squared_norms = np.asarray(reports)
            has_failed = ~(np.isfinite(losses) & np.isfinite(squared_norms))
            if has_failed.any():
                raise TrainingError(
                    f"the loss or its gradient is not finite in the stage '{stage}', at update "
                    f"{first + has_failed.argmax() + 1}. Lower learning_rate="
                    f"{self.learning_rate:g}, or check that the network is finite and that the "
                    "data and sigma are within floating-point range."
                )
            last = min(first + UPDATES_PER_CALL, update_count)
            bar.set_postfix_str(f"loss {losses.mean():.4g}", refresh=False)
            bar.update(min(last - first, bar.total - bar.n))
            if stopping is not None and stopping.record(last, parameters):
                break
        return parameters


def _compute_rates(progress: np.ndarray) -> np.ndarray:
    """The rate rises briefly and then falls to zero, which averages out the batches' noise."""
    return np.minimum(20 * progress, 1 - progress)


@contextmanager
def start_training(
    rng: np.random.Generator,
    num_updates: int,
    batch_size: int | None,
    learning_rate: float,
    progress_bar: bool,
) -> Iterator[Trainer]:
    """Check the settings, and show one bar for as long as the trainer is in use."""
    from tqdm import tqdm

    total = arguments.validate_count(num_updates, "num_updates")
    if batch_size is None:
        batch_size = devices.get_device_profile().batch_size
    size = arguments.validate_count(batch_size, "batch_size")
    rate = float(arguments.validate_positive(learning_rate, "learning_rate"))
    for name in ("equinox", "optax"):
        import_extra(name)
    with tqdm(total=total, disable=not progress_bar) as bar:
        yield Trainer(rng, total, size, rate, bar)
        bar.update(total - bar.n)


def _make_optimizer() -> Any:
    optax = import_extra("optax")
    # Coordinates in small units have tiny gradients, which the usual ε would swamp.
    return optax.chain(optax.clip_by_global_norm(10.0), optax.scale_by_adam(b2=0.99, eps=1e-12))


@jax.jit
def _initialize_optimizer(parameters: Any) -> Any:
    eqx = import_extra("equinox")
    return _make_optimizer().init(eqx.filter(parameters, eqx.is_inexact_array))


def _compute_mean_loss(
    parameters: Any, loss: Loss, context: Any, batch: Example, progress: Any
) -> Array:
    return jnp.mean(jax.vmap(lambda example: loss(parameters, context, example, progress))(batch))


@partial(jax.jit, static_argnums=0)
def _compute_losses(loss: Loss, parameters: Any, context: Any, batches: Example) -> Array:
    return jax.lax.map(lambda b: _compute_mean_loss(parameters, loss, context, b, 1.0), batches)


@partial(jax.jit, static_argnums=0)
def _run_updates(
    loss: Loss, parameters: Any, state: Any, context: Any, inputs: Any
) -> tuple[Any, Any, Array]:
    """The new parameters and optimizer state, and each update's loss and squared gradient norm."""
    eqx = import_extra("equinox")

    def update(carry: tuple[Any, Any], inputs: tuple[Example, Array, Array]) -> tuple[Any, Any]:
        (parameters, state), (batch, progress, rate) = carry, inputs
        differentiate = eqx.filter_value_and_grad(_compute_mean_loss)
        value, gradient = differentiate(parameters, loss, context, batch, progress)
        steps, state = _make_optimizer().update(gradient, state)
        steps = jax.tree.map(lambda step: (-rate * step).astype(step.dtype), steps)
        squared_norm = import_extra("optax").tree.norm(gradient, squared=True)
        return (eqx.apply_updates(parameters, steps), state), jnp.array([value, squared_norm])

    (parameters, state), reports = jax.lax.scan(update, (parameters, state), inputs)
    return parameters, state, reports.T
