"""Föllmer paths that end at a run's draws."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike
from numpyro.infer import MCMC

from numpyro_sb.infer.kernel import call_traced
from numpyro_sb.infer.references import flatten_start
from numpyro_sb.infer.run import Run, SampleResult
from numpyro_sb.infer.soft import SoftSchrodingerBridge
from numpyro_sb.numerics.arguments import validate_count, validate_random_key
from numpyro_sb.numerics.tracing import TracedFunction
from numpyro_sb.processes.sde import brownian_bridge

_MAX_VALUES = 2**30


@jax.jit
def _constrain_paths(constrain: TracedFunction, positions: dict[str, Array]) -> dict[str, Array]:
    values = jax.vmap(jax.vmap(partial(call_traced, constrain)))(positions)
    return {name: values[name] for name in positions}


def paths(
    key: Array,
    run: MCMC | SampleResult,
    times: ArrayLike | None = None,
    *,
    num_paths: int | None = None,
) -> Any:
    """Exact paths of the Föllmer process, one ending at each draw: by site, (path, time, ...).

    Given its end y, it is the Brownian bridge Xₜ = x₀ + (t/T)(y - x₀) + σ Bₜ - (t/T) σ B_T.
    It runs in unconstrained coordinates, from 0 with σ = T = 1 or as a `SoftSchrodingerBridge`
    says, and is returned in each site's own.

    Args:
        times: increasing, from 0 to T. By default 51, evenly spaced.
        num_paths: take only this many draws, evenly spaced through the run.

    >>> import jax, numpyro_sb as sb
    >>> run = sb.sample(jax.random.key(0), lambda x: -x**2, 0.0, num_samples=100)
    >>> sb.paths(jax.random.key(1), run).shape
    (100, 51)
    """
    validate_random_key(key)
    view = Run.from_result(run)
    kernel, layout = view.kernel, view.fitted_target.structure.layout
    start, sigma, horizon = 0.0, 1.0, 1.0
    if isinstance(kernel, SoftSchrodingerBridge):
        start, sigma, horizon = kernel.start, kernel.sigma, kernel.horizon
    times = jnp.linspace(0, horizon, 51) if times is None else times
    total = view.num_chains * view.num_draws
    kept = total if num_paths is None else min(validate_count(num_paths, "num_paths"), total)
    if (size := kept * jnp.size(jnp.asarray(times)) * layout.dim) > _MAX_VALUES:
        raise ValueError(
            f"The paths would hold {size:,} numbers; the limit is {_MAX_VALUES:,}. Set num_paths."
        )
    ends = view.unconstrain_draws(np.linspace(0, total - 1, kept).round().astype(int))
    flat = brownian_bridge(
        key, flatten_start(start, layout), ends, times, sigma=sigma, horizon=horizon
    )
    if kernel.model is None:
        return layout.unflatten(flat)

    return view.target.call(_constrain_paths, "constrain", layout.unflatten(flat))
