"""A reference diffusion with any drift and noise, given as the user's own functions."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.layout import PointLayout, Points
from numpyro_sb.bridges.learned.base_drift import BaseDrift, GridTime, Term
from numpyro_sb.bridges.reference import (
    LinearDiffusion,
    OrnsteinUhlenbeck,
    Sigma,
    make_linear_diffusion,
)
from numpyro_sb.processes.sde import check_diffusion_factor

Coefficient = Callable[[Points, Array], Any]


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class Dynamics:
    """dX = (linear drift + function(X, t)) dt + σ(t) · diffusion(X, t) dB, on flat points.

    `sign` is −1 once reversed: the drift is then negated, and both are read at T − t.
    """

    linear: LinearDiffusion
    sign: Array
    layout: PointLayout = field(metadata={"static": True})
    function: Coefficient | None = field(metadata={"static": True})
    diffusion: Coefficient | None = field(metadata={"static": True})

    @property
    def brownian_motion(self) -> LinearDiffusion:
        """Brownian motion with the same σ(t), in the first direction of time."""
        return replace(self.linear, rate=jnp.zeros(1))

    @property
    def variance(self) -> float:
        """ε, the integral of σ(t)²."""
        return float(self.linear.sigma) ** 2 * float(self.linear.horizon)

    @property
    def has_drift(self) -> bool:
        return self.function is not None or bool(np.any(self.linear.rate))

    def reverse(self) -> Dynamics:
        return replace(self, sign=-self.sign)

    def compute_drift(self, x: Array, t: Array) -> Array:
        t = self._get_forward_time(t)
        drift = self.linear.compute_drift(x, t)
        if self.function is not None:
            value = self.function(self.layout.unflatten(x), t)
            drift += self.layout.flatten(value, "the reference's drift").reshape(x.shape)
        return self.sign * drift

    def compute_noise(self, x: Array, t: Array) -> Array:
        """The factor on σ(t): a number, a diagonal or a matrix."""
        if self.diffusion is None:
            return jnp.ones((), x.dtype)
        value = self.diffusion(self.layout.unflatten(x), self._get_forward_time(t))
        return check_diffusion_factor(value, x)

    def make_drift_term(self, base_drift: BaseDrift) -> Term:
        """The drift in a base drift's coordinates and time."""

        def compute_term(z: Array, time: GridTime) -> Array:
            t = self._get_reference_time(time)
            time_scale = self.linear.horizon / self.linear.get_speed(self._get_forward_time(t))
            return (
                time_scale * self.compute_drift(z + base_drift.compute_centre(time), t)
                - base_drift.target_mean
                + base_drift.source_mean
            )

        return compute_term

    def make_noise_term(self, base_drift: BaseDrift) -> Term | None:
        """The noise in a base drift's coordinates and time, if it depends on the state."""
        if self.diffusion is None:
            return None
        noise_scale = self.linear.sigma * jnp.sqrt(self.linear.horizon)
        return lambda z, time: (
            noise_scale
            * self.compute_noise(
                z + base_drift.compute_centre(time), self._get_reference_time(time)
            )
        )

    def _get_forward_time(self, t: Array) -> Array:
        return jnp.where(self.sign > 0, t, self.linear.horizon - t)

    def _get_reference_time(self, time: GridTime) -> Array:
        fraction, speeds = (
            jnp.where(self.sign > 0, time.elapsed, time.remaining),
            self.linear.speeds,
        )
        if len(speeds) > 1:
            spent = jnp.cumsum(jnp.pad(speeds, (1, 0))) / len(speeds)
            fraction = jnp.interp(fraction, spent, jnp.linspace(0, 1, len(spent)))
        return self._get_forward_time(fraction * self.linear.horizon)


def make_dynamics(
    layout: PointLayout,
    reference: OrnsteinUhlenbeck | Coefficient | None,
    sigma: Sigma,
    horizon: ArrayLike,
    diffusion: Coefficient | None = None,
) -> Dynamics:
    """Check a solver's arguments, and combine them."""
    if not (reference is None or callable(reference) or isinstance(reference, OrnsteinUhlenbeck)):
        raise TypeError(
            "reference must be None, an OrnsteinUhlenbeck or a drift f(x, t); got "
            f"{reference!r:.60}"
        )
    if not (diffusion is None or callable(diffusion)):
        raise TypeError(f"diffusion must be a function of (x, t); got {diffusion!r:.60}")
    linear_reference, function = (None, reference) if callable(reference) else (reference, None)
    linear = make_linear_diffusion(linear_reference, sigma, horizon, layout.dim)
    dynamics = Dynamics(linear, jnp.ones(()), layout, function, diffusion)
    for method in (dynamics.compute_drift, dynamics.compute_noise):
        jax.eval_shape(lambda x, t, method=method: method(x, t), linear.mean, linear.horizon)
    return dynamics
