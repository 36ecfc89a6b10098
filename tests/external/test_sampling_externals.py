"""NumPy likelihoods under the sampler."""

import os
import signal
import subprocess
import sys

import jax
import numpy as np
import numpyro
import numpyro.distributions as dist
import pytest
from checks import assert_distribution, assert_evidence, assert_mean, run_mcmc
from numpyro.infer import MCMC
from scipy import stats

import numpyro_sb as sb


class SolverError(Exception):
    pass


def test_two_modes_in_few_calls_and_an_exception_while_sampling(float32):
    points, failure = [], []

    def compute_log_likelihood(x):
        if failure:
            raise SolverError("diverged")
        points.append(x)
        squares = np.square([x - 3, x + 2]).sum(1)
        return np.logaddexp.reduce(np.log([0.7, 0.3]) - 2 * squares) + 2 * np.log(2 / np.pi)

    log_likelihood = sb.wrap_external(compute_log_likelihood)

    def model():
        x = numpyro.sample("x", dist.Normal(0.0, 3.0).expand([4]))
        numpyro.factor("data", numpyro.deterministic("value", log_likelihood(x)))

    sizes = {"num_warmup": 1000, "num_samples": 1000, "num_chains": 2}
    mcmc = MCMC(
        sb.SchrodingerFollmer(model), chain_method="sequential", progress_bar=False, **sizes
    )
    mcmc.run(jax.random.key(0))
    masses = [0.7, 0.3] * stats.norm.pdf([3, -2], 0, 9.25**0.5) ** 4
    draws = mcmc.get_samples()
    assert_mean(draws["x"][:, 0] > 0, masses[0] / masses.sum())
    # None is far out in the prior, and none is a draw that postprocessing has rounded.
    assert np.square(points).sum(1).max() / 18 < 70
    assert not set(map(tuple, np.asarray(draws["x"]).tolist())) & set(map(tuple, points))
    assert_evidence(mcmc, np.log(masses.sum()))
    assert log_likelihood.call_count == len(points) < 40_000
    np.testing.assert_allclose(draws["value"][-1], compute_log_likelihood(draws["x"][-1]), 1e-4)

    failure.append(True)
    mcmc.post_warmup_state = mcmc.last_state
    with pytest.raises(SolverError, match="diverged\nThe external function was called with: array"):
        mcmc.run(jax.random.key(1))
    with pytest.raises(SolverError, match="called with"):
        mcmc.sampler.init(jax.random.key(2), 1000)


def test_a_supplied_gradient_nan_and_a_posterior_far_out_in_the_prior():
    def compute_log_likelihood(x):
        offset = x - 30 / 0.99
        return np.nan if x[0] > 30 else -49.5 * offset @ offset, -99 * offset

    log_likelihood = sb.wrap_external(compute_log_likelihood, returns_gradient=True)

    def model():
        numpyro.factor("data", log_likelihood(numpyro.sample("x", dist.Normal().expand([2]))))

    mcmc = run_mcmc(model, num_samples=1000, num_warmup=300)
    assert mcmc.last_state.target.config.has_gradient
    first, second = mcmc.get_samples()["x"].T
    assert_distribution(-first, stats.halfnorm(-30, 0.1))
    assert_distribution(second, stats.norm(30, 0.1))


_SCRIPT = """
import os, signal, sys
import jax, numpy as np, numpyro_sb as sb

path, limit = sys.argv[1], int(sys.argv[2])

def compute_log_likelihood(x):
    if function.call_count == limit:
        os.kill(os.getpid(), signal.SIGKILL)
    return -np.sum((x - 1) ** 2)

function = sb.wrap_external(compute_log_likelihood, checkpoint=path)
sb.sample(jax.random.key(0), lambda x: function(x) - x @ x / 50, np.zeros(2), num_samples=256)
"""


def test_a_killed_run_goes_on_in_a_new_process_and_repeats_no_call(tmp_path):
    path, limit = tmp_path / "calls", 500
    environment = os.environ | {"JAX_ENABLE_X64": "1"}
    process = subprocess.run([sys.executable, "-c", _SCRIPT, path, str(limit)], env=environment)
    assert process.returncode == -signal.SIGKILL

    def run(checkpoint, shift=1.0):
        function = sb.wrap_external(lambda x: -np.sum((x - shift) ** 2), checkpoint=checkpoint)
        kernel = sb.SchrodingerFollmer(potential_fn=lambda x: -(function(x) - x @ x / 50))
        return kernel.init(jax.random.key(0), 1000, np.zeros(2)).z, function.call_count

    (expected, total), (actual, remaining) = run(None), run(path)
    np.testing.assert_array_equal(actual, expected)
    # One call verifies that the function is the same.
    assert remaining == total - limit + 1
    with pytest.raises(ValueError, match="does not reproduce"):
        run(path, 2.0)


def test_parallel_chains_and_a_conversion_that_makes_no_call():
    log_likelihood = sb.wrap_external(lambda x: -((x - 2) ** 2) / 2)

    def model():
        numpyro.factor("data", log_likelihood(numpyro.sample("x", dist.Normal())))

    sizes = {"num_warmup": 200, "num_samples": 500, "num_chains": 2}
    mcmc = MCMC(sb.SchrodingerFollmer(model), progress_bar=False, **sizes)
    mcmc.run(jax.random.key(0))
    draws = np.asarray(mcmc.get_samples()["x"])
    assert_distribution(draws, stats.norm(1, 0.5**0.5))
    call_count = log_likelihood.call_count
    actual = sb.to_arviz(mcmc).log_likelihood["data"].values.ravel()
    np.testing.assert_allclose(actual, -((draws - 2) ** 2) / 2, atol=1e-9)
    # The walkers' densities are evaluated again, to see that the model is unchanged.
    assert log_likelihood.call_count - call_count <= 4
