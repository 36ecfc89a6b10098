"""Run any sampler on one flat target, with compilation timed apart."""

import dataclasses
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpyro.infer.mcmc import MCMCKernel

from numpyro_sb.infer.chain_result import read_chains
from numpyro_sb.infer.state import FollmerState
from numpyro_sb.infer.target import Arguments

_SMC_INTEGRATION_STEPS, _SMC_MOVES, _SMC_MAX_STAGES = 10, 10, 1000


class SamplingTask(NamedTuple):
    """``starts`` has a flat point for each chain."""

    log_density: Callable[[Array], Array]
    starts: Array
    num_warmup: int
    num_samples: int


class InitialDistribution(NamedTuple):
    """A normalised distribution that tempering starts from."""

    draw: Callable[[Array], Array]
    log_density: Callable[[Array], Array]


@dataclasses.dataclass
class SamplerResult:
    """Draws by chain, and totals over the chains."""

    draws: list[Any] = dataclasses.field(default_factory=list)
    seconds: dict[str, float] = dataclasses.field(
        default_factory=lambda: dict.fromkeys(["compile", "warmup", "sampling"], 0.0)
    )
    evaluations: float = 0.0
    divergences: float = 0.0
    _programs: dict[Any, Any] = dataclasses.field(default_factory=dict)

    def time_call(self, phase: str, function: Callable[..., Any], *inputs: Any) -> Any:
        start_time = time.perf_counter()
        result = jax.block_until_ready(function(*inputs))
        self.seconds[phase] += time.perf_counter() - start_time
        return result

    def time_eager(self, phase: str, function: Callable[..., Any], *inputs: Any) -> Any:
        """As `time_call`, with the time that JAX reports for compiling moved to its own phase."""

        def record_event(event: str, duration_secs: float, **_: Any) -> None:
            if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
                self.seconds["compile"] += duration_secs
                self.seconds[phase] -= duration_secs

        jax.monitoring.register_event_duration_secs_listener(record_event)
        try:
            return self.time_call(phase, function, *inputs)
        finally:
            jax.monitoring.unregister_event_duration_listener(record_event)

    def time_compiled(self, phase: str, function: Callable[..., Any], *inputs: Any) -> Any:
        """As `time_call`, but compile the function first, once for each type of input."""
        key = function, *map(jax.typeof, jax.tree.leaves(inputs))
        if key not in self._programs:
            self._programs[key] = self.time_call(
                "compile", lambda: jax.jit(function).lower(*inputs).compile()
            )
        return self.time_call(phase, self._programs[key], *inputs)


def _collect_field(state: Any, name: str) -> list[Any]:
    """A state's field, or that of each state nested in it, as a Gibbs kernel's blocks are."""
    if hasattr(state, name):
        return [getattr(state, name)]
    children = jax.tree.leaves(state, is_leaf=lambda node: node is not state)
    return [
        value for child in children if child is not state for value in _collect_field(child, name)
    ]


def run_kernel(
    key: Array, kernel: MCMCKernel, task: SamplingTask, arguments: Arguments | None = None
) -> SamplerResult:
    """A kernel of the task's potential, or with ``arguments``, one that has its own model."""
    if kernel.is_ensemble_kernel:
        raise ValueError(
            f"`baselines` has {type(kernel).__name__}, an ensemble kernel, but compare runs one "
            "chain at a time."
        )
    result, (args, kwargs) = SamplerResult(), arguments or ((), {})

    def read_state(state: Any) -> tuple[Any, Array]:
        step_counts, flags = (_collect_field(state, name) for name in ("num_steps", "diverging"))
        counts = sum(step_counts) if step_counts else np.nan, jnp.any(jnp.array(flags))
        position = kernel.postprocess_fn(args, kwargs)(getattr(state, kernel.sample_field))
        return position, jnp.array(counts, float)

    def run_steps(state: Any, count: Array) -> tuple[Any, Any, Array]:
        def step(index: Array, carry: tuple[Any, Any, Array]) -> tuple[Any, Any, Array]:
            state = kernel.sample(carry[0], args, kwargs)
            position, counts = read_state(state)
            draws = jax.tree.map(lambda all_, one: all_.at[index].set(one), carry[1], position)
            return state, draws, carry[2] + counts

        empty = jax.tree.map(
            lambda x: jnp.zeros((task.num_samples, *x.shape), x.dtype), read_state(state)[0]
        )
        return lax.fori_loop(0, count, step, (state, empty, jnp.zeros(2)))

    for chain_key, start in zip(jax.random.split(key, len(task.starts)), task.starts, strict=True):
        inputs = chain_key, task.num_warmup, None if arguments else start, args, kwargs
        state = result.time_eager("warmup", kernel.init, *inputs)
        state, _, warmup = result.time_compiled("warmup", run_steps, state, task.num_warmup)
        if isinstance(state, FollmerState):
            warmup = [read_chains(state)[0].report.evaluation_count]
        state, draws, counts = result.time_compiled("sampling", run_steps, state, task.num_samples)
        result.draws.append(draws)
        result.evaluations += float(warmup[0] + counts[0])
        result.divergences += float(counts[1])
    return result


def run_blackjax_nuts(key: Array, task: SamplingTask) -> SamplerResult:
    import blackjax

    def run_warmup(key: Array, start: Array) -> tuple[Any, Array]:
        adapted, history = blackjax.window_adaptation(blackjax.nuts, task.log_density).run(
            key, start, task.num_warmup
        )
        return adapted, history.info.num_integration_steps.sum()

    def draw_samples(key: Array, adapted: Any) -> tuple[Array, Array, Array]:
        def step(state: Any, key: Array) -> tuple[Any, Any]:
            state, info = blackjax.nuts(task.log_density, **adapted.parameters).step(key, state)
            return state, (state.position, info.num_integration_steps, info.is_divergent)

        return lax.scan(step, adapted.state, jax.random.split(key, task.num_samples))[1]

    result = SamplerResult()
    for keys, start in zip(jax.random.split(key, (len(task.starts), 2)), task.starts, strict=True):
        adapted, warmup = result.time_compiled("warmup", run_warmup, keys[0], start)
        draws, counts, divergent = result.time_compiled("sampling", draw_samples, keys[1], adapted)
        result.draws.append(draws)
        result.evaluations += float(warmup + counts.sum())
        result.divergences += float(divergent.sum())
    return result


def build_tempered_smc(
    task: SamplingTask, reference: InitialDistribution
) -> Callable[[Array], tuple[Any, ...]]:
    """Adaptive tempered SMC, with HMC moves tuned to the particles as it goes.

    A run gives its particles, log Z, its count of stages, and the final temperature.
    """
    import blackjax
    from blackjax.smc import resampling

    def compute_log_ratio(x: Array) -> Array:
        value = task.log_density(x) - reference.log_density(x)
        return jnp.where(jnp.isfinite(value), value, -1e30)

    def run_stage(carry: tuple[Any, ...]) -> tuple[Any, ...]:
        key, state, step_size, log_evidence, count = carry
        tuned = {
            "step_size": step_size,
            "inverse_mass_matrix": state.particles.var(0),
            "num_integration_steps": _SMC_INTEGRATION_STEPS,
        }
        smc = blackjax.adaptive_tempered_smc(
            reference.log_density,
            compute_log_ratio,
            blackjax.hmc.build_kernel(),
            blackjax.hmc.init,
            blackjax.smc.extend_params(tuned),
            resampling.systematic,
            0.7,
            num_mcmc_steps=_SMC_MOVES,
        )
        state, info = smc.step(jax.random.fold_in(key, count), state)
        step_size *= jnp.exp(1.5 * (info.update_info.acceptance_rate.mean() - 0.7))
        return key, state, step_size, log_evidence + info.log_likelihood_increment, count + 1

    def is_unfinished(carry: tuple[Any, ...]) -> Array:
        return (carry[1].tempering_param < 1) & (carry[4] < _SMC_MAX_STAGES)

    def run_smc(key: Array) -> tuple[Any, ...]:
        keys = jax.random.split(key, task.num_samples + 2)
        state = blackjax.adaptive_tempered_smc.init(jax.vmap(reference.draw)(keys[2:]))
        carry = keys[0], state, jnp.asarray(0.1), jnp.zeros(()), 0
        _, state, _, log_evidence, count = lax.while_loop(is_unfinished, run_stage, carry)
        # In order, so that ArviZ sees copies of one particle as correlated.
        indices = resampling.systematic(keys[1], state.weights, task.num_samples)
        return state.particles[indices], log_evidence, count, state.tempering_param

    return run_smc


def run_blackjax_smc(
    key: Array, task: SamplingTask, reference: InitialDistribution
) -> SamplerResult:
    result, run_smc = SamplerResult(divergences=np.nan), build_tempered_smc(task, reference)
    for chain_key in jax.random.split(key, len(task.starts)):
        particles, _, count, temperature = result.time_compiled("sampling", run_smc, chain_key)
        if not temperature >= 1:
            raise RuntimeError(
                f"The baseline 'blackjax_smc' reached the temperature {temperature:.3g}, and not "
                f"1, in {_SMC_MAX_STAGES} stages."
            )
        result.draws.append(particles)
        result.evaluations += float(count) * task.num_samples * _SMC_MOVES * _SMC_INTEGRATION_STEPS
    return result
