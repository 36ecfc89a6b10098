"""The Gaussian transitions of a linear diffusion, and its exact paths between given ends."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array


class Transition(NamedTuple):
    """X_t given X_s = x under a linear diffusion: N(gain · x + shift, σ² · spread)."""

    gain: Array
    shift: Array
    spread: Array

    @classmethod
    def from_duration(cls, duration: Array) -> Transition:
        return cls(jnp.ones_like(duration), jnp.zeros_like(duration), duration)


def compute_pinned_moments(
    start: Array, end: Array, before: Transition, after: Transition
) -> tuple[Array, Array]:
    """The mean, and the variance over σ², of the point between two transitions given both ends."""
    total = after.gain**2 * before.spread + after.spread
    fraction = before.spread / jnp.where(total > 0, total, 1)
    free = before.gain * start + before.shift
    residual = end - after.gain * free - after.shift
    return free + fraction * after.gain * residual, fraction * after.spread


def draw_pinned_path(
    key: Array,
    start: Array,
    end: Array,
    times: Array,
    transition: Callable[[Array, Array], Transition],
    sigma: Array,
    horizon: Array,
) -> Array:
    """One exact path, shape (len(times), d), of a linear diffusion given both of its ends."""

    def step(x: Array, inputs: tuple[Array, ...]) -> tuple[Array, Array]:
        previous, t, noise = inputs
        mean, spread = compute_pinned_moments(
            x, end, transition(previous, t), transition(t, horizon)
        )
        x = jnp.where(t >= horizon, end, mean + sigma * jnp.sqrt(spread) * noise)
        return x, x

    previous_times = jnp.concatenate([jnp.zeros(1, times.dtype), times[:-1]])
    noises = jax.random.normal(key, (len(times), start.size), start.dtype)
    return jax.lax.scan(step, start, (previous_times, times, noises))[1]
