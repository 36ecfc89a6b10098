"""A target as it was when a run began: every function of it that the run or its analysis needs."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any

import jax

from numpyro_sb.external.host_function import HostFunction
from numpyro_sb.infer.model import Structure
from numpyro_sb.mcmc.density import TracedDensity
from numpyro_sb.mcmc.types import SamplerConfig
from numpyro_sb.numerics.arguments import is_traced
from numpyro_sb.numerics.float64 import call_with_precision
from numpyro_sb.numerics.tracing import TracedFunction

type Arguments = tuple[tuple[Any, ...], dict[str, Any]]


@dataclasses.dataclass(eq=False, repr=False)
class Target:
    """A model is Python, which reads its globals and closures afresh at each trace. This does not.

    It is a static part of the chain's state, so `MCMC` compiles anew when it changes.
    """

    structure: Structure
    config: SamplerConfig
    use_x64: bool
    digest: Any  # of the density, the postprocessing and their data
    arguments: Arguments | None = None  # the objects that were traced
    density: TracedDensity | None = None
    functions: dict[str, TracedFunction] = dataclasses.field(default_factory=dict)
    # Under `jit_model_args`, MCMC's program takes the data as inputs, and serves all such targets.
    has_dynamic_arguments: bool = False

    def __hash__(self) -> int:
        return hash(self.structure.layout)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Target) or (self.structure, self.config) != (
            other.structure,
            other.config,
        ):
            return False
        return (
            self.has_dynamic_arguments or other.has_dynamic_arguments or self.digest == other.digest
        )

    def __repr__(self) -> str:
        return f"Target({hash(self.digest):x}; a nondeterministic model differs by chain)"

    def __reduce__(self) -> tuple[Any, ...]:
        """A jaxpr cannot be pickled, so the model is traced again after loading."""
        return Target, (self.structure, self.config, self.use_x64, None)

    @property
    def is_concrete(self) -> bool:
        """Whether it has its functions, and they hold no value of an enclosing trace."""
        return self.density is not None and not is_traced(
            self.density, self.functions, self.arguments
        )

    @functools.cached_property
    def externals(self) -> tuple[HostFunction, ...]:
        return self.density.externals if self.density else ()

    def drop_tracers(self) -> Target:
        return self if self.is_concrete else Target(self.structure, self.config, self.use_x64, None)

    def was_traced_with(self, arguments: Arguments) -> bool:
        own, other = (jax.tree.flatten(each) for each in (self.arguments, arguments))
        return (
            self.is_concrete
            and operator.eq(own[1], other[1])
            and all(a is b for a, b in zip(own[0], other[0], strict=True))
        )

    def call(self, program: Callable[..., Any], name: str, *inputs: Any) -> Any:
        """`program(functions[name], *inputs)` in the target's precision, with results in JAX's."""
        function = self.functions[name]
        if is_traced(function, inputs):
            return call_with_precision(self.use_x64, program, function, *inputs)
        with jax.enable_x64(self.use_x64), jax.ensure_compile_time_eval():
            outputs = jax.device_get(program(function, *inputs))
        for external in self.externals:
            external.raise_deferred_error()
        return jax.device_put(outputs)
