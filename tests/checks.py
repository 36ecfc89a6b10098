"""Runs and Monte Carlo assertions that the sampler's tests share."""

import dataclasses

import jax
import numpy as np
from numpyro.diagnostics import effective_sample_size
from numpyro.infer import MCMC

import numpyro_sb as sb
from numpyro_sb.adaptation.evaluator import DensityEvaluator
from numpyro_sb.mcmc.config import choose_config
from numpyro_sb.mcmc.density import TracedDensity, trace_gradient
from numpyro_sb.mcmc.transport import ConditionalMap, MarginalMap, Transport
from numpyro_sb.numerics.packing import pack_tree
from numpyro_sb.numerics.tracing import FunctionTracer

# One failure in 150,000 checks, if the errors are honest.
SIGMAS = 4.5


def run_mcmc(model, *args, seed=0, num_samples=3000, num_warmup=1000, kernel=None, **options):
    kernel = kernel or sb.SchrodingerFollmer(model)
    mcmc = MCMC(kernel, num_warmup=num_warmup, num_samples=num_samples, progress_bar=False)
    mcmc.run(jax.random.key(seed), *args, **options)
    return mcmc


def make_evaluator(
    logdensity_fn, *site_sizes, has_gradient=True, microseconds=1.0, seed=0, **sizes
):
    """Adaptation's view of a bare density, with no NumPyro."""
    tracer, dim = FunctionTracer(logdensity_fn, ()), sum(site_sizes)
    gradient = trace_gradient(tracer, logdensity_fn, dim, "auto" if has_gradient else "none")
    density = TracedDensity(tracer.trace(logdensity_fn, np.zeros(dim)), gradient)
    config = choose_config(site_sizes, microseconds, microseconds if has_gradient else None)
    return DensityEvaluator.from_density(density, dataclasses.replace(config, **sizes), seed)


def make_random_transport(rng, dim):
    """Every map is on, and the first coordinate is the scale parameter of the others."""
    conditional, size = ConditionalMap.make_identity(dim, dim), dim - 1
    conditional.exponents[:, 1:] = rng.uniform(-0.15, 0.15, conditional.exponents[:, 1:].shape)
    for name in "precision_floor", "prior_precision", "data_precision", "data_term", "offset":
        getattr(conditional, name)[1:] = rng.uniform(0.2, 0.7, size)
    conditional.is_noncentred[1:] = np.arange(size) % 2
    conditional.matrix[1:, 1:] += rng.uniform(-0.5, 0.5, (size, size)) / size
    on, log_det = np.int32(1), np.linalg.slogdet(conditional.matrix)[1]
    coefficients = MarginalMap.make_identity(dim).coefficients + rng.uniform(0, 0.05, (8, dim))
    return Transport(
        MarginalMap(coefficients, on),
        conditional._replace(matrix_log_det=log_det, uses_matrix=on, is_active=on),
    )


def replace_parameters(state, change):
    """One chain's state, with `change` applied to its tuned parameters."""
    packed = jax.device_get(state.chain.parameters)
    changed = jax.tree.map(np.asarray, change(packed.unpack()))
    return dataclasses.replace(
        state, chain=state.chain._replace(parameters=pack_tree(changed, packed.dtype))
    )


def assert_mean(values, truth, min_ess=300):
    """The mean over the first axis is within the error that its ESS implies."""
    values = np.asarray(values, float)
    ess = np.minimum(effective_sample_size(values[None]), len(values))
    assert np.all(ess > min_ess), ess
    error = np.abs(values.mean(0) - truth)
    assert np.all(error < SIGMAS * values.std(0) / np.sqrt(ess)), (values.mean(0), truth)


def assert_distribution(values, distribution):
    """Both tails and the median agree with a SciPy distribution."""
    for level in (0.05, 0.5, 0.95):
        assert_mean(np.asarray(values) < distribution.ppf(level), level)


def assert_evidence(finished, truth, max_error=0.05):
    evidence = sb.log_evidence(finished)
    assert evidence.reliable, evidence
    assert evidence.standard_error < max_error
    assert abs(evidence.value - truth) < SIGMAS * evidence.standard_error, (evidence, truth)
    return evidence
