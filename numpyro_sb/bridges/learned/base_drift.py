"""The Gaussian bridge that a network corrects, and the scales and time grid derived from it.

Time here is the fraction of the reference's variance ε that has accumulated, and a point z is
measured from the straight line between the two means.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.data import CanonicalBasis, TrainingSample, compute_principal_axes
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.numerics.batching import matmul
from numpyro_sb.processes.sde import scale_noise

RESOLUTION = 0.1  # The finest detail that is expected, in standard deviations.


class GridTime(NamedTuple):
    """A time as two fractions that sum to one, each precise when small, and its grid position."""

    elapsed: Array
    remaining: Array
    position: Array

    def measure_duration(self, later: GridTime) -> Array:
        return jnp.where(
            self.elapsed < 0.5, later.elapsed - self.elapsed, self.remaining - later.remaining
        )


Term = Callable[[Array, GridTime], Array]


class BaseDrift(NamedTuple):
    """dz = (K − I)(s K + (1 − s) I)⁻¹ z ds + √ε dB, where K has these `gains` and `axes`.

    Times are spaced evenly in log((s + δ₀) / (1 − s + δ₁)), for δ = `floors`: evenly in time if
    the noise is small, and geometrically towards an end that is narrow beside the noise.
    """

    source_mean: Array
    target_mean: Array
    source_scale: Array
    target_scale: Array
    variance: Array
    gains: Array
    axes: Array
    floors: Array

    @property
    def span(self) -> Array:
        """The range of the logarithm in which times are evenly spaced."""
        return jnp.sum(jnp.log1p(1 / self.floors))

    def remove_drift(self) -> BaseDrift:
        """Brownian motion, with the same times and scales."""
        return self._replace(gains=jnp.ones_like(self.gains))

    def get_time(self, position: Array) -> GridTime:
        def compute_fraction(part: Array, near: Array, far: Array) -> Array:
            growth = jnp.expm1(self.span * part)
            return jnp.minimum(near * growth / (1 + near / (1 + far) * (1 + growth)), 1)

        first, last = self.floors
        elapsed = compute_fraction(position, first, last)
        return GridTime(elapsed, compute_fraction(1 - position, last, first), position)

    def locate_time(self, elapsed: Array, remaining: Array) -> GridTime:
        first, last = self.floors
        logarithm = jnp.log1p(elapsed / first) + jnp.log((1 + last) / (remaining + last))
        return GridTime(elapsed, remaining, logarithm / self.span)

    def compute_centre(self, time: GridTime) -> Array:
        return time.remaining * self.source_mean + time.elapsed * self.target_mean

    def compute_drift(self, z: Array, time: GridTime) -> Array:
        rates = (self.gains - 1) / (time.elapsed * self.gains + time.remaining)
        return matmul(self.axes, rates * matmul(z, self.axes))

    def compute_spread(self, time: GridTime) -> Array:
        """About the standard deviation of each coordinate."""
        noise = self.variance * (time.elapsed * time.remaining + 1e-3 * jnp.min(self.floors))
        return jnp.sqrt(
            (time.remaining * self.source_scale + time.elapsed * self.target_scale) ** 2 + noise
        )

    def compute_correction_scale(self, time: GridTime) -> Array:
        """About the size of the drift that the Gaussian bridge leaves unexplained."""
        floors = jnp.maximum((RESOLUTION * self.target_scale) ** 2 / self.variance, self.floors[1])
        mean_variance = (self.source_scale**2 + self.target_scale**2) / 2
        return jnp.sqrt(self.variance / (time.remaining + floors) + mean_variance)

    def compute_loss_weight(self, time: GridTime) -> Array:
        """A weight that discounts early times, when the opposite drift is large and imprecise."""
        floors = jnp.maximum((RESOLUTION * self.source_scale) ** 2 / self.variance, self.floors[0])
        return 1 / (
            1 + self.variance / (time.elapsed + floors) / self.compute_correction_scale(time) ** 2
        )

    def compute_noise(self, z: Array, time: GridTime, diffusion: Term | None) -> Array:
        """√ε, or else a `diffusion` that depends on the state."""
        return jnp.sqrt(self.variance) if diffusion is None else diffusion(z, time)

    def step(
        self,
        z: Array,
        noise: Array,
        current: GridTime,
        following: GridTime,
        extra: Term,
        diffusion: Term | None,
    ) -> tuple[Array, Array]:
        """The next point under this drift plus an `extra` one, and their sum at `z`.

        This drift is integrated exactly, however stiff, and the rest by the midpoint rule, with one
        row of `noise` for each half of the step. For additive noise that has weak order 2. Heun's
        rule has too, but leaves stiff wells too narrow, and each reversal then steepens them.
        """
        half = current.measure_duration(following) / 2
        middle = self.locate_time(current.elapsed + half, following.remaining + half)
        first, second, third = (
            time.elapsed * self.gains + time.remaining for time in (current, middle, following)
        )
        early, late = second / first, third / second

        def compute_increment(point: Array, time: GridTime, growth: Array, noise: Array) -> Array:
            if diffusion is not None:
                noise = matmul(scale_noise(diffusion(point, time), noise), self.axes)
            return jnp.sqrt(half * growth * (self.variance if diffusion is None else 1)) * noise

        correction = extra(z, current)
        free = early * matmul(z, self.axes) + compute_increment(z, current, early, noise[0])
        predictor = free + half * jnp.minimum(early, 2) * matmul(correction, self.axes)
        predictor = matmul(self.axes, predictor)
        free = late * free + compute_increment(predictor, middle, late, noise[1])
        moved = free + 2 * half * late * matmul(extra(predictor, middle), self.axes)
        return matmul(self.axes, moved), self.compute_drift(z, current) + correction


def make_base_drift(source: TrainingSample, target: TrainingSample, variance: float) -> BaseDrift:
    """The bridge between the Gaussians that have the samples' moments."""
    spectrum, axes = compute_principal_axes(
        CanonicalBasis.from_samples(source, target, variance).conditional_root
    )
    floors = [
        np.min((RESOLUTION * end.scale[~end.is_constant]) ** 2 / variance, initial=1)
        for end in (source, target)
    ]
    ends = (source.mean, target.mean, source.scale, target.scale)
    noise = np.full(len(axes), variance)
    return BaseDrift(
        *put_on_device((*ends, noise, spectrum / variance, axes, np.maximum(floors, 1e-14)))
    )
