"""An append-only file of a function's results, from which a run with the same seed is replayed.

Format version 1, all little-endian: the 16 bytes of `_SIGNATURE` and a uint32 version, and then
records. A record is two uint32 counts, that many float64 inputs and outputs, and the CRC-32 of all
of these.
"""

import os
import struct
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

_SIGNATURE, _VERSION = b"numpyro_sb calls", 1
_WORD, _COUNTS = struct.Struct("<I"), struct.Struct("<II")
_HEADER = _SIGNATURE + _WORD.pack(_VERSION)


class Checkpoint:
    """Nothing is ever overwritten but a last record that an interrupted write left incomplete."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).absolute()

    def _check_header(self, contents: bytes) -> None:
        if _HEADER.startswith(contents[: len(_HEADER)]):
            return
        if not contents.startswith(_SIGNATURE) or len(contents) < len(_HEADER):
            raise ValueError(
                f"checkpoint={str(self.path)!r} exists and is not a checkpoint. Give another path."
            )
        (version,) = _WORD.unpack_from(contents, len(_SIGNATURE))
        raise ValueError(
            f"checkpoint={str(self.path)!r} has format version {version}, but this release reads "
            f"version {_VERSION}. Upgrade numpyro_sb."
        )

    def read_records(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The inputs and outputs of each call. Read them all before `append_record`."""
        self.path.touch()  # A path that cannot be written must fail before any call is made.
        contents = self.path.read_bytes()
        self._check_header(contents)
        if len(contents) < len(_HEADER):
            self.path.write_bytes(_HEADER)
        start = len(_HEADER)
        while start + _COUNTS.size <= len(contents):
            input_count, output_count = _COUNTS.unpack_from(contents, start)
            end = start + _COUNTS.size + 8 * (input_count + output_count)
            if contents[end : end + _WORD.size] != _WORD.pack(zlib.crc32(contents[start:end])):
                if end + _WORD.size < len(contents) and any(contents[start:]):
                    raise ValueError(
                        f"checkpoint={str(self.path)!r} is corrupt at byte {start:,}. Truncate it "
                        "to that size to keep the calls before it, or give another path."
                    )
                break
            numbers = np.frombuffer(contents[start + _COUNTS.size : end], "<f8")
            start = end + _WORD.size
            yield numbers[:input_count], numbers[input_count:]
        if start < len(contents):
            os.truncate(self.path, start)

    def append_record(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        record = _COUNTS.pack(inputs.size, outputs.size)
        record += np.concatenate([inputs, outputs], dtype="<f8").tobytes()
        size = self.path.stat().st_size
        try:
            with self.path.open("ab") as file:
                file.write(record + _WORD.pack(zlib.crc32(record)))
        except BaseException:
            os.truncate(self.path, size)
            raise
