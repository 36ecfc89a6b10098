"""A Gaussian regression with closed forms, and runs of NUTS, which compile sooner."""

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
from numpyro.infer import HMC, MCMC, NUTS
from scipy import stats

DESIGN = np.vander(np.linspace(-1, 1, 25), 2)
Y = 0.6 * DESIGN[:, 0] + np.random.default_rng(0).normal(size=25)


def regression(design, y):
    with numpyro.plate("power", design.shape[1]):
        weights = numpyro.sample("fit/weights", dist.Normal())
    with numpyro.plate("row", len(y)):
        numpyro.sample("y", dist.Normal(design @ weights), obs=y)


def compute_covariance(design):
    """That of the data, with the weights integrated out."""
    return np.eye(len(design)) + design @ design.T


def compute_log_evidence(design, y):
    return stats.multivariate_normal(cov=compute_covariance(design)).logpdf(y)


def compute_held_out_densities(covariance, y, folds):
    """log p(each row | the rows of the other folds), for y ~ N(0, covariance)."""
    densities = np.empty(len(y))
    for row, fold in enumerate(folds):
        kept = folds != fold
        gain = np.linalg.solve(covariance[kept][:, kept], covariance[kept, row])
        variance = covariance[row, row] - gain @ covariance[kept, row]
        densities[row] = stats.norm(gain @ y[kept], variance**0.5).logpdf(y[row])
    return densities


def run_nuts(model, *args, num_samples=2000, **options):
    mcmc = MCMC(NUTS(model), num_warmup=300, num_samples=num_samples, progress_bar=False)
    mcmc.run(jax.random.key(0), *args, **options)
    return mcmc


def run_one_step(model, *args):
    """A finished run of another kernel, for tests that do not read its draws."""
    kernel = HMC(
        model, num_steps=1, trajectory_length=None, adapt_step_size=False, adapt_mass_matrix=False
    )
    mcmc = MCMC(kernel, num_warmup=0, num_samples=1, progress_bar=False)
    mcmc.run(jax.random.key(0), *args)
    return mcmc
