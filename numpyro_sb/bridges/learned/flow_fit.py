"""Conditional flow matching, in the coordinates that `flow.py` describes."""

from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.learned.base import make_unmeasured_errors
from numpyro_sb.bridges.learned.batches import Dataset, Example, make_table
from numpyro_sb.bridges.learned.data import TrainingSample, compute_principal_axes
from numpyro_sb.bridges.learned.dynamics import Dynamics
from numpyro_sb.bridges.learned.extras import import_extra
from numpyro_sb.bridges.learned.flow import FlowBridge, FlowCoordinates
from numpyro_sb.bridges.learned.flow_paths import PATHS, interpolate_pair
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.network import Network
from numpyro_sb.bridges.learned.pairs import draw_sinkhorn_pairs
from numpyro_sb.bridges.learned.training import Trainer
from numpyro_sb.numerics.batching import matmul

MAX_PAIRS = 2**16
MAX_PAIRS_PER_POINT = 32
MAX_SCALE_MISMATCH = 4.0
RIDGE = 10.0  # In units of dim² / size, the number of covariance entries per point.


def check_flow_options(
    path: str | None,
    pairs: str | None,
    samples: tuple[TrainingSample, TrainingSample],
    is_gaussian: bool,
) -> tuple[str, str]:
    """`path` and `pairs`, checked and with their defaults."""
    import_extra("diffrax")
    if path is None:
        path = "ot"
    if pairs is None:
        pairs = "independent" if is_gaussian else "sinkhorn"
    if not isinstance(path, str) or path not in PATHS:
        raise ValueError(f"path must be one of {list(PATHS)}; got {path!r}")
    if pairs not in ("independent", "sinkhorn"):
        raise ValueError(f"pairs must be 'independent' or 'sinkhorn'; got {pairs!r}")
    if path != "ot" and not is_gaussian:
        raise ValueError(f"path={path!r} needs a Gaussian source: pass source=None")
    degenerate = np.flatnonzero(samples[0].is_constant & ~samples[1].is_constant)
    if degenerate.size:
        raise ValueError(
            f"coordinate {degenerate[0]} is constant in the source but not in the target, and a "
            "flow is deterministic; use a method other than method='flow'"
        )
    return path, pairs


def fit_flow(
    trainer: Trainer,
    samples: tuple[TrainingSample, TrainingSample],
    dynamics: Dynamics,
    network: Network,
    path: str,
    pairs: str,
    is_gaussian: bool,
) -> FlowBridge:
    """Regress the velocity of ζ on that of the conditional paths."""
    source, target = samples
    scales, ratio = _choose_scales(source, target, is_gaussian)
    first, last = (end.transform(np.diag(1 / s)) for end, s in zip(samples, scales, strict=True))
    values, vectors = compute_principal_axes(np.linalg.cholesky(first.covariance))
    whiten = vectors / np.sqrt(values) @ vectors.T
    spectrum, axes = compute_principal_axes(whiten @ np.linalg.cholesky(last.covariance))
    inverse, correlations = axes.T @ whiten, np.zeros(len(axes))
    if pairs == "sinkhorn":
        count = min(trainer.num_updates * trainer.batch_size // 16 + 1, MAX_PAIRS)
        count = min(count, MAX_PAIRS_PER_POINT * max(len(end.weights) for end in samples))
        coupled, units = ((first, last), (1, 1)) if is_gaussian else (samples, scales)
        coupled_pairs = draw_sinkhorn_pairs(trainer.rng, *coupled, dynamics.variance, count)
        starts, ends = (
            coupled_pairs.starts / units[0] @ inverse.T,
            coupled_pairs.ends / units[1] @ inverse.T,
        )
        correlations = np.clip(np.mean(starts * ends, axis=0) / np.sqrt(spectrum), 0, 1)
        dataset = Dataset([make_table([starts, ends], coupled_pairs.held_out_fraction)])
    else:
        tables = [
            make_table([end.transform(inverse).offsets], end.held_out_weight, end.weights)
            for end in ([last] if is_gaussian else [first, last])
        ]
        dataset = Dataset(tables, noise_dim=len(axes) if is_gaussian else 0)
    basis = np.linalg.inv(inverse)
    axes = axes @ _compute_ridge_filter(basis, spectrum, min(source.size, target.size))
    arrays = (source.mean, target.mean, *scales, ratio, basis, inverse, axes)
    fields: Any = (*put_on_device((*arrays, spectrum, correlations)), path)
    coordinates = FlowCoordinates(*fields)
    network = trainer.fit(_compute_loss, network, coordinates, dataset, fraction=1, stage="flow")
    noiseless = replace(dynamics.brownian_motion, sigma=put_on_device(0))
    errors, sign = make_unmeasured_errors(), put_on_device(1)
    return FlowBridge(noiseless, dynamics.layout, *errors, coordinates, network, sign, is_gaussian)


def _compute_ridge_filter(basis: np.ndarray, spectrum: np.ndarray, size: float) -> np.ndarray:
    """A matrix that shrinks the directions of ζ in which the standardised data vary little.

    Whitening makes noise as prominent as structure, and on a small sample the network would then
    memorise points before it found any clusters. The ridge vanishes as the sample grows.
    """
    roots = np.hstack([basis.T, (basis * np.sqrt(spectrum)).T]) / np.sqrt(2)
    variances, axes = compute_principal_axes(roots)
    gains = np.sqrt(variances / (variances + RIDGE * len(basis) ** 2 / size))
    return axes * (gains / gains.max()) @ axes.T


def _choose_scales(
    source: TrainingSample, target: TrainingSample, is_gaussian: bool
) -> tuple[tuple[Any, Any], float]:
    """Units for the two ends, and their ratio.

    Between samples, all coordinates share the ratio, so that straight paths stay straight, unless
    one is so far from it that its path would rotate in an instant.
    """
    if is_gaussian:
        return (source.scale, target.scale), 1.0
    varies = ~target.is_constant
    ratio = np.exp(np.mean(np.log(target.scale / source.scale)[varies])) if varies.any() else 1.0
    mismatch = np.clip(
        target.scale / source.scale / ratio, 1 / MAX_SCALE_MISMATCH, MAX_SCALE_MISMATCH
    )
    return (source.scale * np.sqrt(mismatch), target.scale / np.sqrt(mismatch)), ratio


def _compute_loss(
    network: Network, coordinates: FlowCoordinates, example: Example, _: Array
) -> Array:
    # A Gaussian source has no table, and its points are the example's noise.
    (start, end), s = (example.noise, *example.columns)[-2:], example.uniform
    point, velocity = interpolate_pair(coordinates.path, start, end, s)
    deviation, deviation_rate = jax.jvp(coordinates.compute_deviation, (s,), (jnp.ones_like(s),))
    zeta = point / deviation
    expected = (velocity - deviation_rate * zeta) / (deviation * coordinates.compute_rate(s))
    # Errors count as the network's outputs do, so that noise directions do not stop it early.
    error = matmul(coordinates.axes, coordinates.compute_output(network, zeta, s) - expected)
    return jnp.sum(error**2) / jnp.sum(coordinates.axes**2)
