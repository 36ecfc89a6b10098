"""The progress bar of an analysis that may take long."""

from typing import Any

from tqdm.auto import tqdm

_DELAY_SECONDS = 2.0


def make_progress_bar(description: str, total: int, unit: str, is_enabled: bool) -> Any:
    """A bar that appears only if the work lasts. `update(0)` refreshes its elapsed time."""
    return tqdm(
        desc=description,
        total=total,
        unit=unit,
        disable=not is_enabled,
        delay=_DELAY_SECONDS,
        miniters=0,
        smoothing=0,
    )
