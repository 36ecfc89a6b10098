"""From a prior check to a choice of model, on the mathematics results of 303 school districts.

The data are those that statsmodels ships as `star98`, from California's 1998 STAR programme.
"""

import argparse
from pathlib import Path
from typing import Any

import arviz as az
import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from matplotlib import pyplot
from numpyro.infer import MCMC
from statsmodels.datasets import star98

import numpyro_sb as sb

PREDICTORS = ["LOWINC", "PERASIAN", "PERBLACK", "PERHISP"]


def load_districts(count: int = 303) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Standardised predictors, pupils tested and pupils above the median, of the smallest ones."""
    table = star98.load_pandas().data.eval("TESTED = NABOVE + NBELOW")
    predictors = (table[PREDICTORS] - table[PREDICTORS].mean()) / table[PREDICTORS].std()
    rows = table.nsmallest(count, "TESTED").index.sort_values()
    tested, above = table.loc[rows, ["TESTED", "NABOVE"]].to_numpy(int).T
    return predictors.loc[rows].to_numpy(), tested, above


# models
def sample_logits(predictors: np.ndarray) -> jax.Array:
    intercept = numpyro.sample("intercept", dist.Normal(0.0, 1.0))
    with numpyro.plate("predictor", predictors.shape[1]):
        return intercept + predictors @ numpyro.sample("slope", dist.Normal(0.0, 0.5))


def binomial(predictors: np.ndarray, tested: np.ndarray, above: np.ndarray) -> None:
    logits = sample_logits(predictors)
    with numpyro.plate("district", len(above)):
        numpyro.sample("above", dist.Binomial(tested, logits=logits), obs=above)


def district_effects(predictors: np.ndarray, tested: np.ndarray, above: np.ndarray) -> None:
    expected, spread = sample_logits(predictors), numpyro.sample("spread", dist.HalfNormal(1.0))
    with numpyro.plate("district", len(above)):
        logits = numpyro.sample("logit", dist.Normal(expected, spread))
        numpyro.sample("above", dist.Binomial(tested, logits=logits), obs=above)


def beta_binomial(predictors: np.ndarray, tested: np.ndarray, above: np.ndarray) -> None:
    rate = jax.nn.sigmoid(sample_logits(predictors))
    size = numpyro.sample("concentration", dist.LogNormal(3.0, 1.5))
    with numpyro.plate("district", len(above)):
        numpyro.sample(
            "above", dist.BetaBinomial(size * rate, size * (1 - rate), tested), obs=above
        )
        # end of models


def plot_checks(data: Any, tested: np.ndarray, path: Path) -> None:
    """The districts' rates under the prior, and their ranks among the posterior's replicates."""
    observed = data.observed_data["above"].values
    figure, (rates, ranks) = pyplot.subplots(1, 2, figsize=(9, 3), layout="constrained")
    prior_rates = (data.prior_predictive["above"].values / tested).ravel()
    rates.hist(prior_rates, 25, range=(0, 1), density=True, alpha=0.4, label="prior predictive")
    rates.hist(observed / tested, 25, range=(0, 1), density=True, histtype="step", label="observed")
    rates.set(title="The prior covers the data", xlabel="fraction above the national median")
    rates.legend(frameon=False)
    ranks.hist(
        (data.posterior_predictive["above"].values < observed).mean((0, 1)), 20, range=(0, 1)
    )
    ranks.axhline(len(observed) / 20, color="0.3", linestyle="--")
    ranks.set(title="Binomial replicates are too narrow", xlabel="rank among the replicates")
    for axis, label in (rates, "density"), (ranks, "districts"):
        axis.set_ylabel(label)
        axis.spines[["top", "right"]].set_visible(False)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="16 small districts and one chain")
    parser.add_argument("--output", type=Path, default=Path())
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    arguments, key = load_districts(16 if args.quick else 303), jax.random.key(0)
    models = [binomial, district_effects, beta_binomial][: 2 if args.quick else 3]
    num_chains, powers = (1, [0.5, 2]) if args.quick else (4, [0.125, 0.25, 0.5, 1, 2, 4, 8])

    # fit
    runs = {}
    for model in models:
        kernel = sb.SchrodingerFollmer(model)
        mcmc = MCMC(
            kernel,
            num_warmup=1000,
            num_samples=1000,
            num_chains=num_chains,
            chain_method="sequential",
        )
        mcmc.run(key, *arguments)
        print(sb.diagnose(mcmc))
        runs[model.__name__] = mcmc
    # check
    data = sb.to_arviz(runs["binomial"], prior_predictive=True, posterior_predictive=True)
    plot_checks(data, arguments[1], args.output / "school_checks.png")
    # cross-validate
    scores = {name: sb.cross_validate(key, run) for name, run in runs.items()}
    print(az.compare(scores, round_to="none")[["elpd", "elpd_diff", "dse"]].round(1))
    for name, score in scores.items():
        failures, refits = (score.influence_pareto_k > 0.7).sum(), (score.pareto_k == 0).sum()
        print(f"{name}: plain PSIS fails on {int(failures)} rows; {int(refits)} were refitted")
    # vary the prior
    priors = ["intercept", "slope", "spread"]
    sensitivity = sb.assess_sensitivity(key, runs["district_effects"], powers, priors)
    print(sensitivity)
    sb.plots.sensitivity(sensitivity, priors).savefig(args.output / "school_priors.png", dpi=110)
    # choose
    print(sb.compare_models(runs, tolerance=0.02).round(3).to_string())
    # end of analysis


if __name__ == "__main__":
    main()
