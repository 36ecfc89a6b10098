"""Warm up one chain: directly if its key is known, and otherwise through the host adapter."""

import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from numpyro_sb.adaptation.adapt import Adaptation, adapt
from numpyro_sb.adaptation.evaluator import DensityEvaluator
from numpyro_sb.adaptation.initialization import NowhereFiniteError
from numpyro_sb.adaptation.report import SamplingWarning, WarmupReport
from numpyro_sb.infer.chain_result import ChainResult
from numpyro_sb.infer.faults import describe_causes
from numpyro_sb.infer.host_adapter import run_on_host
from numpyro_sb.infer.starts import draw_pool, spread_over_scales
from numpyro_sb.infer.state import Chain
from numpyro_sb.infer.target import Target
from numpyro_sb.mcmc.buffer import RUNNING_STATISTICS_SIZE, DrawBuffer, DrawStatistics
from numpyro_sb.mcmc.component import MixtureComponent
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.types import (
    BIN_COUNT,
    CoordinateProposal,
    KernelParameters,
    Move,
    SamplerConfig,
    Schedule,
    Walkers,
)
from numpyro_sb.numerics.arguments import is_traced
from numpyro_sb.numerics.float64 import call_with_precision
from numpyro_sb.numerics.packing import pack_tree
from numpyro_sb.numerics.tracing import TracedFunction

_CLASSIFIED_POINT_COUNT = 16


@jax.jit(static_argnums=(1, 2))
def draw_start_pool(
    functions: dict[str, TracedFunction],
    dim: int,
    radius: float,
    seed: Array,
    initial: Array | None,
) -> Array:
    """`functions` holds the target's `compute_start` and `draw_initial`, where it has them."""
    if initial is None and "draw_initial" in functions:
        initial = functions["draw_initial"](seed)
    return draw_pool(seed, dim, functions.get("compute_start", spread_over_scales), initial, radius)


def get_start_functions(target: Target) -> dict[str, TracedFunction]:
    return {
        name: target.functions[name]
        for name in ("compute_start", "draw_initial")
        if name in target.functions
    }


def _make_template(config: SamplerConfig) -> Adaptation:
    """A result of `adapt` with the right shapes."""
    zeros, points = np.zeros(config.num_walkers), np.zeros((config.dim, config.num_walkers))
    unit = MixtureComponent.from_scale(np.zeros(config.dim), np.ones(config.dim), config.rank)
    parameters = KernelParameters(
        config.make_identity_transport(),
        Mixture.from_components([unit]).pad(config.max_components),
        CoordinateProposal(np.zeros((config.dim, BIN_COUNT + 1)), np.zeros(config.dim)),
        Schedule(np.zeros(len(Move))),
    )
    return Adaptation(
        parameters,
        Walkers(points, zeros, zeros),
        points,
        WarmupReport.make_empty(config.max_components),
    )


def _make_chain(
    adaptation: Adaptation, config: SamplerConfig, use_x64: bool, output_dtype: Any
) -> Chain:
    """Until the first fill, the buffer repeats the walkers' positions."""

    dtype = np.float64 if use_x64 else np.float32

    def cast(x: Any) -> np.ndarray:
        return np.asarray(x, np.int32 if np.asarray(x).dtype.kind == "i" else dtype)

    parameters, walkers, positions, report = jax.tree.map(cast, adaptation)
    statistics = np.zeros((len(DrawStatistics._fields), config.num_walkers))
    statistics[0] = -walkers.log_density
    buffer = (
        np.repeat(x[None], config.draws_per_walker, 0).astype(output_dtype)
        for x in (positions, statistics)
    )
    progress = walkers, np.zeros(RUNNING_STATISTICS_SIZE, dtype)
    return Chain(
        pack_tree(parameters, dtype),
        pack_tree(report, dtype),
        pack_tree(progress, dtype),
        DrawBuffer(*buffer),
    )


def warm_up_chain(
    target: Target,
    seed: Array,
    num_warmup: Any,
    initial: Array | None,
    radius: float,
    earlier: Sequence[Chain] = (),
) -> Chain:
    """`initial` is a flat position, and `radius` that of the box in which NUTS would start.

    One of the `earlier` chains, drawn at random, is the warm start.
    """
    config, density, output_dtype = target.config, target.density, jnp.result_type(float)
    assert density is not None
    make_chain = partial(
        _make_chain, config=config, use_x64=target.use_x64, output_dtype=output_dtype
    )

    def make_pool() -> Array:
        return draw_start_pool(get_start_functions(target), config.dim, radius, seed, initial)

    def classify(pool: Array) -> dict[str, Array]:
        function = None if config.is_external else target.functions.get("classify_sites")
        return jax.vmap(function, 1)(pool[:, :_CLASSIFIED_POINT_COUNT]) if function else {}

    def run_adaptation(
        evaluator: DensityEvaluator,
        pool: Any,
        num_warmup: Any,
        earlier: Sequence[Chain],
        get_causes: Callable[[], Any],
    ) -> Adaptation:
        warm_start = None
        if earlier:
            chain = earlier[int(evaluator.rng.integers(len(earlier)))]
            warm_start = ChainResult.from_chain(chain, []).to_warm_start()
        try:
            adaptation = adapt(
                evaluator,
                np.asarray(pool, float),
                int(num_warmup),
                float(np.finfo(output_dtype).eps),
                warm_start,
            )
        except NowhereFiniteError as error:
            raise ValueError(" ".join([str(error), *describe_causes(get_causes())])) from None
        for problem in adaptation.report.list_problems():
            warnings.warn(problem, SamplingWarning, stacklevel=1)
        return adaptation

    if target.is_concrete and not is_traced(seed, num_warmup, initial, earlier):
        with jax.enable_x64(target.use_x64), jax.core.eval_context():
            evaluator, pool = (
                DensityEvaluator.from_density(density, config, np.asarray(seed)),
                make_pool(),
            )
            return make_chain(
                run_adaptation(evaluator, pool, num_warmup, earlier, lambda: classify(pool))
            )

    def run_in_thread(
        evaluator: DensityEvaluator,
        pool: Any,
        num_warmup: Any,
        earlier: Sequence[Chain],
        causes: Any,
    ) -> Chain:
        return make_chain(run_adaptation(evaluator, pool, num_warmup, earlier, lambda: causes))

    def warm_up() -> Chain:
        template, pool = _make_template(config), make_pool()
        inputs = seed, pool, num_warmup, earlier, classify(pool)
        return run_on_host(
            run_in_thread,
            make_chain(template),
            density,
            config,
            (template.walkers, template.parameters),
            *inputs,
        )

    return call_with_precision(target.use_x64, warm_up, is_sequential=True)
