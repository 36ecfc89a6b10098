"""One typed view of a finished run, whether it came from `MCMC` or from `sample`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro.infer import MCMC

from numpyro_sb.adaptation.evaluator import DensityEvaluator
from numpyro_sb.infer.chain_result import ChainResult, fetch_arrays, read_chains
from numpyro_sb.infer.kernel import FollmerKernel
from numpyro_sb.infer.state import FollmerState
from numpyro_sb.infer.target import Arguments, Target
from numpyro_sb.numerics.tracing import TracedFunction


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class SampleResult:
    """What `sample` returns. It is a pytree, with the two getters of a finished `MCMC`."""

    draws: Any
    extra_fields: dict[str, jax.Array]
    last_state: FollmerState
    sampler: FollmerKernel = dataclasses.field(metadata={"static": True})

    def get_samples(self, group_by_chain: bool = False) -> Any:
        """Draws shaped like the example position, after a draw axis, or chain and draw axes."""
        return _group_draws(self.draws, group_by_chain)

    def get_extra_fields(self, group_by_chain: bool = False) -> dict[str, jax.Array]:
        """`potential_energy`, `accept_prob` and `diverging`, by draw."""
        return _group_draws(self.extra_fields, group_by_chain)


def _group_draws(tree: Any, by_chain: bool) -> Any:
    return tree if by_chain else jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), tree)


@jax.jit
def _unconstrain_draws(describe_draw: TracedFunction, values: Any) -> Any:
    return jax.lax.map(
        lambda draw: describe_draw(jax.tree.map(lambda x: jnp.asarray(x, float), draw)).flat,
        values,
        batch_size=16,
    )


@dataclasses.dataclass(frozen=True)
class Run:
    kernel: FollmerKernel
    fitted_target: Target  # the state's, which may lack its functions or be that of earlier data
    arguments: Arguments
    chains: list[ChainResult]
    samples: Any  # by chain

    @staticmethod
    def from_result(run: MCMC | SampleResult) -> Run:
        if not isinstance(run, MCMC | SampleResult):
            raise TypeError(
                f"Expected a finished MCMC or the result of sample, not {type(run).__name__}."
            )
        if not isinstance(run.sampler, FollmerKernel):
            raise TypeError(
                f"Expected a run of a numpyro_sb kernel, not of {type(run.sampler).__name__}."
            )
        state = run.last_state
        chains = [] if state is None else read_chains(state)
        if not (chains and all(chain.statistics.draw_count for chain in chains)):
            raise ValueError("This MCMC has no draws yet: call its `run` first.")
        arguments = (run._args, run._kwargs) if isinstance(run, MCMC) else ((), {})
        return Run(
            run.sampler,
            state.target,
            arguments,
            chains,
            fetch_arrays(run.get_samples(group_by_chain=True)),
        )

    @property
    def num_chains(self) -> int:
        return len(self.chains)

    @property
    def num_draws(self) -> int:
        return next((leaf.shape[1] for leaf in jax.tree.leaves(self.samples)), 0)

    def is_sampled(self, target: Target | None) -> bool:
        """Whether `target` has the log densities that the walkers last saw."""
        if not (
            target
            and target.density
            and target.structure.layout == self.fitted_target.structure.layout
        ):
            return False
        chain = self.chains[0]
        with jax.enable_x64(target.use_x64):
            evaluator = DensityEvaluator.from_density(target.density, self.fitted_target.config, 0)
            actual = evaluator.evaluate(
                chain.reference.transport.apply(chain.walkers.latent).position
            ).log_density
        # A program that takes the data as inputs may have had it rounded to float32.
        is_rounded = (
            self.fitted_target.has_dynamic_arguments
            or self.fitted_target.digest is None
            or not target.use_x64
        )
        errors = abs(actual - chain.walkers.log_density) / (100 + abs(actual))
        return bool(np.median(errors) < (1e-4 if is_rounded else 1e-9))

    @functools.cached_property
    def target(self) -> Target:
        """The snapshot that the draws came from."""
        layout = self.fitted_target.structure.layout
        known = [self.fitted_target, self.kernel.latest_target]
        for target in known[:: -1 if self.fitted_target.has_dynamic_arguments else 1]:
            if target and self.is_sampled(target):
                return dataclasses.replace(target, config=self.fitted_target.config)
        target = self.kernel.trace_target(self.arguments, layout.unflatten(np.zeros(layout.dim)))
        if not self.is_sampled(target):
            raise ValueError(
                "The model or its data has changed since this run, whose snapshot was not kept. "
                "Restore them, or run it again."
            )
        return dataclasses.replace(target, config=self.fitted_target.config)

    def make_evaluator(self, seed: list[int]) -> DensityEvaluator:
        """Use it under `jax.enable_x64(self.target.use_x64)`."""
        assert self.target.density is not None
        evaluator = DensityEvaluator.from_density(self.target.density, self.target.config, seed)
        bound = min(chain.parameters.min_log_prior for chain in self.chains)
        evaluator.prior_bound.min_log_prior = bound
        return evaluator

    def get_latents(self, *, by_chain: bool = False, strict: bool = True) -> Any:
        """The draws without deterministic sites. If `strict`, all must have been collected."""
        draws, layout = self.samples, self.fitted_target.structure.layout
        if self.kernel.model is not None:
            names = list(layout.unflatten(np.zeros(layout.dim)))
            if strict and (missing := set(names) - set(draws)):
                raise ValueError(f"The run did not collect the sites {sorted(missing)}.")
            draws = {name: draws[name] for name in names if name in draws}
        return _group_draws(draws, by_chain)

    def unconstrain_draws(self, kept: Any = slice(None)) -> jax.Array:
        """The `kept` draws of all chains, as flat rows."""
        draws = jax.tree.map(lambda x: x[kept], self.get_latents())
        if self.kernel.model is None:
            return jax.vmap(self.fitted_target.structure.layout.flatten)(draws)
        return self.target.call(_unconstrain_draws, "describe_draw", draws)
