"""Sample a bare log density, buffer by buffer, without MCMC's loop over draws."""

import dataclasses
import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpyro.infer import MCMC

from numpyro_sb.infer.follmer import SchrodingerFollmer
from numpyro_sb.infer.kernel import stack_chains
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.run import SampleResult
from numpyro_sb.infer.state import Chain, FollmerState, refill_chain
from numpyro_sb.infer.target import Target
from numpyro_sb.infer.target_tracer import MIN_WALKERS
from numpyro_sb.mcmc.buffer import read_statistics
from numpyro_sb.mcmc.types import SamplerConfig
from numpyro_sb.numerics import arguments
from numpyro_sb.numerics.float64 import call_with_precision
from numpyro_sb.numerics.noise import derive_seed
from numpyro_sb.numerics.packing import pack_tree

_FIELDS = "potential_energy", "accept_prob", "diverging"
_MAX_VALUES = 2**32
_MAX_WALKERS = 2**15


@dataclasses.dataclass(frozen=True)
class _NegatedLogDensity:
    logdensity_fn: Callable[[Any], Array]

    def __call__(self, position: Any) -> Array:
        return -jnp.asarray(self.logdensity_fn(position))


def _select_walkers(chain: Chain, indices: np.ndarray, sums: Array) -> Chain:
    walkers = jax.tree.map(lambda x: x[..., indices], chain.progress.unpack()[0])
    return chain._replace(
        progress=pack_tree((walkers, sums), sums.dtype),
        buffer=jax.tree.map(lambda x: x[..., indices], chain.buffer),
    )


def _draw_on_device(
    target: Target, chain: Chain, seed: Array, count: int, walker_count: int, mesh: Mesh | None
) -> tuple[Chain, Any]:
    """Draw `count` times from copies of the chain's walkers, each copy's draws together.

    The chain that is returned holds some of the copies, and the statistics of all of them.
    """
    assert target.density is not None
    density, own_count = target.density, target.config.num_walkers
    config = dataclasses.replace(target.config, num_walkers=walker_count)
    initial_sums, length = chain.progress.unpack()[1], -(-count // walker_count)
    seed = derive_seed(~seed, lax.axis_index(mesh.axis_names) if mesh else 0)
    # Copies of one walker are independent after a buffer, which is dropped.
    dropped_count = int(mesh is not None or walker_count > own_count)

    def refill(chain: Chain, index: Array) -> tuple[Chain, Any]:
        chain = refill_chain(chain, derive_seed(seed, index), density, config)
        return chain, chain.buffer

    def order_by_walker(x: Array) -> Array:
        x = x[dropped_count:].reshape(-1, *x.shape[2:]).transpose(2, 0, 1)
        return x[:, :length].reshape(-1, *x.shape[2:])[:count]

    chain = _select_walkers(chain, np.arange(walker_count) % own_count, initial_sums)
    chain, draws = lax.scan(
        refill, chain, jnp.arange(dropped_count - (-length // config.draws_per_walker))
    )
    sums = chain.progress.unpack()[1]
    chain = _select_walkers(
        chain,
        np.arange(own_count) * walker_count // own_count,
        lax.psum(sums, mesh.axis_names) if mesh else sums,
    )
    if mesh:
        progress, buffer = jax.tree.map(
            lambda x: lax.all_gather(x, mesh.axis_names)[0], (chain.progress, chain.buffer)
        )
        chain = chain._replace(progress=progress, buffer=buffer)
    return chain, jax.tree.map(order_by_walker, draws)


def _draw_samples(
    state: FollmerState, target: Target, count: int, walker_count: int, mesh: Mesh | None
) -> tuple[FollmerState, Any]:
    def draw(chain: Chain, seed: Array) -> tuple[Chain, Any]:
        inputs = target, chain, seed, -(-count // (mesh.size if mesh else 1)), walker_count, mesh
        return call_with_precision(target.use_x64, _draw_on_device, *inputs, is_sequential=True)

    if mesh:
        specs: Any = {
            "in_specs": PartitionSpec(),
            "out_specs": (PartitionSpec(), PartitionSpec(mesh.axis_names)),
        }
        draw = jax.shard_map(draw, mesh=mesh, check_vma=False, **specs)
    chain, draws = draw(state.chain, state.seed)
    flat, fields = (
        draws.position[:count],
        {name: getattr(read_statistics(draws.statistics[:count]), name) for name in _FIELDS},
    )
    end = state.next_fill + count
    return dataclasses.replace(state, i=end, next_fill=end, chain=chain), (
        target.structure.layout.unflatten(flat),
        fields,
    )


_draw_samples_compiled = jax.jit(_draw_samples, static_argnums=(1, 2, 3, 4))
_stack_compiled = jax.jit(stack_chains)


@functools.lru_cache(maxsize=8)
def _get_potential(logdensity_fn: Callable[[Any], Array]) -> _NegatedLogDensity:
    """One object per function: programs with a host callback are cached by its identity."""
    return _NegatedLogDensity(logdensity_fn)


def _choose_walker_count(config: SamplerConfig, count: int) -> int:
    """On an accelerator, as many as leave each four buffers to fill, and a buffer in memory."""
    limit = min(count // (4 * config.draws_per_walker), 2**22 // config.dim, _MAX_WALKERS)
    is_widened = jax.default_backend() != "cpu" and limit >= 2 * config.num_walkers
    return 2 ** int(np.log2(limit)) if is_widened else config.num_walkers


def sample(
    key: Array,
    logdensity_fn: Callable[[Any], Array],
    example_position: Any,
    *,
    num_samples: int,
    num_warmup: int = 1000,
    num_chains: int = 1,
    use_gradient: bool = True,
    num_walkers: int | None = None,
    mesh: Mesh | None = None,
    use_float64: bool = True,
    warm_start: MCMC | SampleResult | None = None,
) -> SampleResult:
    """Draw from π ∝ exp(logdensity_fn) with the exact kernel of `SchrodingerFollmer`.

    Args:
        logdensity_fn: an unnormalised log density of one position.
        example_position: any pytree of real arrays. It gives the shapes, and one start.
        num_samples: draws per chain.
        num_warmup: scales the effort of warm-up, as it does under `MCMC`.
        num_chains: independent runs, each with its own warm-up.
        use_gradient: set to false where a gradient exists but misleads, or costs too much.
        num_walkers: walkers per device after warm-up. The default suits the device.
        mesh: devices over which to shard the walkers and the draws. Across hosts, every process
            makes the same call.
        use_float64: compute in float64 even if JAX is in float32; draws keep JAX's type.
        warm_start: a finished run with positions of the same shapes, whose fit warm-up starts from.

    Returns:
        A `SampleResult`.

    >>> import jax, numpyro_sb as sb
    >>> def logdensity_fn(position):
    ...     return -(position["a"] - 3) ** 2
    >>> run = sb.sample(jax.random.key(0), logdensity_fn, {"a": 0.0}, num_samples=999)
    >>> draws = run.get_samples()["a"]
    >>> draws.shape, round(float(draws.mean()))
    ((999,), 3)
    """
    arguments.validate_random_key(key)
    if not callable(logdensity_fn):
        raise TypeError(f"`logdensity_fn` must be callable, not {type(logdensity_fn).__name__}.")
    arguments.validate_count(num_samples, "num_samples")
    arguments.validate_count(num_warmup, "num_warmup", 0)
    arguments.validate_count(num_chains, "num_chains")
    if num_walkers is not None:
        arguments.validate_count(num_walkers, "num_walkers", MIN_WALKERS, _MAX_WALKERS)
    if mesh is not None and not isinstance(mesh, Mesh):
        raise TypeError(f"`mesh` must be a jax.sharding.Mesh, not {type(mesh).__name__}.")
    example_position = jax.tree.map(
        lambda leaf: arguments.as_floats(leaf, "example_position"), example_position
    )
    layout = Layout.from_position(example_position)
    if layout.is_empty:
        raise ValueError("There is nothing to sample: example_position has no coordinates.")
    if (size := num_samples * num_chains * layout.dim) > _MAX_VALUES:
        raise ValueError(f"The draws would hold {size:,} numbers; the limit is {_MAX_VALUES:,}.")
    potential_fn = (
        _get_potential if isinstance(logdensity_fn, FunctionType) else _NegatedLogDensity
    )(logdensity_fn)
    kernel = SchrodingerFollmer(
        potential_fn=potential_fn,
        use_gradient=use_gradient,
        use_float64=use_float64,
        warm_start=warm_start,
    )
    # `jax.make_mesh` gives explicit axes, under which every later gather would need a sharding.
    mesh = mesh and Mesh(mesh.devices, mesh.axis_names)

    def run_chain(key: Array) -> tuple[FollmerState, Any]:
        state = kernel.init(key, num_warmup, example_position)
        target = (
            state.target
            if state.target.is_concrete
            else kernel.trace_target(((), {}), example_position)
        )
        walker_count = num_walkers or _choose_walker_count(
            target.config, num_samples // (mesh.size if mesh else 1)
        )
        if mesh and mesh.is_multi_process:
            # Each process brings its own copy, which device_put would compare with the others'.
            everywhere = NamedSharding(mesh, PartitionSpec())
            state = jax.tree.map(
                lambda x: jax.make_array_from_callback(
                    x.shape, everywhere, np.asarray(x).__getitem__
                ),
                state,
            )
        draw = _draw_samples_compiled if target.is_concrete else _draw_samples
        return draw(state, target, num_samples, walker_count, mesh)

    keys = jax.random.split(key, num_chains) if num_chains > 1 else [key]
    state, (draws, fields) = _stack_compiled([run_chain(key) for key in keys])
    return SampleResult(draws, fields, state, kernel)
