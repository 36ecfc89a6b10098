"""The saved form of a learned bridge: a ZIP archive of one JSON header and plain arrays.

A schema maps each entry name to the field that it holds. Nested names are joined by dots, as in
`forward.guide.axes`. Entry names never change; a field is renamed on the right-hand side only.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.network import Network

FORMAT_NAME = "numpyro-sb bridge"
VERSION = 2
HEADER_ENTRY = "header.json"
DEFAULT_NETWORK = "perceptron"
CUSTOM_CODE = "yours"
# The fields that hold a user's function, and the argument of `load` that supplies it.
FUNCTION_ARGUMENTS = {"function": "reference", "diffusion": "diffusion"}

type Schema = dict[str, str | tuple[str, Schema]]

_DIFFUSION: Schema = {
    "rate": "rate",
    "mean": "mean",
    "sigma": "sigma",
    "speeds": "speeds",
    "horizon": "horizon",
}
_BRIDGE: Schema = {
    "reference": ("reference", _DIFFUSION),
    "layout": "layout",
    "marginal_error": "marginal_error",
    "reverse_error": "reverse_error",
}
_MEANS: Schema = {"source_mean": "source_mean", "target_mean": "target_mean"}
_MOMENTS: Schema = _MEANS | {"source_scale": "source_scale", "target_scale": "target_scale"}
_MIXTURE: Schema = {
    "log_weights": "log_weights",
    "means": "means",
    "spectra": "spectra",
    "axes": "axes",
}
_MIXTURE_POTENTIAL: Schema = _MIXTURE | {"remainder": ("remainder", _MIXTURE)}
_SUPPORT_MAP: Schema = {
    "lower": "lower",
    "upper": "upper",
    "minimum": "minimum",
    "maximum": "maximum",
    "is_integer": "is_integer",
    "transforms": "transforms",
    "layout": "layout",
    "unconstrained_shapes": "unconstrained_shapes",
}
_DYNAMICS: Schema = {
    "linear": ("linear", _DIFFUSION),
    "sign": "sign",
    "layout": "layout",
    "function": "function",
    "diffusion": "diffusion",
}
_BASE_DRIFT: Schema = _MOMENTS | {
    "variance": "variance",
    "gains": "gains",
    "axes": "axes",
    "floors": "floors",
}
_DRIFT_MODEL: Schema = {"guide": ("base_drift", _BASE_DRIFT), "network": "network"}
_FLOW_COORDINATES: Schema = _MOMENTS | {
    "ratio": "ratio",
    "basis": "basis",
    "inverse": "inverse",
    "axes": "axes",
    "spectrum": "spectrum",
    "correlations": "correlations",
    "path": "path",
}
SCHEMAS: dict[str, Schema] = {
    "mixture": {
        **_BRIDGE,
        **_MEANS,
        "forward": ("forward", _MIXTURE_POTENTIAL),
        "backward": ("backward", _MIXTURE_POTENTIAL),
    },
    "neural": {
        **_BRIDGE,
        "dynamics": ("dynamics", _DYNAMICS),
        "forward": ("forward", _DRIFT_MODEL),
        "backward": ("backward", _DRIFT_MODEL),
        "num_steps": "num_steps",
    },
    "flow": {
        **_BRIDGE,
        "frame": ("coordinates", _FLOW_COORDINATES),
        "network": "network",
        "sign": "sign",
        "has_gaussian_source": "has_gaussian_source",
    },
    "constrained": {
        **_BRIDGE,
        "unconstrained": "unconstrained",
        "source_map": ("source_map", _SUPPORT_MAP),
        "target_map": ("target_map", _SUPPORT_MAP),
        "has_shared_map": "has_shared_map",
    },
}


def iterate_entries(schema: Schema, prefix: str) -> Iterator[tuple[str, str, Schema | None]]:
    """Each entry's full name, its field, and the field's own schema if it is a record."""
    for entry, item in schema.items():
        field, nested = (item, None) if isinstance(item, str) else item
        yield prefix + entry, field, nested


def probe_network(network: Network, dim: int) -> Any:
    """One output, which identifies a network with the right shapes but different code."""
    return np.asarray(network(*put_on_device((np.cos(np.arange(dim)), 0.3))))
