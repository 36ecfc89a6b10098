"""Arrays by site as xarray datasets, under names that netCDF and ArviZ accept."""

import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

SAMPLE_AXES = "chain", "draw"
# netCDF allows 256 bytes. The rest is left for suffixes.
_MAX_NAME_BYTES = 200


def _sanitize_name(name: str) -> str:
    """A netCDF name has no "/", control character or trailing space, and starts with a letter."""
    name = unicodedata.normalize("NFC", name).replace("/", ".")
    name = name.encode(errors="replace")[:_MAX_NAME_BYTES].decode(errors="ignore")
    name = re.sub(r"[\x00-\x1f\x7f]| \Z", "_", name)
    return name if re.match(r"[A-Za-z0-9_\x80-\U0010ffff]", name) else f"_{name}"


class DatasetBuilder:
    """Gives each site and axis one name in every group, distinct from all other names.

    Args:
        site_names: every variable of every group.
        coords: by axis, its labels.
    """

    def __init__(self, site_names: Iterable[str], coords: Mapping[str, Any]) -> None:
        self._coords = coords
        self._names: dict[tuple[Any, ...], str] = {}
        self._used_names: set[str] = set(SAMPLE_AXES)
        # A name that is valid as it stands is not given away to an altered one.
        for name in sorted(site_names, key=lambda name: (_sanitize_name(name) != name, name)):
            self._assign_name(name, "site")

    def _assign_name(self, name: str, *role: Any) -> str:
        if (key := (name, *role)) not in self._names:
            base = unique = _sanitize_name(name)
            suffix = 0
            while unique in self._used_names:
                suffix += 1
                unique = f"{base}_{suffix}"
            self._names[key] = unique
            self._used_names.add(unique)
        return self._names[key]

    def build_dataset(
        self,
        arrays: Mapping[str, np.ndarray],
        axis_names: Mapping[str, Sequence[str | None]],
        *,
        has_sample_axes: bool,
    ) -> Any:
        """`axis_names` gives, by site, the names of its leading axes, with None for a default."""
        import xarray

        leading = SAMPLE_AXES if has_sample_axes else ()
        variables, labels = {}, {}
        for site, array in arrays.items():
            name, given = self._assign_name(site, "site"), axis_names.get(site, ())
            axes, originals = list(leading), list(leading)
            for index, size in enumerate(array.shape[len(leading) :]):
                axis = (given[index] if index < len(given) else None) or f"{name}_dim_{index}"
                # xarray needs another name for an axis that is repeated, or has another length.
                axes.append(self._assign_name(axis, originals[len(leading) :].count(axis), size))
                originals.append(axis)
            for axis, original, size in zip(axes, originals, array.shape, strict=True):
                own = np.asarray(self._coords.get(axis, self._coords.get(original, range(size))))
                if own.shape != (size,):
                    raise ValueError(
                        f"`coords` gives the axis {original!r} labels of shape {own.shape}, but "
                        f"site {site!r} has {size} entries along it."
                    )
                labels[axis] = own
            variables[name] = axes, array, {} if name == site else {"site": repr(site)}
        return xarray.Dataset(variables, labels, {"inference_library": "numpyro_sb"})
