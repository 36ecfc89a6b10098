"""Checks of a trained bridge against the samples that it was trained on."""

import warnings
from dataclasses import replace

import jax
import numpy as np

from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.learned.base import FitWarning, LearnedBridge
from numpyro_sb.bridges.learned.data import TrainingSample
from numpyro_sb.bridges.learned.host import draw_key, put_on_device

CHECK_POINT_COUNT = 4096
FALSE_POSITIVE_RATE = 1e-3
MIN_EDGE_POINTS = 100  # Fewer points cannot show that a density has an edge.


def measure_fit(
    rng: np.random.Generator,
    bridge: LearnedBridge,
    source: TrainingSample,
    target: TrainingSample,
    advice: str,
    checks_reverse: bool,
) -> tuple[LearnedBridge, np.ndarray]:
    """The bridge with its two errors, and some of its ends. Warns if an error is large."""
    ends = _transport_sample(rng, bridge, source)
    starts = _transport_sample(rng, bridge.reverse(), target)
    errors = {
        "target": target.compute_distance(rng, ends - target.mean),
        "source": source.compute_distance(rng, starts - source.mean),
    }
    limit = 0.1 + 3 / np.sqrt(min(source.size, target.size, CHECK_POINT_COUNT))
    for name in ["target", "source"] if checks_reverse else ["target"]:
        if not errors[name] <= limit:
            warnings.warn(
                f"the trained bridge misses the {name} by {errors[name]:.2g} standard deviations "
                f"(limit: {limit:.2g}). {advice}",
                FitWarning,
                stacklevel=3,
            )
            break
    forward, backward = put_on_device(list(errors.values()))
    return replace(bridge, marginal_error=forward, reverse_error=backward), ends


def _transport_sample(
    rng: np.random.Generator, bridge: LearnedBridge, sample: TrainingSample
) -> np.ndarray:
    starts = sample.mean + np.where(sample.is_constant, 0, sample.draw(rng, CHECK_POINT_COUNT))
    sites = jax.tree.leaves(bridge._transport_points(draw_key(rng), put_on_device(starts)))
    return np.hstack([np.asarray(site).reshape(CHECK_POINT_COUNT, -1) for site in sites])


def warn_if_out_of_range(
    ends: np.ndarray, target: np.ndarray, is_checked: np.ndarray, layout: PointLayout
) -> None:
    """Warn if `ends` cross a bound that is evident in a column of `target`."""
    # An exact fit puts a fraction above c / n beyond the extreme of n points with probability e⁻ᶜ.
    max_fraction = np.log(2 * layout.dim / FALSE_POSITIVE_RATE) * (1 / len(target) + 1 / len(ends))
    violations = [
        (fraction, index, side, sign * bound + 0.0)
        for index in np.flatnonzero(is_checked & (np.ptp(target, axis=0) > 0)).tolist()
        for side, sign in (("below", 1), ("above", -1))
        for bound, is_certain in _find_lower_bounds(sign * target[:, index])
        if (fraction := np.mean(sign * ends[:, index] < bound))
        > (0 if is_certain else max_fraction)
    ]
    if violations:
        fraction, index, side, bound = max(violations)
        warnings.warn(
            f"{fraction:.2%} of the transported points are {side} {bound:g} in "
            f"{layout.describe_coordinate(index)}, where the target has none "
            f"({len({v[1] for v in violations})} of {layout.dim} coordinates cross a bound). Pass "
            "support=, such as numpyro.distributions.constraints.nonnegative.",
            FitWarning,
            stacklevel=3,
        )


def _find_lower_bounds(values: np.ndarray) -> list[tuple[float, bool]]:
    """Apparent lower bounds, each with whether a single point beyond it is an error."""
    minimum, (low, quartile) = values.min(), np.quantile(values, [0.05, 0.25])

    def is_edge(bound: float) -> bool:
        """Whether the density stays high up to the bound, where a tail would thin out."""
        return bool(low - bound <= quartile - low)

    # Zero bounds positive data and counts, and −1 a negated proportion.
    natural_bound = 0.0 if minimum >= 0 else -1.0 if minimum >= -1 and values.max() <= 0 else None
    if natural_bound is None:
        return [(float(minimum), False)] if is_edge(minimum) else []
    is_certain = len(values) >= MIN_EDGE_POINTS and (
        is_edge(natural_bound) or not np.any(values % 1)
    )
    if is_edge(natural_bound) or not is_edge(minimum):
        return [(natural_bound, is_certain)]
    return [(natural_bound, is_certain), (float(minimum), False)]
