"""`summarize_modes` finds known masses, and undoes label switching."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checks import SIGMAS, assert_distribution
from hypothesis import given, strategies
from jax.scipy.stats import norm
from scipy import special, stats

import numpyro_sb as sb
from numpyro_sb.workflow.symmetry import find_symmetries

MEANS, SLOPES = np.array([-4.0, 0.0, 5.0]), np.array([1.0, 1.2, 0.9])
PERMUTATIONS = np.array(list(itertools.permutations(range(3))))


def log_density(position):
    """Six permutations of each of two modes, beside entries that are exchangeable in every mode."""
    labels = norm.logpdf(position["mean"], MEANS[PERMUTATIONS], 0.4)
    labels += norm.logpdf(position["slope"], SLOPES[PERMUTATIONS], 0.3)
    sides = np.log([0.7, 0.3]) + norm.logpdf(position["side"], np.array([3.0, -3.0]), 0.5)
    free = norm.logpdf(position["free"]).sum()
    return jax.nn.logsumexp(labels.sum(1)) + jax.nn.logsumexp(sides) + free


@pytest.fixture(scope="module")
def run():
    example = {"mean": jnp.zeros(3), "slope": jnp.zeros(3), "side": 0.0, "free": jnp.zeros(3)}
    return sb.sample(jax.random.key(0), log_density, example, num_samples=2000, num_chains=2)


def test_masses_labels_and_summaries_are_those_of_the_known_modes(run):
    modes, draws = sb.summarize_modes(run), run.get_samples(group_by_chain=True)
    table, expected = modes.table, np.repeat([0.7, 0.3], 6) / 6
    assert np.all(abs(table["mass"] - expected) < SIGMAS * table["mass_se"])
    independent_error = np.sqrt(expected * (1 - expected) / 4000)
    assert np.all(abs(np.log(table["mass_se"] / independent_error)) < np.log(2))
    assert table["permutation_of"].tolist() == [0] * 6 + [6] * 6
    np.testing.assert_array_equal(modes.labels >= 6, draws["side"] < 0)
    for mode in table.index:
        means = np.asarray(draws["mean"])[modes.labels == mode]
        assert len(np.unique(means.argsort(1), axis=0)) == 1
        assert modes.summary.loc[(mode, "mean[1]"), "mean"] == pytest.approx(means[:, 1].mean())

    assert modes.permuted_sites == ("mean", "slope")
    np.testing.assert_array_equal(modes.relabeled_draws["free"], draws["free"])
    for index in range(3):
        mean, slope = (
            modes.relabeled_draws[name][..., index].ravel() for name in ("mean", "slope")
        )
        assert_distribution(mean, stats.norm(MEANS[index], 0.4))
        assert_distribution(slope, stats.norm(SLOPES[index], 0.3))
    assert modes.relabeled_summary.loc[(6, "side"), "median"] == pytest.approx(-3, abs=0.1)


def test_a_bare_density_has_no_rows_or_sites(run):
    for function in sb.cross_validate, sb.assess_sensitivity:
        with pytest.raises(ValueError, match="needs a run of a NumPyro model"):
            function(jax.random.key(0), run)
    with pytest.raises(ValueError, match="needs a run of a NumPyro model"):
        sb.to_arviz(run, prior=True)


def test_one_mode_is_left_as_it_is(line):
    modes = sb.summarize_modes(line)
    assert modes.table[["mass", "mass_se"]].to_numpy().tolist() == [[1, 0]]
    assert not modes.permuted_sites


@given(strategies.integers(0, 2**32), strategies.integers(2, 5))
def test_switched_labels_of_vectors_and_a_transition_matrix_are_restored(seed, size):
    rng, count = np.random.default_rng(seed), 40
    indices = {"mean": np.arange(size), "matrix": size + np.arange(size**2).reshape(size, size)}
    means = 10 * np.arange(size) + rng.normal(size=(count, size))
    original = np.hstack([means, rng.normal(size=(count, size**2))])

    def compute_log_density(values):
        mean, matrix = (values[:, own] for own in indices.values())
        return np.einsum("ni,nij,nj->n", mean, matrix, np.sin(mean))

    (symmetry,) = find_symmetries(indices, original, compute_log_density)
    switched = symmetry.permute(original, rng.random((count, size)).argsort(1))
    np.testing.assert_allclose(compute_log_density(switched), compute_log_density(original))
    np.testing.assert_array_equal(symmetry.relabel(switched, switched[:1]), original)


def test_numbered_sites_and_a_mixing_probability_switch_together():
    indices = {name: np.array(index) for index, name in enumerate(["mu1", "mu2", "weight"])}
    original = np.array([-3, 3, 0.2]) + np.random.default_rng(0).normal(0, 0.03, (40, 3))

    def compute_log_density(values):
        weights = np.column_stack([values[:, 2], 1 - values[:, 2]])
        return special.logsumexp(stats.norm(values[:, :2]).logpdf(1.0), 1, weights)

    (symmetry,) = find_symmetries(indices, original, compute_log_density)
    switched = original.copy()
    switched[::2] = original[::2, [1, 0, 2]] * [1, 1, -1] + [0, 0, 1]
    np.testing.assert_allclose(symmetry.relabel(switched, switched[:1]), original)
    assert not find_symmetries(indices, original, lambda x: compute_log_density(x) + x[:, 0])
