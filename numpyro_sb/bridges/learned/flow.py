"""The ODE that conditional flow matching learns.

Both samples are standardised, and then written in a basis where their covariances are I and a
diagonal Λ. Dividing by the standard deviation that Gaussians would have at each time gives ζ, which
stands still if the ends are Gaussian. The network learns how ζ moves, so the ODE is never stiff.
"""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.layout import Points
from numpyro_sb.bridges.learned.base import LearnedBridge
from numpyro_sb.bridges.learned.extras import import_extra
from numpyro_sb.bridges.learned.flow_paths import PATHS
from numpyro_sb.bridges.learned.network import Network
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.batching import map_points, matmul
from numpyro_sb.numerics.heat import log_heat_kernel

TOLERANCE = 1e-5
MIN_VARIANCE = 1e-4


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FlowCoordinates:
    """The map from ζ at the path's time s to the data at time t, both from 0 to 1.

    s / (1 − s) = `ratio` · t / (1 − t). That keeps straight paths straight, and their speed
    constant, when the target's scale is `ratio` times the source's.
    """

    source_mean: Array
    target_mean: Array
    source_scale: Array
    target_scale: Array
    ratio: Array
    basis: Array
    inverse: Array
    axes: Array
    spectrum: Array
    correlations: Array
    path: str = field(metadata={"static": True})

    def compute_path_time(self, t: Array) -> Array:
        return self.ratio * t / (1 - t + self.ratio * t)

    def compute_deviation(self, s: Array) -> Array:
        a, b = PATHS[self.path](s)
        end = a * jnp.sqrt(self.spectrum)
        return jnp.sqrt(end**2 + b**2 + 2 * self.correlations * end * b)

    def compute_rate(self, s: Array) -> Array:
        """The speed at which a conditional path rotates from its start to its end."""
        (a, b), (da, db) = jax.jvp(PATHS[self.path], (s,), (jnp.ones_like(s),))
        return jnp.sqrt(self.spectrum) * (da * b - a * db) / self.compute_deviation(s) ** 2

    def compute_output(self, network: Network, zeta: Array, s: Array) -> Array:
        """dζ/ds over `compute_rate`. `axes` maps ζ to the network's inputs."""
        variance = self.compute_deviation(s) ** 2
        # In a direction of almost zero variance, the rotation is too fast to learn or integrate.
        damping = variance / (variance + MIN_VARIANCE)
        return damping * matmul(network(matmul(self.axes, zeta), s), self.axes)

    def map_to_data(self, zeta: Array, t: Array) -> Array:
        centre, scale, deviation = self._compute_affine_terms(t)
        return centre + scale * matmul(self.basis, deviation * zeta)

    def map_from_data(self, x: Array, t: Array) -> Array:
        centre, scale, deviation = self._compute_affine_terms(t)
        return matmul(self.inverse, (x - centre) / scale) / deviation

    def compute_log_volume(self, t: Array) -> Array:
        """log |det| of `map_to_data`, for the orthogonal basis of a Gaussian source."""
        _, scale, deviation = self._compute_affine_terms(t)
        return jnp.sum(jnp.log(scale) + jnp.log(deviation))

    def _compute_affine_terms(self, t: Array) -> tuple[Array, Array, Array]:
        s = self.compute_path_time(t)
        deviation = self.compute_deviation(s)
        if self.path != "ot":
            # These paths only near a Gaussian at their start; this makes it N(0, I) exactly.
            deviation /= self.compute_deviation(jnp.zeros_like(s)) ** (1 - s)
        centre = (1 - t) * self.source_mean + t * self.target_mean
        return centre, (1 - t) * self.source_scale + t * self.target_scale, deviation


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class FlowBridge(LearnedBridge):
    """The result of `learn(method="flow")`: the ODE dX = drift(X, t) dt, with no noise.

    The drift approximates E[dzₜ/dt | zₜ = x] over the paths zₜ = a(t) · end + b(t) · start. It
    carries the source to the target, but is not a Schrödinger bridge. The ODE is solved by Diffrax
    to a tolerance of 1e-5, and gives NaN if that fails. `transport` and `paths` ignore their key,
    and `reverse` is the inverse map.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> target = np.random.default_rng(0).normal(3, 2, size=1000)
    >>> flow = bridges.learn(jax.random.key(0), None, target, method="flow", num_updates=200)
    >>> round(float(flow.log_density(3.0)))
    -2
    """

    KIND = "flow"

    coordinates: FlowCoordinates
    network: Network
    sign: Array
    has_gaussian_source: bool = field(metadata={"static": True})

    def reverse(self) -> Self:
        """The flow from the target to the source."""
        return replace(self, sign=-self.sign, **self._get_reversed_fields())

    def sample(self, key: Array, num_samples: int) -> Points:
        """New draws from the target, for a flow trained with `source=None`."""
        return self._transport_points(key, self._draw_source(key, num_samples, self.layout.dim))

    def log_density(self, x: Points, t: ArrayLike | None = None) -> Array:
        """log pₜ(x) = log N(X₀; 0, I) − ∫ div drift, for a flow trained with `source=None`.

        By default t is the horizon, where p is the learned target. The divergence is exact, and
        costs one pass through the network for each coordinate.
        """
        self._require_gaussian("log_density")
        time = self.horizon if t is None else self._check_time(t)
        return self._compute_log_densities(self.layout.flatten(x, "x"), time)

    def _draw_source(self, key: Array, num_samples: int, dim: int) -> Array:
        self._require_gaussian("sample")
        self._require_forward("sample")
        shape = (arguments.validate_count(num_samples, "num_samples"), dim)
        return jax.random.normal(arguments.validate_random_key(key), shape)

    def _require_forward(self, name: str) -> None:
        if not arguments.is_traced(self.sign) and self.sign < 0:
            raise ValueError(f"{name} needs a Gaussian source, which a reversed flow does not have")

    def _require_gaussian(self, name: str) -> None:
        if not self.has_gaussian_source:
            raise ValueError(f"{name} needs a Gaussian source: train with source=None")

    def _get_time_fraction(self, t: Array) -> Array:
        return jnp.where(self.sign > 0, t / self.horizon, 1 - t / self.horizon)

    def _compute_velocity(self, s: Array, zeta: Array) -> Array:
        return self.coordinates.compute_rate(s) * self.coordinates.compute_output(
            self.network, zeta, s
        )

    def _drift_at(self, x: Array, t: Array) -> Array:
        fraction, one = self._get_time_fraction(t), jnp.ones_like(t)
        zeta = self.coordinates.map_from_data(x, fraction)
        s, time_scale = jax.jvp(self.coordinates.compute_path_time, (fraction,), (one,))
        tangents = (time_scale * self._compute_velocity(s, zeta), one)
        return (
            jax.jvp(self.coordinates.map_to_data, (zeta, fraction), tangents)[1]
            * self.sign
            / self.horizon
        )

    def _draw_path(self, key: Array, x: Array, times: Array) -> Array:
        fractions, first = self._get_time_fraction(times), self._get_time_fraction(jnp.zeros(()))
        start = self.coordinates.map_from_data(x, first)
        states = _solve_ode(
            self._compute_velocity,
            start,
            first,
            1 - first,
            self.coordinates.compute_path_time(fractions),
        )
        return jax.vmap(self.coordinates.map_to_data)(states, fractions)

    def _draw_end(self, key: Array, x: Array) -> Array:
        return self._draw_path(key, x, self.horizon[None])[0]

    @jax.jit
    def _compute_log_densities(self, points: Array, t: Array) -> Array:
        fraction = self._get_time_fraction(t)
        s, zero = self.coordinates.compute_path_time(fraction), jnp.zeros(1)

        def compute_augmented_velocity(s: Array, state: Array) -> Array:
            velocity, linear = jax.linearize(
                lambda zeta: self._compute_velocity(s, zeta), state[:-1]
            )
            return jnp.append(velocity, jnp.trace(jax.vmap(linear)(jnp.eye(len(velocity)))))

        def compute_log_density(x: Array) -> Array:
            start = jnp.append(self.coordinates.map_from_data(x, fraction), 0)
            state = _solve_ode(compute_augmented_velocity, start, s, zero[0], zero)[0]
            return (
                log_heat_kernel(state[:-1], 1.0)
                + state[-1]
                - self.coordinates.compute_log_volume(fraction)
            )

        return map_points(compute_log_density, points)


def _solve_ode(
    velocity: Callable[[Array, Array], Array], start: Array, first: Array, last: Array, times: Array
) -> Array:
    diffrax = import_extra("diffrax")
    solution = diffrax.diffeqsolve(
        diffrax.ODETerm(lambda s, state, _: velocity(jnp.clip(s, 0, 1), state)),
        diffrax.Tsit5(),
        first,
        last,
        jnp.where(last > first, 0.05, -0.05),
        start,
        saveat=diffrax.SaveAt(ts=times),
        # Long steps could pass over the short interval in which a path does all its rotation.
        stepsize_controller=diffrax.PIDController(TOLERANCE, TOLERANCE, dtmax=0.2),
        max_steps=1024,
        throw=False,
    )
    return jnp.where(solution.result == diffrax.RESULTS.successful, solution.ys, jnp.nan)
