"""The bridge whose Schrödinger potential is a Gaussian mixture (Korotin et al. 2024)."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array

from numpyro_sb.bridges.learned.base import LearnedBridge
from numpyro_sb.numerics.batching import matmul
from numpyro_sb.numerics.float64_derivatives import SplitFloat, run_in_float64
from numpyro_sb.processes.drifts import SpectralMixture


class MixturePotential(NamedTuple):
    """The end's `SpectralMixture` from the source's mean. Points are measured from their means.

    If float32 cannot resolve its logits, `remainder` holds what rounding to float32 omits, and the
    mixture is evaluated in float64.
    """

    log_weights: Array
    means: Array
    spectra: Array
    axes: Array
    remainder: SpectralMixture | None

    def compute_drift(self, x: Array, elapsed: Array, variance: Array) -> Array:
        return self._run(SpectralMixture.compute_follmer_drift, x, elapsed, variance).drift

    def draw_end(self, key: Array, x: Array, variance: Array) -> Array:
        return self._run(_compute_end, jax.random.normal(key, (len(x) + 1,), x.dtype), x, variance)

    def _run(self, function: Callable[..., Any], *inputs: Array) -> Any:
        mixture = SpectralMixture(*self[:4])
        if self.remainder is None:
            return function(mixture, *inputs)
        split = SplitFloat(mixture, self.remainder)
        return run_in_float64(True, lambda s, *rest: function(s.join(), *rest), split, *inputs)


def _compute_end(mixture: SpectralMixture, noise: Array, x: Array, variance: Array) -> Array:
    """The end from the start x. The last entry of the normal `noise` selects the component."""
    log_weights, means, spectra, axes = mixture
    assert axes is not None
    tilt = x / variance
    rotated = matmul(tilt, axes)
    logits = log_weights + matmul(means, tilt) + jnp.sum(spectra * rotated**2, axis=1) / 2
    k = jnp.sum(jnp.cumsum(jax.nn.softmax(logits))[:-1] < jax.scipy.special.ndtr(noise[-1]))
    return means[k] + matmul(axes[k], spectra[k] * rotated[k] + jnp.sqrt(spectra[k]) * noise[:-1])


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class MixtureBridge(LearnedBridge):
    """The result of `learn(method="mixture")`.

    Measure each end from its mean, and let ε = σ²T. The end from the source's mean has the
    distribution `forward`, Σ αₖ N(mₖ, ε Sₖ), and the drift is the Föllmer drift to it. From any x
    the end is

        Σ αₖ(x) N(mₖ + Sₖ x, ε Sₖ),   αₖ(x) ∝ αₖ exp((mₖ · x + x · Sₖ x / 2) / ε).

    The fit is approximate, but it is the exact bridge between its own ends, and `transport` and
    `paths` take no time steps. `backward` is a separate fit in the other direction.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).normal(size=(2, 1000))
    >>> bridge = bridges.learn(jax.random.key(0), source, target + 3, num_components=1)
    >>> round(float(bridge.drift(0.0, 0.0)))
    3
    """

    KIND = "mixture"

    source_mean: Array
    target_mean: Array
    forward: MixturePotential
    backward: MixturePotential

    def reverse(self) -> Self:
        """The bridge from the target to the source."""
        return replace(
            self,
            source_mean=self.target_mean,
            target_mean=self.source_mean,
            forward=self.backward,
            backward=self.forward,
            **self._get_reversed_fields(),
        )

    @property
    def _variance(self) -> Array:
        return self.reference.sigma**2 * self.horizon

    def _drift_at(self, x: Array, t: Array) -> Array:
        elapsed, remaining, speed = self._compute_variance_fractions(t)
        offset = x - (remaining * self.source_mean + elapsed * self.target_mean)
        drift = self.forward.compute_drift(offset, elapsed, self._variance)
        return speed * (self.target_mean - self.source_mean + drift)

    def _draw_end(self, key: Array, x: Array) -> Array:
        return self.target_mean + self.forward.draw_end(key, x - self.source_mean, self._variance)
