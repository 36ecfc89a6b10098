"""One process through samples at several times."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from numpyro_sb.bridges.base import Bridge
from numpyro_sb.bridges.layout import PointLayout, Points
from numpyro_sb.bridges.reference import Sigma
from numpyro_sb.bridges.sample_solvers import sinkhorn
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.logarithms import check_on_host, check_weights
from numpyro_sb.numerics.namespaces import get_namespace


@jax.tree_util.register_dataclass
@dataclass(frozen=True, eq=False)
class SnapshotProcess:
    """The result of `interpolate_snapshots`: `bridges[k]` runs from `times[k]` to `times[k + 1]`.

    Its methods take times on the axis of `times`. It is a pytree, with static `times`.

    >>> from numpyro_sb.bridges import interpolate_snapshots
    >>> process = interpolate_snapshots([[0.0], [2.0], [1.0]], times=[10, 11, 13])
    >>> float(process.drift(0.0, 10)), float(process.drift(2.0, 11))
    (2.0, -0.5)
    """

    bridges: tuple[Bridge, ...]
    times: tuple[float, ...] = field(metadata={"static": True})

    def drift(self, x: Points, t: ArrayLike) -> Points:
        """The forward drift at one time. At a snapshot it is that of the interval that follows."""
        return self._evaluate_interval("drift", x, t, "right")

    def backward_drift(self, x: Points, t: ArrayLike) -> Points:
        """The drift of the reversed process as it passes this one's time t."""
        return self._evaluate_interval("backward_drift", x, t, "left")

    def transport(self, key: Array, x0: Points) -> Points:
        """Draw the position at the last time, given x0 at the first."""
        for bridge, bridge_key in zip(self.bridges, self._split_key(key), strict=True):
            x0 = bridge.transport(bridge_key, x0)
        return x0

    def paths(self, key: Array, x0: Points, times: ArrayLike) -> Points:
        """Draw the path from x0 at the first snapshot's time, at any increasing `times`.

        The axis of times follows those that count points. With the same key, the paths end where
        `transport` does.
        """
        local_times = self._convert_times(
            check_on_host(arguments.validate_time_grid, times, "times"), "times"
        )
        xp, layout, paths = get_namespace(local_times), self.bridges[0].layout, jnp.zeros(())
        for index, (bridge, bridge_key) in enumerate(
            zip(self.bridges, self._split_key(key), strict=True)
        ):
            # Every interval gets all the times, clipped, so that they share a compiled program.
            duration = self.times[index + 1] - self.times[index]
            grid = xp.append(xp.clip(local_times[index], 0, duration), duration)
            flat = layout.flatten(bridge.paths(bridge_key, x0, grid), "the paths")
            is_reached = (local_times[index] > 0) | (index == 0)
            paths = jnp.where(is_reached[:, None], flat[..., :-1, :], paths)
            x0 = layout.unflatten(flat[..., -1, :])
        return layout.unflatten(paths)

    def reverse(self) -> Self:
        """The process run backwards. Its time t is this one's first time + last time − t."""
        times = tuple(self.times[0] + (self.times[-1] - time) for time in self.times[::-1])
        return type(self)(tuple(bridge.reverse() for bridge in self.bridges[::-1]), times)

    def select(self, first: int, last: int = -1) -> Self:
        """The process between the snapshots with these indices, to start paths at a later one."""
        count = len(self.times)
        start = arguments.validate_count(first, "first", -count, count - 1) % count
        stop = arguments.validate_count(last, "last", -count, count - 1) % count
        if start >= stop:
            raise ValueError(f"snapshot first={first} must come before last={last}")
        return type(self)(self.bridges[start:stop], self.times[start : stop + 1])

    def _split_key(self, key: Array) -> Array:
        return jax.random.split(arguments.validate_random_key(key), len(self.bridges))

    def _convert_times(self, times: Any, name: str) -> Any:
        """The time since the start of each interval, along a new first axis."""
        first, last = self.times[0], self.times[-1]
        # Times that were computed in float32 may exceed the range by a rounding error.
        tolerance = 1e-6 * min(max(abs(first), abs(last)), 100 * (last - first))
        message = f"{name} must lie between the first and last snapshots, {first:g} and {last:g}"
        arguments.require_condition(
            times, lambda t: (t >= first - tolerance) & (t <= last + tolerance), message
        )
        return get_namespace(times).stack([times - start for start in self.times[:-1]])

    def _evaluate_interval(self, method: str, x: Points, t: ArrayLike, side: str) -> Points:
        local_times = self._convert_times(check_on_host(arguments.validate_scalar, t, "t"), "t")
        xp = get_namespace(local_times)
        index = xp.sum(local_times[1:] >= 0 if side == "right" else local_times[1:] > 0)

        def evaluate(k: int) -> Points:
            local_time = xp.clip(local_times[k], 0, self.times[k + 1] - self.times[k])
            return getattr(self.bridges[k], method)(x, local_time)

        if xp is np:
            return evaluate(int(index))
        return jax.lax.switch(index, [lambda k=k: evaluate(k) for k in range(len(self.bridges))])


def interpolate_snapshots(
    snapshots: Sequence[Points],
    *,
    times: ArrayLike | None = None,
    sigma: Sigma | None = None,
    reference: Any = None,
    weights: Sequence[ArrayLike | None] | None = None,
    solver: Callable[..., Bridge] = sinkhorn,
) -> SnapshotProcess:
    """The process nearest in KL to the reference that has each snapshot's distribution at its time.

    The reference is Markov, so the solution is exactly the chain of bridges between consecutive
    snapshots. Its paths are continuous, and its drift jumps at the snapshots.

    Args:
        snapshots: two or more samples with one layout, of any sizes, each as `sinkhorn` takes it.
        times: strictly increasing, one for each snapshot; by default 0, 1, 2, …
        sigma, reference: as for the solver, with its defaults. A function gets times on the axis of
            `times`.
        weights: for each snapshot, its points' weights or `None`.
        solver: called for each interval as `sinkhorn` is. Use `functools.partial` for its options,
            such as `partial(sinkhorn, target_beta=5)` or `partial(learn, key, method="dsbm")`.

    >>> import jax
    >>> from numpyro_sb.bridges import interpolate_snapshots
    >>> process = interpolate_snapshots([[0, 1], [5, 6], [2, 3]], times=[0, 1, 3], sigma=0.1)
    >>> process.paths(jax.random.key(0), [0, 1], [0, 1, 3]).tolist()
    [[0.0, 5.0, 2.0], [1.0, 6.0, 3.0]]
    """
    if not isinstance(snapshots, Sequence | np.ndarray | Array) or isinstance(snapshots, str):
        raise TypeError(f"snapshots must be a list of samples; got a {type(snapshots).__name__}")
    count = len(snapshots)
    if count < 2:
        raise ValueError(f"snapshots must hold at least 2 samples; got {count}")
    grid = _check_snapshot_times(range(count) if times is None else times, count)
    weights = [None] * count if weights is None else weights
    if len(weights) != count:
        raise ValueError(
            f"weights must have one entry for each of {count} snapshots; got {len(weights)}"
        )
    # Points pass between bridges as arrays, so all need the first snapshot's order of columns.
    layout, samples = PointLayout.from_points(snapshots[0], "snapshots[0]", batch_axes=1), []
    for index, snapshot in enumerate(snapshots):
        flat = layout.flatten_sample(snapshot, f"snapshots[{index}]")
        check_weights(weights[index], len(flat), f"weights[{index}]")
        samples.append(_restore_layout(layout, flat))
    bridges = []
    for index, (start, end) in enumerate(itertools.pairwise(grid)):
        options = {
            "sigma": _shift_time(sigma, start),
            "horizon": end - start,
            "reference": _shift_time(reference, start),
            "source_weights": weights[index],
            "target_weights": weights[index + 1],
        }
        specified = {name: value for name, value in options.items() if value is not None}
        bridges.append(solver(samples[index], samples[index + 1], **specified))
    return SnapshotProcess(tuple(bridges), grid)


def _check_snapshot_times(times: Any, count: int) -> tuple[float, ...]:
    if arguments.is_traced(times):
        raise TypeError("times must be concrete numbers; they cannot be traced by jit or grad")
    grid = check_on_host(arguments.validate_time_grid, times, "times")
    if len(grid) != count or np.any(np.diff(grid) == 0):
        raise ValueError(
            f"times must be {count} distinct numbers, one for each snapshot; got {grid}"
        )
    return tuple(grid.tolist())


def _restore_layout(layout: PointLayout, flat: Array) -> Points:
    """Flat points in the layout, with its column labels if it has any."""
    if layout.columns is None or arguments.is_traced(flat):
        return layout.unflatten(flat)
    import pandas as pd

    return pd.DataFrame(np.asarray(flat), columns=list(layout.columns))


def _shift_time(value: Any, start: float) -> Any:
    """A function whose last argument is time, with time 0 moved to `start`. Else `value`."""
    if not callable(value) or start == 0:
        return value
    return lambda *inputs: value(*inputs[:-1], inputs[-1] + start)
