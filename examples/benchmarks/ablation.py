"""What each part of the sampler contributes, on a small target where it should matter.

Each cell is one chain of 4,096 draws. It gives the lowest bulk or tail ESS per 1,000 evaluations,
warm-up included. A run is right if that ESS is at least 100 and it meets every known quantile
within five Monte Carlo standard errors. A disabled kind of move is replaced by draws from q that
take as many evaluations.
"""

import argparse
import contextlib
import functools
import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple
from unittest import mock

import jax
import numpy as np
import numpyro
import small_targets
from small_targets import MAX_STANDARD_ERRORS, measure_error, resume_chain, warm_up_chain

import numpyro_sb as sb
from numpyro_sb.adaptation import adapt, refinement, scale_terms, search, tuning
from numpyro_sb.adaptation.state import AdaptationState
from numpyro_sb.mcmc.transport import MarginalMap
from numpyro_sb.mcmc.types import KernelParameters, Move, Schedule
from numpyro_sb.workflow.statistics import summarize_coordinates

DRAW_COUNT = 4096
# Below this ESS, the standard errors are too large to show that a run is right.
_MIN_ESS = 100

TARGETS = {
    "two_modes": small_targets.make_student_modes(16, 3.0, (0.7, 0.3)),
    "near_gaussian": small_targets.make_log_gamma(16, 30.0),
    "skewed": small_targets.make_log_gamma(16, 0.5),
    "funnel": small_targets.make_funnel(10),
    "banana": small_targets.make_bananas(1, 0.1),
    "eight_bananas": small_targets.make_bananas(8, 1.0),
    "double_wells": small_targets.make_double_wells(10, is_rotated=False),
    "rotated_wells": small_targets.make_double_wells(10, is_rotated=True),
}


class Part(NamedTuple):
    target_name: str
    patches: list[AbstractContextManager]


def patch_function(module: object, name: str, replacement: Callable) -> AbstractContextManager:
    return mock.patch.object(module, name, autospec=True, side_effect=replacement)


def disable_move(move: Move) -> AbstractContextManager:
    """In every round and pilot of warm-up too, so that tuning measures the replacement."""
    make_parameters = AdaptationState.make_parameters

    def replace_move(state: AdaptationState, schedule: Schedule) -> KernelParameters:
        counts = schedule.move_counts.copy()
        evaluation_count = schedule.num_integration_steps if move == Move.HMC else 1
        counts[Move.INDEPENDENCE] += counts[move] * evaluation_count
        counts[move] = 0
        return make_parameters(state, schedule._replace(move_counts=counts))

    return patch_function(AdaptationState, "make_parameters", replace_move)


PARTS = {
    # With no budget, the search ends at the first mode.
    "mode_search": Part(
        "two_modes", [mock.patch.multiple(search, _BASE_EVALUATIONS=0, _BASE_MICROSECONDS=0)]
    ),
    "importance_refinement": Part(
        "near_gaussian", [patch_function(adapt, "refine_without_mcmc", lambda _: False)]
    ),
    "marginal_map": Part(
        "skewed",
        [
            patch_function(
                refinement, "fit_marginal_map", lambda x, *_: MarginalMap.make_identity(len(x))
            )
        ],
    ),
    "conditional_map": Part(
        "funnel",
        [patch_function(scale_terms, "_find_terms", lambda *_: [])],
    ),
    "mixture_splitting": Part(
        "banana", [patch_function(refinement, "split_components", lambda *_: None)]
    ),
    "coordinate_moves": Part("double_wells", [disable_move(Move.COORDINATE)]),
    "component_swap": Part("two_modes", [disable_move(Move.COMPONENT_SWAP)]),
    "hmc": Part("eight_bananas", [disable_move(Move.HMC)]),
    "tempered_transition": Part(
        "rotated_wells",
        [patch_function(tuning, "tune_tempering", lambda _, schedule, __: (schedule, None))],
    ),
}


class Measurement(NamedTuple):
    efficiency: float  # ESS per 1,000 evaluations
    is_right: bool


@functools.cache
def measure_run(target_name: str, seed: int, disabled_part: str | None = None) -> Measurement:
    target = TARGETS[target_name]
    with contextlib.ExitStack() as stack:
        for patch in PARTS[disabled_part].patches if disabled_part else []:
            stack.enter_context(patch)
        state = warm_up_chain(target, seed)
    run = resume_chain(target, state, seed, DRAW_COUNT)
    summary = summarize_coordinates(np.asarray(run.get_samples(group_by_chain=True)))
    ess = np.nan_to_num([summary["ess_bulk"], summary["ess_tail"]]).min()
    warmup_count = jax.device_get(state.chain.report).unpack().evaluation_count
    evaluation_count = warmup_count + run.get_extra_fields()["num_steps"].sum()
    is_right = ess >= _MIN_ESS and measure_error(target, run) < MAX_STANDARD_ERRORS
    return Measurement(float(1000 * ess / evaluation_count), bool(is_right))


def format_cells(measurements: list[Measurement]) -> str:
    """The median over seeds, and how many of them were right."""
    efficiencies, are_right = zip(*measurements, strict=True)
    return f"{np.median(efficiencies):.3g} | {sum(are_right)} of {len(are_right)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", choices=list(PARTS), help="all by default")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    args = parser.parse_args()
    numpyro.enable_x64()
    warnings.simplefilter("ignore", sb.SamplingWarning)
    print("| Part | Target | With it | Right | Without it | Right |")
    print("| --- " * 6 + "|")
    for part in args.parts or PARTS:
        name = PARTS[part].target_name
        enabled = format_cells([measure_run(name, seed) for seed in args.seeds])
        disabled = format_cells([measure_run(name, seed, part) for seed in args.seeds])
        print(f"| `{part}` | `{name}` | {enabled} | {disabled} |", flush=True)


if __name__ == "__main__":
    main()
