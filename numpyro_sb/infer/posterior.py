"""The draws of any finished run, whatever its kernel, with the model that they came from."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from numpyro.infer import MCMC

from numpyro_sb.infer.chain_result import fetch_arrays
from numpyro_sb.infer.follmer import SchrodingerFollmer
from numpyro_sb.infer.kernel import FollmerKernel, call_traced
from numpyro_sb.infer.layout import Layout
from numpyro_sb.infer.model import Position, Structure, find_dependent_outputs
from numpyro_sb.infer.pointwise import DrawDescription
from numpyro_sb.infer.run import Run, SampleResult
from numpyro_sb.infer.target import Arguments, Target
from numpyro_sb.infer.target_tracer import prepare_argument
from numpyro_sb.mcmc.density import map_columns
from numpyro_sb.numerics.tracing import FunctionTracer, TracedFunction

# Rows per call, so that one compiled program serves any number of them.
_CHUNK_SIZE = 128
_MAX_BATCH_VALUES = 2**20
_map_columns = jax.jit(map_columns)


def choose_batch_size(values_per_row: int) -> int:
    """Rows per call of a `Posterior.vectorize` function, in whole chunks and bounded memory."""
    return _CHUNK_SIZE * max(1, _MAX_BATCH_VALUES // values_per_row // _CHUNK_SIZE)


class ModelChangedError(ValueError):
    def __str__(self) -> str:
        return "The model or its data has changed since this run. Restore them, or run it again."


class Posterior:
    """`run` is the `Run` of one of this package's kernels, and otherwise None.

    For another kernel, `kernel` is a new one of the same model, if there is a model.
    """

    def __init__(self, result: MCMC | SampleResult) -> None:
        self.result = result
        self.run: Run | None = None
        self.kernel: FollmerKernel | None
        self.arguments: Arguments
        if not isinstance(result, MCMC) or isinstance(result.sampler, FollmerKernel):
            run = self.run = Run.from_result(result)
            self.kernel, self.arguments, self.samples = run.kernel, run.arguments, run.samples
        elif result.last_state is None:
            raise ValueError("This MCMC has no draws yet: call its `run` first.")
        else:
            model = getattr(result.sampler, "model", None)
            self.kernel = None if model is None else SchrodingerFollmer(model)
            self.arguments = result._args, result._kwargs
            self.samples = fetch_arrays(result.get_samples(group_by_chain=True))
        arrays = jax.tree.leaves((self.samples, result.get_extra_fields(group_by_chain=True)))
        self.num_chains: int = arrays[0].shape[0]
        self.num_draws: int = arrays[0].shape[1]

    @property
    def has_model(self) -> bool:
        return self.kernel is not None and self.kernel.model is not None

    def get_model_kernel(self, caller: str) -> FollmerKernel:
        if self.kernel is None or self.kernel.model is None:
            raise ValueError(f"{caller} needs a run of a NumPyro model, not of a bare density.")
        return self.kernel

    def raise_for_modified_target(self, caller: str) -> None:
        if not isinstance(self.get_model_kernel(caller), SchrodingerFollmer):
            raise ValueError(
                f"{caller} needs draws of the model's posterior, but {type(self.kernel).__name__} "
                "samples another target."
            )

    def _matches_last_state(self, kernel: FollmerKernel, structure: Structure) -> bool:
        """Whether the model gives the potential energy that another kernel last saw, if any."""
        state = self.result.last_state
        if not (hasattr(state, "potential_energy") and hasattr(state, "z")):
            return True
        first = (0,) * np.ndim(state.potential_energy)
        expected, position = jax.tree.map(
            lambda x: x[first], fetch_arrays((state.potential_energy, state.z))
        )
        if Layout.from_position(position) != structure.layout:
            return False
        plain = structure._replace(angles=(), imputed_sites=())
        actual = jax.jit(lambda x: -kernel.bind(self.arguments).compute_log_density(plain, x))
        return bool(abs(actual(position) - expected) < 1e-3 * (100 + abs(expected)))

    @functools.cached_property
    def target(self) -> Target:
        if self.run:
            return self.run.target
        assert self.kernel is not None
        target = self.kernel.trace_target(self.arguments)
        if not self._matches_last_state(self.kernel, target.structure):
            raise ModelChangedError
        return target

    @property
    def structure(self) -> Structure:
        return self.target.structure

    @functools.cached_property
    def is_model_unchanged(self) -> bool:
        """Whether the model, traced now, is still the one that was sampled."""
        if self.run is None:
            return self.target is not None
        current = copy.copy(self.run.kernel).trace_target(self.arguments)
        return current.digest == self.target.digest or self.run.is_sampled(current)

    def raise_if_model_changed(self) -> None:
        if not self.is_model_unchanged:
            raise ModelChangedError

    def trace(self, function: Callable[..., Any], *examples: Any) -> TracedFunction:
        """A snapshot of `function(model, *inputs)`, in the run's precision."""
        self.raise_if_model_changed()
        assert self.kernel is not None
        tracer = FunctionTracer(self.kernel.model, self.arguments)
        with jax.enable_x64(self.target.use_x64):
            model = self.kernel.bind(jax.tree.map(prepare_argument, self.arguments))
            traced = tracer.trace(functools.partial(function, model), *examples)
        if self.target.use_x64 and not jax.config.jax_enable_x64:
            tracer.release_conversions()
        return traced

    def vectorize(self, function: Callable[[Any], Any], example: Any) -> Callable[..., Any]:
        """Map a function that is built of snapshots over the leading axis of real NumPy arrays.

        Results keep the run's precision, unless `is_narrowed` asks for JAX's current one.
        """
        layout, use_x64 = Layout.from_position(example), self.target.use_x64
        with jax.enable_x64(use_x64):
            traced = FunctionTracer(self.kernel, self.arguments).trace(
                lambda flat: function(layout.unflatten(flat)), np.zeros(layout.dim)
            )

        def apply(inputs: Any, *, is_narrowed: bool = False) -> Any:
            leaves, outputs = jax.tree.leaves(inputs), None
            count = len(leaves[0]) if leaves else 1

            def allocate(x: np.ndarray) -> np.ndarray:
                dtype = jax.dtypes.canonicalize_dtype(x.dtype) if is_narrowed else x.dtype
                return np.empty((count, *x.shape[:-1]), dtype)

            for start in range(0, count, _CHUNK_SIZE):
                rows = slice(start, min(start + _CHUNK_SIZE, count))
                size, columns = rows.stop - start, np.zeros((layout.dim, _CHUNK_SIZE))
                if not layout.is_empty:
                    columns[:, :size] = np.hstack([x[rows].reshape(size, -1) for x in leaves]).T
                    columns[:, size:] = columns[:, :1]
                with jax.enable_x64(use_x64):
                    chunk = jax.device_get(_map_columns(traced, columns))
                outputs = jax.tree.map(allocate, chunk) if outputs is None else outputs
                for output, x in zip(*map(jax.tree.leaves, (outputs, chunk)), strict=True):
                    output[rows] = np.moveaxis(x[..., :size], -1, 0)
            return outputs

        return apply

    @functools.cached_property
    def example_values(self) -> Position:
        """Zeros in the shape of each continuous latent site."""
        layout = self.structure.layout
        position = layout.unflatten(np.zeros(layout.dim))
        if not self.has_model:
            return position
        with jax.enable_x64(self.target.use_x64):
            values = jax.eval_shape(lambda x: self.target.functions["constrain"](x), position)
        return {name: np.zeros(values[name].shape) for name in position}

    @property
    def missing_sites(self) -> list[str]:
        """The latent sites that the run did not collect."""
        return [name for name in self.example_values if name not in self.samples]

    def get_flat_samples(self) -> Any:
        count = self.num_chains * self.num_draws
        return jax.tree.map(lambda x: x.reshape(count, *x.shape[2:]), self.samples)

    def get_latents(self) -> Any:
        """The draws of the continuous latent sites, chain after chain."""
        samples = self.get_flat_samples()
        if not self.has_model:
            return samples
        if self.missing_sites:
            raise ValueError(f"The run did not collect the sites {self.missing_sites}.")
        return {name: samples[name] for name in self.example_values}

    def describe_draw(self, values: Position) -> DrawDescription:
        return self.target.functions["describe_draw"](values)

    @functools.cached_property
    def unconstrain(self) -> Callable[..., np.ndarray]:
        """The function from draws of the latent sites to flat rows."""
        if self.has_model:
            return self.vectorize(lambda x: self.describe_draw(x).flat, self.example_values)
        return self.vectorize(self.structure.layout.flatten, self.example_values)

    def get_last_positions(self) -> Position:
        """Each chain's last draw, unconstrained. Sites that were not collected are zero."""
        layout = self.structure.layout
        if self.missing_sites:
            return layout.unflatten(np.zeros((self.num_chains, layout.dim)))
        last = {name: self.samples[name][:, -1] for name in self.example_values}
        return layout.unflatten(np.nan_to_num(self.unconstrain(last), posinf=0, neginf=0))

    @functools.cached_property
    def constrain(self) -> Callable[..., Any]:
        """The function from flat rows to draws, with the deterministic sites."""
        layout, functions = self.structure.layout, self.target.functions
        constrain = functions.get("constrain", lambda position: position)
        return self.vectorize(lambda x: constrain(layout.unflatten(x)), np.zeros(layout.dim))

    @functools.cached_property
    def latent_dependence(self) -> DrawDescription:
        """Which entries of `describe_draw` read a continuous latent site."""
        with jax.enable_x64(self.target.use_x64):
            return find_dependent_outputs(self.describe_draw, self.example_values)

    @functools.cached_property
    def first_draw(self) -> DrawDescription:
        """The data, the masks and the shapes of the terms, in NumPy arrays."""
        samples = self.get_flat_samples()
        values = {
            name: samples[name][0].astype(float) if name in samples else zeros
            for name, zeros in self.example_values.items()
        }
        with jax.enable_x64(self.target.use_x64):
            return jax.device_get(call_traced(self.target.functions["describe_draw"], values))

    @property
    def prior_factors(self) -> tuple[str, ...]:
        """Factors that are not likelihood: those of angles, and normalising constants."""
        constants = [
            name
            for name in self.structure.factor_sites
            if not self.latent_dependence.log_likelihoods[name]
            and self.first_draw.log_likelihoods[name].size == 1
        ]
        return (*self.structure.angle_factors, *constants)
