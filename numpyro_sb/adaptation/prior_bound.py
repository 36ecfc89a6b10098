"""The log prior below which an external function is not called."""

import dataclasses

import numpy as np

# The bound lies this many nats, and one more per coordinate, below the log prior of the bulk.
_MARGIN = 40.0


@dataclasses.dataclass
class PriorBound:
    """It only falls, and follows the posterior however far into the prior's tail that lies."""

    margin: float = _MARGIN
    min_log_prior: float = -np.inf
    best_log_density: float = -np.inf

    def _lower_to(self, log_prior: float) -> None:
        self.min_log_prior = np.fmin(self.min_log_prior, log_prior - self.margin)

    def start_from(self, log_priors: np.ndarray, dim: int) -> None:
        """`log_priors` are those of the start points, many of which are far out on purpose."""
        finite = log_priors[np.isfinite(log_priors)]
        self.min_log_prior, self.margin = np.inf, _MARGIN + dim
        self._lower_to(np.quantile(finite, 0.75) if finite.size else -np.inf)

    def follow_best(self, log_densities: np.ndarray, log_priors: np.ndarray) -> None:
        if log_densities.max(initial=-np.inf) > self.best_log_density:
            self.best_log_density = log_densities.max()
            self._lower_to(log_priors[log_densities.argmax()])

    def cover_draws(self, log_priors: np.ndarray) -> None:
        """`log_priors` are those of draws from the posterior."""
        if (finite := log_priors[np.isfinite(log_priors)]).size:
            low, middle = np.quantile(finite, [0.05, 0.5])
            self._lower_to(middle - 4 * (middle - low))
