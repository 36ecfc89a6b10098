"""Look for mass that q misses along single coordinates: a slab around a spike, or a second well.

Structure that is a product over coordinates has no peak of its own for the search to find.
"""

import math

import numpy as np

from numpyro_sb.adaptation.evaluator import DensityEvaluator
from numpyro_sb.adaptation.reference import Reference, invert_transport
from numpyro_sb.mcmc.transport import Transport

# Offsets are log-uniform between these multiples of a coordinate's standard deviation.
_MIN_OFFSET, _MAX_OFFSET = 3.0, 3000.0
# A point counts as missed if its log f exceeds the walker's by this much.
_MIN_EXCESS = 4.0
_PROBE_COUNT, _CHEAP_PROBE_COUNT = 128, 4096


def find_pool_quantiles(
    transport: Transport, latent: np.ndarray, pool: np.ndarray, levels: np.ndarray
) -> np.ndarray:
    """The start points' quantiles in the latent space, as (level, coordinate).

    The pool says nothing of the coordinates that a conditional map mixes, so those get a range a
    few times that of `latent`.
    """
    conditional = transport.conditional
    is_mixed = (conditional.prior_precision > 0) | (
        np.count_nonzero(conditional.matrix, axis=1) > 1 if conditional.uses_matrix else False
    )
    is_mixed[conditional.series.start : conditional.series.stop] |= bool(conditional.uses_series)
    own = np.median(latent, 1) + np.outer(2 * levels - 1, 8 * latent.std(1))
    finite = pool[:, np.isfinite(pool).all(0)]
    unmixed = transport._replace(conditional=conditional._replace(is_active=np.int32(0)))
    wide = (
        invert_transport(unmixed, np.quantile(finite, levels, axis=1).T).T if finite.size else own
    )
    return np.where(is_mixed | ~np.isfinite(wide), own, wide)


def estimate_mass_along_axes(
    evaluator: DensityEvaluator,
    reference: Reference,
    latent: np.ndarray,
    pool: np.ndarray,
    budget_fraction: float,
) -> float:
    """The largest mass, relative to the rest, that q misses along one coordinate from `latent`."""
    config, rng, (transport, mixture, _) = evaluator.config, evaluator.rng, reference
    count = int(budget_fraction * (_CHEAP_PROBE_COUNT if config.is_cheap else _PROBE_COUNT))
    base = evaluator.evaluate_latent(transport, latent[:, :: 1 + latent.shape[1] // 65])
    owners: np.ndarray = rng.integers(base.size, size=count)
    axes: np.ndarray = rng.choice(config.dim, count, p=config.coordinate_probabilities)
    spread = mixture.components.scale[
        mixture.compute_log_terms(base.points).argmax(0)[owners], axes
    ]
    offsets = rng.choice([-1, 1], count) * np.exp(
        rng.uniform(np.log(_MIN_OFFSET), np.log(_MAX_OFFSET), count)
    )
    values = base.points[axes, owners] + spread * offsets
    low, high = find_pool_quantiles(
        transport, reference.draw_latent(rng, 64), pool, np.array([0.005, 0.995])
    )[:, axes]
    kept = np.flatnonzero((low < values) & (values < high))
    if not len(kept):
        return 0.0
    points = base.points[:, owners[kept]]
    points[axes[kept], np.arange(len(kept))] = values[kept]
    probes = evaluator.evaluate_latent(transport, points)
    is_missed = (
        reference.compute_log_weights(probes)
        > reference.compute_log_weights(base)[owners[kept]] + _MIN_EXCESS
    )
    # π's conditional density at the walker is about that of a normal, and the offsets' is known.
    log_ratios: np.ndarray = probes.log_density - base.log_density[owners[kept]]
    weights = (
        abs(offsets[kept])
        * np.exp(log_ratios)
        * (math.log(_MAX_OFFSET / _MIN_OFFSET) / math.sqrt(np.pi))
    )
    # No single probe decides, since a walker may sit where the density is low.
    masses = np.bincount(axes[kept], np.where(is_missed, weights.clip(max=1), 0), config.dim)
    probe_counts = np.bincount(axes, minlength=config.dim).clip(min=1)
    return float(((masses - 1).clip(min=0) / probe_counts).max())
