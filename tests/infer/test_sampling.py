"""`sample`, and whether the errors that runs state are honest."""

import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from checks import SIGMAS, assert_distribution, assert_evidence, replace_parameters
from jax.scipy.stats import norm
from scipy import stats

import numpyro_sb as sb
from numpyro_sb.mcmc.types import Schedule
from numpyro_sb.workflow.statistics import compute_statistic

EXAMPLE = {"a": 0, "b": [pd.DataFrame(np.zeros((2, 1)))]}


def log_density(position):
    return norm.logpdf(position["a"], 3, 2) + norm.logpdf(position["b"][0], -1, 0.1).sum()


def assert_right(run, count):
    draws = run.get_samples()
    assert draws["b"][0].shape == (count, 2, 1)
    assert_distribution(draws["a"], stats.norm(3, 2))
    assert_distribution(draws["b"][0][:, 1, 0], stats.norm(-1, 0.1))


def test_any_pytree_and_a_second_call_compiles_nothing(caplog):
    run = sb.sample(jax.random.key(0), log_density, EXAMPLE, num_samples=2500)
    assert_right(run, 2500)
    assert_evidence(run, 0.0)
    np.testing.assert_allclose(
        -run.get_extra_fields()["potential_energy"], jax.vmap(log_density)(run.get_samples())
    )
    key = jax.random.key(1)
    with jax.log_compiles():
        sb.sample(key, log_density, EXAMPLE, num_samples=2500)
    assert not [record for record in caplog.records if "Compiling" in record.message]


def test_it_can_be_traced():
    run = jax.jit(lambda key: sb.sample(key, log_density, EXAMPLE, num_samples=2000))(
        jax.random.key(0)
    )
    assert_right(run, 2000)


def test_walkers_are_sharded_over_a_mesh():
    mesh = jax.make_mesh((len(jax.devices()),), ("walkers",))
    run = sb.sample(
        jax.random.key(0), log_density, EXAMPLE, num_samples=8192, num_walkers=128, mesh=mesh
    )
    assert_right(run, 8192)
    assert len(run.draws["a"].sharding.device_set) == mesh.size
    assert len(np.unique(run.draws["a"])) > 7000
    assert sb.paths(jax.random.key(1), run, num_paths=5)["a"].shape == (5, 51)
    assert sb.diagnose(run).stats.draws >= 8192
    assert_evidence(run, 0.0)


def test_two_processes_share_a_mesh(unused_port):
    script = f"""
import sys, jax, numpy as np
jax.config.update("jax_platforms", "cpu")
address = "127.0.0.1:{unused_port}"
options = dict(cluster_detection_method="deactivate", coordinator_bind_address=address)
jax.distributed.initialize(address, 2, int(sys.argv[1]), **options)
import numpyro_sb as sb
mesh = jax.sharding.Mesh(np.array(jax.devices()), ("walkers",))
run = sb.sample(jax.random.key(0), lambda x: -(x - 3) ** 2 / 2, 0.0, num_samples=8192, mesh=mesh)
(own,) = run.draws.addressable_shards
assert sb.diagnose(run).ok and sb.to_arviz(run).posterior["x"].size == 8192
assert abs(sb.log_evidence(run).value - np.log(2 * np.pi) / 2) < 0.01
print("result", own.data.size, float(own.data.mean()))
"""
    jobs = [
        subprocess.Popen([sys.executable, "-c", script, str(i)], stdout=subprocess.PIPE, text=True)
        for i in (0, 1)
    ]
    try:
        outputs = [job.communicate(timeout=240)[0] for job in jobs]
    finally:
        for job in jobs:
            job.kill()
    sizes, means = np.array([output.split("result")[1].split()[:2] for output in outputs], float).T
    assert sizes.tolist() == [4096, 4096]
    assert means[0] != means[1]
    assert np.all(np.abs(means - 3) < SIGMAS * np.sqrt(1.5 / 4096))


def skewed(x):
    return jnp.sum(1.5 * x - jnp.exp(x))


def uneven(x):
    return jnp.logaddexp(
        norm.logpdf(x, 3, 0.5).sum() + np.log(0.3), norm.logpdf(x, -3, 1).sum() + np.log(0.7)
    )


@pytest.mark.parametrize(
    ("target", "dim", "use_gradient", "mean"),
    [(uneven, 2, True, -1.2), pytest.param(skewed, 10, False, 0.03649, marks=pytest.mark.slow)],
    ids=["two modes", "without gradients"],
)
def test_arviz_errors_match_the_scatter_of_means_over_many_blocks(target, dim, use_gradient, mean):
    """The draws are put in MCMC's order: block after block, each walker's together."""
    seeds, blocks, z = 10, 6, []
    for seed in range(seeds):
        run = sb.sample(
            jax.random.key(seed),
            target,
            jnp.zeros(dim),
            num_samples=1024 * blocks * 4,
            num_warmup=300,
            use_gradient=use_gradient,
        )
        x = (
            np.asarray(run.draws)
            .reshape(64, 4, blocks, 16, dim)
            .transpose(1, 2, 0, 3, 4)
            .reshape(4, 1, -1, dim)
        )
        z += [
            (part.mean((0, 1)) - mean)[0] / compute_statistic("mcse", part, method="mean")[0]
            for part in x
        ]
    assert abs(np.mean(z)) < SIGMAS / np.sqrt(len(z))
    assert abs(np.std(z) - 1) < SIGMAS / np.sqrt(2 * len(z))


def test_the_order_of_a_block_shows_arviz_how_slowly_walkers_mix():
    """With the sweep cut short, errors across buffers still hold."""
    kernel = sb.SchrodingerFollmer(potential_fn=lambda x: -skewed(x), use_gradient=False)
    state = kernel.init(jax.random.key(0), 1000, jnp.zeros(12))

    @jax.jit
    def draws(state):
        step = lambda state, _: (new := kernel.sample(state, (), {}), new.z[:4])  # noqa: E731
        return jax.lax.scan(step, state, length=4096)

    schedule = Schedule(np.array([0.4, 0, 0, 0]))  # Most draws repeat the last, however good q is.
    state = replace_parameters(
        draws(state)[0], lambda parameters: parameters._replace(schedule=schedule)
    )
    means, errors = [], []
    for _ in range(61):
        state, x = draws(state)
        means.append(np.mean(x, 0))
        errors.append(compute_statistic("mcse", np.asarray(x)[None], method="mean"))
    assert np.mean(errors) > 1.5 * np.std(x) / np.sqrt(4096)
    assert abs(np.std(means[1:], 0).mean() / np.mean(errors) - 1) < SIGMAS / np.sqrt(2 * 4 * 60)
