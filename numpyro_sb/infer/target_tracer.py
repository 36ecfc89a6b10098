"""Trace a model or a potential, with a kernel's options, to a `Target`."""

import contextlib
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.infer import init_to_uniform
from numpyro.infer.util import _normalize_init_strategy

from numpyro_sb.external.host_function import Purpose
from numpyro_sb.external.primitive import mark_external_calls
from numpyro_sb.infer import faults
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.model import BoundModel, Structure
from numpyro_sb.infer.pointwise import trace_analysis_functions
from numpyro_sb.infer.target import Arguments, Target
from numpyro_sb.mcmc.config import choose_config
from numpyro_sb.mcmc.density import (
    Differentiation,
    estimate_function_cost,
    make_density,
    trace_gradient,
)
from numpyro_sb.mcmc.types import EulerConfig
from numpyro_sb.numerics.arguments import is_traced, validate_count
from numpyro_sb.numerics.float64 import widen_array
from numpyro_sb.numerics.tracing import FunctionTracer, TracedFunction, list_primitives

MIN_WALKERS, _MAX_WALKERS = 4, 2048


def prepare_argument(leaf: Any) -> Any:
    # JAX remembers its conversion of an array by identity, which a view does not share.
    return (
        leaf if is_traced(leaf) else widen_array(leaf.view() if type(leaf) is np.ndarray else leaf)
    )


@dataclasses.dataclass(eq=False, repr=False)
class TargetTracer:
    """The part of a kernel that defines its target."""

    model: Callable[..., Any] | None = None
    potential_fn: Callable[[Any], Array] | None = None
    _: dataclasses.KW_ONLY
    init_strategy: Any = init_to_uniform
    forward_mode_differentiation: bool = False
    use_gradient: bool = True
    num_walkers: int | None = None
    use_float64: bool = True
    euler: EulerConfig | None = dataclasses.field(default=None, init=False)
    latest_target: Target | None = dataclasses.field(default=None, init=False)

    def _validate_options(self) -> None:
        if (self.model is None) == (self.potential_fn is None):
            given = "neither" if self.model is None else "both"
            raise ValueError(f"Give exactly one of `model` and `potential_fn`; got {given}.")
        for name in "model", "potential_fn", "init_strategy":
            if (value := getattr(self, name)) is not None and not callable(value):
                raise TypeError(f"`{name}` must be callable, not {type(value).__name__}.")
        if self.forward_mode_differentiation and not self.use_gradient:
            raise ValueError("forward_mode_differentiation=True contradicts use_gradient=False.")
        if self.num_walkers is not None:
            validate_count(self.num_walkers, "num_walkers", MIN_WALKERS, _MAX_WALKERS)
        self.init_strategy = _normalize_init_strategy(self.init_strategy)

    @property
    def differentiation(self) -> Differentiation:
        if self.forward_mode_differentiation:
            return "forward"
        return "auto" if self.use_gradient else "none"

    def bind(self, arguments: Arguments) -> BoundModel:
        assert self.model is not None
        return BoundModel(
            self.model, *jax.tree.map(widen_array, arguments) if is_traced(arguments) else arguments
        )

    def structure(self, arguments: Arguments, initial: Any) -> Structure:
        """The target's layout and caveats. A subclass may override this."""
        return (
            Structure(Layout.from_position(initial))
            if self.model is None
            else self.bind(arguments).read_structure()
        )

    def log_density(self, structure: Structure, arguments: Arguments, flat: Array) -> Array:
        """The target, unnormalised, at one flat point. A subclass may override this."""
        position = structure.layout.unflatten(flat)
        if self.potential_fn is not None:
            return -jnp.asarray(self.potential_fn(position))
        return self.bind(arguments).compute_log_density(structure, position)

    def _trace_functions(
        self, tracer: FunctionTracer, structure: Structure, arguments: Arguments
    ) -> dict[str, TracedFunction]:
        """What is needed of the model besides its density and `constrain`."""
        if self.model is None:
            return {}
        layout, flat = structure.layout, np.zeros(structure.layout.dim)

        def draw_initial(seed: Array) -> Array:
            key = jax.random.wrap_key_data(seed, impl="threefry2x32")
            return layout.flatten(self.bind(arguments).draw_initial(key, self.init_strategy))

        functions = {
            **trace_analysis_functions(tracer, lambda: self.bind(arguments), structure),
            "compute_start": tracer.trace(
                lambda *x: self.bind(arguments).compute_start(layout, *x), flat, flat[0]
            ),
        }
        # One value of a discrete site says nothing of the others.
        if structure.enumeration_dim is None:
            functions["classify_sites"] = tracer.trace(
                lambda x: faults.classify_sites(self.bind(arguments), layout.unflatten(x)), flat
            )
        if self.init_strategy.func is not init_to_uniform:
            functions["draw_initial"] = tracer.trace(draw_initial, np.zeros(2, np.uint32))
        return functions

    def _trace_in_current_precision(
        self, tracer: FunctionTracer, original: Arguments, initial: Any
    ) -> Target:
        with jax.ensure_compile_time_eval():
            arguments = jax.tree.map(prepare_argument, original)
        structure = self.structure(arguments, initial)
        layout = structure.layout

        def compute_log_density(flat: Array) -> Array:
            value = self.log_density(structure, arguments, flat)
            if jnp.shape(value) != ():
                raise ValueError(
                    "The log density must return one scalar, but it returned shape "
                    f"{jnp.shape(value)}."
                )
            return jnp.asarray(value, float) + (
                jax.scipy.stats.norm.logpdf(flat[0]) if layout.is_empty else 0
            )

        flat = np.zeros(layout.dim)
        value, functions = tracer.trace(compute_log_density, flat), {}
        if self.model is not None:
            functions["constrain"] = tracer.trace(
                lambda x: self.bind(arguments).constrain(structure, x), layout.unflatten(flat)
            )
        digest = (value.program, *(each.program for each in functions.values()), tracer.data_digest)
        if (
            (latest := self.latest_target)
            and latest.digest == digest
            and latest.structure == structure
            and not is_traced(value, functions)
        ):
            return dataclasses.replace(latest, arguments=original)
        gradient = trace_gradient(tracer, compute_log_density, layout.dim, self.differentiation)
        density = make_density(tracer, value, gradient, layout.dim)
        worker_count = max((each.count_parallel_calls() for each in density.externals), default=0)
        value_cost = estimate_function_cost(value).microseconds
        gradient_cost = estimate_function_cost(gradient).microseconds if gradient else None
        config = choose_config(
            layout.site_sizes, value_cost, gradient_cost, self.num_walkers, self.euler, worker_count
        )
        functions |= self._trace_functions(tracer, structure, arguments)
        return Target(
            structure,
            config,
            jax.config.jax_enable_x64,
            digest,
            original,
            density,
            {
                name: mark_external_calls(each, Purpose.POSTPROCESSING)
                for name, each in functions.items()
            },
        )

    def trace_target(self, arguments: Arguments, initial: Any = None) -> Target:
        """A snapshot of the target as it is now, in float64 unless the model insists on float32."""
        target, make_tracer = (
            None,
            partial(FunctionTracer, self.model or self.potential_fn, arguments),
        )
        if self.use_float64 and not jax.config.jax_enable_x64:
            tracer = make_tracer()
            with jax.enable_x64(), contextlib.suppress(TypeError):  # such as a float32 loop carry
                target = self._trace_in_current_precision(tracer, arguments, initial)
            tracer.release_conversions()
            # `jax.random` gives other numbers for the same key in float64.
            if (
                target
                and target.density
                and "random_bits" in list_primitives(target.density.value.program.jaxpr)
            ):
                target = None
        target = target or self._trace_in_current_precision(make_tracer(), arguments, initial)
        self.latest_target = target if target.is_concrete else self.latest_target
        return target

    def find_target(self, arguments: Arguments, initial: Any, *known: Target) -> Target:
        """A snapshot of these very arguments if there is one, and otherwise a new one."""
        for target in (*known, self.latest_target):
            if target and target.was_traced_with(arguments):
                return target
        return self.trace_target(arguments, initial)
