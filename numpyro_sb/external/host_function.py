"""The host's side of an external function: its pool, its results and its errors."""

import itertools
import os
import threading
from collections.abc import Callable, Iterator
from enum import Enum, auto
from typing import Any

import numpy as np

from numpyro_sb.external.calls import Caller, Signature
from numpyro_sb.external.checkpoint import Checkpoint
from numpyro_sb.external.history import History, ResultCache, hash_row

# Where concurrent.futures, multiprocessing, mpi4py and schwimmbad keep a pool's size.
_POOL_SIZE_ATTRIBUTES = "_max_workers", "_processes", "num_workers", "size"
# A vectorized function is taken to evaluate this many points in about the time of one.
_VECTOR_LENGTH = 8
_SERIAL_NUMBERS = itertools.count()


class Purpose(Enum):
    DIRECT = auto()  # outside this library's programs, where nothing is cached or deferred
    DENSITY = auto()
    POSTPROCESSING = auto()


def _count_workers(pool: Any) -> int:
    if pool is None:
        return 1
    sizes = (getattr(pool, name, None) for name in _POOL_SIZE_ATTRIBUTES)
    return next((size for size in sizes if isinstance(size, int)), os.process_cpu_count()) or 1


class HostFunction:
    """Evaluates batches of rows. A row with a NaN or an infinity gives NaN, without a call."""

    def __init__(
        self,
        fn: Callable[..., Any],
        returns_gradient: bool,
        vectorized: bool,
        pool: Any,
        checkpoint: str | os.PathLike[str] | None,
    ) -> None:
        self.fn, self.returns_gradient, self.vectorized = fn, returns_gradient, vectorized
        self.pool, self.call_count, self.defers_errors = pool, 0, False
        self._checkpoint = None if checkpoint is None else Checkpoint(checkpoint)
        self._cache, self._history = ResultCache(is_bounded=checkpoint is None), History()
        self._lock, self._serial_number = threading.RLock(), next(_SERIAL_NUMBERS)
        self._error: BaseException | None = None
        self._signatures: dict[int, Signature] = {}
        self._unverified_record: tuple[np.ndarray, np.ndarray] | None = None
        self._best_record: tuple[np.ndarray, np.ndarray] | None = None
        for inputs, outputs in self._checkpoint.read_records() if self._checkpoint else ():
            self._store_result(inputs, outputs)

    def __repr__(self) -> str:
        """Programs are compared by their text, so it differs between any two functions."""
        return f"HostFunction({self._serial_number})"

    def __reduce__(self) -> tuple[Any, ...]:
        """A pool, and the right to write the checkpoint, belong to one process."""
        return HostFunction, (self.fn, self.returns_gradient, self.vectorized, None, None)

    def start_run(self, *, defers_errors: bool, resolution: float) -> None:
        """The function may have changed since its results were stored.

        `resolution` is the machine epsilon of the type in which the run returns its draws.
        """
        with self._lock:
            self._history.resolution = resolution
            self.defers_errors, self._error = defers_errors, None
            if self._checkpoint:
                self._unverified_record = self._best_record
            else:
                self._cache.outputs.clear()

    def raise_deferred_error(self) -> None:
        if (error := self._error) is not None:
            self._error = None
            raise error

    @property
    def has_failed(self) -> bool:
        return self._error is not None

    def _store_result(self, inputs: np.ndarray, outputs: np.ndarray) -> None:
        self._cache.add(hash_row(inputs), outputs)
        if outputs[0] > (self._best_record[1][0] if self._best_record else -np.inf):
            self._best_record = inputs, outputs

    def _call_on_rows(self, caller: Caller, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The outputs of each row, as they arrive."""
        chunk_count = min(len(rows), _count_workers(self.pool)) if self.vectorized else len(rows)
        chunks = np.array_split(rows, chunk_count) if len(rows) else []
        for outputs in (map if self.pool is None else self.pool.map)(caller, chunks):
            self.call_count += len(outputs)
            yield from outputs

    def _verify_checkpoint(self, caller: Caller) -> None:
        if not (self._checkpoint and self._unverified_record):
            return
        inputs, expected = self._unverified_record
        if inputs.size == caller.signature.size:
            (actual,) = self._call_on_rows(caller, inputs[None])
            if actual.shape == expected.shape and np.isclose(actual[0], expected[0], 1e-9, 1e-9):
                self._unverified_record = None
                return
        raise ValueError(
            f"checkpoint={str(self._checkpoint.path)!r} holds the value {expected[0]!r} at "
            f"{inputs}, which this function does not reproduce. If the function, its arguments or "
            "its data have changed, give another path."
        )

    def _evaluate_with_cache(self, caller: Caller, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            self._verify_checkpoint(caller)
            keys = [hash_row(row) for row in rows]
            found = {key: self._cache.outputs[key] for key in keys if key in self._cache.outputs}
        missing = {key: row for key, row in zip(keys, rows, strict=True) if key not in found}
        results = self._call_on_rows(caller, np.array(list(missing.values())))
        for (key, row), outputs in zip(missing.items(), results, strict=True):
            found[key] = outputs
            with self._lock:
                if self._checkpoint:
                    self._checkpoint.append_record(row, outputs)
                self._store_result(row, outputs)
        outputs = np.array([found[key] for key in keys])
        with self._lock:
            self._history.add(rows, outputs)
        return outputs

    def _evaluate_finite(self, caller: Caller, rows: np.ndarray, purpose: Purpose) -> np.ndarray:
        # Results are stored by their inputs' numbers, so only for one signature of each size.
        is_stored = (
            purpose is not Purpose.DIRECT
            and caller.signature
            == self._signatures.setdefault(caller.signature.size, caller.signature)
        )
        if is_stored and purpose is Purpose.DENSITY:
            return self._evaluate_with_cache(caller, rows)
        with self._lock:
            found = [self._history.find_nearest(row) if is_stored else None for row in rows]
        results = iter(list(self._call_on_rows(caller, rows[[each is None for each in found]])))
        return np.array([next(results) if each is None else each for each in found])

    def count_parallel_calls(self) -> int:
        return _count_workers(self.pool) * (_VECTOR_LENGTH if self.vectorized else 1)

    def count_outputs(self, signature: Signature) -> int:
        return 1 + self.returns_gradient * signature.size

    def evaluate(self, inputs: np.ndarray, signature: Signature, purpose: Purpose) -> np.ndarray:
        """Along the last axis. JAX would change an exception's type, so a run's is deferred."""
        rows = np.array(inputs, float).reshape(-1, signature.size)
        outputs = np.full((len(rows), self.count_outputs(signature)), np.nan)
        is_deferred = self.defers_errors and purpose is not Purpose.DIRECT
        is_finite = np.isfinite(rows).all(1)
        if is_finite.any() and not (is_deferred and self.has_failed):
            caller = Caller(self.fn, signature, self.returns_gradient, self.vectorized)
            try:
                outputs[is_finite] = self._evaluate_finite(caller, rows[is_finite], purpose)
            except BaseException as error:
                if not is_deferred:
                    raise
                self._error = error
        return outputs.reshape(*inputs.shape[:-1], -1)
