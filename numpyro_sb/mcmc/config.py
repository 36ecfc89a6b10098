"""Choose the sampler's static sizes from the target's dimension and cost, and from the device."""

import jax
import numpy as np

from numpyro_sb.mcmc.types import EulerConfig, SamplerConfig

MAX_DIM = 200_000
# With its progress bar on, MCMC copies the state at every draw. These bound the numbers in the
# mixture, in the transport's matrix and in the buffer of draws.
_MAX_MIXTURE_SIZE, _MAX_MATRIX_SIZE, _MAX_BUFFER_SIZE = 2**19, 2**20, 2**19
_MIN_COMPONENTS, _MAX_COMPONENTS, _MAX_LOW_RANK = 4, 96, 32
# Burn-in is paid per walker. A batch of 16 shares the reading of the data, and one of 64 hides a
# move's overhead, so each is used up to its own cost of a step.
_MAX_STEP_MICROSECONDS = 200.0, 6.25
# Assumed, for a batch that fills the device. Budgets and tuning then follow the device's costs.
_ACCELERATOR_SPEEDUP = 2500
_WALKER_COUNTS, _DRAWS_PER_WALKER = (4, 16, 64), (64, 32, 16)


def choose_config(
    site_sizes: tuple[int, ...],
    value_microseconds: float,
    gradient_microseconds: float | None,
    num_walkers: int | None = None,
    euler: EulerConfig | None = None,
    worker_count: int = 0,
) -> SamplerConfig:
    """`gradient_microseconds` is None for a density without a gradient.

    `worker_count` is the number of external calls that can run at once, if the density makes any.
    """
    dim = sum(site_sizes)
    if dim > MAX_DIM:
        raise ValueError(f"The target has {dim:,} coordinates; the limit is {MAX_DIM:,}.")
    is_dense = 2 * dim**2 * _MIN_COMPONENTS <= _MAX_MIXTURE_SIZE
    rank = (
        dim
        if is_dense
        else int(np.clip(_MAX_MIXTURE_SIZE // (_MIN_COMPONENTS * dim), 8, _MAX_LOW_RANK))
    )
    max_components = int(
        np.clip(_MAX_MIXTURE_SIZE // (2 * dim * rank), _MIN_COMPONENTS, _MAX_COMPONENTS)
    )
    step_microseconds = (
        value_microseconds if gradient_microseconds is None else gradient_microseconds
    )
    is_cpu = jax.default_backend() == "cpu"
    speedup = 1 if is_cpu or worker_count else _ACCELERATOR_SPEEDUP
    if num_walkers is None and worker_count:
        # Two calls per worker even out their durations.
        num_walkers = max(_WALKER_COUNTS[0], 2 * worker_count)
    elif num_walkers is None:
        cost = (step_microseconds + 0.1 * dim) / speedup
        num_walkers = _WALKER_COUNTS[sum(cost <= limit for limit in _MAX_STEP_MICROSECONDS)]
    draws_per_walker = _DRAWS_PER_WALKER[min(int(np.searchsorted(_WALKER_COUNTS, num_walkers)), 2)]
    while (
        draws_per_walker > _DRAWS_PER_WALKER[-1]
        and num_walkers * draws_per_walker * dim > _MAX_BUFFER_SIZE
    ):
        draws_per_walker //= 2
    return SamplerConfig(
        site_sizes,
        num_walkers,
        draws_per_walker,
        max_components,
        rank,
        dim * (dim**2 <= _MAX_MATRIX_SIZE),
        gradient_microseconds is not None,
        value_microseconds / speedup,
        step_microseconds / speedup,
        is_cpu,
        euler,
        worker_count > 0,
    )
