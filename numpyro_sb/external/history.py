"""The recent results of an external function, by which no point is evaluated twice."""

import hashlib
from collections import OrderedDict, deque

import numpy as np

_MAX_RESULTS, _MAX_HISTORY_NUMBERS, _BLOCK_ROWS = 2**16, 2**24, 1024
# A rounded draw gives inputs within this many floating-point steps of the evaluated ones.
_ROUNDING_STEPS = 32


def hash_row(row: np.ndarray) -> bytes:
    return hashlib.blake2b(row.tobytes(), digest_size=16).digest()


class ResultCache:
    """Outputs by the hash of their inputs. If bounded, the oldest are dropped."""

    def __init__(self, *, is_bounded: bool) -> None:
        self.is_bounded = is_bounded
        self.outputs: OrderedDict[bytes, np.ndarray] = OrderedDict()

    def add(self, key: bytes, outputs: np.ndarray) -> None:
        self.outputs[key] = outputs
        if self.is_bounded and len(self.outputs) > _MAX_RESULTS:
            self.outputs.popitem(last=False)


class History:
    """Evaluated points, which postprocessing finds again although its draws were rounded."""

    def __init__(self) -> None:
        self.resolution = float(np.finfo(np.float32).eps)  # of the draws
        self._blocks: deque[tuple[np.ndarray, np.ndarray]] = deque()
        self._number_count = 0

    def add(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        self._number_count += inputs.size
        last = self._blocks[0] if self._blocks else None
        if last and len(last[0]) < _BLOCK_ROWS and last[0].shape[1] == inputs.shape[1]:
            self._blocks.popleft()
            inputs, outputs = np.vstack([inputs, last[0]]), np.vstack([outputs, last[1]])
        self._blocks.appendleft((inputs, outputs))
        while self._number_count > _MAX_HISTORY_NUMBERS:
            self._number_count -= self._blocks.pop()[0].size

    def find_nearest(self, row: np.ndarray) -> np.ndarray | None:
        """The outputs at the nearest point that differs by rounding alone, the latest in a tie."""
        tolerance = (
            _ROUNDING_STEPS * self.resolution * (abs(row) + 0.01 * np.median(abs(row))) + 1e-300
        )
        best_distance, best_outputs = 1.0, None
        for inputs, outputs in self._blocks:
            if inputs.shape[1] != len(row):
                continue
            for index in np.flatnonzero(abs(inputs[:, 0] - row[0]) < tolerance[0]):
                if (distance := np.max(abs(inputs[index] - row) / tolerance)) < best_distance:
                    best_distance, best_outputs = distance, outputs[index]
        return best_outputs
