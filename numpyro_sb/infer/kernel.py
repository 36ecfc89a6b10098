"""The `MCMCKernel` shell that both kernels share."""

import dataclasses
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer import init_to_uniform
from numpyro.infer.mcmc import MCMCKernel
from numpyro.infer.util import ParamInfo
from numpyro.util import identity, is_prng_key

from numpyro_sb.infer.chain_result import split_chains
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.state import Chain, FollmerState, refill_chain
from numpyro_sb.infer.target import Target
from numpyro_sb.infer.target_tracer import TargetTracer
from numpyro_sb.infer.warmup import warm_up_chain
from numpyro_sb.mcmc.buffer import is_density_changed
from numpyro_sb.numerics.arguments import is_traced
from numpyro_sb.numerics.float64 import call_with_precision
from numpyro_sb.numerics.noise import derive_seed, get_seed
from numpyro_sb.numerics.tracing import TracedFunction


def stack_chains(chains: list[Any]) -> Any:
    return jax.tree.map(
        lambda *leaves: (
            np if all(isinstance(x, np.ndarray | np.generic) for x in leaves) else jnp
        ).stack(leaves),
        *chains,
    )


@jax.jit
def call_traced(function: TracedFunction, *inputs: Any) -> Any:
    return function(*jax.tree.map(lambda x: jnp.asarray(x, float), inputs))


def _read_warm_start(run: Any) -> tuple[Layout | None, list[Chain]]:
    """Only the chains are kept, and not the run's draws or data."""
    if run is None:
        return None, []
    if not hasattr(run, "last_state"):
        raise TypeError(
            f"`warm_start` must be a finished MCMC or the result of sample, not "
            f"{type(run).__name__}."
        )
    if run.last_state is None:
        raise ValueError("`warm_start` is an MCMC that has not run: call its `run` first.")
    if not isinstance(run.last_state, FollmerState):
        raise TypeError(
            f"`warm_start` must be a run of a numpyro_sb kernel, not of "
            f"{type(run.sampler).__name__}."
        )
    states = split_chains(run.last_state)
    return states[0].target.structure.layout, [state.chain for state in states]


def _describe_shapes(layout: Layout) -> Any:
    return jax.tree.unflatten(layout.tree, layout.shapes)


@dataclasses.dataclass(eq=False, repr=False, kw_only=True)
class FollmerKernel(TargetTracer, MCMCKernel):
    """Translates between `MCMC` and a chain. Nothing that belongs to a chain lives here."""

    sample_field = "z"
    default_fields = ("z", "diverging")
    # MCMC calls `init` again on resume unless this is set. `sample` needs nothing from `init`.
    _sample_fn = True

    warm_start: dataclasses.InitVar[Any] = None

    def __post_init__(self, warm_start: Any) -> None:
        self._validate_options()
        self.earlier_layout, self.earlier_chains = _read_warm_start(warm_start)

    def _warm_up(
        self,
        target: Target,
        seed: Array,
        num_warmup: Any,
        initial: Array | None,
        earlier: list[Chain],
    ) -> Chain:
        radius = (
            self.init_strategy.keywords.get("radius", 2)
            if self.init_strategy.func is init_to_uniform
            else 2
        )
        return warm_up_chain(target, seed, num_warmup, initial, float(radius), earlier)

    def init(
        self,
        rng_key: Array,
        num_warmup: int,
        init_params: Any = None,
        model_args: tuple[Any, ...] = (),
        model_kwargs: dict[str, Any] | None = None,
    ) -> FollmerState:
        """All of warm-up. The first `num_warmup` calls of `sample` then do nothing."""
        if self.model is None and init_params is None:
            raise ValueError("`potential_fn` needs initial values: pass `init_params` to `run`.")
        init_params = init_params.z if isinstance(init_params, ParamInfo) else init_params
        is_single = is_prng_key(rng_key)
        keys = [rng_key] if is_single else list(rng_key)
        starts = [
            init_params if is_single else jax.tree.map(operator.itemgetter(i), init_params)
            for i in range(len(keys))
        ]
        target = self.trace_target((tuple(model_args), model_kwargs or {}), starts[0])
        layout, states = target.structure.layout, []
        if self.earlier_layout not in (None, layout):
            raise ValueError(
                f"`warm_start` has latent sites of shapes {_describe_shapes(self.earlier_layout)}, "
                f"but this target has {_describe_shapes(layout)}. They must be the same."
            )
        for function in target.externals:
            function.start_run(
                defers_errors=target.is_concrete and not is_traced(rng_key),
                resolution=float(jnp.finfo(jnp.result_type(float)).eps),
            )
        for key, start in zip(keys, starts, strict=True):
            if start is not None and (actual := Layout.from_position(start)) != layout:
                raise ValueError(
                    "`init_params` must hold the unconstrained latent sites, of shapes "
                    f"{_describe_shapes(layout)}, but it has {_describe_shapes(actual)}."
                )
            seed = get_seed(key)
            initial = None if start is None else layout.flatten(start)
            chain = self._warm_up(target, seed, num_warmup, initial, self.earlier_chains)
            states.append(
                FollmerState(np.int32(0), np.int32(num_warmup), seed, chain, target.drop_tracers())
            )
        return states[0] if is_single else stack_chains(states)

    def _refit_if_changed(self, target: Target, state: FollmerState) -> FollmerState:
        """`warmup` on one data set and `run` on another: warm up again, from the earlier fit."""

        def inspect_walkers() -> tuple[Array, Array, Array]:
            assert target.density is not None
            walkers, transport = (
                state.chain.progress.unpack()[0],
                state.chain.parameters.unpack().transport,
            )
            positions = transport.apply(walkers.latent).position
            change = abs(target.density.compute_values(positions) - walkers.log_density)
            return (
                is_density_changed(change, walkers.log_density),
                positions[:, 0],
                state.chain.report.unpack().num_warmup,
            )

        is_changed, initial, num_warmup = call_with_precision(target.use_x64, inspect_walkers)
        warm_up = partial(
            self._warm_up, target, derive_seed(state.seed, -1), num_warmup, initial, [state.chain]
        )
        return dataclasses.replace(state, chain=lax.cond(is_changed, warm_up, lambda: state.chain))

    def sample(
        self, state: FollmerState, model_args: tuple[Any, ...], model_kwargs: dict[str, Any] | None
    ) -> FollmerState:
        fitted, arguments = state.target, (tuple(model_args), model_kwargs or {})
        layout, config = fitted.structure.layout, fitted.config
        target = self.find_target(arguments, layout.unflatten(np.zeros(layout.dim)), fitted)
        if target.structure.layout != layout:
            raise ValueError(
                f"The latent sites have shapes {_describe_shapes(target.structure.layout)}, but "
                f"warm-up saw {_describe_shapes(layout)}. Run warm-up again."
            )
        target = dataclasses.replace(target, config=config)
        fitted.externals = target.externals  # A pickled state has lost them.
        fitted.has_dynamic_arguments |= is_traced(arguments)
        may_have_changed = (
            state.may_have_new_data
            if is_traced(arguments)
            else fitted.digest not in (None, target.digest)
        )

        def refill(state: FollmerState) -> FollmerState:
            if may_have_changed:
                state = call_with_precision(
                    jax.config.jax_enable_x64,
                    self._refit_if_changed,
                    target,
                    state,
                    is_sequential=True,
                )
            inputs = state.chain, derive_seed(state.seed, state.i), target.density, config
            chain = call_with_precision(target.use_x64, refill_chain, *inputs, is_sequential=True)
            return dataclasses.replace(state, next_fill=state.i + config.buffer_size, chain=chain)

        def is_due(state: FollmerState) -> Array:
            return jnp.any(state.i >= state.next_fill)  # Vectorized chains are due together.

        def refill_if_due(state: FollmerState) -> FollmerState:
            return lax.cond(
                is_due(state), jax.vmap(refill) if np.ndim(state.i) else refill, identity, state
            )

        # Unlike a cond, a loop updates the state in place. The inner cond keeps XLA from hoisting
        # the unpacking, to run at every draw.
        state = lax.while_loop(is_due, refill_if_due, state)
        return dataclasses.replace(state, i=state.i + 1)

    def postprocess_fn(
        self, model_args: tuple[Any, ...], model_kwargs: dict[str, Any] | None
    ) -> Callable[[Any], Any]:
        if self.model is None:
            return identity
        return partial(
            self.find_target((tuple(model_args), model_kwargs or {}), None).call,
            call_traced,
            "constrain",
        )

    def get_diagnostics_str(self, state: FollmerState) -> str:
        mode_count = jax.device_get(state.chain.report).unpack().mode_count
        return f"{state.target.config.num_walkers} walkers, modes found: {mode_count:.0f}"
