"""How many biased runs `diagnose` flags, and how many right runs it flags by mistake.

A run is one chain of 4,096 draws. An altered run resumes from a warm-up whose parameters, walkers
and mode count were changed to those of a worse warm-up; the model is unchanged. Any run counts as
biased only if it misses a known quantile by more than five Monte Carlo standard errors.
"""

import argparse
import dataclasses
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax
import numpy as np
import numpyro
import small_targets
from small_targets import MAX_STANDARD_ERRORS, measure_error, resume_chain, warm_up_chain

import numpyro_sb as sb
from numpyro_sb.adaptation.gaussian_fit import fit_gaussian
from numpyro_sb.adaptation.mixture_fit import select_components
from numpyro_sb.adaptation.reference import Reference, invert_transport
from numpyro_sb.adaptation.state import AdaptationState, make_schedule
from numpyro_sb.infer.run import Run, SampleResult
from numpyro_sb.infer.state import FollmerState
from numpyro_sb.infer.warmup import draw_start_pool
from numpyro_sb.mcmc.mixture import Mixture
from numpyro_sb.mcmc.transport import Transport
from numpyro_sb.mcmc.types import KernelParameters, Move, Schedule, Walkers
from numpyro_sb.numerics.packing import Packed, pack_tree

DRAW_COUNT = 4096
_RUNS_PER_WARMUP = 2


class Alteration(NamedTuple):
    reference: Reference
    schedule: Schedule
    step_size: float
    positions: np.ndarray  # as columns; the walkers are drawn from them


class Pilot(NamedTuple):
    """An unaltered run's parameters, and its draws as columns, each with its component."""

    reference: Reference
    schedule: Schedule
    step_size: float
    positions: np.ndarray
    labels: np.ndarray


# The second argument is the severity, from 0 to 1.
type Alter = Callable[[Pilot, float], Alteration]


def _keep_components(pilot: Pilot, is_kept: np.ndarray) -> Alteration:
    reference = select_components(pilot.reference, is_kept)
    positions = pilot.positions[:, is_kept[pilot.labels]]
    return Alteration(reference, pilot.schedule, pilot.step_size, positions)


def _keep_independence_moves(schedule: Schedule) -> Schedule:
    """HMC and coordinate moves cross the edge of q, which would leave few runs biased."""
    return make_schedule({Move.INDEPENDENCE: max(schedule.move_counts[Move.INDEPENDENCE], 4)})


def narrow_components(pilot: Pilot, severity: float) -> Alteration:
    """Scale every component by 0.35 to 0.15, which also narrows its wide part below π."""
    transport, mixture, _ = pilot.reference
    narrowed = mixture._replace(components=mixture.components.rescale(0.35 - 0.2 * severity))
    reference = pilot.reference._replace(mixture=narrowed)
    positions = transport.apply(reference.draw_latent(np.random.default_rng(0), 1024)).position
    schedule = _keep_independence_moves(pilot.schedule)
    return Alteration(reference, schedule, pilot.step_size, positions)


def remove_arm(pilot: Pilot, severity: float) -> Alteration:
    """Remove the components that hold the top 10% to 40% of coordinate 0."""
    transport, mixture, _ = pilot.reference
    centres = transport.apply(mixture.components.mean.T).position[0]
    limit = max(np.quantile(pilot.positions[0], 0.9 - 0.3 * severity), centres.min())
    alteration = _keep_components(pilot, centres <= limit)
    return alteration._replace(schedule=_keep_independence_moves(pilot.schedule))


def remove_mode(pilot: Pilot, severity: float) -> Alteration:
    """Remove one mode, from the lightest to the heaviest. The schedule stays as it was tuned."""
    _, mixture, mode_labels = pilot.reference
    order = np.argsort(np.bincount(mode_labels, mixture.weights))
    is_kept = mode_labels != order[min(int(severity * len(order)), len(order) - 1)]
    # A warm-up that found one mode stays as it is.
    return _keep_components(pilot, is_kept | ~is_kept.any())


def lengthen_step(pilot: Pilot, severity: float) -> Alteration:
    """HMC with steps of 0.3 to 0.9, on a Gaussian per mode and no transport.

    The transport has to go, since it leaves a funnel with no neck. The Gaussians are fitted to the
    draws whose coordinate 0, the log variance, is between -1 and 3.
    """
    transport, mixture, mode_labels = pilot.reference
    is_kept = abs(pilot.positions[0] - 1) < 2
    positions, modes = pilot.positions[:, is_kept], mode_labels[pilot.labels[is_kept]]
    components = [
        fit_gaussian(positions[:, modes == mode], None, mixture.get_component(0).rank)
        for mode in np.unique(modes)
    ]
    reference = Reference(
        Transport.make_identity(len(positions), len(transport.conditional.matrix)),
        Mixture.from_components(components, np.unique_counts(modes).counts),
        np.arange(len(components)),
    )
    schedule = make_schedule({Move.HMC: 4, Move.COMPONENT_SWAP: len(components) > 1})
    schedule = schedule._replace(num_integration_steps=np.int32(4))
    return Alteration(reference, schedule, 0.3 + 0.6 * severity, positions)


TARGETS = {
    "banana": small_targets.make_bananas(1, 0.3),
    "three_modes": small_targets.make_student_modes(4, 10.0, (0.6, 0.3, 0.1)),
    "funnel": small_targets.make_funnel(10),
    "two_funnels": small_targets.join_targets(
        small_targets.make_funnel(4), small_targets.make_student_modes(3, 30.0, (0.7, 0.3))
    ),
}
ALTERATIONS: dict[str, tuple[Alter, Alter]] = {
    "banana": (remove_arm, remove_arm),
    "three_modes": (remove_mode, narrow_components),
    "funnel": (lengthen_step, narrow_components),
    "two_funnels": (lengthen_step, remove_mode),
}
KINDS = {
    narrow_components: "truncated fit",
    remove_arm: "truncated fit",
    remove_mode: "removed mode",
    lengthen_step: "step too long",
    None: "unaltered",
}


def _pack_like(packed: Packed, value: object) -> Packed:
    """With the types of `packed`, so that nothing is compiled again."""
    leaves = [
        np.asarray(leaf, dtype).reshape(shape)
        for leaf, (shape, dtype) in zip(jax.tree.leaves(value), packed.specs, strict=True)
    ]
    return pack_tree(jax.tree.unflatten(packed.tree, leaves), packed.dtype)


def alter_state(
    state: FollmerState, pilot_run: SampleResult, alter: Alter, severity: float, seed: int
) -> FollmerState:
    """The warmed-up `state`, altered. `pilot_run` is an unaltered run from it."""
    run = Run.from_result(pilot_run)
    chain, config, evaluator = run.chains[0], run.target.config, run.make_evaluator([seed])
    draws = np.asarray(pilot_run.get_samples(), float).T
    latent = invert_transport(chain.reference.transport, draws)
    labels = chain.reference.mixture.compute_log_terms(latent).argmax(0)
    pilot = Pilot(
        chain.reference, chain.parameters.schedule, chain.walkers.step_size[0], draws, labels
    )
    reference, schedule, step_size, positions = alter(pilot, severity)

    positions = evaluator.rng.choice(positions, config.num_walkers, axis=1)
    walkers = Walkers(
        invert_transport(reference.transport, positions),
        np.full(config.num_walkers, step_size),
        evaluator.evaluate(positions).log_density,
    )
    # The coordinate proposal is refitted as in warm-up, so it keeps nothing of the original q.
    pool = np.asarray(draw_start_pool({}, config.dim, 2.0, state.seed, None), float)
    fitted = AdaptationState(evaluator, reference, walkers, pool, 1.0).make_parameters(schedule)
    parameters = KernelParameters(
        reference.transport,
        reference.mixture.pad(config.max_components),
        fitted.coordinate_proposal,
        schedule,
        chain.parameters.log_weight_offset,
    )
    report = chain.report._replace(
        mode_count=reference.mode_count,
        mode_labels=np.pad(
            reference.mode_labels, (0, config.max_components - reference.mixture.count)
        ),
    )
    packed = jax.device_get(state.chain)
    altered = packed._replace(
        parameters=_pack_like(packed.parameters, parameters),
        report=_pack_like(packed.report, report),
        progress=_pack_like(packed.progress, (walkers, packed.progress.unpack()[1])),
    )
    return dataclasses.replace(state, chain=altered)


class Result(NamedTuple):
    description: str
    kind: str
    error: float  # in Monte Carlo standard errors
    problems: list[str]

    @property
    def is_biased(self) -> bool:
        return self.error > MAX_STANDARD_ERRORS


def run_warmup_cases(name: str, seed: int) -> Iterator[Result]:
    """From one warm-up, an unaltered and an altered run for each of the target's alterations."""
    target, rng = TARGETS[name], np.random.default_rng([seed, *name.encode()])
    state = warm_up_chain(target, seed)
    for alter in ALTERATIONS[name]:
        severity, run_seed = rng.random(), int(rng.integers(2**31))
        pilot_run = resume_chain(target, state, run_seed, DRAW_COUNT)
        altered = alter_state(state, pilot_run, alter, severity, run_seed)
        altered_run = resume_chain(target, altered, run_seed + 1, DRAW_COUNT)
        for change, run in (None, pilot_run), (alter, altered_run):
            label = f"{change.__name__}({severity:.2f})" if change else "unaltered"
            yield Result(
                f"{name}, seed {seed}, {label}",
                KINDS[change],
                measure_error(target, run),
                sb.diagnose(run).problems,
            )


def format_table(results: list[Result]) -> str:
    rows = [["Kind", "Runs", "Biased", "Of those, flagged", "Not biased", "Of those, flagged"]]
    rows.append(["---"] * len(rows[0]))
    for kind in dict.fromkeys(KINDS.values()):
        counts = Counter((r.is_biased, bool(r.problems)) for r in results if r.kind == kind)
        rows.append([kind, counts.total()])
        for is_biased in True, False:
            rows[-1] += [
                counts[is_biased, False] + counts[is_biased, True],
                counts[is_biased, True],
            ]
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", choices=list(TARGETS), help="targets; all by default")
    parser.add_argument("--runs", type=int, default=120, help="altered runs, and as many unaltered")
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--verbose", action="store_true", help="print every run")
    args = parser.parse_args()
    numpyro.enable_x64()
    warnings.simplefilter("ignore", sb.SamplingWarning)
    names, results = args.names or list(TARGETS), []
    for index in range(-(-args.runs // _RUNS_PER_WARMUP)):
        seed, name_index = divmod(index, len(names))
        for result in run_warmup_cases(names[name_index], args.first_seed + seed):
            results.append(result)
            is_missed = result.is_biased and not result.problems
            is_false_alarm = result.kind == KINDS[None] and result.problems and not result.is_biased
            if is_missed or is_false_alarm or args.verbose:
                verdict = "MISSED " if is_missed else "FALSE ALARM " if is_false_alarm else ""
                problems = [problem.split(". ")[0] for problem in result.problems]
                error = f"{result.error:.1f} standard errors"
                print(f"{verdict}{result.description}: {error}, {problems}", flush=True)
    print(format_table(results))
    alarms = [bool(r.problems) for r in results if r.kind == KINDS[None] and not r.is_biased]
    print(f"False alarms: {sum(alarms)} of {len(alarms)} right runs ({np.mean(alarms):.1%})")


if __name__ == "__main__":
    main()
