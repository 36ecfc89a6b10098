"""Whether two runs saw the same data, however their models name, split or order it."""

from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from numpyro_sb.infer.posterior import Posterior

# One run may have had its data rounded to float32.
_RELATIVE_TOLERANCE = 2 * float(np.finfo(np.float32).eps)


class Observations(NamedTuple):
    values: dict[str, np.ndarray]  # by site, sorted, without masked entries
    factor_sizes: dict[str, int]  # the rows of terms whose data cannot be read

    @staticmethod
    def from_posterior(posterior: Posterior, prior_factors: Collection[str]) -> Observations:
        draw, values, factor_sizes = posterior.first_draw, {}, {}
        for name, mask in draw.masks.items():
            # An observed value that depends on a latent, such as a residual, is not data.
            if name in draw.observed and not posterior.latent_dependence.observed[name]:
                rows = draw.observed[name]
                if not mask.all():
                    rows = np.broadcast_to(rows, mask.shape + rows.shape[mask.ndim :])[mask]
                values[name] = np.sort(rows[np.isfinite(rows)], None).astype(float)
            elif name not in prior_factors and posterior.latent_dependence.log_likelihoods[name]:
                factor_sizes[name] = int(mask.sum())
        return Observations(values, factor_sizes)

    def pool_values(self) -> np.ndarray:
        return np.sort(np.concatenate([[], *self.values.values()]))


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and np.allclose(first, second, _RELATIVE_TOLERANCE, 0)


def _holds_rest_in_factors(part: Observations, whole: Observations) -> bool:
    """Whether `part` has factors in place of some of `whole`'s data, as censoring is written."""
    own, other = part.pool_values(), whole.pool_values()
    sizes = [size for name, size in part.factor_sizes.items() if name not in whole.factor_sizes]
    if not sizes or not own.size:
        return bool(sizes)
    if sum(sizes) != other.size - own.size:
        return False
    return bool(np.isin(own.astype(np.float32), other.astype(np.float32)).all())


def describe_difference(first: Observations, second: Observations) -> str | None:
    """How their data differ, by site; None if they do not, as far as can be seen."""
    for name, size in first.factor_sizes.items():
        if second.factor_sizes.get(name, size) != size:
            return f"site '{name}' has {size} rows against {second.factor_sizes[name]}"
    if (
        _are_equal(first.pool_values(), second.pool_values())
        or _holds_rest_in_factors(first, second)
        or _holds_rest_in_factors(second, first)
    ):
        return None

    def describe_unmatched(own: Observations, other: Observations) -> str:
        parts = [
            f"site '{name}' has {x.size} values" + (f" of mean {x.mean():.6g}" if x.size else "")
            for name, x in own.values.items()
            if not any(_are_equal(x, each) for each in other.values.values())
        ]
        return " and ".join(parts) or "there is no further observed site"

    return (
        f"in the first, {describe_unmatched(first, second)}; in the second, "
        f"{describe_unmatched(second, first)}"
    )
