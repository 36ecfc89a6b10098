"""Linear reference diffusions dX = −θ (X − μ) dt + σ(t) dB, whose transitions are known."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.namespaces import get_namespace
from numpyro_sb.processes.transitions import Transition

Sigma = ArrayLike | Callable[[Array], ArrayLike]

NUM_CELLS = 1024


class OrnsteinUhlenbeck(NamedTuple):
    """The reference dX = −rate · (X − mean) dt + σ dB, to pass as `reference=`.

    `rate` and `mean` are numbers, or have one entry per coordinate. σ and the horizon are
    arguments of the solver. Its transitions are exact.

    >>> from numpyro_sb import bridges
    >>> reference = bridges.OrnsteinUhlenbeck(rate=2.0)
    >>> bridge = bridges.gaussian(1.0, 1.0, 1.0, 1.0, reference=reference)
    >>> round(float(bridge.marginal(0.5).mean[0]), 3)  # 1 / cosh(1)
    0.648
    """

    rate: ArrayLike
    mean: ArrayLike = 0.0


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class LinearDiffusion:
    """A linear diffusion with σ(t)² = sigma² · speed, which is constant on equal cells of time."""

    rate: Array
    mean: Array
    sigma: Array
    speeds: Array
    horizon: Array

    def compute_drift(self, x: Array, t: Array) -> Array:
        return -self.rate * (x - self.mean)

    def get_speed(self, t: Array) -> Array:
        cell = jnp.floor(t / self.horizon * len(self.speeds)).astype("int32")
        return self.speeds[jnp.clip(cell, 0, len(self.speeds) - 1)]

    def compute_noise(self, t: Array) -> Array:
        """σ(t)."""
        return self.sigma * jnp.sqrt(self.get_speed(t))

    def compute_transition(self, s: Array | float, t: Array) -> Transition:
        """X_t given X_s. Its spread is ∫ speed(u) exp(−2θ(t − u)) du from s to t."""
        xp = get_namespace(self, s, t)
        fractions = np.linspace(0, 1, len(self.speeds) + 1).astype(self.horizon.dtype)
        edges = xp.clip(fractions * self.horizon, s, t)[:, None]
        widths, decay = xp.diff(edges, axis=0), -2 * self.rate[None]
        growth = xp.where(decay == 0, widths, xp.expm1(decay * widths) / (decay + (decay == 0)))
        spread = xp.sum(self.speeds[:, None] * growth * xp.exp(decay * (t - edges[1:])), axis=0)
        log_gain = xp.broadcast_to(-self.rate * (t - s), self.mean.shape)
        shift = -self.mean * xp.expm1(log_gain)
        return Transition(xp.exp(log_gain), shift, xp.broadcast_to(spread, shift.shape))

    def split_transition(self, t: Array) -> tuple[Transition, Transition]:
        """The transitions from 0 to t, and from t to the horizon."""
        return self.compute_transition(0.0, t), self.compute_transition(t, self.horizon)

    @property
    def full_transition(self) -> Transition:
        return self.compute_transition(0.0, self.horizon)

    def reverse(self) -> LinearDiffusion:
        """A diffusion whose paths between given ends are this one's, run backwards."""
        if len(self.speeds) == 1:
            return self  # With constant coefficients it is reversible.
        return replace(self, rate=-self.rate, speeds=self.speeds[::-1])


def make_linear_diffusion(
    reference: OrnsteinUhlenbeck | None,
    sigma: Sigma,
    horizon: ArrayLike,
    dim: int,
    *,
    allow_zero_noise: bool = False,
) -> LinearDiffusion:
    """Check a solver's `reference`, `sigma` and `horizon`, and join them."""
    if reference is None:
        reference = OrnsteinUhlenbeck(0.0)
    if not isinstance(reference, OrnsteinUhlenbeck):
        raise TypeError(f"reference must be None or an OrnsteinUhlenbeck; got {reference!r:.60}")
    end = arguments.validate_positive(horizon, "horizon")
    rate = arguments.validate_per_coordinate(reference.rate, dim, "reference.rate")
    rate = rate[:1] if np.ndim(reference.rate) == 0 else rate
    mean = arguments.validate_per_coordinate(reference.mean, dim, "reference.mean")
    if callable(sigma):
        variances = _compute_cell_variances(sigma, end)
        mean_variance = jnp.mean(variances)
        diffusion = LinearDiffusion(
            rate, mean, jnp.sqrt(mean_variance), variances / mean_variance, end
        )
    else:
        noise = arguments.validate_positive(sigma, "sigma", or_zero=allow_zero_noise)
        diffusion = LinearDiffusion(rate, mean, noise, jnp.ones(1), end)
    limit = 0.45 * np.log(jnp.finfo(end.dtype).max)
    growth = (jnp.abs(rate) if callable(sigma) else -rate) * end
    message = f"|rate| × horizon must be below {limit:.0f} if the rate is negative or sigma varies"
    arguments.require_condition(growth, lambda g: g < limit, message)
    return diffusion


def _compute_cell_variances(sigma: Callable[[Array], ArrayLike], horizon: Array) -> Array:
    """The mean of σ(t)² over each cell, by two-point Gauss quadrature."""
    nodes = np.arange(NUM_CELLS)[:, None] + 0.5 + np.array([[-0.5, 0.5]]) / np.sqrt(3)
    times = jnp.asarray(nodes.ravel() / NUM_CELLS) * horizon
    values = jax.vmap(lambda t: arguments.validate_scalar(sigma(t), "sigma(t)"))(times)
    message = "sigma(t) must be finite and positive between 0 and the horizon"
    arguments.require_condition(values, lambda v: np.isfinite(v) & (v > 0), message)
    return jnp.mean(values.reshape(NUM_CELLS, 2) ** 2, axis=1)
