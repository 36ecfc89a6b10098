"""Detect overfitting from the loss on held-out examples."""

from collections.abc import Callable
from typing import Any

import numpy as np

CHECK_GROWTH = 1.4  # The ratio between the update counts of consecutive checks.
MIN_STANDARD_ERRORS = 3.0
MAX_OVERFIT_CHECKS = 2
MIN_PROGRESS = 0.05  # The held-out loss can rise briefly before a network finds any structure.


class EarlyStopping:
    """Stops a fit whose held-out loss has risen from its minimum while its training loss fell.

    The noise of a high learning rate raises both losses, and so does not stop it.
    `evaluate(parameters, is_held_out)` returns the losses of fixed, independent batches.
    """

    def __init__(
        self, evaluate: Callable[[Any, bool], np.ndarray], parameters: Any, update_count: int
    ) -> None:
        self.best_update, self.has_stopped = 0, False
        self._evaluate, self._update_count = evaluate, update_count
        self._best_parameters, self._best_losses = parameters, evaluate(parameters, True)
        self._last_check, self._overfit_count = 0, 0

    def record(self, update: int, parameters: Any) -> bool:
        """Check the parameters after `update` updates, if a check is due. True means stop."""
        is_last = update == self._update_count
        if update < CHECK_GROWTH * self._last_check and not is_last:
            return False
        self._last_check, losses = update, self._evaluate(parameters, True)
        if losses.mean() < self._best_losses.mean():
            self.best_update, self._best_parameters, self._best_losses = update, parameters, losses
        is_overfit = _is_significant(losses - self._best_losses) and _is_significant(
            self._evaluate(self._best_parameters, False) - self._evaluate(parameters, False)
        )
        self._overfit_count = self._overfit_count + 1 if is_overfit else 0
        is_persistent = self._overfit_count >= (1 if is_last else MAX_OVERFIT_CHECKS)
        self.has_stopped = is_persistent and update >= MIN_PROGRESS * self._update_count
        return self.has_stopped


def _is_significant(differences: np.ndarray) -> bool:
    """Whether the mean of the paired differences is positive beyond its noise."""
    standard_error = differences.std(ddof=1) / np.sqrt(len(differences))
    return bool(differences.mean() > MIN_STANDARD_ERRORS * standard_error)
