"""ArviZ's statistics by coordinate, for draws of any pytree."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import numpy as np
from scipy.special import chdtri

# The customary limit: chains may truly differ by this much and still count as converged.
_TOLERATED_R_HAT = 1.01
# What chance is allowed: one false alarm in 100 runs in which every other draw is effective.
_FALSE_ALARM_RATE, _AUTOCORRELATION_TIME = 0.01, 2.0


def flatten_by_name(draws: Any) -> dict[str, np.ndarray]:
    """Leaves as NumPy arrays, named by their path. A bare array is named x."""
    arrays: dict[str, np.ndarray] = {}
    for path, leaf in jax.tree.leaves_with_path(draws):
        name = jax.tree_util.keystr(path, simple=True, separator=".") if path else "x"
        while name in arrays:  # as for {"a.b": ..., "a": {"b": ...}}
            name += "_"
        arrays[name] = np.asarray(leaf)
    return arrays


class Coordinates(NamedTuple):
    """Draws as (chain, draw, coordinate), with a label and a site for each coordinate."""

    values: np.ndarray
    labels: np.ndarray
    sites: np.ndarray

    @staticmethod
    def from_sites(draws: dict[str, np.ndarray]) -> Coordinates:
        cells = [(name, index) for name, x in draws.items() for index in np.ndindex(x.shape[2:])]
        values = np.concatenate([x.reshape(*x.shape[:2], -1) for x in draws.values()], -1)
        labels = [name + (str(list(index)) if index else "") for name, index in cells]
        return Coordinates(values, np.array(labels), np.array([name for name, _ in cells]))

    def find_varying(self) -> np.ndarray:
        """Not the entries that a constraint fixes, such as a correlation matrix's diagonal."""
        low, high = self.values.min((0, 1)), self.values.max((0, 1))
        return ~(high - low <= 4 * np.finfo(self.values.dtype).eps * np.abs(high))

    def take(self, indices: np.ndarray) -> Coordinates:
        return Coordinates(*(array[..., indices] for array in self))


def compute_statistic(name: str, values: np.ndarray, **options: Any) -> np.ndarray:
    """ArviZ's `ess`, `mcse` or `rhat` of (chain, draw, coordinate). A single chain is split."""
    from arviz_stats.base import array_stats

    if len(values) == 1:
        values = values[0, : values.shape[1] // 2 * 2].reshape(2, -1, values.shape[2])
    with np.errstate(all="ignore"):
        return getattr(array_stats, name)(np.moveaxis(values, -1, 0).astype(float), **options)


def summarize_coordinates(values: np.ndarray) -> dict[str, np.ndarray]:
    return {
        "mean": values.mean((0, 1), dtype=float),
        "sd": values.std((0, 1), dtype=float),
        "mcse_mean": compute_statistic("mcse", values, method="mean"),
        "ess_bulk": compute_statistic("ess", values, method="bulk"),
        "ess_tail": compute_statistic("ess", values, method="tail", prob=(0.05, 0.95)),
        "r_hat": compute_statistic("rhat", values),
    }


def tabulate_by_group(groups: Mapping[Any, Coordinates], level_name: str) -> Any:
    """A pandas table of the mean, sd and quantiles, indexed by group and coordinate."""
    import pandas

    def tabulate_draws(draws: Coordinates) -> Any:
        values = draws.values.reshape(-1, len(draws.labels)).astype(float)
        quantiles = np.quantile(values, [0.05, 0.5, 0.95], axis=0)
        columns = {"mean": values.mean(0), "sd": values.std(0)}
        columns |= dict(zip(("q05", "median", "q95"), quantiles, strict=True))
        return pandas.DataFrame(columns, draws.labels)

    tables = {name: tabulate_draws(draws) for name, draws in groups.items()}
    return pandas.concat(tables, names=[level_name, "coordinate"])


def compute_r_hat_limit(num_chains: int, num_draws: int, num_coordinates: int) -> float:
    """The most that the largest R-hat of a converged run should be.

    For m half chains of n draws with autocorrelation time τ, chance alone adds
    (τ χ²ₘ₋₁ / (m - 1) - 1) / n to R-hat². ArviZ takes the larger of two R-hats for each coordinate,
    and the false alarms are shared among all of them. τ is fixed because chains that disagree
    inflate its estimate, which would excuse them.
    """
    halves = 2 * max(num_chains, 2)  # `compute_statistic` splits a single chain in two
    length = num_chains * num_draws / halves
    chi_square = chdtri(halves - 1, _FALSE_ALARM_RATE / (2 * num_coordinates))
    chance = (_AUTOCORRELATION_TIME * chi_square / (halves - 1) - 1) / length
    return float(np.sqrt(_TOLERATED_R_HAT**2 + chance))
