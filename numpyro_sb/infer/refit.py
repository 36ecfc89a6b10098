"""Sample a run's model again, with some of its terms masked or raised to a power."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpyro.primitives import Messenger

from numpyro_sb.adaptation.estimators import GROUP_SIZE
from numpyro_sb.adaptation.report import DEFAULT_NUM_WARMUP
from numpyro_sb.infer import sites
from numpyro_sb.infer.chain_result import read_chains
from numpyro_sb.infer.kernel import FollmerKernel
from numpyro_sb.infer.posterior import Posterior
from numpyro_sb.infer.run import Run
from numpyro_sb.infer.state import FollmerState
from numpyro_sb.infer.target import Arguments, Target

# Changes a sample site in place, given the vector of weights.
type Reweight = Callable[[sites.Site, Array], None]


class Refit(NamedTuple):
    """One chain. `run.samples` are flat unconstrained rows, each walker's together."""

    run: Run
    last_state: FollmerState  # which makes it a `warm_start`

    @property
    def points(self) -> np.ndarray:
        return self.run.samples[0]

    def list_problems(self) -> list[str]:
        return list(self.run.chains[0].report.list_problems())


class _ReweightSites(Messenger):
    def __init__(self, fn: Callable[..., Any], reweight: Reweight, weights: np.ndarray) -> None:
        super().__init__(fn)
        self.reweight, self.weights = reweight, weights

    def process_message(self, msg: Any) -> None:
        if msg["type"] == "sample":
            self.reweight(msg, jnp.asarray(self.weights))


class _SnapshotKernel(FollmerKernel):
    """Warms up on `latest_target`, without tracing the model again."""

    def trace_target(self, arguments: Arguments, initial: Any = None) -> Target:
        assert self.latest_target is not None
        return self.latest_target


class Refitter:
    """The model is traced and compiled once, with the weights as one of its arrays."""

    def __init__(self, posterior: Posterior, reweight: Reweight, weight_count: int) -> None:
        posterior.raise_if_model_changed()
        self._posterior, self._kernel = posterior, posterior.get_model_kernel("A refit")
        assert self._kernel.model is not None
        # Random values identify the weights among the snapshot's arrays.
        self._placeholder = np.random.default_rng(0).uniform(1, 2, weight_count)
        kernel = FollmerKernel(
            _ReweightSites(self._kernel.model, reweight, self._placeholder),
            init_strategy=self._kernel.init_strategy,
            forward_mode_differentiation=self._kernel.forward_mode_differentiation,
            use_gradient=self._kernel.use_gradient,
            num_walkers=self._kernel.num_walkers,
            use_float64=posterior.target.use_x64,
        )
        self._target = kernel.trace_target(posterior.arguments)

    def _set_weights(self, weights: np.ndarray) -> Target:
        def replace(leaf: Array) -> Array:
            is_placeholder = (
                leaf.shape == weights.shape
                and jnp.issubdtype(leaf.dtype, jnp.floating)
                and np.array_equal(leaf, self._placeholder.astype(leaf.dtype))
            )
            return jax.device_put(weights.astype(leaf.dtype)) if is_placeholder else leaf

        target = self._target
        with jax.enable_x64(target.use_x64):
            density, functions = jax.tree.map(replace, (target.density, target.functions))
        digest = target.digest, weights.tobytes()
        return dataclasses.replace(target, digest=digest, density=density, functions=functions)

    def refit(
        self, key: Array, weights: np.ndarray, num_samples: int, earlier: Refit | None = None
    ) -> Refit:
        """At least `num_samples` draws, starting from the fit of `earlier` or of the run.

        Another kernel's run has no fit, so its last draw is then one of the start points.
        """
        posterior, target = self._posterior, self._set_weights(weights)
        warm_start = earlier or (posterior.result if posterior.run else None)
        kernel = _SnapshotKernel(
            self._kernel.model, init_strategy=self._kernel.init_strategy, warm_start=warm_start
        )
        kernel.latest_target = target
        initial = None
        if warm_start is None:
            initial = jax.tree.map(lambda x: x[-1], posterior.get_last_positions())
        num_warmup = posterior.run.chains[0].report.num_warmup if posterior.run else 0
        state = kernel.init(key, max(int(num_warmup), DEFAULT_NUM_WARMUP), initial)

        # Warm-up's own program makes the draws, so nothing more is compiled.
        (chain,) = read_chains(state)
        run = Run(kernel, target, posterior.arguments, [chain], None)
        length = GROUP_SIZE * -(-num_samples // (GROUP_SIZE * target.config.num_walkers))
        with jax.enable_x64(target.use_x64):
            evaluator = run.make_evaluator([2, *chain.seed])
            walkers, record = evaluator.run_round(chain.parameters, chain.walkers, length)
        positions = record.position.transpose(1, 2, 0)
        chain = chain._replace(walkers=walkers, buffer=chain.buffer._replace(position=positions))
        samples = positions.reshape(1, -1, target.config.dim)
        return Refit(dataclasses.replace(run, chains=[chain], samples=samples), state)
