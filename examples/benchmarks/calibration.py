"""How often the stated error of log Z covers the true value, and how often runs are flagged."""

import argparse
import warnings

import jax
import numpy as np
import numpyro
from jax.scipy.stats import cauchy, norm
from known_targets import TARGETS

import numpyro_sb as sb


def compute_funnel_log_density(x: jax.Array) -> jax.Array:
    return norm.logpdf(x[0], 0, 3) + norm.logpdf(x[1:], 0, jax.numpy.exp(x[0] / 2)).sum()


def flatten_target(name: str) -> tuple:
    """A known target as a log density and its dimension."""
    target = TARGETS[name]()
    kernel = sb.SchrodingerFollmer(target.model)
    structure = kernel.structure(((), {}), None)

    def compute_events(x: np.ndarray) -> np.ndarray:
        return np.asarray(target.compute_memberships(structure.layout.unflatten(x)), float)

    return (
        lambda x: kernel.log_density(structure, ((), {}), x),
        structure.layout.dim,
        target.log_evidence,
        compute_events,
        target.masses,
    )


PROBLEMS = {
    "funnel": lambda: (
        compute_funnel_log_density,
        10,
        0.0,
        lambda x: 1.0 * (x[:, :1] < [-6, 0, 3]),
        norm.cdf(np.array([-2, 0, 1])),
    ),
    "cauchy": lambda: (
        lambda x: cauchy.logpdf(x).sum(),
        1,
        0.0,
        lambda x: 1.0 * (x > [1, 10]),
        cauchy.sf(np.array([1, 10])),
    ),
} | {
    name: lambda name=name: flatten_target(name)
    for name in ("two_modes", "gmm40_2d", "label_switching", "student_mixture")
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(PROBLEMS))
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=0)
    parser.add_argument("--warmups", type=int, nargs="+", default=[1000], help="taken in turn")
    parser.add_argument("--no-evidence", action="store_true")
    args = parser.parse_args()
    numpyro.enable_x64()
    warnings.simplefilter("ignore", sb.SamplingWarning)
    for name in args.names:
        log_density, dim, expected_log_evidence, compute_events, masses = PROBLEMS[name]()
        z_scores, biased, flagged = [], [], []
        for seed in range(args.first_seed, args.first_seed + args.seeds):
            warmup = args.warmups[seed % len(args.warmups)]
            run = sb.sample(
                jax.random.key(seed),
                log_density,
                np.zeros(dim),
                num_samples=1000,
                num_chains=4,
                num_warmup=warmup,
            )
            events = compute_events(np.asarray(run.get_samples())).reshape(4, 1000, -1)
            ess = np.nan_to_num(numpyro.diagnostics.effective_sample_size(events), nan=4000)
            biased.append(
                np.any(
                    np.abs(events.mean((0, 1)) - masses)
                    > 5 * np.sqrt(masses * (1 - masses) / np.abs(ess))
                )
            )
            flagged.append(not sb.diagnose(run).ok)
            if not args.no_evidence:
                evidence = sb.log_evidence(run)
                z_scores.append(
                    abs(evidence.value - expected_log_evidence) / evidence.standard_error
                )
        biased, flagged, z_scores = np.array(biased), np.array(flagged), np.array(z_scores)
        print(
            f"{name:16} runs {args.seeds}  within 1 se {np.sum(z_scores < 1)}  "
            f"within 1.96 se {np.sum(z_scores < 1.96)}  "
            f"biased {biased.sum()}, of which flagged {np.sum(biased & flagged)}  "
            f"right but flagged {np.sum(~biased & flagged)}",
            flush=True,
        )


if __name__ == "__main__":
    main()
