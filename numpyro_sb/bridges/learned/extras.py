"""The libraries of the `learn` extra, loaded on first use."""

import importlib
from typing import Any


def import_extra(name: str) -> Any:
    """Import Equinox, Optax or Diffrax, or raise an `ImportError` that names the extra."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise ImportError(
            f"learned bridges need {name}, which comes with the `learn` extra: "
            'pip install "numpyro-sb[learn]"'
        ) from error
