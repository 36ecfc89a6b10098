"""Read a learned bridge in the format of `file_format.py`, from a file that may be damaged."""

import dataclasses
import io
import json
import math
import os
import zipfile
from typing import Any, BinaryIO, get_args, get_type_hints

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.bridges.layout import PointLayout
from numpyro_sb.bridges.learned import file_format
from numpyro_sb.bridges.learned.base import LearnedBridge
from numpyro_sb.bridges.learned.constrained import ConstrainedBridge
from numpyro_sb.bridges.learned.dynamics import Coefficient
from numpyro_sb.bridges.learned.flow import FlowBridge
from numpyro_sb.bridges.learned.host import put_on_device
from numpyro_sb.bridges.learned.mixture import MixtureBridge
from numpyro_sb.bridges.learned.network import Network
from numpyro_sb.bridges.learned.neural import NeuralBridge

BRIDGE_CLASSES = {
    cls.KIND: cls for cls in (MixtureBridge, NeuralBridge, FlowBridge, ConstrainedBridge)
}


class _IncompatibleError(Exception):
    """The file is intact, but cannot be loaded by this release or with these arguments."""


def load(
    path: str | os.PathLike[str],
    *,
    network: Any = None,
    reference: Coefficient | None = None,
    diffusion: Coefficient | None = None,
) -> LearnedBridge:
    """Read a bridge that `LearnedBridge.save` wrote. No code in the file is ever run.

    The numbers are restored exactly, in JAX's current default precision. Code is not saved, so
    pass again any custom code that the bridge was trained with. Nothing is decompressed, so the
    arrays take no more memory than the file's size suggests.

    Args:
        network: a module with the structure of the trained one. Its arrays are replaced.
        reference, diffusion: the functions that were value to `learn` or `learn_conditioned`.

    Raises:
        ValueError: if the file is damaged, is from a newer release, or needs one of the above.

    >>> import jax, os, tempfile
    >>> import numpy as np
    >>> from numpyro_sb import bridges
    >>> source, target = np.random.default_rng(0).normal(size=(2, 1000))
    >>> bridge = bridges.learn(jax.random.key(0), source, target, num_components=1)
    >>> with tempfile.TemporaryDirectory() as directory:
    ...     bridge.save(os.path.join(directory, "bridge.zip"))
    ...     copy = bridges.load(os.path.join(directory, "bridge.zip"))
    >>> bool(copy.drift(0.5, 0.5) == bridge.drift(0.5, 0.5))
    True
    """
    custom_code = {"network": network, "reference": reference, "diffusion": diffusion}
    with open(path, "rb") as file:
        try:
            return _read_bridge(file, custom_code)
        except _IncompatibleError as error:
            raise ValueError(f"{path} {error}") from None
        except ImportError, MemoryError:
            raise
        except Exception as error:
            # The parsers of ZIP, JSON and NPY document no complete list of their exceptions.
            cause = f"{type(error).__name__}: {error}"
            raise ValueError(f"{path} is damaged, or is not a saved bridge ({cause})") from error


def _read_bridge(file: BinaryIO, custom_code: dict[str, Any]) -> LearnedBridge:
    file = file if file.seekable() else io.BytesIO(file.read())
    file_size = file.seek(0, os.SEEK_END)
    with zipfile.ZipFile(file) as archive:
        _check_entry_sizes(archive, file_size)
        header = json.loads(archive.read(file_format.HEADER_ENTRY))
        _check_header(header, custom_code)
        unread = set(archive.namelist()) - {file_format.HEADER_ENTRY}
        bridge = _Reader(archive, unread, header["values"], custom_code).read_bridge(header, "")
    if unread:
        raise ValueError(f"unexpected entries {sorted(unread)!r:.200}")
    point = jax.ShapeDtypeStruct((bridge.layout.dim,), bridge.horizon.dtype)
    for direction in (bridge, bridge.reverse()):
        jax.eval_shape(type(bridge)._check_shapes, direction, point)
    return bridge


def _check_entry_sizes(archive: zipfile.ZipFile, file_size: int) -> None:
    """Raise if the entries could expand beyond the file, by compression or by overlapping."""
    for entry in archive.infolist():
        if entry.compress_type != zipfile.ZIP_STORED:
            raise ValueError(
                f"entry {entry.filename!r} is compressed, with {entry.file_size:,} bytes unpacked; "
                "save() writes uncompressed entries, and load() reads no others"
            )
    total_size = sum(max(entry.file_size, entry.compress_size) for entry in archive.infolist())
    if total_size > file_size:
        raise ValueError(f"its entries declare {total_size:,} bytes in a file of {file_size:,}")


def _check_header(header: dict[str, Any], custom_code: dict[str, Any]) -> None:
    if header["format"] != file_format.FORMAT_NAME or header["version"] < 1:
        raise ValueError(f"unknown format {header['format']!r:.60}, version {header['version']}")
    if header["version"] > file_format.VERSION:
        raise _IncompatibleError(
            f"has format version {header['version']}, but this release reads up to "
            f"{file_format.VERSION}; upgrade numpyro-sb"
        )
    required = {
        file_format.FUNCTION_ARGUMENTS.get(name.rpartition(".")[2], "network")
        for name, value in header["values"].items()
        if value == file_format.CUSTOM_CODE
    }
    for name, value in custom_code.items():
        if value is None and name in required:
            raise _IncompatibleError(
                f"was trained with a custom {name}, and code is not saved: pass {name}= to load()"
            )
        if value is not None and name not in required:
            raise _IncompatibleError(
                f"was saved without a custom {name}, but load() received {name}={value!r:.60}. "
                f"Pass {name}=None."
            )
        if value is not None and not callable(value):
            raise _IncompatibleError(f"needs a callable as {name}; got {value!r:.60}")


@dataclasses.dataclass(frozen=True)
class _Reader:
    """Rebuilds the fields that a schema lists, and removes their entries from `unread`."""

    archive: zipfile.ZipFile
    unread: set[str]
    values: dict[str, Any]
    custom_code: dict[str, Any]

    def read_bridge(self, description: dict[str, Any], prefix: str) -> Any:
        kind, saved = description["kind"], description["layout"]
        layout = PointLayout(
            *(_convert_lists(saved[key]) for key in ("shapes", "sites", "columns"))
        )
        return self._read_record(BRIDGE_CLASSES[kind], file_format.SCHEMAS[kind], prefix, layout)

    def _read_record(
        self, cls: Any, schema: file_format.Schema, prefix: str, layout: PointLayout
    ) -> Any:
        hints, fields = get_type_hints(cls), {}
        for name, field, nested in file_format.iterate_entries(schema, prefix):
            hint = hints[field]
            if field in file_format.FUNCTION_ARGUMENTS:
                value = self.custom_code[file_format.FUNCTION_ARGUMENTS[field]]
            elif nested is not None:
                record_class, *is_optional = get_args(hint) or [hint]
                is_absent = is_optional and not any(n.startswith(f"{name}.") for n in self.unread)
                arguments = (record_class, nested, f"{name}.", layout)
                value = None if is_absent else self._read_record(*arguments)
            elif hint is PointLayout:
                value = layout
            elif hint is Network:
                value = self._read_network(name)
            elif hint is LearnedBridge:
                value = self.read_bridge(self.values[name], f"{name}.")
            elif Array in (hint, *get_args(hint)):
                value = put_on_device(self._read_array(name))
            else:
                value = hint(_convert_lists(self.values[name]))
            fields[field] = value
        return cls(**fields)

    def _read_array(self, name: str) -> np.ndarray:
        self.unread.remove(f"{name}.npy")
        content = self.archive.read(f"{name}.npy")  # Reading a whole entry checks its CRC.
        stream, npy = io.BytesIO(content), np.lib.format
        is_first_version = npy.read_magic(stream) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        shape, _, dtype = read_header(stream)
        # NumPy allocates what the header declares before it reads the data.
        if math.prod(shape) * max(dtype.itemsize, 1) != len(content) - stream.tell():
            raise ValueError(f"{name} declares shape {shape}, but has {len(content):,} bytes")
        return np.load(io.BytesIO(content), allow_pickle=False)

    def _read_network(self, name: str) -> Network:
        saved: list[np.ndarray] = []
        while f"{name}.{len(saved)}.npy" in self.unread:
            saved.append(self._read_array(f"{name}.{len(saved)}"))
        if self.values[name] == file_format.DEFAULT_NETWORK:
            from numpyro_sb.bridges.learned.perceptron import Perceptron

            arrays, layer_count = put_on_device(tuple(saved)), len(saved) // 2
            return Network.from_module(Perceptron(arrays[:layer_count], arrays[layer_count:]))
        template = Network.from_module(self.custom_code["network"])
        arrays = tuple(map(_restore_dtype, saved, template.arrays, strict=False))
        is_same_count = len(saved) == len(template.arrays)
        if not is_same_count or _list_shapes(arrays) != _list_shapes(template.arrays):
            raise _IncompatibleError(
                f"holds arrays of shapes {_list_shapes(saved)}, but network has "
                f"{_list_shapes(template.arrays)}"
            )
        network = dataclasses.replace(template, arrays=arrays)
        expected = self._read_array(f"{name}.probe")
        error = np.abs(file_format.probe_network(network, len(expected)) - expected).max()
        if error > 1e-2 * np.abs(expected).max() + 1e-6:
            raise _IncompatibleError(
                "was trained with another network: the same arrays give different outputs"
            )
        return network


def _restore_dtype(saved: np.ndarray, template: Array) -> Array:
    if jnp.issubdtype(template.dtype, jax.dtypes.prng_key):
        return jax.random.wrap_key_data(jnp.asarray(saved), impl=jax.random.key_impl(template))
    # Version 1 stored bfloat16 as untyped bytes.
    return jnp.asarray(
        saved.view(template.dtype) if saved.dtype.kind == "V" else saved, template.dtype
    )


def _list_shapes(arrays: Any) -> list[tuple[int, ...]]:
    return [array.shape for array in arrays]


def _convert_lists(value: Any) -> Any:
    """JSON's nested lists as tuples, which are hashable."""
    return tuple(map(_convert_lists, value)) if isinstance(value, list) else value
