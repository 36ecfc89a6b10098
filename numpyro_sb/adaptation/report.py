"""What warm-up found, and which of that makes the draws untrustworthy."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

DEFAULT_NUM_WARMUP = 1000
_MIN_NUM_WARMUP = 50
# Past this, a walker's part of the buffer spans too few autocorrelation times for ArviZ's ESS.
MAX_AUTOCORRELATION_TIME = 6.0
_MIN_RESOLUTION = 8.0


class SamplingWarning(UserWarning):
    """A run whose draws should not be trusted. `diagnose` says more.

    To stop such a run instead:

    >>> import warnings, numpyro_sb as sb
    >>> with warnings.catch_warnings():
    ...     warnings.simplefilter("error", sb.SamplingWarning)  # and run it here
    """


class WarmupReport(NamedTuple):
    num_warmup: Any
    evaluation_count: Any
    mode_count: Any
    is_search_complete: Any
    is_converged: Any
    is_proper: Any
    autocorrelation_time: Any
    non_finite_gradient_fraction: Any
    resolution: Any  # the narrowest marginal, in steps between the floats of the returned draws
    mode_labels: Any  # by component, padded

    @staticmethod
    def make_empty(max_components: int) -> WarmupReport:
        return WarmupReport._make(
            [*np.zeros(len(WarmupReport._fields) - 1), np.zeros(max_components, np.int32)]
        )

    def list_problems(self) -> Iterator[str]:
        setting = f"num_warmup={self.num_warmup:.0f}"
        if self.num_warmup < _MIN_NUM_WARMUP:
            yield (
                f"{setting} is too short to search for modes (minimum: {_MIN_NUM_WARMUP}). Use "
                f"{DEFAULT_NUM_WARMUP}."
            )
        if not self.is_converged:
            yield (
                f"The walkers were still drifting when warm-up ended. Increase {setting}, or "
                "reparameterize the model."
            )
        if not self.is_proper:
            yield (
                "The posterior looks improper: along some direction its density falls too slowly "
                "to have a finite integral. Give that parameter a proper prior."
            )
        if not self.is_search_complete:
            yield (
                "The search was still finding new modes when its budget ended, so some are "
                f"probably missing. Increase {setting}."
            )
        if not self.autocorrelation_time <= MAX_AUTOCORRELATION_TIME:
            yield (
                f"The autocorrelation time is {self.autocorrelation_time:.0f} draws at the longest "
                f"sweep allowed (limit: {MAX_AUTOCORRELATION_TIME:.0f}), so neither the draws nor "
                f"their ESS can be trusted. Increase {setting}, or reparameterize the model."
            )
        if self.resolution < _MIN_RESOLUTION:
            yield (
                f"A coordinate's standard deviation is {self.resolution:.1f} floating-point steps "
                f"(minimum: {_MIN_RESOLUTION:.0f}). Call numpyro.enable_x64(), or centre the "
                "parameter."
            )
