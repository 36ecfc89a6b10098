"""What all learned bridges share: the errors of their fit, and `save`."""

import os
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from jax import Array

from numpyro_sb.bridges.base import Bridge
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.saving import save_bridge


class FitWarning(UserWarning):
    """A trained bridge misses its target by more than sampling noise, or leaves its range.

    >>> import warnings
    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).normal(size=(2, 1000))
    >>> with warnings.catch_warnings(record=True, action="always") as caught:
    ...     bridge = bridges.learn(jax.random.key(0), source, np.sign(target), num_components=1)
    >>> any(warning.category is bridges.FitWarning for warning in caught)
    True
    """


@dataclass(frozen=True, eq=False)
class LearnedBridge(Bridge):
    """A `Bridge` that was trained, and so is approximate. It knows drifts, not potentials.

    `marginal_error` is how far the transported source is from the target: the largest
    1-Wasserstein distance along the axes and 16 random directions, in the target's standard
    deviations. Sampling noise alone gives about 0.03. `reverse_error` is the same for the reversal.

    >>> import jax
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).normal(size=(2, 1000))
    >>> bridge = bridges.learn(jax.random.key(0), source, target + 3, num_components=1)
    >>> bool(bridge.marginal_error < 0.1)
    True
    """

    KIND: ClassVar[str]  # Selects the schema in `file_format.py`.

    marginal_error: Array
    reverse_error: Array

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the bridge for `load`. If this fails, a file already at `path` is unchanged."""
        save_bridge(self, path)

    def _check_shapes(self, x: Array) -> None:
        """Raise, when traced at a flat point, if the fields' shapes are inconsistent."""
        if self._drift_at(x, self.horizon).shape != x.shape:
            raise ValueError(f"the drift does not have the shape of a point, {x.shape}")

    def _log_potentials_at(self, x: Array, t: Array) -> tuple[Array, Array]:
        raise TypeError("a learned bridge knows its drifts, but not its potentials")

    def _get_reversed_fields(self) -> dict:
        return {
            "reference": self.reference.reverse(),
            "marginal_error": self.reverse_error,
            "reverse_error": self.marginal_error,
        }

    def _compute_variance_fractions(self, t: Array) -> tuple[Array, Array, Array]:
        """The fractions of the reference's variance before and after t, and their derivative."""
        before, after = (part.spread[0] for part in self.reference.split_transition(t))
        total = before + after
        return before / total, after / total, self.reference.get_speed(t) / total


def make_unmeasured_errors() -> tuple[Array, Array]:
    """The two errors of a bridge whose fit has not been measured yet."""
    return put_on_device((np.nan, np.nan))
