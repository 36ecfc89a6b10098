"""The kernels' state: a warmed-up chain, and an index into its buffer of draws."""

import dataclasses
import functools
import math
import warnings
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from numpyro_sb.adaptation.report import SamplingWarning, WarmupReport
from numpyro_sb.external.host_function import HostFunction
from numpyro_sb.infer.target import Target
from numpyro_sb.mcmc.buffer import DrawBuffer, RunningStatistics, fill_buffer, read_statistics
from numpyro_sb.mcmc.density import TracedDensity
from numpyro_sb.mcmc.types import KernelParameters, SamplerConfig, Walkers
from numpyro_sb.numerics.arguments import is_traced
from numpyro_sb.numerics.noise import derive_seed, get_seed
from numpyro_sb.numerics.packing import Packed, pack_tree

_MAX_STUCK_FRACTION = 0.1


class Chain(NamedTuple):
    """Packed, because MCMC pays for every leaf at every draw, and may be in float32."""

    parameters: Packed[KernelParameters]
    report: Packed[WarmupReport]
    progress: Packed[tuple[Walkers, Any]]  # with the vector of `RunningStatistics`
    buffer: DrawBuffer


def _expose_field(name: str, description: str) -> property:
    return property(
        lambda state: getattr(
            read_statistics(state._get_current(state.chain.buffer.statistics)), name
        ),
        doc=description,
    )


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class FollmerState:
    """The state of a chain. Any property can be named in `extra_fields`.

    Properties are read from the buffer when asked for, so a draw costs only what is collected.
    """

    i: Any
    next_fill: Any  # the step that needs the next buffer; the first is the end of warm-up
    seed: Any
    chain: Chain
    target: Target = dataclasses.field(metadata={"static": True})
    may_have_new_data: bool = dataclasses.field(default=False, metadata={"static": True})

    potential_energy = _expose_field("potential_energy", "Minus the log density of the draw.")
    accept_prob = _expose_field("accept_prob", "The mean over the moves behind the draw.")
    diverging = _expose_field("diverging", "An HMC move diverged, and no other move was accepted.")
    log_weight = _expose_field("log_weight", "log π - log q, which is large where a walker sticks.")
    num_moves = _expose_field("num_moves", "Accepted moves. At 0, the draw repeats the last.")
    num_steps = _expose_field("num_steps", "Evaluations of the density or its gradient.")

    def __post_init__(self) -> None:
        # A compiled program's result is built here: a kernel has no other hook after MCMC's loop.
        if self.target.externals and isinstance(self.i, jax.Array) and not is_traced(self.i):
            self.i.block_until_ready()
            for function in self.target.externals:
                function.raise_deferred_error()

    def _get_current(self, array: Any) -> Any:
        config = self.target.config
        index = (self.i - 1 - self.next_fill) % config.buffer_size
        if np.ndim(index):
            return array[
                np.arange(len(array)),
                index % config.draws_per_walker,
                :,
                index // config.draws_per_walker,
            ]
        walker, draw = divmod(index.astype(np.uint32), np.uint32(config.draws_per_walker))
        if isinstance(walker, np.integer):
            return array[draw, :, walker]
        return lax.dynamic_slice(
            array, (draw, np.uint32(0), walker), (1, array.shape[1], 1)
        ).ravel()

    @property
    def z(self) -> Any:
        """The draw, unconstrained, by site."""
        return self.target.structure.layout.unflatten(self._get_current(self.chain.buffer.position))

    @property
    def rng_key(self) -> Array:
        """A key to resume with. Between buffers, the chain goes on as if it had not stopped."""
        is_between = jnp.asarray(self.i == self.next_fill)[..., None]
        seed = jnp.where(is_between, self.seed, derive_seed(self.seed, -2 - self.i))
        return jax.random.wrap_key_data(seed, impl="threefry2x32")

    def _replace(self, *, rng_key: Array) -> FollmerState:
        """How MCMC resumes. The rest of the buffer is dropped: it may be another run's, too."""
        if jax.random.key_data(rng_key).shape[:-1] != np.shape(self.i):
            raise ValueError(
                f"The state to resume from holds {np.size(self.i)} chain(s), but num_chains "
                f"is {math.prod(jax.random.key_data(rng_key).shape[:-1])}. They must be the same."
            )
        seed = (jax.vmap(get_seed) if np.ndim(self.i) else get_seed)(rng_key)
        is_dynamic = self.target.has_dynamic_arguments or self.target.digest is None
        return dataclasses.replace(self, next_fill=self.i, seed=seed, may_have_new_data=is_dynamic)


def _report_problems(
    is_target_changed: Any,
    stuck_count: Any,
    config: SamplerConfig,
    externals: tuple[HostFunction, ...],
) -> np.uint32:
    if any(function.has_failed for function in externals):
        return np.uint32(0)
    if is_target_changed:
        raise ValueError(
            "The model's log density has changed since warm-up, through data that is not among its "
            "arguments. Make a new MCMC, or pass that data as an argument."
        )
    warnings.warn(
        f"{stuck_count:.0f} of {config.num_walkers} walkers accepted no proposal in "
        f"{config.draws_per_walker} consecutive draws (limit: {_MAX_STUCK_FRACTION:.0%}). "
        "Increase num_warmup, or reparameterize the model.",
        SamplingWarning,
        stacklevel=1,
    )
    return np.uint32(0)


def refill_chain(chain: Chain, seed: Array, density: TracedDensity, config: SamplerConfig) -> Chain:
    """The chain with a new buffer. Call it in the target's precision."""
    walkers, totals = chain.progress.unpack()
    parameters = chain.parameters.unpack()
    walkers, buffer, sums, is_changed = fill_buffer(
        seed, walkers, parameters, density.bound_prior(parameters.min_log_prior), config
    )
    stuck_count = (
        RunningStatistics.from_vector(sums).stuck_count / config.draws_per_walker
    ).astype(np.float32)
    zero = lax.cond(
        is_changed | (stuck_count > _MAX_STUCK_FRACTION * config.num_walkers),
        lambda: jax.pure_callback(
            functools.partial(_report_problems, config=config, externals=density.externals),
            np.uint32(0),
            is_changed,
            stuck_count,
        ),
        lambda: np.uint32(0),
    )
    progress = pack_tree((walkers, totals + sums), sums.dtype)
    # Using the callback's result keeps the compiler from dropping it.
    progress = dataclasses.replace(progress, words=progress.words + zero)
    return chain._replace(
        progress=progress,
        buffer=jax.tree.map(lambda x, old: x.astype(old.dtype), buffer, chain.buffer),
    )
