"""Heat-kernel weights, and the Monte Carlo estimate of h(x) = E f(x + scale · Z)."""

import math
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.numerics.arguments import validate_count
from numpyro_sb.numerics.batching import matmul, partition_evenly

LogDensity = Callable[[Array], Array]
Form = Literal["stein", "gradient"]

DRAWS_PER_BLOCK = 256
MIN_PRECISION = 1e-4  # The widest proposal is at most 100 times as wide as the heat kernel.
# Pairs of draws cycle through proposals whose precision is the widest one's to these powers.
PRECISION_POWERS = (0.0, 1.0, 0.0, 0.5)


class WeightedMean(NamedTuple):
    """log Σw, the mean Σwv / Σw, and the effective number of terms (Σw)² / Σw²."""

    log_total: Array
    mean: Array
    ess: Array


class HeatEstimate(NamedTuple):
    """Estimates of log h and ∇log h, and the effective number of draws behind them."""

    log_h: Array
    score: Array
    ess: Array


def compute_relative_weights(log_weights: Array) -> tuple[Array, Array]:
    """Weights divided by the largest, and its log. NaN counts as zero; all may be zero."""
    limits = jnp.finfo(log_weights.dtype)
    log_weights = jnp.where(jnp.isnan(log_weights), -jnp.inf, jnp.minimum(log_weights, limits.max))
    log_largest = jax.lax.stop_gradient(jnp.max(log_weights, initial=limits.min))
    return jnp.exp(log_weights - log_largest), log_largest


def compute_weighted_mean(log_weights: Array, values: Array) -> WeightedMean:
    """The softmax-weighted mean of the rows of `values`, of shape (m, d). Exact.

    Every drift in the package is such a mean: over Monte Carlo draws, mixture components or
    sample points. If all weights are zero, the mean and ESS are 0 and `log_total` is −∞.

    >>> average = compute_weighted_mean(jnp.log(jnp.array([1.0, 3.0])), jnp.array([[0.0], [4.0]]))
    >>> round(float(average.mean[0]), 3)
    3.0
    """
    weights, log_largest = compute_relative_weights(log_weights)
    total = jnp.sum(weights)
    # The largest weight is 1 unless all are 0, so the bounds only act on 0 / 0.
    mean = matmul(weights, values) / jnp.maximum(total, 0.5)
    ess = total**2 / jnp.maximum(jnp.sum(weights**2), 0.5)
    return WeightedMean(log_largest + jnp.log(total), mean, ess)


def _merge_means(first: WeightedMean, second: WeightedMean) -> WeightedMean:
    """The weighted mean over the terms of both."""
    parts = jax.tree.map(lambda a, b: jnp.stack([a, b]), first, second)
    merged = compute_weighted_mean(parts.log_total, parts.mean)
    fractions, _ = compute_relative_weights(parts.log_total)
    squares = jnp.sum(fractions**2 / jnp.maximum(parts.ess, 0.5))
    return merged._replace(ess=jnp.sum(fractions) ** 2 / jnp.where(squares > 0, squares, 1))


def log_heat_kernel(offset: Array, variance: ArrayLike, axis: int = -1) -> Array:
    """log N(offset; 0, variance) over one axis, for a scalar or diagonal variance."""
    variance = jnp.broadcast_to(variance, offset.shape)
    return -0.5 * jnp.sum(offset**2 / variance + jnp.log(2 * jnp.pi * variance), axis=axis)


def as_log_value(value: ArrayLike) -> Array:
    """What a log density returned, as a scalar. NaN means zero density."""
    value = jnp.asarray(value, dtype=float)
    if value.size != 1:
        raise ValueError(f"a log density must return one number; got shape {value.shape}")
    return jnp.where(jnp.isnan(value), -jnp.inf, value).reshape(())


class TailGrowth(NamedTuple):
    """How fast f may grow: no faster than exp(`rate` · |y − `origin`|² / (2 scale²)), rate ≤ 1.

    At that rate, f times the heat kernel is a Gaussian with 1 − rate times its precision, and a
    mean further from the origin. Each field is a number, or has one entry per coordinate.
    """

    origin: Array
    rate: Array


def estimate_heat(
    key: Array,
    log_f: LogDensity,
    x: Array,
    scale: ArrayLike,
    *,
    num_draws: int = 256,
    form: Form = "stein",
    growth: TailGrowth | None = None,
) -> HeatEstimate:
    """Estimate log h and ∇log h at one point, for h(x) = E f(x + scale · Z), Z ~ N(0, I).

    With weights wᵢ ∝ f(x + scale · Zᵢ), the score is Σ wᵢ Zᵢ / scale (`"stein"`, for any f) or
    Σ wᵢ ∇log f (`"gradient"`, for a continuous f). The estimate of h is unbiased; its log and the
    score have error O(1/√m) and bias O(1/m). If f is zero at every draw, the score and ESS are 0.
    Draws are made 256 at a time, so memory does not depend on their number.

    Args:
        x: shape (d,).
        scale: positive; a number, or one per coordinate.
        num_draws: m, the number of evaluations of f. Static. Draws come in antithetic pairs, so m
            is rounded up to an even number.
        growth: if given, half of the draws come from wider proposals that match such growth, and
            the weights follow the balance heuristic. No weight more than doubles.

    >>> estimate = estimate_heat(jax.random.key(0), jnp.sum, jnp.zeros(1), 1.0, form="gradient")
    >>> round(float(estimate.score[0]), 3)
    1.0
    """
    if form not in ("stein", "gradient"):
        raise ValueError(f"form must be 'stein' or 'gradient'; got {form!r}")
    num_pairs = -(-validate_count(num_draws, "num_draws") // 2)
    num_blocks, block_size = partition_evenly(num_pairs, DRAWS_PER_BLOCK // 2)

    def evaluate_draw(noise: Array) -> tuple[Array, Array]:
        point = x + scale * noise
        if form == "stein":
            return as_log_value(log_f(point)), noise / scale
        value, gradient = jax.value_and_grad(lambda y: as_log_value(log_f(y)))(point)
        return value, jnp.where(jnp.isfinite(gradient), gradient, 0)

    def compute_block_mean(block: Array | int) -> WeightedMean:
        noise = jax.random.normal(jax.random.fold_in(key, block), (block_size, x.size), x.dtype)
        noise = jnp.concatenate([noise, -noise])
        pair_index = jnp.tile(block * block_size + jnp.arange(block_size), 2)
        log_ratios: Array | float = 0.0
        if growth is not None:
            position = (x - growth.origin) / scale
            noise, log_ratios = _widen_draws(noise, pair_index, num_pairs, position, growth.rate)
        log_values, scores = jax.vmap(evaluate_draw)(noise)
        log_weights = jnp.where(pair_index < num_pairs, log_values + log_ratios, -jnp.inf)
        return compute_weighted_mean(log_weights, scores)

    if num_blocks == 1:
        total = compute_block_mean(0)
    else:
        empty = WeightedMean(jnp.array(-jnp.inf, float), jnp.zeros(x.shape), jnp.zeros(()))
        total = jax.lax.fori_loop(
            0, num_blocks, lambda i, s: _merge_means(s, compute_block_mean(i)), empty
        )
    return HeatEstimate(total.log_total - jnp.log(2 * num_pairs), total.mean, total.ess)


def _widen_draws(
    noise: Array, pair_index: Array, num_pairs: int, position: Array, rate: Array
) -> tuple[Array, Array]:
    """Draws from the mixture of proposals, and the log of N(0, I) over the mixture's density.

    A proposal of precision ρ is N(0, I) tilted by exp((1 − ρ) |position + z|² / 2).
    """
    log_precision = jnp.log1p(-jnp.minimum(rate, 1 - MIN_PRECISION)) + jnp.zeros_like(position)
    cycle = np.array(PRECISION_POWERS, noise.dtype)
    log_widths = -jnp.asarray(cycle)[pair_index % len(cycle), None] * log_precision[None] / 2
    draws = jnp.expm1(2 * log_widths) * position[None] + jnp.exp(log_widths) * noise
    powers, counts = np.unique(np.resize(cycle, num_pairs), return_counts=True)
    log_mixture = jnp.full(len(draws), np.log(counts[0] / num_pairs), noise.dtype)
    for power, pair_count in zip(powers[1:].tolist(), counts[1:].tolist(), strict=True):
        log_rho = power * log_precision[None]
        residuals = draws - jnp.expm1(-log_rho) * position[None]
        log_tilt = jnp.sum(draws**2 - jnp.exp(log_rho) * residuals**2 + log_rho, axis=1) / 2
        log_mixture = jnp.logaddexp(log_mixture, log_tilt + math.log(pair_count / num_pairs))
    return draws, -log_mixture
