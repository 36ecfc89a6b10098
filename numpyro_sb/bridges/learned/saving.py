"""Write a learned bridge in the format of `file_format.py`."""

import json
import os
import secrets
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.learned import file_format
from numpyro_sb.bridges.learned.network import Network


def save_bridge(bridge: Any, path: str | os.PathLike[str]) -> None:
    """Write a temporary file beside `path`, and rename it once it is complete."""
    writer = _Writer()
    header = {
        "format": file_format.FORMAT_NAME,
        "version": file_format.VERSION,
        **writer.add_bridge(bridge, ""),
        "values": writer.values,
    }
    header_text = json.dumps(header, indent=1, default=_convert_label)
    final_path = Path(path).resolve()
    temporary_path = final_path.with_name(f".{final_path.name}.{secrets.token_hex(4)}.tmp")
    try:
        with open(temporary_path, "xb") as file:
            with zipfile.ZipFile(file, "w") as archive:
                archive.writestr(file_format.HEADER_ENTRY, header_text)
                for name, array in writer.arrays.items():
                    is_large = array.nbytes > 2**30
                    with archive.open(f"{name}.npy", "w", force_zip64=is_large) as entry:
                        np.save(entry, array, allow_pickle=False)
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, final_path)
    except OSError as error:
        if error.filename is None:
            raise
        # The temporary file's name would mean nothing to the caller.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        temporary_path.unlink(missing_ok=True)


@dataclass
class _Writer:
    """Collects the arrays and the JSON values of a bridge."""

    arrays: dict[str, np.ndarray] = field(default_factory=dict)
    values: dict[str, Any] = field(default_factory=dict)

    def add_bridge(self, bridge: Any, prefix: str) -> dict[str, Any]:
        """Add the bridge's entries, and return its description."""
        self._add_record(bridge, file_format.SCHEMAS[bridge.KIND], prefix, bridge.layout)
        layout = bridge.layout
        return {
            "kind": bridge.KIND,
            "layout": {"shapes": layout.shapes, "sites": layout.sites, "columns": layout.columns},
        }

    def _add_record(
        self, record: Any, schema: file_format.Schema, prefix: str, layout: PointLayout
    ) -> None:
        for name, field_name, nested in file_format.iterate_entries(schema, prefix):
            value = getattr(record, field_name)
            if field_name in file_format.FUNCTION_ARGUMENTS:
                self.values[name] = None if value is None else file_format.CUSTOM_CODE
            elif value is None or isinstance(value, PointLayout):
                continue
            elif nested is not None:
                self._add_record(value, nested, f"{name}.", layout)
            elif isinstance(value, Network):
                self._add_network(value, name, layout.dim)
            elif hasattr(value, "KIND"):
                self.values[name] = self.add_bridge(value, f"{name}.")
            elif isinstance(value, bool | int | str | tuple):
                self.values[name] = value
            else:
                self.arrays[name] = np.asarray(value)

    def _add_network(self, network: Network, name: str, dim: int) -> None:
        from numpyro_sb.bridges.learned.perceptron import Perceptron

        for index, array in enumerate(network.arrays):
            self.arrays[f"{name}.{index}"] = _convert_to_standard_dtype(array)
        if type(network.module) is Perceptron:
            self.values[name] = file_format.DEFAULT_NETWORK
        else:
            self.values[name] = file_format.CUSTOM_CODE
            self.arrays[f"{name}.probe"] = file_format.probe_network(network, dim)


def _convert_to_standard_dtype(array: Array) -> np.ndarray:
    """The same values in a dtype that the NPY format can name."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        return np.asarray(jax.random.key_data(array))
    # float32 holds every value of bfloat16, and of the 8-bit and 4-bit types, exactly.
    is_standard = np.dtype(array.dtype).type.__module__ == "numpy"
    return np.asarray(array) if is_standard else np.asarray(array).astype(np.float32)


def _convert_label(label: Any) -> Any:
    if isinstance(label, np.integer | np.floating | np.bool_):
        return label.item()
    raise TypeError(f"only strings and numbers can be saved as column labels; got {label!r}")
